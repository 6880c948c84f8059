"""One forward pass, in each runtime."""

import shutil
import subprocess

import keras
import numpy as np
import onnx
import pytest
import tf_keras
import torch
from support import COMMAND, cli, refused

import tensorkeep as tk

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def onnx_model():
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[N,3] a, float[3] b) => (float[N,3] sum) { sum = Add(a, b) }'
    )
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    return "m.onnx"


def test_onnx_from_the_command(onnx_model):
    np.savez("in.npz", b=[1, 2, 3], a=X)
    cli("run", onnx_model, "--inputs", "in.npz", "-o", "out.npz", "--threads", 1)
    np.testing.assert_array_equal(np.load("out.npz")["sum"], X + np.array([1, 2, 3]))
    arguments = ["run", onnx_model, "--inputs", "in.npz", "-o", "other.npz"]
    assert "cuda:7" in refused(*arguments, "--device", "cuda:7")
    np.savez("in.npz", a=X.T, b=X[0])
    message = refused(*arguments)
    assert "[3, 2]" in message and "the model takes" in message and "Traceback" not in message


def test_the_command_alone_says_how_to_get_a_runtime(onnx_model):
    shutil.copy(COMMAND, "tensorkeep")
    done = subprocess.run(["./tensorkeep", "run", onnx_model, "--inputs", "a", "-o", "b"], capture_output=True)
    assert done.returncode == 2 and b"pip" in done.stderr


def test_a_missing_runtime_is_named(onnx_model, monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "onnxruntime", None)
    with pytest.raises(tk.Error, match="pip install onnxruntime"):
        tk.load_model(onnx_model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("library", "path"), [(keras, "m.keras"), (tf_keras, "m.h5"), (tf_keras, "m.keras")])
def test_keras(library, path):
    a, b = library.Input((3,), name="a"), library.Input((3,), name="b")
    model = library.Model([a, b], library.layers.Dense(2, name="y")(library.layers.Subtract()([a, b])))
    model.save(path)
    np.savez("in.npz", b=X, a=-X)
    for source in (path, model):
        tk.forward(source, "in.npz", "out.npz", force=True)
        np.testing.assert_allclose(np.load("out.npz")["y"], model([-X, X]), rtol=1e-6)


def test_functions_and_modules():
    np.savez("in.npz", b=X, a=2 * X)
    tk.forward(lambda a, b: {"difference": a - b}, "in.npz", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["difference"], X)
    module = torch.nn.Linear(3, 2)
    np.testing.assert_array_equal(tk.load_model(module)({"input": X})["output"], module(torch.tensor(X)).detach())
    with pytest.raises(ZeroDivisionError):
        tk.forward(lambda a, b: 1 / 0, "in.npz", "other.npz")
    with pytest.raises(tk.Error, match="no network"):
        tk.load_model("in.npz")
