"""`--shard`: several processes write one output."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, cli, flip, refused, snapshot

import tensorkeep as tk

AVERAGE = ["average", "run", "--last", "2", "--shard-size", "3KB", "--dtype", "float16"]


@pytest.fixture(autouse=True)
def run():
    for step in (1, 2, 3):
        random = np.random.default_rng(step)
        weights = {f"{layer}.weight": random.normal(size=1000 + 50 * layer).astype("f") for layer in range(7)}
        tk.save(weights, f"run/step-{step}/pytorch_model.bin")
        Path(f"run/step-{step}/config.json").write_text("{}")


def on_ranks(count, arguments_of, variables=("RANK", "WORLD_SIZE")):
    """The exit status and all that it printed, for each rank."""
    ranks = [
        subprocess.Popen(
            [COMMAND, *arguments_of(rank), "--to", "safetensors", "--shard", "auto"],
            env={"PATH": os.defpath, **dict(zip(variables, (str(rank), str(count)), strict=True))},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]
    printed = [rank.communicate(timeout=100)[0] for rank in ranks]
    return [rank.returncode for rank in ranks], printed


def files_of(folder):
    return {os.path.relpath(name, folder): content for name, content in snapshot(folder).items()}


@pytest.mark.parametrize("count", [2, 3, 11])
def test_the_bytes_are_one_processes(count):
    cli(*AVERAGE, "-o", "alone/", "--to", "safetensors")
    statuses, printed = on_ranks(count, lambda _: [*AVERAGE, "-o", "shared/"], ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    assert statuses == [0] * count, printed
    assert "wrote shared" in printed[0] and not any(printed[1:])
    assert files_of("shared") == files_of("alone") and len(files_of("alone")) == 9


def test_under_torchrun_from_python():
    Path("job.py").write_text(
        "import tensorkeep as tk\ntk.convert('run', 'out/', format='safetensors', shard='auto', shard_size=9000)"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", "job.py"], check=True, timeout=200)
    cli("diff", "out", "run/step-3")


def test_if_one_rank_fails_all_do_and_there_is_no_index():
    whole = Path("run/step-3/pytorch_model.bin").read_bytes()
    flip("run/step-3/pytorch_model.bin", len(whole) // 2)
    statuses, printed = on_ranks(3, lambda _: [*AVERAGE, "-o", "out/"])
    assert statuses == [2] * 3 and all("checksum" in one for one in printed), printed
    assert not list(Path("out").glob("*index*"))
    Path("run/step-3/pytorch_model.bin").write_bytes(whole)
    assert on_ranks(3, lambda _: [*AVERAGE, "-o", "out/"])[0] == [2] * 3
    assert on_ranks(2, lambda _: ["convert", "run", "out/", "--shard-size", "9KB", "--force"])[0] == [0] * 2
    cli("convert", "run", "alone/", "--shard-size", "9KB", "--to", "safetensors")
    assert files_of("out") == files_of("alone")


def test_ranks_that_chose_other_inputs_write_nothing():
    statuses, printed = on_ranks(2, lambda rank: ["convert", f"run/step-{rank + 1}", "out/", "--shard-size", "9KB"])
    assert statuses == [2] * 2 and all("rank 1 has other inputs" in one for one in printed)
    assert not files_of("out")


def test_ranks_with_other_roles_write_nothing():
    roles = [[], ["--role", "3=other"]]
    assert (
        on_ranks(2, lambda rank: ["average", "run", "--last", "2", "-o", "out/", "--shard-size", "9KB", *roles[rank]])[
            0
        ]
        == [2] * 2
    )


def test_inputs_of_the_same_names_sizes_and_times_are_told_apart():
    for step in (1, 2):
        os.utime(f"run/step-{step}/pytorch_model.bin", (0, 0))
        shutil.copytree(f"run/step-{step}", f"{step}/last")
    assert on_ranks(2, lambda rank: ["convert", f"{rank + 1}/last", "out/", "--shard-size", "9KB"])[0] == [2] * 2


def test_ranks_may_try_again_at_once():
    Path("out").mkdir()
    Path("out/config.json").write_text("[]")
    command = '"$0" convert run out/ --to safetensors --shard-size 9KB --shard "$1"'
    script = f"for try in 1 2 3 4 5; do {command}; done; {command} --force"
    ranks = [subprocess.Popen(["sh", "-c", script, COMMAND, f"{rank}/3"]) for rank in range(3)]
    assert [rank.wait(timeout=100) for rank in ranks] == [0] * 3


@pytest.mark.parametrize("old_size", ["9KB", "1GB"])
def test_a_model_is_never_replaced(old_size):
    cli("convert", "run/step-1", "out/", "--to", "safetensors", "--shard-size", old_size)
    before = snapshot()
    statuses, printed = on_ranks(2, lambda _: [*AVERAGE, "-o", "out/", "--force"])
    assert statuses == [2] * 2 and "replaces no model" in printed[0]
    assert snapshot() == before


def test_what_cannot_be_shared_is_refused():
    assert "safetensors" in refused("convert", "run", "out.pt", "--shard", "0/2")
    assert "R/N" in refused("convert", "run", "out.safetensors", "--shard", "2/2")
    assert "--follow" in refused(*AVERAGE, "-o", "out/", "--follow", "--shard", "auto")
