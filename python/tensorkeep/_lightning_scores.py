"""Lightning goes on showing each metric's last value, which other weights may have earned."""

from collections.abc import Mapping
from typing import Any

from ._arrays import address_of
from ._lightning import scalars
from ._loaded import is_torch


def _is_same(old: Any, new: Any) -> bool:
    """Each look at a logged value gives a new tensor, over the same memory."""
    return old is new or (is_torch(old) and is_torch(new) and address_of(old) == address_of(new) != 0)


class Scores:
    def __init__(self) -> None:
        #: For each metric, the step that it was last logged at.
        self.measured_at: dict[str, int] = {}
        self._seen: Mapping[str, Any] = {}

    def pass_over(self, trainer: Any) -> None:
        # The public property would wait for the device.
        self._seen = dict(trainer._logger_connector._callback_metrics)

    def look(self, trainer: Any) -> None:
        before = self._seen
        self.pass_over(trainer)
        new = [name for name, value in self._seen.items() if not _is_same(before.get(name), value)]
        self.measured_at |= dict.fromkeys(new, trainer.global_step)

    def of_this_step(self, trainer: Any) -> dict[str, float]:
        metrics = scalars(trainer.callback_metrics)
        self.look(trainer)
        return {name: value for name, value in metrics.items() if self.measured_at.get(name) == trainer.global_step}
