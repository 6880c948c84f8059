"""Saving and resuming a plain training loop."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _state
from ._errors import warn
from ._options import PathLike
from ._run import Run, as_run
from ._schedule import Metrics, Schedule

if TYPE_CHECKING:
    from typing_extensions import Self


def _is_loader(value: object) -> bool:
    return _state.has_state_dict(value) and hasattr(value, "__iter__") and not _state.is_model(value)


class Checkpointer:
    """Saves a plain training loop on a schedule, on SIGTERM and at its end, and resumes it.

    Attributes:
        step: Steps done so far, counting those of earlier processes.
        epoch: Epochs done so far.

    Example:
        >>> saver = tk.Checkpointer(run, state, every_minutes=10)
        >>> for epoch in range(saver.epoch, 20):
        ...     for batch in loader:
        ...         train(batch)
        ...         saver.end_step()
        ...     saver.end_epoch({"val_loss": validate()})
        >>> saver.close()
    """

    def __init__(
        self,
        run: Run | PathLike,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        every_epochs: int | None = None,
    ) -> None:
        _state.require_savable(state)
        self.run, self._state = as_run(run), state
        self._schedule = Schedule(self.run, every_steps, every_minutes, every_epochs)
        whole = {**state, "epochs_done": 0, "epoch_began_at": 0}
        self.step = self.run.restore(whole) or 0
        self.epoch: int = whole.pop("epochs_done")
        self._epoch_began_at: int = whole.pop("epoch_began_at")
        if self.step != self._epoch_began_at and not any(map(_is_loader, state.values())):
            warn("the position in the data cannot be restored: put torchdata's StatefulDataLoader in the state")
        if isinstance(state, dict):
            state.update(whole)
        self._schedule.mark_saved(self.step)
        self._restores = self.run._restores
        self.run.should_stop()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Call after the loop: saves the last step if the schedule has not, waits, and gives the signals back."""
        # After an exception the state may be that of half a step; after a restore, that of another step.
        is_last_steps = sys.exc_info()[0] is None and self.run._restores == self._restores
        try:
            if is_last_steps and self.step != self._schedule.saved_step:
                self.run.save(self.step, self._whole_state())
                self._schedule.mark_saved(self.step)
        finally:
            self.run.close()

    def end_step(self) -> bool:
        """Call after each step. After SIGTERM it saves, and exits; or, if the program has a handler, returns True."""
        self.step += 1
        return self._save_if(self._schedule.is_due_at_step(self.step), None)

    def end_epoch(self, metrics: Metrics = None) -> bool:
        """Call after each epoch, with its scores. An epoch without a call of `end_step` counts as one step."""
        self.epoch += 1
        self.step += self.step == self._epoch_began_at
        self._epoch_began_at = self.step
        return self._save_if(self._schedule.is_due_at_epoch(self.epoch, self.step, metrics), metrics)

    def _whole_state(self) -> dict[str, Any]:
        return {**self._state, "epochs_done": self.epoch, "epoch_began_at": self._epoch_began_at}

    def _save_if(self, is_due: bool, metrics: Metrics) -> bool:
        if stopping := self._schedule.save_if(is_due, self.step, self._whole_state, metrics):
            self._schedule.exit_unless_handled()
        return stopping
