"""Every format, against its own framework: we read what it wrote, and it reads what we wrote."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from frameworks import FORMATS
from support import assert_same, cli, flip, mean_of, refused, truncate

import tensorkeep as tk

NATIVE = [name for name, format in FORMATS.items() if format.write]


def sample(dtypes, seed=0, *, edges=True):
    random = np.random.default_rng(seed)
    shapes = [(3, 5), (7,), (2, 1, 4, 3), *([(), (0, 4)] if edges else [])]
    return {
        f"layer{i}.{dtype}": np.asarray(random.random(shape) * (100 if "int" in dtype else 2)).astype(dtype)
        for dtype in dtypes
        for i, shape in enumerate(shapes)
    }


def sample_for(name, seed=0):
    return sample(FORMATS[name].dtypes, seed, edges=name not in ("gguf", "deeplearn"))


@pytest.mark.parametrize("name", NATIVE)
def test_we_read_what_it_wrote_and_it_reads_our_copy(name):
    format, arrays = FORMATS[name], sample_for(name)
    format.write(arrays, format.file)
    assert tk.open(format.file).format == name
    assert_same(tk.load(format.file), arrays)
    cli("convert", format.file, f"copy/{format.file}")
    assert_same(format.read(f"copy/{format.file}"), arrays)
    assert tk.verify(f"copy/{format.file}")


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.from_any])
def test_it_reads_what_we_wrote_from_another_format(name):
    format, arrays = FORMATS[name], sample_for(name)
    source = FORMATS["flax" if name != "flax" else "torch"]
    source.write(arrays, source.file)
    cli("convert", source.file, f"out/{format.file}", "--to", name)
    assert_same(format.read(f"out/{format.file}"), arrays)
    assert tk.diff(source.file, f"out/{format.file}")


@pytest.mark.parametrize("name", NATIVE)
def test_it_reads_our_average(name):
    format = FORMATS[name]
    inputs = [sample_for(name, seed) for seed in range(3)]
    for i, arrays in enumerate(inputs):
        Path(str(i)).mkdir()
        format.write(arrays, f"{i}/{format.file}")
    cli("average", *(f"{i}/{format.file}" for i in range(3)), "-o", f"out/{format.file}")
    result = format.read(f"out/{format.file}")
    expected = {key: mean_of([one[key] for one in inputs]) if ".float" in key else inputs[-1][key] for key in result}
    # NumPy's own cast to bfloat16 rounds twice, and its mean of complex numbers divides differently.
    inexact = [key for key in result if "bfloat16" in key or "complex" in key]
    for key in inexact:
        wide = np.mean([one[key].astype(np.complex128) for one in inputs], axis=0)
        np.testing.assert_allclose(np.asarray(result[key]).astype(np.complex128), wide, rtol=2**-8)
        del result[key], expected[key]
    assert_same(result, expected)
    if name not in ("tf", "flax"):
        assert '"weights":[1.0,1.0,1.0]' in tk.open(f"out/{format.file}").metadata["tensorkeep.average"]


@pytest.mark.parametrize("name", NATIVE)
def test_a_file_that_is_cut_short_is_refused(name):
    format = FORMATS[name]
    format.write({"w": np.ones(5000, np.float32)}, format.file)
    victim = "m.data-00000-of-00001" if name == "tf" else format.file
    truncate(victim, 9000)
    assert "tensorkeep: m." in refused("convert", format.file, "out.safetensors")
    assert "damaged" in cli("verify", format.file, status=1).stdout


@pytest.mark.parametrize("name", ["torch", "tf", "npz"])
def test_a_flipped_bit_is_found_where_there_are_checksums(name):
    format = FORMATS[name]
    format.write({"w": np.ones(5000, np.float32)}, format.file)
    flip("m.data-00000-of-00001" if name == "tf" else format.file, 9000)
    assert 'tensor "w"' in refused("average", format.file, format.file, "-o", "out.safetensors")
    with pytest.raises(tk.DamagedError, match="checksum"):
        tk.open(format.file)["w"].numpy()


@pytest.mark.parametrize("name", ["safetensors", "torch", "tf", "flax", "npz"])
def test_every_bfloat16_pattern_keeps_its_bits(name):
    patterns = np.arange(65536, dtype=np.uint16)
    FORMATS["safetensors"].write({"w": patterns.view(ml_dtypes.bfloat16)}, "in.safetensors")
    notes = cli("convert", "in.safetensors", FORMATS[name].file).stderr
    result = FORMATS[name].read(FORMATS[name].file)["w"]
    if name == "npz":
        assert "widened 1 tensor to float32" in notes
        assert np.array_equal(result.view(np.uint32), patterns.astype(np.uint32) << 16)
    else:
        assert np.array_equal(result.view(np.uint16), patterns)


@pytest.mark.parametrize("name", ["safetensors", "tf", "tfjs"])
def test_shards(name):
    arrays = {f"w{i}": np.full(1000, i, np.float32) for i in range(5)}
    np.savez("in.npz", **arrays)
    cli("convert", "in.npz", "out/", "--to", name, "--shard-size", "9000")
    assert len({path.name for path in Path("out").iterdir()} - {"checkpoint"}) == 4
    assert_same(tk.load("out"), arrays)
    if name == "safetensors":
        from safetensors.numpy import load_file

        assert_same({k: v for file in Path("out").glob("*.safetensors") for k, v in load_file(file).items()}, arrays)
    else:
        assert_same(FORMATS[name].read("out/model.ckpt" if name == "tf" else "out/model.json"), arrays)
    cli("convert", "in.npz", "out/", "--to", name, "--force")
    assert len({path.name for path in Path("out").iterdir()} - {"checkpoint"}) == (1 if name == "safetensors" else 2)
