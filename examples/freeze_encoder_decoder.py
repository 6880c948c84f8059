"""Trains a small encoder-decoder, saves it as Athena does, and freezes both graphs from the three best checkpoints.

Usage: python examples/freeze_encoder_decoder.py FOLDER
"""

import sys
from pathlib import Path

import keras
import tensorflow as tf

import tensorkeep as tk

TOKENS, LENGTH, WIDTH = 6, 4, 32
#: As in Athena, one more id both starts a sentence and is CTC's blank.
START = TOKENS


class Recogniser(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.x_net = keras.layers.GRU(WIDTH, return_sequences=True)
        self.y_net = keras.layers.Embedding(TOKENS + 1, WIDTH)
        self.prefix_net = keras.layers.GRU(WIDTH, return_sequences=True)
        self.attention = keras.layers.MultiHeadAttention(2, WIDTH // 2)
        self.final_layer = keras.layers.Dense(TOKENS + 1)

    def encode(self, features: tf.Tensor) -> tf.Tensor:
        return self.x_net(features)

    def decode(self, memory: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        query = self.prefix_net(self.y_net(tokens))
        return self.final_layer(query + self.attention(query, memory))


def utterances(count: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Noisy frames, the tokens before each label, and the labels."""
    labels = tf.random.uniform([count, LENGTH], maxval=TOKENS, dtype=tf.int32)
    features = tf.one_hot(labels, TOKENS) + tf.random.normal([count, LENGTH, TOKENS], stddev=0.1)
    return features, tf.pad(labels[:, :-1], [[0, 0], [1, 0]], constant_values=START), labels


def train(model: Recogniser, run: Path) -> None:
    optimizer, held_out = keras.optimizers.Adam(0.01), utterances(256)

    def scores(features: tf.Tensor, tokens: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = model.decode(model.encode(features), tokens)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return loss, tf.reduce_mean(tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32))

    @tf.function
    def step() -> None:
        with tf.GradientTape() as tape:
            loss, _ = scores(*utterances(64))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    scores(*held_out)
    optimizer.build(model.trainable_variables)
    checkpoint, lowest = tf.train.Checkpoint(model=model, optimizer=optimizer), float("inf")
    for epoch in range(6):
        for _ in range(40):
            step()
        loss, accuracy = map(float, scores(*held_out))
        name = Path(checkpoint.save(run / "ckpt")).name
        print(f"epoch: {epoch}\tloss: {loss:.4f}\tAccuracy: {accuracy:.4f}")
        with (run / "n_best").open("a") as table:
            table.write(f"{name}\t{accuracy}\n")
        if loss < lowest:
            lowest = loss
            (run / "best_loss").write_text(f'model_checkpoint_path: "{name}"')


def export(model: Recogniser, path: Path) -> None:
    """Needed once. From then on, any of the run's weights are frozen without this file, and without TensorFlow."""
    features = tf.TensorSpec([None, None, TOKENS], name="features")
    memory = tf.TensorSpec([None, None, WIDTH], name="memory")
    tokens = tf.TensorSpec([None, None], tf.int32, name="tokens")
    signatures = {
        "encoder": (lambda features: {"memory": model.encode(features)}, [features]),
        "decoder": (lambda memory, tokens: {"logits": model.decode(memory, tokens)[:, -1]}, [memory, tokens]),
    }
    tk.tensorflow.export(model, signatures, path)


def main() -> None:
    folder = Path(sys.argv[1])
    keras.utils.set_random_seed(0)
    model = Recogniser()
    train(model, folder / "run")
    export(model, folder / "exported")
    graphs = tk.freeze(
        folder / "exported",
        folder / "graphs",
        signature=["encoder", "decoder"],
        weights=folder / "run",
        best=3,
        mode="max",
        check=True,
    )
    for graph in graphs:
        print(graph.path)


if __name__ == "__main__":
    main()
