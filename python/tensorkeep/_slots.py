"""The two ends of a restore: a saved tensor, and the live array that is to get its value."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _arrays, _distributed
from ._checkpoint import Tensor
from ._distributed import Placement


@dataclass(eq=False)
class Saved:
    tensor: Tensor
    is_numpy: bool


@dataclass
class Slot:
    """One live array, and the new value that waits for it unless it is read in place."""

    live: Any
    staged: Any = None
    placement: Placement | None = None

    def __post_init__(self) -> None:
        self.whole = self.live
        self.live, self.placement = _distributed.local_piece(self.live)

    def in_place(self) -> bool:
        live = self.live
        if _arrays.is_torch(live):
            return bool(live.is_cpu and live.is_contiguous() and not live.is_conj() and not live.is_neg())
        return isinstance(live, np.ndarray) and live.flags.c_contiguous and live.flags.writeable and live.dtype.isnative

    def address(self) -> int:
        if _arrays.is_torch(self.live):
            return int(self.live.data_ptr())
        return int(self.live.ctypes.data) if isinstance(self.live, np.ndarray) else 0

    def described(self) -> Any:
        return sys.modules["jax"].random.key_data(self.live) if _arrays.is_jax_key(self.live) else self.live

    def finish(self) -> Any:
        live, new = self.live, self.staged
        if new is None:
            return self.whole
        if _arrays.is_torch(live):
            live.detach().copy_(_arrays.to_torch(new))
        elif _arrays.is_variable(live):
            live.assign(new)
        elif isinstance(live, np.ndarray) and live.flags.writeable:
            live[...] = new
        elif _arrays.is_jax_key(live):
            return sys.modules["jax"].random.wrap_key_data(new, impl=sys.modules["jax"].random.key_impl(live))
        elif _arrays.is_instance(live, "jax", "Array"):
            return sys.modules["jax"].device_put(new, live.sharding if live.committed else None)
        else:
            return new if isinstance(live, np.ndarray) else sys.modules["tensorflow"].constant(new)
        return self.whole
