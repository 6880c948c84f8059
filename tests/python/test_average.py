"""What an average holds, and what it refuses."""

import json
import subprocess
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint
from safetensors.numpy import load_file, save_file
from support import COMMAND, ROOT, cli, cli_json, python, refused

import tensorkeep as tk


def test_quantised_weights_are_neither_averaged_nor_cast_under_any_name():
    for value in (1, 2):
        bias, mask = np.float32([value]), np.tril(np.ones((2, 2), np.uint8))
        save_file(
            {
                "a.w_blocks": np.full((2, 2), value, np.uint8),
                "a.w_scales": np.ones(2, np.uint8),
                "a.bias": bias,
                "mask": mask,
            },
            f"{value}.safetensors",
        )
    both = ["1.safetensors", "2.safetensors", "-o", "mean.safetensors"]
    assert '"a.w_blocks" is quantised' in refused("average", *both)
    cli("average", *both, "--drop", "a.w_")
    assert {name: array.tolist() for name, array in load_file("mean.safetensors").items()} == {
        "a.bias": [1.5],
        "mask": [[1, 0], [1, 1]],
    }
    torch.save({"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(1)}, "fp8.pt")
    assert "cannot be cast" in refused("convert", "fp8.pt", "b.pt", "--dtype", "bfloat16")
    cli("convert", "fp8.pt", "b.pt", "--dtype", "bfloat16", "--drop", ".*scale")


def test_a_list_of_moving_averages_is_averaged_and_is_not_the_model():
    for value in (1.0, 3.0):
        torch.save(
            {"model": {"fc.weight": torch.full((2,), value)}, "ema": [torch.full((2,), 2 * value)]}, f"{value}.pt"
        )
    assert tk.average(["1.0.pt", "3.0.pt"])["ema/0"].numpy().tolist() == [4, 4]
    assert list(tk.average(["1.0.pt", "3.0.pt"], model_only=True)) == ["fc.weight"]


def test_counters_and_large_halves_keep_their_values():
    for i in range(3):
        save_file({"count": np.int64([2**53 + 1 + 2 * i]), "w": np.float16([60000])}, f"{i}.safetensors")
    cli("average", "0.safetensors", "1.safetensors", "2.safetensors", "-o", "mean.safetensors")
    mean = load_file("mean.safetensors")
    assert (mean["count"].tolist(), mean["w"].dtype, mean["w"].tolist()) == ([2**53 + 5], np.float16, [60000])


def test_memory_does_not_grow_with_the_inputs():
    save_file({"w": np.ones(25_000_000, np.float32)}, "a.safetensors")
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"

    def peak_kib(count):
        command = python(script, COMMAND, "average", *["a.safetensors"] * count, "-o", f"{count}.safetensors")
        return int(subprocess.check_output(command, text=True).split()[-1])

    assert peak_kib(50) < min(peak_kib(5) + 8000, 100_000)
    assert load_file("50.safetensors")["w"].min() == 1


def test_weights_may_be_negative_and_are_recorded_without_private_paths():
    for value in (1, 5):
        save_file({"w": np.float64([value])}, f"{value}.safetensors")
    cli("average", Path("1.safetensors").resolve(), "5.safetensors", "--weights", "-1,3", "-o", "mean.safetensors")
    assert load_file("mean.safetensors")["w"] == 7
    record = json.loads(tk.open("mean.safetensors").metadata["tensorkeep.average"])
    assert record == {"inputs": ["1.safetensors", "5.safetensors"], "weights": [-1, 3]}
    assert "1 weight for 2" in refused("average", "1.safetensors", "5.safetensors", "--weights", "1", "-o", "x.pt")


def test_a_moving_average_goes_by_step_in_whatever_order_the_shell_lists():
    listed = sorted((ROOT / "examples/run").iterdir())
    assert listed[-1].name == "checkpoint-50"
    inputs = cli_json("average", *listed, "--ema", 0.5, "-o", "a.pt")["inputs"]
    assert [one["weight"] for one in inputs[-3:]] == [0.25, 0.5, 0.5**7]
