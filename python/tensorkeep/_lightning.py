"""The Lightning that the program uses."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from . import _state

# The two packages have separate classes, and each takes only its own.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl: Any = importlib.import_module("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch")


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    return _state.as_metrics({name: value for name, value in metrics.items() if getattr(value, "ndim", 0) == 0})
