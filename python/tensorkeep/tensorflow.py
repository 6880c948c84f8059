"""Gives a model that exists only as Python code a graph, so that it can be frozen."""

import importlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _core
from ._errors import Error
from ._options import PathLike
from ._paths import expanded

__all__ = ["export"]


def __dir__() -> list[str]:
    return __all__


def export(model: Any, signatures: Mapping[str, Any], path: PathLike) -> None:
    """Trace a model into a new SavedModel, which `freeze` can give any of its run's weights without the code.

    Args:
        model: The Keras model or `tf.Module` that the run's checkpoints hold, at any place near their root.
        signatures: For each graph's name, a function and its inputs' `tf.TensorSpec`s; or a `tf.function` that has
            an input signature. A function that returns a dict names its outputs.

    Example:
        >>> features = tf.TensorSpec([None, None, 40], name="features")
        >>> tk.tensorflow.export(model, {"encoder": (model.encode, [features])}, "exported")
    """
    tf: Any = importlib.import_module("tensorflow")
    folder = Path(expanded(path)).absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Error(f"{path}: it exists\n  hint: export to a new or empty folder")
    functions = {
        name: tf.function(given[0]).get_concrete_function(*given[1]) if isinstance(given, tuple | list) else given
        for name, given in signatures.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        tf.saved_model.save(model, scratch, signatures=functions)
        files = [file.relative_to(scratch) for file in Path(scratch).rglob("*") if file.is_file()]
        # The graph comes last: a folder that has it is whole.
        for file in sorted(files, key=lambda file: file.name == "saved_model.pb"):
            _core.publish(os.fsencode(scratch / file), os.fsencode(folder / file))
