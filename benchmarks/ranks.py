"""A sharded 498 MB state on two ranks, beside PyTorch's distributed checkpoints.

Usage: torchrun --standalone --nproc-per-node 2 benchmarks/ranks.py
"""

import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import Condition, Timing, by_size, files_in, gpt2_state, heading, options, row, set_cache, workspace
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tensorkeep as tk


def slowest(start: float) -> float:
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(work: Path, conditions: list[Condition]) -> dict[str, dict[str, Timing]]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    pieces = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) for name, tensor in gpt2_state(0).items()
    }
    state = {
        "model": {
            f"{copy}.{name}": piece * (1 + copy)
            for copy in range(conditions[0].copies)
            for name, piece in pieces.items()
        }
    }
    run, background = tk.Run(work / "run"), dist.new_group(backend="gloo")
    savers: dict[str, tuple[Callable[[int], Callable[[], Any]], Callable[[int], Any]]] = {
        "tensorkeep": (lambda step: run.save(step, state) or run.wait, lambda step: run.restore(state)),
        "`dcp.async_save`": (
            lambda step: dcp.async_save(state, checkpoint_id=work / str(step), process_group=background).result,
            lambda step: dcp.load(state, checkpoint_id=work / str(step)),
        ),
    }
    times: dict[str, dict[str, Timing]] = defaultdict(lambda: defaultdict(Timing))
    for step in range(conditions[0].rounds + 1):
        for piece in state["model"].values():
            piece.to_local().add_(1)
        for name, (save, restore) in savers.items():
            dist.barrier()
            start = time.perf_counter()
            wait = save(step)
            paused = time.perf_counter() - start
            wait()
            figures = {"until durable": slowest(start), "pause": slowest(time.perf_counter() - paused)}
            for condition in conditions if step else ():
                newest = run.latest().path if name == "tensorkeep" else work / str(step)
                set_cache(files_in(Path(newest)), cold=condition.cold)
                dist.barrier()
                start = time.perf_counter()
                restore(step)
                figures[f"restore, {condition.name}"] = slowest(start)
            for what, seconds in figures.items():
                times[name][what].seconds += [seconds] if step else []
        shutil.rmtree(work / str(step), ignore_errors=True)
    run.close()
    return times


def main() -> None:
    arguments = options(__doc__)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for _, conditions in by_size(arguments):
        with workspace(arguments.folder) as own:
            shared = [own]
            dist.broadcast_object_list(shared)
            times = measure(shared[0], conditions)
        if dist.get_rank() == 0:
            heading("Saver", *times["tensorkeep"])
            for name, figures in times.items():
                row(name, *figures.values())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
