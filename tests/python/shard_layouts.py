"""Four ranks save and restore tensors that they hold in every way. Usage: shard_layouts.py"""

import contextlib
import os
import time

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk


def save(folder, state):
    with tk.Run(folder, timeout=60) as run:
        run.save(1, state)
    return run


def any_layout_restores_into_any_other(line, grid, rank):
    whole = torch.arange(16.0 * 8).reshape(16, 8)
    layouts = [
        (line, [Shard(1)]),
        (line, [_StridedShard(0, split_factor=2)]),
        (line, [_StridedShard(1, split_factor=2)]),
        (grid, [_StridedShard(1, split_factor=2), _StridedShard(0, split_factor=4)]),
        (grid, [Replicate(), _StridedShard(0, split_factor=2)]),
    ]
    tensors = {str(number): distribute_tensor(whole, *layout) for number, layout in enumerate(layouts)}
    run = save("layouts", {"model": tensors | {"tied": tensors["1"]}})
    assert all(torch.equal(tensor, whole) for tensor in tk.load("layouts", "torch")["model"].values())
    for layout in layouts:
        run.restore(live := {"model": {name: distribute_tensor(whole * 0, *layout) for name in [*tensors, "tied"]}})
        expected = distribute_tensor(whole, *layout).to_local()
        assert all(torch.equal(tensor.to_local(), expected) for tensor in live["model"].values())


def uneven_shards_of_tensor_parallel_ones(line, grid, rank):
    for rows in (3, 9, 10):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, rows)
        whole = model.weight.detach().clone()
        fully_shard(parallelize_module(model, grid["b"], ColwiseParallel()), mesh=grid["a"])
        save(f"uneven{rows}", {"model": model})
        assert torch.equal(tk.load(f"uneven{rows}", "torch")["model"]["weight"], whole)


def replicas_keep_their_own_values(line, grid, rank):
    for folder, apart in [("close", 1e-7), ("far", 1.0)]:
        local = torch.full((2, 2), 1 + apart * rank)
        tensors = [
            DTensor.from_local(one, grid, [Replicate(), Shard(1)], run_check=False) for one in (local, local * 0)
        ]
        save(folder, {"model": {"fc.weight": tensors[0]}}).restore({"model": {"fc.weight": tensors[1]}})
        assert torch.equal(tensors[1].to_local(), local)
    tk.convert("close", f"close{rank}.safetensors", model_only=True)
    with pytest.raises(tk.Error, match="nothing says how they join"):
        tk.convert("far", f"far{rank}.safetensors", model_only=True)


def stages_make_one_model(line, grid, rank):
    stage = grid["a"].get_local_rank()

    def new(seed, is_sharded):
        torch.manual_seed(seed + stage)
        layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model = torch.nn.ModuleDict({f"layer{stage}": fully_shard(layer, mesh=grid["b"]) if is_sharded else layer})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}

    def step(state, is_sharded):
        state["optimizer"].zero_grad()
        rows = torch.rand(3, 4, generator=torch.Generator().manual_seed(rank * is_sharded))
        (state["model"][f"layer{stage}"](rows) - rows).square().sum().backward()
        state["optimizer"].step()
        return [getattr(one, "_local_tensor", one).tolist() for one in state["model"].state_dict().values()]

    for is_sharded in (True, False):
        saved, live, folder = new(0, is_sharded), new(9, is_sharded), f"stages-{is_sharded}"
        step(saved, is_sharded)
        save(folder, saved).restore(live)
        assert step(live, is_sharded) == step(saved, is_sharded)
        exported = tk.load(tk.convert(folder, f"{folder}{rank}.safetensors", model_only=True))
        assert {name.split(".")[0] for name in exported} == {"layer0", "layer1"} and len(exported) == 14


def a_partitioned_optimizer_is_saved_whole(line, grid, rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def new(kind):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1, bias=False))
        state = {"model": model, "optimizer": kind(model.parameters())}
        model(torch.ones(2)).sum().backward()
        return state

    # There are fewer parameters than ranks.
    saved, expected, alone = (
        new(lambda p: ZeroRedundancyOptimizer(p, torch.optim.Adam)),
        *map(new, [torch.optim.Adam] * 2),
    )
    saved["optimizer"].step()
    expected["optimizer"].step()
    save("partitioned", saved).restore(saved)
    tk.Run("partitioned", world_size=1).restore(alone)
    torch.testing.assert_close(*(state["optimizer"].state_dict()["state"] for state in (alone, expected)))


def a_collective_is_waited_for(line, grid, rank):
    from torch.distributed._functional_collectives import all_reduce

    time.sleep(0.2 * (rank == 3))
    save("pending", {"sum": all_reduce(torch.ones(2), "sum", line)}).restore(live := {"sum": torch.zeros(2)})
    assert live["sum"].tolist() == [4, 4]


def ddp_says_that_its_first_sum_may_differ(line, grid, rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with pytest.warns(tk.TensorkeepWarning, match="in another order") if rank == 0 else contextlib.nullcontext():
        save("replicated", model).restore(model)


def ranks_outlast_their_group(line, grid, rank):
    state = {"mine": torch.full((2,), float(rank))}
    with tk.Checkpointer(tk.Run("disbanded", timeout=60), state) as saver:
        saver.end_step()
        dist.barrier()
        dist.destroy_process_group()
    assert tk.load("disbanded")["mine"].tolist() == [0, 0] and saver.run.world_size == 4
    if rank == 2:
        saver.run.restore(live := {"mine": torch.zeros(2)})
        assert live["mine"].tolist() == [2, 2]


def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=4)
    meshes = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    any_layout_restores_into_any_other(*meshes, rank)
    uneven_shards_of_tensor_parallel_ones(*meshes, rank)
    replicas_keep_their_own_values(*meshes, rank)
    stages_make_one_model(*meshes, rank)
    a_partitioned_optimizer_is_saved_whole(*meshes, rank)
    a_collective_is_waited_for(*meshes, rank)
    ddp_says_that_its_first_sum_may_differ(*meshes, rank)
    ranks_outlast_their_group(*meshes, rank)
    os._exit(0)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.multiprocessing.start_processes(main, nprocs=4, start_method="fork")
