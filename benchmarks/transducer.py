"""Greedy and modified beam search of a transducer, beside sherpa-onnx: the same files, recordings and threads.

The model is trained here, on words that are tones, so that it gives a token every few frames as real ones do. Its
decoder and joiner have the sizes of icefall's; its encoder is tiny, so that the time is the search's and the features'.
The process is held to as many cores as it has threads. No file is read while the time runs.
"""

import os
import sys
from functools import partial
from typing import Any

import numpy as np
import sherpa_onnx
import torch
from common import ROOT, heading, options, race_calls, row, workspace

import tensorkeep as tk

sys.path.append(str(ROOT / "tests/python"))
import speech_models

WIDTH, RECORDINGS, WORDS = 512, 40, 40


def with_classes(parts: dict[str, Any], count: int) -> dict[str, Any]:
    """The added tokens are never likely."""
    joiner, known = speech_models.Joiner(count, WIDTH), len(speech_models.TOKENS)
    decoder = speech_models.Decoder(count, WIDTH)
    decoder.mix = parts["decoder"].mix
    with torch.no_grad():
        joiner.output.bias[:] = -10
        joiner.output.weight[:known] = parts["joiner"].output.weight
        joiner.output.bias[:known] = parts["joiner"].output.bias
        decoder.embedding.weight[:known] = parts["decoder"].embedding.weight
    return {**parts, "decoder": decoder, "joiner": joiner}


def by_sherpa(recogniser: Any, recordings: list[np.ndarray], batch: int) -> list[str]:
    streams = [recogniser.create_stream() for _ in recordings]
    for stream, samples in zip(streams, recordings, strict=True):
        stream.accept_waveform(16000, samples)
    for first in range(0, len(streams), batch):
        recogniser.decode_streams(streams[first : first + batch])
    return [stream.result.text for stream in streams]


def by_us(transcriber: tk.Transcriber, recordings: list[np.ndarray]) -> list[str]:
    return speech_models.texts(transcriber.transcribe(*recordings, sample_rate=16000))


def main() -> None:
    arguments, cores = options(__doc__), sorted(os.sched_getaffinity(0))
    chance = np.random.default_rng(3)
    recordings = [speech_models.speak(chance.choice(speech_models.WORDS, WORDS), chance) for _ in range(RECORDINGS)]
    parts = speech_models.trained_transducer(width=WIDTH)
    heading("Tokens", "Beam", "Threads", "tensorkeep", "sherpa-onnx", "In batches of 8", "Same text")
    with workspace(arguments.folder) as work:
        for classes in (500, 5000):
            tokens = [*speech_models.TOKENS, *(f"▁t{i}" for i in range(len(speech_models.TOKENS), classes))]
            files = speech_models.export_transducer(with_classes(parts, classes), work / str(classes), tokens)
            for beam, threads in [(1, 1), (4, 1), (1, 2), (4, 2)]:
                os.sched_setaffinity(0, cores[:threads])
                method = "greedy_search" if beam == 1 else "modified_beam_search"
                peer = sherpa_onnx.OfflineRecognizer.from_transducer(
                    **files, num_threads=threads, decoding_method=method, max_active_paths=beam
                )
                calls = {
                    "ours": partial(by_us, tk.Transcriber(files["encoder"], beam=beam, threads=threads), recordings),
                    "alone": partial(by_sherpa, peer, recordings, 1),
                    "batched": partial(by_sherpa, peer, recordings, 8),
                }
                same = sum(ours == theirs for ours, theirs in zip(calls["ours"](), calls["alone"](), strict=True))
                row(classes, beam, threads, *race_calls(calls, arguments.rounds).values(), f"{same} of {RECORDINGS}")


if __name__ == "__main__":
    main()
