"""Lightning's own checkpoint files, written by us."""

import inspect
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import _capture, _checkpoint, _core, _exit
from ._lightning import pl
from ._options import PathLike, absolute
from ._pack import pack


def _is_called_by_callback() -> bool:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), pl.callbacks.Checkpoint):
        frame = frame.f_back
    return frame is not None


class CheckpointIO(pl.plugins.io.TorchCheckpointIO):  # type: ignore[misc]
    """Makes Lightning's own `.ckpt` files cost one memory copy, and makes them atomic, durable and verified.

    Example:
        >>> Trainer(plugins=[tk.lightning.CheckpointIO()])
    """

    def __init__(self) -> None:
        self._is_between_trainings = False
        self._open()

    def _open(self) -> None:
        self._saver, self._pid = _core.Saver(), os.getpid()
        self._remover = ThreadPoolExecutor(1, "tensorkeep-removals")
        self._removals: list[Future[None]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def _finish_removals(self) -> None:
        """The saver is used by one thread at a time, and by one process."""
        if self._pid != os.getpid():
            self._open()
        removals, self._removals = self._removals, []
        for error in [removal.exception() for removal in removals]:
            if error:
                raise error

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        self._finish_removals()
        _exit.unfinished.add(self)
        packed = pack(_capture.capture(checkpoint, keep_objects=True))
        self._saver.save(packed, os.fsencode(absolute(path)), {"to": "torch", "force": True})
        # After a training, and before SLURM requeues it, the process may end or another may read the file at once.
        is_last_word = self._is_between_trainings and not _is_called_by_callback()
        if is_last_word or os.path.basename(path).startswith("hpc_ckpt_"):
            self.close()

    def load_checkpoint(self, path: PathLike, *arguments: Any, **keywords: Any) -> Any:
        self._finish_removals()
        self._saver.wait()
        _core.prove([tensor._data for tensor in _checkpoint.open(path).values()])
        return super().load_checkpoint(path, *arguments, **keywords)

    def remove_checkpoint(self, path: PathLike) -> None:
        """An old checkpoint goes only once the one that replaces it is durable. Training does not wait for that."""
        if self._pid != os.getpid():
            self._open()
        _exit.unfinished.add(self)
        self._removals.append(self._remover.submit(self._remove_after_save, absolute(path), list(self._removals)))
        if self._is_between_trainings and not _is_called_by_callback():
            self._finish_removals()

    def _remove_after_save(self, path: str, earlier: list[Future[None]]) -> None:
        # A failed save is raised only once.
        if not any(removal.exception() for removal in earlier):
            self._saver.wait()
            super().remove_checkpoint(path)

    def close(self) -> None:
        """Return once the last save is durable."""
        _exit.unfinished.discard(self)
        try:
            self._finish_removals()
        finally:
            self._saver.close()

    def teardown(self) -> None:
        self._is_between_trainings = True
        self.close()
