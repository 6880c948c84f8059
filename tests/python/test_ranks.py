"""Runs that several processes save together."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from support import assert_same, cli, mean_of, python, refused

import tensorkeep as tk


def torchrun(processes, scene):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--standalone"]
    script = Path(__file__).with_name("train_ranks.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher, "--local-addr=127.0.0.1", script, scene, "run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[rank" in line) or done.stderr


def test_four_sharded_ranks_resume_on_three_and_on_one():
    torchrun(4, "save-sharded")
    torchrun(3, "resume-sharded")
    layers = [torch.nn.Linear(3, 10), torch.nn.BatchNorm1d(10), torch.nn.Dropout(), torch.nn.Linear(10, 2)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    assert tk.Run("run").restore({"model": model, "optimizer": optimizer}) == 3
    saved = [torch.load(f"whole-{step}.pt") for step in (1, 2, 3)]
    for i, (name, parameter) in enumerate(model.named_parameters()):
        assert torch.equal(parameter, saved[2][name])
        assert torch.equal(optimizer.state[parameter]["exp_avg_sq"], saved[2][f"{i}.exp_avg_sq"])
    cli("verify", "run")
    cli("average", "run", "--best", 2, "-o", "mean.safetensors")
    assert list(tk.load("mean.safetensors").keys() ^ model.state_dict().keys()) == []
    assert np.array_equal(tk.load("mean.safetensors")["0.weight"], mean_of([s["0.weight"].numpy() for s in saved[1:]]))


def test_replicas_are_written_once_and_all_ranks_fall_back_and_stop_together():
    torchrun(2, "replicated")
    manifest = json.loads(Path(tk.Run("run").history()[0].path, "manifest.json").read_text())
    shared = [t for t in manifest["tensors"] if t["name"].startswith(("model/", "optimizer/"))]
    assert {len(tensor["pieces"]) for tensor in shared} == {1}
    assert len({tensor["pieces"][0]["file"].partition(".")[0] for tensor in shared}) == 2
    apart = {t["name"].split("/", 2)[2] for t in manifest["tensors"] if t["name"].startswith("tensorkeep_ranks/")}
    assert {"seen", "model/module.1.running_mean"} <= apart and "model/module.0.weight" not in apart


RANK = """
    import os, sys, time, numpy as np, tensorkeep as tk
    rank, trouble = int(sys.argv[1]), sys.argv[2]
    run = tk.Run("run", rank=rank, world_size=4, timeout=10 if trouble == "death" else 60, keep_last=5)
    def state(value):
        return {"model": {f"w{i}": np.full(100, value + i, np.float32) for i in range(8)}, "position": [rank] * rank}
    if trouble == "retry":
        run.save(2, state(20))
        restored = state(0)
        restored["position"] = []
        assert run.restore(restored) == 2 and restored["position"] == [rank] * rank
        sys.exit(run.should_stop())
    while trouble == "late" and rank == 2 and not os.path.exists("go"):
        time.sleep(0.01)
    run.save(1, state(1))
    open(f"called-{rank}", "w").close()
    run.wait()
    if trouble != "late":
        if rank == 2 and trouble == "death":
            os._exit(9)
        run.save(2, {**state(2), "bad": object() if rank == 2 else 0})
        run.wait()
"""


def start_ranks(trouble):
    return [subprocess.Popen(python(RANK, rank, trouble), stderr=subprocess.PIPE, text=True) for rank in range(4)]


def outcomes(ranks):
    return [(rank.communicate(timeout=100)[1], rank.returncode) for rank in ranks]


def test_one_commit_after_the_late_rank():
    ranks = start_ranks("late")
    while len(list(Path().glob("called-*"))) < 3 and ranks[0].poll() is None:
        time.sleep(0.05)
    assert tk.Run("run").latest() is None
    Path("go").touch()
    assert outcomes(ranks) == [("", 0)] * 4
    assert [entry.step for entry in tk.Run("run").history()] == [1]


def test_a_rank_that_fails_or_dies_is_named_and_a_retry_is_whole():
    for trouble, cause in [("error", "rank 2: 'bad' is a object"), ("death", "rank 2 did not answer")]:
        for rank, (message, status) in enumerate(outcomes(start_ranks(trouble))):
            assert status != 0 and (rank == 2 or cause in message), message
        assert tk.Run("run").latest().step == 1
    assert outcomes(start_ranks("retry")) == [("", 0)] * 4
    assert_same(tk.load("run")["model"], {f"w{i}": np.full(100, 20 + i, np.float32) for i in range(8)})
    assert len(list(Path("run").glob("step-000000002*"))) == 1


def test_strided_shards_stages_replicas_and_partitioned_optimizers():
    command = [sys.executable, Path(__file__).with_name("shard_layouts.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


def test_stages_add_their_scores_and_their_plain_values():
    runs = [tk.Run("run", rank=rank, world_size=3) for rank in range(3)]
    for rank, run in enumerate(runs):
        slots = {rank: {"moment": np.ones(1), "step": 5 + rank}} | ({"shared": rank} if rank else {})
        scores = {"seen": rank} | ({"loss": 0.5} if rank == 2 else {})
        run.save(1, {"optimizer": slots}, scores, roles={"optimizer": "optimizer"})
    for run in runs:
        run.close()
    assert tk.Run("run").latest().metrics == {"seen": 0, "loss": 0.5}
    assert [tk.load("run")["optimizer"][rank]["step"] for rank in range(3)] == [5, 6, 7]
    assert [run.open(1).tree["optimizer"].get("shared") for run in runs] == [None, 1, 2]


def test_plain_replicas_a_rounding_apart_are_one_model():
    runs = [tk.Run("run", rank=rank, world_size=2) for rank in range(2)]
    for rank, run in enumerate(runs):
        run.save(1, {"model": {"layer.weight": np.float32([1, 2 + 3e-7 * rank])}})
    for run in runs:
        run.close()
    assert tk.load(tk.convert("run", "model.safetensors", model_only=True))["layer.weight"].tolist() == [1, 2]


def test_weights_that_each_rank_holds_a_part_of_are_not_taken_for_the_model():
    runs = [tk.Run("run", rank=rank, world_size=2) for rank in range(2)]
    for rank, run in enumerate(runs):
        run.save(1, {"model": {"layer.weight": np.full(3, float(rank))}})
    for run in runs:
        run.close()
    assert "nothing says how they join" in refused("average", "run", "--last", 1, "-o", "mean.safetensors")


def test_ranks_link_what_is_unchanged_shed_their_state_and_open_only_what_they_read():
    def state(rank, step):
        return {
            "model": {f"frozen{i}": np.full(50_000, i, np.float32) for i in range(4)} | {"lora": np.float32([step])},
            "optimizer": {"exp_avg": np.float32([rank + step])},
            "seen": [rank + step] * 2000,
            # It grows, which must move no frozen tensor to another rank.
            "losses": [0.5] * (40_000 * (step % 6)),
        }

    def together(action):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(action, range(2)))

    runs = [
        tk.Run("run", rank=rank, world_size=2, keep_resumable=1, files={"rank.txt": b"%d" % rank}) for rank in (0, 1)
    ]
    for step in range(1, 7):
        together(lambda rank, step=step: (runs[rank].save(step, state(rank, step)), runs[rank].wait()))
    last = Path(runs[0].latest().path)
    assert [path.stat().st_nlink for path in sorted(last.glob("*unchanged*"))] == [3, 3]
    assert len(list(Path("run").glob("*/*.state.*"))) == 2 and (last / "rank.txt").read_text() == "0"
    assert tk.verify("run") and tk.load(runs[0].history()[0])["model"]["lora"] == 1

    (last / "rank-00001.other.safetensors").rename("aside")
    live = state(0, 0)
    assert runs[0].restore(live, step=6) == 6 and live["seen"] == [6] * 2000
    Path("aside").rename(last / "rank-00001.other.safetensors")
    live = [state(0, 0), state(0, 0)]
    assert together(lambda rank: runs[rank].restore(live[rank])) == [6, 6]
    assert live[1]["seen"] == [7] * 2000 and live[1]["optimizer"]["exp_avg"] == 7
