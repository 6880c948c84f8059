"""What a training state is made of: turns live objects into a tree of arrays and plain values."""

import dataclasses
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from . import _keras_state
from ._arrays import is_array, is_instance
from ._checkpoint import Tensor

RANDOM_STATE_KEY = "tensorkeep_rng_state"
_SCALARS = (bool, int, float, str, bytes, type(None))


def has_state_dict(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def is_model(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module") or _keras_state.is_model(value)


def at(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and set the state of a random generator, or of the `random` and `numpy.random` modules."""
    if value is random or isinstance(value, random.Random):

        def get_python() -> dict[str, Any]:
            version, words, gauss = value.getstate()
            return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}

        return get_python, lambda s: value.setstate((s["version"], tuple(s["words"].tolist()), s["gauss"]))
    if value is np.random or isinstance(value, np.random.RandomState):
        return lambda: value.get_state(legacy=False), value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    if is_instance(value, "torch", "Generator"):
        return value.get_state, value.set_state
    return None


def global_generators() -> dict[str, Any]:
    """The generators that code draws from without naming them."""
    generators: dict[str, Any] = {"python": random, "numpy": np.random}
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
        if torch.cuda.is_initialized():
            generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def children(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """A container's parts, and a function that puts new ones in: in place if it can, else into a new container."""
    if isinstance(value, dict | list):

        def update(parts: dict[Any, Any]) -> Any:
            for key, part in parts.items():
                value[key] = part
            return value

        return dict(value.items() if isinstance(value, dict) else enumerate(value)), update
    if isinstance(value, Mapping):
        return dict(value), type(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict(), lambda parts: type(value)(**parts)
    if isinstance(value, tuple):
        return dict(enumerate(value)), lambda parts: tuple(parts.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Flax marks the fields that hold functions.
        names = [field.name for field in dataclasses.fields(value) if field.metadata.get("pytree_node", True)]

        def assign(parts: dict[Any, Any]) -> Any:
            if value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
                return dataclasses.replace(value, **parts)
            for name, part in parts.items():
                setattr(value, name, part)
            return value

        return {name: getattr(value, name) for name in names}, assign
    return None


def capture(value: Any, path: str = "", *, keep_objects: bool = False) -> Any:
    """The tree to save. Arrays are not copied. Without `keep_objects`, what is not state raises TypeError."""
    if type(value) in _SCALARS or isinstance(value, Tensor) or is_array(value):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if (variables := _keras_state.variables_of(value)) is not None:
        return variables
    if has_state_dict(value):
        return capture(value.state_dict(), path, keep_objects=keep_objects)
    if access := generator_access(value):
        return capture(access[0](), path)
    if keep_objects and type(value) not in (dict, OrderedDict, list, tuple):
        return value
    if isinstance(value, set | frozenset | deque | range):
        return capture(list(value), path)
    if (container := children(value)) is None:
        if isinstance(value, Enum):
            return capture(value.value, path)
        for kind in (int, float, str):
            if isinstance(value, kind):
                return kind(value)
        is_loader = is_instance(value, "torch.utils.data", "DataLoader")
        hint = "use torchdata's StatefulDataLoader" if is_loader else "give it state_dict and load_state_dict methods"
        raise TypeError(f"{path or 'the state'!r} is a {type(value).__name__}, which cannot be saved\n  hint: {hint}")
    parts = {
        key.item() if isinstance(key, np.generic) else key: capture(part, at(path, key), keep_objects=keep_objects)
        for key, part in container[0].items()
    }
    if isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        return (list if isinstance(value, list) else tuple)(parts.values())
    if not isinstance(value, OrderedDict):
        return parts
    ordered = OrderedDict(parts)
    # A state dict's `_metadata` tells load_state_dict which versions of the layers wrote it.
    ordered.__dict__.update(value.__dict__)
    return ordered


def role_of(value: Any) -> str | None:
    """The role of all that is in an object's state, if its type tells."""
    if is_instance(value, "torch.optim", "Optimizer") or _keras_state.is_optimizer(value):
        return "optimizer"
    if is_instance(value, "torch.nn", "Module"):
        # One without parameters may as well be a metric, a loss or a schedule of noise.
        return "model" if next(value.parameters(), None) is not None else None
    if _keras_state.is_layer(value):
        return "model"
    keeps_training_state = (
        is_instance(value, "torch.optim.lr_scheduler", "LRScheduler", "ReduceLROnPlateau")
        or is_instance(value, "torch.amp", "GradScaler")
        or is_instance(value, "torch.utils.data", "DataLoader", "Sampler")
        or generator_access(value) is not None
    )
    return "other" if keeps_training_state else None


def roles_in(value: Any, path: str = "") -> dict[str, str]:
    """The roles that are known, by their paths in the tree that `capture` gives."""
    if type(value) in _SCALARS or is_array(value):
        return {}
    if role := role_of(value):
        return {path: role}
    roles: dict[str, str] = {}
    if not has_state_dict(value) and (container := children(value)):
        for key, part in container[0].items():
            roles |= roles_in(part, at(path, key))
    return roles


def require_savable(value: Any, path: str = "") -> None:
    """Raises now what `capture` would at the first save. No object is asked for its state: a loader would start."""
    if has_state_dict(value):
        return
    if container := children(value):
        for key, part in container[0].items():
            require_savable(part, at(path, key))
    else:
        capture(value, path)


def as_root(state: Any) -> Any:
    """A run's state is a mapping; anything else goes into one."""
    if isinstance(state, Mapping):
        return state
    return {"model" if is_model(state) else "state": state}


def capture_with_generators(state: Any) -> dict[Any, Any]:
    return {**capture(as_root(state)), RANDOM_STATE_KEY: capture(global_generators())}


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    return {
        str(name): float(value.item() if hasattr(value, "item") else value) for name, value in (metrics or {}).items()
    }
