"""Where Lightning's loops and loaders are between two batches or two epochs, and how they get there again."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from . import _capture, _gradients, _lightning_epoch, _lightning_pruning, _loaders, _sharding, _state
from ._checkpoint import Checkpoint
from ._errors import warn
from ._lightning import pl, scalars
from ._lightning_freezing import Freezing
from ._patches import Patches
from ._restore import restore

AT_EPOCH_END = "at_epoch_end"
_KEY = "tensorkeep_loop"
ROLES = {_KEY: "other", _lightning_pruning.KEY: "other"}


class LoopPosition:
    """Lightning's own resume expects a checkpoint from within a hook. Ours is from between two turns of a loop.

    Args:
        is_active: False while a tuner has borrowed the loops.
    """

    def __init__(self, trainer: Any, patches: Patches, is_active: Callable[[], bool]) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._is_active = is_active
        #: For each training loader, whatever keeps its place: itself, a Position, or nothing.
        self._keepers: list[Any] = []
        #: Of a loader without a length, Lightning fetches a batch ahead. This is from before that.
        self._before_fetch: dict[str, Any] = {}
        self._checkpoint: Checkpoint | None = None
        self._saved: Mapping[str, Any] = {}
        self._is_at_epoch_end = False
        self._pruning: Mapping[str, Any] | None = None
        #: Of what was logged in the epoch that is resumed.
        self._sums: dict[str, Any] = {}
        self._gradients = _gradients.Watch()
        self._freezing = Freezing(trainer.lightning_module)
        #: What the script has not frozen as it was. The hooks at an epoch's start may yet see to that.
        self._switched: set[str] = set()
        patches.wrap(self._loop, "_load_combined_loader_states", self._set_up_loaders)
        patches.wrap(self._loop._data_source, "dataloader", self._make_loaders)
        patches.wrap(self._loop, "on_advance_start", self._start_epoch)
        patches.wrap(self._loop.epoch_loop, "reset", self._reset)
        patches.wrap(self._loop.epoch_loop, "advance", self._advance)
        patches.wrap(self._loop.epoch_loop, "on_advance_end", self._validate)

    def start_fitting(self) -> None:
        """By now the model is built and wrapped, and has its optimizers."""
        self._gradients = _gradients.Watch(self._trainer.optimizers)
        self._freezing = Freezing(self._trainer.lightning_module)

    def close(self) -> None:
        self._gradients.close()
        self._release_loaders()

    def _release_loaders(self) -> None:
        for keeper in self._keepers:
            if isinstance(keeper, _loaders.Position):
                keeper.close()
        self._keepers = []

    def add_to(self, saved: dict[str, Any], at_epoch_end: bool) -> None:
        saved["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        if at_epoch_end and self._sums:
            warn(f"{min(self._sums)} was last logged before the resume, so this epoch lacks it")
        _lightning_pruning.add_to(saved, self._trainer)
        saved[AT_EPOCH_END] = at_epoch_end
        saved[_KEY] = {
            **({"loaders": self._loader_states()} if at_epoch_end or not self._before_fetch else self._before_fetch),
            "loaded_in_epoch": self._loop._last_train_dl_reload_epoch,
            "validation_workers": [_loaders.has_lasting_workers(one) for one in self._validation_loaders()],
            "metrics": scalars(self._trainer.callback_metrics),
            "epoch": _lightning_epoch.capture(self._trainer, at_epoch_end) | self._freezing.capture(),
        }

    def go_on_from(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        """Call it once Lightning has restored its loops' counters."""
        # Version 0.1.0 left the loaders' states with Lightning's, and saved just before the epoch was counted as done.
        own_states = saved["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
        self._checkpoint, self._saved = checkpoint, saved.get(_KEY, {"own_states": own_states})
        self._is_at_epoch_end = saved[AT_EPOCH_END]
        self._pruning = saved.get(_lightning_pruning.KEY)
        self._loop._combined_loader_states_to_load = []
        # Lightning clears them before it starts its loops.
        has_gradients = self._gradients.hold()
        if self._is_at_epoch_end:
            for progress in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
                progress.completed = progress.processed
            self._end_restart()
        elif self._loop.epoch_loop._should_accumulate() and not has_gradients:
            warn("the checkpoint is from a validation between two optimizer steps, and lacks the gradients up to it")

    def _end_restart(self) -> None:
        """From here on the loops run as those of an unbroken training."""
        pl.loops.loop._Loop.restarting.fset(self._loop, False)
        self._loop._resuming_from_checkpoint = False

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _validation_loaders(self) -> list[Any]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _loader_states(self) -> list[Any]:
        return [None if keeper is None else keeper.state_dict() for keeper in self._keepers]

    def _saved_loader_states(self) -> list[Any]:
        if "loaders" not in self._saved:
            own = iter(self._saved["own_states"])
            return [next(own, None) if _state.has_state_dict(loader) else None for loader in self._loaders()]
        states = list(self._saved["loaders"])
        return states if len(states) == len(self._keepers) else [None] * len(self._keepers)

    def _make_loaders(self, make: Callable[[], Any]) -> Any:
        """They may depend on the epoch that they are made in."""
        progress = self._loop.epoch_progress.current
        epoch = progress.completed
        if self._checkpoint is not None:
            progress.completed = self._saved.get("loaded_in_epoch", epoch)
        try:
            return make()
        finally:
            progress.completed = epoch

    def _set_up_loaders(self, load_own_states: Callable[[], None]) -> None:
        """Lightning calls this just before it starts a new set of loaders."""
        load_own_states()
        if not self._is_active():
            return
        self._release_loaders()
        for loader in self._loaders():
            if _loaders.needs_position(loader):
                self._keepers.append(_loaders.Position(loader))
            else:
                self._keepers.append(loader if _state.has_state_dict(loader) else None)
        if self._checkpoint is not None and not self._is_at_epoch_end:
            self._load_within_epoch()

    def _load_within_epoch(self) -> None:
        for loader, keeper, state in zip(self._loaders(), self._keepers, self._saved_loader_states(), strict=True):
            pl.loops.fit_loop._set_sampler_epoch(loader, self._loop.epoch_progress.current.processed)
            if not _fits(loader, keeper, state):
                warn(f"the position in the data cannot be restored: a {type(loader).__name__} begins its epoch again")
                continue
            keeper.load_state_dict(state)
            if keeper is loader:
                _loaders.warn_of_workers(loader)
        _state.set_generators(_state.global_generators(), self._saved.get("generators", {}))

    def _load_between_epochs(self) -> None:
        for loader, keeper, state in zip(self._loaders(), self._keepers, self._saved_loader_states(), strict=True):
            if not _fits(loader, keeper, state):
                continue
            if _loaders.is_position(state):
                keeper.load_state_dict({**state, "batches": None})
            else:
                _loaders.load_between_epochs(loader, state)

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._checkpoint is not None and self._is_at_epoch_end and self._is_active():
            self._load_between_epochs()
            self._finish_resuming()
        self._sums = {}
        start()

    def _reset(self, reset: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            if self._checkpoint is not None:
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            reset()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._checkpoint is not None and self._is_active():
            self._end_restart()
            self._finish_resuming()
        if self._switched:
            self._warn_of_switches()
        self._before_fetch = {}
        if getattr(fetcher, "batches", None) and self._is_active():
            generators = _capture.capture(_state.global_generators())
            self._before_fetch = {"loaders": copy.deepcopy(self._loader_states()), "generators": generators}
        advance(fetcher)
        if self._sums:
            _lightning_epoch.add_sums(self._trainer, self._sums)

    def _warn_of_switches(self) -> None:
        switched, self._switched = self._switched, set()
        if still := switched & self._freezing.switched_otherwise(self._saved["epoch"]):
            warn(f"{min(still)} is not as it was when the checkpoint was saved")

    def _validate(self, validate: Callable[[Any], None], fetcher: Any) -> None:
        """A request to stop brings a validation that an unbroken training does not have, and that draws numbers."""
        trainer, generators = self._trainer, {}
        if trainer.should_stop and self._is_active():
            trainer.should_stop = False
            if not self._loop.epoch_loop._should_check_val_fx(fetcher):
                generators = _capture.capture(_state.global_generators())
            trainer.should_stop = True
        validate(fetcher)
        if generators:
            _state.set_generators(_state.global_generators(), generators)

    def _finish_resuming(self) -> None:
        """By now all that draws random numbers on the way to the first batch has done so."""
        checkpoint, self._checkpoint = self._checkpoint, None
        assert checkpoint is not None
        for loader, had_workers in zip(
            self._validation_loaders(), self._saved.get("validation_workers", ()), strict=False
        ):
            if had_workers:
                _loaders.start_lasting_workers(loader)
        self._loop._last_train_dl_reload_epoch = self._saved.get("loaded_in_epoch", self._trainer.current_epoch)
        for name, value in self._saved.get("metrics", {}).items():
            self._trainer.callback_metrics.setdefault(name, sys.modules["torch"].tensor(value))
        _lightning_pruning.restore(self._trainer, self._pruning)
        self._pruning = None
        self._gradients.put_back()
        if "epoch" in self._saved:
            _lightning_epoch.restore(self._trainer, self._saved["epoch"], self._is_at_epoch_end)
            self._freezing.restore(self._saved["epoch"])
            self._switched = self._freezing.switched_otherwise(self._saved["epoch"])
            self._sums = dict(self._saved["epoch"].get("sums", {}))
        _sharding.warn_of_new_buckets(self._trainer.strategy.model)
        restore({}, checkpoint)


def _fits(loader: Any, keeper: Any, state: Any) -> bool:
    if _loaders.is_position(state):
        return isinstance(keeper, _loaders.Position)
    return state is not None and _state.has_state_dict(loader)
