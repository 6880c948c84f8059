"""Dtypes of a byte or less, which are listed and copied."""

from pathlib import Path

import flax.serialization
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, cli, refused

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"])
def test_flaxs_are_packed_as_onnx_packs_them(name):
    array = np.random.default_rng(0).integers(-2, 4, (3, 5)).astype(getattr(ml_dtypes, name))
    Path("m.msgpack").write_bytes(flax.serialization.msgpack_serialize({"w": array}))
    stored = onnx.numpy_helper.from_array(array, "w")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [stored])), "m.onnx")
    for file in ("m.msgpack", "m.onnx"):
        tensor = tk.open(file)["w"]
        assert (tensor.dtype, tensor.shape, tensor.tobytes()) == (name, (3, 5), stored.raw_data)
        cli("convert", file, "copy.msgpack", "--force")
        copy = flax.serialization.msgpack_restore(Path("copy.msgpack").read_bytes())["w"]
        assert (copy.dtype, copy.tolist()) == (array.dtype, array.tolist())
    refused("convert", "m.msgpack", "m.safetensors")


@pytest.mark.parametrize("name", ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"])
def test_flaxs_other_eight_bit_floats_are_copied_or_widened(name):
    array = np.arange(256, dtype="u1").view(getattr(ml_dtypes, name))
    Path("m.msgpack").write_bytes(flax.serialization.msgpack_serialize({"w": array}))
    cli("convert", "m.msgpack", "copy.msgpack")
    assert_same(flax.serialization.msgpack_restore(Path("copy.msgpack").read_bytes()), {"w": array})
    cli("convert", "m.msgpack", "wide.npz")
    np.testing.assert_array_equal(np.load("wide.npz")["w"], array.astype("f"))


def test_pytorchs_pairs_of_four_bit_floats():
    codes = torch.arange(12, dtype=torch.uint8).reshape(3, 4)[:, 1:]
    torch.save({"w": codes.view(torch.float4_e2m1fn_x2)}, "m.pt")
    assert tk.open("m.pt")["w"].shape == (3, 6)
    cli("convert", "m.pt", "m.safetensors")
    cli("convert", "m.safetensors", "copy.pt")
    for loaded in (load_file("m.safetensors"), torch.load("copy.pt")):
        assert loaded["w"].dtype == torch.float4_e2m1fn_x2 and loaded["w"].view(torch.uint8).equal(codes)


@pytest.mark.parametrize("name", ["quint4x2", "quint2x4"])
def test_pytorchs_packed_quantised_tensors(name):
    tensor = torch.quantize_per_tensor(torch.rand(3, 5), 0.3, 0, getattr(torch, name))
    torch.save({"w": tensor}, "m.pt")
    assert (tk.open("m.pt")["w"].dtype, tk.open("m.pt")["w"].shape) == (name, (3, 5))
    cli("convert", "m.pt", "copy.pt")
    assert torch.load("copy.pt")["w"].int_repr().equal(tensor.int_repr())
