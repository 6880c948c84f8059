"""Four epochs of six steps, with validation and a plateau scheduler that always finds one."""

import os

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from with_torch import DEVICE, Noisy, Stream, network, weights_of

import tensorkeep as tk

#: Of an epoch's twelve batches the ninth is validated after, and so saved, within the fifth step's accumulation.
ACCUMULATING = {"accumulate_grad_batches": 2, "val_check_interval": 3}


class Module(lightning.LightningModule):
    def __init__(self, job, interval):
        super().__init__()
        self.job, self.interval, self.model = job, interval, network()

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.job.begin_step(self.global_step + 1)
        self.log("flat", 1.0)
        return (self.model(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
        monitor = "val_loss" if self.interval == "epoch" else "flat"
        return [optimizer], [{"scheduler": scheduler, "monitor": monitor, "interval": self.interval}]

    def on_train_end(self):
        self.job.finish(weights_of(self))


def train(job, make_loader, interval="epoch", workers=0, **options):
    module = Module(job, interval)
    callbacks = [tk.lightning.Checkpoint(job.run, every_steps=2, every_epochs=1)] if job.run else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=4, accelerator=DEVICE, callbacks=callbacks, enable_checkpointing=bool(job.run), **quiet, **options
    )
    validation = DataLoader(torch.ones(4, 3), 2, num_workers=workers, persistent_workers=workers > 0)
    trainer.fit(module, make_loader(), validation)


def stateful_loader(job):
    train(job, lambda: StatefulDataLoader(Noisy(24), 4, shuffle=True), "step", val_check_interval=2, max_steps=21)


def lasting_workers(job):
    train(job, lambda: DataLoader(Noisy(24, 0), 4, shuffle=True, num_workers=1, persistent_workers=True), workers=1)


def stream(job):
    train(job, lambda: DataLoader(Stream(), 4))


def ddp(job):
    strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment())
    train(job, lambda: DataLoader(Noisy(48), 4, shuffle=True), strategy=strategy, devices=2)


def ddp_accumulating(job):
    """Each rank's gradients are its own until the optimizer's step."""
    strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment())
    train(job, lambda: DataLoader(Noisy(96), 4, shuffle=True), strategy=strategy, devices=2, **ACCUMULATING)


def fsdp2_accumulating(job):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    options = {"strategy": strategy, "devices": 2, "plugins": [TorchElasticEnvironment()], **ACCUMULATING}
    train(job, lambda: DataLoader(Noisy(96), 4, shuffle=True), **options)


def half_precision(job):
    train(job, lambda: DataLoader(Noisy(24), 4, shuffle=True), precision="16-mixed")


def fsdp1(job):
    """Each rank is a node with the same GPU, which gloo allows and NCCL does not."""
    os.environ.update(LOCAL_RANK="0", GROUP_RANK=str(job.rank), RANK=str(job.rank), WORLD_SIZE=str(job.ranks))
    strategy = FSDPStrategy(
        cluster_environment=TorchElasticEnvironment(),
        process_group_backend="gloo" if job.ranks > 1 else "nccl",
        auto_wrap_policy={torch.nn.Linear},
    )
    options = {"strategy": strategy, "devices": 1, "num_nodes": job.ranks}
    train(job, lambda: DataLoader(Noisy(24 * job.ranks), 4, shuffle=True), **options)


def fsdp2(job):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    plugins = [TorchElasticEnvironment()]
    train(job, lambda: StatefulDataLoader(Noisy(48), 4, shuffle=True), strategy=strategy, devices=2, plugins=plugins)
