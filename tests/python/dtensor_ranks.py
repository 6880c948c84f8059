"""Six ranks save DTensors in every placement: a file a rank, and as rank-local distributed checkpoints."""

import os

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

RANKS = 6


def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=RANKS)
    line, grid = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (3, 2), mesh_dim_names=("data", "tensor"))
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()])]
    layouts += [
        (grid, [first, second]) for first in (Replicate(), Shard(0), Shard(1)) for second in (Shard(0), Shard(1))
    ]
    torch.manual_seed(0)
    whole, state = {"norm.weight": torch.randn(3)}, {}
    for number, layout in enumerate(layouts * 3):
        whole[f"{number}.weight"] = torch.randn(torch.randint(1, 14, (2,)).tolist())
        state[f"{number}.weight"] = distribute_tensor(whole[f"{number}.weight"], *layout)
    layer = torch.nn.Linear(4, 12, bias=False)
    whole["both.weight"], whole["tied.weight"] = layer.weight.detach().clone(), whole["0.weight"].clone()
    fully_shard(parallelize_module(layer, grid["tensor"], ColwiseParallel()), mesh=grid["data"])
    state |= {
        "both.weight": layer.weight.detach(),
        "tied.weight": state["0.weight"],
        "norm.weight": whole["norm.weight"],
    }
    own = torch.full((3,), float(rank))
    # Tensor parallelism that only the trainer knows of, beside FSDP on a part of the mesh.
    on_submesh = distribute_tensor(torch.full((3,), float(rank % 2)), grid["data"], [Shard(0)])
    uneven = DTensor.from_local(torch.ones(rank + 1), line, [Shard(0)], shape=(21,), stride=(1,))
    others = {"parallel": {"A_log": own}, "submesh": {"fc.weight": on_submesh}, "uneven": {"fc.weight": uneven}}
    dcp.save({"model": {"A_log": own, "bn.running_mean": own}}, checkpoint_id="local_parallel", use_collectives=False)
    for folder, more in {"ranks": {}, **others}.items():
        os.makedirs(folder, exist_ok=True)
        torch.save(state | more, f"{folder}/model_rank{rank}.pt")
    dcp.save({"model": state, "step": 7}, checkpoint_id="local", use_collectives=False)
    files = {name: 1 + number % 2 for number, name in enumerate(state)}
    for folder, consolidates in [("writer", False), ("consolidated", True)]:
        options = {"save_distributed": True, "enable_consolidation": consolidates}
        dcp.save(
            state | {"tied.weight": state["tied.weight"].clone()},
            storage_writer=dcp.HuggingFaceStorageWriter(folder, files, **options),
        )
    even = {"fc.weight": distribute_tensor(whole["both.weight"], line, [Shard(0)])}
    dcp.save(even, storage_writer=dcp.HuggingFaceStorageWriter("line_writer", save_distributed=True))
    if rank == 0:
        save_file({"fc.weight": whole["both.weight"]}, "line.safetensors")
        save_file(whole, "whole.safetensors")
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
