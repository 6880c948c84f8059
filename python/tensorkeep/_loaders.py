"""Where a PyTorch data loader is in its epoch, for those that do not keep that themselves, or not rightly."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _capture, _state
from ._errors import warn
from ._loaded import is_instance

_Snapshot = dict[str, Any]


def is_loader(value: object) -> bool:
    return is_instance(value, "torch.utils.data", "DataLoader")


def _is_prepared(value: object) -> bool:
    return is_instance(value, "accelerate.data_loader", "DataLoaderAdapter")


def _forgets_its_order(loader: Any) -> bool:
    """torchdata's loader counts the indices of a sampler that has no state, but does not keep what they came from."""
    sampler = getattr(loader.batch_sampler, "sampler", None) if loader.batch_sampler is not None else loader.sampler
    is_random = is_instance(
        sampler, "torch.utils.data", "RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler"
    )
    is_random = is_random or type(sampler).__name__ == "DistributedSamplerWrapper"
    return is_random and not _state.has_state_dict(sampler) and not _state.has_state_dict(loader.dataset)


def _is_torchdatas(loader: object) -> bool:
    return is_instance(loader, "torchdata.stateful_dataloader", "StatefulDataLoader")


def needs_position(value: Any) -> bool:
    if not is_loader(value):
        return False
    return (
        _is_prepared(value) or not _state.has_state_dict(value) or (_is_torchdatas(value) and _forgets_its_order(value))
    )


def is_position(state: object) -> bool:
    return isinstance(state, Mapping) and "marks" in state


def has_lasting_workers(loader: Any) -> bool:
    """Starting them draws a random number, which later epochs then do not."""
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None)


def start_lasting_workers(loader: Any) -> None:
    if loader.persistent_workers and not has_lasting_workers(loader):
        iter(getattr(loader, "base_dataloader", loader))


def load_between_epochs(loader: Any, state: Any) -> None:
    """For a loader with a state of its own, whose generator decides the next shuffle. Its next pass is a new one."""
    loader.load_state_dict(state)
    if _is_torchdatas(loader):
        loader.state_dict()
        loader._initial_iter_for_state_dict = False
    else:
        iter(loader)


def warn_of_workers(loader: Any) -> None:
    if getattr(loader, "num_workers", 0):
        warn("the loader's workers start afresh, so any random numbers that they draw differ from an unbroken run's")


class _SkippingSampler:
    """Leaves out the start of one pass, without the data being loaded."""

    def __init__(self, sampler: Any) -> None:
        self.inner, self.skipped = sampler, 0

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers asks twice, and uses the second.
        indices = iter(self.inner)

        def rest() -> Iterator[Any]:
            skipped, self.skipped = self.skipped, 0
            yield from itertools.islice(indices, skipped, None)

        return rest()

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class Position:
    """Follows a loader: how many batches it has given, and the random generators that it drew their order from.

    After `load_state_dict`, the loader's next pass draws the same order again, and goes on where the saved one was.
    Until `close`, the loader is of a subclass of its own class.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._base = loader, getattr(loader, "base_dataloader", loader)
        self._class = type(loader)
        self._is_stream = is_instance(loader.dataset, "torch.utils.data", "IterableDataset")
        self._is_dispatched = is_instance(loader, "accelerate.data_loader", "DataLoaderDispatcher")
        self._keeps_own_state = self._is_stream and _state.has_state_dict(self._base) and not self._is_dispatched
        #: None between two passes.
        self.batches: int | None = None
        #: What the generators were when the pass began, before its first batch, and before its latest.
        self._marks: dict[str, Any] = {}
        self._resumed: Mapping[str, Any] | None = None
        self._was_left = False
        #: Set while the loader goes on from a state of its own, within a pass whose start we have not seen.
        self._is_on_its_own = False
        own_iter = self._class.__iter__
        members = {"__iter__": lambda one: self._iterate(lambda: own_iter(one)) if one is loader else own_iter(one)}
        self._set_class(type(self._class.__name__, (self._class,), {**members, "__module__": self._class.__module__}))

    def _set_class(self, kind: type) -> None:
        # Accelerate's loaders hide `__class__` behind a property.
        vars(object)["__class__"].__set__(self._loader, kind)

    def close(self) -> None:
        self._set_class(self._class)

    def is_unused(self) -> bool:
        return not self._marks and self._resumed is None

    def end_epoch(self) -> None:
        """A pass that the loop has left is not gone on with."""
        if self._was_left:
            self.batches = None

    def state_dict(self) -> dict[str, Any]:
        if self._is_on_its_own:
            return dict(self._loader.state_dict())
        if self._resumed:
            return dict(self._resumed)
        state = {
            "batches": self.batches,
            "marks": {} if self.batches is None else dict(self._marks),
            "generators": _capture.capture(self._own_generators()),
            "passes": getattr(self._loader, "iteration", 0),
            "has_lasting_workers": has_lasting_workers(self._base),
        }
        if self._keeps_own_state and self.batches is not None:
            state |= {"own": self._loader.state_dict(), "was_at_end": self._loader.end_of_dataloader}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not is_position(state):
            # A bare Run saves the loader's own state.
            self._loader.load_state_dict(state)
            self._loader.state_dict()
            self._is_on_its_own = True
            return
        if _state.has_state_dict(self._base):
            self._base.load_state_dict({})
        if state["has_lasting_workers"] and state["batches"] is None:
            with self._generators_kept():
                start_lasting_workers(self._base)
        if _is_prepared(self._loader):
            self._loader.set_epoch(state["passes"])
        put_back(self._own_generators(), state["generators"])
        self.batches, self._resumed = None, None if state["batches"] is None else state
        if self._resumed or state["has_lasting_workers"]:
            warn_of_workers(self._base)

    def _own_generators(self) -> dict[str, Any]:
        found = {"ranks": getattr(self._loader, "synchronized_generator", None)}
        holders = {"loader": self._base}
        while holders:
            name, holder = holders.popitem()
            found[name] = getattr(holder, "generator", None)
            # Lightning puts a sampler into a dataset, to share it out among ranks.
            is_wrapper = type(holder).__name__ in ("DistributedSamplerWrapper", "_DatasetSamplerWrapper")
            for inner in ("dataset", "_sampler") if is_wrapper else ("sampler", "batch_sampler"):
                if getattr(holder, inner, None) is not None:
                    holders[f"{name}.{inner}"] = getattr(holder, inner)
        return {name: generator for name, generator in found.items() if _state.generator_access(generator)}

    def _generators(self) -> dict[str, Any]:
        on_cpu = {name: one for name, one in _state.global_generators().items() if name in ("python", "numpy", "torch")}
        return on_cpu | self._own_generators()

    def _snapshot(self) -> _Snapshot:
        return dict(_capture.capture(self._generators()))

    @contextlib.contextmanager
    def _generators_kept(self) -> Iterator[None]:
        snapshot = self._snapshot()
        try:
            yield
        finally:
            put_back(self._generators(), snapshot)

    def _iterate(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        resumed, self._resumed, self._was_left = self._resumed, None, False
        if self._is_on_its_own and not self._marks:
            self._marks = {"start": None}
            return start()
        self._is_on_its_own = False
        if resumed:
            self.batches, self._marks = resumed["batches"], dict(resumed["marks"])
            with self._generators_kept():
                return self._counted(self._go_on(start, resumed))
        # Accelerate starts a stateful loader when it prepares it, which was before we could watch.
        was_started = getattr(self._base, "_initial_iter_for_state_dict", False) and not self._keeps_own_state
        self.batches = 0
        self._marks = {"start": self._snapshot(), "was_started": was_started}
        self._marks["had_lasting_workers"] = has_lasting_workers(self._base) and not was_started
        if was_started:
            self._start_early()
        return self._counted(start())

    def _start_early(self) -> None:
        with self._generators_kept():
            self._base.load_state_dict({})
            self._base.state_dict()

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Accelerate fetches a batch ahead, and a transform may draw random numbers for it.
        fetches_ahead = _is_prepared(self._loader) and not self._base.num_workers
        marks = self._marks
        try:
            while True:
                if not self.batches or fetches_ahead:
                    marks["latest" if self.batches else "first"] = self._snapshot()
                try:
                    batch = next(batches)
                except StopIteration:
                    self.batches = None
                    return
                self.batches = (self.batches or 0) + 1
                yield batch
        except GeneratorExit:
            self._was_left = marks is self._marks
            raise

    def _go_on(self, start: Callable[[], Iterator[Any]], state: Mapping[str, Any]) -> Iterator[Any]:
        """A stream is read again up to its place; of other data only the last two batches are."""
        if "own" in state:
            if state["was_at_end"]:
                self._loader.iteration += 1
                return iter(())
            self._loader.load_state_dict(state["own"])
            self._base.state_dict()
            return start()
        marks, given = state["marks"], state["batches"]
        skipped = 0 if self._is_stream or self._is_dispatched else max(given - 2, 0)
        with self._skipping() as sampler:
            if marks["had_lasting_workers"]:
                start_lasting_workers(self._base)
            sampler.skipped = skipped
            put_back(self._generators(), marks["start"])
            if marks["was_started"]:
                self._start_early()
            batches = start()
            for number in range(skipped, given):
                if number == skipped:
                    put_back(self._generators(), marks["first"])
                elif number == given - 1 and "latest" in marks:
                    put_back(self._generators(), marks["latest"])
                next(batches, None)
        return batches

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[_SkippingSampler]:
        # A loader refuses a new sampler by assignment.
        members = vars(self._base)
        name = "sampler" if members["batch_sampler"] is None else "batch_sampler"
        sampler = _SkippingSampler(members[name])
        if not self._is_stream:
            members[name] = sampler
        try:
            yield sampler
        finally:
            members[name] = sampler.inner


def put_back(generators: Mapping[str, Any], snapshot: _Snapshot) -> None:
    for name, generator in generators.items():
        if name in snapshot and (access := _state.generator_access(generator)):
            access[1](snapshot[name])
