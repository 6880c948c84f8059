"""`--dequantize`, against gguf's, Transformers' and PyTorch's own arithmetic."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import cli, cli_json, refused

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


def write_gguf(kind, path="model.gguf"):
    """Random bytes are valid blocks, and use every bit."""
    kind = gguf.GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(int(kind)).integers(0, 256, (300, 512 // size * block_bytes), np.uint8)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return gguf.dequantize(blocks, kind)


def dequantised(tensors, config=None):
    Path("in").mkdir(exist_ok=True)
    save_file(tensors, "in/model.safetensors")
    Path("in/config.json").write_text(json.dumps({"a": 1, "quantization_config": config or {}}))
    cli("convert", "in", "out/", "--dequantize", "--force")
    assert json.loads(Path("out/config.json").read_text()) == {"a": 1}
    return load_file("out/model.safetensors")


@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
)
def test_ggufs_blocks(kind):
    expected = write_gguf(kind)
    tk.convert("model.gguf", "model.npz", dequantize=True)
    np.testing.assert_array_equal(np.load("model.npz")["w.weight"], expected)


@pytest.mark.parametrize(
    ("shape", "block", "config"),
    [
        ((576, 290), (128, 128), None),
        ((200, 256), (128, 128), {"weight_block_size": [128, 128]}),
        ((2, 9, 10), (1, 3, 5), {"weight_block_size": [3, 5]}),
        ((7, 40_000), (1, 40_000), None),
        ((5, 6), (5, 6), None),
    ],
)
def test_eight_bit_floats_by_block_channel_or_tensor(shape, block, config):
    torch.manual_seed(0)
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = each = torch.rand([-(-size // width) for size, width in zip(shape, block, strict=True)])
    for axis, width in enumerate(block):
        each = each.repeat_interleave(width, axis).narrow(axis, 0, shape[axis])
    found = dequantised({"fc.weight": codes, "fc.weight_scale_inv": scales, "fc.input_scale": torch.ones(1)}, config)
    torch.testing.assert_close(found, {"fc.weight": codes.float() * each}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("more", "config", "cause"),
    [
        ({}, {"quant_method": "fp8"}, "its scale is missing"),
        ({"fc.weight_scale": torch.ones(1)}, {"transform_config": {"config_groups": {"u": {}}}}, "rotated"),
        ({"fc.weight_scale": torch.ones(1), "fc.pre_quant_scale": torch.ones(2)}, {}, "do not decode"),
    ],
)
def test_codes_that_need_more_than_is_decoded_are_refused(more, config, cause):
    save_file({"fc.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), **more}, "model.safetensors")
    Path("config.json").write_text(json.dumps({"text_config": {"quantization_config": config}}))
    assert cause in refused("convert", "model.safetensors", "out/", "--dequantize")


def test_blocks_that_could_be_of_two_sizes_are_refused():
    codes = torch.ones(200, 4).to(torch.float8_e4m3fn)
    save_file({"fc.weight": codes, "fc.weight_scale_inv": torch.ones(2, 1)}, "in.safetensors")
    assert "config.json" in refused("convert", "in.safetensors", "out.pt", "--dequantize")


@pytest.mark.parametrize("is_nested", [False, True])
def test_four_bits_with_scales_that_may_be_quantised_too(is_nested):
    torch.manual_seed(0)
    shape, blocks = (301, 333), 1567
    codes, values, scales = torch.randint(16, (301 * 333 + 1,)), torch.randn(16), torch.rand(blocks)
    state, stored = {"blocksize": 64, "shape": shape}, {"quant_map": values, "absmax": scales}
    if is_nested:
        state |= {"nested_blocksize": 256, "nested_offset": 0.25}
        stored |= {"absmax": torch.randint(256, (blocks,)).byte(), "nested_quant_map": torch.rand(256)}
        stored |= {"nested_absmax": torch.rand(7)}
        outer = stored["nested_absmax"].repeat_interleave(256)[:blocks]
        scales = stored["nested_quant_map"][stored["absmax"].long()] * outer + 0.25
    stored["quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
    packed = (16 * codes[::2] + codes[1::2]).byte()[:, None]
    found = dequantised({"fc.weight": packed} | {f"fc.weight.{name}": one for name, one in stored.items()})
    expected = (values[codes[:-1]] * scales.repeat_interleave(64)[: 301 * 333]).view(shape)
    torch.testing.assert_close(found, {"fc.weight": expected}, rtol=0, atol=0)


@pytest.mark.frameworks
def test_gpt_osss_experts():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (2, 70, 3, 16)).byte(), torch.randint(110, 140, (2, 70, 3)).byte()
    found = dequantised({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    torch.testing.assert_close(found, {"experts.down_proj": expected}, rtol=0, atol=0)


def test_what_we_do_not_decode_is_refused_by_name_unless_it_is_dropped():
    write_gguf("IQ4_NL")
    assert "iq4_nl" in refused("convert", "model.gguf", "out.pt", "--dequantize")
    save_file({"a.qweight": torch.ones(2, 2).int(), "a.scales": torch.ones(2), "b": torch.ones(1)}, "in.safetensors")
    assert "GPTQ" in refused("convert", "in.safetensors", "out.pt", "--dequantize")
    cli("convert", "in.safetensors", "out.pt", "--dequantize", "--drop", "a")


def test_diff_says_what_quantising_cost_and_average_takes_the_values():
    save_file({"fc.weight": torch.full((2, 2), 3.25)}, "exact.safetensors")
    for name, scale in {"a": 3.0, "b": 5.0}.items():
        codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
        save_file({"fc.weight": codes, "fc.weight_scale": torch.tensor(scale)}, f"{name}.safetensors")
    (changed,) = cli_json("diff", "exact.safetensors", "a.safetensors", "--dequantize", status=1)["changed"]
    assert changed["name"] == "fc.weight" and 0.25 in changed.values()
    mean = tk.average(["a.safetensors", "b.safetensors"], dequantize=True)
    assert mean["fc.weight"].numpy().tolist() == [[4, 4], [4, 4]]
