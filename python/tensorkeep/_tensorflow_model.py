"""Runs frozen graphs, checkpoints with a graph, and SavedModels, in a TensorFlow session."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _core
from ._checkpoint import open
from ._errors import Error
from ._model import Arrays, Model, Port, gpu_number, named_arrays, runtime, shape_of


class TensorFlowModel(Model):
    def __init__(
        self,
        path: str,
        checkpoint: str,
        *,
        device: str,
        threads: int,
        signature: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        without_rewrites: bool = False,
    ) -> None:
        graph_path, own_checkpoint, likely_outputs = _core.locate_graph(os.fsencode(path))
        self._v1 = runtime("tensorflow").compat.v1
        config = self._config(device, threads)
        if without_rewrites:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = self._v1.OptimizerOptions.L0
        self._session = self._v1.Session(graph=self._v1.Graph(), config=config)
        with self._session.graph.as_default():
            if os.path.basename(graph_path).startswith("saved_model.pb"):
                meta = self._load_saved_model(graph_path, checkpoint)
            else:
                meta = self._load_graph(graph_path, checkpoint or own_checkpoint)
        signatures = {name: one for name, one in meta.signature_def.items() if not name.startswith("__saved_model")}
        if signature or (signatures and not outputs):
            signature = signature or (next(iter(signatures)) if len(signatures) == 1 else "serving_default")
            if signature not in signatures:
                raise Error(f"{path}: there is no signature {signature!r}\n  hint: it has {sorted(signatures)}")
            feeds, fetches = (
                {name: side[name].name for name in sorted(side)}
                for side in (signatures[signature].inputs, signatures[signature].outputs)
            )
        else:
            nodes = {_input_name(op): op.name for op in self._session.graph.get_operations() if _is_placeholder(op)}
            feeds = {name: nodes.get(name, name) for name in inputs}
            fetches = {name: name for name in outputs or likely_outputs}
        self._fetches = {name: self._tensor(tensor) for name, tensor in fetches.items()}
        feeds = feeds or {_input_name(op): op.name for op in _placeholders_for(self._fetches.values())}
        self.inputs = [_port(name, self._tensor(tensor)) for name, tensor in feeds.items()]

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        tensors = {port.name: port.tensor for port in self.inputs}
        feeds = {self._tensor(tensors.get(name, name)): value for name, value in inputs.items()}
        return named_arrays(self._session.run(self._fetches, feeds))

    def _tensor(self, name: str) -> Any:
        try:
            return self._session.graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
        except KeyError:
            raise Error(f"the graph has no tensor {name!r}") from None

    def _config(self, device: str, threads: int) -> Any:
        config = self._v1.ConfigProto(intra_op_parallelism_threads=threads, allow_soft_placement=True)
        if (gpu := gpu_number(device)) is None:
            config.device_count["GPU"] = 0
        elif gpu >= len(self._v1.config.list_physical_devices("GPU")):
            raise Error(f"TensorFlow sees no device {device}")
        else:
            config.gpu_options.visible_device_list, config.gpu_options.allow_growth = str(gpu), True
        return config

    def _load_saved_model(self, path: str, checkpoint: str) -> Any:
        loader = runtime("tensorflow.python.saved_model.loader_impl").SavedModelLoader(os.path.dirname(path) or ".")
        tag_sets = [list(meta.meta_info_def.tags) for meta in loader.saved_model.meta_graphs]
        meta = loader.load(self._session, next((t for t in tag_sets if "serve" in t), tag_sets[0]), clear_devices=True)
        if checkpoint:
            self._restore(meta.saver_def, checkpoint)
        if meta.HasField("object_graph_def"):
            self._fill_copied_variables()
        return meta

    def _fill_copied_variables(self) -> None:
        """A SavedModel of Keras 3 objects restores copies of the variables that its functions read."""
        ops, assignments = self._v1.raw_ops, []
        for op in self._session.graph.get_operations():
            if op.type == "AssignVariableOp" and op.inputs[1].op.type == "ReadVariableOp":
                value = ops.ReadVariableOp(resource=op.inputs[0], dtype=op.inputs[1].dtype)
                assignments.append(ops.AssignVariableOp(resource=op.inputs[1].op.inputs[0], value=value))
        self._session.run(assignments)

    def _load_graph(self, path: str, checkpoint: str) -> Any:
        meta, content = self._v1.MetaGraphDef(), Path(path).read_bytes()
        message = meta if path.endswith(".meta") else meta.graph_def
        if path.endswith("txt"):
            runtime("google.protobuf.text_format").Parse(content, message)
        else:
            message.ParseFromString(content)
        for node in meta.graph_def.node:
            node.device = ""
            # Old graphs record shapes that today's importer would refuse.
            node.attr.pop("_output_shapes", None)
        self._v1.import_graph_def(meta.graph_def, name="")
        if checkpoint:
            self._restore(meta.saver_def, checkpoint)
        if "table_initializer" in meta.collection_def:
            self._session.run(list(meta.collection_def["table_initializer"].node_list.value))
        elif any(node.name == "init_all_tables" for node in meta.graph_def.node):
            self._session.run("init_all_tables")
        return meta

    def _restore(self, saver: Any, checkpoint: str) -> None:
        feeds: dict[Any, Any] = {saver.filename_tensor_name or "save/Const:0": checkpoint}
        # The oldest restore ops cannot read today's checkpoint format, so they are given their values.
        old = [op for op in self._session.graph.get_operations() if op.type in ("Restore", "RestoreSlice")]
        if old and os.path.exists(f"{checkpoint}.index"):
            values, keys = open(checkpoint), self._session.run([op.inputs[1] for op in old])
            feeds |= {op.outputs[0]: values[key.decode()].numpy() for op, key in zip(old, keys, strict=True)}
        self._session.run(saver.restore_op_name or "save/restore_all", feeds)


def _is_placeholder(op: Any) -> bool:
    return op.type in ("Placeholder", "PlaceholderV2")


def _input_name(placeholder: Any) -> str:
    """What its signature called it, which `freeze` records; or else the node's name."""
    attributes = placeholder.node_def.attr
    return str(attributes["_input_name"].s.decode() if "_input_name" in attributes else placeholder.name)


def _placeholders_for(tensors: Iterable[Any]) -> list[Any]:
    seen, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return sorted((op for op in seen if _is_placeholder(op)), key=lambda op: op.name)


def _port(name: str, tensor: Any) -> Port:
    shape = None if tensor.shape.rank is None else shape_of(tensor.shape.as_list())
    return Port(name, tensor.dtype.base_dtype.name, shape, tensor.name)
