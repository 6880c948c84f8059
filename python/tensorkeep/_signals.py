"""Turns SIGTERM and SIGUSR1 into a request to stop at the next step boundary."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from . import _workers

DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
#: How long a signal waits for a program that has never asked about it, before it takes its usual effect.
_GRACE_SECONDS = 5.0
_listening: "weakref.WeakSet[StopRequest]" = weakref.WeakSet()


class StopRequest:
    """Holds back the program's own handlers until the checkpoint is durable: they may well exit.

    Attributes:
        received: The signal, while its request stands.
        is_agreed: Whether the program has been told, on every rank.
    """

    def __init__(self, numbers: Iterable[int], finish_saving: Callable[[], None]) -> None:
        self.numbers = tuple(numbers)
        self.received: int | None = None
        self.is_agreed = False
        self._is_asked_by_program = False
        self._finish_saving = finish_saving
        #: The handlers that ours has displaced, the last on top.
        self._previous: dict[int, list[Any]] = {}
        self._held: list[int] = []
        self._is_releasing = False
        self._is_polled = False
        self._first_received_at: dict[int, float] = {}
        #: When other ranks told of a signal that has yet to come here.
        self._heard_of_at: dict[int, float] = {}
        self._timer: threading.Timer | None = None
        self._pid = os.getpid()
        _workers.shield_from(self.numbers, self)

    def listen(self) -> None:
        """Also takes its place in front of a handler that was installed since the last call."""
        _workers.shield_from(self.numbers, self)
        if threading.current_thread() is not threading.main_thread():
            return
        _listening.add(self)
        for number in self.numbers:
            current = signal.getsignal(number)
            is_a_runs = isinstance(getattr(current, "__self__", None), StopRequest)
            if current in (signal.SIG_IGN, None, self._handle) or (is_a_runs and number in self._previous):
                continue
            self._previous.setdefault(number, []).append(signal.signal(number, self._handle))

    def ask(self) -> None:
        self._is_asked_by_program = True

    def flags(self) -> list[bool]:
        """For the ranks' vote: the program's own request, and one for each signal."""
        self._is_polled = True
        self._cancel_timer()
        self.listen()
        return [self._is_asked_by_program, *(number == self.received for number in self.numbers)]

    def take_outcome(self, flags: list[bool]) -> bool:
        """A signal to one rank counts as one to all."""
        self._is_asked_by_program |= flags[0]
        for number, is_raised in zip(self.numbers, flags[1:], strict=True):
            if is_raised and self.received is None:
                self._heard_of_at[number] = time.monotonic()
                self._hold(number)
        self.is_agreed |= any(flags)
        return self.is_agreed

    def is_pending(self) -> bool:
        return self.received is not None or self._is_asked_by_program

    def release(self) -> None:
        """Run the handlers that were held back. They have then decided what happens, so the request is answered."""
        is_answered = self.received is None or callable(self._handler_before(self.received))
        held, self._held = self._held, []
        if is_answered and self.is_agreed:
            self._clear()
        for number in held:
            self._call_previous(number, None)

    def close(self) -> None:
        """A signal that the program was never told of, and has no handler for, then takes its usual effect."""
        self._cancel_timer()
        is_unanswered = self.received and not self.is_agreed and not callable(self._handler_before(self.received))
        unanswered = self.received if is_unanswered else None
        try:
            self.release()
        finally:
            if threading.current_thread() is threading.main_thread():
                self._give_signals_back()
            self._is_polled = False
            _workers.drop_shield(self)
            self._clear()
        if unanswered:
            os.kill(os.getpid(), unanswered)

    def _give_signals_back(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous[-1])
            # Runs may be closed in any order.
            for other in _listening:
                stack = other._previous.get(number, [])
                stack[:] = [previous[-1] if handler == self._handle else handler for handler in stack]
        self._previous = {}
        _listening.discard(self)

    def adopt(self) -> None:
        """In a forked process that trains in its parent's stead."""
        self._pid, self._timer = os.getpid(), None

    def _clear(self) -> None:
        self.received, self.is_agreed, self._is_asked_by_program = None, False, False
        self._first_received_at.clear()
        _workers.mind_deaths()

    def _handler_before(self, number: int) -> Any:
        return self._previous.get(number, [signal.SIG_DFL])[-1]

    def _call_previous(self, number: int, frame: FrameType | None) -> None:
        """One that displaced ours may call ours in its turn, which then passes on to the one before."""
        stack = self._previous.get(number, [])
        if not stack or not callable(stack[-1]):
            return
        handler, was_releasing, self._is_releasing = stack.pop(), self._is_releasing, True
        try:
            handler(number, frame)
        finally:
            stack.append(handler)
            self._is_releasing = was_releasing

    def _hold(self, number: int) -> None:
        self.received = number
        if number not in self._held:
            self._held.append(number)

    def _cancel_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._is_releasing:
            self._call_previous(number, frame)
            return
        if now - self._heard_of_at.pop(number, -_GRACE_SECONDS) < _GRACE_SECONDS:
            return
        is_child = os.getpid() != self._pid
        self.received = number
        # Launchers send one request by several routes at once. A later one means that the loop is not answering.
        is_insisting = now - self._first_received_at.setdefault(number, now) > _GRACE_SECONDS
        if self._is_polled and not is_child and not is_insisting:
            self._hold(number)
            _workers.overlook_deaths()
        elif callable(self._handler_before(number)):
            self._call_previous(number, frame)
        elif self._timer is None and not is_child and not is_insisting:
            self._timer = threading.Timer(_GRACE_SECONDS, os.kill, (self._pid, number))
            self._timer.daemon = True
            self._timer.start()
        else:
            try:
                self._finish_saving()
            finally:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
