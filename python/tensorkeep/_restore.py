"""Puts a checkpoint's values back into live objects: check all, read all, and only then change anything."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _arrays, _core, _devices, _jax, _keras_files, _keras_state, _optimizers, _sharding, _state, _subclasses
from ._checkpoint import Checkpoint, allocate, opened
from ._errors import Error, MismatchError
from ._loaded import is_instance, is_lazy, is_torch
from ._opaque import Opaque
from ._options import PathLike
from ._plain import like, refill
from ._slots import Read, Saved, Slot
from ._state import at

_ABSENT = object()

#: Run once everything has been read. Returns the value that takes the old one's place.
Finish = Callable[[], Any]


class _Restoration:
    def __init__(self, checkpoint: Checkpoint, state: Any, rename: Mapping[str, str] | None, goes_on: bool) -> None:
        self.checkpoint = checkpoint
        self.rename = rename
        self.goes_on = goes_on
        self.tree = checkpoint._core.tree(lambda name, is_numpy: Saved(checkpoint[name], is_numpy))
        homes = _child(self.tree, _state.HOMES_KEY)
        self.homes: dict[str, str] = homes if isinstance(homes, dict) else {}
        self.models = [value for _, value in _state.objects_in(state) if _state.is_model(value)]
        self.parameter_names = _optimizers.ParameterNames(state)
        self.problems: list[str] = []
        self.staged_reads: list[Read] = []
        self.live_reads: dict[tuple[int, int], Read] = {}
        #: Run after the rest, as they may change a model's weights.
        self.last_of_all: list[Callable[[], None]] = []
        self.loose: dict[str, Slot] = {}
        self.claimed: list[str] = []
        self.refilled: set[int] = set()
        self.is_restoring_anything = False

    def plan(self, value: Any, saved: Any, path: str) -> Finish:
        if _subclasses.is_composite(value):
            slots = self._slots_of(value, saved, path)
            self.loose |= slots
            return lambda: ([slot.finish() for slot in slots.values()], value)[1]
        if _arrays.is_array(value):
            self.loose[path] = Slot(value, self.homes.get(path))
            return self.loose[path].finish
        if saved is _ABSENT and _jax.is_nnx(value, "Module"):
            return self._plan_exported_nnx(value, path)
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
        if _optimizers.is_optimizer(value):
            return self._plan_optimizer(value, saved, path)
        return self._plan_whole(value, saved, path)

    def _plan_exported_nnx(self, module: Any, path: str) -> Finish:
        """From a file that holds the model alone."""
        container = _state.children(module)
        assert container
        (parts, update), others, self.loose = container, self.loose, {}
        finish = self.plan(parts, _ABSENT, "")
        self.match(self.loose, place=path, is_the_model=True)
        self.loose = others
        self.claimed.append(path)
        return lambda: update(finish())

    def _slots_of(self, tensor: Any, saved: Any, name: str) -> dict[str, Slot]:
        """One for a plain tensor, and one for each inside a subclass."""
        if not _subclasses.is_composite(tensor):
            return {name: Slot(tensor)}
        live = _subclasses.flattened(tensor)
        if isinstance(saved, dict) and any(saved.get(key) != live.get(key) for key in ("class", "shape", "settings")):
            self.problems.append(f'"{name}" is a {saved.get("class")} in the checkpoint, or one with other settings')
        slots: dict[str, Slot] = {}
        for key, inner in live[_subclasses.INNER].items():
            place = f"{name}/{_subclasses.INNER}/{key}"
            slots |= self._slots_of(inner, _child(_child(saved, _subclasses.INNER), key), place)
        return slots

    def match(self, slots: dict[str, Slot], objects: Sequence[Any] = (), **options: Any) -> None:
        wanted = [(name, slot.dtype, slot.shape, slot.address()) for name, slot in slots.items()]
        sources, problems = self.checkpoint._core.match(wanted, objects, {"rename": self.rename, **options})
        self.problems += problems
        for slot, source in zip(slots.values(), sources, strict=True):
            if source is None:
                continue
            self.is_restoring_anything = True
            in_place, staged = slot.plan_reads(source)
            self.staged_reads += staged
            # Tied tensors are read once.
            self.live_reads |= {(_address_of(memory), data.size): (data, memory) for data, memory in in_place}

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
        for name, value in (*module.named_parameters(), *module.named_buffers()):
            if is_lazy(value) and isinstance(one := _child(saved, name), Saved):
                value.materialize(one.tensor.shape)
        with _sharding.giving_shards(module):
            state = module.state_dict()
        slots: dict[str, Slot] = {}
        extras: dict[str, Finish] = {}
        for name, value in state.items():
            if not is_torch(value) or name.endswith("_extra_state"):
                extras[name] = self._plan_whole(value, _child(saved, name), at(path, name))
            elif _sharding.is_meta(value):
                raise Error(f"{at(path, name)!r} is a meta tensor, which cannot be restored into")
            else:
                slots |= self._slots_of(value, _child(saved, name), name)
        self.match(slots, place=path, is_the_model=self._is_the_model(module), ignored=list(extras))

        def finish() -> Any:
            for slot in slots.values():
                slot.finish()
            state.update({name: extra() for name, extra in extras.items()})
            # For the module's own hooks. Tensors that are the parameters themselves are not copied again.
            with _sharding.giving_shards(module):
                module.load_state_dict(state, strict=False)
            if self.goes_on:
                _sharding.warn_of_new_buckets(module)
            return module

        return finish

    def _plan_optimizer(self, optimizer: Any, saved: Any, path: str) -> Finish:
        if saved is _ABSENT:
            saved = _optimizers.only_one_in(self.tree) or _ABSENT
        if saved is _ABSENT:
            return self._plan_whole(optimizer, saved, path)
        saved, misfits = _optimizers.fitted(optimizer, saved, self.parameter_names)
        self.problems += [f'misshapen in "{path}": {misfit}' for misfit in misfits[:8]]
        if not misfits:
            self.is_restoring_anything = True
            # It moves its state to the parameters' devices itself.
            loaded = self.materialise(saved, None, _optimizers.layout_of(optimizer, saved))
            self.last_of_all.append(lambda: _optimizers.load(optimizer, loaded(), goes_on=self.goes_on))
        return lambda: optimizer

    def _plan_whole(self, value: Any, saved: Any, path: str) -> Finish:
        """For what takes its state in one piece: schedulers, loaders, generators and plain values."""
        if saved is _ABSENT:
            self.problems.append(f'missing: "{path}"')
            return lambda: value
        self.is_restoring_anything = True
        loaded = self.materialise(saved, path, _sharded_state(value))
        if access := _state.generator_access(value):
            return lambda: (access[1](loaded()), value)[1]
        if not _state.has_state_dict(value):
            return lambda: refill(value, like(value, loaded()), self.refilled)

        def finish() -> Any:
            if is_instance(value, "torch.utils.data", "DataLoader"):
                value.load_state_dict(loaded())
                # This makes the loader's iterator, which draws a random number, before the generators are restored.
                value.state_dict()
            else:
                value.load_state_dict(like(value.state_dict(), loaded()))
            return value

        return finish

    def materialise(self, saved: Any, path: str | None, layout: Any = _ABSENT) -> Finish:
        """The saved tree with new arrays, which go to the devices that those at `path` came from.

        Where `layout` has a DTensor of the saved shape, only this rank's piece is read, into one like it.
        """
        if isinstance(saved, Saved):
            return self._new_array(saved, self.homes.get(path) if path else None, layout)
        if isinstance(saved, Opaque):
            if str(saved.type) == "collections.Counter":
                return lambda: Counter(*saved.args)
            self.problems.append(
                f'"{path or "the optimizer"}" holds a {saved.type}, and objects are never built from a file'
            )
        if not isinstance(saved, dict | list | tuple):
            return lambda: saved
        if not isinstance(saved, dict) and all(type(part) in _state.SCALARS for part in saved):
            return lambda: saved
        pairs = saved.items() if isinstance(saved, dict) else enumerate(saved)
        parts: dict[Any, Finish] = {
            key: self.materialise(part, None if path is None else at(path, key), _child(layout, key))
            for key, part in pairs
        }
        if not isinstance(saved, dict):
            return lambda: type(saved)(part() for part in parts.values())
        if _subclasses.INNER in saved:
            _subclasses.class_for(saved)
            return lambda: _subclasses.rebuilt({key: part() for key, part in parts.items()})
        return lambda: {key: part() for key, part in parts.items()}

    def _new_array(self, saved: Saved, home: str | None, layout: Any) -> Finish:
        tensor = saved.tensor
        if _sharding.is_dtensor(layout) and tuple(layout.shape) == tensor.shape:
            slot = Slot(_sharding.empty_like(layout, getattr(sys.modules["torch"], tensor.dtype)))
            for reads in slot.plan_reads(tensor._data):
                self.staged_reads += reads
            return slot.finish
        array = allocate(tensor)
        if array.dtype != object:
            self.staged_reads.append((tensor._data, _arrays.raw_bytes(array)))
        if home in (_jax.HOME, _jax.WEAK_HOME):
            return lambda: _jax.from_host(array, home) if "jax" in sys.modules else array
        if saved.is_numpy or "torch" not in sys.modules:
            return lambda: array
        device = _devices.device_at(home) if home else None
        return lambda: _arrays.to_torch(array) if device is None else _arrays.to_torch(array).to(device)


def _address_of(memory: Any) -> int:
    return int(memory.data_ptr() if is_torch(memory) else memory.ctypes.data)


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


def prepare_restore(
    state: Any, checkpoint: Checkpoint, *, partial: bool, rename: Mapping[str, str] | None, generators: bool
) -> Callable[[], None]:
    """Checks and reads all. What it returns does the rest, which may need every rank, and reads nothing."""
    root = _state.as_root(state)
    work = _Restoration(checkpoint, root, rename, goes_on=generators)
    if checkpoint.format == "keras" and len(root) == len(work.models) == 1 and _keras_state.is_layer(work.models[0]):
        _restore_keras_file(work.models[0], checkpoint, partial)
        return lambda: None
    # tk.save() writes a lone optimizer or tree of arrays at the file's root, and a run writes it under "state".
    is_of_run = checkpoint._core.state_was_removed or _child(work.tree, _state.RANDOM_STATE_KEY) is not _ABSENT
    bare = root is not state and "state" in root and not is_of_run
    parts = {"": state} if bare else root
    finishes = {
        key: work.plan(part, work.tree if bare else _child(work.tree, key), str(key)) for key, part in parts.items()
    }
    if work.loose:
        saved_parts = work.tree.items() if isinstance(work.tree, dict) and not bare else ()
        # Beside arrays, another is one too many. Beside a model, it is some other state.
        is_flat = any(map(_arrays.is_array, root.values()))
        unasked = [
            str(key) for key, part in saved_parts if key not in root and not (is_flat and isinstance(part, Saved))
        ]
        work.match(work.loose, ignored=work.claimed + unasked)
    checkpoint._core.report_problems(work.problems, partial and work.is_restoring_anything)

    saved_generators = _child(work.tree, _state.RANDOM_STATE_KEY) if generators and not partial else _ABSENT
    if isinstance(saved_generators, dict):
        _devices.wake_for(saved_generators)
    reseeds = [
        work.plan(generator, saved, at(_state.RANDOM_STATE_KEY, name))
        for name, generator in _state.global_generators().items()
        if (saved := _child(saved_generators, name)) is not _ABSENT
    ]
    _core.read(work.staged_reads)
    checkpoint._core.overwrite(list(work.live_reads.values()))

    def finish_all() -> None:
        for key, finish in finishes.items():
            if (new := finish()) is not parts[key]:
                if root is not state or not hasattr(state, "__setitem__"):
                    raise TypeError(f"a {type(state).__name__} cannot be changed in place\n  hint: put it in a dict")
                state[key] = new
        for finish in (*work.last_of_all, *reseeds):
            finish()

    return finish_all


def read_part(checkpoint: Checkpoint, keys: Sequence[str]) -> dict[str, Any]:
    """Some of a run's state, in new tensors on the CPU."""
    work = _Restoration(checkpoint, {}, None, goes_on=False)
    loaded = work.materialise({key: work.tree[key] for key in keys}, None)
    _core.read(work.staged_reads)
    return dict(loaded())


def restore(
    state: Any,
    source: PathLike | Checkpoint,
    *,
    partial: bool = False,
    rename: Mapping[str, str] | None = None,
    generators: bool = True,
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
        generators: False leaves the global random generators alone, as for a model that is only to be evaluated.

    Raises:
        MismatchError: Lists all that is missing, unexpected or misshapen, and the likely rename.
    """
    checkpoint = opened(source)
    prepare_restore(state, checkpoint, partial=partial, rename=rename, generators=generators)()
    return checkpoint.step
