"""Hands a tree of arrays and values to the C++ library, without copying the arrays."""

import io
import pickle
from collections.abc import Hashable
from typing import Any

from . import _arrays, _core
from ._checkpoint import Tensor

_PLAIN = frozenset({int, float, str, bytes, bool, type(None), dict, list, tuple})


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.leaves: list[_arrays.Leaf] = []
        self._numbers: dict[Hashable, int] = {}
        # An address is a key only while its array lives.
        self._arrays: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _PLAIN:
            return None
        key: Hashable
        if isinstance(value, Tensor):
            leaf, key = value._leaf(), (id(value._owner), value._index)
        elif _arrays.is_array(value):
            leaf, key = _arrays.to_leaf(value)
        else:
            return None
        self._arrays.append(value)
        if key not in self._numbers:
            self._numbers[key] = len(self.leaves)
            self.leaves.append(leaf)
        return self._numbers[key]


def pack(tree: Any) -> _core.Checkpoint:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(tree)
    return _core.pack(file.getvalue(), pickler.leaves)
