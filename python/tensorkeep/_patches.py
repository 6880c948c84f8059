"""Steps into a trainer where it offers no hook, for one training."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Each is on one object, and not on its class."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any]] = []

    def replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, method)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method that was there, and then that method's arguments."""
        self.replace(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def undo(self) -> None:
        while self._made:
            owner, name, before = self._made.pop()
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
