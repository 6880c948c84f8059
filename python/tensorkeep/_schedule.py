"""When to save: the part that every training loop and callback shares."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from ._options import PathLike
from ._paths import absolute, expanded
from ._run import Run, as_run
from ._template_files import TemplateFiles

Metrics = Mapping[str, Any] | None


class Schedule:
    """Saves into a run by steps, minutes or epochs, and when a signal asks: every epoch, if nothing else is asked for.

    It is for trainers: call `end_step` and `end_epoch` on every rank, where the state is one that can be resumed.

    Attributes:
        saved_step: The last that was saved, or resumed from.
        stop_signal: After either method has returned True: the signal that asked for it, if one did.
    """

    def __init__(
        self,
        run: Run,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        every_epochs: int | None = None,
    ) -> None:
        if any(
            every is not None and (isinstance(every, str) or every <= 0)
            for every in (every_steps, every_minutes, every_epochs)
        ):
            raise ValueError("every_steps, every_minutes and every_epochs must be positive numbers")
        self._run, self._steps, self._minutes = run, every_steps, every_minutes
        self._epochs = every_epochs or (None if every_steps or every_minutes else 1)
        self.stop_signal: int | None = None
        self.mark_saved(0)

    def mark_saved(self, step: int) -> None:
        """Record that `step` is already saved. Call it after a resume."""
        self.saved_step, self._saved_at = step, time.monotonic()

    def end_step(self, step: int, save: Callable[[], None], *, is_due: bool = False) -> bool:
        """Calls `save` if it is time, or if `is_due`, which must be the same on every rank. Says whether to stop.

        It waits for no other rank unless it saves, so a signal or the clock takes effect a step or so late.
        """
        is_due = is_due or self._is_due_by_steps(step)
        is_time, stopping = self._run.agree(self._is_time(step), wait=is_due)
        return self._save_if(is_due or is_time, stopping, step, save)

    def end_epoch(
        self, epochs_done: int, step: int, save: Callable[[], None], *, has_scores: bool = False, is_due: bool = False
    ) -> bool:
        """Like `end_step`, for the end of an epoch. It waits for the other ranks.

        Under a schedule by steps or minutes, a run that seeks its best also saves the weights that earned scores.
        A step that was saved just before the epoch's end is saved again, as the epoch's end.
        """
        is_candidate = has_scores and bool(self._run.metric or self._run.rules["keep_best"])
        is_epochs_turn = epochs_done % self._epochs == 0 if self._epochs else is_candidate
        is_due = is_due or is_epochs_turn or step == self.saved_step or self._is_due_by_steps(step)
        return self._save_if(*self._run.agree(is_due or self._is_time(step)), step, save)

    def exit_unless_handled(self) -> None:
        """After the save that a signal asked for: end the program, unless it has its own handler to decide that."""
        if number := self._run.stop_signal:
            self._run.close()
            raise SystemExit(128 + number)

    def _is_due_by_steps(self, step: int) -> bool:
        # A trainer may take several steps between two calls.
        return bool(self._steps and step // self._steps > self.saved_step // self._steps)

    def _is_time(self, step: int) -> bool:
        return bool(
            self._minutes and step != self.saved_step and time.monotonic() - self._saved_at >= 60 * self._minutes
        )

    def _save_if(self, is_due: bool, stopping: bool, step: int, save: Callable[[], None]) -> bool:
        self.stop_signal = self._run.stop_signal if stopping else None
        if is_due or stopping:
            save()
            self.mark_saved(step)
        return stopping


def step_at(run: Run, path: PathLike) -> int | None:
    """The step of `run` that a trainer was told to start from, if that is what `path` names."""
    wanted = absolute(path).rstrip("/")
    if os.path.dirname(wanted) != run.path.rstrip("/"):
        return None
    return next((entry.step for entry in run.history() if entry.path == wanted), None)


class SavingOptions(TypedDict, total=False):
    every_epochs: int | None
    every_steps: int | None
    every_minutes: float | None
    template: PathLike | None
    prune_template: bool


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
        prune_template: bool = False,
    ) -> None:
        self.run = as_run(run)
        self._schedule = Schedule(self.run, every_steps, every_minutes, every_epochs)
        self._template = TemplateFiles(self.run, "" if template is None else expanded(template), prune_template)
