"""An output's metadata and name tell its loaders the truth."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import cli, refused

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")


def framework_of(path):
    with safe_open(path, "np") as file:
        return (file.metadata() or {}).get("format")


def module(value):
    """Nothing in its names says that it is PyTorch's."""
    return torch.nn.ParameterDict({name: torch.full((4,), float(value)) for name in ("a", "b")})


@pytest.mark.frameworks
def test_accelerate_loads_every_shard_of_an_average_of_a_run():
    from accelerate import load_checkpoint_in_model

    with tk.Run("run") as run:
        for step in (1, 3):
            run.save(step, {"model": module(step)})
    cli("average", "run", "--last", 2, "-o", "out/", "--shard-size", 16)
    assert [framework_of(path) for path in Path("out").glob("*.safetensors")] == ["pt", "pt"]
    model = module(0)
    load_checkpoint_in_model(model, "out")
    assert model["b"].tolist() == [2] * 4


def test_weights_from_pytorch_say_so():
    torch.save(module(1).state_dict(), "a.pt")
    cli("convert", "a.pt", "converted.safetensors")
    tk.save(module(1), "saved.safetensors")
    assert [framework_of(f"{name}.safetensors") for name in ("converted", "saved")] == ["pt", "pt"]


@pytest.mark.frameworks
def test_weights_from_other_frameworks_never_say_pt():
    import jax.numpy as jnp
    import tensorflow as tf

    tf.train.Checkpoint(w=tf.Variable([1.0])).write("ckpt")
    cli("convert", "ckpt", "tf.safetensors")
    cli("average", "tf.safetensors", "tf.safetensors", "-o", "tf_mean.safetensors")
    cli("convert", "ckpt", "tf.pt")
    cli("convert", "tf.pt", "through_torch.safetensors")
    with tk.Run("run") as run:
        run.save(1, {"params": {"w": jnp.ones(2)}})
    cli("average", "run", "--last", 1, "-o", "jax.safetensors")
    found = [framework_of(f"{name}.safetensors") for name in ("tf", "tf_mean", "through_torch", "jax")]
    assert found == ["tf", "tf", None, "flax"]


@pytest.mark.parametrize("name", ["a.nemo", "a.TFLITE", "a.pb", "a.onnx", "a.mlmodel", "a.engine", "a.zip", "a.gguf"])
def test_a_name_that_means_a_format_which_cannot_be_written_is_refused(name):
    tk.save({"w": np.ones(2)}, "in.pt")
    assert "hint" in refused("convert", "in.pt", name) or name.endswith((".onnx", ".gguf"))


@pytest.mark.parametrize("words", [["llama-3.1"], ["export.nemo/"], ["a.zip", "--to", "torch"], ["checkpoint.tar"]])
def test_other_names_with_a_dot_get_the_inputs_format(words):
    tk.save({"w": np.ones(2)}, "in.pt")
    cli("convert", "in.pt", *words)
    assert tk.open(words[0]).format == "torch"
