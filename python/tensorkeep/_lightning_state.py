"""What is saved of Lightning's model, optimizers and callbacks, and how they take it back."""

from collections.abc import Callable
from typing import Any

from . import _lightning_pruning, _lightning_validated, _optimizers, _sharding, _state
from ._checkpoint import Checkpoint
from ._errors import Error, MismatchError
from ._lightning import pl
from ._patches import Patches
from ._plain import like
from ._restore import prepare_restore, read_part

#: These built the module, may be any objects, and are not read when resuming.
_SETTINGS = ("hyper_parameters", "hparams_name", "hparams_type")


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in _state.SCALARS


def _plain_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """For `load_from_checkpoint`. It would take a default for one that is left out, so these are all or none."""
    given = saved.get("hyper_parameters")
    if not isinstance(given, dict) or not _is_plain(dict(given)):
        return {}
    return {"hyper_parameters": dict(given), **{key: saved[key] for key in ["hparams_name"] if key in saved}}


def require_supported(trainer: Any) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, pl.strategies.DeepSpeedStrategy):
        raise Error(
            "DeepSpeed's state cannot be saved in a run, as its engine keeps the weights in a form of its own\n"
            "  hint: use Lightning's ModelCheckpoint with it"
        )
    if type(strategy).__name__ == "XLAFSDPStrategy":
        raise Error("XLA's FSDP cannot be saved in a run\n  hint: use Lightning's ModelCheckpoint with it")
    if _loads_from_files(strategy) and _lightning_pruning.callbacks_of(trainer):
        raise Error(
            f"ModelPruning's masks cannot be restored under {type(strategy).__name__}\n"
            "  hint: use DDP, or prune the model before it is sharded"
        )


def _loads_from_files(strategy: Any) -> bool:
    """The sharded strategies take no weights from a checkpoint that is handed to them."""
    return not strategy.lightning_restore_optimizer


def can_keep_validated_weights(trainer: Any) -> bool:
    """A sharded strategy resumes from the state dict alone. A run saves an optimizer's evaluation mode by itself."""
    has_modes = any(callable(getattr(optimizer, "eval", None)) for optimizer in trainer.optimizers)
    return not has_modes and not _loads_from_files(trainer.strategy)


def _model_of(trainer: Any) -> Any:
    model = trainer.strategy.model
    return model if _sharding.has_fsdp1(model) else trainer.lightning_module


def capture(trainer: Any) -> dict[str, Any]:
    """As Lightning would save it, hooks and all; but each rank gives only what it holds, and nothing is gathered."""
    model = _model_of(trainer)
    with _sharding.giving_shards(model):
        weights = model.state_dict()
    # Shallow ones, for the hooks to look at. A ZeroRedundancyOptimizer has none until it is gathered.
    slots: list[Any] = [
        {} if hasattr(one, "consolidate_state_dict") else one.state_dict() for one in trainer.optimizers
    ]
    detached, given = dict(weights), iter(slots)
    with Patches() as patches:
        patches.replace(trainer.strategy, "lightning_module_state_dict", lambda: weights)
        patches.replace(trainer.strategy, "optimizer_state", lambda optimizer: next(given))
        saved: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
    settings = _plain_settings(saved)
    for key in _SETTINGS:
        saved.pop(key, None)
        saved.pop(f"datamodule_{key}", None)
    saved |= settings
    # The parameters themselves, so that the run can tell which of the optimizers' is which.
    for name, parameter in () if _sharding.has_fsdp1(model) else model.named_parameters(remove_duplicate=False):
        if name in detached and saved["state_dict"].get(name) is detached[name]:
            saved["state_dict"][name] = parameter
    if "optimizer_states" in saved:
        saved["optimizer_states"] = list(trainer.optimizers)
    return saved


class Loading:
    """Hands a checkpoint to Lightning, which restores it in several stages."""

    def __init__(self, trainer: Any, checkpoint: Checkpoint, *, is_fitting: bool) -> None:
        self._trainer = trainer
        self._finish: Callable[[], None] = lambda: None
        skipped = {_state.RANDOM_STATE_KEY, _state.HOMES_KEY, *_SETTINGS}
        if _loads_from_files(trainer.strategy):
            skipped |= {"state_dict", "optimizer_states"}
        elif not is_fitting:
            skipped.add("optimizer_states")
        self.saved: dict[str, Any] = read_part(checkpoint, [key for key in checkpoint.tree if key not in skipped])
        if is_fitting and checkpoint._core.state_was_removed:
            raise MismatchError(f"{checkpoint.path}: it has kept only its model, so the training cannot go on from it")
        if _loads_from_files(trainer.strategy):
            live = {
                "state_dict": _model_of(trainer),
                **({"optimizer_states": trainer.optimizers} if is_fitting else {}),
            }
            is_partial = not trainer.lightning_module.strict_loading
            self._finish = prepare_restore(live, checkpoint, partial=is_partial, rename=None, generators=is_fitting)
        else:
            _lightning_validated.choose_weights(self.saved, is_fitting)
            _lightning_pruning.fit_weights(self.saved, trainer.lightning_module)

    def hand_over(self) -> None:
        self._finish()
        self._trainer._checkpoint_connector._loaded_checkpoint = self.saved

    def restore_optimizers(self) -> None:
        """In the place of Lightning's own, which matches parameters by their order."""
        optimizers, states = self._trainer.optimizers, self.saved["optimizer_states"]
        names = _optimizers.ParameterNames({"state_dict": _model_of(self._trainer)})
        if len(states) != len(optimizers):
            raise MismatchError(f"the checkpoint has {len(states)} optimizers, but the module has {len(optimizers)}")
        for optimizer, state in zip(optimizers, states, strict=True):
            fitted, misfits = _optimizers.fitted(optimizer, state, names)
            if misfits:
                raise MismatchError("the checkpoint's optimizer does not fit\n  " + "\n  ".join(misfits[:8]))
            _optimizers.load(optimizer, fitted, goes_on=True)

    def restore_schedulers(self) -> None:
        for config, state in zip(self._trainer.lr_scheduler_configs, self.saved["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(like(config.scheduler.state_dict(), state))
