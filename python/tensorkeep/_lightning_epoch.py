"""What the hooks and the logging of Lightning have built up so far, and its own checkpoints leave out."""

import sys
from collections.abc import Mapping
from typing import Any

from ._errors import warn
from ._lightning import pl
from ._loaded import is_instance


def metrics_of(trainer: Any) -> dict[str, Any]:
    modules = trainer.lightning_module.named_modules()
    return {name: module for name, module in modules if is_instance(module, "torchmetrics", "Metric")}


def _sums_of(result: Any) -> list[str]:
    return ["value", "cumulated_batch_size"] if result.meta.is_mean_reduction else ["value"]


def capture(trainer: Any, at_epoch_end: bool) -> dict[str, Any]:
    if at_epoch_end:
        return {}
    return {
        "accumulated_batches": trainer.accumulate_grad_batches,
        "sums": {
            key: {name: getattr(result, name).item() for name in _sums_of(result)}
            for key, result in trainer.fit_loop.epoch_loop._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        },
        "torchmetrics": {
            name: {"updates": metric.update_count, "state": metric.metric_state}
            for name, metric in metrics_of(trainer).items()
            if metric.update_count
        },
    }


def _prepares_epochs(owner: Any) -> bool:
    """Leaves out the callbacks that only show something, and those whose work is restored."""
    kinds = pl.callbacks
    known = (kinds.ProgressBar, kinds.LearningRateMonitor, kinds.BaseFinetuning, kinds.GradientAccumulationScheduler)
    return not isinstance(owner, known) and pl.utilities.model_helpers.is_overridden("on_train_epoch_start", owner)


def restore(trainer: Any, saved: Mapping[str, Any], at_epoch_end: bool) -> None:
    if at_epoch_end:
        return
    if any(isinstance(callback, pl.callbacks.GradientAccumulationScheduler) for callback in trainer.callbacks):
        trainer.accumulate_grad_batches = saved["accumulated_batches"]
    for owner in filter(_prepares_epochs, (trainer.lightning_module, *trainer.callbacks)):
        warn(
            f"the training goes on within an epoch, for which {type(owner).__name__}.on_train_epoch_start is not called"
        )
    for name, metric in metrics_of(trainer).items():
        if one := saved["torchmetrics"].get(name):
            for key, value in one["state"].items():
                setattr(metric, key, pl.utilities.move_data_to_device(value, metric.device))
            metric._update_count = one["updates"]


def add_sums(trainer: Any, sums: dict[str, Any]) -> None:
    """Lightning has a place for a sum only once it is logged. Those that have one are taken from `sums`."""
    results, torch = trainer.fit_loop.epoch_loop._results, sys.modules["torch"]
    for key in sums.keys() & results.keys():
        result = results[key]
        is_sum = result.meta.is_mean_reduction or result.meta.is_sum_reduction
        for name, value in sums.pop(key).items():
            live = getattr(result, name)
            setattr(result, name, (torch.add if is_sum else result.meta.reduce_fx)(live, live.new_tensor(value)))
