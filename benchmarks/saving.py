"""What saving and restoring a 498 MB state costs a PyTorch program, beside its other ways of doing so."""

import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from common import Timing, empty, files_in, gpt2_state, heading, options, row, set_cache, workspace
from safetensors.torch import load_file, save_file

import tensorkeep as tk

Wait = Callable[[], Any]


def flushed(path: Path) -> Wait:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return lambda: None


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def timed(action: Callable[[], Any], timing: Timing) -> Any:
    start = time.perf_counter()
    result = action()
    timing.seconds.append(time.perf_counter() - start)
    return result


class Bench:
    def __init__(self, work: Path, copies: int) -> None:
        self.work, self.step = work, 0
        self.model = torch.nn.ParameterList(gpt2_state(0, copies).values())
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
        self.run.save(self.step, {"model": self.model})
        return self.run.wait

    def save_file(self, save: Callable[[Any, Path], None]) -> Wait:
        save(self.model.state_dict(), path := self.new_path())
        return flushed(path)

    def clean_up(self) -> None:
        """Outside the timing, and for all alike: no saver pays for deleting."""
        empty(self.work / "out")
        if self.run.latest():
            self.run.prune(keep_last=1, apply=True)
        os.sync()

    def saving(self, rounds: int) -> None:
        spare = [torch.ones_like(parameter) for parameter in self.model]
        copy, pauses, totals = Timing(), defaultdict(Timing), defaultdict(Timing)
        for _ in range(rounds + 1):
            timed(lambda: [to.copy_(source.detach()) for to, source in zip(spare, self.model, strict=True)], copy)
            for name, save in self.savers.items():
                self.clean_up()
                timed(lambda save=save, name=name: timed(save, pauses[name])(), totals[name])
        heading("saver", "pause", "until durable", "first pause")
        row("a copy into touched memory", copy, "", "")
        for name in self.savers:
            row(
                name,
                Timing(pauses[name].seconds[1:]),
                Timing(totals[name].seconds[1:]),
                Timing(pauses[name].seconds[:1]),
            )

    def restoring(self, rounds: int, cold: bool) -> None:
        self.clean_up()
        save_file(self.model.state_dict(), self.work / "out/m.safetensors")
        torch.save(self.model.state_dict(), self.work / "out/m.pt")
        loaders = {
            "tensorkeep, verified": lambda: self.run.restore({"model": self.model}),
            "safetensors": lambda: self.model.load_state_dict(load_file(self.work / "out/m.safetensors")),
            "`torch.load`": lambda: self.model.load_state_dict(torch.load(self.work / "out/m.pt")),
        }
        times = {name: Timing() for name in loaders}
        for _ in range(rounds):
            for name, load in loaders.items():
                set_cache(files_in(self.work), cold=cold)
                timed(load, times[name])
        heading("restoring into a model", "time")
        for name, timing in times.items():
            row(name, timing)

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
        times = {name: Timing() for name in savers}
        for _ in range(rounds):
            for name, save in savers.items():
                self.clean_up()
                timed(lambda save=save: loop(save), times[name])
        heading("saver in a training loop", f"{saves} saves and {40 * saves} steps", "lost per save")
        for name, timing in times.items():
            row(name, timing, f"{1000 * (timing.median - times['none'].median) / saves:.0f} ms")

    def memory(self) -> None:
        before, after = resident_mb(), []
        with tk.Run(self.work / "memory", keep_last=1) as run:
            for step in range(100):
                run.save(step, {"model": self.model})
                after.append(resident_mb() - before)
        print(f"\nExtra resident memory: {after[1]:.0f} MB at the second save, {after[-1]:.0f} MB at the 100th.")


def main() -> None:
    arguments = options(__doc__, copies=1, cold=False, parts="memory,saving,restoring,training")
    warnings.simplefilter("ignore")
    with workspace(arguments.folder) as work:
        bench = Bench(work, arguments.copies)
        if "memory" in arguments.parts:
            bench.memory()
        if "saving" in arguments.parts:
            bench.saving(arguments.rounds)
        if "restoring" in arguments.parts:
            bench.save_ours()()
            bench.restoring(arguments.rounds, arguments.cold)
        if "training" in arguments.parts:
            bench.training(arguments.rounds)


if __name__ == "__main__":
    main()
