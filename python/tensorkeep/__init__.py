"""Find, average, convert, check, save and restore model checkpoints.

Importing this package imports no framework; `keras`, `lightning`, `tensorflow` and `transformers` load on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._checkpoint import Checkpoint, Tensor, load, open
from ._core import __version__
from ._entry import Entry
from ._errors import DamagedError, Error, MismatchError, NotFoundError, ReplacedError, StorageError, TensorkeepWarning
from ._freeze import Frozen, freeze
from ._generation import Generator, Speech, Synthesizer, griffin_lim
from ._inspect import Report, diff, info, ls, show, verify
from ._loop import Checkpointer
from ._memory import MemoryWatch
from ._model import Model, Port
from ._models import forward, load_model
from ._opaque import Opaque, OpaqueClass
from ._progress import Progress
from ._restore import restore
from ._run import Run
from ._schedule import Schedule
from ._speech import Decoder, Hypothesis, LanguageModel, Transcriber, Vocabulary, Word, error_rates, merge_scores
from ._sweep import Sweep
from ._write import Ingredient, Tally, Written, average, convert, follow_average, merge, save

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "DamagedError",
    "Decoder",
    "Entry",
    "Error",
    "Frozen",
    "Generator",
    "Hypothesis",
    "Ingredient",
    "LanguageModel",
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
    "Schedule",
    "Speech",
    "StorageError",
    "Sweep",
    "Synthesizer",
    "Tally",
    "Tensor",
    "TensorkeepWarning",
    "Transcriber",
    "Vocabulary",
    "Word",
    "Written",
    "__version__",
    "average",
    "convert",
    "diff",
    "error_rates",
    "follow_average",
    "forward",
    "freeze",
    "griffin_lim",
    "info",
    "load",
    "load_model",
    "ls",
    "merge",
    "merge_scores",
    "open",
    "restore",
    "save",
    "show",
    "verify",
]


def __dir__() -> list[str]:
    # Without the frameworks' modules, which help() and completion would then import.
    return __all__


if TYPE_CHECKING:
    from . import keras as keras
    from . import lightning as lightning
    from . import tensorflow as tensorflow
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("keras", "lightning", "tensorflow", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
