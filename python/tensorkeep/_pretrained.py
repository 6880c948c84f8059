"""Transformers' models, as networks with the inputs and outputs that Optimum's exports have."""

import contextlib
import inspect
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._errors import Error
from ._model import Arrays, Model, Port, gpu_number, named_arrays, runtime

#: The one tensor of the cache that the search sees: it says which earlier row each row goes on from.
_ROWS = "past_key_values.rows"
#: It masks frames in training, and published models lack it.
_NOT_NEEDED = ("masked_spec_embed",)
#: The parts of a model may share layers, and are run from several threads.
_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Without dropout and gradients. A model that is being trained gets its modes back."""
    with _ONE_AT_A_TIME, runtime("torch").no_grad():
        training = [inner for inner in module.modules() if inner.training]
        try:
            for inner in training:
                inner.training = False
            yield
        finally:
            for inner in training:
                inner.training = True


def _tensors_for(model: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: runtime("torch").tensor(np.asarray(array), device=model.device) for name, array in arrays.items()}
    return {name: one.to(model.dtype) if one.is_floating_point() else one for name, one in tensors.items()}


def _takes(module: Any, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


class _Forward(Model):
    """A whole model, or an encoder. With an `extractor`, it takes samples."""

    def __init__(self, model: Any, module: Any, main_input: str, extractor: Any) -> None:
        self._model, self._module, self._extractor = model, module, extractor
        masked = main_input == "input_ids" and _takes(module, "attention_mask")
        self.inputs = [Port(main_input), *([Port("attention_mask")] if masked else [])]

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        if self._extractor:
            (samples,) = inputs.values()
            inputs = self._extractor(samples[0], sampling_rate=self._extractor.sampling_rate, return_tensors="np")
        with evaluating(self._model):
            outputs = self._module(**_tensors_for(self._model, inputs), return_dict=True)
        wanted = [name for name in ("logits", "waveform", "last_hidden_state") if outputs.get(name) is not None]
        if not wanted:
            raise Error(f"{type(self._model).__name__} gives no logits")
        return named_arrays({wanted[0]: outputs[wanted[0]]})


def _distance(logits: Any, wanted: Any) -> float:
    return float(np.abs(logits - wanted).max() / np.ptp(wanted))


class _Search:
    """What a decoder keeps between the steps of one search: its cache, and the inputs that stay the same."""

    def __init__(self, model: Any, decoder: Any) -> None:
        self._model = model
        self._ids_name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        self._options = {"logits_to_keep": 1} if _takes(decoder, "logits_to_keep") else {}
        self._cache_name = "cache" if _takes(decoder, "cache") else "past_key_values"
        self._kept: dict[str, Any] = {}
        self._cache: Any = None
        #: Whether a step with the cache has been seen to give what one without it does.
        self._is_cache_sound = False

    def start(self, inputs: dict[str, Any]) -> Arrays:
        self._cache = None
        self._kept = {name: inputs.pop(name) for name in list(inputs) if name.startswith("encoder_")}
        self._kept["ids"] = inputs.pop("input_ids")
        return self._step(self._kept["ids"], inputs)

    def go_on(self, inputs: dict[str, Any]) -> Arrays:
        rows, newest = inputs.pop(_ROWS), inputs.pop("input_ids")
        if rows.tolist() != list(range(len(self._kept["ids"]))):
            self._kept = {name: tensor[rows] for name, tensor in self._kept.items()}
            if self._cache is not None:
                self._cache.reorder_cache(rows)
        self._kept["ids"] = runtime("torch").cat([self._kept["ids"], newest], 1)
        if self._cache is not None and self._is_cache_sound:
            return self._step(newest, inputs)
        cached = self._try_cache(newest, inputs) if self._cache is not None else None
        cache, self._cache = self._cache, None
        if "position_ids" in inputs:
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        outputs = self._step(self._kept["ids"], inputs)
        # Models such as Mamba want other inputs with their cache, and give wrong numbers without a word. They are given
        # all tokens at each step.
        rounding = 1e-3 if self._model.dtype.itemsize >= 4 else 0.05
        self._is_cache_sound = cached is not None and _distance(cached, outputs["logits"]) <= rounding
        self._cache = cache if self._is_cache_sound else None
        return outputs

    def _try_cache(self, newest: Any, inputs: dict[str, Any]) -> Any:
        try:
            return self._step(newest, dict(inputs))["logits"]
        except (RuntimeError, ValueError, TypeError):
            return None

    def _step(self, ids: Any, inputs: dict[str, Any]) -> Arrays:
        if "encoder_hidden_states" in self._kept:
            encoded = runtime("transformers.modeling_outputs").BaseModelOutput(self._kept["encoder_hidden_states"])
            inputs = {"encoder_outputs": encoded, "attention_mask": self._kept.get("encoder_attention_mask")}
        if self._cache is not None:
            inputs[self._cache_name] = self._cache
        with evaluating(self._model):
            outputs = self._model(**{self._ids_name: ids}, **inputs, **self._options, use_cache=True, return_dict=True)
        cache = outputs.get(self._cache_name)
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        return named_arrays({"logits": outputs["logits"][:, -1:], "present.rows": np.arange(len(ids))})


class _Step(Model):
    def __init__(self, model: Any, search: _Search, names: list[str]) -> None:
        self._model, self._search = model, search
        self.inputs = [Port(name) for name in names]

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        tensors = _tensors_for(self._model, inputs)
        return self._search.go_on(tensors) if _ROWS in tensors else self._search.start(tensors)


def parts_of(model: Any, extractor: Any = None) -> dict[str, Model]:
    """`model` may be wrapped by PEFT."""
    own = model.get_base_model() if hasattr(model, "peft_config") else model
    main_input = "input_values" if extractor else own.main_input_name
    if not own.can_generate() or type(own).__name__.endswith("ForCTC"):
        return {"whole": _Forward(model, model, main_input, extractor)}
    search = _Search(model, own)
    if not own.config.is_encoder_decoder:
        names = ["input_ids", "attention_mask", *(["position_ids"] if _takes(own, "position_ids") else [])]
        return {"decoder": _Step(model, search, names), "cached_decoder": _Step(model, search, [*names, _ROWS])}
    encoded = ["encoder_hidden_states", *(["encoder_attention_mask"] if main_input == "input_ids" else [])]
    return {
        "encoder": _Forward(model, own.get_encoder(), main_input, extractor),
        "decoder": _Step(model, search, ["input_ids", *encoded]),
        "cached_decoder": _Step(model, search, ["input_ids", _ROWS]),
    }


@contextlib.contextmanager
def _quietly(transformers: Any) -> Iterator[None]:
    """What matters in its report on loading is checked here."""
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def load(folder: bytes, extractor_folder: bytes, device: str, threads: int) -> dict[str, Model]:
    """No code that lies in the folder is run."""
    torch, transformers, path = runtime("torch"), runtime("transformers"), os.fsdecode(folder)
    gpu = gpu_number(device)
    if gpu is not None and gpu >= torch.cuda.device_count():
        raise Error(f"PyTorch sees no device {device}")
    if threads:
        torch.set_num_threads(threads)
    try:
        with _quietly(transformers):
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
            kind: Any = getattr(transformers, (config.architectures or ["none"])[0], None)
            if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
                raise Error(f"the architectures in its config.json, {config.architectures}, are not Transformers' own")
            model, report = kind.from_pretrained(path, config=config, output_loading_info=True)
            extractor = None
            if extractor_folder:
                extractor = transformers.AutoFeatureExtractor.from_pretrained(
                    os.fsdecode(extractor_folder), trust_remote_code=False
                )
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"Transformers cannot load it: {error}") from error
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith(_NOT_NEEDED)):
        raise Error(f"it lacks {len(missing)} of the weights of {kind.__name__}, such as {missing[0]}")
    return parts_of(model if gpu is None else model.to(f"cuda:{gpu}"), extractor)
