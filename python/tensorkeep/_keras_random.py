"""What is random in Keras's `fit`, and lies outside the model's variables: tf-keras's dropout, and the data's order."""

import inspect
import sys
from typing import Any

from ._errors import warn


def make_savable(model: Any) -> dict[str, Any]:
    """tf-keras's random layers keep their state inside a kernel. Gives each a variable for it, and returns those."""
    found = {}
    layers = [
        layer for layer in model._flatten_layers() if hasattr(getattr(layer, "_random_generator", None), "_rng_type")
    ]
    for number, layer in enumerate(layers):
        source = layer._random_generator
        if source._rng_type == source.RNG_LEGACY_STATEFUL:
            source._rng_type, source._built = source.RNG_STATEFUL, False
            model.train_function = None
        with model.distribute_strategy.scope():
            source._maybe_init()
        if source._generator is not None:
            found[str(number)] = source._generator.state
    return found


def _locals_of_fit() -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame:
        is_of_keras = frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
        if is_of_keras and frame.f_code.co_name == "fit":
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def pass_over_epochs(count: int) -> None:
    """From within `fit`, which would shuffle a resumed training's data as it did the first epoch's."""
    found = _locals_of_fit()
    if "epoch_iterator" in found:
        has_epochs = _pass_in_keras_3(found["epoch_iterator"], count)
    else:
        has_epochs = "data_handler" in found and _pass_in_tf_keras(found["data_handler"], count)
    if count and not has_epochs:
        warn("the position in the data cannot be restored: it is one stream through all epochs, which begins again")
    elif count and (hook := _own_hook_of(found.get("x"))):
        warn(f"what {hook} has done, such as shuffling, cannot be restored")
    elif count and _draws_ahead(found.get("epoch_iterator")):
        warn("with steps_per_epoch on PyTorch, the random numbers from here on differ from an unbroken run's")


def _own_hook_of(data: Any) -> str | None:
    for name in ("on_epoch_begin", "on_epoch_end"):
        if (hook := getattr(data, name, None)) and not hook.__module__.startswith(("keras.", "tf_keras.")):
            return f"{type(data).__name__}.{name}"
    return None


def _backend() -> str:
    return str(sys.modules["keras"].backend.backend())


def _draws_ahead(epochs: Any) -> bool:
    """The next epoch's loader is then started before the save, and that draws a number."""
    return epochs is not None and epochs.steps_per_epoch is not None and _backend() == "torch"


def _pass_in_keras_3(epochs: Any, count: int) -> bool:
    adapter = epochs.data_adapter
    if hasattr(adapter, "_epoch"):
        adapter._epoch += count
    elif type(adapter).__name__ == "TFDatasetAdapter":
        # Each iterator draws the next shuffle. On TensorFlow, Keras makes two an epoch once it knows its length.
        makes_two = _backend() == "tensorflow" and epochs.steps_per_epoch is None
        for _ in range(2 * count - (adapter.num_batches is None) if makes_two else count):
            iter(adapter._dataset)
    elif type(adapter).__name__ == "GeneratorDataAdapter":
        return False
    return epochs.steps_per_epoch in (None, adapter.num_batches)


def _pass_in_tf_keras(handler: Any, count: int) -> bool:
    kind = type(handler._adapter).__name__
    if kind == "DatasetAdapter" and handler._adapter.should_recreate_iterator():
        for _ in range(count):
            iter(handler._dataset)
    elif kind in ("TensorLikeDataAdapter", "GenericArrayLikeDataAdapter") and hasattr(handler._dataset, "skip"):
        handler._dataset = handler._dataset.skip(count * handler.inferred_steps)
    else:
        return bool(handler._adapter.should_recreate_iterator())
    return True
