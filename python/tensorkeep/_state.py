"""What a training state is made of: containers, objects that have a state, and random generators."""

import copy
import dataclasses
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import _devices, _jax, _keras_state
from ._arrays import is_array
from ._loaded import is_instance, is_plain_torch

RANDOM_STATE_KEY = "tensorkeep_rng_state"
#: By their paths, where the arrays lived that were not in the CPU's memory, or were JAX's.
HOMES_KEY = "tensorkeep_devices"
SCALARS = (bool, int, float, str, bytes, type(None))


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
        return value.get_state, lambda state: value.set_state(sys.modules["torch"].as_tensor(state, device="cpu"))
    return None


def global_generators() -> dict[str, Any]:
    """The generators that code draws from without naming them."""
    generators: dict[str, Any] = {"python": random, "numpy": np.random}
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
        generators |= _devices.generators()
    return generators


def generators_on_cpu() -> dict[str, Any]:
    return {name: one for name, one in global_generators().items() if name in ("python", "numpy", "torch")}


def set_generators(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, generator in generators.items():
        if name in states and (access := generator_access(generator)):
            access[1](states[name])


def _is_setting(field: Any, value: object) -> bool:
    """Flax and JAX mark the fields of a dataclass that are no state. Equinox keeps functions in others too."""
    is_function = callable(value) and hasattr(value, "__name__")
    return is_function or bool(field.metadata.get("static")) or not field.metadata.get("pytree_node", True)


def children(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """A container's parts, and a function that puts new ones in: in place if it can, else into a new container."""
    if of_nnx := _jax.children(value):
        return of_nnx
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
        names = [one.name for one in dataclasses.fields(value) if not _is_setting(one, getattr(value, one.name))]

        def assign(parts: dict[Any, Any]) -> Any:
            is_frozen = value.__dataclass_params__.frozen  # type: ignore[attr-defined]
            new = copy.copy(value) if is_frozen else value
            for name, part in parts.items():
                (object.__setattr__ if is_frozen else setattr)(new, name, part)
            return new

        return {name: getattr(value, name) for name in names}, assign
    return None if type(value) in SCALARS or is_array(value) else _jax.children_of_node(value)


def role_of(value: Any) -> str | None:
    """The role of all that is in an object's state, if its type tells."""
    if (
        is_instance(value, "torch.optim", "Optimizer")
        or _keras_state.is_optimizer(value)
        or _jax.is_nnx(value, "Optimizer")
    ):
        return "optimizer"
    if is_instance(value, "torch.nn", "Module"):
        # One without parameters may as well be a metric, a loss or a schedule of noise.
        return "model" if next(value.parameters(), None) is not None else None
    if _keras_state.is_layer(value) or _jax.is_nnx(value, "Module"):
        return "model"
    keeps_training_state = (
        is_instance(value, "torch.optim.lr_scheduler", "LRScheduler", "ReduceLROnPlateau")
        or is_instance(value, "torch.amp", "GradScaler")
        or is_instance(value, "torch.utils.data", "DataLoader", "Sampler")
        or is_instance(value, f"{__package__}._loaders", "Position")
        or _jax.is_nnx(value, "Rngs")
        or generator_access(value) is not None
    )
    return "other" if keeps_training_state else None


def roles_in(value: Any, path: str = "") -> dict[str, str]:
    """The roles that are known, by their paths in the tree that `capture` gives."""
    if type(value) in SCALARS or is_array(value):
        return {path: "other"} if _jax.is_key(value) else {}
    if role := role_of(value):
        return {path: role}
    roles: dict[str, str] = {}
    if not has_state_dict(value) and (container := children(value)):
        for key, part in container[0].items():
            roles |= roles_in(part, at(path, key))
    return roles


def as_root(state: Any) -> Any:
    """A run's state is a mapping; anything else goes into one."""
    if isinstance(state, Mapping) and not _jax.is_nnx(state, "State"):
        return state
    return {"model" if is_model(state) or _jax.is_nnx(state, "Module") else "state": state}


def objects_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is not a container, with its path. No object is asked for its state."""
    container = None if is_plain_torch(value) or has_state_dict(value) else children(value)
    if container is None:
        yield path, value
        return
    for key, part in container[0].items():
        if type(part) not in SCALARS:
            yield from objects_in(part, at(path, key))


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    return {
        str(name): float(value.item() if hasattr(value, "item") else value) for name, value in (metrics or {}).items()
    }
