"""Train with Lightning, resume when run again, and average the best checkpoints into RUN/average.safetensors.

Usage: python examples/train_lightning.py RUN [EPOCHS]
"""

import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(folder: Path, epochs: int) -> None:
    lightning.seed_everything(0)
    inputs = torch.randn(320, 8)
    targets = inputs.sum(1, keepdim=True).sin()
    training = DataLoader(TensorDataset(inputs[:256], targets[:256]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(inputs[256:], targets[256:]), batch_size=64)

    run = tk.Run(folder, keep_last=2, keep_best=3, metric="val_loss")
    callbacks = [tk.lightning.Checkpoint(run), tk.lightning.Progress()]
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, accelerator="cpu", logger=False)
    trainer.fit(Regressor(), training, validation)

    print(tk.average(folder, folder / "average.safetensors", best=3, model_only=True, force=True).path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 8)
