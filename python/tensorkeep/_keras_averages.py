"""Under SwapEMAWeights the scores are those of the weights' moving average, so that is the model to save."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._loaded import is_instance


def swaps_weights(callback: Any) -> bool:
    return is_instance(callback, "keras.callbacks", "SwapEMAWeights")


def are_only_scored(callbacks: list[Any]) -> bool:
    """Whether the averages are validated, but are not in the model now."""
    return any(swaps_weights(callback) and not callback._ema_weights_in_model for callback in callbacks)


def swap(model: Any) -> None:
    """The callback's own swap adds and subtracts under TensorFlow, which rounds, and so would change the training."""
    outer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for optimizer in getattr(outer, "optimizers", [outer]):
        if not optimizer.use_ema:
            continue
        pairs = zip(optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True)
        for weight, average in pairs:
            if average is not None:
                values = weight.numpy().copy()
                weight.assign(average)
                average.assign(values)


@contextlib.contextmanager
def in_the_model(model: Any, is_wanted: bool) -> Iterator[None]:
    """Meanwhile the optimizer holds the weights that the training goes on from."""
    with contextlib.ExitStack() as stack:
        if is_wanted:
            swap(model)
            stack.callback(swap, model)
        yield
