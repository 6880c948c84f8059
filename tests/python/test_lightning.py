"""Lightning's other ways of starting, stopping and testing. test_exact_resume.py has its resumes."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import lightning
import pytest
import torch
from omegaconf import OmegaConf
from support import flip
from torch.utils.data import DataLoader

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Counting(lightning.LightningModule):
    """Its weight is the number of steps taken, and is best at 4."""

    def __init__(self, at_step=None):
        super().__init__()
        self.weight, self.at_step, self.began_at = torch.nn.Parameter(torch.zeros(1)), at_step or {}, None

    def training_step(self, batch):
        self.began_at = self.global_step if self.began_at is None else self.began_at
        self.at_step.get(self.global_step + 1, int)()
        return -self.weight.sum()

    def validation_step(self, batch):
        self.log("val_loss", (self.weight - 4).abs().sum())

    def test_step(self, batch):
        self.log("weight", self.weight.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def data():
    return DataLoader(torch.ones(2, 1))


def fit(module, epochs, run="run", ckpt_path=None, **options):
    callbacks = [tk.lightning.Checkpoint(run)] if run else []
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **QUIET, **options)
    trainer.fit(module, data(), data(), ckpt_path=ckpt_path)
    return trainer


def test_the_best_is_tested_after_the_training():
    assert fit(Counting(), 4).test(dataloaders=data(), verbose=False) == [{"weight": 4}]


def test_of_a_file_and_the_run_the_further_is_resumed():
    fit(Counting(), 2, None, enable_checkpointing=False).save_checkpoint("own.ckpt")
    fit(first := Counting(), 3, ckpt_path="own.ckpt")
    with pytest.warns(tk.TensorkeepWarning, match="going on from step 6"):
        fit(second := Counting(), 4, ckpt_path="own.ckpt")
    fit(third := Counting(), 4, ckpt_path=tk.Run("run").history()[0].path)
    assert [first.began_at, second.began_at, third.began_at] == [4, 6, 6] and third.weight == 8


@pytest.fixture
def slurm(monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" $(ls run) >> requeued\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=":")
    job = {
        "NTASKS": 1,
        "JOB_NAME": "train",
        "JOB_ID": 42,
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
        "NODELIST": "127.0.0.1",
    }
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def test_slurm_requeues_after_the_save_and_its_file_is_not_gone_back_to(slurm):
    signals = {3: lambda: os.kill(os.getpid(), signal.SIGUSR1), 5: lambda: os.kill(os.getpid(), signal.SIGTERM)}
    with pytest.raises(SystemExit), tk.Run("run") as run:
        fit(Counting(signals), 9, run)
    (line,) = Path("requeued").read_text().splitlines()
    assert line.startswith("requeue 42") and "step-000000003" in line and Path("hpc_ckpt_1.ckpt").exists()
    fit(module := Counting(), 4)
    assert (module.began_at, module.weight) == (5, 8)


def test_a_run_that_declines_signals_still_saves_when_lightning_stops():
    with pytest.raises(SystemExit):
        fit(Counting({3: lambda: os.kill(os.getpid(), signal.SIGTERM)}), 9, tk.Run("run", signals=False))
    fit(module := Counting(), 3)
    assert (module.began_at, module.weight) == (3, 6)


def test_a_tuners_steps_are_not_saved():
    module = Counting()
    module.lr = 1.0
    trainer = lightning.Trainer(max_epochs=1, callbacks=[tk.lightning.Checkpoint("run", every_steps=1)], **QUIET)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, data(), num_training=5)
    assert tk.Run("run").latest() is None


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_processes_that_lightning_starts_save_and_resume(strategy):
    Path("train.py").write_text(f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from test_lightning import Counting, fit, tk

if __name__ == "__main__":
    run = tk.Run("run", timeout=60)
    for epochs in (2, 5):
        plugins = [tk.lightning.CheckpointIO()]
        trainer = fit(module := Counting(), epochs, run, strategy={strategy!r}, devices=2, plugins=plugins)
        print(module.weight.item(), [entry.step for entry in run.history()])
    print(trainer.checkpoint_callback.best_model_path == run.best()[0].path)
""")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=300, env=environment)
    assert done.stdout.splitlines()[-3:] == ["2.0 [1, 2]", "5.0 [1, 2, 3, 4, 5]", "True"], done.stderr[-3000:]


def test_the_plugin_lets_the_training_go_on_while_it_replaces_a_file():
    plugin, may_finish = tk.lightning.CheckpointIO(), threading.Event()
    plugin.save_checkpoint({"w": torch.ones(1)}, "old.ckpt")
    plugin.save_checkpoint({"w": torch.ones(1)}, "new.ckpt")
    saver = plugin._saver

    class SlowSaver:
        close = saver.close

        def wait(self):
            assert may_finish.wait(60)
            saver.wait()

    plugin._saver = SlowSaver()
    plugin.remove_checkpoint("old.ckpt")
    assert Path("old.ckpt").exists()
    may_finish.set()
    plugin.teardown()
    assert os.listdir() == ["new.ckpt"]


def test_hydras_configurations():
    class Data(lightning.LightningDataModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

        def train_dataloader(self):
            return data()

    config = OmegaConf.create({"sizes": [1, 2], "width": "${sizes.1}"})
    callbacks = [tk.lightning.Checkpoint("run", template="last.ckpt")]
    plugins = [tk.lightning.CheckpointIO()]
    trainer = lightning.Trainer(max_epochs=1, limit_val_batches=0, callbacks=callbacks, plugins=plugins, **QUIET)
    trainer.fit(Counting(), Data(config))
    assert tk.Run("run").latest().step == 2
    assert torch.load("run/last.ckpt", weights_only=False)["datamodule_hyper_parameters"].width == 2


class Module(lightning.LightningModule):
    def __init__(self, root=Path("data")):
        super().__init__()
        self.save_hyperparameters()
        self.fc = torch.nn.Linear(300, 1)

    def training_step(self, batch):
        return self.fc(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_the_plugin_writes_files_that_lightning_loads_and_verifies_them():
    def train(epochs, **options):
        saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
        plugins = [tk.lightning.CheckpointIO()]
        trainer = lightning.Trainer(
            max_epochs=epochs, logger=False, callbacks=[saving], plugins=plugins, enable_progress_bar=False
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(2, 300)), weights_only=False, **options)
        return module

    train(2)
    module = train(3, ckpt_path="out/last.ckpt")
    assert sorted(os.listdir("out")) == ["epoch=2-step=6.ckpt", "last.ckpt"]
    loaded = Module.load_from_checkpoint("out/last.ckpt", weights_only=False)
    assert torch.equal(loaded.fc.weight, module.fc.weight) and loaded.hparams.root == Path("data")
    flip("out/last.ckpt", Path("out/last.ckpt").read_bytes().index(module.fc.weight.detach().numpy().tobytes()))
    with pytest.raises(tk.DamagedError):
        train(4, ckpt_path="out/last.ckpt")


@pytest.mark.parametrize(
    ("template", "staying"), [("e{epoch}.ckpt", ["e2.ckpt", "e3.ckpt"]), ("last.ckpt", ["last.ckpt"])]
)
def test_template_files_go_with_their_steps(template, staying):
    for epochs in (2, 4):
        saving = tk.lightning.Checkpoint(tk.Run("run", keep_last=2), template=template, prune_template=True)
        lightning.Trainer(max_epochs=epochs, limit_val_batches=0, callbacks=[saving], **QUIET).fit(Counting(), data())
    assert sorted(path.name for path in Path("run").glob("*.ckpt")) == staying
