"""The files that `from_pretrained` wants beside a Trainer's weights."""

import copy
import importlib
import inspect
import os
import tempfile
from collections.abc import Callable
from typing import Any

from . import _transformers_base
from ._errors import warn
from ._side_files import read_side_files
from ._transformers_model import adapter_name, bare_model, base_of, is_adapted, is_pretrained, outer_model


def _written_by(write: Callable[[str], Any]) -> dict[str, bytes]:
    """All but weights."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {os.fsdecode(name): content for name, content in read_side_files(folder).items()}


def lasting_files(trainer: Any) -> dict[str, bytes]:
    """The tokenizer's, and those of what wraps the model, as sentence-transformers' modules do."""
    if not trainer.is_world_process_zero():
        return {}
    outer, model = outer_model(trainer), bare_model(trainer)
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    files = {} if processor is None else _written_by(processor.save_pretrained)
    if outer is not model:
        # To make a card is to run the model.
        takes_card = "create_model_card" in inspect.signature(outer.save_pretrained).parameters
        options = {"create_model_card": False} if takes_card else {}
        files |= _written_by(lambda folder: outer.save_pretrained(folder, **options))
    elif hasattr(model, "save_pretrained") and not is_pretrained(model) and not is_adapted(model):
        warn(f"the run cannot be exported as a {type(model).__name__}: restore the best into the model, and save that")
    return files


def configuration(trainer: Any) -> dict[str, bytes]:
    """With any code. A training may change it, as AdaLoRA does."""
    model = bare_model(trainer)
    if is_adapted(model):
        generation = _transformers_base.changed_generation(base_of(model)) if is_pretrained(base_of(model)) else {}
        return _written_by(lambda folder: _write_adapter_config(model, folder)) | generation
    return _written_by(lambda folder: _write_config(model, folder)) if is_pretrained(model) else {}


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


def _write_adapter_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.peft_config[adapter_name(model)])
    base = base_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, this is how AutoPeftModel finds the class.
    mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)
