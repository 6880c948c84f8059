"""Keyword arguments that several functions share, and their way into the C++ library."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from . import _core

PathLike = str | os.PathLike[str]
Duration = float | str | timedelta
Mode = Literal["min", "max"]


class ReadingOptions(TypedDict, total=False):
    """How to read another trainer's run directory. Each is the command's option of that name."""

    log: PathLike | None
    training: int | None
    epoch_offset: int | None
    pattern: str | None
    state_file: str | None


class WritingOptions(TypedDict, total=False):
    """What to change on the way to the output. Each is the command's option of that name; `format` is `--to`."""

    format: str | None
    dtype: Any
    model_only: bool
    keep: str | Sequence[str] | None
    drop: str | Sequence[str] | None
    rename: Mapping[str, str] | None
    strip_wrappers: bool
    shard_size: int | str | None
    quantize: str | None
    architecture: PathLike | None
    cut_at: str | None
    trim_ctc: bool
    moving_averages: bool
    force: bool


class AverageOptions(ReadingOptions, WritingOptions, total=False):
    """Both of the above."""


def check_keywords(given: Mapping[str, Any], known: type) -> None:
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")


def for_core(**options: Any) -> dict[str, Any]:
    """Spell options as the C++ library takes them."""
    for name, value in options.items():
        if value is None:
            continue
        if name in ("log", "architecture", "place", "weights_path", "check_inputs"):
            options[name] = os.fsencode(value)
        elif name in ("keep", "drop"):
            options[name] = [value] if isinstance(value, str) else list(value)
        elif name == "rename":
            options[name] = list(value.items())
        elif name == "weights":
            options[name] = [float(weight) for weight in value]
        elif name in ("dtype", "shard_size"):
            options[name] = getattr(value, "__name__", str(value)).removeprefix("torch.")
    return options


def as_json(**options: Any) -> str:
    return json.dumps(options, default=lambda value: value.item() if hasattr(value, "item") else os.fspath(value))


def absolute(path: PathLike) -> str:
    return os.fspath(path) if _core.is_url(os.fsencode(path).decode(errors="replace")) else os.path.abspath(path)


def seconds(duration: Duration) -> float:
    """A number of seconds, a timedelta, or text such as "30m"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return _core.parse_duration(duration) if isinstance(duration, str) else float(duration)
