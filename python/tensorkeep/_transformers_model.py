"""A Trainer's model in a run, under the names that `from_pretrained` wants."""

import functools
import importlib
import json
import warnings
import zlib
from collections.abc import Collection
from typing import Any

from . import _core, _sharding, _subclasses
from ._checkpoint import Checkpoint
from ._errors import MismatchError
from ._loaded import is_instance
from ._restore import restore

#: The live adapter's own parameters and the base's buffers. Those that "model" also names share its bytes.
_LIVE = "adapted"
#: Weights of the base that are trained beside the adapter. An export puts them into its file.
_UNFROZEN = "unfrozen"
#: What changes outside the model: a loss's own parameters, and a reference model that follows it.
_OUTSIDE = "outside_model"

ROLES = {"model": "model", _UNFROZEN: "model", _LIVE: "other", _OUTSIDE: "other"}

#: In a step's metadata, where `merge` reads it too: the adapter's scale, and samples of the weights that are not saved.
_BASE_RECORD = "tensorkeep.base"
_SAMPLED_WEIGHTS = 48
_SAMPLED_ELEMENTS = 16


def is_pretrained(model: Any) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def outer_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def bare_model(trainer: Any) -> Any:
    """Of a wrapper that saves itself and adds no weights, the model inside."""
    outer = outer_model(trainer)
    if is_pretrained(outer) or is_peft(outer) or not hasattr(outer, "save_pretrained") or trainer.is_fsdp_enabled:
        return outer
    inner = next(filter(is_pretrained, outer.modules()), outer)
    return inner if len(inner.state_dict()) == len(outer.state_dict()) else outer


def is_peft(model: Any) -> bool:
    return is_instance(model, "peft", "PeftModel")


def is_adapted(model: Any) -> bool:
    """Of an adapted model, as in the Trainer's own checkpoints, the frozen base is left out."""
    return is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def adapter_name(model: Any) -> str:
    return str(model.active_adapters[0] if is_peft(model) else model.active_adapters()[0])


def _live_parts(model: Any, adapter: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An adapter may hold tensors of the base too: biases, and embeddings that were resized."""
    marks = {*model.peft_config, "prompt_encoder"}
    parts: dict[str, dict[str, Any]] = {_LIVE: {}, _UNFROZEN: {}}
    buffers = {name for name, _ in model.named_buffers()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not marks.isdisjoint(name.split(".")) or name in buffers or name in adapter:
            parts[_LIVE][name] = tensor
        elif getattr(tensor, "requires_grad", False):
            parts[_UNFROZEN][name] = tensor
    return {key: part for key, part in parts.items() if part}


def _scale_of(model: Any) -> dict[str, Any]:
    config = model.peft_config[adapter_name(model)]
    return {name: getattr(config, name, None) for name in ("lora_alpha", "use_rslora")}


def _holds_plain_floats(weight: Any) -> bool:
    if _sharding.is_sharded(weight) or _subclasses.is_composite(weight) or weight.is_meta:
        return False
    is_in_codes = hasattr(weight, "quant_state") or not weight.is_floating_point() or weight.element_size() == 1
    return not is_in_codes and weight.ndim > 0 and weight.numel() > 0


def _sample_of(weight: Any) -> dict[str, Any]:
    start = weight.detach()[(0,) * (weight.ndim - 1)][:_SAMPLED_ELEMENTS]
    return {"shape": list(weight.shape), "start": [float(f"{value:.5g}") for value in start.tolist()]}


class ModelState:
    def __init__(self, trainer: Any, may_differ: Collection[str]) -> None:
        self._trainer, self._may_differ = trainer, may_differ
        self._saves_embeddings: bool | str = "auto"

    def _model(self) -> Any:
        return self._trainer.model if _sharding.has_fsdp1(self._trainer.model) else bare_model(self._trainer)

    def _frozen_weights(self) -> dict[str, Any]:
        """By the base's own names. A module of which a copy is trained takes no part, and may be random."""
        saved = {name for part in self._live_weights().values() for name in part}
        return {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): weight
            for name, weight in self._model().named_parameters()
            if name not in saved and ".original_module." not in name and _holds_plain_floats(weight)
        }

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        if not is_adapted(self._model()):
            return {}
        frozen = self._frozen_weights()
        # This order spreads them over the blocks and the kinds of layer.
        names = sorted(frozen, key=lambda name: zlib.crc32(name.encode()))[:_SAMPLED_WEIGHTS]
        record = {"scale": _scale_of(self._model()), "weights": {name: _sample_of(frozen[name]) for name in names}}
        return {_BASE_RECORD: json.dumps(record, separators=(",", ":"))}

    def _live_weights(self) -> dict[str, Any]:
        model = self._model()
        return _live_parts(model, self._adapter_of(model)) if is_adapted(model) else {"model": model}

    def _outside(self) -> dict[str, Any]:
        trainer = self._trainer
        known = {id(one) for model in (trainer.model, trainer.model_wrapped) for one in model.parameters()}
        trained = [one for group in trainer.optimizer.param_groups for one in group["params"] if id(one) not in known]
        parts = {"parameters": trained} if trained else {}
        if getattr(trainer.args, "sync_ref_model", False):
            parts["reference"] = trainer.ref_model
        return {_OUTSIDE: parts} if parts else {}

    def to_restore(self) -> dict[str, Any]:
        return self._live_weights() | self._outside()

    def require_same_base(self, checkpoint: Checkpoint) -> None:
        if _BASE_RECORD not in checkpoint.metadata or not is_adapted(self._model()):
            return
        record = json.loads(checkpoint.metadata[_BASE_RECORD])
        for name, value in _scale_of(self._model()).items():
            if value != record["scale"][name] and name not in self._may_differ:
                raise MismatchError(
                    f"{checkpoint.path}: its adapter was trained with {name}={record['scale'][name]}, not {value}\n"
                    f"  hint: set that again; or, to go on all the same, give attach() may_differ='{name}'"
                )
        frozen = {} if "base" in self._may_differ else self._frozen_weights()
        for name, then in record["weights"].items():
            if name not in frozen or list(frozen[name].shape) != then["shape"]:
                continue
            if not _core.may_be_one_weight(then["start"], _sample_of(frozen[name])["start"], frozen[name].ndim > 1):
                raise MismatchError(
                    f"{checkpoint.path}: its adapter was trained with another base, as {name} differs\n"
                    "  hint: load that base, with the same seed if it has new layers; or, to go on with this one, "
                    "give attach() may_differ='base'"
                )

    def to_save(self) -> dict[str, Any]:
        return self._weights_to_save() | self._outside()

    def _weights_to_save(self) -> dict[str, Any]:
        model = self._model()
        if is_adapted(model):
            adapter, prefix = self._adapter_of(model), "" if is_peft(model) else "base_model.model."
            as_file = {prefix + key: one for key, one in adapter.items()}
            return {"model": as_file, **_live_parts(model, adapter)}
        copies = getattr(model, "all_tied_weights_keys", None)
        if not copies or _sharding.has_fsdp1(model):
            return {"model": model}
        # Loading ties them again.
        weights = model.state_dict(keep_vars=True)
        return {"model": {name: one for name, one in weights.items() if weights.get(copies.get(name)) is not one}}

    def _adapter_of(self, model: Any) -> dict[str, Any]:
        name = adapter_name(model)
        peft = importlib.import_module("peft")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            adapter = peft.get_peft_model_state_dict(
                model, adapter_name=name, save_embedding_layers=self._saves_embeddings
            )
        if self._saves_embeddings == "auto":
            # To decide that, PEFT may ask the Hub, which it need not do again.
            without = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            self._saves_embeddings = len(adapter) > len(without)
        return dict(adapter)

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        """Also from a step that has kept only its model, of which an adapter's live names have gone."""
        live, tree = self._live_weights(), checkpoint.tree
        if _LIVE not in live or set(tree.get(_LIVE, ())) == set(live[_LIVE]):
            restore(live, checkpoint, generators=False)
            return
        model = bare_model(self._trainer)
        adapter = checkpoint.load("torch")["model"]
        if not is_peft(model):
            adapter = {key.removeprefix("base_model.model."): one for key, one in adapter.items()}
        name = adapter_name(model)
        importlib.import_module("peft").set_peft_model_state_dict(model, adapter, name)
        if _UNFROZEN in live:
            restore({_UNFROZEN: live[_UNFROZEN]}, checkpoint, generators=False)
