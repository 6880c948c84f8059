"""Several runs, ranked together."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from . import _core
from ._entry import Entry, entry_from
from ._errors import NotFoundError
from ._options import Mode, PathLike, ReadingOptions, check_keywords
from ._paths import encoded

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Sweep:
    """Runs of any trainers that share a metric. Each call reads them anew.

    Args:
        runs: Run directories, or a folder of them.
        metric, mode: What is best, where the runs do not tell or do not agree.

    Example:
        >>> tk.Sweep("sweep").best(3)
    """

    def __init__(
        self,
        runs: PathLike | Sequence[PathLike],
        *,
        metric: str | None = None,
        mode: Mode | None = None,
        **reading: "Unpack[ReadingOptions]",
    ) -> None:
        check_keywords(reading, ReadingOptions)
        self._paths = [encoded(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
        self._reading, self.metric, self.mode = reading, metric, mode
        self._options = {**reading, "metric": metric, "mode": mode}

    def __iter__(self) -> Iterator[str]:
        """The paths that it was given, so that `tensorkeep.average` takes it."""
        return map(os.fsdecode, self._paths)

    def best(self, n: int = 1) -> list[Entry]:
        """At most `n` scored checkpoints of all the runs, best first."""
        try:
            return [entry_from(found) for found in _core.sweep_best(self._paths, n, self._options)]
        except NotFoundError:
            return []

    def history(self) -> dict[str, list[Entry]]:
        """By each run's path, every checkpoint that it has or had, oldest first."""
        runs = _core.sweep_history(self._paths, self._options)
        return {run: [entry_from(found) for found in entries] for run, entries in runs.items()}

    def report(self, path: PathLike) -> None:
        """Write one HTML page that ranks the runs and draws them together. It replaces `path`."""
        _core.sweep_report(self._paths, encoded(path), self._options)
