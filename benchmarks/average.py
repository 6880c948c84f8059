"""The main job: `tensorkeep average RUN --best 5`, beside plain I/O and each framework's own script."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import torch
from common import COMMAND, empty, files_in, gpt2_state, heading, options, race, row, set_cache, workspace
from safetensors.torch import save_file

import tensorkeep as tk

SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt", "tf": ""}


def make_run(folder: Path, framework: str, dtype: torch.dtype, arguments: Namespace) -> list[Path]:
    empty(folder)
    paths = [folder / f"model-{100 * (i + 1)}{SUFFIXES[framework]}" for i in range(arguments.inputs)]
    for seed, path in enumerate(paths[:5]):
        state = {name: tensor.to(dtype) for name, tensor in gpt2_state(seed, arguments.copies).items()}
        if framework == "tf":
            tk.save(state, path, format="tf")
        else:
            (torch.save if framework == "torch" else save_file)(state, path)
    # Beyond five, inputs are further names of the same files: there may be no room for more.
    for i, path in enumerate(paths[5:]):
        for file in folder.glob(paths[i % 5].stem + ".*"):
            os.link(file, folder / file.name.replace(paths[i % 5].stem, path.stem))
    (folder / "metrics.csv").write_text(
        "step,val_loss\n" + "".join(f"{100 * (i + 1)},{i}\n" for i in range(len(paths)))
    )
    return paths


def measure(work: Path, framework: str, dtype: torch.dtype, arguments: Namespace) -> None:
    inputs = make_run(work / "run", framework, dtype, arguments)
    files, output = files_in(work / "run"), work / f"out/mean{SUFFIXES[framework]}"
    largest = max(files, key=lambda file: file.stat().st_size)
    plain = 'cat "${@:3}" >/dev/null && dd if="$1" of="$2" bs=4M conv=fsync'
    commands = {
        "ours": [COMMAND, "average", work / "run", "--best", len(inputs), "-o", output],
        "plain": ["bash", "-c", plain, "bash", largest, output, *files],
    }
    if arguments.copies == 1 and arguments.inputs == 5:
        commands["script"] = [
            sys.executable,
            Path(__file__).with_name("average_scripts.py"),
            framework,
            output,
            *inputs,
        ]

    def prepare() -> None:
        empty(work / "out")
        set_cache(files, cold=arguments.cold)

    times = race(commands, arguments.rounds, prepare)
    listing = race({"ls": [COMMAND, "ls", inputs[0]]}, 21, lambda: None)["ls"]
    ours, script = times["ours"], times.get("script")
    row(
        f"{framework}, {str(dtype).removeprefix('torch.')}",
        f"**{ours}**, {ours.peak_mb:.0f} MB",
        f"{times['plain']} ({ours.median / times['plain'].median:.2f})",
        f"{script}, {script.peak_mb:.0f} MB ({ours.median / script.median:.2f})" if script else "",
        listing,
    )


def main() -> None:
    arguments = options(__doc__, copies=1, inputs=5, cold=False, only="")
    heading("inputs", "tensorkeep", "plain I/O (ratio)", "script (ratio)", "`ls`")
    with workspace(arguments.folder) as work:
        for dtype in (torch.float32, torch.bfloat16):
            for framework in SUFFIXES:
                if arguments.only in f"{framework},{str(dtype).removeprefix('torch.')}":
                    measure(work, framework, dtype, arguments)


if __name__ == "__main__":
    main()
