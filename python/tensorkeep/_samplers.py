"""What decides the order of a PyTorch loader's data."""

import itertools
import numbers
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import _capture, _state

_MOST_INDICES_KEPT = 64


class WatchedSampler:
    """Notes how a pass begins, and can leave out its start without the data being loaded."""

    def __init__(self) -> None:
        self.inner: Any = ()
        self.skipped = 0
        self.first_indices: list[int] = []

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers asks twice, and uses the second.
        return self._rest_of(iter(self.inner))

    def _rest_of(self, batches: Iterator[Any]) -> Iterator[Any]:
        skipped, self.skipped = self.skipped, 0
        for first in batches:
            indices = first[:_MOST_INDICES_KEPT] if isinstance(first, list | tuple) else [first]
            self.first_indices = [int(index) for index in indices if isinstance(index, numbers.Integral)]
            yield from itertools.islice(itertools.chain([first], batches), skipped, None)
            break

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class WatchedStream:
    """Stands in for a stream's collator, to see whether the stream itself draws from the global generators."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate, self.is_watching, self.has_drawn = collate, True, False
        self._after_last_batch: bytes | None = None

    def forget(self) -> None:
        self._after_last_batch = None

    def __call__(self, rows: Any) -> Any:
        if not self.is_watching:
            return self.collate(rows)
        self.has_drawn |= self._after_last_batch not in (None, _global_states())
        batch = self.collate(rows)
        self._after_last_batch = _global_states()
        return batch


def are_equal(first: Any, second: Any) -> bool:
    """Of two generators' states."""
    if isinstance(first, Mapping):
        return isinstance(second, Mapping) and all(are_equal(part, second.get(key)) for key, part in first.items())
    return bool(np.array_equal(first, second))


def _global_states() -> bytes:
    states = _capture.capture(_state.generators_on_cpu())
    return pickle.dumps({**states, "torch": states["torch"].numpy()})


def _members(loader: Any) -> Iterator[tuple[str, Any, str]]:
    """Of the loader, its samplers and its datasets, however they wrap each other: a path, the holder and a name."""
    holders, seen = {"loader": loader}, set()
    while holders:
        path, holder = holders.popitem()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if name.lstrip("_") in ("base_dataloader", "dataset", "sampler", "batch_sampler"):
                holders[f"{path}.{name}"] = value.inner if isinstance(value, WatchedSampler) else value
            elif name == "datasets" and isinstance(value, list | tuple):
                holders |= {f"{path}.{number}": one for number, one in enumerate(value)}
            else:
                yield f"{path}.{name}", holder, name


def _is_seed(name: str, value: object) -> bool:
    return type(value) is int and name.lstrip("_") in ("seed", "initial_seed", "epoch", "current_epoch")


def seeds_of(loader: Any) -> dict[str, Any]:
    """The states of its random generators, and the numbers that its parts seed theirs with."""
    members = ((path, name, vars(holder)[name]) for path, holder, name in _members(loader))
    return {
        path: _capture.capture(value)
        for path, name, value in members
        if _is_seed(name, value) or _state.generator_access(value)
    }


def set_seeds(loader: Any, seeds: Mapping[str, Any]) -> None:
    for path, holder, name in _members(loader):
        value = vars(holder)[name]
        if path in seeds and _is_seed(name, value):
            vars(holder)[name] = seeds[path]
        elif path in seeds and (access := _state.generator_access(value)):
            access[1](seeds[path])
