"""When to save: the part that every training loop and callback shares."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _state
from ._errors import warn
from ._options import PathLike
from ._run import Run, as_run

if TYPE_CHECKING:
    from typing_extensions import Self


class Schedule:
    """By steps, minutes or epochs: every epoch, if nothing else is asked for."""

    def __init__(self, every_steps: int | None, every_minutes: float | None, every_epochs: int | None) -> None:
        if any(every is not None and every <= 0 for every in (every_steps, every_minutes, every_epochs)):
            raise ValueError("every_steps, every_minutes and every_epochs must be positive")
        self._steps, self._minutes = every_steps, every_minutes
        self._epochs = every_epochs or (None if every_steps or every_minutes else 1)
        self.mark_saved(0)

    def mark_saved(self, step: int) -> None:
        self.saved_step, self._saved_at = step, time.monotonic()

    def is_due_at_step(self, step: int) -> bool:
        # A trainer may take several steps between two calls.
        if self._steps and step // self._steps > self.saved_step // self._steps:
            return True
        return bool(
            self._minutes and step != self.saved_step and time.monotonic() - self._saved_at >= 60 * self._minutes
        )

    def is_due_at_epoch(self, epochs_done: int, step: int, run: Run, metrics: Mapping[str, Any] | None) -> bool:
        """Under a schedule by steps or minutes, a run that seeks its best also saves the weights that earned scores.

        A step that was saved just before the epoch's end is saved again, as the epoch's end.
        """
        is_candidate = bool(metrics and (run.metric or run._rules["keep_best"]))
        return step == self.saved_step or (epochs_done % self._epochs == 0 if self._epochs else is_candidate)


def exit_if_stopped(run: Run) -> None:
    """After the save that a signal asked for: end the program, unless it has a handler of its own to decide that."""
    run.wait()
    if run._stop.received and not run._stop.has_own_handler():
        run.close()
        raise SystemExit(128 + run._stop.received)


def _is_loader(value: object) -> bool:
    return _state.has_state_dict(value) and hasattr(value, "__iter__") and not _state.is_model(value)


class Checkpointer:
    """Saves a plain training loop on a schedule and on SIGTERM, and resumes it.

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
        self.run, self._state = as_run(run), state
        self._schedule = Schedule(every_steps, every_minutes, every_epochs)
        whole = {**state, "epochs_done": 0, "epoch_began_at": 0}
        self.step = self.run.restore(whole) or 0
        self.epoch: int = whole.pop("epochs_done")
        self._epoch_began_at: int = whole.pop("epoch_began_at")
        if self.step != self._epoch_began_at and not any(map(_is_loader, state.values())):
            warn("the position in the data cannot be restored: put torchdata's StatefulDataLoader in the state")
        if isinstance(state, dict):
            state.update(whole)
        self._schedule.mark_saved(self.step)
        self.run.should_stop()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Call after the loop: waits for the last save, and gives the signals back."""
        self.run.close()

    def end_step(self) -> bool:
        """Call after each step. After SIGTERM it saves, and exits; or, if the program has a handler, returns True."""
        self.step += 1
        return self._save_if(self._schedule.is_due_at_step(self.step), None)

    def end_epoch(self, metrics: Mapping[str, Any] | None = None) -> bool:
        """Call after each epoch, with its scores."""
        self.epoch += 1
        self._epoch_began_at = self.step
        return self._save_if(self._schedule.is_due_at_epoch(self.epoch, self.step, self.run, metrics), metrics)

    def _save_if(self, is_due: bool, metrics: Mapping[str, Any] | None) -> bool:
        is_due, stopping = self.run._agree_on(is_due)
        if is_due or stopping:
            position = {"epochs_done": self.epoch, "epoch_began_at": self._epoch_began_at}
            self.run.save(self.step, {**self._state, **position}, metrics)
            self._schedule.mark_saved(self.step)
        if stopping:
            exit_if_stopped(self.run)
        return stopping
