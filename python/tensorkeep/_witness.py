"""Tells cheaply whether a training has moved since it was last looked at."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _keras_state, _loaders, _optimizers, _state
from ._arrays import is_array
from ._loaded import is_instance, is_lazy, is_torch

#: NumPy does not count writes, so its arrays are compared, if all of them together are no larger than this.
_MOST_BYTES_COMPARED = 1 << 16


def _takes_hooks(optimizer: Any) -> bool:
    """Not one that wraps another, and skips its base class's constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


class Witness:
    """It watches PyTorch's count of writes to each tensor, its optimizers and generators, and the loaders' places.

    A state with anything else that changes in place, such as Keras's variables, never counts as unchanged.
    """

    def __init__(self, state: Mapping[str, Any], positions: list[_loaders.Position]) -> None:
        self._positions = positions
        self._tensors: list[Any] = []
        self._arrays: list[Any] = []
        self._loaders: list[Any] = []
        self._can_tell = True
        self._steps = 0
        self._hooks: list[Any] = []
        for _, value in _state.objects_in(state):
            if is_instance(value, "torch.nn", "Module"):
                self._tensors += [*value.parameters(), *value.buffers()]
            elif _optimizers.is_optimizer(value) and not _takes_hooks(_optimizers.inner(value)):
                self._can_tell = False
            elif _optimizers.is_optimizer(value):
                # A fused step does not count its writes.
                self._hooks.append(_optimizers.inner(value).register_step_pre_hook(self._count_step))
            elif is_torch(value):
                self._tensors.append(value)
            elif isinstance(value, np.ndarray):
                self._arrays.append(value)
            elif _loaders.is_loader(value):
                self._loaders.append(value)
            elif is_array(value) or _keras_state.is_model(value):
                self._can_tell = False
        self._can_tell &= sum(array.nbytes for array in self._arrays) <= _MOST_BYTES_COMPARED
        self._can_tell &= not any(is_lazy(tensor) or tensor.is_inference() for tensor in self._tensors)
        self._generators = [
            one for one in _state.global_generators().values() if is_instance(one, "torch", "Generator")
        ]
        self._seen: object = None

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._can_tell, self._seen = False, None

    def _count_step(self, *arguments: Any) -> None:
        self._steps += 1

    def _signs(self) -> object:
        return (
            self._steps,
            [tensor._version for tensor in self._tensors],
            [array.tobytes() for array in self._arrays],
            [generator.get_state().numpy().tobytes() for generator in self._generators],
            [position.batches for position in self._positions],
            [getattr(getattr(loader, "_iterator", None), "_num_yielded", 0) for loader in self._loaders],
        )

    def look(self) -> None:
        self._seen = self._signs() if self._can_tell else None

    def is_unchanged(self) -> bool:
        return self._seen is not None and self._seen == self._signs()
