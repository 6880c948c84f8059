"""What saving and restoring a 498 MB state costs a PyTorch program, beside its other ways of doing so."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
import torch.distributed.checkpoint as dcp
from common import Condition, Timing
from safetensors.torch import load_file, save_file

import tensorkeep as tk

Wait = Callable[[], Any]


def flushed(path: Path) -> Wait:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return lambda: None


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


class Bench:
    def __init__(self, work: Path, copies: int) -> None:
        self.work, self.step = work, 0
        self.model = torch.nn.ParameterList(common.gpt2_state(0, copies).values())
        self.run = tk.Run(work / "run")
        self.savers: dict[str, Callable[[], Wait]] = {
            "tensorkeep": self.save_ours,
            "`dcp.async_save`": lambda: dcp.async_save(self.model.state_dict(), checkpoint_id=self.new_path()).result,
            "safetensors, flushed": lambda: self.save_file(save_file),
            "`torch.save`, flushed": lambda: self.save_file(torch.save),
        }

    def new_path(self) -> Path:
        self.step += 1
        return self.work / f"out/{self.step}"

    def save_ours(self) -> Wait:
        self.step += 1
        # As in a full training, no tensor is as it was. Changing an element of each costs no time of its own.
        for parameter in self.model:
            parameter.data.view(-1)[parameter.numel() // 2] += 1
        self.run.save(self.step, {"model": self.model})
        return self.run.wait

    def save_file(self, save: Callable[[Any, Path], None]) -> Wait:
        save(self.model.state_dict(), path := self.new_path())
        return flushed(path)

    def clean_up(self) -> None:
        """Outside the timing, and for all alike: no saver pays for deleting."""
        common.empty(self.work / "out")
        if self.run.latest():
            self.run.prune(keep_last=1, apply=True)
        os.sync()

    def saving(self, condition: Condition) -> None:
        """The first save of each, which also pays for fresh memory, is left out."""
        spare = [torch.ones_like(parameter) for parameter in self.model]
        copy = common.race_calls({"copy": lambda: torch._foreach_copy_(spare, [p.detach() for p in self.model])}, 5)[
            "copy"
        ]
        spare.clear()
        pauses, totals = defaultdict(Timing), defaultdict(Timing)
        for _ in range(condition.rounds + 1):
            for name, save in self.savers.items():
                self.clean_up()
                totals[name].time(lambda save=save, name=name: pauses[name].time(save)())
        common.heading(f"Saver, {condition.name}", "Pause", "Until durable", "First pause")
        common.row("A copy into touched memory", copy, "", "")
        for name, pause in pauses.items():
            common.row(name, Timing(pause.seconds[1:]), Timing(totals[name].seconds[1:]), Timing(pause.seconds[:1]))

    def frozen(self, rounds: int) -> None:
        """The model is frozen, and 2 MB beside it are trained."""
        trained = torch.nn.ParameterList(torch.zeros(8, 1300) for _ in range(48))
        whole = torch.nn.ModuleDict({"base": self.model, "adapter": trained})
        folder, used = self.work / "frozen", []
        ours, theirs = Timing(), Timing()
        with tk.Run(folder) as run:
            for step in range(8 + 2 * rounds):
                for parameter in trained:
                    parameter.data.add_(1)
                self.clean_up()
                ours.time(lambda step=step: (run.save(step, {"model": whole}), run.wait()))
                path = self.new_path()
                theirs.time(lambda path=path: (save_file(whole.state_dict(), path), flushed(path)))
                used.append(sum({s.st_ino: 512 * s.st_blocks for s in map(Path.stat, folder.rglob("*"))}.values()))
            self.model[0].data.view(-1)[0] += 1
            run.save(len(used), {"model": whole})
            assert tk.load(run.latest())["model"]["base.0"].flat[0] == self.model[0].data.view(-1)[0]
        size = sum(parameter.nbytes for parameter in self.model)
        common.heading("Saver", "First three, until durable", "Later", "Eight saves", "Each further")
        further = (used[-1] - used[7]) / (len(used) - 8) / size
        early, later = Timing(ours.seconds[:3]), Timing(ours.seconds[3:])
        common.row("tensorkeep", early, later, f"{used[7] / size:.2f} copies", f"{further:.2%}")
        common.row("safetensors, flushed", Timing(theirs.seconds[:3]), Timing(theirs.seconds[3:]), "8 copies", "100%")
        common.empty(folder)

    def restoring(self, conditions: list[Condition]) -> None:
        self.save_ours()
        self.run.close()
        self.clean_up()
        paths = {
            "ours": self.work / "run",
            "safetensors": self.work / "out/m.safetensors",
            "torch": self.work / "out/m.pt",
        }
        save_file(self.model.state_dict(), paths["safetensors"])
        torch.save(self.model.state_dict(), paths["torch"])
        loaders = {
            "ours": lambda: self.run.restore({"model": self.model}),
            "safetensors": lambda: self.model.load_state_dict(load_file(paths["safetensors"])),
            "torch": lambda: self.model.load_state_dict(torch.load(paths["torch"])),
        }
        common.heading("Restoring", "tensorkeep, verified", "safetensors", "`torch.load`")
        for condition in conditions:
            files = common.files_in(self.work)
            times = common.race_calls(
                loaders, 2 * condition.rounds + 1, partial(common.set_cache, files, cold=condition.cold)
            )
            common.row(condition.name, *times.values())

    def training(self, rounds: int) -> None:
        """A loop that keeps every core busy, so that work in the background is paid for too."""
        net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        optimizer, batch, saves = torch.optim.SGD(net.parameters(), 1e-4), torch.randn(256, 1024), 3

        def loop(save: Callable[[], Wait]) -> None:
            wait: Wait = lambda: None  # noqa: E731
            for _ in range(saves):
                wait()
                wait = save()
                for _ in range(40):
                    optimizer.zero_grad()
                    net(batch).square().mean().backward()
                    optimizer.step()
            wait()

        savers = {"none": lambda: lambda: None, **self.savers}
        times = common.race_calls({name: partial(loop, save) for name, save in savers.items()}, rounds, self.clean_up)
        common.heading("saver in a training loop", f"{saves} saves and {40 * saves} steps", "lost per save")
        for name, timing in times.items():
            common.row(name, timing, f"{1000 * (timing.median - times['none'].median) / saves:.0f} ms")

    def memory(self) -> None:
        before, after = resident_mb(), []
        with tk.Run(self.work / "memory", keep_last=1) as run:
            for step in range(100):
                run.save(step, {"model": self.model})
                after.append(resident_mb() - before)
        print(f"\nExtra resident memory: {after[1]:.0f} MB at the second save, {after[-1]:.0f} MB at the 100th.")


def main() -> None:
    arguments = common.options(__doc__, parts="memory,saving,frozen,restoring,training")
    warnings.simplefilter("ignore")
    for copies, conditions in common.by_size(arguments):
        with common.workspace(arguments.folder) as work:
            bench = Bench(work, copies)
            if "memory" in arguments.parts and copies == 1:
                bench.memory()
            if "saving" in arguments.parts:
                bench.saving(conditions[0])
            if "frozen" in arguments.parts and copies == 1:
                bench.frozen(arguments.rounds)
            if "restoring" in arguments.parts:
                bench.restoring(conditions)
            if "training" in arguments.parts and copies == 1:
                bench.training(arguments.rounds)
            bench.run.close()


if __name__ == "__main__":
    main()
