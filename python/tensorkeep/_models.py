"""Loads a model into the runtime that it needs."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _core, _keras_files, _keras_state, _state
from ._checkpoint import Checkpoint, open
from ._errors import Error, install_hint
from ._model import Arrays, Model, Port, gpu_number, named_arrays, runtime, shape_of
from ._options import PathLike
from ._paths import encoded, expanded
from ._tensorflow_model import TensorFlowModel

_ONNX_DTYPES = {"float": "float32", "double": "float64"}


class _OnnxModel(Model):
    is_thread_safe = True

    def __init__(self, path: str, device: str, threads: int, outputs: Sequence[str]) -> None:
        onnx = runtime("onnxruntime")
        options = onnx.SessionOptions()
        options.intra_op_num_threads = threads
        # Between runs, the cores are the search's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        gpu = gpu_number(device)
        if gpu is not None and "CUDAExecutionProvider" not in onnx.get_available_providers():
            raise Error(f"ONNX Runtime sees no device {device}" + install_hint("onnxruntime-gpu"))
        provider = "CPUExecutionProvider" if gpu is None else ("CUDAExecutionProvider", {"device_id": gpu})
        self._session = onnx.InferenceSession(path, options, providers=[provider])
        self._outputs = list(outputs) or [output.name for output in self._session.get_outputs()]
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        types = {one.name: one.type.removeprefix("tensor(").removesuffix(")") for one in self._session.get_inputs()}
        # An empty shape is a scalar's, and also one of unknown rank.
        self.inputs = [
            Port(one.name, _ONNX_DTYPES.get(types[one.name], types[one.name]), shape_of(one.shape) or None)
            for one in self._session.get_inputs()
        ]

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        for name, array in feeds.items():
            if array.dtype == object:
                feeds[name] = np.vectorize(os.fsdecode, [object])(array)
        return named_arrays(self._session.run(self._outputs, feeds), self._outputs)


class _KerasModel(Model):
    def __init__(self, model: Any, device: str) -> None:
        self._model, self._device = model, _keras_device(device)
        symbols = getattr(model, "inputs", None) or []
        self.inputs = [
            Port(one.name, getattr(one.dtype, "name", one.dtype), shape_of(list(one.shape))) for one in symbols
        ] or [Port("input")]

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        with runtime("keras").device(self._device):
            given = [runtime("keras").ops.convert_to_tensor(inputs[port.name]) for port in self.inputs]
            outputs = self._model(given if len(given) > 1 else given[0], training=False)
        return named_arrays(outputs, getattr(self._model, "output_names", None) or ())


def _keras_device(device: str) -> str:
    if (gpu := gpu_number(device)) is None:
        return "cpu:0"
    keras = runtime("keras")
    if keras.backend.backend() == "tensorflow" and gpu >= len(
        runtime("tensorflow").config.list_physical_devices("GPU")
    ):
        raise Error(f"TensorFlow sees no device {device}")
    return f"gpu:{gpu}"


def _limit_keras_threads(threads: int) -> None:
    backend = runtime("keras").backend.backend()
    if backend == "tensorflow":
        runtime("tensorflow").config.threading.set_intra_op_parallelism_threads(threads)
    elif backend == "torch":
        runtime("torch").set_num_threads(threads)
    else:
        raise Error(f"Keras on {backend} has no setting for the number of threads")


class _CallableModel(Model):
    def __init__(self, function: Callable[..., Any], inputs: Sequence[str]) -> None:
        self._function = function
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.inputs = [Port(name) for name in inputs or needed or ["input"]]
        if hasattr(function, "context_size"):
            self.metadata = {"context_size": str(function.context_size)}

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        given = [inputs[port.name] for port in self.inputs]
        if not _state.is_model(self._function):
            return named_arrays(self._function(*given))
        torch, module = runtime("torch"), self._function
        device = next((parameter.device for parameter in module.parameters()), None)  # type: ignore[attr-defined]
        with torch.no_grad():
            return named_arrays(module(*(torch.as_tensor(np.array(value), device=device) for value in given)))


def load_model(
    source: PathLike | Callable[..., Any],
    *,
    device: str = "cpu",
    threads: int = 0,
    signature: str = "",
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Model:
    """A model to call with a dict of arrays. Unlike `open`, this runs what the file describes.

    Args:
        source: An ONNX file, a Keras file, or whatever `freeze` takes or writes; or a Keras model, a PyTorch module
            or any function of arrays, which is called as it is.
        device: "cpu", "cuda" or "cuda:N". One that is not there is an error.
        threads: 0 leaves it to the runtime.
        inputs: The tensors to feed in a TensorFlow graph, or the names of a function's arguments.
        outputs: The tensors to fetch from a TensorFlow or ONNX graph.

    Example:
        >>> tk.load_model("encoder.pb")({"features": features})
    """
    if isinstance(source, Model):
        return source
    if callable(source):
        return _KerasModel(source, device) if _keras_state.is_layer(source) else _CallableModel(source, inputs)
    path = expanded(source)
    is_onnx = path.lower().endswith((".onnx", ".ort"))
    kind = "onnx" if is_onnx else Checkpoint(_core.as_keras_model(open(path)._core)).format
    if kind in ("tf", "graph"):
        return TensorFlowModel(
            path, "", device=device, threads=threads, signature=signature, inputs=inputs, outputs=outputs
        )
    if kind not in ("onnx", "keras"):
        hint = '\n  hint: export it with NeMo\'s model.export("model.onnx"), into its folder' if kind == "nemo" else ""
        raise Error(f"{path}: a {kind} file holds weights, but no network that can be run{hint}")
    if signature or inputs or (outputs and not is_onnx):
        raise Error(f"{path}: only in a TensorFlow graph can a signature or other ends be chosen")
    if is_onnx:
        return _OnnxModel(path, device, threads, outputs)
    runtime("keras")
    if threads:
        _limit_keras_threads(threads)
    return _KerasModel(_keras_files.load(path), device)


def load_for_core(path: bytes, checkpoint: bytes, without_rewrites: bool, **options: Any) -> Model:
    if checkpoint or without_rewrites:
        return TensorFlowModel(os.fsdecode(path), os.fsdecode(checkpoint), without_rewrites=without_rewrites, **options)
    return load_model(os.fsdecode(path), **options)


def forward(model: PathLike | Callable[..., Any], inputs: PathLike, output: PathLike, *, force: bool = False) -> None:
    """One forward pass from a file of arrays to another, as `tensorkeep run` makes. `model` is as for `load_model`."""
    _core.forward(load_model(model), encoded(inputs), encoded(output), {"force": force})
