"""Exports a speech transformer that is shaped like Athena's, and decodes its run with one of Athena's configurations.

Athena's models exist only as code. Put your own in the place of `SpeechTransformer`, and keep `export`.

Usage: python examples/export_athena_model.py FOLDER
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import soundfile
import tensorflow as tf

import tensorkeep as tk

LETTERS, BINS, WIDTH, RATE = "abc", 40, 32, 8000
#: One more class starts and ends a sentence, and is CTC's blank.
END = len(LETTERS)


def positions(frames: tf.Tensor) -> tf.Tensor:
    angles = tf.cast(tf.range(tf.shape(frames)[1]), tf.float32)[:, None] / 30 ** tf.linspace(0.0, 1.0, WIDTH // 2)
    return frames + tf.concat([tf.sin(angles), tf.cos(angles)], 1)


class Attention(keras.layers.Layer):
    """Its mask is 1 where nothing may be seen, and has the shape [batch, 1, 1 or queries, keys]."""

    def __init__(self) -> None:
        super().__init__()
        self.heads, self.norm = keras.layers.MultiHeadAttention(2, WIDTH // 2), keras.layers.LayerNormalization()

    def call(self, queries: tf.Tensor, keys: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
        return self.norm(queries + self.heads(queries, keys, attention_mask=hidden[:, 0] < 0.5))


class SpeechTransformer(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        # Not in a list: tf.train.Checkpoint does not save the Keras 3 layers in one.
        self.first, self.second = (keras.layers.Conv2D(8, 3, 2, "same", activation="relu6") for _ in range(2))
        self.x_dense, self.y_net = keras.layers.Dense(WIDTH), keras.layers.Embedding(END + 1, WIDTH)
        self.encoder, self.self_attention, self.cross_attention = Attention(), Attention(), Attention()
        self.final_layer, self.ctc_layer = keras.layers.Dense(END + 1), keras.layers.Dense(END + 1)

    def encode(self, features: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for convolution in (self.first, self.second):
            features, length = convolution(features), (length + 1) // 2
        frames = positions(self.x_dense(tf.reshape(features, [tf.shape(features)[0], -1, 8 * BINS // 4])))
        mask = 1 - tf.sequence_mask(length, tf.shape(frames)[1], tf.float32)[:, None, None]
        return self.encoder(frames, frames, mask), mask

    def decode(self, memory: tf.Tensor, memory_mask: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        count, embedded = tf.shape(tokens)[1], positions(self.y_net(tokens))
        future = 1 - tf.linalg.band_part(tf.ones([1, 1, count, count]), -1, 0)
        return self.final_layer(
            self.cross_attention(self.self_attention(embedded, embedded, future), memory, memory_mask)
        )


def export(model: SpeechTransformer, path: Path) -> None:
    """The names tie the graphs together: the decoder's `memory` and `mask` are the encoder's."""

    def encoder(features: tf.Tensor, length: tf.Tensor) -> dict[str, tf.Tensor]:
        memory, mask = model.encode(features, length)
        return {"memory": memory, "mask": mask, "ctc": model.ctc_layer(memory)}

    def decoder(memory: tf.Tensor, mask: tf.Tensor, tokens: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": model.decode(memory, mask, tokens)[:, -1]}

    features, length = tf.TensorSpec([None, None, BINS, 1], name="features"), tf.TensorSpec([None], tf.int32, "length")
    memory, mask = tf.TensorSpec([None, None, WIDTH], name="memory"), tf.TensorSpec([None, 1, 1, None], name="mask")
    tokens = tf.TensorSpec([None, None], tf.int32, "tokens")
    tk.tensorflow.export(
        model, {"encoder": (encoder, [features, length]), "decoder": (decoder, [memory, mask, tokens])}, path
    )


def record(folder: Path, name: str, count: int, chance: np.random.Generator) -> np.ndarray:
    """Telephone recordings of three letters, each a tone and a pause, and their manifest. Gives the letters' ids."""
    labels, rows = chance.integers(END, size=(count, 3)), ["wav_filename\twav_length_ms\ttranscript\tspeaker"]
    for number, ids in enumerate(labels):
        tones = [np.pad(0.3 * np.sin(np.arange(800) * (0.4 + 0.7 * label)), 400) for label in ids]
        signal = np.pad(np.concatenate(tones), (0, chance.integers(1600)))
        soundfile.write(folder / f"{name}{number}.wav", signal + chance.normal(0, 0.01, len(signal)), RATE)
        rows.append(f"{name}{number}.wav\t{1000 * len(signal) // RATE}\t{''.join(LETTERS[i] for i in ids)}\tglobal")
    (folder / f"{name}.csv").write_text("\n".join(rows) + "\n")
    return labels


def features_of(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Padded, with their lengths. A function in the place of a model is given just what the model will be."""
    heard = []

    def listen(features: np.ndarray) -> np.ndarray:
        heard.append(np.array(features[0]))
        return np.zeros((1, 1, 2))

    statistics = {"cmvn": folder / "cmvn", "train_manifest": folder / "train.csv"}
    listener = tk.Transcriber(listen, front_end="athena", sample_rate=RATE, bins=BINS, labels=["", "a"], **statistics)
    for number in range(count):
        listener.transcribe(folder / f"train{number}.wav")
    return keras.utils.pad_sequences(heard[-count:], dtype="float32", padding="post")[..., None], np.int32(
        [len(one) for one in heard[-count:]]
    )


def train(model: SpeechTransformer, features: np.ndarray, lengths: np.ndarray, labels: np.ndarray, run: Path) -> None:
    tokens, targets = (np.pad(labels, [(0, 0), side], constant_values=END) for side in [(1, 0), (0, 1)])
    optimizer = keras.optimizers.Adam(0.005)

    def loss() -> tf.Tensor:
        memory, mask = model.encode(features, lengths)
        attention = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, model.decode(memory, mask, tokens))
        ctc = tf.nn.ctc_loss(
            np.int32(labels), model.ctc_layer(memory), [3] * len(labels), (lengths + 3) // 4, False, blank_index=END
        )
        return tf.reduce_mean(attention) + 0.1 * tf.reduce_mean(ctc)

    @tf.function
    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss()
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
        return value

    loss()
    optimizer.build(model.trainable_variables)
    checkpoint, rows = tf.train.Checkpoint(model=model), ["index\tloss"]
    for _ in range(4):
        value = [float(step()) for _ in range(40)][-1]
        rows.append(f"{Path(checkpoint.save(run / 'ckpt')).name}\t{value}")
        (run / "n_best").write_text("\n".join(rows) + "\n")


def main() -> None:
    folder, chance = Path(sys.argv[1]), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    labels = record(folder, "train", 64, chance)
    record(folder, "test", 8, chance)
    model = SpeechTransformer()
    train(model, *features_of(folder, len(labels)), labels, folder / "ckpts")
    export(model, folder / "exported")
    (folder / "vocab").write_text("".join(f"{letter} {i}\n" for i, letter in enumerate(LETTERS)))
    config = {
        "model": "mtl_transformer_ctc",
        "ckpt": "ckpts",
        "inference_config": {"decoder_type": "attention_rescoring", "ctc_weight": 0.5, "model_avg_num": 2},
        "testset_config": {
            "data_csv": "test.csv",
            "cmvn_file": "cmvn",
            "audio_config": {"type": "Fbank", "filterbank_channel_count": BINS},
            "text_config": {"type": "vocab", "model": "vocab"},
        },
    }
    (folder / "decode.json").write_text(json.dumps(config, indent=2))
    print(f"cer={tk.Transcriber(folder / 'exported', config=folder / 'decode.json').transcribe()['cer']}")


if __name__ == "__main__":
    main()
