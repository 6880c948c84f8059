"""Hands a model to the library's searches: a path, or objects that are loaded already."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _pretrained
from ._loaded import is_instance
from ._model import Arrays, Model
from ._models import load_model
from ._options import PathLike
from ._paths import expanded

#: A path; a module or a function; or a dict of those named "encoder", "decoder", "ctc" and "joiner".
ModelLike = PathLike | Callable[..., Any] | Mapping[str, Callable[..., Any]]

_OWN_FEATURES = ("Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor")


class _Evaluated(Model):
    """A PyTorch module, without its dropout."""

    def __init__(self, module: Any) -> None:
        self._module, self._model = module, load_model(module)
        self.inputs, self.metadata = self._model.inputs, self._model.metadata

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        with _pretrained.evaluating(self._module):
            return self._model(inputs)


def _network(given: Any) -> Model:
    is_keras = is_instance(given, "keras.layers", "Layer")
    return _Evaluated(given) if is_instance(given, "torch.nn", "Module") and not is_keras else load_model(given)


def _is_pretrained(model: Any) -> bool:
    return is_instance(model, "transformers", "PreTrainedModel") or is_instance(model, "peft", "PeftModel")


@contextlib.contextmanager
def networks_of(model: Any, processor: Any, options: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Model]]]:
    """A path, and the networks that are loaded. With those, the path is a folder of side files, or empty."""
    if processor is not None and not _is_pretrained(model):
        raise ValueError("a processor or a tokenizer object goes with a model of Transformers that is loaded already")
    if isinstance(model, str | os.PathLike):
        yield expanded(model), {}
        return
    if given := [name for name in ("device", "threads", "signature", "outputs") if options.get(name)]:
        raise ValueError(f"a model that is loaded already runs as it is, and takes no {given[0]}=")
    if not _is_pretrained(model):
        parts = model if isinstance(model, Mapping) else {"whole": model}
        yield "", {name: _network(part) for name, part in parts.items()}
        return
    if processor is None:
        raise ValueError("a model of Transformers needs its processor= or tokenizer=")
    extractor = getattr(processor, "feature_extractor", None)
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        model.config.to_json_file(os.path.join(folder, "config.json"), use_diff=False)
        if getattr(model, "generation_config", None):
            model.generation_config.to_json_file(os.path.join(folder, "generation_config.json"))
        yield folder, _pretrained.parts_of(model, None if type(extractor).__name__ in _OWN_FEATURES else extractor)
