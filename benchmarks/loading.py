"""`tk.load` and a slice, beside safetensors and `torch.load`.

`load_file` only maps the file: its tensors are read when they are first used, and change or crash if the file is saved
over. So each is timed with a sum over all its data, and until its tensors are their own.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import torch
from common import Condition
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorkeep as tk

State = dict[str, torch.Tensor]
EMBEDDING = "m0.wte.weight"


def used(state: State) -> State:
    for tensor in state.values():
        tensor.sum()
    return state


def owned(state: State) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def peers_slice(path: Path, index: tuple[slice, ...]) -> Any:
    with safe_open(path, "pt") as file:
        return file.get_slice(EMBEDDING)[index].clone()


def measure(path: Path, condition: Condition) -> None:
    def compare(task: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
        calls = {"ours": ours, "theirs": theirs}
        mine, peer = common.race_calls(
            calls, condition.rounds, lambda: common.set_cache([path], cold=condition.cold)
        ).values()
        common.row(path.suffix, condition.name, task, mine, peer, f"{mine.median / peer.median:.2f}")

    def load() -> Any:
        return tk.load(path, "torch")

    def mapped() -> Any:
        return torch.load(path, mmap=True) if path.suffix == ".pt" else load_file(path)

    compare("Load and sum", lambda: used(load()), lambda: used(mapped()))
    compare("The same with `mmap=True`", lambda: used(tk.load(path, "torch", mmap=True)), lambda: used(mapped()))
    compare("Load into own memory", load, lambda: torch.load(path) if path.suffix == ".pt" else owned(mapped()))
    if path.suffix == ".safetensors":
        rows, columns = (slice(6282),), (slice(None), slice(96))
        compare(
            "An eighth of the rows", lambda: tk.open(path)[EMBEDDING][rows].torch(), lambda: peers_slice(path, rows)
        )
        compare(
            "An eighth of the columns",
            lambda: tk.open(path)[EMBEDDING][columns].torch(),
            lambda: peers_slice(path, columns),
        )


def main() -> None:
    arguments = common.options(__doc__)
    common.heading("File", "Condition", "Task", "tensorkeep", "safetensors or `torch.load`", "Ratio")
    savers: dict[str, Callable[[State, Path], None]] = {"m.safetensors": save_file, "m.pt": torch.save}
    for copies, conditions in common.by_size(arguments):
        for name, save in savers.items():
            with common.workspace(arguments.folder) as work:
                save(common.gpt2_state(0, copies), work / name)
                for condition in conditions:
                    measure(work / name, condition)


if __name__ == "__main__":
    main()
