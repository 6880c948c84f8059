"""Reads an index as NumPy does."""

import operator
from types import EllipsisType
from typing import SupportsIndex

AxisIndex = SupportsIndex | slice | EllipsisType
Index = AxisIndex | tuple[AxisIndex, ...]


def select(shape: tuple[int, ...], index: Index) -> tuple[list[range], tuple[int, ...]]:
    """The positions that `index` takes along each axis, and the shape of the result."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    left_whole = len(shape) - len(before) - len(after)
    if left_whole < 0:
        raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
    parts = [*before, *[slice(None)] * left_whole, *after]
    taken = [_positions(size, part) for size, part in zip(shape, parts, strict=True)]
    return taken, tuple(len(axis) for axis, part in zip(taken, parts, strict=True) if isinstance(part, slice))


def _positions(size: int, part: AxisIndex) -> range:
    if isinstance(part, slice):
        positions = range(size)[part]
        if positions.step < 0:
            raise ValueError("a slice's step must be positive\n  hint: read it forwards, and reverse the array")
        return positions
    if isinstance(part, bool) or not isinstance(part, SupportsIndex):
        raise TypeError(f"a stored tensor takes integers, slices and one ..., not {part!r}")
    position = operator.index(part)
    if not -size <= position < size:
        raise IndexError(f"index {position} is outside an axis of size {size}")
    return range(position % size, position % size + 1)
