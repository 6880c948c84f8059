"""What a training has changed in the settings of its adapter's base, which a merge needs and PEFT does not save."""

import contextlib
import importlib
import json
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]


def _as_in_files(base: Any, kind: Any) -> Any:
    """None if they are not at hand, as in another cache than the default one."""
    if not base.name_or_path:
        return None
    try:
        return kind.from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return None


def _without_arrays(value: Any) -> Any:
    """Labels often come from NumPy."""
    if isinstance(value, Mapping):
        return {_without_arrays(key): _without_arrays(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_without_arrays, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _writable(settings: Mapping[str, Any]) -> Settings:
    """As JSON would give them back. Libraries hang objects of their own on a configuration, and those are left out."""
    writable = {}
    for key, value in settings.items():
        with contextlib.suppress(TypeError, ValueError):
            writable[key] = json.loads(json.dumps(_without_arrays(value)))
    return writable


def _changes(now: Settings, before: Settings) -> Settings:
    """Of a tower's settings, too, only those that differ."""
    changes = {key: value for key, value in now.items() if value != before.get(key)}
    for key, value in changes.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(before.get(key), dict):
            changes[key] = _changes(value, before[key])
    return changes


def changed_settings(base: Any) -> Settings:
    """With the model's type; and all that `save_pretrained` would write, if there are no files to compare with."""
    stored = _as_in_files(base, type(base.config))
    if stored is None:
        return _writable(base.config.to_diff_dict())
    changes = _changes(_writable(base.config.to_dict()), _writable(stored.to_dict()))
    return {"model_type": base.config.model_type, **changes}


def changed_generation(base: Any) -> dict[str, bytes]:
    """As a side file, unless the base's own says the same."""
    if not base.can_generate():
        return {}
    stored = _as_in_files(base, importlib.import_module("transformers").GenerationConfig)
    before, now = ({} if one is None else _writable(one.to_diff_dict()) for one in (stored, base.generation_config))
    # Trainings turn the cache off for their own sake.
    now.pop("use_cache", None)
    if "use_cache" in before:
        now["use_cache"] = before["use_cache"]
    return {} if now == before else {"generation_config.json": json.dumps(now, indent=2).encode() + b"\n"}
