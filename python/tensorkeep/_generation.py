"""Generating text and speech."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._live_networks import ModelLike, networks_of
from ._options import PathLike, with_settings_of
from ._paths import expanded
from ._speech import Hypothesis, as_rows, hypotheses

Texts = str | Sequence[str]


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


class Generator:
    """A model of text, loaded once. The options are those of `tensorkeep generate`. Each method gives a list, with an
    item for each text. `model` may be loaded already, as for `Transcriber`; one of Transformers needs its `tokenizer`.

    Example:
        >>> tk.Generator("t5-onnx").generate(["translate English to German: Good morning."])[0][0].text
    """

    def __init__(self, model: ModelLike, *, tokenizer: Any = None, **options: Any) -> None:
        with networks_of(model, tokenizer, options) as (path, parts):
            self._core = _core.Generator(path, parts, with_settings_of(options.get("weights") or model, options))
        # A decoder may keep its cache between the steps of a search.
        self._searching = threading.Lock()

    def generate(
        self,
        texts: Texts,
        *,
        beam_size: int = 4,
        alpha: float = 0.6,
        extra_length: int = 100,
        n_best: int = 1,
        return_beams: bool = False,
        force_decode_length: bool = False,
    ) -> list[list[Hypothesis]]:
        """The `n_best` outputs for each text, best first; with `return_beams`, all that the beam holds."""
        options = {
            "beam_size": beam_size,
            "alpha": alpha,
            "extra_length": extra_length,
            "n_best": n_best,
            "return_beams": return_beams,
            "force_decode_length": force_decode_length,
        }
        with self._searching:
            return [hypotheses(found) for found in self._core.generate(_listed(texts), options)]

    def score(self, texts: Texts, sources: Texts = ()) -> list[dict[str, Any]]:
        """Each text's "log_probability", "tokens" and "perplexity", given its source if there are any."""
        with self._searching:
            return self._core.score(_listed(texts), _listed(sources))

    def classify(self, texts: Texts) -> list[dict[str, Any]]:
        """Each text's likeliest "label", and the "probabilities" of all.

        A multi-label classifier adds the "labels" above one half. A regression has only "values".
        """
        return self._core.classify(_listed(texts))

    def save_attention(self, text: str, output: Hypothesis, stem: PathLike, *, force: bool = False) -> None:
        """Write the attention that gave `output` as STEM.npz, with a picture of each matrix."""
        with self._searching:
            self._core.save_attention(text, output.tokens, expanded(stem), force)


class Speech(NamedTuple):
    """A spoken sentence. `cut_off` says that the model reached its length limit before the end."""

    samples: NDArray[np.float32]
    rate: int
    cut_off: bool


class Synthesizer:
    """A speech synthesizer, loaded once. The options are those of `tensorkeep synthesize`.

    Example:
        >>> tk.Synthesizer("en_US-ljspeech-medium.onnx").write(["Good morning."], "speech")
    """

    def __init__(self, model: ModelLike, *, tokenizer: Any = None, **options: Any) -> None:
        with networks_of(model, tokenizer, options) as (path, parts):
            self._core = _core.Synthesizer(path, parts, with_settings_of(options.get("weights") or model, options))

    def speak(self, sentence: str) -> Speech:
        """Synthesize one sentence, without writing a file."""
        samples, rate, cut_off = self._core.speak(sentence)
        return Speech(np.array(samples), rate, cut_off)

    def write(self, sentences: Texts, folder: PathLike, *, force: bool = False) -> dict[str, Any]:
        """Write numbered WAV files and their index, and give what the command prints with `--json`."""
        return self._core.write(_listed(sentences), expanded(folder), force)


def griffin_lim(frames: Any, spectrogram: str = "linear", **options: Any) -> NDArray[np.float32]:
    """The samples for a spectrogram, a row a frame. The kind and options are those of `tensorkeep synthesize`."""
    return np.array(_core.griffin_lim(as_rows(frames), {"spectrogram": spectrogram, **options}))
