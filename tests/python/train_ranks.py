"""What each process of a torchrun job does. Usage: train_ranks.py SCENE RUN"""

import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk

scene, folder = sys.argv[1:]
run = tk.Run(folder, timeout=60)
dist.init_process_group("gloo")
rank = dist.get_rank()


def new_state(wrap, seed=0):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(3, 10), torch.nn.BatchNorm1d(10), torch.nn.Dropout(), torch.nn.Linear(10, 2)]
    model = wrap(torch.nn.Sequential(*layers))
    torch.manual_seed(100 * seed + rank)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01), "seen": torch.zeros(1)}


def step(state):
    batch = torch.randn(4, 3)
    loss = state["model"](batch).square().mean()
    state["optimizer"].zero_grad()
    loss.backward()
    state["optimizer"].step()
    state["seen"] += batch.sum()
    return loss.item(), state["seen"].item()


def whole(state):
    slots = {f"{i}.{k}": v for i, one in state["optimizer"].state_dict()["state"].items() for k, v in one.items()}
    tensors = {**dict(state["model"].named_parameters()), **slots}
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().clone() for name, t in tensors.items()}


def train_and_resume(wrap):
    state = new_state(wrap)
    assert run.restore(state) is None
    for number in (1, 2, 3):
        step(state)
        run.save(number, state, {"loss": 1 / number})
        expected = whole(state)
        if rank == 0:
            torch.save(expected, f"whole-{number}.pt")
    unbroken = [step(state), step(state)]
    run.wait()
    fresh = new_state(wrap, 1)
    assert run.restore(fresh) == 3
    assert [step(fresh), step(fresh)] == unbroken
    return state


if scene == "save-sharded":
    state = train_and_resume(fully_shard)
    with pytest.raises(tk.Error, match="piece"):
        tk.save(state["model"].state_dict(), f"alone-{rank}.safetensors")
elif scene == "resume-sharded":
    state = new_state(fully_shard, 1)
    with warnings.catch_warnings(record=True) as told:
        assert run.restore(state) == 3
    assert rank > 0 or "saved by 4 ranks and restored on 3" in str(told[0].message)
    torch.testing.assert_close(whole(state), torch.load("whole-3.pt"), rtol=0, atol=0)
    step(state)
elif scene == "replicated":
    state = train_and_resume(torch.nn.parallel.DistributedDataParallel)
    # Only rank 1 reads the last tensor of its file, which is its own.
    if rank == 1:
        path = Path(run.latest().path, "rank-00001.state.safetensors")
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data)
    dist.barrier()
    with pytest.warns(tk.TensorkeepWarning, match="passed over step 3.*rank 1"):
        assert run.restore(state) == 2
    for number in range(10):
        if (rank, number) == (1, 4):
            os.kill(os.getpid(), signal.SIGUSR1)
        if run.should_stop():
            break
    assert number == 4
run.close()
dist.barrier()
dist.destroy_process_group()
# Gloo's threads sometimes abort an interpreter that is shutting down.
sys.stdout.flush()
os._exit(0)
