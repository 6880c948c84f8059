"""Knows a framework's objects without importing it: if it is not loaded yet, nobody can have given us one."""

import sys


def is_instance(value: object, module: str, *names: str) -> bool:
    """isinstance(), for the classes of a module that may not be loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names if hasattr(loaded, n)))


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_lazy(value: object) -> bool:
    """A PyTorch weight that gets its shape when its layer is first called."""
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def is_jax(value: object) -> bool:
    return is_instance(value, "jax", "Array")
