"""Trains with dropout and shuffling, and prints each step's loss exactly.

Usage: train_torch.py plain|lightning RUN [SIGNAL STEP], to send itself that signal in the middle of that step.
"""

import os
import signal
import sys
from pathlib import Path

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk

loop, folder, *interruption = sys.argv[1:]
run = tk.Run(folder, keep_last=2)
torch.manual_seed(0)
loader = StatefulDataLoader(torch.randn(24, 3), batch_size=4, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 24)


def own_handler(number, frame):
    Path("handled").write_text(str(tk.Run(folder).latest().step))
    if loop == "plain":
        sys.exit(128 + number)


def loss_at(step, batch):
    if interruption and step == int(interruption[1]):
        run.wait()
        os.kill(os.getpid(), signal.Signals["SIG" + interruption[0]])
    loss = (model(batch) - batch).square().mean()
    print(step, loss.item().hex(), flush=True)
    return loss


def train_plain():
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    saver = tk.Checkpointer(run, state, every_steps=2, every_epochs=1)
    for _ in range(saver.epoch, 4):
        for batch in loader:
            optimizer.zero_grad()
            loss_at(saver.step + 1, batch).backward()
            optimizer.step()
            scheduler.step()
            saver.end_step()
        saver.end_epoch()


def train_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_at(self.global_step + 1, batch)

        def validation_step(self, batch):
            self.log("val_loss", (model(batch) - batch).square().mean())

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    callbacks = [
        tk.lightning.Checkpoint(run, every_steps=2, every_epochs=1),
        tk.lightning.Progress(),
        tk.lightning.MemoryWatch(),
    ]
    trainer = lightning.Trainer(max_epochs=4, callbacks=callbacks, logger=False, enable_model_summary=False)
    trainer.fit(Module(), loader, torch.utils.data.DataLoader(torch.ones(4, 3), 2))


signal.signal(signal.SIGTERM, own_handler)
train_plain() if loop == "plain" else train_lightning()
