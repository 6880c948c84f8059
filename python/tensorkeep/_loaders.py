"""Where a PyTorch data loader is in its epoch, for those that do not keep that themselves, or not rightly."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _capture, _devices, _samplers, _state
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


def batches_given(keeper: Any) -> int:
    """In the pass that is under way, or is to be gone on with."""
    if isinstance(keeper, Position):
        state = keeper.state_dict()
        return int(state["batches"] or 0) if is_position(state) else batches_given(keeper._base)
    batches = getattr(keeper, "_iterator", None)
    return 0 if getattr(batches, "_finished", False) else getattr(batches, "_num_yielded", 0)


def warn_of_workers(loader: Any) -> None:
    if getattr(loader, "num_workers", 0):
        warn("the loader's workers start afresh, so any random numbers that they draw differ from an unbroken run's")


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _follow_passes(loader: Any, iterate: Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]) -> None:
    """Gives the loader a subclass whose passes `iterate` makes, from a function that starts a usual one."""
    own: Any = type(loader)
    members = {
        "__iter__": lambda one: iterate(lambda: own.__iter__(one)) if one is loader else own.__iter__(one),
        "__reduce_ex__": lambda one, protocol: (_blank, (own,), vars(one)),
        "__module__": own.__module__,
    }
    _set_class(loader, type(own.__name__, (own,), members))


def _set_class(loader: Any, kind: type) -> None:
    # Accelerate's loaders hide `__class__` behind a property.
    vars(object)["__class__"].__set__(loader, kind)


def before_next_pass(loader: Any, call: Callable[[], None]) -> Callable[[], None]:
    """For a loader that has no `Position`. Returns a function that calls it off."""
    own = type(loader)

    def call_off() -> None:
        _set_class(loader, own)

    def iterate(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        call_off()
        call()
        return start()

    _follow_passes(loader, iterate)
    return call_off


class Position:
    """Follows a loader: how many batches it has given, and the random generators that it drew their order from.

    After `load_state_dict`, the loader's next pass draws the same order again, and goes on where the saved one was.
    Until `close`, the loader is of a subclass of its own class.

    Attributes:
        is_just_resumed: While it is set, no step has been taken since a resume.
        before_going_on: Is called when the pass that was saved is taken up again.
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
        self._sampler = _samplers.WatchedSampler()
        #: Set while the loader goes on from a state of its own, within a pass whose start we have not seen.
        self._is_on_its_own = False
        self.is_just_resumed = False
        self.before_going_on: Callable[[], None] = lambda: None
        _follow_passes(loader, self._iterate)

    def close(self) -> None:
        _set_class(self._loader, self._class)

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
            "generators": {**_capture.capture(_state.global_generators()), **_samplers.seeds_of(self._loader)},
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
                self._start_lasting_workers()
        if _is_prepared(self._loader):
            self._loader.set_epoch(state["passes"])
        _samplers.set_seeds(self._loader, state["generators"])
        self.batches, self._resumed = None, None if state["batches"] is None else state
        if self._resumed or state["has_lasting_workers"]:
            warn_of_workers(self._base)

    def _snapshot(self) -> _Snapshot:
        return {**_capture.capture(_state.generators_on_cpu()), **_samplers.seeds_of(self._loader)}

    def _put_back(self, snapshot: _Snapshot) -> None:
        _state.set_generators(_state.generators_on_cpu(), snapshot)
        _samplers.set_seeds(self._loader, snapshot)

    @contextlib.contextmanager
    def _generators_kept(self) -> Iterator[None]:
        snapshot = self._snapshot()
        try:
            yield
        finally:
            self._put_back(snapshot)

    def _iterate(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if self.is_just_resumed and self._was_left:
            warn("the resumed pass over the data was left before a step; look at a batch before resuming, not after")
        resumed, self._resumed, self._was_left = self._resumed, None, False
        if self._is_on_its_own and not self._marks:
            self._marks = {"start": None}
            return start()
        self._is_on_its_own = False
        if resumed:
            self.before_going_on()
            self.batches, self._marks = resumed["batches"], dict(resumed["marks"])
            self._undo_reseeding(resumed)
            with self._generators_kept():
                return self._counted(self._go_on(start, resumed))
        # Accelerate starts a stateful loader when it prepares it, which was before we could watch.
        was_started = getattr(self._base, "_initial_iter_for_state_dict", False) and not self._keeps_own_state
        self.batches = 0
        self._marks = {"start": self._snapshot(), "was_started": was_started}
        self._marks["had_lasting_workers"] = has_lasting_workers(self._base) and not was_started
        with self._watching():
            if was_started:
                self._start_early()
            return self._counted(start())

    def _start_lasting_workers(self) -> None:
        """That is no pass."""
        if self._base.persistent_workers and not has_lasting_workers(self._base):
            own_class: Any = self._class if self._base is self._loader else type(self._base)
            own_class.__iter__(self._base)

    def _undo_reseeding(self, state: Mapping[str, Any]) -> None:
        """A loop that seeds at the top of each epoch has put generators where they were when the pass began."""
        now, start, saved = self._snapshot(), state["marks"]["start"], state["generators"]
        reseeded = {name for name in now.keys() & start.keys() if _samplers.are_equal(now[name], start[name])}
        if "torch" in reseeded:
            reseeded |= _devices.generators().keys()
        states = {name: one for name, one in saved.items() if name in reseeded}
        _state.set_generators(_state.global_generators(), states)
        _samplers.set_seeds(self._loader, states)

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
                    batch = next(batches) if self.batches else self._first_of(batches)
                except StopIteration:
                    self.batches = None
                    return
                self.batches = (self.batches or 0) + 1
                yield batch
        except GeneratorExit:
            self._was_left = marks is self._marks
            raise

    def _first_of(self, batches: Iterator[Any]) -> Any:
        with self._watching():
            batch = next(batches)
        self._marks["order"] = self._sampler.first_indices
        return batch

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
        if not given:
            self._put_back(marks["start"])
            return start()
        skipped = 0 if self._is_stream or self._is_dispatched else max(given - 2, 0)
        with self._watching(), self._noting_draws() as stream:
            if marks["had_lasting_workers"]:
                self._start_lasting_workers()
            self._sampler.skipped = skipped
            self._put_back(marks["start"])
            if marks["was_started"]:
                self._start_early()
            batches = start()
            for number in range(skipped, given):
                if number == skipped:
                    self._put_back(marks["first"])
                elif number == given - 1 and "latest" in marks:
                    self._put_back(marks["latest"])
                    stream.forget()
                next(batches, None)
        if stream.has_drawn:
            warn("the stream draws from the global random generators; if they order it, its place is not exact")
        if marks["order"] != self._sampler.first_indices:
            warn("the sampler gives another order than before, so this epoch sees some data twice and some not at all")
        return batches

    @contextlib.contextmanager
    def _noting_draws(self) -> Iterator[_samplers.WatchedStream]:
        """The training drew from them between the batches, and a replay cannot."""
        stream = _samplers.WatchedStream(self._base.collate_fn)
        if self._is_stream and not self._base.num_workers:
            self._base.collate_fn = stream
        try:
            yield stream
        finally:
            self._base.collate_fn, stream.is_watching = stream.collate, False

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """A pass that starts within it goes through `_sampler`."""
        if self._is_stream:
            yield
            return
        # A loader refuses a new sampler by assignment.
        members = vars(self._base)
        name = "sampler" if members["batch_sampler"] is None else "batch_sampler"
        self._sampler.inner, members[name] = members[name], self._sampler
        if has_lasting_workers(self._base):
            self._base._iterator._index_sampler = self._sampler
        try:
            yield
        finally:
            members[name] = self._sampler.inner
