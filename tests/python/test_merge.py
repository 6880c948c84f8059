"""Fine-tunes are merged by the formulas of docs/merging.md, which NumPy computes here in float64."""

import json
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_same, cli, refused

import tensorkeep as tk

NAMES = ["base.safetensors", "a.safetensors", "b.safetensors", "c.safetensors"]


def save_family(size, dtype="f4", seed=0):
    random = np.random.default_rng(seed)
    base = random.normal(size=size)
    family = [one.astype(dtype) for one in (base, *(base + 0.05 * random.normal(size=size) for _ in range(3)))]
    for name, weight in zip(NAMES, family, strict=True):
        save_file({"w": weight}, name)
    return [one.astype("f8") for one in family]


def merged(inputs=4, **options):
    return tk.merge(NAMES[0], NAMES[1:inputs], dtype="float64", **options)["w"].numpy()


def agreeing(weighted):
    return np.where(sum(weighted) >= 0, 1, -1) * np.array(weighted) > 0


def ties(base, others, weights, density):
    weighted = []
    for other, weight in zip(others, weights, strict=True):
        kept = np.argsort(-np.abs(other - base), kind="stable")[: max(1, int(density * base.size))]
        weighted.append(np.zeros_like(base))
        weighted[-1][kept] = weight * (other - base)[kept]
    divisor = np.array(weights) @ agreeing(weighted)
    return base + (agreeing(weighted) * weighted).sum(0) / np.where(divisor == 0, 1, divisor)


def test_task_arithmetic():
    base, *others = save_family(3000)
    expected = base + sum(weight * (other - base) for weight, other in zip([0.5, -1, 2], others, strict=True))
    assert merged(weights=[0.5, -1, 2]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", [1, 7, 5000, 70_000, 1_500_000])
@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_ties_keeps_just_the_largest_also_where_many_are_equal(size, dtype):
    family = [one.astype(dtype).astype("f4") for one in save_family(size, seed=size)]
    for name, weight in zip(NAMES, family, strict=True):
        save_file({"w": weight}, name)
    base, *others = (one.astype("f8") for one in family)
    for density in (0.01, 0.3, 1):
        expected = ties(base, others, [1, 0.6, 0.3], density)
        np.testing.assert_allclose(merged(method="ties", density=density, weights=[1, 0.6, 0.3]), expected, atol=1e-12)


def test_dare_keeps_a_random_share_at_the_old_norm():
    base, first, second, _ = save_family(300_000)
    update = merged(2, method="dare", density=0.2) - base
    kept = update != 0
    assert kept.mean() == pytest.approx(0.2, abs=0.005) and abs(np.corrcoef(kept[1:], kept[:-1])[0, 1]) < 0.01
    scale = np.abs(first - base).sum() / np.abs(first - base)[kept].sum()
    np.testing.assert_allclose(update[kept], scale * (first - base)[kept], atol=1e-12)
    other_seed = merged(2, method="dare", density=0.2, seed=1) != base
    other_model = merged(3, method="dare", density=0.2, weights=[0, 1]) != base
    for others in (other_seed, other_model):
        assert (kept & others).mean() == pytest.approx(0.04, abs=0.003)
    both = [first - base, second - base]
    np.testing.assert_allclose(merged(3, method="dare-ties"), base + (agreeing(both) * both).sum(0), atol=1e-12)


@pytest.mark.parametrize("other", [lambda a, b: b, lambda a, b: -b, lambda a, b: 1.01 * a, lambda a, b: 0 * b])
def test_slerp(other):
    a, b, *_ = save_family(600_000)
    save_file({"w": (b := other(a, b))}, NAMES[1])
    cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1)
    angle = np.arccos(min(cosine, 1))
    shares = (0.75, 0.25) if abs(cosine) > 0.9995 else np.sin([0.75 * angle, 0.25 * angle]) / np.sin(angle)
    np.testing.assert_allclose(merged(2, method="slerp", weights=[3, 1]), shares[0] * a + shares[1] * b, atol=1e-9)


@pytest.mark.parametrize("method", ["add", "ties", "dare-ties", "slerp", "dora"])
def test_the_bits_depend_on_neither_the_processor_nor_the_threads(method):
    save_family((1201, 1003))
    random, arguments = np.random.default_rng(1), [*NAMES, "--method", method, "--density", 0.4]
    if method in ("add", "slerp"):
        arguments = [*NAMES[:2], "--method", method, "--weights", "0.3" if method == "add" else "0.3,0.7"]
    if method == "dora":
        save_file({"fc.weight": load_file(NAMES[0])["w"]}, NAMES[0])
        shapes = {"lora_A.weight": (7, 1003), "lora_B.weight": (1201, 7), "lora_magnitude_vector": (1201,)}
        save_file({f"fc.{name}": random.normal(size=shape) for name, shape in shapes.items()}, NAMES[1])
        arguments = [*NAMES[:2], "--lora-alpha", 3]
    results = set()
    on_one_core = (lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})) if sys.platform == "linux" else None
    for level, confine in [("portable", on_one_core), ("avx2", None), ("", None)]:
        options = {"env": {"TENSORKEEP_SIMD": level}, "preexec_fn": confine}
        cli("merge", *arguments, "--dtype", "float64", "-o", "out.safetensors", "--force", **options)
        results.add(Path("out.safetensors").read_bytes())
    assert len(results) == 1


@pytest.mark.parametrize("method", ["add", "ties", "dare"])
def test_masks_counters_and_dtypes_stay_the_bases_and_nan_is_named(method):
    for number, name in enumerate(NAMES):
        weight = np.full(3, number, "f4" if number else ml_dtypes.bfloat16)
        save_file({"w": weight, "mask": np.array([0, -np.inf], "f"), "n": np.array(number), "e": np.ones(0)}, name)
    result = tk.load(tk.merge(NAMES[0], NAMES[1:3], "out.safetensors", method=method))
    weight = np.full(3, 1.5 if method == "ties" else 3, ml_dtypes.bfloat16)
    assert_same(result, tk.load(NAMES[0]) | {"w": weight})
    save_file(load_file(NAMES[2]) | {"w": np.array([0, np.nan, 0], "f")}, NAMES[2])
    assert 'b.safetensors: tensor "w" holds NaN' in refused("merge", *NAMES, "--method", method, "-o", "nan.npz")


def test_a_fine_tune_must_have_the_bases_tensors_and_settings():
    for name, (keys, theta) in {"base": ("uw", 1), "short": ("w", 1), "other": ("uw", 2)}.items():
        Path(name).mkdir()
        save_file({key: np.ones(2) for key in keys}, f"{name}/model.safetensors")
        Path(name, "config.json").write_text(json.dumps({"rope_theta": theta}))
    assert 'missing: "u"' in refused("merge", "base", "short", "-o", "out/")
    assert "rope_theta" in refused("merge", "base", "other", "-o", "out/")
    cli("merge", "base", "other", "--may-differ", "rope_theta", "-o", "out/")


def test_layers_that_a_model_was_published_with_are_plain_weights_until_they_are_trained():
    for name, (weight, up) in {"base": (0, 1), "tuned": (2, 1), "trained": (2, 3)}.items():
        Path(name).mkdir()
        tensors = {
            "fc.base_layer.weight": np.full((3, 3), weight, "f"),
            "fc.lora_B.vision.weight": np.full((3, 1), up, "f"),
        }
        save_file(tensors | {"fc.lora_A.vision.weight": np.full((1, 3), up, "f")}, f"{name}/model.safetensors")
        Path(name, "config.json").write_text('{"vision_lora": {"r": 1}}')
    assert tk.merge("base", "tuned", weights=[0.5])["fc.base_layer.weight"].numpy().max() == 1
    assert "LoRA layers of its own" in refused("merge", "base", "trained", "-o", "out/")
    assert "--rank 1" in refused("average", "tuned", "trained", "-o", "out/")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--method", "slerp"], "two models"),
        (["--weights", "1,2"], "2 weights for 3 models"),
        (["--density", "0.5"], "goes with"),
        (["--method", "ties", "--density", "0"], "above 0"),
        (["--seed", "1"], "goes with"),
        (["--method", "soup"], "soup"),
        (["--best", "1"], "choose from a run"),
        (["--lora-alpha", "1"], "no input is one"),
    ],
)
def test_options_that_would_be_ignored_are_refused(arguments, cause):
    save_family(4)
    assert cause in refused("merge", *NAMES, *arguments, "-o", "out.safetensors")
