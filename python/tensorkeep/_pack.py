"""Hands a tree of arrays and values to the C++ library, without copying the arrays."""

import io
import pickle
from collections.abc import Hashable, Mapping
from typing import Any

from . import _adapters, _arrays, _capture, _core, _devices, _state
from ._checkpoint import Tensor
from ._loaded import is_instance, is_jax, is_torch

_PLAIN = frozenset({int, float, str, bytes, bool, type(None), dict, list, tuple})


def _framework_of(value: object) -> str:
    if is_torch(value):
        return "PyTorch"
    if _arrays.is_variable(value) or is_instance(value, "tensorflow", "Tensor"):
        return "TensorFlow"
    return "Flax" if is_jax(value) else ""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.leaves: list[_arrays.Leaf] = []
        self.frameworks: list[str] = []
        self._maker = _arrays.Leaves()
        self._numbers: dict[Hashable, int] = {}
        # An address is a key only while its array lives.
        self._arrays: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _PLAIN:
            return None
        key: Hashable
        if isinstance(value, Tensor):
            leaf, key = value._leaf(), value._identity
        elif _arrays.is_array(value):
            leaf, key = self._maker.of(value)
        else:
            return None
        self._arrays.append(value)
        if key not in self._numbers:
            self._numbers[key] = len(self.leaves)
            self.leaves.append(leaf)
            self.frameworks.append(_framework_of(value))
        return self._numbers[key]


def pack(tree: Any, roles: dict[str, str] | None = None) -> _core.Checkpoint:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(tree)
    stated = {path.encode(errors="surrogatepass"): role for path, role in (roles or {}).items()}
    packed = _core.pack(file.getvalue(), pickler.leaves, pickler.frameworks, stated)
    _devices.finish_queued_work()
    return packed


def pack_for_run(
    state: Any, roles: Mapping[str, str], training_weights: Mapping[int, Any], has_other_ranks: bool
) -> _core.Checkpoint:
    """A training's state, with the global random generators and the roles that its objects' types tell."""
    root = _state.as_root(state)
    packed = pack(_capture.capture_for_run(root, training_weights, has_other_ranks), {**_state.roles_in(root), **roles})
    packed.metadata = _adapters.record_of(_state.objects_in(root))
    return packed
