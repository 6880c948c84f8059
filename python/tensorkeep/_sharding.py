"""PyTorch's tensors that ranks hold together: DTensors, and FSDP1's ShardedTensors."""

import contextlib
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _subclasses
from ._errors import Error, warn
from ._loaded import is_instance

Shape = tuple[int, ...]
#: Along one axis: where a run of indices starts in the whole tensor, where it starts in the rank's, and its length.
_Stretch = tuple[int, int, int]


class Box(NamedTuple):
    """A part of a tensor, in the memory that it has."""

    start: Shape
    array: Any


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def is_sharded(value: object) -> bool:
    return is_dtensor(value) or _is_sharded_tensor(value)


def is_meta(tensor: Any) -> bool:
    return not _is_sharded_tensor(tensor) and bool(tensor.is_meta)


def boxes_of(tensor: Any) -> list[Box]:
    """What this rank holds of a sharded tensor. There is always one box, which may be empty."""
    if _is_sharded_tensor(tensor):
        boxes = [Box(tuple(shard.metadata.shard_offsets), shard.tensor.detach()) for shard in tensor.local_shards()]
    else:
        boxes = _boxes_of_dtensor(tensor)
    ndim = len(tensor.shape)
    return boxes or [Box((0,) * ndim, sys.modules["torch"].empty((0,) * ndim, dtype=tensor.dtype))]


def _boxes_of_dtensor(tensor: Any) -> list[Box]:
    if odd := [p for p in tensor.placements if p.is_partial()]:
        raise Error(f"a DTensor that is {odd[0]} holds no values yet\n  hint: redistribute it first")
    mesh, local = tensor.device_mesh, _subclasses.unwrapped(tensor._local_tensor).detach()
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for placement, count, index in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if not placement.is_replicate():
            cuts[placement.dim].append((count, index, int(getattr(placement, "split_factor", 1))))
    axes = [_stretches(size, tuple(of_axis)) for size, of_axis in zip(tensor.shape, cuts, strict=True)]
    shape = [sum(length for _, _, length in stretches) for stretches in axes]
    if shape != list(local.shape):
        raise Error(f"a DTensor's piece has shape {list(local.shape)}, where its placement gives {shape}")
    return [
        Box(tuple(start for start, _, _ in box), local[tuple(slice(at, at + length) for _, at, length in box)])
        for box in itertools.product(*axes)
    ]


def _chunk(indices: Sequence[int], count: int, index: int) -> Sequence[int]:
    """As torch.chunk cuts, but the last may be empty."""
    size = math.ceil(len(indices) / count)
    return indices[index * size : (index + 1) * size]


@functools.cache
def _stretches(size: int, cuts: tuple[tuple[int, int, int], ...]) -> list[_Stretch]:
    """Each cut is the number of ranks, this one's place among them, and the number of groups that are each cut so."""
    later_ranks = math.prod(count for count, _, _ in cuts[1:])
    if cuts and cuts[0][2] == later_ranks > 1:
        # So FSDP2 spells that it cut what tensor parallelism had left: the first cut was made last.
        cuts = (*cuts[1:], (cuts[0][0], cuts[0][1], 1))
    indices: Sequence[int] = range(size)
    for count, index, groups in cuts:
        parts = [_chunk(_chunk(indices, groups, group), count, index) for group in range(groups)]
        indices = parts[0] if groups == 1 else list(itertools.chain(*parts))
    if isinstance(indices, range):
        return [(indices[0], 0, len(indices))] if indices else []
    stretches: list[_Stretch] = []
    for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        pairs = list(run)
        stretches.append((pairs[0][1], pairs[0][0], len(pairs)))
    return stretches


def empty_like(template: Any, dtype: Any) -> Any:
    """A new DTensor that is laid out as `template` is."""
    old = template._local_tensor
    local = sys.modules["torch"].empty(old.shape, dtype=dtype, device=old.device)
    layout = {"shape": template.shape, "stride": template.stride()}
    return type(template).from_local(local, template.device_mesh, template.placements, run_check=False, **layout)


def is_of_one_stage(value: Any) -> bool:
    """Whether only some of the job's ranks hold it, as when a pipeline's stages are each sharded."""
    return is_dtensor(value) and value.device_mesh.size() < sys.modules["torch.distributed"].get_world_size()


def warn_of_new_buckets(module: Any) -> None:
    """After a resume. DDP groups its gradients anew after a process's first step, and the groups order the sum."""
    module = getattr(module, "_orig_mod", module)
    if not is_instance(module, "torch.nn.parallel", "DistributedDataParallel") or module._has_rebuilt_buckets:
        return
    group = module.process_group
    if group.size() > 2 and group.rank() == 0 and (module.static_graph or not module.find_unused_parameters):
        warn("DDP adds up the first step's gradients in another order, so that step may round differently")


def has_fsdp1(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(inner, fsdp.FullyShardedDataParallel) for inner in module.modules())


def giving_shards(module: Any) -> contextlib.AbstractContextManager[Any]:
    """Within it, FSDP1's state dicts are each rank's pieces, and not the whole model gathered."""
    if not has_fsdp1(module):
        return contextlib.nullcontext()
    fsdp = importlib.import_module("torch.distributed.fsdp")
    scope: contextlib.AbstractContextManager[Any] = fsdp.FullyShardedDataParallel.state_dict_type(
        module, fsdp.StateDictType.SHARDED_STATE_DICT
    )
    return scope
