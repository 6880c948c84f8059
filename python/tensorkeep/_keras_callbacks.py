"""Callbacks for Keras 3 and tf-keras."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from . import _checkpoint, _core, _keras_files, _keras_monitors, _keras_plan, _memory, _progress
from ._errors import warn
from ._options import PathLike
from ._restore import restore_into
from ._run import Run
from ._schedule import SavingCallback, SavingOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MONITORS = "keras_callbacks"

Logs = Mapping[str, Any] | None


def _scalars(logs: Logs) -> dict[str, float]:
    return {name: float(value) for name, value in (logs or {}).items() if np.ndim(value) == 0}


class _Callback:
    """What both libraries ask of a callback. It derives from neither's class, so that one serves both."""

    model: Any = None
    params: Mapping[str, Any] = {}

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Mapping[str, Any]) -> None:
        self.params = params

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_implements_"):
            return lambda: name == "_implements_train_batch_hooks"
        if name.startswith("on_"):
            return _ignore
        raise AttributeError(name)


def _ignore(*arguments: Any, **keywords: Any) -> None:
    pass


class _StartingEpoch:
    """Stands in for the training state that tf-keras's `fit` asks where to start."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def maybe_load_initial_counters_from_ckpt(
        self, steps_per_epoch: int, initial_epoch: int, mode: str
    ) -> tuple[int, int]:
        return self._epoch, 0


class Checkpoint(SavingCallback, _Callback):
    """Saves the model and its optimizer into a run, and resumes from there by itself.

    It saves at each epoch's end, with that epoch's metrics, unless another schedule is given; and after SIGTERM.
    Keras cannot start in mid-epoch, so an epoch that was interrupted begins again, from the saved weights.
    EarlyStopping, ReduceLROnPlateau and ModelCheckpoint get their best scores and their patience back too.

    Args:
        every_epochs, every_steps, every_minutes: The schedule.
        template: Also write a file each epoch, named such as "model-{epoch:02d}-{val_loss:.3f}.keras". Epochs count
            from 1, and a bare name is put in the run's folder.
        state: More to save and restore, such as a random generator.

    Attributes:
        step: Batches done so far, counting those of earlier processes.
    """

    def __init__(
        self, run: Run | PathLike, *, state: dict[str, Any] | None = None, **options: "Unpack[SavingOptions]"
    ) -> None:
        super().__init__(run, **options)
        self.step = 0
        self._others: list[Any] = []
        self._more = {} if state is None else state
        self._position = {"epoch": 0, "batch": 0}

    @property
    def best(self) -> float | None:
        """The best value so far of the run's metric, from this process or an earlier one."""
        entries = self.run.best() if self.run.metric else []
        return entries[0].metrics.get(self.run.metric or "") if entries else None

    def _state(self) -> dict[str, Any]:
        return {**self._more, "model": self.model, "optimizer": self.model.optimizer, "position": self._position}

    def _whole_state(self) -> dict[str, Any]:
        return {**self._state(), _MONITORS: _keras_monitors.capture(self._others)}

    def set_params(self, params: Mapping[str, Any]) -> None:
        super().set_params(params)
        self._others = _keras_monitors.move_to_the_end(self)

    def on_train_begin(self, logs: Logs = None) -> None:
        self.model._tensorkeep_run_path = self.run.path
        self.run._metadata = _keras_plan.metadata_for(self.model, "model")
        self.run.should_stop()
        state = self._state()

        def load(core: _core.Checkpoint) -> None:
            saved = _checkpoint.Checkpoint(core)
            restore_into(state, saved, partial=False, rename=None, generators=True)
            _keras_monitors.restore(self._others, saved.tree.get(_MONITORS, {}))

        if (entry := self.run._resume(load)) is None:
            return
        self._more.update({key: state[key] for key in self._more})
        self.step, self._position = entry.step, state["position"]
        self._schedule.mark_saved(entry.step)
        epoch, batch = self._position["epoch"], self._position["batch"]
        if batch:
            warn(
                f"the position in the data cannot be restored: epoch {epoch + 1} begins again, not at batch {batch + 1}"
            )
        self._set_first_epoch(epoch)

    def _set_first_epoch(self, epoch: int | None) -> None:
        if type(self.model).fit.__module__.startswith("tf_keras"):
            self.model._training_state = None if epoch is None else _StartingEpoch(epoch)
        else:
            self.model._initial_epoch = epoch

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._position = {"epoch": epoch, "batch": 0}

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.step += batch + 1 - self._position["batch"]
        self._position["batch"] = batch + 1
        # The last batch's save waits for the epoch's end, so that resuming need not repeat the epoch.
        if batch + 1 != self.params.get("steps"):
            self._save_if(self._schedule.is_due_at_step(self.step), None)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.model.stop_training and self.run._stop.received and self._position["batch"] != self.params.get("steps"):
            return
        self._position = {"epoch": epoch + 1, "batch": 0}
        if self._template:
            _keras_files.write(self.model, self._path_for({**_scalars(logs), "epoch": epoch + 1}))
        is_last = epoch + 1 == self.params.get("epochs") or self.model.stop_training
        self._save_if(is_last or self._schedule.is_due_at_epoch(epoch + 1, self.step, logs), _scalars(logs))

    def on_train_end(self, logs: Logs = None) -> None:
        self._set_first_epoch(None)
        self.run.close()

    def _save_if(self, is_due: bool, metrics: Mapping[str, float] | None) -> None:
        if self._schedule.save_if(is_due, self.step, self._whole_state, metrics):
            self._schedule.exit_unless_handled()
            self.model.stop_training = True


class Progress(_Callback):
    """A tqdm bar for each epoch, for terminals, notebooks and log files. Give `fit` `verbose=0` with it."""

    def __init__(self, *, file: TextIO | None = None, log_every: float = 30) -> None:
        self._progress = _progress.Progress(file=file, log_every=log_every)
        self._done = 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._progress.epochs, self._done = self.params.get("epochs"), 0
        self._progress.begin(epoch, self.params.get("steps"))

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._progress.show(_scalars(logs))
        self._progress.advance(batch + 1 - self._done)
        self._done = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._progress.show(_scalars(logs))
        self._progress.end()


class MemoryWatch(_Callback, _memory.MemoryWatch):
    """`tensorkeep.MemoryWatch` for each epoch. It records in the `Checkpoint` callback's run, unless given another."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.run is None and (path := getattr(self.model, "_tensorkeep_run_path", None)):
            self.run = Run(path)
        self.end_epoch(epoch)

    def on_train_end(self, logs: Logs = None) -> None:
        self.close()
