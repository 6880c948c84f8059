"""Saving, converting, averaging and merging."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from . import _capture, _core, _keras_files, _keras_state, _state
from ._checkpoint import Checkpoint
from ._options import (
    AverageOptions,
    Duration,
    MergeOptions,
    PathLike,
    WritingOptions,
    check_keywords,
    for_core,
    seconds,
    with_settings_of,
)
from ._pack import pack
from ._paths import encoded

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Ingredient(NamedTuple):
    """One input of an average or a merge."""

    path: str
    step: int | None
    score: float | None
    weight: float


class Tally(NamedTuple):
    """Something routine that was done on the way to an output.

    Attributes:
        action: Such as "averaged", "copied" or "left out as training state".
        kind: "tensor", "value" or "file".
        names: All that it was done to.
    """

    action: str
    kind: str
    names: list[str]


@dataclass(frozen=True)
class Written:
    """An output; usable as a path.

    Attributes:
        notes: What may need attention, and last a line that sums up `account`. They were also logged.
        account: What was averaged, copied, cast or left out, by name.
        rank, error: Of an average of LoRAs: the highest rank, and what that has cost, as a share of the mean update.
    """

    path: str
    notes: list[str]
    inputs: list[Ingredient]
    rank: int | None = None
    error: float = 0.0
    account: list[Tally] = field(default_factory=list, repr=False)

    def __fspath__(self) -> str:
        return self.path


def _written(result: "_core._Written") -> Written:
    path, notes, inputs, rank, error, account = result
    return Written(path, notes, [Ingredient(*row) for row in inputs], rank, error, [Tally(**one) for one in account])


def save(
    state: Any,
    path: PathLike,
    *,
    format: str | None = None,
    metadata: Mapping[str, str] | None = None,
    shard_size: int | str | None = None,
) -> None:
    """Write a checkpoint atomically and durably. It replaces `path`, even if that is open or mapped.

    Args:
        state: An opened `Checkpoint`, or anything that `Run.save` takes. A PyTorch file also holds other objects.
            Keras writes its own model to a name such as "model.keras".
        format: By default, that of the path's extension.
        metadata: Stored wherever the format has room.

    Warns:
        TensorkeepWarning: The format could not hold something as it was.
    """
    if _keras_state.is_layer(state) and format in (None, "keras") and os.fspath(path).endswith((".keras", ".h5")):
        if metadata or shard_size:
            raise ValueError("Keras writes its own model, with neither metadata nor shards")
        _keras_files.write(state, path)
        return
    core = state._core if isinstance(state, Checkpoint) else pack(_capture.capture(state, keep_objects=True))
    if metadata:
        core = _core.restructure(core, {})
        core.metadata = {**core.metadata, **metadata}
    _core.save(core, encoded(path), for_core(format=format, shard_size=shard_size, force=True, in_place=True))


def convert(source: PathLike, output: PathLike, **options: "Unpack[WritingOptions]") -> Written:
    """Write a checkpoint in another format, dtype or naming, as `tensorkeep convert` does.

    Args:
        format: By default, that of the output's extension, or else the source's.
        like: A model's folder, whose names, ties, configuration and tokenizer the output gets.
        dtype: Cast the model's floats.
        dequantize: Turn quantised tensors into floats, and drop their scales.
        part: The one model meant, where the save holds several, such as "ema". Without it a folder gets them all.
        moving_averages: Give TensorFlow's weights the values of `part="ema"`, and keep the rest of the checkpoint.
        model_only: Drop optimizer state, and unwrap containers such as `state_dict`.
        keep, drop: Patterns for the starts of tensors' names. `rename` maps such patterns to their replacements.
        shard_size: The most bytes in one file, or text such as "2GB".
        shard: "auto" or "R/N". Every rank makes this call, and writes some of the output's files.
        force: Replace an existing output.

    Example:
        >>> tk.convert("last.ckpt", "model.safetensors", model_only=True, dtype="bfloat16")
    """
    check_keywords(options, WritingOptions)
    return _written(_core.convert(encoded(source), encoded(output), for_core(**options)))


Paths = PathLike | Iterable[PathLike]
Scores = float | Mapping[str, float]
Evaluate = Callable[[str], Scores]


@overload
def average(
    paths: Paths, output: PathLike, *, evaluate: Evaluate | None = None, **options: "Unpack[AverageOptions]"
) -> Written: ...
@overload
def average(paths: Paths, output: None = None, **options: "Unpack[AverageOptions]") -> Checkpoint: ...
def average(
    paths: Paths,
    output: PathLike | None = None,
    *,
    evaluate: Evaluate | None = None,
    **options: "Unpack[AverageOptions]",
) -> Written | Checkpoint:
    """Average checkpoints, or the best or last of a run, as `tensorkeep average` does.

    The model's floating-point tensors are summed in float64 and rounded once; all else comes from the newest input.
    LoRA layers get the mean of their updates, at the rank that this needs.

    Args:
        paths: Checkpoints; or run directories, with `best`, `best_of_each`, `last` or `ema`.
        output: Where to write. Without it, the average is returned as a lazy `Checkpoint`.
        evaluate: Scores the checkpoint at a path. With it, each of the `best` is kept only if the average improves.
        best, last: How many of the run's best or newest to take.
        ema: Weigh the saves as an exponential moving average with this factor. For the average that a training has
            stored in each save, give `part`.
        best_of_each: How many of each run's best to take.
        decay: "linear", "cosine" or "sqrt": weigh the `last` as if the learning rate had decayed so.
        all_batches: icefall's average over every batch of the `last` epochs, from the saves at both ends.
        rank: For LoRA, the nearest adapter of this rank. `lora_alpha` is for one that does not record its own.
        weights: One per input; for a run, from oldest to newest. They may be negative.
        metric, mode: What is best, where the run does not tell. `log` names a file of scores.
        format, like, dtype, model_only, keep, drop, rename, shard_size, shard, force: As for `convert`.

    Raises:
        MismatchError: A name, shape or dtype differs; the message gives both files.

    Example:
        >>> tk.average("runs/asr", "model.safetensors", best=5)
    """
    check_keywords(options, AverageOptions)
    sources = [encoded(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    settings = for_core(**with_settings_of(paths, options))
    if output is None:
        if evaluate or options.get("like"):
            raise TypeError("evaluate= and like= need an output")
        return Checkpoint(_core.averaged(sources, settings))

    def scores(path: str) -> dict[str, float]:
        result = evaluate(path) if evaluate else {}
        return _state.as_metrics(result if isinstance(result, Mapping) else {"score": result})

    return _written(_core.average(sources, encoded(output), settings, evaluate and scores))


@overload
def merge(base: PathLike, others: Paths, output: PathLike, **options: "Unpack[MergeOptions]") -> Written: ...
@overload
def merge(base: PathLike, others: Paths = (), *, output: PathLike, **options: "Unpack[MergeOptions]") -> Written: ...
@overload
def merge(base: PathLike, others: Paths = (), output: None = None, **options: "Unpack[MergeOptions]") -> Checkpoint: ...
def merge(
    base: PathLike, others: Paths = (), output: PathLike | None = None, **options: "Unpack[MergeOptions]"
) -> Written | Checkpoint:
    """Merge adapters or fine-tunes into their base model, as `tensorkeep merge` does.

    Args:
        base: The base model; or, with no `others`, a model that has LoRA layers inside.
        others: Adapters, fine-tuned models, or runs of either.
        output: Where to write. Without it, the result is returned as a lazy `Checkpoint`.
        best, last: A run stands for the mean of this many of its checkpoints.
        method: "add", "ties", "dare", "dare-ties" or "slerp". `density` and `seed` go with TIES and DARE.
        weights: One for each of `others`, and for slerp first one for `base`.
        lora_alpha: For a LoRA that does not record its own.
        format, dtype, dequantize, keep, drop, rename, shard_size, shard, force: As for `convert`.

    Raises:
        MismatchError: It is not their base.

    Example:
        >>> tk.merge("base", "runs/lora", "model/", best=3)
    """
    check_keywords(options, MergeOptions)
    paths = [base, *([others] if isinstance(others, str | os.PathLike) else others)]
    sources, settings = [encoded(path) for path in paths], for_core(**with_settings_of(paths[-1], options))
    if output is not None:
        return _written(_core.merge(sources, encoded(output), settings))
    if options.get("like"):
        raise TypeError("like= needs an output")
    return Checkpoint(_core.merged(sources, settings))


def follow_average(
    run: PathLike,
    output: PathLike,
    *,
    timeout: Duration | None = None,
    on_written: Callable[[Written], object] | None = None,
    **options: "Unpack[AverageOptions]",
) -> None:
    """Write the average of the `last` again whenever a live run gains a checkpoint, as `average --follow` does.

    Args:
        output: "{step}" in it stands for the newest step. Without that, the one output is replaced each time.
        timeout: Return once no checkpoint has come for this long.

    Example:
        >>> tk.follow_average("runs/asr", "mean-{step}.pt", last=8, timeout="1h", on_written=print)
    """
    check_keywords(options, AverageOptions)
    _core.follow_average(
        encoded(run),
        encoded(output),
        for_core(**with_settings_of(run, options)),
        math.inf if timeout is None else seconds(timeout),
        lambda result: on_written and on_written(_written(result)),
    )
