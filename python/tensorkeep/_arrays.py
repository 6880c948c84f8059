"""Moves tensors between frameworks and the C++ library, by DLPack or the buffer protocol.

No framework is imported here: if one is not loaded yet, nobody can have given us its tensors.
"""

import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._distributed import Placement, is_dtensor, local_piece
from ._errors import Error


class Leaf(NamedTuple):
    """A tensor on its way into the C++ library."""

    content: Any
    dtype: str
    shape: tuple[int, ...]
    is_numpy: bool = False
    placement: Placement | None = None


def is_instance(value: object, module: str, *names: str) -> bool:
    """isinstance(), for the classes of a module that may not be loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names if hasattr(loaded, n)))


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_variable(value: object) -> bool:
    return is_instance(value, "keras", "Variable") or is_instance(value, "tensorflow", "Variable")


def is_array(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        or is_torch(value)
        or is_instance(value, "jax", "Array")
        or is_instance(value, "tensorflow", "Tensor")
        or is_variable(value)
    )


def is_jax_key(value: Any) -> bool:
    return is_instance(value, "jax", "Array") and str(value.dtype).startswith("key<")


def dtype_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Raises Error for packed and quantised types, which NumPy has no equal of."""
    # Importing ml_dtypes takes longer than all the rest of this package, so it waits until it is needed.
    kind = getattr(importlib.import_module("ml_dtypes") if name.startswith(("bfloat", "float8")) else np, name, None)
    if kind is None:
        raise Error(f"NumPy has no dtype for {name}\n  hint: Tensor.tobytes() gives the stored bytes")
    return np.dtype(kind)


def raw_bytes(array: Any) -> Any:
    """A contiguous array or tensor as flat bytes in the same memory."""
    if is_torch(array):
        return array.detach().as_strided((array.numel(),), (1,)).view(sys.modules["torch"].uint8)
    return array.reshape(-1).view(np.uint8)


def to_torch(array: NDArray[Any]) -> Any:
    import torch

    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    # Through integers of the same width, as PyTorch does not take NumPy's bfloat16 or float8.
    native = array if array.dtype.isbuiltin == 1 else array.view(f"int{8 * array.itemsize}")
    return torch.from_numpy(native).view(dtype)


def to_leaf(array: Any) -> tuple[Leaf, Hashable]:
    """Also gives a key that is equal for tied tensors."""
    if is_dtensor(array):
        local, placement = local_piece(array)
        # An empty piece has no address, but is tied on the same terms as the other ranks' pieces.
        return _torch_leaf(local)[0]._replace(placement=placement), (
            local.untyped_storage()._cdata,
            local.storage_offset(),
            placement,
        )
    if is_torch(array):
        return _torch_leaf(array)
    if is_instance(array, "keras", "Variable"):
        return to_leaf(array.value)
    if is_instance(array, "tensorflow", "Variable"):
        return to_leaf(sys.modules["tensorflow"].convert_to_tensor(array))
    if is_jax_key(array):
        return to_leaf(sys.modules["jax"].random.key_data(array))
    host = np.asarray(array)
    if host.dtype.kind in "OUS":
        return Leaf(_strings(host), "string", host.shape, True), object()
    if host.dtype.kind in "Mm" or host.dtype.fields or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"an array of dtype {host.dtype}, or with a mask, is not a tensor")
    if not host.dtype.isnative or any(stride < 0 or stride % host.itemsize for stride in host.strides):
        host = host.astype(host.dtype.newbyteorder("="), order="C")
    content = host if host.dtype.isbuiltin == 1 else host.view(f"uint{8 * host.itemsize}")
    key = (host.__array_interface__["data"][0], host.dtype, host.shape, host.strides)
    return Leaf(content, host.dtype.name, host.shape, isinstance(array, np.ndarray)), key


def _strings(array: NDArray[Any]) -> list[bytes]:
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError("an array of Python objects is not a tensor")
    return [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]


def _torch_leaf(tensor: Any) -> tuple[Leaf, Hashable]:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
        raise TypeError("sparse, quantised and meta tensors, and subclasses other than DTensor, cannot be saved")
    key = (
        tensor.device,
        tensor.data_ptr(),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )
    plain = tensor.detach().resolve_conj().resolve_neg()
    if not plain.is_cpu:
        content = device_reader(plain)
    elif plain.is_complex() or plain.element_size() > 1:
        content = plain
    else:
        content = plain.view(torch.uint8)
    return Leaf(content, dtype_name(tensor), tuple(tensor.shape)), key


def device_reader(tensor: Any) -> Callable[[int, memoryview], None]:
    """A function that has PyTorch copy a range of the tensor's bytes into a buffer."""
    torch = sys.modules["torch"]
    flat = raw_bytes(tensor.contiguous())
    if not flat.is_cpu:
        # The copies are made from other threads, and so on other streams.
        torch.get_device_module(flat.device).synchronize(*([flat.device] if flat.is_cuda else []))

    def read(offset: int, buffer: memoryview) -> None:
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(flat[offset : offset + len(buffer)])

    return read
