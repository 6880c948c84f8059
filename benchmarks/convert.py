"""`convert` beside a flushed copy, and `verify` and `diff` beside a plain read."""

import subprocess
import sys
from pathlib import Path

import common
from common import COMMAND, PLAIN_READ, Condition

import tensorkeep as tk

NAMES = {"safetensors": "m.safetensors", "torch": "m.pt", "tf": "m.index", "npz": "m.npz", "keras": "m.weights.h5"}
KERAS_MODEL = """
import sys, keras
from common import gpt2_shapes
class Weights(keras.Model):
    def __init__(self):
        super().__init__()
        value = keras.initializers.Constant(float(sys.argv[3]))
        self.all = [self.add_weight(shape, value) for shape in gpt2_shapes(int(sys.argv[2])).values()]
        self.built = True
Weights().save_weights(sys.argv[1])
"""


def make_input(path: Path, seed: int, copies: int) -> None:
    common.empty(path.parent)
    if path.name == NAMES["keras"]:
        command = [sys.executable, "-c", KERAS_MODEL, path, str(copies), str(seed + 0.5)]
        subprocess.run(command, cwd=Path(__file__).parent, check=True, capture_output=True)
    else:
        tk.save(common.gpt2_state(seed, copies), path)


def measure(work: Path, name: str, condition: Condition) -> list[object]:
    first, second = (work / side / NAMES[name] for side in "ab")
    a, b = common.files_in(first.parent), common.files_in(second.parent)

    def prepare(files: list[Path]) -> None:
        common.empty(work / "out")
        common.set_cache(files, cold=condition.cold)

    largest = max(a, key=lambda one: one.stat().st_size)
    writing = {"copy": ["dd", f"if={largest}", f"of={work}/out/copy", "bs=4M", "conv=fsync"]}
    for target in (target for target in NAMES if target != "keras" or name == "keras"):
        writing[target] = [COMMAND, "convert", first, work / "out" / NAMES[target]]
    copy, *converts = common.race(writing, condition.rounds, lambda: prepare(a)).values()
    converts.sort(key=lambda timing: timing.median)
    reading = {
        "read": [*PLAIN_READ, *a],
        "verify": [COMMAND, "verify", first],
        "read both": [*PLAIN_READ, *a, *b],
        "diff": [COMMAND, "diff", first, second],
    }
    reads = common.race(reading, condition.rounds, lambda: prepare(a + b)).values()
    return [copy, f"{converts[0]} to {converts[-1]}, {max(one.peak_mb for one in converts):.0f} MB", *reads]


def main() -> None:
    arguments = common.options(__doc__, only="")
    common.heading(
        "From", "Condition", "Flushed copy", "`convert`", "Plain read", "`verify`", "Plain read of two", "`diff`"
    )
    with common.workspace(arguments.folder) as work:
        for name in (name for name in NAMES if arguments.only in name):
            for copies, conditions in common.by_size(arguments):
                for seed, side in enumerate("ab"):
                    make_input(work / side / NAMES[name], seed, copies)
                for condition in conditions:
                    common.row(name, condition.name, *measure(work, name, condition))


if __name__ == "__main__":
    main()
