"""Copies PyTorch's tensors from an accelerator into the saver's buffer."""

import contextlib
import ctypes
import math
import sys
from typing import Any

from ._errors import warn


class _Pin:
    """Keeps memory page-locked for CUDA for as long as it lives."""

    _PORTABLE = 1

    def __init__(self, runtime: Any, memory: memoryview) -> None:
        self._runtime, self._address = runtime, ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._is_pinned = int(runtime.cudaHostRegister(self._address, len(memory), self._PORTABLE)) == 0
        if not self._is_pinned:
            # CUDA would report the failure again, at the next kernel.
            with contextlib.suppress(RuntimeError):
                sys.modules["torch"].empty(1, device="cuda").zero_()
            warn("the buffer for saving could not be pinned, so each save pauses the training for longer")

    def __del__(self) -> None:
        if self._is_pinned:
            self._runtime.cudaHostUnregister(self._address)


class Copier:
    """The copies of one save. Those from CUDA do not block, and go on a stream of their own for each GPU."""

    #: They last, as each stream has its own pool of memory, from which tensors are made contiguous.
    _streams: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._busy: dict[Any, Any] = {}

    def pin(self, memory: memoryview) -> object:
        cuda = self._torch.cuda
        return _Pin(cuda.cudart(), memory) if cuda.is_initialized() else None

    def start_copy(self, tensor: Any, host: Any) -> None:
        if not tensor.is_cuda:
            host.copy_(tensor)
            return
        with self._torch.cuda.stream(self._stream_for(tensor.device)):
            # The stream uses the memory of one contiguous copy again for the next.
            host.copy_(tensor.contiguous(), non_blocking=True)

    def wait(self) -> None:
        events = [stream.record_event() for stream in self._busy.values()]
        self._busy.clear()
        for event in events:
            event.synchronize()

    def _stream_for(self, device: Any) -> Any:
        if device not in self._busy:
            if device not in self._streams:
                self._streams[device] = self._torch.cuda.Stream(device)
            self._busy[device] = self._streams[device]
            self._busy[device].wait_stream(self._torch.cuda.current_stream(device))
        return self._busy[device]


class DeviceTensor:
    def __init__(self, tensor: Any, copier: Copier) -> None:
        self._tensor, self.copier = tensor, copier
        self._torch = sys.modules["torch"]
        # `read` is called on other threads, and so on other streams.
        self._stream = self._torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def _bytes_of(self, buffer: memoryview) -> Any:
        return self._torch.frombuffer(buffer, dtype=self._torch.uint8)

    def start_copy(self, buffer: memoryview) -> None:
        self.copier.start_copy(self._tensor, self._bytes_of(buffer).view(self._tensor.dtype).view(self._tensor.shape))

    def read(self, offset: int, buffer: memoryview) -> None:
        """Blocks. Of a tensor that is not contiguous, only the rows that hold these bytes are made so."""
        tensor = self._tensor
        with self._torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            rows = tensor.reshape(-1) if tensor.is_contiguous() else tensor
            row_bytes = math.prod(rows.shape[1:]) * tensor.element_size()
            first, end = offset // row_bytes, math.ceil((offset + len(buffer)) / row_bytes)
            host = self._torch.empty((end - first, *rows.shape[1:]), dtype=tensor.dtype, device="cpu")
            flat = host.copy_(rows[first:end]).reshape(-1).view(self._torch.uint8)
        self._bytes_of(buffer).copy_(flat[offset - first * row_bytes :][: len(buffer)])


def home_of(tensor: Any) -> str | None:
    """Where a tensor lies, unless on the CPU. The process's current GPU is "cuda", as its number differs by rank."""
    if tensor.device.type == "cpu":
        return None
    is_current = tensor.is_cuda and tensor.device.index == sys.modules["torch"].cuda.current_device()
    return "cuda" if is_current else str(tensor.device)


def device_at(home: str) -> Any:
    """None if this machine has no such device."""
    torch = sys.modules["torch"]
    try:
        return torch.empty(0, device=home).device
    except (RuntimeError, AssertionError):
        return None


def generators() -> dict[str, Any]:
    """Those of each GPU that the process can see, once it has used one."""
    found = {}
    for kind in ("cuda", "xpu"):
        module = getattr(sys.modules["torch"], kind, None)
        if module and module.is_initialized():
            current = module.current_device()
            for index, generator in enumerate(module.default_generators):
                found[kind if index == current else f"{kind}:{index}"] = generator
    return found


def wake_for(saved_generators: dict[str, Any]) -> None:
    """A GPU has no generator until it is first used."""
    for kind in ("cuda", "xpu"):
        module = getattr(sys.modules.get("torch"), kind, None)
        if kind in saved_generators and module and module.is_available():
            module.init()
