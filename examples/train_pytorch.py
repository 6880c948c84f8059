"""Train with PyTorch, resume when run again, and average the best checkpoints into RUN/average.safetensors.

Usage: python examples/train_pytorch.py RUN [EPOCHS]
"""

import sys
from pathlib import Path

import torch

import tensorkeep as tk


def main(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(320, 8)
    targets = inputs.sum(1, keepdim=True).sin()
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loss = torch.nn.MSELoss()

    with tk.Run(folder, keep_last=2, keep_best=3, metric="val_loss") as run:
        # This restores the model, the optimizer and the random generators, if the run has a checkpoint.
        saver = tk.Checkpointer(run, {"model": model, "optimizer": optimizer})
        for epoch in range(saver.epoch, epochs):
            for batch in torch.randperm(256).split(32):
                optimizer.zero_grad()
                loss(model(inputs[batch]), targets[batch]).backward()
                optimizer.step()
                saver.end_step()
            with torch.no_grad():
                val_loss = loss(model(inputs[256:]), targets[256:]).item()
            print(f"epoch {epoch + 1}: val_loss={val_loss}")
            saver.end_epoch({"val_loss": val_loss})

    print(tk.average(folder, folder / "average.safetensors", best=3, model_only=True, force=True).path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 8)
