"""Run directories."""

import contextlib
import math
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from . import _core, _optimizers, _state
from ._checkpoint import Checkpoint
from ._entry import Entry, entry_from
from ._errors import DamagedError, NotFoundError
from ._exit import unfinished
from ._options import Duration, Mode, PathLike, ReadingOptions, check_keywords, seconds
from ._pack import pack_for_run
from ._paths import absolute, encoded
from ._ranks import Ranks
from ._restore import prepare_restore
from ._side_files import SideFiles, read_side_files
from ._signals import DEFAULT_SIGNALS, StopRequest

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


def _wait_seconds(wait: bool | Duration) -> float:
    return _core.DEFAULT_WAIT if wait is True else seconds(wait)


class Run:
    """A run directory: a native one, which this class also writes, or any other trainer's.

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
            torch.distributed's or jax.distributed's. `world_size=1` uses the run from this process alone.
        timeout: How long a save waits for the slowest rank.
        signals: Those that ask for a save and a stop: SIGTERM and SIGUSR1 if True. With False no handler is installed.

    Attributes:
        rules: The `keep_` rules, by name.
        restore_count: How often `restore` has changed a state.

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
        signals: bool | Iterable[int] = True,
        **reading: "Unpack[ReadingOptions]",
    ) -> None:
        check_keywords(reading, ReadingOptions)
        #: Absolute, so that a change of working directory cannot move a save that is in flight.
        self.path = absolute(path)
        self.metric, self.mode, self._reading = metric, mode, reading
        self.rules = {
            "keep_last": keep_last,
            "keep_best": keep_best,
            "keep_every": keep_every,
            "keep_every_hours": keep_every_hours,
            "keep_resumable": keep_resumable,
        }
        self._files = read_side_files(files)
        if (rank is None) != (world_size is None) and world_size != 1:
            raise ValueError("rank and world_size go together")
        self._given_place = None if world_size is None else (rank or 0, world_size)
        self._memory_limit, self._timeout = memory_limit, seconds(timeout)
        self._signals = tuple(DEFAULT_SIGNALS if signals is True else signals or ())
        self.restore_count = 0
        self._stop = StopRequest(self._signals, lambda: self._opened.wait())
        self._open()

    def _open(self) -> None:
        options = {"metric": self.metric, "mode": self.mode, "memory_limit": self._memory_limit}
        self._opened = _core.Run(os.fsencode(self.path), {**options, **self.rules, **self._reading})
        self._ranks = Ranks(self._opened, self._given_place, self._timeout)
        self._lock = threading.RLock()
        #: For each `watch` that is under way, the scores that were given since it last moved on.
        self._given_scores: dict[_core.Watcher, list[dict[str, float]]] = {}
        self._pid, self._is_saving = os.getpid(), False
        # So that its ranks are known even if their process group is gone by the first save.
        self._ranks.remember_group()

    @contextlib.contextmanager
    def _using(self) -> Iterator[_core.Run]:
        """A forked process may train in its parent's stead, unless the parent is saving."""
        if self._pid != os.getpid() and not self._is_saving:
            self._stop.adopt()
            self._open()
        with self._lock:
            yield self._opened

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned process, is the same run opened afresh."""
        of_process = ("_opened", "_ranks", "_lock", "_given_scores", "_stop")
        return {name: value for name, value in vars(self).items() if name not in of_process}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self._stop = StopRequest(self._signals, lambda: self._opened.wait())
        self._open()

    @property
    def rank(self) -> int:
        """This process's place among those that save together, from 0."""
        with self._using():
            return self._ranks.join()[0]

    @property
    def world_size(self) -> int:
        """The number of processes that save together."""
        with self._using():
            return self._ranks.join()[1]

    @property
    def signals(self) -> tuple[int, ...]:
        """The signals that ask for a save and a stop."""
        return self._signals

    def use_defaults(
        self, *, metric: str | None = None, mode: Mode | None = None, keep_last: int | None = None
    ) -> None:
        """Take a trainer's settings where the run has none: the metric with its mode, and the rule if it has none."""
        takes_metric = self.metric is None and metric is not None
        takes_mode = self.mode is None and mode is not None and self.metric in (None, metric)
        takes_rule = keep_last is not None and all(rule is None for rule in self.rules.values())
        if not (takes_metric or takes_mode or takes_rule):
            return
        self.close()
        self.metric = metric if takes_metric else self.metric
        self.mode = mode if takes_mode else self.mode
        self.rules = {**self.rules, "keep_last": keep_last} if takes_rule else self.rules
        self._open()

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
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        *,
        files: SideFiles | None = None,
        roles: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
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
            roles: "model", "optimizer" or "other" for paths in the state, where the objects' types do not tell.
            metadata: Text to record with the step.
        """
        with self._using() as core, contextlib.ExitStack() as modes:
            self._ranks.join()
            unfinished.add(self)
            self._is_saving = True
            try:
                if isinstance(state, Checkpoint):
                    packed = state._core
                else:
                    training_weights = modes.enter_context(_optimizers.in_evaluation_mode(state))
                    packed = pack_for_run(state, roles or {}, training_weights, self.world_size > 1)
                packed.metadata |= metadata or {}
                step, scores = operator.index(step), _state.as_metrics(metrics)
                side_files = self._files | read_side_files(files)
            except Exception as error:
                core.abandon_save(str(error))
                raise
            self._stop.listen()
            core.save(step, packed, scores, side_files)
        if self._stop.is_pending():
            self.wait()
            # The handlers may exit, or call collectives, so all ranks run them or none.
            if self._stop.is_agreed or self.world_size == 1:
                self._stop.release()

    def wait(self) -> None:
        """Return once the last save is durable, or raise what went wrong with it."""
        with self._using() as core:
            core.wait()
        if self._stop.is_agreed:
            self._stop.release()

    def close(self) -> None:
        """Wait for the last save, free its buffer, and restore the signal handlers. The run can still be used."""
        with self._using() as core:
            unfinished.discard(self)
            try:
                self._ranks.drop_open_vote()
                core.close()
            finally:
                self._is_saving = self._is_saving and self._pid != os.getpid()
                self._stop.close()

    def should_stop(self) -> bool:
        """Whether any rank has been asked to stop. The program's own signal handler runs after the next save."""
        return self.agree(False)[1]

    def request_stop(self) -> None:
        """Ask, as a signal does, for a save and a stop on every rank. It is safe to call from a handler or a thread."""
        self._stop.ask()

    def agree(self, is_due: bool, *, wait: bool = True) -> tuple[bool, bool]:
        """Whether any rank wants to save, as their clocks differ, and whether any must stop. All ranks call it.

        Args:
            wait: False gives what they said a step or so before, and holds nobody up. Go on saying `is_due` until then.
        """
        with self._using():
            unfinished.add(self)
            flags = [is_due, *self._stop.flags()]
            is_due, *stops = self._ranks.vote(flags) if wait else self._ranks.vote_without_waiting(flags)
        return is_due, self._stop.take_outcome(stops)

    @property
    def stop_signal(self) -> int | None:
        """The signal that asked for a stop. After the save, it stays set only if the program has no handler for it."""
        return self._stop.received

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
        """Put the newest intact checkpoint into `state`, as `tensorkeep.restore` does, and return its step.

        A damaged or diverged checkpoint is passed over, with a warning. If all are damaged, DamagedError is raised.

        Args:
            step: That step instead, even one that a restart has abandoned.
            best: The best instead; or, given a number, the average of that many best.
            wait: How long to wait for a checkpoint to appear: two hours if True. Implies `required`.
            required: Raise NotFoundError in a new run, rather than return None.
        """

        def load(checkpoint: Checkpoint) -> Callable[[], None]:
            finish = prepare_restore(state, checkpoint, partial=partial, rename=rename, generators=not best)
            self.restore_count += 1
            return finish

        if step is None and not best:
            found = self.resume(load, wait=wait)
            if found is None and (required or wait):
                raise NotFoundError(f"{self.path}: no checkpoint{' came before the wait timed out' if wait else 's'}")
            return found.step if found else None
        if wait:
            self.latest(wait=wait, pin=0)
        if step is not None and best:
            raise ValueError("give either step= or best=")
        try:
            chosen = self.open(step) if step is not None else self._open_best(int(best))
            load(chosen)()
        except DamagedError as error:
            self._opened.report_damage(os.fsencode(str(error)))
            raise
        return chosen.step

    def open(self, step: int) -> Checkpoint:
        """A step as this rank saved it, for `tensorkeep.restore`."""
        with self._using() as core:
            self._ranks.join()
            return Checkpoint(core.open_step(operator.index(step)))

    def _open_best(self, count: int) -> Checkpoint:
        with self._using() as core:
            self._ranks.join()
            return Checkpoint(core.open_best(count))

    def resume(
        self, load: Callable[[Checkpoint], Callable[[], Any] | None], *, wait: bool | Duration = False
    ) -> Entry | None:
        """`restore`, for a trainer that takes its state in its own way. Returns None in a new run.

        Args:
            load: Gets the newest checkpoint as this rank saved it, and an older one if it raises DamagedError on any
                rank. If it returns a function, that is called once all ranks have loaded the same.
        """
        results: list[Callable[[], Any] | None] = [None]
        with self._using() as core:
            self._ranks.join()
            self._ranks.drop_open_vote()
            found = core.resume(lambda opened: results.__setitem__(0, load(Checkpoint(opened))), _wait_seconds(wait))
        if found and callable(results[0]):
            results[0]()
        return entry_from(found) if found else None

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
        with self._using() as core:
            lease = None if pin is None else seconds(pin)
            found = core.latest(seconds(older_than), or_newest, _wait_seconds(wait), lease)
        return entry_from(found) if found else None

    def best(self, n: int = 1, *, metric: str | None = None, mode: Mode | None = None) -> list[Entry]:
        """At most `n` scored checkpoints, best first. NaN is never best, and ties go to the later."""
        with self._using() as core:
            core.wait()
            try:
                return [entry_from(found) for found in core.best(n, {"metric": metric, "mode": mode})]
            except NotFoundError:
                return []

    def history(self) -> list[Entry]:
        """Every checkpoint that the run has or had, oldest first."""
        with self._using() as core:
            return [entry_from(found) for found in core.history()]

    def watch(
        self,
        *,
        timeout: Duration | None = None,
        start: Literal["unscored", "newest", "all"] = "unscored",
        lease: Duration = 60,
        metric: str | None = None,
    ) -> Iterator[Entry]:
        """Give each complete checkpoint as it lands. In a native run, each is pinned until the next is asked for.

        Args:
            timeout: End once none has come for this long.
            start: Which of those that are there already to give: by default, those that lack this evaluator's scores.
            lease: How long a pin outlives this process, should it be killed.
            metric: What this evaluator measures, where the run has several. Its first `score` tells that too.
        """
        watcher = self._opened.watch(start, seconds(lease), metric or "")
        given = self._given_scores[watcher] = []
        try:
            while found := watcher.next(math.inf if timeout is None else seconds(timeout)):
                yield entry_from(found)
                while given:
                    watcher.learn(given.pop(0))
        finally:
            del self._given_scores[watcher]
            watcher.release()

    def score(self, step: int | Entry, metrics: Mapping[str, Any] | None = None, **more: Any) -> None:
        """Record scores for a checkpoint, from any process: `run.score(entry, wer=0.08)`."""
        which = (step._handle or step.step) if isinstance(step, Entry) else operator.index(step)
        scores = _state.as_metrics({**(metrics or {}), **more})
        with self._using() as core:
            core.score(which, scores)
        for given in list(self._given_scores.values()):
            given.append(scores)

    def pin(self, step: int, duration: Duration | None = None) -> None:
        """Keep a step from being pruned: for good, unless told how long."""
        with self._using() as core:
            core.pin(step, None if duration is None else seconds(duration))

    def unpin(self, step: int | None = None, *, recovered: bool = False) -> None:
        """Let a step be pruned again; with `recovered`, all that were pinned when records of the journal were lost."""
        if step is None and not recovered:
            raise ValueError("give a step, or recovered=True")
        with self._using() as core:
            if step is not None:
                core.unpin(step)
            if recovered:
                core.unpin_recovered()

    def repair(self, *, apply: bool = False) -> dict[str, Any]:
        """What the journal has lost, as `tensorkeep repair --json` says it. With `apply`, rebuild that."""
        with self._using() as core:
            return core.repair(apply)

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
        rules = dict(zip(self.rules, (keep_last, keep_best, keep_every, keep_every_hours, keep_resumable), strict=True))
        given = rules if any(rule is not None for rule in rules.values()) else self.rules
        with self._using() as core:
            return [entry_from(gone) for gone in core.prune({"metric": self.metric, "mode": self.mode, **given}, apply)]

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML page about the run, replacing `path`."""
        self.wait()
        self._opened.report(encoded(path))

    def record_memory(self, epoch: int, resident: int, peak: int, growth: str = "") -> None:
        """Keep a sample of the process's memory, in bytes, for the report to draw."""
        self._opened.record_memory(epoch, resident, peak, growth)


def as_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else Run(run)
