"""Opening and loading."""

import copy
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _core, _slices
from ._opaque import as_torch_value
from ._options import PathLike, Roles
from ._paths import encoded

Framework = Literal["numpy", "torch"]
#: From this size on, an array is worth pages of its own.
_LARGE_BYTES = 1 << 18


class Tensor:
    """A stored tensor. Its values are read, and checked against any stored checksum, each time they are asked for.

    Indexing gives a slice, which is a `Tensor` too. Reading that takes only its own bytes from the file, unless a
    checksum covers more: then those are read as well, and verified.

    Attributes:
        dtype: NumPy's spelling, such as "bfloat16"; or "string", "variant", or a ggml name.
        role: "model", "optimizer" or "other".

    Example:
        >>> tk.open("model.safetensors")["wte.weight"][:100, ::2].torch()
    """

    def __init__(self, owner: _core.Checkpoint, row: tuple[str, str, tuple[int, ...], str, _core.Data, int]) -> None:
        self._owner = owner
        # `_index` is that of the first tensor that this one is tied to.
        self.name, self.dtype, self.shape, self.role, self._data, self._index = row
        #: Equal for tensors that are one.
        self._identity: Hashable = (id(owner), self._index)

    def __getitem__(self, index: _slices.Index) -> "Tensor":
        """A slice, as yet unread: by integers, `start:stop:step` with a positive step, and `...`."""
        if self._is_text():
            raise TypeError("strings are read whole\n  hint: index what numpy() gives")
        part = copy.copy(self)
        axes, part.shape = _slices.select(self.shape, index)
        start, counts, steps = [axis.start for axis in axes], [len(axis) for axis in axes], [axis.step for axis in axes]
        part._data = self._data.stepped_box(_arrays.numpy_dtype(self.dtype).itemsize, self.shape, start, counts, steps)
        part._identity = object()
        return part

    def numpy(self) -> NDArray[Any]:
        """A new array. Strings come as an array of `bytes` objects."""
        return read_arrays([self])[0]

    def torch(self, device: Any = None) -> Any:
        """A new PyTorch tensor, on `device` if one is given."""
        return _arrays.to_torch(self.numpy()).to(device)

    def tobytes(self) -> bytes:
        """The little-endian, C-order bytes. This works for quantised tensors too."""
        buffer = np.empty(self._data.size, np.uint8)
        _core.read([(self._data, buffer)])
        return buffer.tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return _core.exported(_arrays.raw_bytes(self.numpy()), self.dtype, self.shape).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.dtype} {list(self.shape)}>"

    def _is_text(self) -> bool:
        return self.dtype in ("string", "variant")

    def _leaf(self) -> _arrays.Leaf:
        return _arrays.Leaf(self._owner.strings(self._index) if self._is_text() else self._data, self.dtype, self.shape)


def allocate(tensor: Tensor) -> NDArray[Any]:
    if not tensor._is_text():
        return np.empty(tensor.shape, _arrays.numpy_dtype(tensor.dtype))
    return np.array(tensor._owner.strings(tensor._index), object).reshape(tensor.shape)


def read_arrays(tensors: Collection[Tensor]) -> list[NDArray[Any]]:
    """Read all at once, on all cores."""
    large = [tensor for tensor in tensors if tensor._data.size >= _LARGE_BYTES and not tensor._is_text()]
    arrays = {
        tensor: memory.view(_arrays.numpy_dtype(tensor.dtype)).reshape(tensor.shape)
        for tensor, memory in zip(large, _core.allocate([tensor._data.size for tensor in large]), strict=True)
    }
    arrays |= {tensor: allocate(tensor) for tensor in tensors if tensor not in arrays}
    _core.read([(t._data, _arrays.raw_bytes(array)) for t, array in arrays.items() if not t._is_text()])
    return [arrays[tensor] for tensor in tensors]


def map_arrays(tensors: Collection[Tensor]) -> list[NDArray[Any]]:
    """Map the large ones that lie plainly in a file, and read the rest."""
    arrays = {}
    for tensor in tensors:
        if tensor._data.size >= _LARGE_BYTES and not tensor._is_text():
            dtype = _arrays.numpy_dtype(tensor.dtype)
            if (memory := _core.mapped(tensor._data, dtype.itemsize)) is not None:
                arrays[tensor] = memory.view(dtype).reshape(tensor.shape)
    rest = [tensor for tensor in tensors if tensor not in arrays]
    arrays |= dict(zip(rest, read_arrays(rest), strict=True))
    return [arrays[tensor] for tensor in tensors]


class Checkpoint(Mapping[str, Tensor]):
    """A lazy mapping from names to tensors, in file order. It stays valid if its file is replaced.

    Attributes:
        format: As `--to` spells it.
        step: If the file or its name records one.
    """

    def __init__(self, core: _core.Checkpoint) -> None:
        self._core = core
        self._tensors = {row[0]: Tensor(core, row) for row in core.tensors()}
        self.format, self.path, self.step, self.metadata = core.format, core.path, core.step, core.metadata

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"

    @property
    def tree(self) -> Any:
        """The whole structure, with lazy tensors for leaves."""
        return self._core.tree(lambda name, _: self[name])

    def load(self, framework: Framework = "numpy", *, device: Any = None, mmap: bool = False) -> Any:
        """The whole structure, with every tensor read. See `tensorkeep.load`."""
        if framework not in ("numpy", "torch"):
            raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
        if device is not None and framework != "torch":
            raise ValueError("device= goes with framework='torch'")
        if device is not None and str(device) != "cpu":
            return self._load_onto(device)
        distinct = {tensor._index: tensor for tensor in self.values()}
        arrays = dict(zip(distinct, (map_arrays if mmap else read_arrays)(distinct.values()), strict=True))

        def leaf(name: str, is_numpy: bool) -> Any:
            array = arrays[self[name]._index]
            return array if framework == "numpy" or is_numpy or array.dtype == object else _arrays.to_torch(array)

        return self._core.tree(leaf, as_torch_value if framework == "torch" else None)

    def _load_onto(self, device: Any) -> Any:
        """One tensor at a time, so that the model need not fit in the host's memory."""
        distinct = {tensor._index: tensor for tensor in self.values()}

        @functools.cache
        def read(index: int, is_numpy: bool) -> Any:
            tensor = distinct[index]
            return tensor.numpy() if is_numpy or tensor._is_text() else tensor.torch(device)

        return self._core.tree(lambda name, is_numpy: read(self[name]._index, is_numpy), as_torch_value)


def open(path: PathLike, *, part: str | None = None, role: Roles | None = None) -> Checkpoint:
    """Open a checkpoint of any format, reading only its headers. Nothing in it is run.

    Args:
        path: A file, a TensorFlow prefix, a model's folder, a shard index, or a run directory, which stands for its
            newest complete checkpoint.
        part: The one model meant, where the save holds several: "unet_ema", "model_1", "ema".
        role: Corrects the roles of tensors, as in `{"centers": "model"}`.

    Example:
        >>> tk.open("model.ckpt-9000")["dense/kernel"].numpy()
    """
    return Checkpoint(_core.open(encoded(path), {"part": part, "role": role}))


def opened(source: PathLike | Checkpoint, part: str | None = None, role: Roles | None = None) -> Checkpoint:
    if not isinstance(source, Checkpoint):
        return open(source, part=part, role=role)
    if part is None and role is None:
        return source
    return Checkpoint(_core.restructure(source._core, {"part": part, "role": role}))


def load(
    path: PathLike | Checkpoint,
    framework: Framework = "numpy",
    *,
    device: Any = None,
    mmap: bool = False,
    part: str | None = None,
) -> Any:
    """Read and verify a whole checkpoint: nested dicts, lists and plain values, with arrays for its tensors.

    The values are copied, so they stay as they are whatever becomes of the file. Tied tensors share their
    memory. Objects of other classes come as `Opaque`, and are never built.

    Args:
        path: As for `open`; or a `Checkpoint`, such as a lazy average.
        framework: With "torch", tensors are PyTorch's, as are its dtypes, sizes, devices and layouts; what was saved
            as a NumPy array stays one.
        device: With "torch", where the tensors go, such as "cuda:0". By default they stay on the processor.
        mmap: Map the file instead, as safetensors' `load_file` does. That takes no time, and no memory of its own,
            but the tensors then change, or the process crashes, if another program writes over the file in place.
            Tensors under a checksum are still read and verified.
        part: As for `open`.
    """
    return opened(path, part).load(framework, device=device, mmap=mmap)
