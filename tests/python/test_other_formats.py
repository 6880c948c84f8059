import json
from pathlib import Path

import numpy as np
import pytest
from frameworks import read_deeplearn, read_flax, read_tfjs, write_tf
from support import assert_same, cli, cli_json, refused, truncate

import tensorkeep as tk


def test_tfjs_packing():
    floats = np.arange(5, dtype=np.float32)
    data = bytes([0, 1, 255]) + floats.tobytes()
    Path("one").write_bytes(data[:12])
    Path("two").write_bytes(data[12:])
    codes = {"name": "q", "shape": [3], "dtype": "float32", "quantization": {"dtype": "uint8", "min": -1, "scale": 0.5}}
    group = {"paths": ["one", "two"], "weights": [codes, {"name": "f", "shape": [5], "dtype": "float32"}]}
    Path("model.json").write_text(json.dumps({"weightsManifest": [group]}))
    assert_same(tk.load("model.json"), {"q": np.float32([-1, -0.5, 126.5]), "f": floats})
    truncate("one", 8)
    assert 'shard "one"' in refused("ls", "model.json")


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2e-3), ("uint16", 1e-4), ("uint8", 0.02)])
def test_quantised_tfjs_weights(dtype, error):
    arrays = {"w": np.random.default_rng(0).normal(size=999).astype("f"), "same": np.full(3, 0.25, "f")}
    arrays["w"][0] = 0
    np.savez("a.npz", **arrays)
    cli("convert", "a.npz", "web", "--to", "tfjs", "--quantize", dtype)
    theirs = read_tfjs("web/model.json")
    assert_same(tk.load("web"), theirs)
    assert theirs["w"][0] == 0 and theirs["same"][0] == 0.25
    np.testing.assert_allclose(theirs["w"], arrays["w"], atol=error)


def test_the_deeplearn_dump_has_none_of_the_old_bugs():
    arrays = {"a/b": np.float32([1]), "a_b": np.float64([2]), "../A/B:0": np.int32([3]), "z/Adam": np.float32([4])}
    write_tf({**arrays, "global_step": np.int64(9)}, "ckpt")
    cli("convert", "ckpt", "dump", "--to", "deeplearn", "--drop", ".*Adam")
    text = Path("dump/manifest.json").read_text()
    manifest = json.loads(text)
    assert text == json.dumps(manifest, indent=2, sort_keys=True)
    assert [entry["filename"] for entry in manifest.values()] == ["_A_B0", "a_b", "a_b_1"]
    assert_same(read_deeplearn("dump/manifest.json"), {name: arrays[name].astype("f") for name in manifest})


def test_numpy_layouts():
    arrays = {"f": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)), "big": np.arange(3, dtype=">i4")}
    np.savez_compressed("a.npz", **arrays, words=np.array(["é€", ""]), objects=np.array([{}, 1]))
    with pytest.warns(tk.TensorkeepWarning, match='"objects" holds Python objects'):
        loaded = tk.load("a.npz")
    assert loaded.pop("words").tolist() == ["é€".encode(), b""]
    assert_same(loaded, {"f": arrays["f"], "big": np.arange(3, dtype="i4")})
    cli("convert", "a.npz", "f.npy", "--keep", "f")
    assert np.array_equal(np.load("f.npy"), arrays["f"]) and list(tk.open("f.npy")) == ["f"]


def test_weights_that_numpy_pickled():
    for value in (1, 3):
        kernel, bias = np.full((2, 3), value, "f"), np.full(3, value, "f")
        np.savez(f"{value}.npz", net={"conv": [kernel, bias], "name": "vgg"}, ragged=np.array([kernel, bias], object))
    assert "read by their paths" in cli("average", "1.npz", "3.npz", "-o", "mean.npz").stderr
    kernel, bias = np.full((2, 3), 2, "f"), np.full(3, 2, "f")
    assert_same(np.load("mean.npz"), {"net/conv/0": kernel, "net/conv/1": bias, "ragged/0": kernel, "ragged/1": bias})


def test_the_optimizer_of_a_tfjs_model_stays_apart():
    weights = [{"name": "w", "shape": [1]}, {"name": "w/m", "shape": [1], "group": "optimizer"}]
    for value in (1, 3):
        Path(f"{value}.bin").write_bytes(np.full(2, value, "f").tobytes())
        manifest = [{"paths": [f"{value}.bin"], "weights": weights}]
        Path(f"{value}.json").write_text(json.dumps({"modelTopology": {}, "weightsManifest": manifest}))
    cli("average", "1.json", "3.json", "-o", "mean", "--to", "tfjs")
    assert_same(read_tfjs("mean/model.json"), {"w": np.float32([2]), "w/m": np.float32([3])})
    assert [tensor.role for tensor in tk.open("mean").values()] == ["model", "optimizer"]
    cli("convert", "mean", "small", "--to", "tfjs", "--model-only")
    assert list(tk.open("small")) == ["w"]


@pytest.mark.parametrize(
    "name", ["model.safetensors.index.json", "web/model.json", "dump/manifest.json", "graph.pbtxt"]
)
def test_text_as_editors_save_it(name):
    np.savez("a.npz", w=np.float32([1]))
    for kind, path in {"safetensors": "model.safetensors.index.json", "tfjs": "web", "deeplearn": "dump"}.items():
        cli("convert", "a.npz", path, "--to", kind)
    value = "tensor {\n dtype: DT_FLOAT\n tensor_shape { dim { size: 1 } }\n float_val: 1\n }"
    Path("graph.pbtxt").write_text(
        f'# A\nnode {{\n name: "w"\n op: "Const"\n attr {{ key: "value" value {{ {value} }} }} }}'
    )
    content = Path(name).read_text()
    Path(name).write_text(content + "\n", encoding="utf-8-sig", newline="\r\n")
    assert_same(tk.load(name), {"w": np.float32([1])})
    Path(name).write_text(content, encoding="utf-16")
    assert "save it as UTF-8" in refused("ls", name)


def test_flax_chunks_scalars_and_nesting(monkeypatch):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    kernel = np.arange(60, dtype=np.float32).reshape(6, 10)
    state = {"step": np.int32(4), "params": {"kernel": kernel}, "opt_state": {"0": {"mu": kernel}}, "rate": 0.5}
    Path("a").write_bytes(serialization.msgpack_serialize(state))
    roles = {name: tensor.role for name, tensor in tk.open("a").items()}
    assert roles == {"step": "other", "params/kernel": "model", "opt_state/0/mu": "optimizer"}
    cli("convert", "a", "b")
    assert_same(read_flax("b"), {"step": np.int32(4), "params/kernel": kernel, "opt_state/0/mu": kernel, "rate": 0.5})
    write_tf({"a/w": kernel, "a/w/Adam": kernel}, "ckpt")
    cli("convert", "ckpt", "c.msgpack")
    assert sorted(read_flax("c.msgpack")) == ["a/w", "a/w/Adam"]


def test_quantised_and_split_gguf():
    import gguf

    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(2, 64)).astype("f"), kind)
    writer = gguf.GGUFWriter("m.gguf", "llama", split_max_tensors=1)
    writer.add_tensor("blk.0.weight", blocks, raw_dtype=kind)
    writer.add_tensor("norm.weight", np.ones(4, "f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    part = "m-00002-of-00002.gguf"
    assert [(t["dtype"], t["shape"]) for t in cli_json("ls", part)["tensors"]] == [("q4_0", [2, 64]), ("float32", [4])]
    cli("convert", part, "whole.gguf")
    assert gguf.GGUFReader("whole.gguf").tensors[0].data.tobytes() == blocks.tobytes()
    for command in (
        ["average", part, part, "-o", "x.gguf"],
        ["convert", part, "x.gguf", "--dtype", "fp16"],
        ["convert", part, "x.pt"],
    ):
        assert '"blk.0.weight"' in refused(*command)


@pytest.mark.parametrize("external", [False, True])
def test_onnx_runtime_runs_our_average(external):
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper

    for value in (1, 2):
        weights = [
            numpy_helper.from_array(np.full(400, value, "f"), "w"),
            helper.make_tensor("b", 1, [1], [10 * value]),
        ]
        nodes = [helper.make_node("Mul", ["x", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["y"])]
        x, y = (helper.make_tensor_value_info(name, 1, [400]) for name in "xy")
        graph = helper.make_graph(nodes, "g", [x], [y], weights)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
        onnx.save(model, f"{value}.onnx", save_as_external_data=external, location=f"{value}.bin")
    cli("average", "1.onnx", "2.onnx", "-o", "out/mean.onnx")
    assert Path("out/mean.onnx.data").exists() == external
    session = onnxruntime.InferenceSession("out/mean.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.ones(400, "f")})[0].tolist() == [16.5] * 400
    assert "cannot be dropped, renamed or cast" in refused("convert", "1.onnx", "x.onnx", "--dtype", "float16")


def save_onnx(path, nodes, weights):
    import onnx
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, 1, [1, 2]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(a, name) for name, a in weights.items()])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)


def test_onnx_weights_in_constant_nodes():
    import onnxruntime
    from onnx.helper import make_node
    from onnx.numpy_helper import from_array

    for value in (1, 3):
        constant = make_node("Constant", [], ["w"], value=from_array(np.full((2, 2), value, "f")))
        nodes = [constant, make_node("Gemm", ["x", "w", "b"], ["y"])]
        save_onnx(f"{value}.onnx", nodes, {"b": np.full(2, value, "f")})
    cli("average", "1.onnx", "3.onnx", "-o", "mean.onnx")
    session = onnxruntime.InferenceSession("mean.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.ones((1, 2), "f")})[0].tolist() == [[6, 6]]


def test_quantised_onnx_weights_of_any_name_are_not_averaged():
    from onnx.helper import make_node

    nodes = [make_node("DequantizeLinear", ["codes", "s"], ["w"]), make_node("MatMul", ["x", "w"], ["y"])]
    save_onnx("a.onnx", nodes, {"codes": np.ones((2, 2), np.int8), "s": np.array(0.5, "f")})
    assert 'tensor "codes"' in refused("average", "a.onnx", "a.onnx", "-o", "mean.onnx")
