"""Records how Keras 3 would file a model, so that a run of its variables can be written as that model."""

import importlib
import json
import sys
from typing import Any

from . import _keras_state
from ._loaded import is_instance


def metadata_for(model: Any, place: str) -> dict[str, str]:
    """Nothing for a model that is more than its architecture and variables, or that Keras itself could not save."""
    if not is_instance(model, "keras", "Model") or any(
        hasattr(layer, "save_assets") for layer in model._flatten_layers()
    ):
        return {}
    keras = sys.modules["keras"]
    names = {id(variable): f"{place}/{name}" for name, variable in (_keras_state.variables_of(model) or {}).items()}
    try:
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        groups = {
            path: {key: names[id(variable)] for key, variable in members.items()}
            for path, members in _filed(model).items()
        }
        return {"tensorkeep.keras": json.dumps({"config": config, "version": keras.__version__, "groups": groups})}
    except Exception:
        # It takes the model's own code and Keras's private functions, and no training may fail for want of it.
        return {}


def _filed(model: Any) -> dict[str, dict[str, Any]]:
    saving = importlib.import_module("keras.src.saving.saving_lib")
    groups: dict[str, dict[str, Any]] = {}

    class Recorder(saving.H5IOStore):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return groups.setdefault(f"{path}/vars".lstrip("/"), {})

    for_training = [getattr(model, "optimizer", None), *model._metrics, *model.metrics]
    saving._save_state(model, Recorder(), None, "", {id(part) for part in for_training})
    return groups
