"""A Trainer's model in a run: under the names, and with the files, that `from_pretrained` wants."""

import copy
import importlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

from . import _sharding
from ._checkpoint import Checkpoint
from ._loaded import is_instance
from ._restore import restore

#: The live adapter's own parameters and the base's buffers. Those that "model" also names share its bytes.
_LIVE = "adapted"
#: Weights of the base that are trained beside the adapter, and so are a model of their own.
_UNFROZEN = "unfrozen"

ROLES = {"model": "model", _UNFROZEN: "model", _LIVE: "other"}


def bare_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _is_peft(model: Any) -> bool:
    return is_instance(model, "peft", "PeftModel")


def _is_adapted(model: Any) -> bool:
    """Of an adapted model, as in the Trainer's own checkpoints, the frozen base is left out."""
    return _is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def _adapter_name(model: Any) -> str:
    return str(model.active_adapters[0] if _is_peft(model) else model.active_adapters()[0])


def _live_parts(model: Any) -> dict[str, dict[str, Any]]:
    marks = {*model.peft_config, "prompt_encoder"}
    parts: dict[str, dict[str, Any]] = {_LIVE: {}, _UNFROZEN: {}}
    buffers = {name for name, _ in model.named_buffers()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not marks.isdisjoint(name.split(".")) or name in buffers:
            parts[_LIVE][name] = tensor
        elif getattr(tensor, "requires_grad", False):
            parts[_UNFROZEN][name] = tensor
    return {key: part for key, part in parts.items() if part}


class ModelState:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._saves_embeddings: bool | str = "auto"

    def _model(self) -> Any:
        return self._trainer.model if _sharding.has_fsdp1(self._trainer.model) else bare_model(self._trainer)

    def to_restore(self) -> dict[str, Any]:
        model = bare_model(self._trainer)
        return _live_parts(model) if _is_adapted(model) else {"model": self._model()}

    def to_save(self) -> dict[str, Any]:
        model = self._model()
        if _is_adapted(model):
            return {"model": self._adapter_of(model), **_live_parts(model)}
        copies = getattr(model, "all_tied_weights_keys", None)
        if not copies or _sharding.has_fsdp1(model):
            return {"model": model}
        # Loading ties them again.
        weights = model.state_dict(keep_vars=True)
        return {"model": {name: one for name, one in weights.items() if weights.get(copies.get(name)) is not one}}

    def _adapter_of(self, model: Any) -> dict[str, Any]:
        name = _adapter_name(model)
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
        return dict(adapter) if _is_peft(model) else {f"base_model.model.{key}": one for key, one in adapter.items()}

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        """Also from a step that has kept only its model, of which an adapter's live names have gone."""
        live, tree = self.to_restore(), checkpoint.tree
        if _LIVE not in live or set(tree.get(_LIVE, ())) == set(live[_LIVE]):
            restore(live, checkpoint, generators=False)
            return
        model = bare_model(self._trainer)
        adapter = checkpoint.load("torch")["model"]
        if not _is_peft(model):
            adapter = {key.removeprefix("base_model.model."): one for key, one in adapter.items()}
        name = _adapter_name(model)
        importlib.import_module("peft").set_peft_model_state_dict(model, adapter, name)
        if _UNFROZEN in live:
            restore({_UNFROZEN: live[_UNFROZEN]}, checkpoint, generators=False)

    def side_files(self) -> dict[str, bytes]:
        """The configuration, the tokenizer and any code, as the model and its processor write them."""
        trainer, model = self._trainer, bare_model(self._trainer)
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        with tempfile.TemporaryDirectory() as folder:
            if _is_adapted(model):
                name = _adapter_name(model)
                _write_adapter_config(model, model.peft_config[name], folder)
            elif is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
                _write_config(model, folder)
            if processor is not None and trainer.is_world_process_zero():
                processor.save_pretrained(folder)
            files = [path for path in Path(folder).rglob("*") if path.is_file()]
            return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _write_config(model: Any, folder: str) -> None:
    model.config.dtype = str(model.dtype).removeprefix("torch.")
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model._auto_class is not None:
        importlib.import_module("transformers.dynamic_module_utils").custom_object_save(
            model, folder, config=model.config
        )
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _write_adapter_config(model: Any, live_config: Any, folder: str) -> None:
    config = copy.deepcopy(live_config)
    base = model.get_base_model() if _is_peft(model) else model
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the class.
    mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)
