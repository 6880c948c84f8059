"""The commands `ls`, `info`, `show`, `verify` and `diff`. Each gives what its `--json` prints."""

from typing import Any

from . import _core
from ._checkpoint import Checkpoint, opened
from ._options import PathLike, Roles
from ._paths import encoded


class Report(dict[str, Any]):
    """A dict whose keys are attributes too. It is false if its answer is no: not "ok", or not the "same"."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __bool__(self) -> bool:
        return bool(self.get("ok", self.get("same", True)))


def ls(
    source: PathLike | Checkpoint,
    *,
    hash: bool = False,
    stats: bool = False,
    part: str | None = None,
    role: Roles | None = None,
) -> Report:
    """List the tensors, with their SHA-256 or statistics if asked."""
    return Report(_core.list_tensors(opened(source, part, role)._core, hash, stats))


def info(
    source: PathLike | Checkpoint,
    *,
    architecture: PathLike | None = None,
    part: str | None = None,
    role: Roles | None = None,
) -> Report:
    """Say what a checkpoint is: format, size, parameters, step and metadata; layers or signatures if it has them.

    For a path, "save" has its parts and its files by kind, and "run" its trainer, each with the reason.
    """
    edits = {"architecture": architecture, "part": part, "role": role}
    if isinstance(source, Checkpoint):
        return Report(_core.info(_core.restructure(source._core, edits)))
    return Report(_core.describe(encoded(source), edits))


def show(source: PathLike | Checkpoint, name: str, *, part: str | None = None) -> Any:
    """One tensor as an array, or one value of the tree, by its path: "hyper_parameters/lr"."""
    checkpoint = opened(source, part)
    if name in checkpoint:
        return checkpoint[name].numpy()
    return _core.show(checkpoint._core, name, lambda inner, _: checkpoint[inner].numpy())


def verify(path: PathLike, *, part: str | None = None) -> Report:
    """Read every file of a save, or of a run's saves, and report damage, NaN and infinity under "problems"."""
    return Report(_core.verify(encoded(path), part or ""))


def diff(
    first: PathLike | Checkpoint,
    second: PathLike | Checkpoint,
    *,
    atol: float = 0,
    rtol: float = 0,
    model_only: bool = False,
    dequantize: bool = False,
    part: str | None = None,
    role: Roles | None = None,
) -> Report:
    """Compare names, shapes and values, across formats and dtypes. "changed" has the most changed tensor first."""
    edits: dict[str, Any] = {"model_only": model_only, "dequantize": dequantize}
    if isinstance(first, Checkpoint) or isinstance(second, Checkpoint):
        a, b = (_core.restructure(opened(one, part, role)._core, edits) for one in (first, second))
    else:
        edits |= {"part": part, "role": role}
        a, b = _core.open_to_compare(encoded(first), encoded(second), edits)
    return Report(_core.diff(a, b, atol, rtol))
