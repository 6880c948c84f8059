"""The commands `ls`, `info`, `show`, `verify` and `diff`. Each gives what its `--json` prints."""

import os
from typing import Any

from . import _core
from ._checkpoint import Checkpoint, opened
from ._options import PathLike


class Report(dict[str, Any]):
    """A dict whose keys are attributes too. It is false if its answer is no: not "ok", or not the "same"."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __bool__(self) -> bool:
        return bool(self.get("ok", self.get("same", True)))


def ls(source: PathLike | Checkpoint, *, hash: bool = False, stats: bool = False) -> Report:
    """List the tensors, with their SHA-256 or statistics if asked."""
    return Report(_core.list_tensors(opened(source)._core, hash, stats))


def info(source: PathLike | Checkpoint, *, architecture: PathLike | None = None) -> Report:
    """Say what a checkpoint is: format, size, parameters, step and metadata; layers or signatures if it has them."""
    return Report(_core.info(_core.restructure(opened(source)._core, {"architecture": architecture})))


def show(source: PathLike | Checkpoint, name: str) -> Any:
    """One tensor as an array, or one value of the tree, by its path: "hyper_parameters/lr"."""
    checkpoint = opened(source)
    if name in checkpoint:
        return checkpoint[name].numpy()
    return _core.show(checkpoint._core, name, lambda inner, _: checkpoint[inner].numpy())


def verify(path: PathLike) -> Report:
    """Read a checkpoint, or all of a run's, and report damage, NaN and infinity under "problems"."""
    return Report(_core.verify(os.fsencode(path)))


def diff(
    first: PathLike | Checkpoint,
    second: PathLike | Checkpoint,
    *,
    atol: float = 0,
    rtol: float = 0,
    model_only: bool = False,
) -> Report:
    """Compare names, shapes and values, across formats and dtypes. "changed" has the most changed tensor first."""
    a, b = (_core.restructure(opened(source)._core, {"model_only": model_only}) for source in (first, second))
    return Report(_core.diff(a, b, atol, rtol))
