"""Callbacks and a checkpoint plugin for Lightning."""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from . import _checkpoint, _core, _exit, _memory, _progress, _state
from ._errors import warn
from ._options import PathLike, absolute
from ._pack import pack
from ._restore import restore_into
from ._schedule import SavingCallback

# The two packages have separate classes, and each takes only its own.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_pl: Any = importlib.import_module("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch")

_AT_EPOCH_END = "at_epoch_end"

__all__ = ["Checkpoint", "CheckpointIO", "MemoryWatch", "Progress"]


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    return _state.as_metrics({name: value for name, value in metrics.items() if getattr(value, "ndim", 0) == 0})


class Checkpoint(SavingCallback, _pl.callbacks.Checkpoint):  # type: ignore[misc]
    """Saves all that Lightning would into a run, with the random generators, and resumes from there by itself.

    It saves at each epoch's end, with the logged metrics, unless another schedule is given; and after SIGTERM.
    To resume in mid-epoch at the right batch, train from torchdata's StatefulDataLoader.

    Args:
        every_epochs, every_steps, every_minutes: The schedule.
        template: Also write a file each epoch, named such as "model-{epoch}-{val_loss:.3f}.ckpt". Epochs count from
            0, as Lightning's do, and a bare name is put in the run's folder. An epoch without the score has no file.
    """

    _resumed: _checkpoint.Checkpoint | None = None
    _loader_states: Any = None
    _at_boundary = False
    _before_validation: Mapping[str, Any] = {}
    #: For each metric that validation logs, the step that it was measured at.
    _measured_at: Mapping[str, int] = {}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self.run.should_stop()

        def load(core: _core.Checkpoint) -> None:
            self._resumed = _checkpoint.Checkpoint(core)
            saved = self._resumed.load("torch")
            saved.pop(_state.RANDOM_STATE_KEY, None)
            self._loader_states = saved["loops"]["fit_loop"]["state_dict"].get("combined_loader")
            # Lightning has already looked for a checkpoint by now, and restores whatever is left here.
            trainer._checkpoint_connector._loaded_checkpoint = saved

        if entry := self.run._resume(load):
            self._schedule.mark_saved(entry.step)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # By now the loaders have been started at their saved positions, and have drawn random numbers for that.
        resumed, self._resumed = self._resumed, None
        if resumed is None:
            return
        loop = trainer.fit_loop
        if resumed.tree[_AT_EPOCH_END] and self._loader_states:
            # Lightning leaves the loaders alone at an epoch's end, but their generators decide the next shuffle.
            loop._combined_loader._load_state_dicts(self._loader_states)
            iter(loop._data_fetcher)
        restore_into({}, resumed, partial=False, rename=None, generators=True)
        if resumed.tree[_AT_EPOCH_END]:
            # The new epoch starts them as the first process would have.
            for loader in loop._combined_loader.flattened:
                _pl.loops.fit_loop._set_sampler_epoch(loader, loop.epoch_progress.current.processed)
            iter(loop._data_fetcher)
        elif not all(map(_state.has_state_dict, loop._combined_loader.flattened)):
            warn("the position in the data cannot be restored: use torchdata's StatefulDataLoader for that")

    def on_train_batch_start(self, *arguments: Any) -> None:
        self._at_boundary = False

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        self._at_boundary = True
        # The last batch's save waits for the epoch's end, and for its scores.
        if not trainer.is_last_batch and not trainer.fit_loop._should_accumulate():
            self._save_if(trainer, self._schedule.is_due_at_step(trainer.global_step), None)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        fresh = [
            name for name, value in trainer.callback_metrics.items() if value is not self._before_validation.get(name)
        ]
        self._measured_at = {**self._measured_at, **dict.fromkeys(fresh, trainer.global_step)}
        if not trainer.is_last_batch:
            self._save_if(trainer, True, self._fresh_metrics(trainer))

    def _fresh_metrics(self, trainer: Any) -> dict[str, float]:
        """Lightning goes on showing the last validation's scores, which other weights earned."""
        step, metrics = trainer.global_step, _scalars(trainer.callback_metrics)
        return {name: value for name, value in metrics.items() if self._measured_at.get(name, step) == step}

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        epoch, step, metrics = trainer.current_epoch, trainer.global_step, self._fresh_metrics(trainer)
        self._write_template(trainer, {**metrics, "epoch": epoch, "step": step})
        is_last = epoch + 1 == trainer.max_epochs or trainer.should_stop or step == trainer.max_steps
        is_due = self._schedule.is_due_at_epoch(epoch + 1, step, metrics)
        self._save_if(trainer, is_due or is_last, metrics, at_epoch_end=True)

    def _write_template(self, trainer: Any, fields: Mapping[str, float]) -> None:
        if not self._template:
            return
        try:
            path = self._path_for(fields)
        except KeyError:
            if trainer.enable_validation and trainer.global_step not in self._measured_at.values():
                return
            raise
        trainer.save_checkpoint(path)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        # Lightning raises for SIGTERM at the end of a step, which may come before our next look.
        is_signal = isinstance(exception, SystemExit) and trainer.received_sigterm
        if is_signal and self._at_boundary and trainer.global_step != self._schedule.saved_step:
            self._save_if(trainer, True, None)
        self.run.close()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.run.close()

    def _save_if(
        self, trainer: Any, is_due: bool, metrics: Mapping[str, float] | None, at_epoch_end: bool = False
    ) -> None:
        def state() -> Any:
            saved = trainer._checkpoint_connector.dump_checkpoint(False)
            # These built the module, may be any objects, and are not read when resuming.
            for key in ("hyper_parameters", "hparams_name", "hparams_type", "datamodule_hyper_parameters"):
                saved.pop(key, None)
            return {**saved, _AT_EPOCH_END: at_epoch_end} if trainer.is_global_zero or self.run._place[1] > 1 else None

        if self._schedule.save_if(is_due, trainer.global_step, state, metrics):
            trainer._signal_connector.received_sigterm = True


class CheckpointIO(_pl.plugins.io.TorchCheckpointIO):  # type: ignore[misc]
    """Makes Lightning's own `.ckpt` files cost one memory copy, and makes them atomic, durable and verified.

    Example:
        >>> Trainer(plugins=[tk.lightning.CheckpointIO()])
    """

    def __init__(self) -> None:
        self._saver = _core.Saver()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        _exit.unfinished.add(self)
        packed = pack(_state.capture(checkpoint, keep_objects=True))
        self._saver.save(packed, os.fsencode(absolute(path)), {"to": "torch", "force": True})

    def load_checkpoint(self, path: PathLike, *arguments: Any, **keywords: Any) -> Any:
        self._saver.wait()
        _core.prove([tensor._data for tensor in _checkpoint.open(path).values()])
        return super().load_checkpoint(path, *arguments, **keywords)

    def remove_checkpoint(self, path: PathLike) -> None:
        # An old checkpoint goes only once the one that replaces it is durable.
        self._saver.wait()
        super().remove_checkpoint(path)

    def close(self) -> None:
        """Return once the last save is durable."""
        _exit.unfinished.discard(self)
        self._saver.close()

    def teardown(self) -> None:
        self.close()


class Progress(_pl.callbacks.ProgressBar):  # type: ignore[misc]
    """A tqdm bar for each epoch, with running means of the loss and of what is logged with `prog_bar=True`."""

    def __init__(self, *, file: TextIO | None = None, log_every: float = 30) -> None:
        super().__init__()
        self._progress = _progress.Progress(file=file, log_every=log_every)
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._is_enabled and self._progress._bar is None:
            total = trainer.num_training_batches
            self._progress.epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
            self._progress.begin(trainer.current_epoch, total if isinstance(total, int) else None, index)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *arguments: Any) -> None:
        if self._progress._bar is not None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            # Lightning hands over the loss as it scaled it for accumulation.
            own = {} if loss is None else {"loss": loss * trainer.accumulate_grad_batches}
            logged = {name: value for name, value in trainer.progress_bar_metrics.items() if not name.startswith("val")}
            self._progress.record({**own, **logged})
            self._progress.advance()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._progress.show({k: v for k, v in _scalars(trainer.callback_metrics).items() if k.startswith("val")})
        self._progress.end()

    def on_exception(self, *arguments: Any) -> None:
        self._progress.end()


class MemoryWatch(_memory.MemoryWatch, _pl.Callback):  # type: ignore[misc]
    """`tensorkeep.MemoryWatch` for each epoch. It records in the `Checkpoint` callback's run, unless given another."""

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.is_global_zero:
            self.run = self.run or next((c.run for c in trainer.callbacks if isinstance(c, Checkpoint)), None)
            self.end_epoch(trainer.current_epoch)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.close()
