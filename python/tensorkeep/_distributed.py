"""What torch.distributed adds: ranks that can talk, and tensors that they hold together."""

import importlib
import sys
from typing import Any, NamedTuple

from ._errors import Error


class Placement(NamedTuple):
    """Where a rank's piece lies in the whole tensor."""

    whole_shape: tuple[int, ...]
    start: tuple[int, ...]


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_piece(tensor: Any) -> tuple[Any, Placement | None]:
    """This rank's part of a DTensor, in the same memory. Any other value is its own, with no placement."""
    if not is_dtensor(tensor):
        return tensor, None
    if odd := [p for p in tensor.placements if p.is_partial()]:
        raise Error(f"a DTensor that is {odd[0]} holds no values yet\n  hint: redistribute it first")
    utilities = importlib.import_module("torch.distributed.tensor._utils")
    shape, start = utilities.compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    local = tensor._local_tensor.detach()
    if tuple(shape) != tuple(local.shape):
        raise Error(f"a DTensor's piece has shape {list(local.shape)}, where its placement gives {list(shape)}")
    start = tuple(start) if local.numel() else (0,) * local.ndim
    return local, None if local.shape == tensor.shape and tensor.device_mesh.size() == 1 else Placement(
        tuple(tensor.shape), start
    )


def like(template: Any, local: Any) -> Any:
    """A DTensor that is laid out as `template` is, with `local` for this rank's piece."""
    piece = local.to(template._local_tensor.device)
    layout = {"shape": template.shape, "stride": template.stride()}
    return type(template).from_local(piece, template.device_mesh, template.placements, run_check=False, **layout)


def place_in_job() -> tuple[int, int]:
    """The rank and the world size."""
    dist = sys.modules.get("torch.distributed")
    return (
        (dist.get_rank(), dist.get_world_size()) if dist and dist.is_available() and dist.is_initialized() else (0, 1)
    )


class Collectives:
    """On a gloo group of their own, so that they wait for no GPU, and never meet training's."""

    def __init__(self) -> None:
        self._dist = sys.modules["torch.distributed"]
        self._group: Any = None

    def _own_group(self) -> Any:
        self._group = self._group or self._dist.new_group(backend="gloo")
        return self._group

    def all_gather(self, message: str) -> list[str]:
        messages = [""] * self._dist.get_world_size()
        self._dist.all_gather_object(messages, message, group=self._own_group())
        return messages

    def any(self, flags: list[bool]) -> list[bool]:
        votes = sys.modules["torch"].tensor([int(flag) for flag in flags], device="cpu")
        self._dist.all_reduce(votes, group=self._own_group())
        return [count > 0 for count in votes.tolist()]
