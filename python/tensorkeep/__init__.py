"""Find, average, convert, check, save and restore model checkpoints.

Importing this package imports no framework; the modules `keras`, `lightning` and `tensorflow` load on first use.
"""

import importlib
from types import ModuleType

from ._checkpoint import Checkpoint, Tensor, load, open
from ._core import __version__
from ._errors import DamagedError, Error, MismatchError, NotFoundError, ReplacedError, StorageError, TensorkeepWarning
from ._freeze import Frozen, freeze
from ._inspect import Report, diff, info, ls, show, verify
from ._loop import Checkpointer
from ._memory import MemoryWatch
from ._model import Model, Port
from ._models import forward, load_model
from ._opaque import Opaque, OpaqueClass
from ._progress import Progress
from ._restore import restore
from ._run import Entry, Run
from ._write import Ingredient, Written, average, convert, save

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "DamagedError",
    "Entry",
    "Error",
    "Frozen",
    "Ingredient",
    "MemoryWatch",
    "MismatchError",
    "Model",
    "NotFoundError",
    "Opaque",
    "OpaqueClass",
    "Port",
    "Progress",
    "ReplacedError",
    "Report",
    "Run",
    "StorageError",
    "Tensor",
    "TensorkeepWarning",
    "Written",
    "__version__",
    "average",
    "convert",
    "diff",
    "forward",
    "freeze",
    "info",
    "load",
    "load_model",
    "ls",
    "open",
    "restore",
    "save",
    "show",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("keras", "lightning", "tensorflow"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
