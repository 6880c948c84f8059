"""This process's place among those that save together, and how they vote."""

import contextlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import _core, _jax

Flags = list[bool]
#: Waits for all ranks' flags, and says of each whether any rank raised it.
Count = Callable[[], Flags]


class _Gloo:
    """A group of its own, so that it waits for no GPU, and never meets training's collectives."""

    def __init__(self, dist: Any) -> None:
        self._dist, self.world = dist, dist.group.WORLD
        self._group: Any = None

    def _own_group(self) -> Any:
        self._group = self._group or self._dist.new_group(backend="gloo")
        return self._group

    def all_gather(self, message: str) -> list[str]:
        messages = [""] * self._dist.get_world_size()
        self._dist.all_gather_object(messages, message, group=self._own_group())
        return messages

    def cast(self, flags: Flags) -> Count:
        votes = sys.modules["torch"].tensor([int(flag) for flag in flags], device="cpu")
        work = self._dist.all_reduce(votes, group=self._own_group(), async_op=True)
        return lambda: (work.wait(), [count > 0 for count in votes.tolist()])[1]


class Ranks:
    """They are looked for at each use, as a run is often opened before its job's ranks have met."""

    #: Where a step takes this many seconds, waiting for a vote costs nothing, and stopping a step late may cost all.
    _SLOW_STEP = 5.0
    #: A vote is counted later only while that keeps it under about this many seconds.
    _LONGEST_DELAY = 1.0
    #: To wait for longer than this is to hold the training up.
    _NOTICEABLE_WAIT = 0.005

    def __init__(self, core: _core.Run, given: tuple[int, int] | None, timeout: float) -> None:
        self._core, self._given, self._timeout = core, given, timeout
        self._place = (0, 1)
        self._gloo: _Gloo | None = None
        self._has_disbanded = False
        self._voter: ThreadPoolExecutor | None = None
        self._open_vote: Count | None = None
        #: How many calls pass between casting a vote and counting it, and how many have.
        self._delay, self._calls = 1, 0
        self._cast_at = time.monotonic()
        self._had_to_wait = False

    def remember_group(self) -> None:
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_available() and dist.is_initialized():
            self.join()

    def join(self) -> tuple[int, int]:
        """Gives the rank and the world size."""
        dist = sys.modules.get("torch.distributed")
        if not self._given and dist and dist.is_available() and dist.is_initialized():
            if self._gloo is None or self._gloo.world is not dist.group.WORLD:
                self._gloo, self._has_disbanded = _Gloo(dist), False
                self._take_place((dist.get_rank(), dist.get_world_size()), self._gloo.all_gather)
        elif self._gloo:
            # The process group is gone, but not the other ranks: they still save together, and each restores alone.
            self._gloo, self._has_disbanded, self._open_vote = None, True, None
            size = self._place[1]
            self._take_place(self._place, lambda message: [message] * size)
        elif (place := self._given or _jax.place_in_job() or self._place) != self._place:
            self._take_place(place, None)
        return self._place

    def _take_place(self, place: tuple[int, int], all_gather: Callable[[str], list[str]] | None) -> None:
        self.drop_open_vote()
        self._core.join(*place, self._timeout, all_gather)
        self._place = place

    def _cast(self, flags: Flags) -> Count:
        if self._gloo:
            return self._gloo.cast(flags)
        self._voter = self._voter or ThreadPoolExecutor(1, "tensorkeep-votes")
        return self._voter.submit(self._core.any, flags).result

    def _is_alone(self) -> bool:
        return self.join()[1] == 1 or self._has_disbanded

    def vote(self, flags: Flags) -> Flags:
        if self._is_alone():
            return flags
        self.drop_open_vote()
        return self._gloo.cast(flags)() if self._gloo else self._core.any(flags)

    def vote_without_waiting(self, flags: Flags) -> Flags:
        """Gives the outcome of an earlier call's vote, at the same call on every rank. So a flag must stay raised."""
        if self._is_alone():
            return flags
        self._calls += 1
        if self._open_vote and self._calls < self._delay:
            return [False] * len(flags)
        outcome = self._count_open_vote() if self._open_vote else [False] * len(flags)
        seconds, self._cast_at, self._calls = time.monotonic() - self._cast_at, time.monotonic(), 0
        if not any(outcome):
            self._open_vote = self._cast(
                [*flags, self._had_to_wait, seconds > self._LONGEST_DELAY, seconds > self._SLOW_STEP]
            )
        return self._count_open_vote() if self._open_vote and self._delay == 0 else outcome

    def _count_open_vote(self) -> Flags:
        count, self._open_vote = self._open_vote, None
        assert count
        began = time.monotonic()
        *outcome, had_to_wait, is_late, is_slow = count()
        self._had_to_wait = time.monotonic() - began > self._NOTICEABLE_WAIT
        if is_slow:
            self._delay //= 2
        elif is_late or self._delay == 0:
            self._delay = max(self._delay // 2, 1)
        elif had_to_wait:
            self._delay *= 2
        return outcome

    def drop_open_vote(self) -> None:
        """Votes through files take turns with all else that the ranks agree on."""
        count, self._open_vote = self._open_vote, None
        if count and self._voter:
            with contextlib.suppress(Exception):
                count()
