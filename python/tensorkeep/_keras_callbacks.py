"""Callbacks for Keras 3 and tf-keras."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from . import (
    _capture,
    _checkpoint,
    _keras_averages,
    _keras_files,
    _keras_monitors,
    _keras_plan,
    _keras_random,
    _memory,
    _progress,
)
from ._errors import warn
from ._loaded import is_instance
from ._options import PathLike
from ._patches import Patches
from ._restore import restore
from ._run import Run
from ._schedule import SavingCallback, SavingOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MONITORS = "keras_callbacks"
_GENERATORS = "keras_generators"
#: For a model that `fit` builds only at its first batch.
_BUILD = "keras_build"
#: Whether the weights and their moving averages changed places for the save.
_SWAPPED = "keras_swapped_averages"

Logs = Mapping[str, Any] | None


def _scalars(logs: Logs) -> dict[str, float]:
    return {name: float(value) for name, value in (logs or {}).items() if np.ndim(value) == 0}


class _Callback:
    """What both libraries ask of a callback. It derives from neither's class, so that one serves both."""

    model: Any = None
    params: Mapping[str, Any] = {}
    #: For tf-keras, which would otherwise wait for the device after each batch, to hand us its logs as numbers.
    _supports_tf_logs = True

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Mapping[str, Any]) -> None:
        self.params = params

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_implements_"):
            return lambda: name == "_implements_train_batch_hooks" and hasattr(type(self), "on_train_batch_end")
        if name.startswith("on_"):
            return _ignore
        raise AttributeError(name)


def _ignore(*arguments: Any, **keywords: Any) -> None:
    pass


# Keras 3 waits for the device after each batch, unless every callback's hook there is marked so, or may run late.
_ignore._is_default = True  # type: ignore[attr-defined]


class _StartingEpoch:
    """Stands in for the training state that tf-keras's `fit` asks where to start."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def maybe_load_initial_counters_from_ckpt(
        self, steps_per_epoch: int, initial_epoch: int, mode: str
    ) -> tuple[int, int]:
        return self._epoch, 0


class Checkpoint(SavingCallback, _Callback):
    """Saves the model and its optimizer into a run, and resumes from there by itself.

    It saves at each epoch's end, with that epoch's metrics, unless another schedule is given; and after SIGTERM.
    Keras cannot start in mid-epoch, so an epoch that was interrupted begins again, from the saved weights.
    EarlyStopping, ReduceLROnPlateau and ModelCheckpoint get their best scores and their patience back too.

    Args:
        every_epochs, every_steps, every_minutes: The schedule.
        template: Also write a file each epoch, named such as "model-{epoch:02d}-{val_loss:.3f}.keras". Epochs count
            from 1, and a bare name is put in the run's folder.
        prune_template: Remove each such file when the run's retention removes its step. Otherwise all stay.
        state: More to save and restore, such as a random generator.

    Attributes:
        step: Batches done so far, counting those of earlier processes.
    """

    #: Its work at a batch's end needs no logs, and is done outside the hook, which may therefore run late.
    async_safe = True

    def __init__(
        self, run: Run | PathLike, *, state: dict[str, Any] | None = None, **options: "Unpack[SavingOptions]"
    ) -> None:
        super().__init__(run, **options)
        self.step = 0
        self._others: list[Any] = []
        self._patches = Patches()
        self._metadata: dict[str, str] = {}
        self._generators: dict[str, Any] = {}
        self._is_stopping = False
        self._more = {} if state is None else state
        self._position = {"epoch": 0, "batch": 0}

    @property
    def best(self) -> float | None:
        """The best value so far of the run's metric, from this process or an earlier one."""
        entries = self.run.best() if self.run.metric else []
        return entries[0].metrics.get(self.run.metric or "") if entries else None

    def _state(self) -> dict[str, Any]:
        return {**self._more, "model": self.model, "optimizer": self.model.optimizer, "position": self._position}

    def _whole_state(self) -> dict[str, Any]:
        state = {**self._state(), _MONITORS: _keras_monitors.capture(self._others), _GENERATORS: self._generators}
        state.update(self._template.state())
        with contextlib.suppress(TypeError):
            state[_BUILD] = _capture.capture(self.model.get_build_config())
        return state

    def set_params(self, params: Mapping[str, Any]) -> None:
        super().set_params(params)
        self._patches.undo()
        self._others = []
        if (holder := _keras_monitors.holder_of_callbacks()) is not None:
            # It goes after all others, so that it sees what they did.
            self._others = [other for other in holder.callbacks if other is not self]
            holder.callbacks = [*self._others, self]
            self._patches.wrap(holder, "on_train_batch_end", self._end_batch)
        self._generators = _keras_random.make_savable(self.model)

    def on_train_begin(self, logs: Logs = None) -> None:
        self.model._tensorkeep_run_path = self.run.path
        self._metadata, self._is_stopping = _keras_plan.metadata_for(self.model, "model"), False
        self.run.should_stop()
        state = self._state()

        def load(saved: _checkpoint.Checkpoint) -> None:
            tree = saved.tree
            if tree.get(_BUILD) and not self.model.built:
                self.model.build_from_config(tree[_BUILD])
            whole = {**state, _GENERATORS: self._generators} if tree.get(_GENERATORS) else state
            restore(whole, saved)
            state.update({key: whole[key] for key in state})
            if tree.get(_SWAPPED):
                _keras_averages.swap(self.model)
            _keras_monitors.restore(self._others, tree.get(_MONITORS, {}))
            self._template.restore(tree)

        if (entry := self.run.resume(load)) is None:
            return
        self._more.update({key: state[key] for key in self._more})
        self.step, self._position = entry.step, state["position"]
        self._schedule.mark_saved(entry.step)
        epoch, batch = self._position["epoch"], self._position["batch"]
        if batch:
            warn(
                f"the position in the data cannot be restored: epoch {epoch + 1} begins again, not at batch {batch + 1}"
            )
        self._set_first_epoch(epoch)
        _keras_random.pass_over_epochs(epoch)

    def _set_first_epoch(self, epoch: int | None) -> None:
        if not is_instance(self.model, "tf_keras", "Model"):
            self.model._initial_epoch = epoch
        elif epoch is not None:
            self.model._training_state = _StartingEpoch(epoch)
        elif isinstance(getattr(self.model, "_training_state", None), _StartingEpoch):
            self.model._training_state = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._position = {"epoch": epoch, "batch": 0}
        # Now, as `fit` may raise and never tell us that it has ended.
        self._set_first_epoch(None)

    def _end_batch(self, tell_callbacks: Callable[..., None], batch: int, *arguments: Any, **keywords: Any) -> None:
        tell_callbacks(batch, *arguments, **keywords)
        self.step += batch + 1 - self._position["batch"]
        self._position["batch"] = batch + 1
        # The last batch's save waits for the epoch's end, so that resuming need not repeat the epoch.
        if batch + 1 != self.params.get("steps") and self._schedule.end_step(self.step, lambda: self._save(None)):
            self._stop()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._is_stopping:
            return
        self._position = {"epoch": epoch + 1, "batch": 0}
        scores, swaps = _scalars(logs), _keras_averages.are_only_scored(self._others)
        if self._template:
            fields = {**scores, "epoch": epoch + 1}
            with _keras_averages.in_the_model(self.model, swaps):
                _keras_files.write(self.model, self._template.path_for(fields))
            self._template.record(self.step, fields)
        if self._schedule.saved_step:
            self._template.prune(_keras_files.remove)
        is_last = epoch + 1 == self.params.get("epochs") or self.model.stop_training
        if self._schedule.end_epoch(
            epoch + 1, self.step, lambda: self._save(scores, swaps), has_scores=bool(scores), is_due=is_last
        ):
            self._stop()

    def on_train_end(self, logs: Logs = None) -> None:
        self._patches.undo()
        self._set_first_epoch(None)
        self.run.close()
        self._template.prune(_keras_files.remove)

    def _save(self, metrics: Mapping[str, float] | None, swaps: bool = False) -> None:
        with _keras_averages.in_the_model(self.model, swaps):
            state = {**self._whole_state(), _SWAPPED: swaps}
            self.run.save(self.step, state, metrics, roles={_GENERATORS: "other"}, metadata=self._metadata)

    def _stop(self) -> None:
        self._schedule.exit_unless_handled()
        self.model.stop_training = self._is_stopping = True


class Progress(_Callback):
    """A tqdm bar for each epoch, for terminals, notebooks and log files. Give `fit` `verbose=0` with it."""

    async_safe = True
    #: To read the logs is to wait for the device.
    _SECONDS_BETWEEN_LOOKS = 0.2

    def __init__(self, *, file: TextIO | None = None, log_every: float = 30) -> None:
        self._progress = _progress.Progress(file=file, log_every=log_every)
        self._done, self._looked_at = 0, 0.0
        self._lock = threading.Lock()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._progress.epochs, self._done = self.params.get("epochs"), 0
        self._progress.begin(epoch, self.params.get("steps"))

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # Keras 3 calls this on several threads, and so not always in order.
        with self._lock:
            if batch < self._done:
                return
            if time.monotonic() - self._looked_at > self._SECONDS_BETWEEN_LOOKS:
                self._progress.show(_scalars(logs))
                self._looked_at = time.monotonic()
            self._progress.advance(batch + 1 - self._done)
            self._done = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._progress.show(_scalars(logs))
        self._progress.end()


class MemoryWatch(_Callback, _memory.MemoryWatch):
    """`tensorkeep.MemoryWatch` for each epoch. It records in the `Checkpoint` callback's run, unless given another."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.run is None and (path := getattr(self.model, "_tensorkeep_run_path", None)):
            self.run = Run(path)
        self.end_epoch(epoch)

    def on_train_end(self, logs: Logs = None) -> None:
        self.close()
