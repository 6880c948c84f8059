"""Lightning's callbacks for progress and memory."""

from collections.abc import Mapping
from typing import Any, TextIO

from . import _memory, _progress
from ._lightning import pl, scalars
from ._lightning_checkpoint import Checkpoint


class Progress(pl.callbacks.ProgressBar):  # type: ignore[misc]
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
        self._progress.show({k: v for k, v in scalars(trainer.callback_metrics).items() if k.startswith("val")})
        self._progress.end()

    def on_exception(self, *arguments: Any) -> None:
        self._progress.end()


class MemoryWatch(_memory.MemoryWatch, pl.Callback):  # type: ignore[misc]
    """`tensorkeep.MemoryWatch` for each epoch. It records in the `Checkpoint` callback's run, unless given another."""

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.is_global_zero:
            self.run = self.run or next((c.run for c in trainer.callbacks if isinstance(c, Checkpoint)), None)
            self.end_epoch(trainer.current_epoch)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.close()
