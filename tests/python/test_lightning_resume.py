"""What Lightning's hooks, callbacks and logging have built up when a training is interrupted."""

import contextlib
import warnings

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import ModelParallelStrategy
from support import cli
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Module(lightning.LightningModule):
    """An epoch has eight batches. A fused step goes wrong unless its slots are channels-last too."""

    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.head, self.mean = torch.nn.Linear(2, 1), torchmetrics.MeanMetric()

    def loss(self, batch):
        return (
            self.head(torch.nn.functional.dropout(self.backbone(batch).flatten(1), 0.2, self.training)).square().mean()
        )

    def training_step(self, batch):
        self.mean(loss := self.loss(batch))
        self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def train_dataloader(self):
        return DataLoader(torch.arange(128.0).view(16, 2, 2, 2).sin() + self.current_epoch, 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.ones(1, 2, 2, 2))

    def configure_optimizers(self):
        return torch.optim.Adam([one for one in self.parameters() if one.requires_grad], self.hparams.rate, fused=True)


class Manual(Module):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class AcrossEpochs(Manual):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Freezing(Module):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.backbone.requires_grad_(False)
            self.eval()


class Interrupt(lightning.Callback):
    def __init__(self, batch, is_gentle=False):
        self.batch, self.is_gentle = batch, is_gentle

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.fit_loop.total_batch_idx == self.batch and not self.is_gentle:
            raise InterruptedError
        trainer.should_stop |= trainer.fit_loop.total_batch_idx == self.batch


def fit(run, more=(), kind=Module, ckpt_path=None, seed=0, **options):
    torch.manual_seed(seed)
    module = kind(0.05)
    ours = [tk.lightning.Checkpoint(run, every_steps=1)] if run else []
    trainer = lightning.Trainer(**{"max_epochs": 4, "callbacks": [*more, *ours], **QUIET, **options})
    with contextlib.suppress(InterruptedError):
        trainer.fit(module, ckpt_path=ckpt_path)
    scores = {name: float(score) for name, score in trainer.callback_metrics.items()}
    return [one.tolist() for one in module.parameters()], scores


@pytest.mark.parametrize(
    ("interrupt", "make_more", "options"),
    [
        (Interrupt(27), list, {}),
        (Interrupt(27, is_gentle=True), list, {}),
        (Interrupt(27), list, {"kind": Manual}),
        (Interrupt(27), list, {"reload_dataloaders_every_n_epochs": 2}),
        (Interrupt(24), list, {"reload_dataloaders_every_n_epochs": 2}),
        (Interrupt(16), list, {"reload_dataloaders_every_n_epochs": 2}),
        (Interrupt(12), lambda: [callbacks.GradientAccumulationScheduler({0: 2})], {}),
        (Interrupt(20), lambda: [callbacks.BackboneFinetuning(1)], {}),
        (Interrupt(8), list, {"kind": Freezing}),
        (Interrupt(11), list, {"accumulate_grad_batches": 4, "val_check_interval": 3}),
        (Interrupt(8), list, {"kind": AcrossEpochs, "limit_val_batches": 0}),
    ],
)
def test_the_weights_and_the_epochs_scores_are_an_unbroken_trainings(interrupt, make_more, options):
    fit("run", [*make_more(), interrupt], **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tk.TensorkeepWarning)
        assert fit("run", make_more(), **options) == fit(None, make_more(), **options)


def test_only_a_step_within_an_accumulation_holds_gradients():
    fit("run", [Interrupt(11)], accumulate_grad_batches=4, val_check_interval=3)
    run = tk.Run("run")
    assert any("gradients" in name for name in run.open(2))
    fit("run", accumulate_grad_batches=4, limit_val_batches=0)
    assert not any("gradients" in name for name in run.open(8))
    cli("average", "run", "--last", 8, "-o", "mean.ckpt")


def test_a_hook_that_is_not_called_again_is_named():
    class Warming(Module):
        def on_train_epoch_start(self):
            self.warmth = self.current_epoch

    fit("run", [Interrupt(3)], Warming)
    with pytest.warns(tk.TensorkeepWarning, match=r"Warming\.on_train_epoch_start is not called"):
        fit("run", kind=Warming)


def test_what_a_hook_froze_stays_so_through_several_resumes():
    for batch in (11, 20):
        fit("run", [Interrupt(batch)], Freezing)
    assert fit("run", kind=Freezing) == fit(None, kind=Freezing)


def test_a_layer_that_the_script_no_longer_freezes_trains_and_is_named():
    class Frozen(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.head.requires_grad_(False)
            return optimizer

    before, _ = fit("run", kind=Frozen, max_epochs=1)
    with pytest.warns(tk.TensorkeepWarning, match=r"head\.bias\.requires_grad is not as it was"):
        after, _ = fit("run", max_epochs=2)
    assert after[-1] != before[-1]


class Prunable(Module):
    def __init__(self, rate):
        super().__init__(rate)
        self.to(memory_format=torch.contiguous_format)


@pytest.mark.parametrize(
    ("batch", "settings"),
    [
        (4, {}),
        (20, {}),
        (20, {"resample_parameters": True}),
        (16, {"use_lottery_ticket_hypothesis": False}),
        (20, {"make_pruning_permanent": False, "parameter_names": ["weight"]}),
    ],
)
def test_pruning_goes_on_with_its_masks_and_its_first_weights(batch, settings):
    def train(run, *more, seed=0):
        pruning = callbacks.ModelPruning("l1_unstructured", amount=0.2, **settings)
        return fit(run, [pruning, *more], Prunable, seed=seed, gradient_clip_val=0.01)

    train("run", Interrupt(batch))
    assert train("run", seed=1) == train(None)
    if settings.get("make_pruning_permanent", True):
        cli("average", "run", "--last", 1, "-o", "last.ckpt")
        assert not Module.load_from_checkpoint("last.ckpt").backbone.weight.all()


def test_masks_that_a_hook_added_are_restored():
    class Pruning(Prunable):
        def on_train_epoch_end(self):
            prune.random_unstructured(self.backbone, "weight", 0.2)

    fit("run", [Interrupt(20)], Pruning)
    assert fit("run", kind=Pruning) == fit(None, kind=Pruning)


def test_pruning_under_a_sharded_strategy_is_refused_at_the_start():
    saving, pruning = tk.lightning.Checkpoint("run"), callbacks.ModelPruning("l1_unstructured")
    trainer = lightning.Trainer(strategy=ModelParallelStrategy(), callbacks=[pruning, saving], **QUIET)
    with pytest.raises(tk.Error, match="ModelPruning's masks cannot be restored under ModelParallelStrategy"):
        saving.setup(trainer, Module(), "fit")


def test_a_score_is_only_that_of_the_step_that_logged_it():
    class Sparse(Module):
        def on_train_epoch_end(self):
            self.current_epoch == 1 and self.log("fid", 1.0)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.global_step in (8, 20) and self.log("probe", 1.0)

    fit("run", kind=Sparse)
    scored = {name: [one.step for one in tk.Run("run").history() if name in one.metrics] for name in ("fid", "probe")}
    assert scored == {"fid": [16], "probe": [8]}


def test_a_trial_run_neither_saves_nor_resumes():
    fit("run", fast_dev_run=True)
    assert fit("run") == fit(None)
    fit("run", fast_dev_run=True)
    assert tk.Run("run").latest().step == 32


def test_an_average_loads_with_its_hyperparameters():
    fit("run")
    cli("average", "run", "--best", 2, "--metric", "val_loss", "-o", "best.ckpt")
    loaded, expected = Module.load_from_checkpoint("best.ckpt"), Module()
    tk.Run("run", metric="val_loss").restore({"state_dict": expected}, best=2)
    assert loaded.hparams.rate == 0.05 and loaded.head.weight.tolist() == expected.head.weight.tolist()


def test_the_plugin_keeps_the_strides_of_slots_and_links_to_whole_files():
    def train(epochs, ckpt_path=None):
        files = callbacks.ModelCheckpoint("new", save_last="link")
        return fit(None, [files], ckpt_path=ckpt_path, max_epochs=epochs, plugins=[tk.lightning.CheckpointIO()])

    train(1)
    slots = tk.lightning.CheckpointIO().load_checkpoint("new/last.ckpt")["optimizer_states"][0]["state"]
    assert slots[0]["exp_avg"].stride() == Module().backbone.weight.stride()
    assert train(2, "new/last.ckpt")[1]["loss"] > 0
