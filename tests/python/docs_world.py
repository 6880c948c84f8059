"""Small stand-ins for the files and the objects that the manual's examples name."""

import contextlib
import copy
import functools
import gzip
import json
import shutil
import sys

import adapted_models
import keras
import keras_models
import lightning
import numpy as np
import tensorflow as tf
import tf_keras
import torch
from support import ROOT, truncate, unpack_real_run
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import LlamaForCausalLM

import tensorkeep as tk

X = np.random.default_rng(0).normal(size=(10, 2)).astype("f")
UNIGRAMS = "\\data\\\nngram 1=4\n\n\\1-grams:\n-1\t<s>\n-1\t</s>\n-1\ta\n-1\tcat\n\n\\end\\\n"
EVALUATOR = "import sys; print(f\"wer={0.1 + 12 / int(sys.argv[-1].split('-')[-3]):.2f}\")"
#: From a folder's name under runs/ to its archive in tests/fixtures.
REAL_RUNS = {
    "trainer": "huggingface",
    "lora": "huggingface_lora",
    "zero3": "deepspeed_zero3",
    "reused": "huggingface_reused",
    "lightning": "lightning",
    "accelerate": "accelerate",
    "diffusers": "diffusers",
    "orbax": "orbax",
    "wandb": "wandb",
}


def keras_model():
    layers = [keras.Input((2,)), keras.layers.Dense(3, name="dense"), keras.layers.Dense(2, name="head")]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    return model


class Recogniser(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.ones([40, 2]), name="w")

    def encode(self, features):
        return features @ self.w


def write_tensorflow_runs(folder):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        tf.matmul(v1.placeholder(tf.float32, [None, 2], "x"), v1.Variable(X[:2], name="w"), name="logits")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, f"{folder}/model.ckpt", 9000, write_state=False)
        for step in range(5):
            v1.train.Saver().save(session, f"{folder}/runs/tf/model", step)
    model, features = Recogniser(), tf.TensorSpec([None, 40], name="features")
    tk.tensorflow.export(model, dict.fromkeys(("encoder", "decoder"), (model.encode, [features])), folder / "exported")
    checkpoint = tf.train.Checkpoint(model=model)
    for _ in range(3):
        checkpoint.save(f"{folder}/runs/asr/ckpt")
    (folder / "runs/asr/metrics.csv").write_text("checkpoint,wer\nckpt-1,0.3\nckpt-2,0.1\nckpt-3,0.2\n")


def place_real_runs(folder):
    """What the real trainers wrote, and the models that the LoRA and the ZeRO run belong to."""
    for name, fixture in REAL_RUNS.items():
        (folder / "unpacked" / name).mkdir(parents=True)
        with contextlib.chdir(folder / "unpacked" / name):
            unpack_real_run(fixture)
            shutil.move("run", folder / "runs" / name)
    shutil.move(folder / "unpacked/lora/truth/base", folder / "bert")
    (folder / "base").mkdir()
    shutil.move(folder / "unpacked/zero3/truth/global_step4.safetensors", folder / "base/model.safetensors")
    (folder / "base/config.json").write_text("{}")
    shutil.rmtree(folder / "unpacked")


def write_fine_tunes(folder):
    adapted_models.save_base(folder=folder / "llama")
    base = functools.partial(LlamaForCausalLM.from_pretrained, folder / "llama")
    for name in ("maths", "code"):
        model = base()
        for weight in model.parameters():
            weight.data += 0.002 * torch.randn_like(weight)
        model.save_pretrained(folder / name)
    for seed, name in enumerate(("sweep/fast", "sweep/slow")):
        model = adapted_models.adapt(base(), seed)
        with tk.Run(folder / name) as run:
            for step in (100, 200, 300):
                run.save(step, {"model": adapted_models.train(model)}, {"val_loss": 0.2 * seed + 100 / step})


def write_plain_loops(folder):
    """Numbered files of `torch.save`, and a run of tensorkeep's own."""
    torch.manual_seed(0)
    for name in ("runs/loop", "runs/gan"):
        (folder / name).mkdir()
    model, losses = torch.nn.Linear(64, 64), {1: 0.92, 2: 0.61, 3: 0.48, 4: 0.53}
    optimizer = torch.optim.Adam(model.parameters())
    with tk.Run(folder / "runs/own", metric="val_loss") as run:
        for epoch, loss in losses.items():
            model(torch.randn(64)).sum().backward()
            optimizer.step()
            run.save(100 * epoch, {"model": model, "optimizer": optimizer}, {"val_loss": loss})
            state = {"model": model.state_dict(), "centers": torch.randn(4), "epoch": epoch}
            torch.save(state, folder / f"runs/loop/epoch_{epoch}.pt")
            for network in "GD":
                torch.save(model.state_dict(), folder / f"runs/gan/{network}_{epoch}000.pt")
    lines = [f"epoch {epoch} train_loss={1 / epoch:.2f} val_loss={loss}\n" for epoch, loss in losses.items()]
    (folder / "slurm-4711.out").write_text("".join(lines))
    (folder / "eval.py").write_text(EVALUATOR)


def write_quantised(folder):
    """A model in FP8, with one scale a tensor, and the model that it was made from."""
    weight = torch.randn(16, 16)
    scale = weight.abs().max() / 448
    codes = {"fc.weight": (weight / scale).to(torch.float8_e4m3fn), "fc.weight_scale": scale}
    for name, tensors in {"original": {"fc.weight": weight}, "model-fp8": codes}.items():
        (folder / name).mkdir()
        tk.save(tensors, folder / name / "model.safetensors")


def write_broken_runs(folder):
    for name, source in {"damaged": "trainer", "killed": "trainer", "copied": "own"}.items():
        shutil.copytree(folder / "runs" / source, folder / "runs" / name)
    truncate(folder / "runs/damaged/checkpoint-12/model.safetensors", 3000)
    for path in (folder / "runs/killed").iterdir():
        if path.is_file():
            path.unlink()
    (folder / "runs/killed/checkpoint-20/trainer_state.json").unlink()
    shutil.rmtree(folder / "runs/copied/tensorkeep-journal")


def write_speech_toolkits(folder):
    for name in ("zipformer/exp", "experiment/checkpoints", "nemo"):
        (folder / name).mkdir(parents=True)
    with contextlib.chdir(folder / "nemo"):
        unpack_real_run("nemo_speech", "models")
    for name in ("first", "second", "model"):
        shutil.copy(folder / "nemo/run/ctc/model.nemo", folder / f"{name}.nemo")
    weights = tk.load(folder / "model.nemo", framework="torch")
    for epoch in range(1, 11):
        counters = {"batch_idx_train": 200 * epoch, "average_period": 200}
        model = torch.nn.Linear(2, 2).state_dict(prefix="fc.")
        torch.save(
            {"model": model, "model_avg": copy.deepcopy(model), **counters}, folder / f"zipformer/exp/epoch-{epoch}.pt"
        )
        torch.save(
            {"state_dict": weights}, folder / f"experiment/checkpoints/asr--val_wer=0.{31 - epoch}-epoch={epoch}.ckpt"
        )


def lay_out(folder):
    keras.utils.set_random_seed(0)
    shutil.copytree(ROOT / "examples/run", folder / "examples/run")
    (folder / "runs/tf").mkdir(parents=True)
    write_tensorflow_runs(folder)
    place_real_runs(folder)
    write_plain_loops(folder)
    write_quantised(folder)
    write_broken_runs(folder)
    write_fine_tunes(folder)
    write_speech_toolkits(folder)
    model = keras_model()
    model.fit(X, X, epochs=3, verbose=0, callbacks=[tk.keras.Checkpoint(folder / "runs/keras")])
    model.save(folder / "model.keras")
    keras_models.ctc(tf_keras)[0].save(folder / "ctc_model.h5")
    np.savez(folder / "in.npz", x=X)
    labels = ["<pad>", "|", "a", "c", "t"]
    np.save(folder / "scores.npy", 9 * np.eye(5)[[2, 1, 3, 3, 0, 2, 4]])
    (folder / "vocab.json").write_text(json.dumps({label: index for index, label in enumerate(labels)}))
    (folder / "3gram.arpa.gz").write_bytes(gzip.compress(UNIGRAMS.encode()))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.fc(batch).sum()

    def validation_step(self, batch):
        self.log("val_loss", self.fc(batch).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def names_of_trainers(block):
    if "tk.transformers" in block:
        sys.path.append(str(ROOT / "tests/python/trainings"))
        from with_trainer import tiny_model, trainer_for

        return {"trainer": trainer_for(tiny_model(), num_train_epochs=3)}
    if "accelerator" in block:
        import accelerate

        return {"accelerator": accelerate.Accelerator(cpu=True)}
    if "nnx" in block:
        import jax
        import optax
        from flax import nnx

        return {"jax": jax, "optax": optax, "nnx": nnx}
    return {}


def names_for(block, folder):
    """What a fragment of Python takes for granted."""
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(2, 1), StatefulDataLoader(torch.tensor(X), 5)
    optimizer = torch.optim.Adam(model.parameters())
    if "tk.keras" in block:
        model = keras_model()
    if "tk.tensorflow" in block:
        model = Recogniser()
    return {
        **names_of_trainers(block),
        "tk": tk,
        "tf": tf,
        "torch": torch,
        "Trainer": lightning.Trainer,
        "module": Module(),
        "x": X,
        "y": X,
        "model": model,
        "optimizer": optimizer,
        "state": {"model": model},
        "step": 1,
        **dict.fromkeys(("loader", "training", "validation"), loader),
        **dict.fromkeys(("train", "validate", "evaluate"), lambda *given: 0.5),
        "run": tk.Run(folder),
    }
