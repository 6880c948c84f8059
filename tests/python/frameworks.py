"""Each format's own writer and reader, over flat dicts of NumPy arrays."""

import html
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from browser import chromium, serving
from support import ROOT, node

PLAIN = ["float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]


@dataclass
class Format:
    file: str
    dtypes: list[str]
    write: Callable | None
    read: Callable
    #: Whether we write it from other formats too.
    from_any: bool = True


def to_torch(array):
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def from_torch(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def write_torch(arrays, path):
    import torch

    torch.save({name: to_torch(array) for name, array in arrays.items()}, path)


def read_torch(path):
    import torch

    return {name: from_torch(t) for name, t in torch.load(path, mmap=True, weights_only=True).items()}


def write_safetensors(arrays, path):
    from safetensors.torch import save_file

    save_file({name: to_torch(array) for name, array in arrays.items()}, path)


def read_safetensors(path):
    from safetensors.torch import load_file

    return {name: from_torch(tensor) for name, tensor in load_file(path).items()}


def write_tf(arrays, path):
    import tensorflow as tf

    prefix = str(path).removesuffix(".index")
    tensors = [tf.constant(array) for array in arrays.values()]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=list(arrays), shape_and_slices=[""] * len(arrays), tensors=tensors)


def read_tf(path):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(path).removesuffix(".index"))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def write_flax(arrays, path):
    from flax import serialization

    Path(path).write_bytes(serialization.msgpack_serialize(dict(arrays)))


def read_flax(path):
    from flax import serialization, traverse_util

    return traverse_util.flatten_dict(serialization.msgpack_restore(Path(path).read_bytes()), sep="/")


def write_hdf5(arrays, path):
    import h5py

    with h5py.File(path, "w") as file:
        file.update(arrays)


def read_hdf5(path):
    import h5py

    with h5py.File(path) as file:
        return {name: file[name][()] for name in file}


def write_gguf(arrays, path):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "b"])
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path):
    import gguf

    reader = gguf.GGUFReader(path)
    assert reader.get_field("tokenizer.ggml.tokens").contents() == ["a", "b"]
    return {tensor.name: tensor.data for tensor in reader.tensors}


def write_onnx(arrays, path):
    import onnx

    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors)), path)


def read_onnx(path):
    import onnx

    onnx.checker.check_model(path)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def _from_javascript(tensors):
    return {name: np.array(t["values"], t["dtype"]).reshape(t["shape"]) for name, t in tensors.items()}


def read_tfjs(path):
    return _from_javascript(node("tfjs_weights.js", path))


def read_deeplearn(path):
    """With deeplearn.js's own loader, in Chromium."""
    with tempfile.TemporaryDirectory() as site:
        Path(site, "dump").symlink_to(Path(path).parent.resolve())
        Path(site, "index.html").symlink_to(ROOT / "tests/js/deeplearn.html")
        Path(site, "deeplearn.js").symlink_to(ROOT / "tests/js/node_modules/deeplearn/dist/deeplearn.js")
        with serving(site) as (url, _):
            page = chromium(url)
    return _from_javascript(json.loads(html.unescape(page.split('"result">')[1].split("</pre>")[0])))


FORMATS = {
    "safetensors": Format("m.safetensors", [*PLAIN, "bfloat16", "uint32"], write_safetensors, read_safetensors),
    "torch": Format("m.pt", [*PLAIN, "bfloat16", "uint32", "complex64"], write_torch, read_torch),
    "tf": Format("m.index", [*PLAIN, "bfloat16", "uint32", "complex64"], write_tf, read_tf),
    "npz": Format("m.npz", [*PLAIN, "uint32", "complex64"], lambda a, p: np.savez(p, **a), lambda p: dict(np.load(p))),
    "flax": Format("m.msgpack", [*PLAIN, "bfloat16", "uint32", "complex64"], write_flax, read_flax),
    "keras": Format("m.h5", [*PLAIN, "uint32"], write_hdf5, read_hdf5, from_any=False),
    "gguf": Format("m.gguf", PLAIN[:7], write_gguf, read_gguf, from_any=False),
    "onnx": Format("m.onnx", [*PLAIN, "bfloat16", "uint32", "complex64"], write_onnx, read_onnx, from_any=False),
    "tfjs": Format("model.json", ["float32", "int32", "bool"], None, read_tfjs),
    "deeplearn": Format("manifest.json", ["float32"], None, read_deeplearn),
}
