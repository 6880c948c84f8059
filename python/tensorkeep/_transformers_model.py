"""A Trainer's model in a run, under the names that `from_pretrained` wants."""

import functools
import importlib
import json
import warnings
import zlib
from collections.abc import Collection
from typing import Any

from . import _core, _sharding, _subclasses, _transformers_base
from ._checkpoint import Checkpoint
from ._errors import MismatchError, warn
from ._loaded import is_instance
from ._restore import restore

#: The live adapter's own parameters and the base's other buffers. Those that "model" also names share its bytes.
_LIVE = "adapted"
#: What the base's files cannot give back: weights that are trained beside the adapter, running statistics, and new
#: weights, which those files lack. An export puts them into the adapter's file.
_UNFROZEN = "unfrozen"
#: What changes outside the model: a loss's own parameters, and a reference model that follows it.
_OUTSIDE = "outside_model"

ROLES = {"model": "model", _UNFROZEN: "model", _LIVE: "other", _OUTSIDE: "other"}

#: In a step's metadata, where `merge` reads it too: the adapter's scale, samples of the weights that are not saved, the
#: names of the new ones, and the settings that the training has changed.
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


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def adapter_name(model: Any) -> str:
    return str(model.active_adapters[0] if is_peft(model) else model.active_adapters()[0])


def _name_in_base(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _is_of_adapter(model: Any, name: str) -> bool:
    return not {*model.peft_config, "prompt_encoder"}.isdisjoint(name.split("."))


def _tensors_of_base(model: Any) -> dict[str, Any]:
    """A module of which a copy is trained takes no part, and may be random."""
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not _is_of_adapter(model, name) and ".original_module." not in name
    }


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_statistic(name: str) -> bool:
    """Training changes these buffers even in a frozen layer."""
    leaf = name.rpartition(".")[2]
    return leaf.startswith("running_") or leaf == "num_batches_tracked"


def _was_loaded(weight: Any) -> bool:
    """`from_pretrained` flags what it has read, so as to initialise only the rest."""
    return bool(getattr(weight, "_is_hf_initialized", False))


def _new_weights_in(module: Any, is_from_files: bool) -> list[Any]:
    """A model of which nothing was loaded, such as one built from a configuration, has no files to lack them."""
    if is_pretrained(module):
        is_from_files = any(map(_was_loaded, module.parameters()))
    new = []
    if is_from_files:
        # A quantiser may drop the flag.
        new = [one for one in module.parameters(recurse=False) if not _was_loaded(one) and _holds_plain_floats(one)]
    for child in module.children():
        new += _new_weights_in(child, is_from_files)
    return new


def _new_names(model: Any) -> set[str]:
    """The base's own names for the weights that its files lack, and for the statistics of those layers."""
    new = {id(weight) for weight in _new_weights_in(model, any(map(_was_loaded, model.parameters())))}
    tensors = _tensors_of_base(model)
    names = {name for name, tensor in tensors.items() if id(tensor) in new}
    layers = set(map(_layer_of, names))
    names |= {name for name in tensors if _is_statistic(name) and _layer_of(name) in layers}
    return set(map(_name_in_base, names))


def _live_parts(model: Any, adapter: dict[str, Any], untrained: Collection[str]) -> dict[str, dict[str, Any]]:
    """An adapter may hold tensors of the base too: biases, and embeddings that were resized.

    `untrained` names what counts as unfrozen although it has no gradient.
    """
    parts: dict[str, dict[str, Any]] = {_LIVE: {}, _UNFROZEN: {}}
    buffers = {name for name, _ in model.named_buffers()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if _is_of_adapter(model, name) or name in adapter:
            parts[_LIVE][name] = tensor
        elif name in untrained:
            parts[_UNFROZEN][name] = tensor
        elif name in buffers:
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
    return not is_in_codes and weight.numel() > 0


def _sample_of(weight: Any) -> dict[str, Any]:
    start = weight.detach()[(0,) * (weight.ndim - 1)][:_SAMPLED_ELEMENTS]
    return {"shape": list(weight.shape), "start": [float(f"{value:.5g}") for value in start.tolist()]}


class ModelState:
    def __init__(self, trainer: Any, may_differ: Collection[str]) -> None:
        self._trainer, self._may_differ = trainer, may_differ
        self._saves_embeddings: bool | str = "auto"
        #: Weights of the base that came from a step, and so differ from its files even if they are frozen now.
        self._restored: set[str] = set()
        # Sharding replaces the parameters, so their flags are read before it.
        self._new = _new_names(self._model()) if is_adapted(self._model()) else set()
        if trainer.is_fsdp_enabled and is_adapted(self._model()):
            # The first rank may be the only one to have read the files.
            self._new = importlib.import_module("accelerate.utils").broadcast_object_list([self._new])[0]

    def _model(self) -> Any:
        return self._trainer.model if _sharding.has_fsdp1(self._trainer.model) else bare_model(self._trainer)

    def _untrained_to_save(self) -> set[str]:
        model = self._model()
        # DETR's layers of this kind keep the base's statistics.
        fixed = {name for name, layer in model.named_modules() if "FrozenBatchNorm" in type(layer).__name__}
        names = _tensors_of_base(model)
        changing = {name for name in names if _is_statistic(name) and _layer_of(name) not in fixed}
        new = {name for name in names if _name_in_base(name) in self._new}
        return changing | new | self._restored

    def _frozen_weights(self, saved_parts: dict[str, Any]) -> dict[str, Any]:
        """Those that can be sampled and are not saved, by the base's own names."""
        model = self._model()
        unsaved = set(_tensors_of_base(model)).difference(*saved_parts.values())
        return {
            _name_in_base(name): weight
            for name, weight in model.named_parameters()
            if name in unsaved and weight.ndim > 0 and _holds_plain_floats(weight)
        }

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        model = self._model()
        if not is_adapted(model):
            return {}
        frozen = self._frozen_weights(_live_parts(model, self._adapter_of(model), self._untrained_to_save()))
        # This order spreads them over the blocks and the kinds of layer.
        names = sorted(frozen, key=lambda name: zlib.crc32(name.encode()))[:_SAMPLED_WEIGHTS]
        samples = {name: _sample_of(frozen[name]) for name in names}
        record = {"scale": _scale_of(model), "weights": samples, "new": sorted(self._new)}
        if is_pretrained(base := base_of(bare_model(self._trainer))):
            record["settings"] = _transformers_base.changed_settings(base)
        return {_BASE_RECORD: json.dumps(record, separators=(",", ":"))}

    def _live_weights(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """In the parts that the step has them in."""
        model = self._model()
        if not is_adapted(model):
            return {"model": model}
        return _live_parts(model, self._adapter_of(model), checkpoint.tree.get(_UNFROZEN, ()))

    def _outside(self) -> dict[str, Any]:
        trainer = self._trainer
        known = {id(one) for model in (trainer.model, trainer.model_wrapped) for one in model.parameters()}
        trained = [one for group in trainer.optimizer.param_groups for one in group["params"] if id(one) not in known]
        parts = {"parameters": trained} if trained else {}
        if getattr(trainer.args, "sync_ref_model", False):
            parts["reference"] = trainer.ref_model
        return {_OUTSIDE: parts} if parts else {}

    def to_restore(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return self._live_weights(checkpoint) | self._outside()

    def take_over_new_weights(self, checkpoint: Checkpoint) -> None:
        """Those of the step stay in later ones, even if this model has lost its flags, as a copy does."""
        if not is_adapted(self._model()):
            return
        held = {_name_in_base(name) for part in self._live_weights(checkpoint).values() for name in part}
        if lacking := sorted(self._new - held):
            warn(
                f"{lacking[0]} is neither in step {checkpoint.step} nor in the base's files, "
                "so it is as it was in training only if the seed is the same"
            )
        self._restored.update(checkpoint.tree.get(_UNFROZEN, ()))
        self._new.update(json.loads(checkpoint.metadata.get(_BASE_RECORD, "{}")).get("new", ()))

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
        frozen = {} if "base" in self._may_differ else self._frozen_weights(self._live_weights(checkpoint))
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
            return {"model": as_file, **_live_parts(model, adapter, self._untrained_to_save())}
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
        live, tree = self._live_weights(checkpoint), checkpoint.tree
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
