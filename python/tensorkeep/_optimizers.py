"""The state of a PyTorch optimizer: what is saved of it, and how that is fitted to a live one."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from . import _gradients, _sharding, _state
from ._loaded import is_instance, is_plain_torch, is_torch
from ._slots import Saved

#: Beside "state" and "param_groups". The names of the parameters, in the groups' order; None where there is none.
_NAMES = "tensorkeep_parameter_names"
#: The weights that an optimizer with a train mode goes on from. The model is saved with those for evaluation.
_TRAINING_WEIGHTS = "tensorkeep_training_weights"
#: The gradient scaler that Accelerate keeps in it.
_SCALER = "tensorkeep_scaler"
#: Those that no step has used yet; and Accelerate's count of batches, which says when one will.
_GRADIENTS, _BATCHES = "tensorkeep_gradients", "tensorkeep_accumulated_batches"

_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def is_optimizer(value: object) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def inner(optimizer: Any) -> Any:
    return optimizer.optimizer if is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer") else optimizer


def is_accumulating(optimizer: Any) -> bool:
    """Only Accelerate's can tell."""
    return inner(optimizer) is not optimizer and not optimizer.gradient_state.sync_gradients


def _is_partitioned(optimizer: Any) -> bool:
    return is_instance(inner(optimizer), "torch.distributed.optim", "ZeroRedundancyOptimizer")


def _parameters(groups: Any) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


class ParameterNames:
    """What a state calls each of its parameters, whatever wraps its models."""

    def __init__(self, root: Any) -> None:
        self._root = root

    @functools.cached_property
    def _by_id(self) -> dict[int, str]:
        named = []
        for path, value in _state.objects_in(self._root):
            if is_instance(value, "torch.nn", "Module"):
                named += [(_state.at(path, name), one) for name, one in value.named_parameters(remove_duplicate=False)]
            elif is_instance(value, "torch.nn", "Parameter"):
                named.append((path, value))
        # Of a tied one's names, the first in the alphabet does not depend on the order of the layers.
        plain = sorted(((_WRAPPERS.sub("", name), id(parameter)) for name, parameter in named), reverse=True)
        return {identity: name for name, identity in plain}

    def of(self, optimizer: Any) -> list[str | None]:
        own = [name for group in optimizer.param_groups for name in _names_in(group)]
        found = [self._by_id.get(id(parameter)) for parameter in _parameters(optimizer.param_groups)]
        return found if any(found) else own


def _names_in(group: Mapping[str, Any]) -> list[str | None]:
    return list(group.get("param_names") or [None] * len(group["params"]))


def state_of(optimizer: Any, names: ParameterNames, training_weights: Mapping[int, Any]) -> dict[str, Any]:
    parameters = _parameters(optimizer.param_groups)
    saved: dict[str, Any]
    if _is_partitioned(optimizer):
        # Each rank gives its own share, under the numbers that the whole has, and so nothing needs gathering.
        own = inner(optimizer).optim.state
        saved = sys.modules["torch"].optim.Optimizer.state_dict(inner(optimizer))
        saved["state"] = {number: own[one] for number, one in enumerate(parameters) if one in own}
    else:
        saved = dict(optimizer.state_dict())
    if not _is_standard(saved):
        return saved
    found = names.of(optimizer)
    if all(found) and len(set(found)) == len(found) and any(map(_sharding.is_of_one_stage, parameters)):
        # Each stage of a pipeline counts its parameters from 0.
        saved = _rekeyed(saved, dict(zip(_parameters(saved["param_groups"]), found, strict=True)))
    if any(found):
        saved[_NAMES] = found
    if weights := training_weights.get(id(inner(optimizer))):
        saved[_TRAINING_WEIGHTS] = dict(zip(_parameters(saved["param_groups"]), weights, strict=True))
    if scaler := getattr(optimizer, "scaler", None):
        saved[_SCALER] = scaler.state_dict()
    if _gradients.is_watched(inner(optimizer)):
        if gradients := _gradients.unused(optimizer):
            saved[_GRADIENTS] = dict(zip(_parameters(saved["param_groups"]), gradients, strict=True))
        if is_accumulating(optimizer) and (accelerator := _gradients.accelerator_of(optimizer)):
            saved[_BATCHES] = accelerator.step
    return saved


def _is_standard(saved: Any) -> bool:
    return isinstance(saved, dict) and isinstance(saved.get("state"), dict) and "param_groups" in saved


def _rekeyed(saved: dict[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    groups = [{**group, "params": [keys[key] for key in group["params"]]} for group in saved["param_groups"]]
    return {
        **saved,
        "state": {keys.get(key, key): slots for key, slots in saved["state"].items()},
        "param_groups": groups,
    }


def _is_in_train_mode(optimizer: Any) -> bool:
    """Schedule-free optimizers keep one set of weights in the model for training, and another for evaluation."""
    has_modes = callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None))
    return has_modes and bool(getattr(optimizer, "train_mode", optimizer.param_groups[0].get("train_mode")))


@contextlib.contextmanager
def in_evaluation_mode(state: Any) -> Iterator[dict[int, list[Any]]]:
    """Gives each such optimizer's training weights by its id, and puts them back, as switching modes would round."""
    optimizers = {id(inner(value)): inner(value) for _, value in _state.objects_in(state) if is_optimizer(value)}
    switched = [optimizer for optimizer in optimizers.values() if _is_in_train_mode(optimizer)]
    weights = {id(one): [p.detach().clone() for p in _parameters(one.param_groups)] for one in switched}
    try:
        for optimizer in switched:
            optimizer.eval()
        yield weights
    finally:
        for optimizer in switched:
            _go_on_from(optimizer, weights[id(optimizer)])


def _go_on_from(optimizer: Any, weights: list[Any]) -> None:
    optimizer.train()
    for parameter, values in zip(_parameters(optimizer.param_groups), weights, strict=True):
        parameter.detach().copy_(values)


def only_one_in(tree: Any) -> Any:
    """Other trainers file their optimizer under other names."""
    found, level = [], [tree]
    for _ in range(3):
        found += [value for value in level if isinstance(value, dict) and "param_groups" in value]
        level = [part for value in level for part in (_state.children(value) or [{}])[0].values()]
    return found[0] if len(found) == 1 else None


def fitted(optimizer: Any, saved: Any, names: ParameterNames) -> tuple[Any, list[str]]:
    """The saved state with its parameters in the live order, and what does not fit."""
    groups = saved.get("param_groups") if isinstance(saved, dict) else None
    theirs, ours = ([len(group["params"]) for group in one] for one in (groups or [], optimizer.param_groups))
    if groups is None or theirs != ours:
        return saved, [f"its groups have {theirs} parameters in the checkpoint, but {ours} here"]
    if unknown := sorted(optimizer.defaults.keys() - groups[0].keys() & {"betas", "momentum", "alpha", "rho"}):
        return saved, [f"the checkpoint's optimizer is of another kind: it has no {unknown[0]!r}"]
    if _NAMES in saved:
        saved_names, live_names = saved[_NAMES], names.of(optimizer)
    else:
        saved_names, live_names = ([n for g in one for n in _names_in(g)] for one in (groups, optimizer.param_groups))
    order, problems = _order_by_name(saved_names, live_names, ours)
    keys = _parameters(groups)
    places = iter(order)
    in_order = []
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        in_order.append({**group, "params": [keys[next(places)] for _ in live["params"]]})
        if "param_names" in live:
            in_order[-1]["param_names"] = live["param_names"]
    saved = {key: part for key, part in saved.items() if key != _NAMES} | {"param_groups": in_order}
    return saved, problems or _misshapen(optimizer, saved)


def _order_by_name(saved: list[Any], live: list[Any], group_sizes: list[int]) -> tuple[list[int], list[str]]:
    """For each live parameter, the place of the saved one. Those whose name only one side has pair up in order."""
    common = {name for name in set(saved) & set(live) if name is not None}
    if saved == live or len([name for name in saved if name in common]) != len(common):
        return list(range(len(live))), []
    places = {name: place for place, name in enumerate(saved) if name in common}
    others = (place for place, name in enumerate(saved) if name not in common)
    order = [places.pop(name) if name in places else next(others) for name in live]
    group_at = [number for number, size in enumerate(group_sizes) for _ in range(size)]
    return order, [
        f"{live[place]} is in group {group_at[saved_place]} in the checkpoint, but in group {group_at[place]} here"
        for place, saved_place in enumerate(order)
        if group_at[place] != group_at[saved_place]
    ]


def _pairs(optimizer: Any, saved: Any) -> list[tuple[Any, Any]]:
    return list(zip(_parameters(saved["param_groups"]), _parameters(optimizer.param_groups), strict=True))


def _misshapen(optimizer: Any, saved: Any) -> list[str]:
    return [
        f"{name} of parameter {key} is {list(slot.tensor.shape)} in the checkpoint, but {list(parameter.shape)} here"
        for key, parameter in _pairs(optimizer, saved)
        for name, slot in saved.get("state", {}).get(key, {}).items()
        if name in ("exp_avg", "momentum_buffer", "square_avg", "sum")
        and isinstance(slot, Saved)
        and slot.tensor.shape != tuple(parameter.shape)
    ]


def layout_of(optimizer: Any, saved: Any) -> dict[str, Any]:
    """Each of an optimizer's slots is laid out as its parameter is, also before its first step."""
    pairs = _pairs(optimizer, saved)
    slots = {k: dict.fromkeys(saved.get("state", {}).get(k, ()), p) | optimizer.state.get(p, {}) for k, p in pairs}
    return {"state": slots, _TRAINING_WEIGHTS: dict(pairs), _GRADIENTS: dict(pairs)}


def _lay_out_as_parameters(optimizer: Any) -> None:
    """A fused step takes for granted that the slots of a channels-last weight are so too."""
    torch = sys.modules["torch"]
    for parameter, slots in (optimizer.optim if _is_partitioned(optimizer) else optimizer).state.items():
        if not is_torch(parameter) or parameter.is_contiguous():
            continue
        for name, slot in slots.items():
            if type(slot) is torch.Tensor and slot.shape == parameter.shape:
                slots[name] = torch.empty_like(parameter, dtype=slot.dtype, device=slot.device).copy_(slot)


def _keep_settings_tensors(before: list[dict[str, Any]], optimizer: Any) -> None:
    """A rate that was a tensor stays on its device; and that same tensor, which a CUDA graph may hold."""
    pairs = [
        (group, key, old)
        for group, old_group in zip(optimizer.param_groups, before, strict=True)
        for key, old in old_group.items()
        if _are_alike(old, group.get(key))
    ]
    for group, key, old in pairs:
        group[key] = group[key].to(old.device)
        old.detach().copy_(group[key])
    for group, key, old in pairs:
        # Groups may share one, and have been saved with different values.
        if old.equal(group[key]):
            group[key] = old


def _keep_slots_tensors(before: Mapping[Any, dict[str, Any]], optimizer: Any) -> None:
    """A CUDA graph goes on with the memory that it captured."""
    for parameter, old_slots in before.items():
        slots = optimizer.state.get(parameter, {})
        for name, old in old_slots.items():
            if _are_alike(old, slots.get(name)) and old.device == slots[name].device:
                slots[name] = old.copy_(slots[name])


def _are_alike(old: Any, new: Any) -> bool:
    return is_plain_torch(old) and is_plain_torch(new) and (old.shape, old.dtype) == (new.shape, new.dtype)


def load(optimizer: Any, saved: dict[str, Any], *, goes_on: bool) -> None:
    """Takes what `fitted` gave. Unless the training `goes_on`, the model keeps its weights for evaluation."""
    state = {key: part for key, part in saved.items() if key not in (_TRAINING_WEIGHTS, _SCALER, _GRADIENTS, _BATCHES)}
    keys = _parameters(saved["param_groups"])
    if _is_standard(state):
        state = _rekeyed(state, {key: number for number, key in enumerate(keys)})
    groups = [dict(group) for group in optimizer.param_groups]
    may_be_captured = _parameters(group for group in groups if group.get("capturable"))
    slots = {parameter: dict(optimizer.state.get(parameter, {})) for parameter in may_be_captured}
    optimizer.load_state_dict(state)
    _lay_out_as_parameters(inner(optimizer))
    _keep_settings_tensors(groups, optimizer)
    _keep_slots_tensors(slots, optimizer)
    if _SCALER in saved and (scaler := getattr(optimizer, "scaler", None)):
        scaler.load_state_dict(saved[_SCALER])
    if _TRAINING_WEIGHTS in saved and goes_on:
        _go_on_from(inner(optimizer), [saved[_TRAINING_WEIGHTS][key] for key in keys])
    if _GRADIENTS in saved and goes_on:
        _gradients.load(inner(optimizer), [saved[_GRADIENTS][key] for key in keys])
    is_prepared = inner(optimizer) is not optimizer
    if _BATCHES in saved and goes_on and is_prepared and (accelerator := _gradients.accelerator_of(optimizer)):
        accelerator.step, accelerator.sync_gradients = saved[_BATCHES], False
