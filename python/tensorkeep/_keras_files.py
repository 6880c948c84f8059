"""Loading and saving whole Keras models."""

import contextlib
import gc
import importlib
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from . import _core
from ._checkpoint import Checkpoint, open
from ._errors import Error
from ._options import PathLike
from ._paths import encoded, expanded

#: Settings that Keras 2 wrote and Keras 3 refuses, with the value that means nothing; None if any value does.
_DROPPED = {"time_major": False, "implementation": None, "input_length": None, "fused": None, "ragged": False}
_DROPPED_BY_CLASS = {
    "Depthwise": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint", "filters"),
    "Separable": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "Transpose": ("groups",),
}


def clipped_relu(x: Any) -> Any:
    """DeepSpeech's activation: a ReLU that is capped at 20."""
    return _library_of(x).activations.relu(x, max_value=20.0)


def keras2_hard_sigmoid(x: Any) -> Any:
    """Keras 2's `hard_sigmoid`. Keras 3 gave that name to x / 6 + 0.5."""
    return sys.modules["keras"].ops.clip(0.2 * x + 0.5, 0.0, 1.0)


def _library_of(tensor: Any) -> Any:
    is_legacy = type(tensor).__module__.startswith("tf_keras") or "keras" not in sys.modules
    return sys.modules["tf_keras" if is_legacy else "keras"]


def _with_activations_by_name(config: dict[str, Any]) -> dict[str, Any]:
    """tf-keras writes a function of the user's into an .h5 file in a form that it does not read from one."""
    for name, value in config.items():
        if name.endswith("activation") and isinstance(value, dict) and value.get("class_name") == "function":
            config[name] = value["config"]
    return config


def _for_keras_3(node: Any, custom: Mapping[str, Any]) -> None:
    """Respell a Keras 2 architecture, in place, so that Keras 3 builds a model that computes the same."""
    if isinstance(node, dict) and node.get("class_name") == "Sequential" and isinstance(node["config"], list):
        node["config"] = {"layers": node["config"]}
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _for_keras_3(child, custom)
    if not isinstance(node, dict) or not isinstance(config := node.get("config"), dict) or "class_name" not in node:
        return
    kind = node["class_name"]
    # tf-keras's `to_json` adds these, and Keras 3 would then leave a Sequential model half built.
    for layer in config["layers"] if kind == "Sequential" else ():
        if str(layer.get("module")).startswith("keras"):
            for name in ("module", "registered_name", "build_config"):
                layer.pop(name, None)
    for name in list(config):
        is_neutral = name in _DROPPED and _DROPPED[name] in (None, config[name])
        if is_neutral or any(part in kind and name in names for part, names in _DROPPED_BY_CLASS.items()):
            del config[name]
        elif name.endswith("activation") and config[name] in ("hard_sigmoid", *custom):
            function = config[name] if config[name] in custom else "keras2_hard_sigmoid"
            config[name] = {
                "module": "builtins",
                "class_name": "function",
                "config": function,
                "registered_name": function,
            }
        elif name.endswith("_initializer") and isinstance(config[name], dict):
            config[name]["config"].pop("dtype", None)
    if kind in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)
    if kind == "BatchNormalization" and isinstance(config.get("axis"), list):
        (config["axis"],) = config["axis"]
    if kind == "Model":
        node["class_name"] = "Functional"
    # Keras 3 misreads an input shape that is given on any other layer than an InputLayer.
    layers = [layer for layer in config.get("layers", ()) if layer["class_name"] != "InputLayer"]
    shapes = [layer["config"].pop("batch_input_shape", None) for layer in layers]
    if kind == "Sequential" and layers and shapes[0] and layers[0] is config["layers"][0]:
        config["layers"].insert(0, {"class_name": "InputLayer", "config": {"batch_input_shape": shapes[0]}})


def _rename_initialisers(path: str) -> None:
    """Early Keras 3 saved the orthogonal initialiser under a name that later ones refuse."""
    old, new = b'"OrthogonalInitializer"', b'"Orthogonal"'
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if old in archive.read("config.json")}
    if members:
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content.replace(old, new) if name == "config.json" else content)


def _files_by_name(checkpoint: Checkpoint) -> bool:
    """Whether the weights are filed as Keras 1 and 2 did it, rather than by position."""
    return not any("/vars/" in name for name in checkpoint)


@contextlib.contextmanager
def temporary_copy(checkpoint: Checkpoint, *, weights_only: bool) -> Iterator[str]:
    """The checkpoint, verified, in a file whose name makes Keras read it the right way."""
    suffix = ".h5" if _files_by_name(checkpoint) else ".weights.h5" if weights_only else ".keras"
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model" + suffix)
        _core.save(checkpoint._core, os.fsencode(path), {"quiet": True})
        yield path


def load(
    path: PathLike,
    weights: PathLike | None = None,
    *,
    custom_objects: Mapping[str, Any] | None = None,
    trim_ctc: bool = False,
    cut_at: str | None = None,
    allow_lambda: bool = False,
    library: Literal["keras", "tf_keras"] = "keras",
) -> Any:
    """Load a model from Keras 2 or 3, uncompiled. `clipped_relu` is known, and `hard_sigmoid` keeps its meaning.

    Args:
        path: A whole model; an architecture's JSON file with its weights beside it, or a folder with those two; or a
            run of `Checkpoint`, or one of its steps.
        weights: The weights, if they are elsewhere.
        trim_ctc: Leave out the CTC loss head and its label inputs. With `cut_at`, all after that layer.
        allow_lambda: Let Keras run the code that the file's Lambda layers hold. Only for files that you trust.
    """
    edits = {"architecture": path if weights else None, "trim_ctc": trim_ctc, "cut_at": cut_at}
    checkpoint = Checkpoint(_core.restructure(_core.as_keras_model(open(weights or path)._core), edits))
    facts = _core.info(checkpoint._core)
    if "layers" not in facts:
        raise Error(f"{checkpoint.path}: not a Keras model with its architecture")
    if facts["description"] == "Keras weights":
        raise Error(f"{checkpoint.path}: holds only weights\n  hint: load(architecture, weights) takes both files")
    if facts["lambda_layers"] and not allow_lambda:
        raise Error(
            f"{checkpoint.path}: the Lambda layer {facts['lambda_layers'][0]!r} holds code, which loading would run\n"
            "  hint: leave it out with trim_ctc=True or cut_at=, or pass allow_lambda=True if you trust the file"
        )
    version = facts.get("keras_version", "1" if _files_by_name(checkpoint) else "3")
    if version.startswith("1"):
        raise Error(
            f"{checkpoint.path}: a Keras 1 model, which no current Keras builds\n  hint: tk.load gives its weights"
        )
    is_keras_2 = version.startswith("2")
    keras = importlib.import_module("tf_keras" if is_keras_2 and not _files_by_name(checkpoint) else library)
    known = {"clipped_relu": clipped_relu, "keras2_hard_sigmoid": keras2_hard_sigmoid, **(custom_objects or {})}
    whole = Checkpoint(_core.restructure(checkpoint._core, {"model_only": True}))
    with temporary_copy(whole, weights_only=False) as copy:
        if is_keras_2 and copy.endswith(".h5"):
            with importlib.import_module("h5py").File(copy, "r+") as file:
                architecture = json.loads(file.attrs["model_config"], object_hook=_with_activations_by_name)
                if keras.__name__ == "keras":
                    _for_keras_3(architecture, known)
                file.attrs["model_config"] = json.dumps(architecture)
        elif copy.endswith(".keras") and not is_keras_2:
            _rename_initialisers(copy)
        # Wrappers such as Bidirectional rebuild their layers, and see only the objects of a scope.
        with keras.utils.custom_object_scope(known):
            return keras.models.load_model(copy, custom_objects=known, compile=False, safe_mode=not allow_lambda)


def write(model: Any, path: PathLike) -> None:
    """What `model.save` or `save_weights` writes for that name, but atomically and durably."""
    folder, name = os.path.split(os.path.abspath(expanded(path)))
    is_local = not _core.is_url(os.fspath(path))
    if is_local:
        os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder if is_local else None, prefix=".", suffix=".tk-partial") as scratch:
        draft = os.path.join(scratch, name)
        (model.save_weights if name.endswith(".weights.h5") else model.save)(draft)
        _core.publish(os.fsencode(draft), encoded(path))


def remove(path: str) -> None:
    _core.remove_file(os.fsencode(path))


def save(model: Any, folder: PathLike, name: str = "model") -> None:
    """Write the architecture, the weights and the combined file, each atomically and durably.

    From Keras 3 they are `model.json`, `model.weights.h5` and `model.keras`; from tf-keras, `model.json`,
    `model_weights.h5` and `model.h5`.
    """
    is_legacy = type(model).save.__module__.startswith("tf_keras")
    whole = os.path.join(folder, name + (".h5" if is_legacy else ".keras"))
    write(model, whole)
    _core.save(open(whole)._core, encoded(os.path.join(folder, name + ".json")), {"force": True, "quiet": True})


def reset() -> None:
    """Clear Keras's session, and let TensorFlow take GPU memory as it needs it, rather than all at once."""
    libraries = [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]
    for library in libraries or [importlib.import_module("keras")]:
        library.backend.clear_session()
    gc.collect()
    if tensorflow := sys.modules.get("tensorflow"):
        settings = tensorflow.config.experimental
        for gpu in tensorflow.config.list_physical_devices("GPU"):
            if not settings.get_memory_growth(gpu):
                settings.set_memory_growth(gpu, True)
