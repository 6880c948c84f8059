"""Saving and resuming a plain training loop."""

import contextlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _capture, _gradients, _loaders, _optimizers, _state
from ._errors import warn
from ._options import PathLike
from ._run import Run, as_run
from ._schedule import Metrics, Schedule
from ._witness import Witness

if TYPE_CHECKING:
    from typing_extensions import Self


def _is_loader(value: object) -> bool:
    return _state.has_state_dict(value) and hasattr(value, "__iter__") and not _state.is_model(value)


class Checkpointer:
    """Saves a plain training loop on a schedule, on SIGTERM and at its end, and resumes it.

    Attributes:
        step: Steps done so far, counting those of earlier processes.
        epoch: Epochs done so far.
        first_batch: The number of the batch that this epoch's loop starts with: `enumerate(loader, first_batch)`.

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
        self._schedule = Schedule(self.run, every_steps, every_minutes, every_epochs)
        self._positions = {key: _loaders.Position(part) for key, part in state.items() if _loaders.needs_position(part)}
        self._handled_exception = sys.exc_info()[1]
        self.step, self.epoch, self.first_batch, self._epoch_began_at = 0, 0, 0, 0
        self._optimizers = [part for _, part in _state.objects_in(state) if _optimizers.is_optimizer(part)]
        self._gradients = _gradients.Watch(map(_optimizers.inner, self._optimizers))
        self._undo = contextlib.ExitStack()
        try:
            self._resume()
        except BaseException:
            self._release()
            raise
        self._schedule.mark_saved(self.step)
        self._restore_count = self.run.restore_count
        self._witness = Witness(state, list(self._positions.values()))
        self.run.should_stop()

    def _resume(self) -> None:
        whole = self._whole_state()
        _capture.require_savable(whole)
        self.step = self.run.restore(whole) or 0
        self.epoch, self._epoch_began_at = whole.pop("epochs_done"), whole.pop("epoch_began_at")
        if isinstance(self._state, dict):
            self._state.update({key: part for key, part in whole.items() if key not in self._positions})
        loaders = [part for _, part in _state.objects_in(whole) if _is_loader(part)]
        for position in self._positions.values():
            position.is_just_resumed = self.step > 0
        if self.step == self._epoch_began_at:
            return
        self.first_batch = max(map(_loaders.batches_given, [*loaders, *self._positions.values()]), default=0)
        if not loaders and not self._positions:
            warn("the position in the data cannot be restored: put the loader in the state, or find it from the step")
        # Many loops clear the gradients at the top of each epoch, which an unbroken training has passed by now.
        if self._gradients.hold():
            for position in self._positions.values():
                position.before_going_on = self._gradients.put_back
            for loader in filter(_loaders.is_loader, loaders):
                self._undo.callback(_loaders.before_next_pass(loader, self._gradients.put_back))
        for loader in loaders:
            _loaders.warn_of_workers(loader)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._close(saves=exception is None)

    def close(self) -> None:
        """Call after the loop: saves the last step if the schedule has not, waits, and gives the signals back.

        While an exception is handled that came after the last step, it saves only if no further step had begun.
        """
        exception = sys.exc_info()[1]
        # Other ranks may be elsewhere, and would not join the save.
        is_unchanged = self.run.world_size == 1 and self._witness.is_unchanged()
        is_whole = exception is None or exception is self._handled_exception or is_unchanged
        if not is_whole and self.step != self._schedule.saved_step:
            warn(f"step {self.step} was not saved, as {type(exception).__name__} may have interrupted the next")
        self._close(saves=is_whole)

    def _close(self, saves: bool) -> None:
        # After a restore the state is that of another step.
        is_last_steps = saves and self.run.restore_count == self._restore_count
        try:
            if is_last_steps and self.step != self._schedule.saved_step:
                self._save(None)
                self._schedule.mark_saved(self.step)
        finally:
            self._witness.close()
            self._release()
            self.run.close()

    def _release(self) -> None:
        self._undo.close()
        self._gradients.close()
        for position in self._positions.values():
            position.close()

    def end_step(self) -> bool:
        """Call after each step. After SIGTERM it saves, and exits; or, if the program has a handler, returns True."""
        self.step += 1
        stopping = not self._is_accumulating() and self._schedule.end_step(self.step, lambda: self._save(None))
        return self._after_step(stopping)

    def end_epoch(self, metrics: Metrics = None) -> bool:
        """Call after each epoch, with its scores. An epoch without a call of `end_step` counts as one step."""
        self.epoch, self.first_batch = self.epoch + 1, 0
        self.step += self.step == self._epoch_began_at
        self._epoch_began_at = self.step
        for position in self._positions.values():
            position.end_epoch()
        stopping = self._schedule.end_epoch(
            self.epoch, self.step, lambda: self._save(metrics), has_scores=bool(metrics)
        )
        return self._after_step(stopping)

    def _after_step(self, stopping: bool) -> bool:
        self._handled_exception = sys.exc_info()[1]
        self._witness.look()
        self._gradients.let_go()
        for position in self._positions.values():
            position.is_just_resumed = False
        if stopping:
            self._schedule.exit_unless_handled()
        return stopping

    def _is_accumulating(self) -> bool:
        """A save that waits for the step that uses the gradients need not hold them."""
        return any(map(_optimizers.is_accumulating, self._optimizers))

    def _whole_state(self) -> dict[str, Any]:
        return {**self._state, **self._positions, "epochs_done": self.epoch, "epoch_began_at": self._epoch_began_at}

    def _save(self, metrics: Metrics) -> None:
        self.run.save(self.step, self._whole_state(), metrics)
