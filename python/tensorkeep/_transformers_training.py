"""One call of a Trainer's `train`: the Trainer's method for saving gives way to ours."""

import contextlib
import dataclasses
import importlib
import json
import numbers
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from . import _capture, _transformers_files, _transformers_model
from ._errors import Error, warn
from ._patches import Patches
from ._run import Run
from ._schedule import Schedule
from ._transformers_resume import Resumption, stateful_callbacks
from ._transformers_settings import has_runs_metric

_transformers: Any = importlib.import_module("transformers")

_TIMINGS = ("_runtime", "_per_second", "_time")


class Training(_transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, trainer: Any, run: Run, more: Mapping[str, Any], saves_scored_steps: bool, may_differ: Collection[str]
    ) -> None:
        _capture.require_savable(more)
        self._trainer, self._run, self._more = trainer, run, more
        self._saves_scored_steps = saves_scored_steps
        self._model = _transformers_model.ModelState(trainer, may_differ)
        self._cleanup = contextlib.ExitStack()
        self.resumption = Resumption(trainer, run, self._model, more, self._cleanup)
        self._files: dict[str, bytes] = {}
        self._scores: dict[str, float] = {}
        self._scored_step = -1
        self._has_new_scores = False
        self._is_save_wanted = False
        self._epoch, self._is_epoch_over = 0, False
        self._saved_step = 0
        self._is_stop_agreed = False
        self._has_stopped = False

    def __enter__(self) -> "Training":
        trainer, patches = self._trainer, self._cleanup.enter_context(Patches())
        patches.replace(trainer, "_save_checkpoint", self._note_request)
        patches.wrap(trainer, "_hp_search_setup", self._refuse_search)
        patches.wrap(trainer, "_evaluate", self._evaluate)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._end_turn)
        patches.wrap(trainer.callback_handler, "on_save", self._tell_of_save)
        patches.wrap(trainer.callback_handler, "on_train_end", self._end_training)
        trainer.add_callback(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._trainer.remove_callback(self)
        with self._cleanup:
            self._run.close()

    def _refuse_search(self, set_up: Callable[[Any], None], trial: Any) -> None:
        if trial is not None:
            raise Error("a search's trials cannot share one run\n  hint: search with a Trainer that is not attached")
        set_up(trial)

    def on_train_begin(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        self._files = _transformers_files.lasting_files(self._trainer)
        # So that one that cannot be written is refused before the training.
        _transformers_files.configuration(self._trainer)
        self._saved_step = state.global_step
        self._run.should_stop()

    def _evaluate(self, evaluate: Callable[..., Mapping[str, Any]], *arguments: Any, **keywords: Any) -> Any:
        """A subclass may add scores after the callbacks have been told."""
        if self.resumption.is_pending():
            # That of `eval_on_start` would use up EarlyStoppingCallback's patience.
            return {}
        metrics = evaluate(*arguments, **keywords)
        self._scored_step, self._has_new_scores = self._trainer.state.global_step, True
        self._scores = {
            name: float(value)
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith(_TIMINGS) and isinstance(value, numbers.Real)
        }
        return metrics

    def on_step_end(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_epoch_over = self._has_new_scores = False
        self._is_stop_agreed = self._run.agree(False, wait=False)[1]

    def on_epoch_end(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_epoch_over = True
        if self._has_stopped:
            control.should_save = control.should_evaluate = False

    def _has_used_up_data(self) -> bool:
        position = self.resumption.position
        is_used_up = position is not None and position.batches is None
        return is_used_up or float(self._trainer.state.epoch or 0).is_integer()

    def _note_request(self, *arguments: Any, **keywords: Any) -> None:
        self._is_save_wanted = True

    def _tell_of_save(self, tell_callbacks: Callable[..., Any], arguments: Any, state: Any, *others: Any) -> Any:
        """They may write into the folder that the Trainer would have made. It stays only if they do."""
        folder = os.path.join(arguments.output_dir, f"checkpoint-{state.global_step}")
        os.makedirs(folder, exist_ok=True)
        control = tell_callbacks(arguments, state, *others)
        # No rank is still writing there.
        self._is_stop_agreed |= self._run.should_stop()
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        return control

    def _end_turn(self, log_evaluate_and_save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """After each step, and after each epoch."""
        log_evaluate_and_save(*arguments, **keywords)
        trainer = self._trainer
        self._epoch = keywords["epoch"] if "epoch" in keywords else arguments[4]
        is_best = trainer.args.load_best_model_at_end and trainer.state.best_global_step == trainer.state.global_step
        is_candidate = self._has_new_scores and (self._saves_scored_steps or is_best)
        self._is_save_wanted |= is_candidate or trainer.control.should_training_stop or self._is_stop_agreed
        # An evaluation at the epoch's end follows its last step, and a resume from before that would leave it out.
        if not self._is_epoch_over and self._has_used_up_data():
            return
        if self._saved_step != trainer.state.global_step and self._is_save_wanted:
            self._save()
        elif self._saved_step == trainer.state.global_step and self._has_new_scores:
            self._add_scores()
        self._is_save_wanted = self._has_new_scores = False
        if self._is_stop_agreed:
            self._run.wait()
            Schedule(self._run).exit_unless_handled()
            self._is_stop_agreed = False
            trainer.control.should_training_stop = self._has_stopped = True

    def _add_scores(self) -> None:
        """The Trainer ends an epoch that it cuts short, but a longer training goes on from before that."""
        self._run.wait()
        if self._run.rank == 0 and self._scores:
            self._run.score(self._saved_step, self._scores)
        # So that all ranks find the same best.
        self._is_stop_agreed |= self._run.should_stop()

    def _save(self) -> None:
        trainer, counters = self._trainer, self._trainer.state
        trainer.store_flos()
        for name, callbacks in stateful_callbacks(trainer).items():
            states = [callback.state() for callback in callbacks]
            counters.stateful_callbacks[name] = states if len(states) > 1 else states[0]
        if counters.best_global_step == counters.global_step:
            # One of the Trainer's own checkpoints, from before it was attached, is no longer the best.
            counters.best_model_checkpoint = None
        fields = {field.name: getattr(counters, field.name) for field in dataclasses.fields(counters)}
        # These two would make each rank's copy differ. The Trainer sets them when it starts.
        fields |= {"is_local_process_zero": True, "is_world_process_zero": True}
        state = {
            **self._more,
            **self._model.to_save(),
            "trainer_state": json.dumps(fields),
            "loader": self.resumption.position,
            "epochs_done": self._epoch + (self._is_epoch_over and self._has_used_up_data()),
        }
        if not trainer.args.save_only_model:
            state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        scores = self._scores if self._scored_step == counters.global_step else None
        roles = {key: role for key, role in _transformers_model.ROLES.items() if key in state}
        files = self._files | _transformers_files.configuration(trainer)
        self._run.save(counters.global_step, state, scores, files=files, roles=roles, metadata=self._model.metadata)
        self._saved_step = counters.global_step

    def _end_training(
        self, tell_callbacks: Callable[..., Any], arguments: Any, state: Any, control: Any, **others: Any
    ) -> Any:
        self._run.wait()
        # The Trainer has itself loaded a best that is one of its own checkpoints.
        if state.best_model_checkpoint is None and has_runs_metric(arguments, self._run):
            self._take_best(arguments, state)
        return tell_callbacks(arguments, state, control, **others)

    def _take_best(self, arguments: Any, state: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "passed over .* with no ")
            best = self._run.best() if any(entry.metrics for entry in self._run.history()) else []
        if best:
            state.best_model_checkpoint, state.best_global_step = best[0].path, best[0].step
        if best and arguments.load_best_model_at_end:
            self._model.restore_weights(self._run.open(best[0].step))
        elif arguments.load_best_model_at_end:
            warn("no step has a score, so the model is left as the training ended")
