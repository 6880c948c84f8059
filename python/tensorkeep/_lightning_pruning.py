"""The masks that torch.nn.utils.prune adds during a Lightning training, which a new module does not have."""

import importlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ._errors import warn
from ._lightning import pl

KEY = "tensorkeep_pruning"
#: What a pruned weight is made of. The first is its parameter.
_PARTS = ("_orig", "_mask")


def callbacks_of(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, pl.callbacks.ModelPruning)]


def _prune() -> Any:
    return importlib.import_module("torch.nn.utils.prune")


def _pruned(module: Any) -> dict[str, tuple[Any, str]]:
    """By each pruned weight's path: its layer, and its name there."""
    method = _prune().BasePruningMethod
    return {
        f"{path}.{hook._tensor_name}".lstrip("."): (layer, hook._tensor_name)
        for path, layer in module.named_modules(remove_duplicate=False)
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, method)
    }


def _tickets(trainer: Any) -> Iterator[tuple[str, Any, Any]]:
    """For the lottery ticket hypothesis: a key, the values that a parameter is set back to, and that parameter."""
    for number, callback in enumerate(callbacks_of(trainer)):
        for original in (callback._original_layers or {}).values():
            for place, name in original["names"]:
                layer = callback._parameters_to_prune[place][0]
                parameter = getattr(layer, f"{name}_orig", getattr(layer, name))
                yield f"{number}.{place}", getattr(original["data"], name), parameter


def products(module: Any) -> dict[str, Any]:
    """By its path, each pruned weight as its layer computes with it."""
    weights = {}
    for path, (layer, name) in _pruned(module).items():
        values, mask = (getattr(layer, name + part).detach() for part in _PARTS)
        weights[path] = mask.to(values.dtype) * values
    return weights


def pruned_names(module: Any) -> set[str]:
    """Of the pruned weights, and of their parts."""
    return {path + part for path in _pruned(module) for part in ("", *_PARTS)}


def _as_parts(path: str, values: Any) -> dict[str, Any]:
    return {f"{path}_orig": values, f"{path}_mask": values.new_ones(values.shape)}


def in_the_form_of(weights: Mapping[str, Any], path: str, values: Any) -> dict[str, Any]:
    """The entries that give a weight these values in a state dict, which may have it only as its parts."""
    return {path: values} if path in weights else _as_parts(path, values)


def take_parts_from_state_dict(saved: dict[str, Any], paths: Iterable[str]) -> None:
    """For weights whose saved parts are later than the state dict's product."""
    for path in paths:
        if KEY in saved and f"{path}_mask" in saved[KEY]["parts"]:
            saved[KEY]["parts"].update(_as_parts(path, saved["state_dict"][path]))


def add_to(saved: dict[str, Any], trainer: Any) -> None:
    pruned, weights = _pruned(trainer.lightning_module), saved["state_dict"]
    if not pruned and not callbacks_of(trainer):
        return
    saved[KEY] = {
        "paths": list(pruned),
        # ModelPruning leaves only their product in the state dict, which is the model to export.
        "parts": {
            path + part: getattr(layer, name + part).detach()
            for path, (layer, name) in pruned.items()
            for part in _PARTS
            if path in weights
        },
        # On a CPU, setting a parameter back makes it share its memory with the ticket.
        "tickets": {
            key: None if ticket.data_ptr() == parameter.data_ptr() else ticket.detach()
            for key, ticket, parameter in _tickets(trainer)
        },
    }


def fit_weights(saved: dict[str, Any], module: Any) -> None:
    """Gives the state dict the form that the module has now.

    It is pruned only later, since that reorders its parameters, which the optimizers have yet to be made from.
    """
    if KEY not in saved:
        return
    weights, parts, pruned = saved["state_dict"], saved[KEY]["parts"], _pruned(module)
    for path in saved[KEY]["paths"]:
        keys = [path + part for part in _PARTS]
        if path in pruned and path in weights:
            del weights[path]
            weights.update({key: parts[key] for key in keys})
        elif path not in pruned and all(key in weights for key in keys):
            parts.update({key: weights.pop(key) for key in keys})
            values, mask = (parts[key] for key in keys)
            weights[path] = mask.to(values.dtype) * values


def restore(trainer: Any, saved: Mapping[str, Any] | None) -> None:
    if saved is None:
        if callbacks_of(trainer):
            warn("the checkpoint has no masks of ModelPruning's, so the pruning starts afresh")
        return
    module = trainer.lightning_module
    for path in saved["paths"]:
        if f"{path}_mask" not in saved["parts"]:
            continue
        place, _, name = path.rpartition(".")
        layer = module.get_submodule(place)
        if not hasattr(layer, f"{name}_mask"):
            _prune().identity(layer, name)
        values, mask = (getattr(layer, name + part) for part in _PARTS)
        values.detach().copy_(saved["parts"][f"{path}_orig"])
        mask.copy_(saved["parts"][f"{path}_mask"])
        setattr(layer, name, mask.to(values.dtype) * values)
    for key, ticket, parameter in _tickets(trainer):
        if (values := saved["tickets"].get(key)) is not None:
            ticket.data = ticket.detach().clone().copy_(values)
        elif key in saved["tickets"]:
            ticket.data = parameter.data
