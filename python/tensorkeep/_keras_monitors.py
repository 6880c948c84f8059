"""What Keras's own callbacks remember of a score: EarlyStopping, ReduceLROnPlateau and ModelCheckpoint.

Without it, a resumed training would wait afresh, and overwrite its best file with a worse one.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from ._checkpoint import Tensor
from ._keras_averages import swaps_weights

_REMEMBERED = ("best", "best_epoch", "best_weights", "wait", "cooldown_counter", "_ema_weights_in_model")


def holder_of_callbacks() -> Any:
    """While `fit` sets a callback up: its CallbackList. Keras does not show it, so it is found among the callers."""
    frame = inspect.currentframe()
    while frame:
        holder = frame.f_locals.get("self")
        if holder is not None and type(holder).__name__ == "CallbackList":
            return holder
        frame = frame.f_back
    return None


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for callback in callbacks:
        if monitor := "weights" if swaps_weights(callback) else getattr(callback, "monitor", None):
            name = f"{type(callback).__name__} {monitor}"
            named[f"{name} {len(named)}" if name in named else name] = callback
    return named


def capture(callbacks: list[Any]) -> dict[str, dict[str, Any]]:
    """One that has stopped the training is left out: whoever trains on means it to start afresh."""
    return {
        name: {key: _plain(value) for key, value in vars(callback).items() if key in _REMEMBERED}
        for name, callback in _by_name(callbacks).items()
        if not getattr(callback, "stopped_epoch", 0)
    }


def _plain(value: Any) -> Any:
    return value if value is None or isinstance(value, int | list) else float(value)


def restore(callbacks: list[Any], saved: Mapping[str, Mapping[str, Any]]) -> None:
    for name, callback in _by_name(callbacks).items():
        for key, value in saved.get(name, {}).items():
            if key == "best_weights" and value:
                value = [weight.numpy() if isinstance(weight, Tensor) else weight for weight in value]
            setattr(callback, key, value)
