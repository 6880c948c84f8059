"""`convert` beside a flushed copy, and `verify` and `diff` beside a plain read."""

import subprocess
import sys
from pathlib import Path

from common import COMMAND, empty, files_in, gpt2_state, heading, options, race, row, set_cache, workspace

import tensorkeep as tk

NAMES = {"safetensors": "m.safetensors", "torch": "m.pt", "tf": "m.index", "npz": "m.npz", "keras": "m.keras"}
KERAS_MODEL = """
import sys, keras
from common import gpt2_shapes
class Weights(keras.Model):
    def __init__(self):
        super().__init__()
        self.all = [self.add_weight(shape, "random_normal") for shape in gpt2_shapes(int(sys.argv[2])).values()]
        self.built = True
Weights().save(sys.argv[1])
"""


def make_inputs(work: Path, copies: int) -> None:
    """Two different checkpoints in each format: `a` and `b`."""
    for seed, side in enumerate("ab"):
        state = gpt2_state(seed, copies)
        for name, file in NAMES.items():
            path = work / side / name / file
            path.parent.mkdir(parents=True)
            if name == "keras":
                subprocess.run(
                    [sys.executable, "-c", KERAS_MODEL, path, str(copies)],
                    cwd=Path(__file__).parent,
                    check=True,
                    capture_output=True,
                )
            else:
                tk.save(state, path)


def main() -> None:
    arguments = options(__doc__, copies=1, cold=False, reading=False)
    with workspace(arguments.folder) as work:
        make_inputs(work, arguments.copies)

        def prepare(files: list[Path]) -> None:
            empty(work / "out")
            set_cache(files, cold=arguments.cold)

        heading("from", "flushed copy", *(f"to {name}" for name in NAMES), "peak")
        for name, file in () if arguments.reading else NAMES.items():
            files = files_in(work / "a" / name)
            largest = max(files, key=lambda one: one.stat().st_size)
            targets = [target for target in NAMES if target != "keras" or name == "keras"]
            commands = {t: [COMMAND, "convert", work / "a" / name / file, work / "out" / NAMES[t]] for t in targets}
            copy = ["dd", f"if={largest}", f"of={work}/out/copy", "bs=4M", "conv=fsync"]
            times = race({"copy": copy, **commands}, arguments.rounds, lambda files=files: prepare(files))
            cells = [f"{times[t]} ({times[t].median / times['copy'].median:.2f})" if t in times else "" for t in NAMES]
            row(name, times["copy"], *cells, f"{max(times[t].peak_mb for t in targets):.0f} MB")

        heading("format", "plain read", "`verify` (ratio)", "plain read of both", "`diff` (ratio)")
        for name, file in NAMES.items():
            a, b = (files_in(work / side / name) for side in "ab")
            read = ["bash", "-c", 'cat "$@" >/dev/null', "bash"]
            commands = {
                "read": [*read, *a],
                "verify": [COMMAND, "verify", work / "a" / name / file],
                "both": [*read, *a, *b],
            }
            commands["diff"] = [COMMAND, "diff", work / "a" / name / file, work / "b" / name / file]
            t = race(commands, arguments.rounds, lambda files=a + b: prepare(files))
            verify, diff = t["verify"].median / t["read"].median, t["diff"].median / t["both"].median
            row(name, t["read"], f"{t['verify']} ({verify:.2f})", t["both"], f"{t['diff']} ({diff:.2f})")


if __name__ == "__main__":
    main()
