"""Does the main job, and a save and a restore, with the tensorkeep that is installed for this Python.

Any arguments are modules to import first, such as torch, tensorflow and h5py, which bring libraries of their own.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
COMMAND = Path(sysconfig.get_path("scripts"), "tensorkeep")


def run(*arguments: str) -> str:
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def main() -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for name in sys.argv[1:]:
        importlib.import_module(name)
    import tensorkeep as tk

    shutil.copytree(ROOT / "examples/run", "run")
    best = [tk.open(path) for path in run("best", "run", "-n", "5").splitlines()]
    run("average", "run", "--best", "5", "-o", "model.safetensors")
    for name, tensor in tk.open("model.safetensors").items():
        mean = np.mean([one[name].numpy() for one in best], 0, np.float64)
        np.testing.assert_array_equal(tensor.numpy(), mean.astype(tensor.dtype))

    weights = np.random.default_rng(0).normal(size=(300, 200)).astype(np.float32)
    with tk.Run("saved") as saved:
        saved.save(7, {"weights": weights})
        live = {"weights": np.zeros_like(weights)}
        assert saved.restore(live) == 7
    np.testing.assert_array_equal(live["weights"], weights)

    # The HDF5 worker, from the module and from the command; and the command's way into Python.
    subprocess.run(
        ["tar", "-xf", ROOT / "tests/fixtures/runs/keras.tar.gz", "--strip-components=1", "run/best.keras"], check=True
    )
    listed = json.loads(run("ls", "best.keras", "--json"))["tensors"]
    assert listed and [tensor["name"] for tensor in listed] == list(tk.open("best.keras"))
    handed_over = subprocess.run([COMMAND, "ls", "memory://absent"], capture_output=True, text=True)
    assert "cannot be started" not in handed_over.stderr, handed_over.stderr
    os.symlink(COMMAND, "linked")
    assert subprocess.check_output(["./linked", "--version"], text=True) == run("--version")
    print(f"It works with Python {sys.version.split()[0]} and NumPy {np.__version__}, from {Path(tk.__file__).parent}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
