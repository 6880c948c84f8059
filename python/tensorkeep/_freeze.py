"""Freezing TensorFlow graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from . import _core
from ._model import Port
from ._options import ChoosingOptions, PathLike, check_keywords, with_settings_of
from ._paths import encoded

if TYPE_CHECKING:
    from typing_extensions import Unpack

Names = str | Sequence[str]


@dataclass(frozen=True)
class Frozen:
    """One graph that was written; usable as a path.

    Attributes:
        variables: How many were given values.
        init_op: The node to run once before the outputs, if there are tables.
        difference: The largest from the source's outputs, if it was checked.
    """

    name: str
    path: str
    inputs: list[Port]
    outputs: list[Port]
    variables: int
    init_op: str | None
    difference: float | None

    def __fspath__(self) -> str:
        return self.path


def freeze(
    model: PathLike,
    output: PathLike,
    *,
    outputs: Names = (),
    inputs: Names = (),
    signature: Names = (),
    graphs: Mapping[str, tuple[Names, Names]] | None = None,
    switches: Mapping[str, bool] | None = None,
    weights: PathLike | None = None,
    moving_averages: bool = False,
    format: Literal["graph", "savedmodel"] = "graph",
    check: bool = False,
    check_inputs: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
    force: bool = False,
    **choice: "Unpack[ChoosingOptions]",
) -> list[Frozen]:
    """Freeze or export a TensorFlow graph, as `tensorkeep freeze` does. Only checking needs TensorFlow.

    Args:
        graphs: The inputs and the outputs of each of several graphs, by name.
        switches: Values for boolean placeholders.
        weights: A checkpoint or a run to take the weights from. `best` or `last` averages that run, or else `model`.

    Raises:
        MismatchError: A variable has no fitting value, or the check failed. Nothing was written.

    Example:
        >>> tk.freeze("exported", "graphs/", signature=["encoder", "decoder"], weights="runs/asr", best=3)
    """
    check_keywords(choice, ChoosingOptions)
    options = {
        **with_settings_of(weights or model, choice),
        "outputs": outputs,
        "inputs": inputs,
        "signature": signature,
        "graph": graphs,
        "set": switches,
        "weights": weights,
        "moving_averages": moving_averages,
        "to": format,
        "check": check,
        "check_inputs": check_inputs,
        "device": device,
        "threads": threads,
        "force": force,
    }
    graphs_written = _core.freeze(encoded(model), encoded(output), options)
    for graph in graphs_written:
        graph.update({side: [Port(**port) for port in graph[side]] for side in ("inputs", "outputs")})
    return [Frozen(**graph) for graph in graphs_written]
