"""Tensors that plain arithmetic would spoil: unit vectors, codes, placeholders, and what llama.cpp needs wide."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import cli, refused
from torch import nn

import tensorkeep as tk


def trained_with(normalise, seed):
    """Two seeds give layers that are alike, as two saves of a training are."""
    torch.manual_seed(0)
    layer = nn.Linear(8, 6)
    torch.manual_seed(seed)
    layer.weight.data += 0.05 * torch.randn(6, 8) + 0.3 * torch.outer(torch.ones(6), 1 + 0.6 * torch.randn(8))
    model = nn.Sequential(normalise(layer))
    for _ in range(50):
        model(torch.ones(1, 8))
    return model


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_average_of_spectrally_normalised_layers_has_norm_one(normalise, sign):
    first, second = (trained_with(normalise, seed).state_dict() for seed in (1, 2))
    vectors = [name for name in first if name.endswith(("_u", "_v"))]
    # Either sign is a singular vector.
    turn = sign * torch.sign(first[vectors[0]] @ second[vectors[0]])
    torch.save(first | {name: turn * first[name] for name in vectors}, "1.pt")
    torch.save(second, "2.pt")
    cli("average", "1.pt", "2.pt", "-o", "mean.pt")
    model = trained_with(normalise, 3).eval()
    model.load_state_dict(torch.load("mean.pt"))
    assert [model.state_dict()[name].norm().item() for name in vectors] == pytest.approx([1, 1], abs=1e-6)
    output = model(torch.eye(8)).detach()
    # PyTorch's own power iteration, run to its end on the mean weight, is the judge.
    for _ in range(50):
        converged = model.train()(torch.eye(8)).detach()
    torch.testing.assert_close(output, converged, rtol=2e-3, atol=1e-4)


def test_the_direction_of_weight_normalisation_is_a_plain_weight():
    for value in (1, 3):
        save_file({"fc.weight_v": torch.full((4,), float(value)), "fc.weight_g": torch.ones(1)}, f"{value}.safetensors")
    cli("average", "1.safetensors", "3.safetensors", "-o", "mean.safetensors")
    assert load_file("mean.safetensors")["fc.weight_v"].tolist() == [2] * 4


@pytest.mark.parametrize("suffix", ["keras", "weights.h5"])
@pytest.mark.frameworks
def test_the_spectral_vector_of_keras_stays_of_unit_length(suffix):
    import keras

    def network():
        return keras.Sequential([keras.Input((3,)), keras.layers.SpectralNormalization(keras.layers.Dense(2))])

    for name, vector in (("a", [[1.0, 0.0]]), ("b", [[0.0, 1.0]])):
        model = network()
        model.layers[0].vector_u.assign(vector)
        (model.save if suffix == "keras" else model.save_weights)(f"{name}.{suffix}")
    cli("average", f"a.{suffix}", f"b.{suffix}", "-o", f"mean.{suffix}")
    model.load_weights(f"mean.{suffix}")
    np.testing.assert_allclose(model.layers[0].vector_u.numpy(), [[0.5**0.5] * 2], rtol=1e-6)


CODES = {
    "bitsandbytes 4-bit": {"fc.weight": torch.bfloat16, "fc.weight.absmax": torch.float32},
    "bitsandbytes 8-bit": {"fc.weight": torch.int8, "fc.SCB": torch.float32},
    "AQLM": {"fc.codes": torch.int16, "fc.codebooks": torch.float16},
    "GPTQ or AWQ": {"fc.qweight": torch.int32, "fc.scales": torch.float16},
    "HQQ": {"fc.W_q": torch.float16, "fc.scale": torch.float16, "fc.zero": torch.float16},
    "compressed-tensors": {"fc.weight_packed": torch.int32, "fc.weight_scale": torch.float16},
    "MXFP4": {"fc.up_blocks": torch.uint8, "fc.up_scales": torch.uint8},
    "scaled by block": {"fc.weight": torch.float8_e4m3fn, "fc.weight_scale_inv": torch.float32},
}


@pytest.mark.parametrize("scheme", CODES)
def test_codes_with_scales_are_neither_averaged_nor_cast(scheme):
    save_file({name: torch.ones(4, 2).to(dtype) for name, dtype in CODES[scheme].items()}, "q.safetensors")
    assert scheme in refused("average", "q.safetensors", "q.safetensors", "-o", "out.safetensors")
    cast = ["convert", "q.safetensors", "out.safetensors", "--dtype", "float32"]
    assert scheme in refused(*cast)
    assert scheme in refused(*cast, "--rename", "fc=layer")
    cli("convert", "q.safetensors", "copy.pt")


def test_codes_in_floats_stay_codes_without_their_scales():
    save_file({"fc.weight": torch.ones(4, 1).bfloat16(), "fc.weight.absmax": torch.ones(1)}, "q.safetensors")
    assert "bitsandbytes" in refused("convert", "q.safetensors", "out.pt", "--dtype", "float32", "--drop", ".*absmax")


def test_float_weights_beside_scales_are_plain():
    names = ["fc.weight", "fc.weight_scale", "norm.scale", "vq.codes", "vq.codebooks"]
    for value in (1, 3):
        save_file({name: torch.full((2, 2), float(value)) for name in names}, f"{value}.safetensors")
    cli("average", "1.safetensors", "3.safetensors", "-o", "mean.safetensors")
    assert {name: tensor[0, 0] for name, tensor in load_file("mean.safetensors").items()} == dict.fromkeys(names, 2)


def test_partitioned_weights_are_refused():
    state = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).state_dict()
    torch.save({"module": state | {"0.weight": torch.empty(0)}}, "a.pt")
    for command in (["average", "a.pt", "a.pt", "-o", "b.pt"], ["convert", "a.pt", "b.pt", "--model-only"]):
        assert "ZeRO-3" in refused(*command)
    assert "module/0.weight" in refused("convert", "a.pt", "b.pt", "--dtype", "float16")
    cli("convert", "a.pt", "b.pt")


def test_an_empty_parameter_of_a_full_model_is_no_placeholder():
    model = nn.Linear(2, 2, bias=False)
    model.device_probe = nn.Parameter(torch.empty(0))
    torch.save(model.state_dict(), "a.pt")
    cli("average", "a.pt", "a.pt", "-o", "b.pt", "--model-only", "--dtype", "float16")
    model.load_state_dict(torch.load("b.pt"))


@pytest.mark.parametrize("command", [["convert", "a.gguf", "b.gguf"], ["average", "a.gguf", "a.gguf", "-o", "b.gguf"]])
def test_a_cast_spares_what_llama_cpp_needs_in_float32(command):
    import gguf

    wide = ["blk.0.ssm_a", "blk.0.ssm_conv1d.weight", "blk.0.ffn_gate_inp.weight", "blk.0.attn_q_norm.weight"]
    expected = dict.fromkeys(wide, "F32") | dict.fromkeys(["blk.0.ffn_gate.weight", "token_embd.weight"], "F16")
    writer = gguf.GGUFWriter("a.gguf", "mamba")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for name in expected:
        writer.add_tensor(name, np.ones((2, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    cli(*command, "--dtype", "float16")
    reader = gguf.GGUFReader("b.gguf")
    assert {tensor.name: tensor.tensor_type.name for tensor in reader.tensors} == expected
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_F16
    assert tk.open("b.gguf")["blk.0.ssm_a"].numpy().tolist() == [[1, 1], [1, 1]]
