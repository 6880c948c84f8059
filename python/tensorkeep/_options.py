"""Keyword arguments that several functions share, and their way into the C++ library."""

import difflib
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from . import _core

PathLike = str | os.PathLike[str]
Duration = float | str | timedelta
Mode = Literal["min", "max"]
#: From a pattern for the starts of tensors' names to their role.
Roles = Mapping[str, Literal["model", "optimizer", "other"]]


class ReadingOptions(TypedDict, total=False):
    """How to read another trainer's run directory. Each is the command's option of that name."""

    log: PathLike | None
    training: int | None
    epoch_offset: int | None
    pattern: str | None
    state_file: str | None
    one_training: bool


class WritingOptions(TypedDict, total=False):
    """What to change on the way to the output. Each is the command's option of that name; `format` is `--to`."""

    format: str | None
    like: PathLike | None
    dtype: Any
    dequantize: bool
    part: str | None
    role: Roles | None
    model_only: bool
    keep: str | Sequence[str] | None
    drop: str | Sequence[str] | None
    rename: Mapping[str, str] | None
    strip_wrappers: bool
    shard_size: int | str | None
    shard: str | None
    quantize: str | None
    architecture: PathLike | None
    cut_at: str | None
    trim_ctc: bool
    moving_averages: bool
    force: bool


class ChoosingOptions(ReadingOptions, total=False):
    """Which of a run's checkpoints to take. `mode` is `--min` or `--max`."""

    best: int | None
    last: int | None
    metric: str | None
    mode: Mode | None
    may_differ: str | Sequence[str] | None


class AverageOptions(ChoosingOptions, WritingOptions, total=False):
    """What to average, and how to write it. `weights` has one number an input; for a run, from oldest to newest."""

    weights: Sequence[float] | None
    ema: float | None
    best_of_each: int | None
    decay: Literal["linear", "cosine", "sqrt"] | None
    all_batches: bool
    rank: int | None
    lora_alpha: float | None
    elementwise: bool


class MergeOptions(ChoosingOptions, WritingOptions, total=False):
    """How to merge, and how to write the result."""

    method: Literal["add", "ties", "dare", "dare-ties", "slerp"] | None
    weights: Sequence[float] | None
    density: float | None
    seed: int | None
    lora_alpha: float | None


def check_keywords(given: Mapping[str, Any], known: type) -> None:
    for name in given.keys() - known.__annotations__.keys():
        near = difflib.get_close_matches(name, known.__annotations__, n=1)
        raise TypeError(f"unexpected keyword argument {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


def for_core(*, format: str | None = None, dtype: Any = None, **options: Any) -> dict[str, Any]:
    """Spell options as the command does. A dtype may be any framework's."""
    name = None if dtype is None else getattr(dtype, "__name__", getattr(dtype, "name", str(dtype)))
    return {**options, "to": format, "dtype": name and name.removeprefix("torch.")}


def with_settings_of(run: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """A `Run` that is given for a path brings along how it is read, and what it takes for best."""
    own = dict(getattr(run, "_reading", {}))
    if not options.get("best") and not options.get("best_of_each"):
        own.pop("log", None)
    elif options.get("metric") in (None, metric := getattr(run, "metric", None)):
        own.update(metric=metric, mode=getattr(run, "mode", None))
    return {**own, **{name: value for name, value in options.items() if value is not None}}


def seconds(duration: Duration) -> float:
    """A number of seconds, a timedelta, or text such as "30m"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return _core.parse_duration(duration) if isinstance(duration, str) else float(duration)
