"""Restores plain values: numbers, lists of losses, counters and the like."""

import sys
from collections import Counter, defaultdict, deque
from enum import Enum
from typing import Any

from . import _state
from ._loaded import is_instance


def like(current: Any, loaded: Any) -> Any:
    """Gives loaded values the types that the live ones have, where saving made them plain."""
    if isinstance(current, set | frozenset) and isinstance(loaded, list):
        return type(current)(loaded)
    if isinstance(current, deque) and isinstance(loaded, list):
        return deque(loaded, current.maxlen)
    if isinstance(current, Enum):
        return type(current)(loaded)
    if is_instance(current, "omegaconf", "Container") and isinstance(loaded, dict | list):
        return sys.modules["omegaconf"].OmegaConf.create(loaded)
    if isinstance(loaded, dict) and (container := _state.children(current)):
        parts = {key: like(container[0].get(key), part) for key, part in loaded.items()}
        if isinstance(current, defaultdict):
            return defaultdict(current.default_factory, parts)
        return (
            (Counter if isinstance(current, Counter) else dict)(parts)
            if isinstance(current, dict)
            else container[1](parts)
        )
    if isinstance(loaded, list | tuple) and isinstance(current, type(loaded)) and len(current) == len(loaded):
        return type(loaded)(like(old, new) for old, new in zip(current, loaded, strict=True))
    return loaded


def refill(current: Any, new: Any, refilled: set[int]) -> Any:
    """Puts `new` into the live container, which the program may hold by another name, and returns what to keep.

    A container that stands in two places is refilled for the first alone: the saved values may differ.
    """
    is_mutable = isinstance(current, dict | list | set | deque)
    if not is_mutable or not isinstance(current, type(new)) or id(current) in refilled:
        return new
    refilled.add(id(current))
    if isinstance(current, dict):
        parts = {key: refill(current.get(key), part, refilled) for key, part in new.items()}
        current.clear()
        for key, part in parts.items():
            current[key] = part
    else:
        current.clear()
        (current.update if isinstance(current, set) else current.extend)(new)
    return current
