"""What the C++ library asks of the field's own packages: audio, tokenizers and KenLM's binaries."""

import contextlib
import itertools
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._checkpoint import Checkpoint
from ._errors import Error
from ._model import runtime, to_numpy

Samples = NDArray[np.float32]
_BLOCK_FRAMES = 1 << 18
_END: Samples = np.empty(0, np.float32)


def only_array(core: _core.Checkpoint) -> NDArray[Any]:
    (tensor,) = Checkpoint(core).values()
    return tensor.numpy()


@contextlib.contextmanager
def _open_sound(path: bytes) -> Iterator[Any]:
    name = os.fsdecode(path)
    opener = runtime("fsspec").open if "://" in name else open
    with opener(name, "rb") as raw, runtime("soundfile").SoundFile(raw) as file:
        yield file


def _reason(error: Exception) -> str:
    return getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)


def _resampled(blocks: Iterable[Samples], own_rate: int, rate: int) -> Iterator[Samples]:
    """It gives no empty block."""
    if own_rate == rate:
        yield from (block for block in blocks if len(block))
        return
    resampler = runtime("soxr").ResampleStream(own_rate, rate, 1)
    yield from filter(len, map(resampler.resample_chunk, blocks))
    yield from filter(len, [resampler.resample_chunk(_END, last=True)])


def audio_rate(path: bytes) -> int | str:
    """Or the reason why the recording cannot be read."""
    try:
        with _open_sound(path) as file:
            return int(file.samplerate)
    except (OSError, RuntimeError) as error:
        return _reason(error)


def audio_blocks(path: bytes, rate: int, start: float, end: float) -> Iterator[Samples | str]:
    """Mono samples at `rate`, and then empty blocks; or the reason why the recording cannot be read."""
    try:
        with _open_sound(path) as file:
            # A product such as 0.29 * 100 falls just short of its whole number.
            first, last = (int(min(time * file.samplerate + 1e-6, file.frames)) for time in (start, end))
            if first:
                file.seek(first)
            yield from _resampled(_mono_blocks(file, last - first), file.samplerate, rate)
    except (OSError, RuntimeError) as error:
        yield _reason(error)
    yield from itertools.repeat(_END)


def _mono_blocks(file: Any, frames: int) -> Iterator[Samples]:
    while frames > 0 and len(block := file.read(min(frames, _BLOCK_FRAMES), "float32", always_2d=True)):
        frames -= len(block)
        yield block.mean(axis=1) if block.shape[1] > 1 else block[:, 0]


class Recording:
    """Samples in memory: floats between -1 and 1, or 16-bit or 32-bit integers. Several channels are mixed."""

    _MOST_CHANNELS = 8
    #: Far past full scale, and far below what 16-bit numbers reach.
    _LOUDEST = 100

    def __init__(self, array: Any, rate: float | None) -> None:
        if rate is None or not rate >= 1:
            raise ValueError("an array needs its rate\n  hint: give (array, rate), or sample_rate=")
        samples = to_numpy(array)
        if samples.dtype in (np.int16, np.int32):
            samples = samples / -float(np.iinfo(samples.dtype).min)
        if samples.dtype.kind != "f" or np.abs(samples).max(initial=0) > self._LOUDEST:
            raise ValueError("samples are floats between -1 and 1, or 16-bit or 32-bit integers")
        if samples.ndim == 2 and 0 < min(samples.shape) <= self._MOST_CHANNELS:
            samples = samples.mean(axis=int(np.argmin(samples.shape)))
        if samples.ndim != 1:
            raise ValueError(f"an array is one recording, not of shape {list(samples.shape)}")
        self._samples, self.rate = np.ascontiguousarray(samples, np.float32), int(rate)

    def blocks(self, rate: int) -> Iterator[Samples]:
        parts = (self._samples[at : at + _BLOCK_FRAMES] for at in range(0, len(self._samples), _BLOCK_FRAMES))
        return itertools.chain(_resampled(parts, self.rate, rate), itertools.repeat(_END))


def open_tokenizer(path: bytes) -> "Tokenizer | PretrainedTokenizer":
    return PretrainedTokenizer(path) if os.path.basename(path) == b"tokenizer_config.json" else Tokenizer(path)


class PretrainedTokenizer:
    """One that only Transformers reads, such as a vocab.json with its merges.txt."""

    def __init__(self, path: bytes) -> None:
        folder = os.path.dirname(os.fsdecode(path)) or "."
        self._tokenizer = runtime("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def encode(self, text: str, framed: bool) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=framed)

    def decode(self, ids: list[int]) -> Any:
        return self._tokenizer.decode(ids, skip_special_tokens=True)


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
