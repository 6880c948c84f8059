"""Lightning's callback that saves into a run."""

import os
import signal
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _adapters, _checkpoint, _lightning_state, _lightning_validated
from ._entry import Entry
from ._errors import Error, warn
from ._lightning import pl
from ._lightning_loop import ROLES, LoopPosition
from ._lightning_scores import Scores
from ._lightning_validated import ValidatedWeights
from ._options import PathLike
from ._patches import Patches
from ._run import Run
from ._schedule import SavingCallback, SavingOptions, step_at

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MEASURED_AT = "tensorkeep_measured_at"
_ROLES = {**ROLES, _lightning_validated.KEY: "other"}


def _step_in_file(path: PathLike) -> int | None:
    try:
        return _checkpoint.open(path).step
    except Error:
        return None


class Checkpoint(SavingCallback, pl.callbacks.Checkpoint):  # type: ignore[misc]
    """Saves all that Lightning would into a run, with the random generators, and resumes from there by itself.

    It saves at each epoch's end, with the logged metrics, unless another schedule is given; and after a signal.

    Args:
        every_epochs, every_steps, every_minutes: The schedule.
        template: Also write a file each epoch, named such as "model-{epoch}-{val_loss:.3f}.ckpt". Epochs count from
            0, as Lightning's do, and a bare name is put in the run's folder. An epoch without the score has no file.
        prune_template: Remove each such file when the run's retention removes its step. Otherwise all stay.
    """

    def __init__(self, run: Run | PathLike, **options: "Unpack[SavingOptions]") -> None:
        super().__init__(run, **options)
        self._reset()

    def _reset(self) -> None:
        self._patches = Patches()
        self._position: LoopPosition | None = None
        self._scores = Scores()
        self._validated = ValidatedWeights()
        self._validated_at = self._step_before_batch = self._step_without_scores = -1
        self._has_new_scores = False
        self._is_between_batches = False
        self._epoch_scores: dict[str, float] = {}
        self._requeues = False

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_patches": Patches(),
            "_position": None,
            "_scores": Scores(),
            "_validated": ValidatedWeights(),
        }

    def _best(self) -> Entry | None:
        has_metric = self.run.metric or self.run.rules["keep_best"]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "passed over .* with no ")
                best = self.run.best() if has_metric or any(entry.metrics for entry in self.run.history()) else []
        except Error:
            if has_metric:
                raise
            return None
        return best[0] if best else None

    @property
    def best_model_score(self) -> float | None:
        best = self._best()
        return best.metrics.get(self.run.metric or "") if best else None

    @property
    def last_model_path(self) -> str:
        latest = self.run.latest()
        return latest.path if latest else ""

    @property
    def best_model_path(self) -> str:
        """The folder of the best step, or of the newest if no score decides. `trainer.test()` loads it."""
        best = self._best()
        return best.path if best else self.last_model_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Lightning passes it on from a spawned process. The run knows it anyway."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._release()
        if trainer.fast_dev_run:
            return
        self._patches.wrap(
            trainer._checkpoint_connector, "resume_start", self._choose_checkpoint(trainer, stage == "fit")
        )
        if stage != "fit":
            return
        _lightning_state.require_supported(trainer)
        # Lightning installs no handler for SLURM's requeue where it finds one of ours.
        self.run.close()
        self._schedule.mark_saved(0)

        def is_active() -> bool:
            return self in trainer.callbacks

        def then(action: Callable[[Any], None]) -> Callable[..., None]:
            def wrapper(original: Callable[..., None], *arguments: Any) -> None:
                original(*arguments)
                if is_active():
                    action(trainer)

            return wrapper

        self._position = LoopPosition(trainer, self._patches, is_active)
        self._follow_validations(trainer, is_active)
        # The hooks come before the counters and the plateau schedulers have moved on.
        self._patches.wrap(trainer.fit_loop.epoch_loop, "on_advance_end", then(self._after_batch))
        self._patches.wrap(trainer.fit_loop, "on_advance_end", then(self._after_epoch))

    def _follow_validations(self, trainer: Any, is_active: Callable[[], bool]) -> None:
        def look(action: Callable[[Any], None]) -> None:
            if is_active() and not trainer.sanity_checking and _lightning_state.can_keep_validated_weights(trainer):
                action(trainer)

        def start(call_hooks: Callable[[], None]) -> None:
            look(self._validated.before_validation)
            call_hooks()

        def end(call_hooks: Callable[[], Any]) -> Any:
            look(self._validated.after_last_batch)
            outputs = call_hooks()
            look(self._validated.after_validation)
            return outputs

        loop = trainer.fit_loop.epoch_loop.val_loop
        self._patches.wrap(loop, "on_run_start", start)
        self._patches.wrap(loop, "on_run_end", end)

    def _choose_checkpoint(self, trainer: Any, is_fitting: bool) -> Callable[..., None]:
        is_first_call = True

        def choose(
            load_file: Callable[..., None], path: PathLike | None = None, *arguments: Any, **keywords: Any
        ) -> None:
            nonlocal is_first_call
            may_resume, is_first_call = is_fitting and is_first_call, False
            step = step_at(self.run, path) if path else None
            if step is not None:
                self._load(trainer, self.run.open(step), may_resume)()
            elif (
                not may_resume
                or not self._is_run_ahead_of(path)
                or not self.run.resume(lambda saved: self._load(trainer, saved, True))
            ):
                load_file(path, *arguments, **keywords)

        return choose

    def _is_run_ahead_of(self, path: PathLike | None) -> bool:
        """A script that is started again names the same file again, and SLURM's may be from an earlier job."""
        if not path:
            return True
        if (latest := self.run.latest()) is None:
            return False
        is_slurms, step = os.path.basename(path).startswith("hpc_ckpt_"), _step_in_file(path)
        is_ahead = latest.step >= (step or 0)
        if is_ahead and not is_slurms:
            warn(
                f"going on from step {latest.step} of {self.run.path}, not from {os.fspath(path)}, which is no further"
            )
        return is_ahead

    def _load(self, trainer: Any, checkpoint: _checkpoint.Checkpoint, is_fitting: bool) -> Callable[[], None]:
        loading = _lightning_state.Loading(trainer, checkpoint, is_fitting=is_fitting)
        connector = trainer._checkpoint_connector

        def restore_training_state(original: Callable[[], None]) -> None:
            if connector._loaded_checkpoint is not loading.saved or self._position is None:
                original()
                return
            with Patches() as patches:
                patches.replace(connector, "restore_optimizers", loading.restore_optimizers)
                patches.replace(connector, "restore_lr_schedulers", loading.restore_schedulers)
                original()
            self._position.go_on_from(checkpoint, loading.saved)
            self._scores.measured_at = dict(loading.saved.get(_MEASURED_AT, {}))
            self._validated.go_on_from(loading.saved)
            self._template.restore(loading.saved)
            self._schedule.mark_saved(trainer.global_step)
            # Its tensors are as large as the model.
            loading.saved = {}

        def hand_over() -> None:
            loading.hand_over()
            connector._ckpt_path = checkpoint.path
            if is_fitting:
                self._patches.wrap(connector, "restore_training_state", restore_training_state)

        return hand_over

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._position is not None:
            self._position.start_fitting()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._position is None:
            return
        handler = signal.getsignal(signal.SIGUSR1)
        self._requeues = isinstance(handler, pl.trainer.connectors.signal_connector._HandlersCompose)
        # Lightning's handler for SIGTERM calls a collective, and would end the training before the step is saved.
        before = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if signal.SIGTERM in self.run.signals and before is not None:
            trainer._signal_connector._register_signal(signal.SIGTERM, before)
        self.run.should_stop()

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        self._is_between_batches, self._step_before_batch = False, trainer.global_step
        self._scores.pass_over(trainer)
        self._validated.forget()

    def on_train_batch_end(self, *arguments: Any) -> None:
        self._is_between_batches = True

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking and trainer.state.fn == "fit":
            self._validated_at, self._has_new_scores = trainer.global_step, True

    def _is_last_step(self, trainer: Any) -> bool:
        is_stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
        return bool(is_stopping or trainer.global_step == trainer.max_steps)

    def _after_batch(self, trainer: Any) -> None:
        loop = trainer.fit_loop.epoch_loop
        self._scores.look(trainer)
        has_scores, self._has_new_scores = self._has_new_scores, False
        is_due = has_scores or self._is_last_step(trainer)
        is_accumulating = trainer.global_step == self._step_before_batch
        # The last batch's save waits for the epoch's end, and for its scores.
        if loop._num_ready_batches_reached() or (is_accumulating and not is_due):
            return

        def save() -> None:
            self._save(trainer, self._scores.of_this_step(trainer) if has_scores else None, at_epoch_end=False)

        if self._schedule.end_step(trainer.global_step, save, is_due=is_due):
            self._stop()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._position is None:
            return
        self._epoch_scores = self._scores.of_this_step(trainer)
        self._write_template(
            trainer, {**self._epoch_scores, "epoch": trainer.current_epoch, "step": trainer.global_step}
        )

    def _after_epoch(self, trainer: Any) -> None:
        step, scores = trainer.global_step, self._epoch_scores
        if self._is_last_step(trainer) and not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            # Lightning ends the epoch that it cuts short, but a longer training goes on within it.
            self.run.wait()
            if (
                scores
                and self.run.rank == 0
                and self._schedule.saved_step == step
                and step != self._step_without_scores
            ):
                self.run.score(step, scores)
            return
        epochs_done = trainer.current_epoch
        is_last = epochs_done == trainer.max_epochs or self._is_last_step(trainer)

        def save() -> None:
            self._save(trainer, scores, at_epoch_end=True)

        if self._schedule.end_epoch(epochs_done, step, save, has_scores=bool(scores), is_due=is_last):
            self._stop()

    def _save(self, trainer: Any, metrics: Mapping[str, float] | None, at_epoch_end: bool) -> None:
        assert self._position
        saved = {**_lightning_state.capture(trainer), _MEASURED_AT: self._scores.measured_at, **self._template.state()}
        self._position.add_to(saved, at_epoch_end)
        if not self._validated.put_into(saved, trainer):
            metrics, self._step_without_scores = None, trainer.global_step
        if trainer.is_global_zero or self.run.world_size > 1:
            adapter = _adapters.record_of([("state_dict", trainer.lightning_module)])
            self.run.save(trainer.global_step, saved, metrics, roles=_ROLES, metadata=adapter)
        else:
            self.run.wait()

    def _stop(self) -> None:
        """After a requeue the training goes on, as Lightning's does, until SLURM ends it."""
        number = self._schedule.stop_signal
        if number == signal.SIGUSR1 and self._requeues:
            return
        if number != signal.SIGTERM:
            self._schedule.exit_unless_handled()
        raise pl.utilities.exceptions.SIGTERMException(128 + signal.SIGTERM)

    def _write_template(self, trainer: Any, fields: Mapping[str, float]) -> None:
        if not self._template:
            return
        try:
            path = self._template.path_for(fields)
        except KeyError:
            if trainer.enable_validation and trainer.global_step != self._validated_at:
                return
            raise
        trainer.save_checkpoint(path)
        self._template.record(trainer.global_step, fields)
        if self._schedule.saved_step:
            self._template.prune(trainer.strategy.remove_checkpoint)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        # Where the run leaves SIGTERM to Lightning, that raises at the end of a step or an epoch.
        is_signal = isinstance(exception, SystemExit) and trainer.received_sigterm and self._position is not None
        try:
            if is_signal and self._is_between_batches and trainer.global_step != self._schedule.saved_step:
                progress = trainer.fit_loop.epoch_progress.current
                at_epoch_end = progress.completed == progress.ready
                self._save(trainer, self._epoch_scores if at_epoch_end else None, at_epoch_end)
        finally:
            self._release()
            self.run.close()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._release()
        self.run.close()
        self._template.prune(trainer.strategy.remove_checkpoint)

    def _release(self) -> None:
        self._patches.undo()
        if self._position:
            self._position.close()
        self._reset()
