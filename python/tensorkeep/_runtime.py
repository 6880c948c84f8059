"""What the C++ library asks of the field's own packages: audio, filter banks, tokenizers and KenLM's binaries."""

import contextlib
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._checkpoint import Checkpoint
from ._errors import Error
from ._model import runtime

Samples = NDArray[np.float32]
_BLOCK_FRAMES = 1 << 18


def only_array(core: _core.Checkpoint) -> NDArray[Any]:
    (tensor,) = Checkpoint(core).values()
    return tensor.numpy()


def audio_blocks(path: bytes, rate: int) -> Iterator[Samples | str]:
    """Mono samples at `rate`, and then empty blocks; or the reason why the recording cannot be read."""
    soundfile, soxr, name = runtime("soundfile"), runtime("soxr"), os.fsdecode(path)
    opener = runtime("fsspec").open if "://" in name else open
    try:
        with opener(name, "rb") as raw, soundfile.SoundFile(raw) as file:
            resampler, frames = soxr.ResampleStream(file.samplerate, rate, 1), 0
            while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                frames += len(block)
                mono = block.mean(axis=1)
                samples = mono if file.samplerate == rate else resampler.resample_chunk(mono, frames >= file.frames)
                if len(samples):
                    yield samples
    except (OSError, RuntimeError) as error:
        yield getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
    while True:
        yield np.empty(0, np.float32)


def fbank(
    samples: Samples, rate: int, bins: int, window_ms: float, hop_ms: float, low_hz: float, high_hz: float
) -> Samples:
    if not low_hz < (high_hz or rate / 2) <= rate / 2:
        raise Error(f"filter banks from {low_hz:g} to {high_hz:g} Hz do not fit a rate of {rate}")
    kaldi = runtime("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    frames, filters = options.frame_opts, options.mel_opts
    frames.samp_freq, frames.frame_length_ms, frames.frame_shift_ms, frames.dither = rate, window_ms, hop_ms, 0
    filters.num_bins, filters.low_freq, filters.high_freq = bins, low_hz, high_hz
    options.use_log_fbank = False
    computer = kaldi.OnlineFbank(options)
    computer.accept_waveform(rate, samples.tolist())
    computer.input_finished()
    return np.array([computer.get_frame(i) for i in range(computer.num_frames_ready)], np.float32).reshape(-1, bins)


class Tokenizer:
    def __init__(self, path: bytes) -> None:
        name = os.fsdecode(path)
        self._is_pieces = name.endswith(".model")
        if self._is_pieces:
            self._tokenizer = runtime("sentencepiece").SentencePieceProcessor(name)
        else:
            self._tokenizer = runtime("tokenizers").Tokenizer.from_file(name)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def encode(self, text: str, framed: bool) -> Any:
        return (
            self._tokenizer.encode(text)
            if self._is_pieces
            else self._tokenizer.encode(text, add_special_tokens=framed).ids
        )

    def decode(self, ids: list[int]) -> Any:
        return self._tokenizer.decode(ids)


class KenLM:
    """Numbers KenLM's states, so that the search can hold them."""

    def __init__(self, path: bytes) -> None:
        self._kenlm = runtime("kenlm")
        self._model = self._kenlm.Model(os.fsdecode(path))
        # The package cannot list the words, but they are the end of the file.
        with open(path, "rb") as file, contextlib.closing(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)) as content:
            start = content.rfind(b"<unk>\0")
            listed = content[start:].decode(errors="replace").split("\0")[1:-1] if start >= 0 else []
        if not listed:
            raise Error(f"{os.fsdecode(path)}: it was built without its words")
        self.words = ["<unk>", "<s>", "</s>", *(word for word in listed if word not in ("<s>", "</s>"))]
        self._states = {0: self._kenlm.State()}
        self._fresh_numbers = itertools.count(1)
        self._model.NullContextWrite(self._states[0])
        self._numbers = {self._states[0]: 0}

    def score(self, state: int, word: int) -> tuple[float, int]:
        after = self._kenlm.State()
        log10 = self._model.BaseScore(self._states[state], self.words[word], after)
        if (number := self._numbers.get(after)) is None:
            number = next(self._fresh_numbers)
            self._states[number] = after
            self._numbers[after] = number
        return log10 * math.log(10), number
