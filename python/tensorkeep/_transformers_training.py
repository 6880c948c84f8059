"""One call of a Trainer's `train`: the Trainer's methods for saving and resuming give way to ours."""

import contextlib
import dataclasses
import importlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from . import _capture, _core, _loaders, _transformers_model
from ._checkpoint import Checkpoint
from ._errors import Error, MismatchError, warn
from ._patches import Patches
from ._restore import read_part, restore
from ._run import Run
from ._schedule import Schedule, step_at

_transformers: Any = importlib.import_module("transformers")

_STATE_FILE = "trainer_state.json"
#: A subclass that overrides one of these may keep more than we save.
_REPLACED = (
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "_save_rng_state",
    "_load_rng_state",
)
_LARGE_BYTES = 1 << 20
_TIMINGS = ("_runtime", "_per_second", "_time")


def _metric_of(arguments: Any) -> str | None:
    name = arguments.metric_for_best_model
    return "eval_" + name.removeprefix("eval_") if name else None


def take_settings(trainer: Any, run: Run, has_more_state: bool) -> None:
    """Refuses what could not be resumed, and warns of what is left out."""
    arguments = trainer.args
    if trainer.is_deepspeed_enabled or getattr(trainer, "is_fsdp_xla_enabled", False):
        kind = "DeepSpeed" if trainer.is_deepspeed_enabled else "XLA's FSDP"
        raise Error(f"{kind}'s state cannot be saved in a run\n  hint: keep the Trainer's own checkpoints with it")
    metric = _metric_of(arguments)
    mode = ("max" if arguments.greater_is_better else "min") if metric else None
    if metric and run.metric and "eval_" + run.metric.removeprefix("eval_") == metric:
        metric = run.metric
    run.use_defaults(metric=metric, mode=mode, keep_last=arguments.save_total_limit or None)  # type: ignore[arg-type]
    if arguments.load_best_model_at_end and (run.metric, run.mode) != (metric, mode):
        raise Error(f"load_best_model_at_end wants the {mode} {metric}, but the run keeps the {run.mode} {run.metric}")
    if arguments.load_best_model_at_end and run.rules["keep_best"] == 0:
        raise Error("load_best_model_at_end needs the best checkpoint, but the run has keep_best=0")
    if arguments.push_to_hub and arguments.hub_strategy != "end":
        warn("a run's saves are not pushed to the Hub; `trainer.push_to_hub()` still pushes the model")
    overridden = [
        name
        for name in _REPLACED
        if getattr(type(trainer), name, None) is not getattr(_transformers.Trainer, name, None)
    ]
    if overridden and not has_more_state:
        warn(f"{type(trainer).__name__}.{overridden[0]} is no longer called; pass what else it keeps as state={{...}}")


def _step_in_folder(folder: str) -> int:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return int(json.loads(Path(folder, _STATE_FILE).read_text())["global_step"])
    return 0


class Training(_transformers.TrainerCallback):  # type: ignore[misc]
    """The Trainer resumes from a folder that holds only its counters, and asks us for all else."""

    def __init__(self, trainer: Any, run: Run, more: Mapping[str, Any], saves_scored_steps: bool) -> None:
        _capture.require_savable(more)
        self._trainer, self._run, self._more = trainer, run, more
        self._saves_scored_steps = saves_scored_steps
        self._schedule = Schedule(run)
        self._model = _transformers_model.ModelState(trainer)
        self._cleanup = contextlib.ExitStack()
        self._patches = self._cleanup.enter_context(Patches())
        self._files: dict[str, bytes] = {}
        self._position: _loaders.Position | None = None
        #: The step that is resumed from, until its random generators have been restored.
        self._resumed: Checkpoint | None = None
        self._scores: dict[str, float] = {}
        self._scored_step = -1
        self._is_save_put_off = False
        self._is_epoch_over = False
        self._saved_step = 0
        self._is_stop_agreed = False
        self._has_stopped = False

    def __enter__(self) -> "Training":
        trainer = self._trainer
        self._patches.replace(trainer, "_save_checkpoint", lambda *arguments, **keywords: self._save_when_asked())
        self._patches.wrap(trainer, "get_train_dataloader", self._follow_loader)
        self._patches.wrap(trainer, "_maybe_log_save_evaluate", self._end_turn)
        self._patches.wrap(trainer.callback_handler, "on_train_end", self._end_training)
        trainer.add_callback(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._trainer.remove_callback(self)
        with self._cleanup:
            self._run.close()

    def choose_start(self, given: Any) -> Any:
        """What the Trainer is to resume from. Of the run's newest step and a folder of the Trainer's, the further."""
        is_path = isinstance(given, str | os.PathLike)
        if is_path and (step := step_at(self._run, given)) is not None:
            return self._stand_in_for(self._run.open(step))
        output = self._trainer.args.output_dir
        own = os.fspath(given) if is_path else None
        if given is True and os.path.isdir(output):
            own = _transformers.trainer_utils.get_last_checkpoint(output)
        chosen: list[Checkpoint] = []
        entry = self._run.resume(lambda checkpoint: self._check(checkpoint, chosen))
        if entry is None or (own and _step_in_folder(own) > entry.step):
            return own
        if is_path:
            warn(f"going on from step {entry.step} of {self._run.path}, not from {own}, which is no further")
        return self._stand_in_for(chosen[-1])

    def _check(self, checkpoint: Checkpoint, chosen: list[Checkpoint]) -> None:
        """The model and the optimizer are not ready yet, and by then it is too late to fall back."""
        if "trainer_state" not in checkpoint.tree:
            raise Error(f"{checkpoint.path}: no attached Trainer saved it\n  hint: give the run a folder of its own")
        if checkpoint._core.state_was_removed:
            raise MismatchError(f"{checkpoint.path}: it has kept only its model, so the training cannot go on from it")
        rank, ranks = self._run.rank, self._run.world_size
        # The ranks share the large tensors, which are the same on all. What is a rank's own is small.
        _core.prove(
            [
                tensor._data
                for name, tensor in checkpoint.items()
                if tensor._data.size < _LARGE_BYTES or zlib.crc32(name.encode()) % ranks == rank
            ]
        )
        chosen.append(checkpoint)

    def _stand_in_for(self, checkpoint: Checkpoint) -> str:
        trainer, self._resumed = self._trainer, checkpoint
        known = {field.name for field in dataclasses.fields(_transformers.TrainerState)}
        counters = {name: one for name, one in json.loads(checkpoint.tree["trainer_state"]).items() if name in known}
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        Path(folder, _STATE_FILE).write_text(json.dumps(counters))
        for name in ("_load_from_checkpoint", "_load_scaler"):
            self._patches.replace(trainer, name, lambda *arguments, **keywords: None)
        self._patches.replace(trainer, "_load_optimizer_and_scheduler", lambda folder: self._restore(checkpoint))
        self._patches.replace(trainer, "_load_rng_state", lambda folder: self._restore_generators())
        if hasattr(trainer, "get_resumed_dataloader"):
            self._patches.wrap(trainer, "get_resumed_dataloader", self._resume_loader)
        return folder

    def _restore(self, checkpoint: Checkpoint) -> None:
        trainer, tree = self._trainer, checkpoint.tree
        state = {**self._more, **self._model.to_restore()}
        if "optimizer" in tree:
            state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        else:
            warn(f"step {checkpoint.step} has no optimizer (save_only_model), so that and the schedule start afresh")
        restore(state, checkpoint)
        if isinstance(self._more, MutableMapping):
            self._more.update({key: state[key] for key in self._more})
        saved = trainer.state.stateful_callbacks
        for name, callbacks in self._stateful_callbacks().items():
            states = saved.get(name, [])
            for callback, one in zip(callbacks, states if isinstance(states, list) else [states], strict=False):
                vars(callback).update(one.get("attributes", {}))

    def _stateful_callbacks(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, _transformers.trainer_callback.ExportableState):
                found.setdefault(type(callback).__name__, []).append(callback)
        return found

    def _follow_loader(self, get_loader: Callable[[], Any]) -> Any:
        loader = get_loader()
        self._position = _loaders.Position(loader) if _loaders.needs_position(loader) else None
        if self._position:
            self._cleanup.callback(self._position.close)
        return loader

    def _saved_position(self) -> dict[str, Any] | None:
        if self._resumed is None or self._position is None or not self._resumed.tree.get("loader"):
            return None
        return dict(read_part(self._resumed, ["loader"])["loader"])

    def _resume_loader(self, skip: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        """The Trainer's own way restores the generators a batch late, which shows if the collator is random."""
        state = self._trainer.state
        if state.global_step >= state.max_steps:
            self._trainer.control.should_training_stop = self._has_stopped = True
            return []
        saved = self._saved_position()
        if self._position is None or saved is None or saved["batches"] != batches:
            warn("the data or its batches are not as they were, so the position in it is found by counting")
            return skip(loader, batches)
        self._position.load_state_dict(saved)
        self._restore_generators()
        return loader

    def _restore_generators(self) -> None:
        if self._resumed is None:
            return
        saved = self._saved_position()
        if self._position and saved and self._position.is_unused():
            self._position.load_state_dict({**saved, "batches": None})
        trainer = self._trainer
        has_evaluated = any(key.startswith("eval_") for record in trainer.state.log_history for key in record)
        if trainer.args.dataloader_persistent_workers and has_evaluated and trainer.eval_dataset is not None:
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                _loaders.start_lasting_workers(trainer.get_eval_dataloader(name))
        checkpoint, self._resumed = self._resumed, None
        restore({}, checkpoint)

    def on_train_begin(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        if state.is_hyper_param_search:
            raise Error("a search's trials cannot share one run\n  hint: search with a Trainer that is not attached")
        if self._resumed is not None and arguments.ignore_data_skip:
            warn("with ignore_data_skip, the epoch that was interrupted begins again")
        self._files = self._model.side_files()
        self._saved_step = state.global_step
        self._run.should_stop()

    def on_evaluate(self, arguments: Any, state: Any, control: Any, metrics: Mapping[str, Any], **others: Any) -> None:
        if state.global_step != self._scored_step:
            self._scores, self._scored_step = {}, state.global_step
        for name, value in metrics.items():
            if name.startswith("eval_") and not name.endswith(_TIMINGS) and isinstance(value, int | float):
                self._scores[name] = float(value)

    def on_step_end(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_epoch_over = False
        self._is_stop_agreed = self._run.agree(False, wait=False)[1]

    def on_epoch_end(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_epoch_over = True
        if self._has_stopped:
            control.should_save = control.should_evaluate = False

    def _is_before_end_of_epoch(self) -> bool:
        """An evaluation at the epoch's end follows its last step, and a resume from before that would leave it out."""
        return not self._is_epoch_over and float(self._trainer.state.epoch or 0).is_integer()

    def _save_when_asked(self) -> None:
        if self._is_before_end_of_epoch():
            self._is_save_put_off = True
        else:
            self._save()

    def _end_turn(self, log_evaluate_and_save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """After each step, and after each epoch."""
        was_scored = self._scored_step
        log_evaluate_and_save(*arguments, **keywords)
        trainer = self._trainer
        is_candidate = self._saves_scored_steps and self._scored_step != was_scored
        is_last = trainer.control.should_training_stop and not self._has_stopped
        self._is_save_put_off |= (
            is_candidate or is_last or self._is_stop_agreed
        ) and self._saved_step != trainer.state.global_step
        if self._is_before_end_of_epoch():
            return
        if self._is_save_put_off:
            self._save()
        if self._is_stop_agreed:
            self._run.wait()
            self._schedule.exit_unless_handled()
            self._is_stop_agreed = False
            trainer.control.should_training_stop = self._has_stopped = True

    def _save(self) -> None:
        trainer, counters = self._trainer, self._trainer.state
        trainer.store_flos()
        for name, callbacks in self._stateful_callbacks().items():
            states = [callback.state() for callback in callbacks]
            counters.stateful_callbacks[name] = states if len(states) > 1 else states[0]
        if counters.best_global_step == counters.global_step:
            # One of the Trainer's own checkpoints, from before it was attached, is no longer the best.
            counters.best_model_checkpoint = None
        fields = {field.name: getattr(counters, field.name) for field in dataclasses.fields(counters)}
        # These two would make each rank's copy differ. The Trainer sets them when it starts.
        fields |= {"is_local_process_zero": True, "is_world_process_zero": True}
        state = {**self._more, **self._model.to_save(), "trainer_state": json.dumps(fields), "loader": self._position}
        if not trainer.args.save_only_model:
            state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        scores = self._scores if self._scored_step == counters.global_step else None
        roles = {key: role for key, role in _transformers_model.ROLES.items() if key in state}
        self._run.save(counters.global_step, state, scores, files=self._files, roles=roles)
        self._saved_step, self._is_save_put_off = counters.global_step, False

    def _end_training(
        self, tell_callbacks: Callable[..., Any], arguments: Any, state: Any, control: Any, **others: Any
    ) -> Any:
        self._run.wait()
        # The Trainer has itself loaded a best that is one of its own checkpoints.
        best = self._run.best() if self._run.metric and state.best_model_checkpoint is None else []
        if (
            best
            and arguments.metric_for_best_model
            and (self._run.metric or "").removeprefix("eval_") == arguments.metric_for_best_model.removeprefix("eval_")
        ):
            state.best_model_checkpoint, state.best_global_step = best[0].path, best[0].step
        if best and arguments.load_best_model_at_end:
            self._model.restore_weights(self._run.open(best[0].step))
        return tell_callbacks(arguments, state, control, **others)
