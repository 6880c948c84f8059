"""What every runtime's model looks like to the library."""

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._errors import Error, install_hint
from ._loaded import is_torch

Arrays = dict[str, NDArray[Any]]


class Port(NamedTuple):
    """An input or an output. A size of -1 is unknown, as is a dtype or a shape of None."""

    name: str
    dtype: str | None = None
    shape: Sequence[int] | None = None
    #: In a TensorFlow graph: "node:0".
    tensor: str = ""


class Model(ABC):
    """Named arrays in, named arrays out. Derive from it to add a runtime."""

    inputs: Sequence[Port]
    #: What its file says of itself.
    metadata: Mapping[str, str] = {}
    #: Whether several threads may call it at once.
    is_thread_safe = False

    @abstractmethod
    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        """One forward pass."""


def shape_of(sizes: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in sizes]


def named_arrays(outputs: Any, names: Sequence[str] = ()) -> Arrays:
    """From one array of any framework, or a sequence or a mapping of them."""
    if not isinstance(outputs, Mapping):
        outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        numbered = ["output"] if len(outputs) == 1 else [f"output_{i}" for i in range(len(outputs))]
        outputs = dict(zip(names if len(names) == len(outputs) else numbered, outputs, strict=True))
    return {name: to_numpy(value) for name, value in outputs.items()}


def to_numpy(value: Any) -> NDArray[Any]:
    if isinstance(value, bytes):
        return np.array(value, object)
    if not is_torch(value):
        return np.asarray(value)
    # NumPy has no bfloat16 of its own.
    return np.asarray((value.float() if str(value.dtype) == "torch.bfloat16" else value).detach().cpu())


def gpu_number(device: str) -> int | None:
    """None for the processor."""
    if not (parts := re.fullmatch(r"cpu|(cuda|gpu)(?::(\d+))?", device.lower())):
        raise Error(f"the device is cpu, cuda or cuda:N, not {device!r}")
    return int(parts[2] or 0) if parts[1] else None


def runtime(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = str(error.name).replace("_", "-")
        raise Error(f"this needs the package {package}" + install_hint(package)) from error
