"""Directories that other trainers wrote."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_same, cli, cli_json, mean_of, names, refused, snapshot

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
LOSSES = [0.9, 0.2, 0.6, 0.3]


def weights(value):
    return {"fc.weight": torch.tensor([float(value)])}


def test_hugging_face():
    from safetensors.numpy import load_file
    from transformers import AutoModelForCausalLM

    subprocess.run([sys.executable, ROOT / "examples/make_run.py", "trained"], check=True)
    shutil.move("trained", "run")
    last = max(Path("run").iterdir(), key=lambda path: int(path.name.split("-")[1]))
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    ranked = [
        f"checkpoint-{r['step']}"
        for r in sorted((r for r in history if "eval_loss" in r), key=lambda r: r["eval_loss"])
    ]
    before = snapshot("run")
    assert names(cli("best", "run", "-n", 3)) == ranked[:3]
    for folder, options in {"mean": [], "sharded/": ["--shard-size", "8KB"]}.items():
        cli("average", "run", "--best", 3, "-o", folder, *options)
        state = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        inputs = [load_file(f"run/{name}/model.safetensors") for name in sorted(ranked[:3])]
        assert_same({k: state[k] for k in inputs[0]}, {k: mean_of([one[k] for one in inputs]) for k in inputs[0]})
    cli("convert", "sharded", "half", "--dtype", "bfloat16")
    assert AutoModelForCausalLM.from_pretrained("half", dtype="auto").dtype == torch.bfloat16
    assert snapshot("run") == before
    (last / "trainer_state.json").unlink()
    done = cli("latest", "run")
    assert names(done) != [last.name] and "trainer_state.json is missing" in done.stderr


@pytest.mark.parametrize("source", ["callback", "csv", "tensorboard"])
def test_lightning(source):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.fc(batch).sum()

        def validation_step(self, batch):
            self.log("fitness" if source == "callback" else "val_loss", LOSSES[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loggers = lightning.pytorch.loggers
    monitor = {"monitor": "fitness", "mode": "min"} if source == "callback" else {}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_last=True, **monitor)
    logger = (loggers.TensorBoardLogger if source == "tensorboard" else loggers.CSVLogger)(".")
    data = torch.utils.data.DataLoader(torch.ones(3, 1))
    lightning.Trainer(max_epochs=4, logger=logger, callbacks=[saving], enable_progress_bar=False).fit(
        Module(), data, data
    )
    assert names(cli("best", "lightning_logs", "-n", 2)) == ["epoch=1-step=6.ckpt", "epoch=3-step=12.ckpt"]
    assert names(cli("latest", "lightning_logs/version_0")) == ["epoch=3-step=12.ckpt"]
    cli("average", "lightning_logs", "--best", 2, "-o", "mean.ckpt")
    Module.load_from_checkpoint("mean.ckpt")
    assert [one["step"] for one in cli_json("prune", "lightning_logs", "--keep-last", 1)["delete"]] == [3, 9]


@pytest.mark.parametrize("source", ["name", "csv", "tensorboard"])
def test_keras(source):
    import keras

    class Scripted(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = LOSSES[epoch]

    template = "run/w.{epoch:02d}-{val_loss:.2f}.weights.h5" if source == "name" else "run/model-{epoch}.keras"
    callbacks = [Scripted(), keras.callbacks.ModelCheckpoint(template, save_weights_only=source == "name")]
    Path("run").mkdir()
    callbacks += {
        "name": [],
        "csv": [keras.callbacks.CSVLogger("log.csv")],
        "tensorboard": [keras.callbacks.TensorBoard("run/logs")],
    }[source]
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((2, 1)), np.ones((2, 1)), epochs=4, callbacks=callbacks, verbose=0)
    options = {"name": ["--min"], "csv": ["--log", "log.csv"], "tensorboard": []}[source]
    assert [one["step"] for one in cli_json("best", "run", "-n", 2, *options)["checkpoints"]] == [2, 4]
    assert "█▁▅▂" in cli("history", "run", *options).stdout


def test_fairseq():
    Path("run").mkdir()
    settings = argparse.Namespace(best_checkpoint_metric="bleu", maximize_best_checkpoint_metric=True)
    saves = {"1": (100, 20), "_2_150": (150, 31), "2": (200, 30), "_best": (150, 31), "_last": (230, None)}
    for name, (updates, score) in saves.items():
        state = {"args": settings, "model": weights(updates), "optimizer_history": [{"num_updates": updates}]}
        torch.save({**state, "extra_state": {"val_loss": score}}, f"run/checkpoint{name}.pt")
    assert [one["step"] for one in cli_json("history", "run")["checkpoints"]] == [100, 150, 200, 230]
    assert names(cli("best", "run", "-n", 2)) == ["checkpoint_2_150.pt", "checkpoint2.pt"]


def test_espnet():
    Path("run").mkdir()
    for epoch in range(1, 5):
        torch.save(weights(epoch), f"run/{epoch}epoch.pth")
    stats = {e: {"train": {"acc": e}, "valid": {"acc": 1 - loss, "loss": e}} for e, loss in enumerate(LOSSES, 1)}
    torch.save({"model": weights(4), "reporter": {"stats": stats, "epoch": 4}}, "run/checkpoint.pth")
    torch.save(weights(0), "run/valid.acc.ave_2best.pth")
    for link, epoch in {"latest.pth": 4, "valid.acc.best.pth": 2}.items():
        Path("run", link).symlink_to(f"{epoch}epoch.pth")
    assert names(cli("best", "run", "-n", 2)) == ["2epoch.pth", "4epoch.pth"]
    cli("prune", "run", "--keep-last", 1, "--keep-best", 0, "--apply")
    assert sorted(path.name for path in Path("run").glob("*epoch.pth")) == ["2epoch.pth", "4epoch.pth"]


def test_icefall():
    Path("run").mkdir()
    for name, (batch, best) in {
        "epoch-1": (400, 1),
        "checkpoint-600": (600, 1),
        "epoch-2": (800, 2),
        "best-valid-loss": (800, 2),
    }.items():
        state = {"model": weights(0), "model_avg": weights(batch), "batch_idx_train": batch}
        torch.save({**state, "best_valid_epoch": best, "best_valid_loss": 1 / best}, f"run/{name}.pt")
    assert [one["step"] for one in cli_json("history", "run")["checkpoints"]] == [400, 600, 800]
    assert names(cli("best", "run")) == ["epoch-2.pt"]
    cli(
        "average",
        "run/epoch-1.pt",
        "run/epoch-2.pt",
        "--weights",
        "-400,800",
        "--keep",
        "model_avg/",
        "-o",
        "w.safetensors",
    )
    assert tk.load("w.safetensors")["fc.weight"] == 1200


def test_flax():
    from flax.serialization import to_bytes

    Path("run").mkdir()
    for step in (9, 10, "tmp"):
        Path(f"run/checkpoint_{step}").write_bytes(to_bytes({"params": {"w": np.ones(1)}}))
    assert names(cli("latest", "run")) == ["checkpoint_10"]


def test_any_numbered_folder():
    Path("run").mkdir()
    for epoch, loss in enumerate(LOSSES, 8):
        torch.save({"net": weights(epoch), "val_loss": loss}, f"run/resnet50_{epoch}.pth")
        torch.save({}, f"run/optimizer_{epoch}.pth")
    cli("average", "run", "--best", 2, "-o", "run/avg2.pth")
    assert tk.load("run/avg2.pth")["net"]["fc.weight"] == 10
    assert names(cli("latest", "run")) == ["resnet50_11.pth"]
    assert "--best N or --last N" in refused("average", "run", "-o", "x.pt")
    assert "no metric" in refused("prune", "run", "--keep-best", 1, "--metric", "wer", "--apply")


def test_a_score_does_not_pass_to_a_checkpoint_that_is_written_again():
    Path("run").mkdir()
    for step in (1, 2):
        torch.save(weights(step), f"run/model-{step}.pt")
        cli("score", "run", step, f"wer={step}")
    shutil.copytree("run", "copy", copy_function=shutil.copyfile)
    assert names(cli("best", "copy")) == ["model-1.pt"]
    torch.save(weights(7), "run/model-1.pt")
    assert names(cli("best", "run")) == ["model-2.pt"]
