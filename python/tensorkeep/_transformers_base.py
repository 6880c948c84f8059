"""What a training has changed in the settings of its adapter's base, which a merge needs and PEFT does not save."""

import importlib
import json
from typing import Any


def _as_in_files(base: Any, kind: Any) -> Any:
    """None if they are not at hand."""
    if not base.name_or_path:
        return None
    try:
        return kind.from_pretrained(
            base.name_or_path, revision=getattr(base.config, "_commit_hash", None), local_files_only=True
        )
    except (OSError, ValueError):
        return None


def _settings_of(config: Any) -> dict[str, Any]:
    """Libraries hang objects of their own on it, which no file could hold."""
    settings: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=lambda value: None))
    return settings


def _changes(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Of a tower's settings, too, only those that differ."""
    return {
        key: _changes(value, before[key]) if key.endswith("_config") and _are_maps(value, before.get(key)) else value
        for key, value in now.items()
        if value != before.get(key)
    }


def _are_maps(*values: Any) -> bool:
    return all(isinstance(value, dict) for value in values)


def changed_settings(base: Any) -> dict[str, Any]:
    stored = _as_in_files(base, type(base.config))
    return {} if stored is None else _changes(_settings_of(base.config), _settings_of(stored))


def changed_generation(base: Any) -> dict[str, bytes]:
    """As a side file, unless the base's own says the same."""
    if not base.can_generate():
        return {}
    stored = _as_in_files(base, importlib.import_module("transformers").GenerationConfig)
    if stored is not None and _settings_of(stored) == _settings_of(base.generation_config):
        return {}
    return {"generation_config.json": base.generation_config.to_json_string().encode()}
