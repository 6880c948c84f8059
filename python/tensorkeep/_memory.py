"""Watches a training process's memory."""

import gc
import tracemalloc
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from . import _core
from ._errors import warn
from ._options import PathLike
from ._run import Run, as_run

_SHOWN = 3
#: A leak need not grow in every epoch, so allocations are traced for this many after one in which memory grew.
_EPOCHS_TRACED = 4


@dataclass(frozen=True)
class MemorySample:
    """The process at the end of an epoch.

    Attributes:
        resident: In bytes, as is `peak`.
        types: The Python types that gained the most objects during the epoch, and how many.
        sites: The lines whose allocations grew most, and by how many bytes; empty unless they were traced.
    """

    epoch: int
    resident: int
    peak: int
    types: dict[str, int]
    sites: dict[str, int]

    def growth(self) -> str:
        parts = [f"{count:+} {name}" for name, count in self.types.items()]
        parts += [f"{size / 2**20:+.1f} MiB at {site}" for site, size in self.sites.items()]
        return f"Grew: {', '.join(parts)}." if parts else ""


class MemoryWatch:
    """Samples resident and peak memory each epoch, finds what grew, and warns if it keeps growing.

    Args:
        run: Where to record the samples, for `tensorkeep report` to draw.
        trace: Whether to trace allocation sites, which slows Python code. By default they are traced only for a
            few epochs after one in which memory grew.
    """

    def __init__(self, run: Run | PathLike | None = None, *, trace: bool | None = None) -> None:
        self.run = None if run is None else as_run(run)
        self.samples: list[MemorySample] = []
        self._trace = trace
        self._types: Counter[str] | None = None
        self._sites: Counter[str] = Counter()
        self._epochs_to_trace = 0
        self._is_tracing = False
        self._blamed: MemorySample | None = None

    def end_epoch(self, index: int | None = None) -> MemorySample:
        """Take a sample. `index` counts from 0."""
        gc.collect()
        resident, peak = _core.memory_use()
        # What the tracing takes is ours, and not the training's.
        resident -= tracemalloc.get_tracemalloc_memory() if self._is_tracing else 0
        types = self._count_types()
        sites = self._traced_sites()
        sample = MemorySample(
            epoch=len(self.samples) if index is None else index,
            resident=resident,
            peak=max(resident, peak),
            types=dict((types - (self._types or types)).most_common(_SHOWN)),
            sites={site: size for site, size in (sites - self._sites).most_common(_SHOWN) if size >= 2**16},
        )
        has_grown = bool(self.samples) and resident > self.samples[-1].resident + 2**20
        self._epochs_to_trace = _EPOCHS_TRACED if has_grown else max(self._epochs_to_trace - 1, 0)
        self._types, self._sites = types, sites
        self.samples.append(sample)
        growth = _core.steady_growth([one.resident for one in self.samples])
        if growth and not self._blamed:
            size, grown = growth
            self._blamed = self.samples[grown]
            warn(f"memory grows steadily, by {size / 2**20:.1f} MiB an epoch. {self._blamed.growth()}")
        if self.run:
            # Tracing ends with the warning, but the report should still name the lines.
            recorded = replace(sample, sites=sample.sites or self._blamed.sites) if self._blamed else sample
            self.run.record_memory(sample.epoch + 1, sample.resident, sample.peak, recorded.growth())
        self._set_tracing(self._epochs_to_trace > 0 and not self._blamed if self._trace is None else self._trace)
        return sample

    def close(self) -> None:
        """Stop tracing allocations."""
        self._set_tracing(False)

    def _set_tracing(self, wanted: bool) -> None:
        if wanted and not tracemalloc.is_tracing():
            tracemalloc.start()
            self._is_tracing = True
        elif not wanted and self._is_tracing:
            tracemalloc.stop()
            self._is_tracing, self._sites = False, Counter()

    def _count_types(self) -> Counter[str]:
        own = {id(self._types), id(self._sites)}
        for sample in self.samples:
            own |= {id(sample), id(vars(sample)), id(sample.types), id(sample.sites)}
        return Counter(type(value).__name__ for value in gc.get_objects() if id(value) not in own)

    @staticmethod
    def _traced_sites() -> Counter[str]:
        sites: Counter[str] = Counter()
        for line in tracemalloc.take_snapshot().statistics("lineno") if tracemalloc.is_tracing() else ():
            frame = line.traceback[0]
            if frame.filename not in (__file__, tracemalloc.__file__):
                sites[f"{Path(frame.filename).name}:{frame.lineno}"] += line.size
        return sites
