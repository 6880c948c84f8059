"""Matches the saved state of a PyTorch optimizer to a live one."""

from typing import Any

from . import _state
from ._slots import Saved


def layout_of(optimizer: Any, saved: Any) -> dict[str, Any]:
    """Each of an optimizer's slots is laid out as its parameter is, also before its first step."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {"state": {k: dict.fromkeys(saved["state"].get(k, ()), p) for k, p in zip(keys, parameters, strict=True)}}


def only_one_in(tree: Any) -> Any:
    """Other trainers file their optimizer under other names."""
    found, level = [], [tree]
    for _ in range(3):
        found += [value for value in level if isinstance(value, dict) and "param_groups" in value]
        level = [part for value in level for part in (_state.children(value) or [{}])[0].values()]
    return found[0] if len(found) == 1 else None


def misfits(optimizer: Any, saved: Any) -> list[str]:
    groups = saved.get("param_groups") if isinstance(saved, dict) else None
    theirs, ours = ([len(group["params"]) for group in one] for one in (groups or [], optimizer.param_groups))
    if groups is None or theirs != ours:
        return [f"its groups have {theirs} parameters in the checkpoint, but {ours} here"]
    if unknown := sorted(optimizer.defaults.keys() - groups[0].keys() & {"betas", "momentum", "alpha", "rho"}):
        return [f"the checkpoint's optimizer is of another kind: it has no {unknown[0]!r}"]
    keys = [key for group in groups for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [
        f"{name} of parameter {key} is {list(slot.tensor.shape)} in the checkpoint, but {list(parameter.shape)} here"
        for key, parameter in zip(keys, parameters, strict=True)
        for name, slot in saved["state"].get(key, {}).items()
        if name in ("exp_avg", "momentum_buffer", "square_avg", "sum")
        and isinstance(slot, Saved)
        and slot.tensor.shape != tuple(parameter.shape)
    ]
