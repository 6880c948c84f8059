"""The weights that a validation scored, which hooks may change before the step is saved.

The step's state dict, which is what is exported, then holds the validated weights. The later ones are kept beside it
for a resume.

That is done only where a trained weight has changed, so a frozen teacher may follow its student. Two kinds of tensor
are always saved as they are: what the validation has fitted, such as a threshold or a temperature, and a moving average
that changed places with the model for it.
"""

import sys
from collections.abc import Mapping
from typing import Any

from . import _lightning_epoch, _lightning_pruning
from ._errors import warn
from ._lightning import pl

KEY = "tensorkeep_after_validation"
#: Summing widens the elements, so this bounds the memory that it takes.
_ELEMENTS_AT_ONCE = 1 << 22

Checksum = list[list[int]]


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and not value.is_meta


def _weights_of(trainer: Any) -> dict[str, Any]:
    """A pruned weight is there both as its parts and as their product. The states of metrics are no weights."""
    module = trainer.lightning_module
    metrics = tuple(f"{name}." for name in _lightning_epoch.metrics_of(trainer))
    weights = module.state_dict() | _lightning_pruning.products(module)
    return {name: value for name, value in weights.items() if _is_plain_tensor(value) and not name.startswith(metrics)}


def _checksum(tensor: Any) -> Checksum:
    """It is computed on the tensor's device. The tensor's version counter would miss a write through `.data`."""
    torch = sys.modules["torch"]
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    blocks = tensor.detach().reshape(-1).view(integer).split(_ELEMENTS_AT_ONCE)
    # The second sum notices elements that have changed places.
    sums: Checksum = torch.stack([torch.stack([block.sum(), block[::3].sum()]) for block in blocks]).tolist()
    return sums


def _checksums_of(weights: Mapping[str, Any]) -> dict[str, Checksum]:
    return {name: _checksum(tensor) for name, tensor in weights.items()}


def _differing(before: Mapping[str, Checksum], after: Mapping[str, Checksum]) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def _trained_names(module: Any, weights: Mapping[str, Any]) -> set[str]:
    """By their memory, since wrappers and hooks give a state dict other names than the parameters have."""
    frozen = [*module.buffers(), *(one for one in module.parameters() if not one.requires_grad)]
    places = {one.data_ptr() for one in frozen if _is_plain_tensor(one)}
    return {name for name, tensor in weights.items() if tensor.data_ptr() not in places}


def _start_beside(name: str, twin: str) -> str:
    """Of "ema.fc.weight" beside "net.fc.weight", it is "ema."."""
    words, others = name.split("."), twin.split(".")
    while len(words) > 1 and others and words[-1] == others[-1]:
        del words[-1], others[-1]
    return ".".join(words) + "."


def _holders_of_trained(before: Mapping[str, Checksum], during: Mapping[str, Checksum], trained: set[str]) -> set[str]:
    """The tensors of a frozen module that has been given the trained weights to hold, in exchange for its own."""
    differing = _differing(before, during)
    owners = {str(before[name]): name for name in differing & trained}
    starts = {_start_beside(name, twin) for name in differing - trained if (twin := owners.get(str(during[name])))}
    return {name for name in during if f"{name}.".startswith(tuple(starts))} - trained


def _copies_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    """They are on the CPU, and tied weights stay tied."""
    by_memory: dict[tuple[Any, ...], Any] = {}
    copies = {}
    for name, tensor in weights.items():
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if memory not in by_memory:
            by_memory[memory] = tensor.detach().to("cpu", copy=True)
        copies[name] = by_memory[memory]
    return copies


def _may_be_changed(trainer: Any, is_swapped: bool) -> bool:
    """WeightAveraging swaps too, but puts its average into the checkpoint by itself."""
    # Lightning 2.4 has no WeightAveraging.
    kind = getattr(pl.callbacks, "WeightAveraging", ())
    averaging: list[Any] = [callback for callback in trainer.callbacks if isinstance(callback, kind)]
    return (
        bool(_lightning_pruning.callbacks_of(trainer))
        or (is_swapped and not averaging)
        or any(callback.should_update(epoch_idx=trainer.current_epoch) for callback in averaging)
    )


class ValidatedWeights:
    """Keeps their checksums, and a copy only in a training that is known to change them."""

    def __init__(self) -> None:
        self._hooks_change_them = False
        self.forget()

    def forget(self) -> None:
        self._checksums: dict[str, Checksum] = {}
        self._copies: dict[str, Any] = {}
        self._trained: set[str] = set()
        self._swapped: set[str] = set()
        self._saved_as_they_are: set[str] = set()

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        self._hooks_change_them = KEY in saved

    def before_validation(self, trainer: Any) -> None:
        self.forget()
        weights = _weights_of(trainer)
        self._checksums, self._trained = _checksums_of(weights), _trained_names(trainer.lightning_module, weights)

    def after_last_batch(self, trainer: Any) -> None:
        weights = _weights_of(trainer)
        before, self._checksums = self._checksums, _checksums_of(weights)
        if (differing := _differing(before, self._checksums)) & self._trained:
            self._swapped = differing
            self._saved_as_they_are = _holders_of_trained(before, self._checksums, self._trained)
        if self._hooks_change_them or _may_be_changed(trainer, bool(self._swapped)):
            self._copies = _copies_of(weights)

    def after_validation(self, trainer: Any) -> None:
        """What its hooks have changed they have fitted, unless a trained matrix shows that they changed the model."""
        weights = _weights_of(trainer)
        pruned = _lightning_pruning.pruned_names(trainer.lightning_module)
        changed = _differing(self._checksums, _checksums_of(weights)) - self._swapped - pruned
        if all(weights[name].ndim < 2 for name in changed & self._trained):
            self._saved_as_they_are |= changed

    def put_into(self, saved: dict[str, Any], trainer: Any) -> bool:
        """Says whether the state dict now has the validated weights, as it does if there was no validation."""
        weights = saved["state_dict"]
        changed = self._changed_in(weights, trainer)
        self._hooks_change_them |= bool(changed)
        if self._hooks_change_them:
            saved[KEY] = {}
        if changed and not self._copies:
            warn(
                f"step {trainer.global_step} is saved without scores, as a hook changed {changed[0]} after the "
                "validation. Later steps keep the weights that were validated"
            )
            return False
        for name in changed:
            for key, validated in _lightning_pruning.in_the_form_of(weights, name, self._copies[name]).items():
                saved[KEY][key] = weights[key].detach()
                weights[key] = validated
        return True

    def _changed_in(self, weights: Mapping[str, Any], trainer: Any) -> list[str]:
        if not self._checksums:
            return []
        live, changed = _weights_of(trainer), []
        for name, checksum in self._checksums.items():
            # Where the module's weight is unchanged, what `on_save_checkpoint` made of it stands.
            if name in self._saved_as_they_are or (name in live and _checksum(live[name]) == checksum):
                continue
            if _is_plain_tensor(weights.get(name)):
                # That hook may have put the validated weight back, as WeightAveraging's does.
                is_changed = _checksum(weights[name]) != checksum
            else:
                is_changed = f"{name}_mask" in weights and f"{name}_mask" not in self._checksums
            if is_changed:
                changed.append(name)
        of_model = self._trained | _lightning_pruning.pruned_names(trainer.lightning_module)
        return [] if of_model.isdisjoint(changed) else changed


def choose_weights(saved: dict[str, Any], is_fitting: bool) -> None:
    """A training goes on from the later weights. Testing and predicting take the validated ones."""
    later = saved.get(KEY, {})
    if is_fitting:
        saved["state_dict"].update(later)
        return
    _lightning_pruning.take_parts_from_state_dict(saved, later)
    # WeightAveraging loads this entry into the module, and it validated the average.
    if "averaging_state" in saved and "current_model_state" in saved:
        saved["current_model_state"] = saved["state_dict"]
