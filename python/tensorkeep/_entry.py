"""What a run says of one of its checkpoints."""

from dataclasses import dataclass, field
from typing import Any

from . import _core


@dataclass(frozen=True)
class Entry:
    """One checkpoint of a run; usable as a path.

    Attributes:
        step: Or the epoch, if that is all that another trainer records.
        time: Unix seconds.
        state: "complete", "incomplete", "leftover", "abandoned", "removed", "logged", "missing" or "unreadable".
        spared: Why pruning leaves it alone whatever the rules say, as when the trainer names it as its best.
        resumable: False for a step of a native run that has kept only its model.
    """

    step: int
    path: str
    metrics: dict[str, float]
    time: float
    state: str
    pinned: bool
    finite: bool
    epoch: int | None = None
    problem: str | None = None
    spared: str | None = None
    resumable: bool = True
    _handle: _core.Entry | None = field(default=None, repr=False, compare=False)

    def __fspath__(self) -> str:
        return self.path

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_handle": None}


def entry_from(core: _core.Entry) -> Entry:
    return Entry(**core.fields(), _handle=core)
