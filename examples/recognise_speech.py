"""Trains a tiny CTC recogniser on synthetic speech, scores each checkpoint by its error rate, and deploys the best.

Usage: python examples/recognise_speech.py FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np
import python_speech_features
import soundfile
import tensorflow as tf

import tensorkeep as tk

LABELS, WORDS, RATE = ["<blank>", " ", "a", "b", "c", "d"], ["bad", "cab", "dab", "cad"], 16000
chance = np.random.default_rng(0)


def utterance() -> tuple[np.ndarray, str]:
    """Each letter is a tone, in much noise."""
    text = " ".join(chance.choice(WORDS, 2))
    time = np.arange(RATE // 16) / RATE
    tones = [np.sin(2 * np.pi * 400 * LABELS.index(letter) * chance.uniform(0.9, 1.1) * time) for letter in text]
    return 0.05 * np.concatenate(tones) + chance.normal(0, 0.17, len(text) * len(time)), text


def write_test_set(folder: Path) -> Path:
    folder.mkdir(parents=True)
    rows = ["wav_filename,transcript"]
    for number in range(40):
        samples, text = utterance()
        soundfile.write(folder / f"{number}.wav", samples, RATE)
        rows.append(f"{number}.wav,{text}")
    (folder / "test.csv").write_text("\n".join(rows))
    return folder / "test.csv"


def train(folder: Path) -> None:
    sounds, texts = zip(*(utterance() for _ in range(256)), strict=True)
    features = np.float32([python_speech_features.mfcc(32768 * sound, RATE, numcep=26) for sound in sounds])
    labels = np.int32([tk.Vocabulary(LABELS).encode(text) for text in texts])
    scale = keras.layers.Rescaling(0.1, -0.1 * features.mean((0, 1)))
    layers = [
        scale,
        keras.layers.Conv1D(32, 7, 3, "same", activation="relu"),
        keras.layers.Conv1D(len(LABELS), 3, 1, "same"),
    ]
    model = keras.Sequential([keras.Input((None, 26)), *layers])
    model.compile(keras.optimizers.Adam(0.02), keras.losses.CTC())
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder / "run", max_to_keep=None)
    save = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: manager.save())
    model.fit(features, labels, batch_size=16, epochs=6, callbacks=[save], verbose=0)
    signature = (lambda features: {"logits": model(features)}, [tf.TensorSpec([1, None, 26], name="features")])
    tk.tensorflow.export(model, {"ctc": signature}, folder / "exported")


def main() -> None:
    folder = Path(sys.argv[1])
    keras.utils.set_random_seed(0)
    test_set = write_test_set(folder / "data")
    train(folder)

    def word_error_rate(model: Path, **weights: object) -> float:
        return tk.Transcriber(model, front_end="mfcc", labels=LABELS, **weights).transcribe(test_set)["wer"]

    run = tk.Run(folder / "run")
    for entry in run.history():
        run.score(entry, wer=word_error_rate(folder / "exported", weights=entry))
    tk.freeze(folder / "exported", folder / "model.pb", weights=run, best=3)
    print(f"last: {run.history()[-1].metrics['wer']:.3f}")
    print(f"best: {run.best()[0].metrics['wer']:.3f}")
    print(f"average of the best 3: {word_error_rate(folder / 'model.pb'):.3f}")


if __name__ == "__main__":
    main()
