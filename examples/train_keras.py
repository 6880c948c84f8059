"""Train with Keras, resume when run again, and average the best checkpoints into RUN/average/model.keras.

Usage: python examples/train_keras.py RUN [EPOCHS]
"""

import sys
from pathlib import Path

import keras
import numpy as np

import tensorkeep as tk


def main(folder: Path, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    inputs = np.random.default_rng(0).normal(size=(320, 8)).astype("float32")
    targets = np.sin(inputs.sum(1, keepdims=True))
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")

    run = tk.Run(folder, keep_last=2, keep_best=3, metric="val_loss")
    callbacks = [tk.keras.Checkpoint(run), tk.keras.Progress()]
    model.fit(inputs, targets, validation_split=0.2, epochs=epochs, callbacks=callbacks, verbose=0)

    # A run holds variables and no architecture, so the average goes through the live model.
    run.restore({"model": model}, best=3)
    tk.keras.save(model, folder / "average")
    print(folder / "average/model.keras")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 8)
