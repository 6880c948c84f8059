"""Run directories."""

import math
import operator
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from . import _core, _distributed, _state
from ._checkpoint import Checkpoint
from ._errors import DamagedError, NotFoundError
from ._exit import unfinished
from ._options import Duration, Mode, PathLike, ReadingOptions, absolute, check_keywords, seconds
from ._pack import pack_for_run
from ._restore import restore_into
from ._side_files import SideFiles, read_side_files
from ._signals import StopRequest

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


@dataclass(frozen=True)
class Entry:
    """One checkpoint of a run; usable as a path.

    Attributes:
        step: Or the epoch, if that is all that another trainer records.
        time: Unix seconds.
        state: "complete", "incomplete", "leftover", "abandoned", "removed", "missing" or "unreadable".
        spared: Why pruning leaves it alone whatever the rules say, as when the trainer names it as its best.
        resumable: False for a step of our own that has kept only its model.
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


def _entry(core: _core.Entry) -> Entry:
    return Entry(**core.fields(), _handle=core)


def _wait_seconds(wait: bool | Duration) -> float:
    return _core.DEFAULT_WAIT if wait is True else seconds(wait)


class Run:
    """A run directory: one of ours, which this also writes, or any other trainer's.

    Opening one changes nothing. The first `save` takes it over from any earlier writer.

    Args:
        keep_last: With none of the `keep_` rules, every checkpoint is kept; otherwise those that any rule wants.
        keep_best: 1 if there are scores, unless set to 0. Steps whose score has yet to come are kept too.
        keep_every: Steps that are multiples of this.
        keep_resumable: Only so many of the newest keep their training state; the others that are kept, their model.
        files: Side files for every step, as `save` takes them. They are read now.
        metric: What makes a checkpoint best. It is recorded, for the command line to use.
        mode: Needed only if the metric's name does not tell.
        memory_limit: Bytes that the copy of the state may take; by default, most of what is available.
        rank: With `world_size`, this process's place among those that save and restore together. By default they are
            torch.distributed's, if that is running. `world_size=1` uses the run from this process alone.
        timeout: How long a save waits for the slowest rank.

    Example:
        >>> with tk.Run("runs/asr", keep_last=2, keep_best=5, metric="wer") as run:
        ...     start = run.restore(state) or 0
        ...     run.save(start + 1, state, metrics={"wer": 0.1})
    """

    def __init__(
        self,
        path: PathLike,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        keep_every_hours: float | None = None,
        keep_resumable: int | None = None,
        files: SideFiles | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        memory_limit: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: Duration = 600,
        **reading: "Unpack[ReadingOptions]",
    ) -> None:
        check_keywords(reading, ReadingOptions)
        #: Absolute, so that a change of working directory cannot move a save that is in flight.
        self.path = absolute(path)
        self.metric, self.mode, self._reading = metric, mode, reading
        self._rules = {
            "keep_last": keep_last,
            "keep_best": keep_best,
            "keep_every": keep_every,
            "keep_every_hours": keep_every_hours,
            "keep_resumable": keep_resumable,
        }
        self._files = read_side_files(files)
        #: For each `watch` that is under way, the scores that were given since it last moved on.
        self._given_scores: dict[_core.Watcher, list[dict[str, float]]] = {}
        options = {"metric": metric, "mode": mode, "memory_limit": memory_limit, **self._rules, **reading}
        self._core = _core.Run(os.fsencode(self.path), options)
        self._lock = threading.RLock()
        self._restores = 0
        self._metadata: dict[str, str] = {}
        self._stop = StopRequest(self._core.wait)
        if (rank is None) != (world_size is None) and world_size != 1:
            raise ValueError("rank and world_size go together")
        self._given_place = None if world_size is None else (rank or 0, world_size)
        self._place, self._timeout = (0, 1), seconds(timeout)
        self._collectives: _distributed.Collectives | None = None

    def _join(self) -> None:
        """At each use, as a run is often opened before torch.distributed starts."""
        place = self._given_place or _distributed.place_in_job()
        if place != self._place:
            self._collectives = _distributed.Collectives() if place[1] > 1 and not self._given_place else None
            self._core.join(*place, self._timeout, self._collectives and self._collectives.all_gather)
            self._place = place

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    def __enter__(self) -> "Self":
        self._stop.listen()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def save(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, *, files: SideFiles | None = None
    ) -> None:
        """Copy the state, with the random generators, and return; the rest happens in the background.

        It first waits for the save before, and raises what went wrong with that. Once `should_stop` is true, it
        returns only when this one is durable.

        Args:
            state: Any tree of objects with `state_dict` and `load_state_dict`, Keras models and optimizers, tensors
                and arrays of any framework, random generators, and plain values.
            files: What the model needs beside its weights, such as a configuration and a tokenizer. A model folder
                that is made from the step gets them. Give a file, a folder (all in it but weights and training
                state), several of those, or a mapping from names in the step to paths or bytes. They are read before
                this returns. Of several ranks, rank 0's count.
        """
        with self._lock:
            self._join()
            unfinished.add(self)
            try:
                packed = state._core if isinstance(state, Checkpoint) else pack_for_run(state)
                packed.metadata |= self._metadata
                step, scores = operator.index(step), _state.as_metrics(metrics)
                side_files = self._files | read_side_files(files)
            except Exception as error:
                self._core.abandon_save(str(error))
                raise
            self._stop.listen()
            self._core.save(step, packed, scores, side_files)
            if self._stop.received:
                self.wait()

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        with self._lock:
            self._core.wait()
        if self._stop.received:
            self._stop.release()

    def close(self) -> None:
        """`wait`, free the copy's memory, and give the signals back. The run can still be used afterwards."""
        with self._lock:
            unfinished.discard(self)
            try:
                self._core.close()
            finally:
                self._stop.close()

    def should_stop(self) -> bool:
        """Whether SIGTERM or SIGUSR1 came to any rank. The program's own handler runs after the next save."""
        return self._agree_on(False)[1]

    def _agree_on(self, is_due: bool) -> tuple[bool, bool]:
        """Whether any rank wants to save, as their clocks differ, and whether any must stop."""
        unfinished.add(self)
        flags = [is_due, self._stop.poll()]
        with self._lock:
            self._join()
            is_due, stopping = (self._collectives or self._core).any(flags)
        if stopping and not self._stop.received:
            self._stop.received = signal.SIGTERM
        return is_due, stopping

    def restore(
        self,
        state: Any,
        *,
        step: int | None = None,
        best: bool | int = False,
        wait: bool | Duration = False,
        required: bool = False,
        partial: bool = False,
        rename: Mapping[str, str] | None = None,
    ) -> int | None:
        """Put the newest sound checkpoint into `state`, as `tensorkeep.restore` does, and return its step.

        A damaged or diverged checkpoint is passed over, with a warning. If all are damaged, DamagedError is raised.

        Args:
            step: That step instead, even one that a restart has abandoned.
            best: The best instead; or, given a number, the average of that many best.
            wait: How long to wait for a checkpoint to appear: two hours if True. Implies `required`.
            required: Raise NotFoundError in a new run, rather than return None.
        """

        def load(core: _core.Checkpoint) -> None:
            restore_into(state, Checkpoint(core), partial=partial, rename=rename, generators=not best)
            self._restores += 1

        if step is None and not best:
            found = self._resume(load, _wait_seconds(wait))
            if found is None and (required or wait):
                raise NotFoundError(f"{self.path}: no checkpoint{' came before the wait timed out' if wait else 's'}")
            return found.step if found else None
        if wait:
            self.latest(wait=wait, pin=0)
        if step is not None and best:
            raise ValueError("give either step= or best=")
        with self._lock:
            self._join()
            try:
                chosen = self._core.open_best(int(best)) if step is None else self._core.open_step(operator.index(step))
                load(chosen)
            except DamagedError as error:
                self._core.report_damage(os.fsencode(str(error)))
                raise
        return chosen.step

    def _resume(self, load: Any, wait: float = 0) -> Entry | None:
        with self._lock:
            self._join()
            found = self._core.resume(load, wait)
        return _entry(found) if found else None

    def latest(
        self,
        *,
        older_than: Duration = 0,
        or_newest: bool = False,
        wait: bool | Duration = False,
        pin: Duration | None = None,
    ) -> Entry | None:
        """The newest complete checkpoint, or None.

        Args:
            older_than: Only those at least this old count; unless there is none, and `or_newest` is set.
            wait: How long to wait for one: two hours if True.
            pin: How long to keep it from being pruned. After waiting, ten minutes unless told.
        """
        with self._lock:
            lease = None if pin is None else seconds(pin)
            found = self._core.latest(seconds(older_than), or_newest, _wait_seconds(wait), lease)
        return _entry(found) if found else None

    def best(self, n: int = 1, *, metric: str | None = None, mode: Mode | None = None) -> list[Entry]:
        """At most `n` scored checkpoints, best first. NaN is never best, and ties go to the later."""
        with self._lock:
            self._core.wait()
            try:
                return [_entry(found) for found in self._core.best(n, {"metric": metric, "mode": mode})]
            except NotFoundError:
                return []

    def history(self) -> list[Entry]:
        """Every checkpoint that the run has or had, oldest first."""
        with self._lock:
            return [_entry(found) for found in self._core.history()]

    def watch(
        self,
        *,
        timeout: Duration | None = None,
        start: Literal["unscored", "newest", "all"] = "unscored",
        lease: Duration = 60,
        metric: str | None = None,
    ) -> Iterator[Entry]:
        """Give each complete checkpoint as it lands. In our own runs, each is pinned until the next is asked for.

        Args:
            timeout: End once none has come for this long.
            start: Which of those that are there already to give: by default, those that lack this evaluator's scores.
            lease: How long a pin outlives this process, should it be killed.
            metric: What this evaluator measures, where the run has several. Its first `score` tells that too.
        """
        watcher = self._core.watch(start, seconds(lease), metric or "")
        given = self._given_scores[watcher] = []
        try:
            while found := watcher.next(math.inf if timeout is None else seconds(timeout)):
                yield _entry(found)
                while given:
                    watcher.learn(given.pop(0))
        finally:
            del self._given_scores[watcher]
            watcher.release()

    def score(self, step: int | Entry, metrics: Mapping[str, Any] | None = None, **more: Any) -> None:
        """Record scores for a checkpoint, from any process: `run.score(entry, wer=0.08)`."""
        which = (step._handle or step.step) if isinstance(step, Entry) else operator.index(step)
        scores = _state.as_metrics({**(metrics or {}), **more})
        with self._lock:
            self._core.score(which, scores)
        for given in list(self._given_scores.values()):
            given.append(scores)

    def pin(self, step: int, duration: Duration | None = None) -> None:
        """Keep a step from being pruned: for good, unless told how long."""
        with self._lock:
            self._core.pin(step, None if duration is None else seconds(duration))

    def unpin(self, step: int | None = None, *, recovered: bool = False) -> None:
        """Let a step be pruned again; with `recovered`, all that were pinned when records of the journal were lost."""
        if step is None and not recovered:
            raise ValueError("give a step, or recovered=True")
        with self._lock:
            if step is not None:
                self._core.unpin(step)
            if recovered:
                self._core.unpin_recovered()

    def repair(self, *, apply: bool = False) -> dict[str, Any]:
        """What the journal has lost, as `tensorkeep repair --json` says it. With `apply`, rebuild that."""
        with self._lock:
            return self._core.repair(apply)

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        keep_every_hours: float | None = None,
        keep_resumable: int | None = None,
        apply: bool = False,
    ) -> list[Entry]:
        """The checkpoints that these rules, or else the run's own, would delete. With `apply`, delete them.

        Those that only lose their training state are not among the result.
        """
        rules = dict(
            zip(self._rules, (keep_last, keep_best, keep_every, keep_every_hours, keep_resumable), strict=True)
        )
        given = rules if any(rule is not None for rule in rules.values()) else self._rules
        with self._lock:
            return [
                _entry(gone) for gone in self._core.prune({"metric": self.metric, "mode": self.mode, **given}, apply)
            ]

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML page about the run, replacing `path`."""
        self.wait()
        self._core.report(os.fsencode(path))


def as_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else Run(run)
