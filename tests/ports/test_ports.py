"""The cross-built programs under QEMU, beside this machine's. tests/ports/build.sh builds them."""

import os
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ROOT / "build/release/bin"
ON_ARM = ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
SHARDS = 8
FLOATS = ["float64", "float32", "float16", "bfloat16"]


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """The programs. The kernel cannot start the HDF5 worker, so a script stands in its place."""
    folder = tmp_path_factory.mktemp("arm")
    for name in ("tensorkeep", "tensorkeep-tests"):
        shutil.copy(ROOT / "build/arm/bin" / name, folder)
    worker = folder / "tensorkeep-h5"
    worker.write_text(f'#!/bin/sh\nexec {" ".join(ON_ARM)} "{ROOT}/build/arm/bin/tensorkeep-h5" "$@"\n')
    worker.chmod(0o755)
    return folder


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    return done.stdout


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_library_passes_its_tests_on_arm(arm, shard):
    environment = os.environ | {"GTEST_TOTAL_SHARDS": str(SHARDS), "GTEST_SHARD_INDEX": str(shard)}
    assert "[  PASSED  ]" in run(*ON_ARM, arm / "tensorkeep-tests", env=environment)


def test_checksums_on_an_x86_without_wide_carryless_multiplication():
    assert "[  PASSED  ]" in run(
        "qemu-x86_64-static", "-cpu", "Haswell", NATIVE / "tensorkeep-tests", "--gtest_filter=Crc*:Numbers*:Mean*"
    )


def test_arms_loops_use_neon_and_its_checksums_the_instructions(arm):
    code = run("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", arm / "tensorkeep")
    for instruction in ("fcvtl\tv", "fadd\tv", "fdiv\tv", "fcvtn\tv", "crc32x", "crc32cx"):
        assert instruction in code


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Every float type over all of its range, with subnormals, zeros of both signs, and a mask's infinities."""
    folder, chance = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    for number in range(4):
        state = {"mask.weight": torch.tensor([0.0, -0.0, -np.inf]), "steps": torch.tensor(number)}
        for name in FLOATS:
            limits = ml_dtypes.finfo(getattr(ml_dtypes, name, name))
            scales = 2.0 ** chance.integers(limits.minexp - limits.nmant, limits.maxexp - 4, 5003)
            state[f"wide.{name}.weight"] = torch.tensor(chance.uniform(-1, 1, 5003) * scales).to(getattr(torch, name))
            state[f"usual.{name}.weight"] = torch.tensor(chance.normal(size=(301, 333))).to(getattr(torch, name))
        torch.save(state, folder / f"{number}.pt")
    run("tar", "-xf", ROOT / "tests/fixtures/runs/keras.tar.gz", "-C", folder)
    return folder


INPUTS = ["0.pt", "1.pt", "2.pt", "3.pt"]
USUAL = ["--keep", r"usual\.b?float\d\d"]
METHODS = [["add"], ["ties", "--density", 0.3], ["dare", "--density", 0.3, "--seed", 1]]


@pytest.mark.parametrize(
    ("output", "arguments"),
    [
        ("m.safetensors", ["average", *INPUTS[:3]]),
        ("m.pt", ["average", *INPUTS, "--weights", "0.1,0.7,0.05,3"]),
        ("m.safetensors", ["average", *INPUTS, "--ema", "0.9", *USUAL, "--dtype", "bfloat16"]),
        ("m.npz", ["average", *INPUTS, *USUAL, "--dtype", "float16"]),
        ("m.keras", ["average", "run", "--best", 3]),
        *(("m.safetensors", ["merge", *INPUTS, *USUAL, "--method", *method]) for method in METHODS),
        ("m.safetensors", ["merge", *INPUTS[:2], *USUAL, "--method", "slerp"]),
    ],
)
def test_arm_writes_the_same_bits(arm, checkpoints, tmp_path, output, arguments):
    written = []
    for name, command in {"x86": [NATIVE / "tensorkeep"], "arm": [*ON_ARM, arm / "tensorkeep"]}.items():
        (tmp_path / name).mkdir()
        run(*command, *arguments, "-o", tmp_path / name / output, cwd=checkpoints)
        written.append((tmp_path / name / output).read_bytes())
    assert written[0] == written[1]


def test_macos_got_its_own_calls():
    library = (ROOT / "build/macos/libtensorkeep.a").read_bytes()
    assert b"\xcf\xfa\xed\xfe" in library and b"_renamex_np" in library and b"/proc/" not in library
