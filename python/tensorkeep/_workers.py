"""Keeps a data loader's workers from spoiling the save that a signal asks for.

torchrun and SLURM send SIGTERM to every process of a job. The training needs its workers to finish its step.
"""

import inspect
import os
import signal
import threading
import weakref
from typing import Any

from ._loaded import is_instance

#: The signals of each request that may need the workers, for as long as it exists.
_shielded: weakref.WeakKeyDictionary[object, tuple[int, ...]] = weakref.WeakKeyDictionary()
_death_handlers: list[Any] = []


def shield_from(numbers: tuple[int, ...], owner: object) -> None:
    _shielded[owner] = numbers


def drop_shield(owner: object) -> None:
    _shielded.pop(owner, None)


def _is_forked_by_loader() -> bool:
    frame = inspect.currentframe()
    while frame:
        starts_workers = frame.f_code.co_name == "__init__"
        if starts_workers and is_instance(
            frame.f_locals.get("self"), "torch.utils.data.dataloader", "_BaseDataLoaderIter"
        ):
            return True
        frame = frame.f_back
    return False


def _heed_only_parent(numbers: set[int], parent: int) -> None:
    """A loader ends a worker that does not answer by SIGTERM. One whose parent has died ends by itself."""
    while signal.sigwaitinfo(numbers).si_pid != parent:
        pass
    os._exit(0)


def _after_fork() -> None:
    numbers = {number for some in _shielded.values() for number in some}
    # macOS cannot tell who sent a signal. There workers die, as spawned ones do.
    if numbers and hasattr(signal, "sigwaitinfo") and _is_forked_by_loader():
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_heed_only_parent, args=(numbers, os.getppid()), daemon=True).start()


os.register_at_fork(after_in_child=_after_fork)


def overlook_deaths() -> None:
    """Workers that were spawned do die. PyTorch would raise at once, though the step may need no more of them."""
    handler = signal.getsignal(signal.SIGCHLD)
    if getattr(handler, "__module__", "").startswith("torch."):
        _death_handlers.append(signal.signal(signal.SIGCHLD, signal.SIG_DFL))


def mind_deaths() -> None:
    while _death_handlers and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, _death_handlers.pop())
