"""What the benchmarks share: the model, the timing, and the tables."""

import argparse
import importlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")

ROOT = Path(__file__).resolve().parents[1]
PLAIN_READ = ["bash", "-c", 'cat "$@" >/dev/null', "bash"]
COMMAND = str(Path(sys.executable).with_name("tensorkeep"))


def gpt2_shapes(copies: int = 1) -> dict[str, tuple[int, ...]]:
    """GPT-2's 148 tensors, which take 498 MB in float32; or several sets of them."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    layers |= {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    for name, shape in [*((f"h.{i}.{n}", s) for i in range(12) for n, s in layers.items()), ("ln_f", (768,))]:
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"m{copy}.{name}": shape for copy in range(copies) for name, shape in shapes.items()}


def gpt2_state(seed: int, copies: int = 1, dtype: Any = None) -> dict[str, Any]:
    import torch

    torch.manual_seed(seed)
    first = {name.partition(".")[2]: torch.randn(shape).to(dtype) for name, shape in gpt2_shapes().items()}
    return {f"m{copy}.{name}": tensor * (1 + copy) for copy in range(copies) for name, tensor in first.items()}


@dataclass(frozen=True)
class Condition:
    """Warm: the files are in the page cache. Cold: they are dropped from it. 10x: cold, and ten times the size."""

    name: str
    rounds: int

    @property
    def copies(self) -> int:
        return 10 if self.name == "10x" else 1

    @property
    def cold(self) -> bool:
        return self.name != "warm"


def by_size(arguments: argparse.Namespace) -> Iterator[tuple[int, list[Condition]]]:
    """The conditions that were asked for, in groups that can share their files."""
    asked = [Condition(name, 1 if name == "10x" else arguments.rounds) for name in arguments.conditions]
    for copies, group in itertools.groupby(asked, lambda condition: condition.copies):
        yield copies, list(group)


def options(description: str | None, **more: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", help="where to put the files: on the disk to be measured")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--conditions", nargs="+", choices=(names := ["warm", "cold", "10x"]), default=names)
    for name, default in more.items():
        kind: Any = {"action": "store_true"} if default is False else {"type": type(default), "default": default}
        parser.add_argument(f"--{name}", **kind)
    return parser.parse_args()


@contextmanager
def workspace(folder: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield Path(scratch)


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def set_cache(files: Sequence[Path], *, cold: bool) -> None:
    """Drops the files from the page cache, or reads them into it."""
    os.sync()
    if not cold:
        subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
        return
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        if self.median >= 0.1:
            return f"{self.median:.{1 if self.median >= 10 else 2}f} s"
        return f"{1000 * self.median:.{0 if self.median >= 0.01 else 1}f} ms"

    def with_peak(self) -> str:
        return f"{self}, {self.peak_mb:,.0f} MB"

    def time(self, call: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = call()
        self.seconds.append(time.perf_counter() - start)
        return result


def run(command: Sequence[Any], timing: Timing) -> None:
    """Times a whole process, unless it prints a time of its own, which leaves out its imports."""
    with tempfile.NamedTemporaryFile("r") as usage:
        start = time.perf_counter()
        # GNU time's child starts small; one of ours would count this process's own memory.
        done = subprocess.run(
            ["time", "-f", "%M", "-o", usage.name, *map(str, command)], capture_output=True, text=True
        )
        elapsed = time.perf_counter() - start
        if done.returncode > (1 if "diff" in command else 0):
            raise RuntimeError(done.stderr)
        timing.peak_mb = max(timing.peak_mb, int(usage.read().split()[-1]) * 1024 / 1e6)
    timing.seconds.append(float(done.stdout.split()[-1]) if done.stdout.startswith("seconds ") else elapsed)


def race(commands: dict[str, Sequence[Any]], rounds: int, prepare: Callable[[], None]) -> dict[str, Timing]:
    """Runs the commands in turn, round after round, so that all meet the same moods of the machine."""
    timings = {name: Timing() for name in commands}
    if rounds == 1:
        # What runs first after large files were made takes up to twice as long, and here no median would hide that.
        prepare()
        run(next(iter(commands.values())), Timing())
    for _ in range(rounds):
        for name, command in commands.items():
            prepare()
            run(command, timings[name])
    return timings


def race_calls(
    calls: dict[str, Callable[[], Any]], rounds: int, prepare: Callable[[], Any] = lambda: None
) -> dict[str, Timing]:
    """The same, for functions in this process."""
    timings = {name: Timing() for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            prepare()
            timings[name].time(call)
    return timings


def use_peers() -> Any:
    """Makes what `./dev models` installs importable, and gives the module that exports the public models."""
    sys.path += [str(ROOT / "build/peers"), str(ROOT / "tests/models")]
    return importlib.import_module("real_models")


def empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))
