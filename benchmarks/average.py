"""The main job: `tensorkeep average RUN --best 5`, beside plain I/O and each framework's own script."""

import os
import sys
from pathlib import Path

import common
import torch
from common import COMMAND, Condition
from safetensors.torch import save_file

import tensorkeep as tk

SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt", "tf": ""}
SAVERS = {"safetensors": save_file, "torch": torch.save, "tf": lambda state, path: tk.save(state, path, format="tf")}
PLAIN_IO = 'cat "${@:3}" >/dev/null && dd if="$1" of="$2" bs=4M conv=fsync'


def make_run(folder: Path, framework: str, dtype: str, count: int, copies: int) -> list[Path]:
    common.empty(folder)
    paths = [folder / f"model-{100 * (i + 1)}{SUFFIXES[framework]}" for i in range(count)]
    for seed, path in enumerate(paths[:5]):
        SAVERS[framework](common.gpt2_state(seed, copies, getattr(torch, dtype)), path)
    # Beyond five, inputs are further names of the same files: there may be no room for more.
    for i, path in enumerate(paths[5:]):
        for file in folder.glob(paths[i % 5].stem + ".*"):
            os.link(file, folder / file.name.replace(paths[i % 5].stem, path.stem))
    (folder / "metrics.csv").write_text("step,val_loss\n" + "".join(f"{100 * (i + 1)},{i}\n" for i in range(count)))
    return paths


def measure(work: Path, framework: str, inputs: list[Path], condition: Condition) -> list[str]:
    files, output = common.files_in(work / "run"), work / f"out/mean{SUFFIXES[framework]}"
    largest = max(files, key=lambda file: file.stat().st_size)
    commands = {
        "ours": [COMMAND, "average", work / "run", "--best", len(inputs), "-o", output],
        "plain": ["bash", "-c", PLAIN_IO, "bash", largest, output, *files],
        "script": [sys.executable, Path(__file__).with_name("average_scripts.py"), framework, output, *inputs],
    }

    def prepare() -> None:
        common.empty(work / "out")
        common.set_cache(files, cold=condition.cold)

    ours, plain, script = common.race(commands, condition.rounds, prepare).values()
    ls = {"ls": [COMMAND, "ls", inputs[0]]}
    listing = common.race(ls, 21, prepare if condition.cold else lambda: None)["ls"]
    return [f"**{ours}**, {ours.peak_mb:.0f} MB", str(plain), script.with_peak(), str(listing)]


def main() -> None:
    arguments = common.options(__doc__, inputs=5, only="")
    kinds = [(framework, dtype) for dtype in ("float32", "bfloat16") for framework in SUFFIXES]
    common.heading("Inputs", "Condition", "tensorkeep", "Plain I/O", "The framework's script", "`ls`")
    with common.workspace(arguments.folder) as work:
        for framework, dtype in (kind for kind in kinds if arguments.only in ",".join(kind)):
            for copies, conditions in common.by_size(arguments):
                inputs = make_run(work / "run", framework, dtype, arguments.inputs, copies)
                for condition in conditions:
                    common.row(f"{framework}, {dtype}", condition.name, *measure(work, framework, inputs, condition))


if __name__ == "__main__":
    main()
