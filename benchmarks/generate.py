"""Beam search with t5-small beside Transformers and CTranslate2, and Griffin-Lim beside librosa.

Run `./dev models` first. For "10x" the sentences come ten times over, in batches of the same size, and the sound
is ten times as long. No file is read while the time runs, so none is cold.
"""

import time
from typing import Any

import numpy as np
import onnxruntime
import transformers
from common import by_size, heading, options, race_calls, row, use_peers, workspace

import tensorkeep as tk

NAME = "google-t5/t5-small"


def translation(folder: str | None, rounds: int, copies: int) -> None:
    models = use_peers()
    import ctranslate2

    sentences = models.sentences()
    generator = tk.Generator(models.exported(NAME, "text2text-generation-with-past"), batch_size=len(sentences))
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(NAME),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME),
    )
    with workspace(folder) as work:
        translator = ctranslate2.Translator(
            ctranslate2.converters.TransformersConverter(NAME).convert(str(work / "ct2")), intra_threads=2
        )
    pieces = [tokenizer.convert_ids_to_tokens(tokenizer.encode(sentence)) for sentence in sentences]
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    in_model, run = [0.0], onnxruntime.InferenceSession.run

    def timed_run(*arguments: Any) -> Any:
        start = time.perf_counter()
        outputs = run(*arguments)
        in_model[0] += time.perf_counter() - start
        return outputs

    onnxruntime.InferenceSession.run = timed_run
    times = race_calls(
        {
            "tensorkeep": lambda: generator.generate(sentences * copies),
            "Transformers": lambda: [
                model.generate(**batch, num_beams=4, length_penalty=0.6, max_new_tokens=100) for _ in range(copies)
            ],
            "CTranslate2": lambda: [
                translator.translate_batch(pieces, beam_size=4, length_penalty=0.6) for _ in range(copies)
            ],
        },
        rounds,
    )
    onnxruntime.InferenceSession.run = run
    heading(f"{copies * len(sentences)} sentences, beam 4", "time")
    for name, timing in times.items():
        row(name, timing)
    print(f"\nOutside the model: {1 - in_model[0] / sum(times['tensorkeep'].seconds):.1%} of ours.")


def vocoding(rounds: int, copies: int) -> None:
    models = use_peers()
    import librosa

    speech = tk.Synthesizer(models.piper_voice()).speak(" ".join(models.sentences()[:3]))
    wanted = np.abs(librosa.stft(np.tile(speech.samples, copies), n_fft=1024))
    vocoders = {
        "tensorkeep": lambda: tk.griffin_lim(wanted.T, iterations=60),
        "librosa": lambda: librosa.griffinlim(wanted, n_iter=60, init=None),
    }
    gaps = {
        name: np.linalg.norm(np.abs(librosa.stft(make(), n_fft=1024)) - wanted) / np.linalg.norm(wanted)
        for name, make in vocoders.items()
    }
    heading(f"Griffin-Lim, {wanted.shape[1]} frames, 60 rounds", "time", "spectral convergence")
    for name, timing in race_calls(vocoders, rounds).items():
        row(name, timing, f"{gaps[name]:.4f}")


if __name__ == "__main__":
    arguments = options(__doc__)
    for copies, conditions in by_size(arguments):
        translation(arguments.folder, conditions[0].rounds, copies)
        vocoding(conditions[0].rounds, copies)
