"""The gradients that a PyTorch optimizer has yet to use, as within an accumulation."""

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

#: On a gradient: its count of writes when a step used it. Many loops keep those until the next batch.
_USED_AT = "_tensorkeep_used_at"
#: For each optimizer that is watched, whether a checkpoint has given it gradients.
_watched: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _mark_used(optimizer: Any, *arguments: Any) -> None:
    # A compiled step cannot count writes. Its gradients are saved, which only takes room.
    if sys.modules["torch"].compiler.is_compiling():
        return
    for parameter in _parameters(optimizer):
        if (gradient := parameter.grad) is not None:
            setattr(gradient, _USED_AT, gradient._version)


def _assign(parameter: Any, values: Any) -> None:
    """A gradient that is there keeps its memory, which a CUDA graph or a flat buffer may share."""
    if values.is_sparse:
        parameter.grad = values.to(parameter)
    elif parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = sys.modules["torch"].empty_like(parameter).copy_(values)
    else:
        parameter.grad.copy_(values)


class Watch:
    """Until `close`, these optimizers are saved with their unused gradients."""

    def __init__(self, optimizers: Iterable[Any] = ()) -> None:
        self._optimizers = list(optimizers)
        _watched.update(dict.fromkeys(self._optimizers, False))
        # One that wraps another may skip its base class's constructor.
        self._hooks = [
            one.register_step_post_hook(_mark_used)
            for one in self._optimizers
            if hasattr(one, "_optimizer_step_post_hooks")
        ]
        self._held: list[tuple[Any, Any]] = []

    def hold(self) -> bool:
        """Keeps restored gradients from a `zero_grad` on the way to the first batch. Says whether there are any."""
        parameters = [parameter for one in self._optimizers if _watched.get(one) for parameter in _parameters(one)]
        self._held = [(parameter, parameter.grad.clone()) for parameter in parameters if parameter.grad is not None]
        return bool(self._held)

    def put_back(self) -> None:
        for parameter, gradient in self._held:
            _assign(parameter, gradient)
        self.let_go()

    def let_go(self) -> None:
        self._held = []

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for optimizer in self._optimizers:
            _watched.pop(optimizer, None)
        self._optimizers, self._held = [], []


def is_watched(optimizer: Any) -> bool:
    return optimizer in _watched


def unused(optimizer: Any) -> list[Any]:
    """One for each parameter, or none at all. A rank that lacks one says None, or it would get another rank's."""
    gradients = [parameter.grad for parameter in _parameters(optimizer)]
    if all(one is None or getattr(one, _USED_AT, None) == one._version for one in gradients):
        return []
    return [
        {"indices": one._indices(), "values": one._values()} if one is not None and one.is_sparse else one
        for one in gradients
    ]


def load(optimizer: Any, gradients: list[Any]) -> None:
    torch = sys.modules["torch"]
    for parameter, saved in zip(_parameters(optimizer), gradients, strict=True):
        if saved is None:
            parameter.grad = None
        elif isinstance(saved, dict):
            sparse = torch.sparse_coo_tensor(saved["indices"], saved["values"], parameter.shape, check_invariants=True)
            _assign(parameter, sparse)
        else:
            _assign(parameter, saved)
    if is_watched(optimizer):
        _watched[optimizer] = True


def accelerator_of(optimizer: Any) -> Any:
    """It counts an accumulation's batches. What it has prepared does not refer to it, so it is searched for."""
    kind = sys.modules["accelerate"].Accelerator
    accelerators = (one for one in gc.get_objects() if issubclass(type(one), kind))
    return next((one for one in accelerators if optimizer in getattr(one, "_optimizers", ())), None)
