"""Turns SIGTERM and SIGUSR1 into a request to stop at the next step boundary."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
#: How long a signal waits for a program that has never asked about it, before it takes its usual effect.
_GRACE_SECONDS = 5.0


class StopRequest:
    """Holds back the program's own handlers until the checkpoint is durable: they may well exit."""

    def __init__(self, finish_saving: Callable[[], None]) -> None:
        self.received: int | None = None
        self._finish_saving = finish_saving
        self._previous: dict[int, Any] = {}
        self._held: list[int] = []
        self._is_polled = False
        self._first_received_at: dict[int, float] = {}
        self._timer: threading.Timer | None = None
        self._pid = os.getpid()

    def listen(self) -> None:
        if self._previous or threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)

    def poll(self) -> bool:
        self._is_polled = True
        self._cancel_timer()
        self.listen()
        return self.received is not None

    def has_own_handler(self) -> bool:
        return self.received is not None and callable(self._previous.get(self.received))

    def release(self) -> None:
        """Run the handlers that were held back."""
        while self._held:
            number = self._held.pop(0)
            self._previous[number](number, None)

    def close(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)
        unanswered = self._cancel_timer()
        self._is_polled = False
        self.release()
        self._previous = {}
        if unanswered and self.received:
            os.kill(os.getpid(), self.received)

    def _cancel_timer(self) -> bool:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
        return timer is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number, signal.SIG_DFL)
        is_child = os.getpid() != self._pid
        self.received = number
        # Launchers send one request by several routes at once. A later one means that the loop is not answering.
        now = time.monotonic()
        is_insisting = now - self._first_received_at.setdefault(number, now) > _GRACE_SECONDS
        if self._is_polled and not is_child and not is_insisting:
            self._held += [number] if callable(previous) else []
        elif callable(previous):
            previous(number, frame)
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
