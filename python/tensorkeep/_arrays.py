"""Moves tensors between frameworks and the C++ library, by DLPack or the buffer protocol.

No framework is imported here: if one is not loaded yet, nobody can have given us its tensors.
"""

import functools
import importlib
import math
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _devices, _jax, _sharding, _subclasses, _tf1
from ._errors import Error
from ._loaded import is_instance, is_jax, is_plain_torch, is_torch
from ._sharding import Box, Shape


class Placement(NamedTuple):
    """Where a rank's piece lies in the whole tensor."""

    whole_shape: Shape
    start: Shape


class Leaf(NamedTuple):
    """A tensor on its way into the C++ library. One that lies in several boxes has a list of leaves for its content."""

    content: Any
    dtype: str
    shape: Shape
    is_numpy: bool = False
    placement: Placement | None = None


def is_variable(value: object) -> bool:
    return is_instance(value, "keras", "Variable") or is_instance(value, "tensorflow", "Variable")


def is_array(value: object) -> bool:
    return (
        is_plain_torch(value)
        or isinstance(value, np.ndarray)
        or is_torch(value)
        or is_jax(value)
        or is_instance(value, "tensorflow", "Tensor")
        or is_variable(value)
    )


def dtype_name(array: Any) -> str:
    return _name_of(array.dtype)


@functools.lru_cache(maxsize=None, typed=True)
def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.").removesuffix("_ref")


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


class Leaves:
    """Makes the leaves of one save."""

    def __init__(self) -> None:
        self._copier = _devices.Copier()
        self._jax_copier = _jax.Copier()

    def of(self, array: Any) -> tuple[Leaf, Hashable]:
        """Also gives a key that is equal for tied tensors."""
        if is_plain_torch(array):
            return self._of_torch(array)
        if _sharding.is_sharded(array):
            boxes = _sharding.boxes_of(array)
            is_whole = _sharding.is_dtensor(array) and array.device_mesh.size() == 1
            # An empty piece has no address, but is tied on the same terms as the other ranks' pieces.
            local = array._local_tensor if _sharding.is_dtensor(array) else boxes[0].array
            key = (_storage_of(_subclasses.unwrapped(local)), tuple(array.shape), boxes[0].start)
            return self._of_boxes(boxes, tuple(array.shape), is_whole), key
        if is_torch(array):
            return self._of_torch(_subclasses.unwrapped(array))
        if is_instance(array, "keras", "Variable"):
            return self.of(array.value)
        if _tf1.is_in_graph(array):
            return _of_host(np.asarray(_tf1.read(array)), False)[0], id(array)
        if is_instance(array, "tensorflow", "Variable"):
            return self.of(sys.modules["tensorflow"].convert_to_tensor(array))
        if isinstance(array, _jax.GpuShard):
            return Leaf(array, dtype_name(array.array), array.array.shape), id(array)
        if is_jax(array):
            return self._of_jax(_jax.numbers_of(array)), id(array)
        return _of_host(array, isinstance(array, np.ndarray))

    def _of_boxes(self, boxes: list[Box], whole_shape: Shape, is_whole: bool) -> Leaf:
        leaves = [self.of(box.array)[0]._replace(placement=Placement(whole_shape, box.start)) for box in boxes]
        if len(leaves) == 1:
            return leaves[0]._replace(placement=None) if is_whole else leaves[0]
        if is_whole:
            return Leaf(leaves, leaves[0].dtype, whole_shape)
        count = sum(math.prod(leaf.shape) for leaf in leaves)
        return Leaf(leaves, leaves[0].dtype, (count,), placement=leaves[0].placement)

    def _of_jax(self, array: Any) -> Leaf:
        boxes = [Box(box.start, self._jax_copier.content_of(box.array)) for box in _jax.boxes_to_save(array)]
        boxes = boxes or [Box((0,) * array.ndim, np.empty((0,) * array.ndim, array.dtype))]
        is_whole = array.is_fully_addressable or array.is_fully_replicated
        return self._of_boxes(boxes, array.shape, is_whole)._replace(is_numpy=False)

    def _of_torch(self, tensor: Any) -> tuple[Leaf, Hashable]:
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise TypeError("sparse, quantised and meta tensors cannot be saved")
        if not is_plain_torch(tensor) and _subclasses.is_composite(tensor):
            raise TypeError(f"a {type(tensor).__name__} can be saved only in a run, and not within a DTensor")
        place = address_of(tensor) or id(tensor)
        shape, views = tuple(tensor.shape), (tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, place, tensor.dtype, shape, tensor.stride(), views)
        content = tensor.detach().resolve_conj().resolve_neg() if any(views) else tensor.detach()
        if is_on_device(content):
            content = _devices.DeviceTensor(content, self._copier)
        elif not content.is_complex() and content.element_size() == 1:
            content = content.view(torch.uint8)
        return Leaf(content, dtype_name(tensor), shape), key


def is_on_device(tensor: Any) -> bool:
    return not tensor.is_cpu


def address_of(tensor: Any) -> int:
    """0 for one that has none, as on XLA."""
    try:
        return int(tensor.data_ptr())
    except RuntimeError:
        return 0


def _storage_of(tensor: Any) -> Hashable:
    if tensor.numel() and not address_of(tensor):
        return object()
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.stride(), tensor.dtype


def _of_host(array: Any, is_numpy: bool) -> tuple[Leaf, Hashable]:
    host = np.asarray(array)
    if host.dtype.kind in "OUS":
        return Leaf(_strings(host), "string", host.shape, True), object()
    if host.dtype.kind in "Mm" or host.dtype.fields or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"an array of dtype {host.dtype}, or with a mask, is not a tensor")
    if not host.dtype.isnative or any(stride < 0 or stride % host.itemsize for stride in host.strides):
        host = host.astype(host.dtype.newbyteorder("="), order="C")
    content = host if host.dtype.isbuiltin == 1 else host.view(f"uint{8 * host.itemsize}")
    key = (host.__array_interface__["data"][0], host.dtype, host.shape, host.strides)
    return Leaf(content, host.dtype.name, host.shape, is_numpy), key


def _strings(array: NDArray[Any]) -> list[bytes]:
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError("an array of Python objects is not a tensor")
    return [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
