"""Puts a checkpoint's values back into live objects: check all, read all, and only then change anything."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _arrays, _core, _distributed, _keras_files, _keras_state, _optimizers, _state
from ._checkpoint import Checkpoint, allocate, opened
from ._errors import Error, MismatchError
from ._opaque import Opaque
from ._options import PathLike
from ._plain import like, refill
from ._slots import Saved, Slot
from ._state import at

_ABSENT = object()

#: Run once everything has been read. Returns the value that takes the old one's place.
Finish = Callable[[], Any]


class _Restoration:
    def __init__(self, checkpoint: Checkpoint, state: Any, rename: Mapping[str, str] | None) -> None:
        self.checkpoint = checkpoint
        self.rename = rename
        self.tree = checkpoint._core.tree(lambda name, is_numpy: Saved(checkpoint[name], is_numpy))
        self.models = _models_in(state)
        self.problems: list[str] = []
        self.staged_reads: list[tuple[_core.Data, Any]] = []
        self.live_reads: dict[tuple[int, int], tuple[_core.Data, Any]] = {}
        self.to_devices: list[tuple[Any, Any]] = []
        self.loose: dict[str, Slot] = {}
        self.claimed: list[str] = []
        self.refilled: set[int] = set()
        self.is_restoring_anything = False

    def plan(self, value: Any, saved: Any, path: str) -> Finish:
        if _arrays.is_array(value):
            self.loose[path] = Slot(value)
            return self.loose[path].finish
        variables = self._keras_variables(value, saved, path)
        is_stateful = variables is not None or _state.has_state_dict(value) or _state.generator_access(value)
        if not is_stateful and (container := _state.children(value)) and _holds_state(value):
            parts, rebuild = container
            finishes = {key: self.plan(part, _child(saved, key), at(path, key)) for key, part in parts.items()}
            return lambda: rebuild({key: finish() for key, finish in finishes.items()})
        self.claimed.append(path)
        if variables is not None:
            slots = {name: Slot(variable) for name, variable in variables.items()}
            objects = _keras_state.object_graph(value, variables) if self.checkpoint.format == "tf" else []
            self.match(slots, place=path, is_the_model=self._is_the_model(value), objects=objects)
            return lambda: ([slot.finish() for slot in slots.values()], value)[1]
        if _state.is_model(value):
            return self._plan_module(value, saved, path)
        return self._plan_whole(value, saved, path)

    def match(self, slots: dict[str, Slot], objects: Sequence[Any] = (), **options: Any) -> None:
        arrays = [slot.described() for slot in slots.values()]
        wanted = [
            (name, _arrays.dtype_name(array), tuple(array.shape), slot.address(), slot.placement)
            for (name, slot), array in zip(slots.items(), arrays, strict=True)
        ]
        sources, problems = self.checkpoint._core.match(wanted, objects, {"rename": self.rename, **options})
        self.problems += problems
        for slot, (_, dtype, shape, address, _), source in zip(slots.values(), wanted, sources, strict=True):
            self.is_restoring_anything |= source is not None
            if source is not None and slot.in_place():
                self.live_reads[address, source.size] = (source, _arrays.raw_bytes(slot.live))
            elif source is not None:
                slot.staged = np.empty(shape, _arrays.numpy_dtype(dtype))
                self.staged_reads.append((source, _arrays.raw_bytes(slot.staged)))

    def _is_the_model(self, value: Any) -> bool:
        return len(self.models) == 1 and value is self.models[0]

    def _keras_variables(self, value: Any, saved: Any, path: str) -> dict[str, Any] | None:
        if _keras_state.is_optimizer(value) and not getattr(value, "built", getattr(value, "_built", False)):
            owners = [model for model in self.models if getattr(model, "optimizer", None) is value] or self.models
            if (
                len(owners) == 1
                and isinstance(saved, dict)
                and len(saved) > len(_keras_state.variables_of(value) or ())
            ):
                build = value.build if hasattr(value, "build") else value._create_all_weights
                build(owners[0].trainable_variables)
        variables = _keras_state.variables_of(value)
        if variables == {} and _keras_state.is_layer(value) and not value.built:
            raise Error(f"{path!r} is not built, so it has no variables to restore\n  hint: build it, or call it once")
        if variables and self.checkpoint.format == "tf":
            # The state of dropout's generators is no weight, and older checkpoints have none.
            return {name: variable for name, variable in variables.items() if "seed_generator" not in name}
        return variables

    def _plan_module(self, module: Any, saved: Any, path: str) -> Finish:
        state = module.state_dict()
        is_tensor = {name: _arrays.is_torch(v) and not name.endswith("_extra_state") for name, v in state.items()}
        slots = {name: Slot(tensor) for name, tensor in state.items() if is_tensor[name]}
        if empty := [
            name for name, slot in slots.items() if slot.live.is_meta or hasattr(slot.live, "__tensor_flatten__")
        ]:
            raise Error(f"{at(path, empty[0])!r} is a meta tensor, or of a subclass, which cannot be restored into")
        extras = {n: self._plan_whole(v, _child(saved, n), at(path, n)) for n, v in state.items() if not is_tensor[n]}
        self.match(slots, place=path, is_the_model=self._is_the_model(module), ignored=list(extras))

        def finish() -> Any:
            for slot in slots.values():
                slot.finish()
            state.update({name: extra() for name, extra in extras.items()})
            # For the module's own hooks. Tensors that are the parameters themselves are not copied again.
            module.load_state_dict(state, strict=False)
            return module

        return finish

    def _plan_whole(self, value: Any, saved: Any, path: str) -> Finish:
        """For what takes its state in one piece: optimizers, schedulers, loaders, generators and plain values."""
        is_optimizer = _arrays.is_instance(value, "torch.optim", "Optimizer")
        if saved is _ABSENT and is_optimizer:
            saved = _optimizers.only_one_in(self.tree) or _ABSENT
        if saved is _ABSENT:
            self.problems.append(f'missing: "{path}"')
            return lambda: value
        if is_optimizer and (misfits := _optimizers.misfits(value, saved)):
            self.problems += [f'misshapen in "{path}": {misfit}' for misfit in misfits[:8]]
            return lambda: value
        self.is_restoring_anything = True
        loaded = self.materialise(
            saved, path, _optimizers.layout_of(value, saved) if is_optimizer else _sharded_state(value)
        )
        if access := _state.generator_access(value):
            return lambda: (access[1](loaded), value)[1]
        if not _state.has_state_dict(value):
            return lambda: refill(value, like(value, loaded), self.refilled)

        def finish() -> Any:
            if _arrays.is_instance(value, "torch.utils.data", "DataLoader"):
                value.load_state_dict(loaded)
                # This makes the loader's iterator, which draws a random number, before the generators are restored.
                value.state_dict()
            else:
                value.load_state_dict(loaded if is_optimizer else like(value.state_dict(), loaded))
            return value

        return finish

    def materialise(self, saved: Any, path: str, layout: Any = _ABSENT) -> Any:
        """The saved tree, with new arrays that will have been filled by the time it is used.

        Where `layout` has a DTensor of the saved shape, only this rank's piece is read, into one like it.
        """
        if isinstance(saved, Saved) and _distributed.is_dtensor(layout) and layout.shape == saved.tensor.shape:
            local, placement = _distributed.local_piece(layout)
            array = np.empty(local.shape, _arrays.numpy_dtype(saved.tensor.dtype))
            start = placement.start if placement else (0,) * array.ndim
            self.staged_reads.append(
                (self.checkpoint._core.box(saved.tensor._index, start, array.shape), _arrays.raw_bytes(array))
            )
            piece = _arrays.to_torch(array)
            whole = _distributed.like(layout, piece)
            self.to_devices.append((whole._local_tensor, piece))
            return whole
        if isinstance(saved, Saved):
            array = allocate(saved.tensor)
            if array.dtype != object:
                self.staged_reads.append((saved.tensor._data, _arrays.raw_bytes(array)))
            return array if saved.is_numpy or "torch" not in sys.modules else _arrays.to_torch(array)
        if isinstance(saved, Opaque):
            if str(saved.type) == "collections.Counter":
                return Counter(*saved.args)
            self.problems.append(f'"{path}" is a {saved.type}, and objects are never built from a file')
        if isinstance(saved, dict):
            return {key: self.materialise(part, at(path, key), _child(layout, key)) for key, part in saved.items()}
        if isinstance(saved, list | tuple):
            return type(saved)(self.materialise(part, at(path, i), _child(layout, i)) for i, part in enumerate(saved))
        return saved


def _child(saved: Any, key: Any) -> Any:
    if isinstance(saved, dict):
        return saved.get(key, saved.get(str(key), _ABSENT))
    return saved[key] if isinstance(saved, list | tuple) and isinstance(key, int) and key < len(saved) else _ABSENT


def _holds_state(value: Any) -> bool:
    """False for a list of losses and the like, which is replaced whole: its length is part of what was saved."""
    if _arrays.is_array(value) or _state.has_state_dict(value) or _state.generator_access(value):
        return True
    if _keras_state.is_model(value) or _keras_state.is_optimizer(value):
        return True
    container = _state.children(value)
    return container is not None and any(map(_holds_state, container[0].values()))


def _models_in(value: Any) -> list[Any]:
    if _state.is_model(value):
        return [value]
    container = _state.children(value)
    return [model for part in container[0].values() for model in _models_in(part)] if container else []


def _sharded_state(value: Any) -> Any:
    may_be_sharded = "torch.distributed.tensor" in sys.modules and not hasattr(value, "__iter__")
    return value.state_dict() if may_be_sharded and _state.has_state_dict(value) else _ABSENT


def _restore_keras_file(model: Any, checkpoint: Checkpoint, partial: bool) -> None:
    """Only Keras knows which of its variables a path in its own files stands for."""
    before = model.get_weights()
    try:
        with _keras_files.temporary_copy(checkpoint, weights_only=True) as path:
            model.load_weights(path, skip_mismatch=partial)
    except ValueError as error:
        model.set_weights(before)
        raise MismatchError(f"{checkpoint.path}: does not fit, so nothing was restored\n  {error}") from error


def restore_into(
    state: Any, checkpoint: Checkpoint, *, partial: bool, rename: Mapping[str, str] | None, generators: bool
) -> None:
    root = _state.as_root(state)
    work = _Restoration(checkpoint, root, rename)
    if checkpoint.format == "keras" and len(root) == len(work.models) == 1 and _keras_state.is_layer(work.models[0]):
        _restore_keras_file(work.models[0], checkpoint, partial)
        return
    # tk.save() writes a lone optimizer or tree of arrays at the file's root, and a run writes it under "state".
    is_of_run = checkpoint._core.state_was_removed or _child(work.tree, _state.RANDOM_STATE_KEY) is not _ABSENT
    bare = root is not state and "state" in root and not is_of_run
    parts = {"": state} if bare else root
    finishes = {
        key: work.plan(part, work.tree if bare else _child(work.tree, key), str(key)) for key, part in parts.items()
    }
    if work.loose:
        saved_parts = work.tree.items() if isinstance(work.tree, dict) and not bare else ()
        unasked = [str(key) for key, part in saved_parts if key not in root and not isinstance(part, Saved)]
        work.match(work.loose, ignored=work.claimed + unasked)
    checkpoint._core.report_problems(work.problems, partial and work.is_restoring_anything)

    saved_generators = _child(work.tree, _state.RANDOM_STATE_KEY) if generators and not partial else _ABSENT
    if (
        _child(saved_generators, "cuda") is not _ABSENT
        and (torch := sys.modules.get("torch"))
        and torch.cuda.is_available()
    ):
        torch.cuda.init()
    reseeds = [
        work.plan(generator, saved, at(_state.RANDOM_STATE_KEY, name))
        for name, generator in _state.global_generators().items()
        if (saved := _child(saved_generators, name)) is not _ABSENT
    ]
    _core.read(work.staged_reads)
    for on_device, piece in work.to_devices:
        on_device.detach().copy_(piece)
    checkpoint._core.overwrite(list(work.live_reads.values()))
    for key, finish in finishes.items():
        if (new := finish()) is not parts[key]:
            if root is not state or not hasattr(state, "__setitem__"):
                raise TypeError(f"a {type(state).__name__} cannot be changed in place\n  hint: put it in a dict")
            state[key] = new
    for reseed in reseeds:
        reseed()


def restore(
    state: Any, source: PathLike | Checkpoint, *, partial: bool = False, rename: Mapping[str, str] | None = None
) -> int | None:
    """Put a checkpoint of any format into live objects, in place, and return its step if it records one.

    Nothing changes unless everything fits and the data passes its checksums. Random generators are restored if the
    checkpoint is a run's. Values that cannot be changed in place, such as JAX arrays and numbers, are replaced in the
    dict or list that holds them.

    Args:
        state: A model, or anything that `Run.save` takes.
        source: A path as for `open`, or a `Checkpoint`, such as a lazy average.
        partial: Restore what fits and warn about the rest, for a warm start.
        rename: Patterns for the starts of the checkpoint's names, and their replacements.

    Raises:
        MismatchError: Lists all that is missing, unexpected or misshapen, and the likely rename.
    """
    checkpoint = opened(source)
    restore_into(state, checkpoint, partial=partial, rename=rename, generators=True)
    return checkpoint.step
