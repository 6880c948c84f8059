"""What stands for a pickled object that was not built."""

import contextlib
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class OpaqueClass:
    """A class or function that a file names. It has not been imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Opaque:
    """An object as a pickle describes it: nothing has been called. `save` writes it back to a PyTorch file unchanged.

    Attributes:
        type: What would have been called, with `args`.
        state: What its attributes would have been set from: usually a dict.
        items: What would have been appended to it.
        entries: What would have been stored in it by key.
    """

    type: "OpaqueClass | Opaque"
    args: tuple[Any, ...]
    allocated: bool = False
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<opaque {self.type}>"


def simplified(value: Opaque) -> Any:
    """Build the few built-in values that a pickle spells as calls."""
    if not isinstance(value.type, OpaqueClass) or value.type.module not in ("builtins", "__builtin__"):
        return value
    name, kinds = value.type.name, tuple(map(type, value.args))
    if name in ("set", "frozenset") and kinds == (list,):
        return (set if name == "set" else frozenset)(value.args[0])
    if name == "complex" and kinds == (float, float):
        return complex(*value.args)
    return bytearray(value.args[0]) if name == "bytearray" and kinds == (bytes,) else value


def as_torch_value(value: Any) -> Any:
    """Build PyTorch's plain values: dtypes, layouts, sizes and devices. All else stays as it is."""
    import torch

    def constant(name: str) -> Any:
        # Not getattr(), which imports some of PyTorch's modules on demand.
        found = vars(torch).get(name.removeprefix("torch."))
        return found if isinstance(found, (torch.dtype, torch.layout, torch.qscheme)) else value

    if isinstance(value, OpaqueClass) and value.module == "torch":
        return constant(value.name)
    if not isinstance(value, Opaque):
        return value
    name, kinds = str(value.type), tuple(map(type, value.args))
    if name == "torch.serialization._get_layout" and kinds == (str,):
        return constant(value.args[0])
    if name == "torch.Size" and kinds == (tuple,) and all(type(size) is int for size in value.args[0]):
        return torch.Size(value.args[0])
    if name == "torch.device" and kinds in ((str,), (str, int)):
        # It may be a kind of device that this build of PyTorch has not heard of.
        with contextlib.suppress(RuntimeError):
            return torch.device(*value.args)
    return value
