"""Lightning's own checkpoint files, written by us."""

import inspect
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import _capture, _checkpoint, _core, _exit
from ._lightning import pl
from ._loaded import is_torch
from ._options import PathLike
from ._pack import pack
from ._paths import absolute

#: In a file whose optimizers have slots that are not contiguous: their strides, by their paths.
_STRIDES = "tensorkeep_strides"


def _calling_callback() -> Any:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), pl.callbacks.Checkpoint):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _slots_in(checkpoint: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    for number, optimizer in enumerate(checkpoint.get("optimizer_states", ())):
        for key, slots in optimizer.get("state", {}).items():
            if isinstance(slots, dict):
                yield from ((f"{number}/{key}/{name}", slots, name) for name in slots if is_torch(slots[name]))


def _with_strides_noted(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A fused step takes for granted that the slots of a channels-last weight are so too."""
    strides = {path: s[name].stride() for path, s, name in _slots_in(checkpoint) if not s[name].is_contiguous()}
    return {**checkpoint, _STRIDES: strides} if strides else checkpoint


def _take_strides(checkpoint: dict[str, Any]) -> None:
    strides = checkpoint.pop(_STRIDES, {})
    for path, slots, name in _slots_in(checkpoint):
        if path in strides:
            slots[name] = slots[name].new_empty_strided(slots[name].shape, strides[path]).copy_(slots[name])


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
        packed = pack(_capture.capture(_with_strides_noted(checkpoint), keep_objects=True))
        self._saver.save(packed, os.fsencode(absolute(path)), {"to": "torch", "force": True})
        caller = _calling_callback()
        if getattr(caller, "save_last", None) == "link":
            # It moves its link to this file at once.
            self._saver.wait()
        # After a training, and before SLURM requeues it, the process may end or another may read the file at once.
        is_last_word = self._is_between_trainings and caller is None
        if is_last_word or os.path.basename(path).startswith("hpc_ckpt_"):
            self.close()

    def load_checkpoint(self, path: PathLike, *arguments: Any, **keywords: Any) -> Any:
        self._finish_removals()
        self._saver.wait()
        _core.prove([tensor._data for tensor in _checkpoint.open(path).values()])
        checkpoint = super().load_checkpoint(path, *arguments, **keywords)
        _take_strides(checkpoint)
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        """An old checkpoint goes only once the one that replaces it is durable. Training does not wait for that."""
        if self._pid != os.getpid():
            self._open()
        _exit.unfinished.add(self)
        self._removals.append(self._remover.submit(self._remove_after_save, absolute(path), list(self._removals)))
        if self._is_between_trainings and _calling_callback() is None:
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
