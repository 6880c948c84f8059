"""The weights that a validation scored, which hooks may change before the step is saved.

The step's state dict, which is what is exported, then holds the validated weights. The later ones are kept beside it
for a resume.

That goes for what is trained, what is pruned, and the buffers that were swapped in for the validation with it. All else
is saved as it is: a frozen teacher or moving average, and a threshold or a temperature that the validation has fitted.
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


def _trained_names(module: Any) -> set[str]:
    return {name for name, one in module.named_parameters(remove_duplicate=False) if one.requires_grad}


def _buffers_of_trained_layers(module: Any) -> set[str]:
    """A layer without parameters counts as trained."""
    names: set[str] = set()
    for path, layer in module.named_modules(remove_duplicate=False):
        is_trained = [one.requires_grad for one in layer.parameters()]
        if any(is_trained) or not is_trained:
            names.update(name for name, _ in layer.named_buffers(path, recurse=False))
    return names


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

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        self._hooks_change_them = KEY in saved

    def before_validation(self, trainer: Any) -> None:
        self.forget()
        self._checksums = _checksums_of(_weights_of(trainer))

    def after_last_batch(self, trainer: Any) -> None:
        module, weights = trainer.lightning_module, _weights_of(trainer)
        before, self._checksums = self._checksums, _checksums_of(weights)
        self._trained, differing = _trained_names(module), _differing(before, self._checksums)
        if differing & self._trained:
            self._swapped = differing & (self._trained | _buffers_of_trained_layers(module))
        if self._hooks_change_them or _may_be_changed(trainer, bool(self._swapped)):
            self._copies = _copies_of(weights)

    def after_fitting(self, trainer: Any) -> None:
        """Call it after the hooks `on_validation_epoch_end`, which see the validation's results."""
        self._trained -= _differing(self._checksums, _checksums_of(_weights_of(trainer)))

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
        kept = self._trained | self._swapped | _lightning_pruning.pruned_names(trainer.lightning_module)
        for name, checksum in self._checksums.items():
            # Where the module's weight is unchanged, what `on_save_checkpoint` made of it stands.
            if name not in kept or (name in live and _checksum(live[name]) == checksum):
                continue
            if _is_plain_tensor(weights.get(name)):
                # That hook may have put the validated weight back, as WeightAveraging's does.
                is_changed = _checksum(weights[name]) != checksum
            else:
                is_changed = f"{name}_mask" in weights and f"{name}_mask" not in self._checksums
            if is_changed:
                changed.append(name)
        return changed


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
