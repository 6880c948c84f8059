"""Records how Keras would file a model, so that a run of its variables can be written as that model."""

import importlib
import json
import sys
from typing import Any

from . import _keras_state
from ._loaded import is_instance


def metadata_for(model: Any, place: str) -> dict[str, str]:
    """Nothing for a model that is more than its architecture and variables, or that Keras itself could not save."""
    is_legacy = is_instance(model, "tf_keras", "Model")
    if not is_legacy and not is_instance(model, "keras", "Model"):
        return {}
    if any(hasattr(layer, "save_assets") for layer in model._flatten_layers()):
        return {}
    keras = sys.modules["tf_keras" if is_legacy else "keras"]
    names = {id(variable): f"{place}/{name}" for name, variable in (_keras_state.variables_of(model) or {}).items()}
    try:
        config = json.loads(model.to_json()) if is_legacy else keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        groups = {
            path: {key: names[id(variable)] for key, variable in members.items()}
            for path, members in (_filed_by_name(model) if is_legacy else _filed_by_position(model)).items()
        }
        return {"tensorkeep.keras": json.dumps({"config": config, "version": keras.__version__, "groups": groups})}
    except Exception:
        # It takes the model's own code and Keras's private functions, and no training may fail for want of it.
        return {}


def _filed_by_name(model: Any) -> dict[str, dict[str, Any]]:
    groups = {}
    for layer in model.layers:
        weights = layer.trainable_weights + layer.non_trainable_weights
        groups[layer.name] = {weight.name: weight for weight in weights}
        if len(groups[layer.name]) < len(weights):
            raise ValueError(f"two weights of {layer.name} have one name")
    if model._trainable_weights or model._non_trainable_weights:
        raise ValueError("the model has weights outside its layers")
    return groups


def _filed_by_position(model: Any) -> dict[str, dict[str, Any]]:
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
