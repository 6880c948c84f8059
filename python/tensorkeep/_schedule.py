"""When to save: the part that every training loop and callback shares."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from ._options import PathLike
from ._run import Run, as_run

Metrics = Mapping[str, Any] | None


class Schedule:
    """Saves into a run by steps, minutes or epochs: every epoch, if nothing else is asked for."""

    def __init__(
        self, run: Run, every_steps: int | None, every_minutes: float | None, every_epochs: int | None
    ) -> None:
        if any(
            every is not None and (isinstance(every, str) or every <= 0)
            for every in (every_steps, every_minutes, every_epochs)
        ):
            raise ValueError("every_steps, every_minutes and every_epochs must be positive numbers")
        self._run, self._steps, self._minutes = run, every_steps, every_minutes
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

    def is_due_at_epoch(self, epochs_done: int, step: int, metrics: Metrics) -> bool:
        """Under a schedule by steps or minutes, a run that seeks its best also saves the weights that earned scores.

        A step that was saved just before the epoch's end is saved again, as the epoch's end.
        """
        is_candidate = bool(metrics and (self._run.metric or self._run._rules["keep_best"]))
        is_epochs_turn = epochs_done % self._epochs == 0 if self._epochs else is_candidate
        return is_epochs_turn or step == self.saved_step or self.is_due_at_step(step)

    def save_if(self, is_due: bool, step: int, state: Callable[[], Any], metrics: Metrics = None) -> bool:
        """Saves `state()`, unless that is None, if any rank is due or has been signalled. Says whether to stop."""
        is_due, stopping = self._run._agree_on(is_due)
        if is_due or stopping:
            if (saved := state()) is not None:
                self._run.save(step, saved, metrics)
            self.mark_saved(step)
        if stopping:
            self._run.wait()
        return stopping

    def exit_unless_handled(self) -> None:
        """After the save that a signal asked for: end the program, unless it has its own handler to decide that."""
        stop = self._run._stop
        if stop.received and not stop.has_own_handler():
            self._run.close()
            raise SystemExit(128 + stop.received)


class SavingOptions(TypedDict, total=False):
    every_epochs: int | None
    every_steps: int | None
    every_minutes: float | None
    template: PathLike | None


class SavingCallback:
    """What the `Checkpoint` callbacks of all frameworks hold."""

    def __init__(
        self,
        run: Run | PathLike,
        *,
        every_epochs: int | None = None,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        template: PathLike | None = None,
    ) -> None:
        self.run = as_run(run)
        self._schedule = Schedule(self.run, every_steps, every_minutes, every_epochs)
        self._template = "" if template is None else os.fspath(template)

    def _path_for(self, fields: Mapping[str, Any]) -> str:
        name = self._template.format(**fields)
        return name if os.path.dirname(name) else os.path.join(self.run.path, name)
