"""A progress bar for each epoch."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TextIO, TypeVar

from ._state import as_metrics

T = TypeVar("T")


class Progress:
    """A tqdm bar for each epoch, with running means of the metrics.

    In a terminal or a notebook the bar is redrawn. In a log file it is a plain line every `log_every` seconds, and
    one at the epoch's end.

    Example:
        >>> progress = tk.Progress(epochs=20)
        >>> for batch in progress.epoch(loader, epoch):
        ...     progress.record(loss=train(batch))
    """

    def __init__(self, epochs: int | None = None, *, file: TextIO | None = None, log_every: float = 30) -> None:
        self.epochs = epochs
        self._file, self._log_every = file, log_every
        self._bar: Any = None
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    @property
    def means(self) -> dict[str, float]:
        """Of the current epoch, or of the last one."""
        return {name: total / self._counts[name] for name, total in self._sums.items()}

    def epoch(self, batches: Iterable[T], index: int, total: int | None = None) -> Iterator[T]:
        """Go through an epoch's batches, with a bar. `index` counts from 0."""
        self.begin(index, total or (len(batches) if isinstance(batches, Sized) else None))
        try:
            for batch in batches:
                yield batch
                self.advance()
        finally:
            self.end()

    def record(self, metrics: Mapping[str, Any] | None = None, **more: Any) -> None:
        """Add a batch's metrics to the running means."""
        for name, value in as_metrics({**(metrics or {}), **more}).items():
            self._sums[name] += value
            self._counts[name] += 1

    def show(self, means: Mapping[str, float]) -> None:
        """Set metrics that are means already."""
        self._sums.update(means)
        self._counts.update(dict.fromkeys(means, 1))

    def begin(self, index: int, total: int | None, done: int = 0) -> None:
        """Start the bar of an epoch of `total` batches, for a loop that does not use `epoch`."""
        from tqdm.auto import tqdm

        self.end()
        self._sums.clear()
        self._counts.clear()
        self._stream = self._file or sys.stderr
        self._is_live = self._stream.isatty() or (self._file is None and "ipykernel" in sys.modules)
        self._logged_at = time.monotonic()
        self._bar = tqdm(
            desc=f"Epoch {index + 1}" + (f"/{self.epochs}" if self.epochs else ""),
            total=total,
            initial=done,
            unit="step",
            file=self._file,
            dynamic_ncols=self._is_live,
            # A bar that is delayed for ever keeps count, and draws nothing.
            delay=0 if self._is_live else float("inf"),
        )

    def advance(self, steps: int = 1) -> None:
        """Count finished batches, after `begin`."""
        self._bar.set_postfix_str(self._summary(), refresh=False)
        self._bar.update(steps)
        if not self._is_live and time.monotonic() - self._logged_at >= self._log_every:
            self._log()

    def end(self) -> None:
        """Finish the bar that `begin` started."""
        if self._bar is None:
            return
        self._bar.set_postfix_str(self._summary(), refresh=False)
        if not self._is_live:
            self._log()
        self._bar.close()
        self._bar = None

    def _summary(self) -> str:
        return ", ".join(f"{name}={mean:.4g}" for name, mean in self.means.items())

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        print(self._bar.format_meter(**{**self._bar.format_dict, "ncols": 0}), file=self._stream, flush=True)
