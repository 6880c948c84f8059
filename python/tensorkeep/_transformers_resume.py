"""A Trainer resumes from a folder that holds only its counters, and asks us for all else."""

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

from . import _core, _loaders, _sharding
from ._checkpoint import Checkpoint
from ._errors import Error, MismatchError, warn
from ._patches import Patches
from ._restore import read_part, restore
from ._run import Run
from ._schedule import step_at
from ._transformers_model import ModelState

_transformers: Any = importlib.import_module("transformers")

_STATE_FILE = "trainer_state.json"
_LARGE_BYTES = 1 << 20


def _step_in_folder(folder: str) -> int:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return int(json.loads(Path(folder, _STATE_FILE).read_text())["global_step"])
    return 0


def stateful_callbacks(trainer: Any) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, _transformers.trainer_callback.ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback)
    return found


class Resumption:
    """Its `position` follows the training's loader, once there is one."""

    def __init__(
        self, trainer: Any, run: Run, model: ModelState, more: Mapping[str, Any], cleanup: contextlib.ExitStack
    ) -> None:
        self._trainer, self._run, self._model, self._more, self._cleanup = trainer, run, model, more, cleanup
        self._patches = cleanup.enter_context(Patches())
        self._patches.wrap(trainer, "get_train_dataloader", self._follow_loader)
        self.position: _loaders.Position | None = None
        #: The step that is resumed from, until its random generators have been restored.
        self._resumed: Checkpoint | None = None
        #: Of data without a length, the Trainer counts the passes from 0 again.
        self._earlier_passes = 0

    def is_pending(self) -> bool:
        return self._resumed is not None

    def choose_start(self, given: Any) -> Any:
        """What the Trainer is to resume from. Of the run's newest step and a folder of the Trainer's, the further."""
        is_path = isinstance(given, str | os.PathLike)
        chosen: list[Checkpoint] = []
        if is_path and (step := step_at(self._run, given)) is not None:
            self._check(self._run.open(step), chosen)
            return self._stand_in_for(chosen[-1])
        output = self._trainer.args.output_dir
        own = os.fspath(given) if is_path else None
        if given is True and os.path.isdir(output):
            own = _transformers.trainer_utils.get_last_checkpoint(output)
        entry = self._run.resume(lambda checkpoint: self._check(checkpoint, chosen))
        # Of a folder that is not there, the Trainer says so.
        if entry is None or (own and (_step_in_folder(own) > entry.step or not os.path.isdir(own))):
            return own
        if is_path:
            warn(f"going on from step {entry.step} of {self._run.path}, not from {own}, which is no further")
        return self._stand_in_for(chosen[-1])

    def _check(self, checkpoint: Checkpoint, chosen: list[Checkpoint]) -> None:
        """The model and the optimizer are not ready yet, and by then it is too late to fall back."""
        if checkpoint._core.state_was_removed:
            raise MismatchError(f"{checkpoint.path}: it has kept only its model, so the training cannot go on from it")
        if "trainer_state" not in checkpoint.tree:
            raise Error(f"{checkpoint.path}: no attached Trainer saved it\n  hint: give the run a folder of its own")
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
        self._patches.wrap(trainer, "get_resumed_dataloader", self._resume_loader)
        self._patches.wrap(trainer, "_run_epoch", self._run_epoch)
        return folder

    def _restore(self, checkpoint: Checkpoint) -> None:
        trainer, tree = self._trainer, checkpoint.tree
        self._model.require_same_base(checkpoint)
        self._model.take_over_new_weights(checkpoint)
        state = {**self._more, **self._model.to_restore(checkpoint)}
        if "optimizer" in tree:
            state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        else:
            warn(f"step {checkpoint.step} has no optimizer (save_only_model), so that and the schedule start afresh")
        restore(state, checkpoint)
        if trainer.is_world_process_zero():
            _transformers.logging.get_logger("transformers.trainer").warning(f"Resuming from {checkpoint.path}")
        if hasattr(trainer, "_buffered_inputs"):
            warn("generations are not saved, so any that were waiting for later steps are made again")
        _sharding.warn_of_new_buckets(trainer.model_wrapped)
        if trainer.args.ignore_data_skip:
            warn("with ignore_data_skip, the epoch that was interrupted begins again")
        if isinstance(self._more, MutableMapping):
            self._more.update({key: state[key] for key in self._more})
        saved = trainer.state.stateful_callbacks
        for name, callbacks in stateful_callbacks(trainer).items():
            states = saved.get(name, [])
            for callback, one in zip(callbacks, states if isinstance(states, list) else [states], strict=False):
                vars(callback).update(one.get("attributes", {}))

    def _follow_loader(self, get_loader: Callable[[], Any]) -> Any:
        loader = get_loader()
        self.position = _loaders.Position(loader) if _loaders.needs_position(loader) else None
        if self.position:
            self._cleanup.callback(self.position.close)
        return loader

    def _saved_position(self) -> dict[str, Any] | None:
        if self._resumed is None or self.position is None or not self._resumed.tree.get("loader"):
            return None
        return dict(read_part(self._resumed, ["loader"])["loader"])

    def _was_finished(self) -> bool:
        trainer = self._trainer
        return trainer.state.global_step >= trainer.state.max_steps or any(
            callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
            for callback in trainer.callback_handler.callbacks
            if isinstance(callback, _transformers.EarlyStoppingCallback)
        )

    def _run_epoch(self, run_epoch: Callable[..., None], **given: Any) -> None:
        if self._resumed is not None and self._was_finished():
            self._trainer.control.should_training_stop = True
            return
        is_counted = _transformers.trainer_utils.has_length(given["train_dataloader"])
        if not is_counted and not self._trainer.args.ignore_data_skip and (saved := self._saved_position()):
            assert self._resumed is not None
            self._earlier_passes = self._resumed.tree["epochs_done"]
            given["steps_trained_in_current_epoch"] = saved["batches"] or 0
        elif is_counted and self._resumed is not None and self._resumed.tree["epochs_done"] != given["epoch"]:
            warn("the epochs are not as long as they were, so the position in the data is found by counting")
        given["epoch"] += self._earlier_passes
        given["epochs_trained"] += self._earlier_passes
        run_epoch(**given)

    def _resume_loader(self, skip: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        """The Trainer's own way restores the generators a batch late, which shows if the collator is random."""
        saved = self._saved_position()
        if self.position is None or saved is None or saved["batches"] != batches:
            warn("the data or its batches are not as they were, so the position in it is found by counting")
            return skip(loader, batches)
        self.position.load_state_dict(saved)
        self._restore_generators()
        return loader

    def _restore_generators(self) -> None:
        if self._resumed is None:
            return
        saved = self._saved_position()
        if self.position and saved and self.position.is_unused():
            self.position.load_state_dict({**saved, "batches": None})
        trainer = self._trainer
        has_evaluated = any(key.startswith("eval_") for record in trainer.state.log_history for key in record)
        if trainer.args.dataloader_persistent_workers and has_evaluated and trainer.eval_dataset is not None:
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                _loaders.start_lasting_workers(trainer.get_eval_dataloader(name))
        checkpoint, self._resumed = self._resumed, None
        restore({}, checkpoint)
