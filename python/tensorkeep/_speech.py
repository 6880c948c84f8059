"""Searching scores for their text, and recognising speech."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._inspect import Report
from ._live_networks import ModelLike, networks_of
from ._model import to_numpy
from ._options import PathLike, with_settings_of
from ._paths import encoded
from ._runtime import Recording

#: Takes lists of the tokens so far, all equally long and at first empty; gives a row of scores for each.
Step = Callable[[list[list[int]]], Any]


class Word(NamedTuple):
    """A decoded word, with its first frame and the one after its last."""

    word: str
    start: int
    end: int


@dataclass(frozen=True)
class Hypothesis:
    """One result of a search. `cut_off` says that the search reached its limit before this reached its end."""

    text: str
    score: float
    words: list[Word]
    tokens: list[int]
    cut_off: bool


def hypotheses(found: Sequence[dict[str, Any]]) -> list[Hypothesis]:
    for one in found:
        one["words"] = [Word._make(word.values()) for word in one["words"]]
    return [Hypothesis(**one) for one in found]


def as_rows(array: Any) -> Any:
    rows = np.ascontiguousarray(to_numpy(array), np.float32)
    if rows.ndim < 2 or (rows.ndim > 2 and sum(size > 1 for size in rows.shape[:-1]) > 1):
        raise ValueError(f"expected an array of shape [rows, columns], not {list(rows.shape)}")
    return rows


class Vocabulary:
    """Text to ids and back, from a list of labels or any file that `--vocab` takes.

    Example:
        >>> tk.Vocabulary("deepspeech").encode("a b")
        [1, 0, 2]
    """

    def __init__(self, labels: PathLike | Sequence[str]) -> None:
        is_path = isinstance(labels, str | os.PathLike)
        self._core = _core.Vocabulary.read(encoded(labels)) if is_path else _core.Vocabulary(labels)  # type: ignore[arg-type]
        self.labels, self.blank = self._core.names(), self._core.blank()

    def __len__(self) -> int:
        return len(self.labels)

    def encode(self, text: str) -> list[int]:
        """Turn text into ids, always taking the longest label that fits."""
        return self._core.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Turn ids back into text."""
        return self._core.decode([int(one) for one in ids])


class LanguageModel:
    """An n-gram model, from an ARPA file or a KenLM binary."""

    def __init__(self, path: PathLike) -> None:
        self._core = _core.open_language_model(encoded(path))

    def score(self, sentence: str) -> list[float]:
        """The natural log-probability of each word, and then of the sentence's end."""
        return self._core.score_sentence(sentence)


class Decoder:
    """A search with its labels, language model and graph, loaded once. The options are those of `tensorkeep decode`.

    Args:
        labels: A list of them, or any file that `--vocab` takes.

    Example:
        >>> tk.Decoder("vocab.json", lm="3gram.arpa.gz", beam_size=100).decode(logits)[0].text
    """

    def __init__(self, labels: PathLike | Sequence[str] | None = None, **options: Any) -> None:
        self._core = _core.Decoder({"labels": labels, **options})

    def decode(self, scores: Any) -> list[Hypothesis]:
        """Search a CTC model's logits or probabilities, a row a frame. Best first."""
        return self.decode_all([scores])[0]

    def decode_all(self, utterances: Iterable[Any]) -> list[list[Hypothesis]]:
        """`decode` each, on all cores. Leave out any frames that are padding."""
        return [hypotheses(found) for found in self._core.ctc([as_rows(scores) for scores in utterances])]

    def decode_steps(
        self, step: Step, limit: int, *, ctc_scores: Any = None, lm: Step | None = None
    ) -> list[Hypothesis]:
        """Search an attention decoder for at most `limit` tokens. `search` and `ctc_weight` are as for `transcribe`.

        A class after the labels ends a sentence, as in Athena; without one, "<sos/eos>", "<eos>" or "</s>" does.
        """
        ctc = None if ctc_scores is None else as_rows(ctc_scores)
        other = None if lm is None else lambda prefixes: as_rows(lm(prefixes))
        return hypotheses(self._core.attention(lambda prefixes: as_rows(step(prefixes)), limit, ctc, other))


class Transcriber:
    """A speech recogniser, loaded once. The options are those of `tensorkeep transcribe`.

    Args:
        model: A path, as for the command. Or a model that is loaded already: one of Transformers, with its `processor`;
            a module or a function from features to CTC scores; or a dict of those, with an "encoder", a "decoder", and
            perhaps a "ctc" or a "joiner". Their arguments are known by their names, as a graph's inputs are.

    Example:
        >>> tk.Transcriber("runs/wav2vec2", best=5).transcribe("dev.jsonl")["wer"]
    """

    def __init__(self, model: ModelLike, *, processor: Any = None, **options: Any) -> None:
        with networks_of(model, processor, options) as (path, parts):
            self._core = _core.Transcriber(path, parts, with_settings_of(options.get("weights") or model, options))

    def transcribe(
        self, *inputs: Any, sample_rate: int | None = None, references: str | Sequence[str] | None = None
    ) -> Report:
        """Gives what the command prints with `--json`.

        Args:
            inputs: Paths of recordings, manifests or folders; arrays of samples; pairs of an array and its rate, as
                `soundfile.read` gives them; or Hugging Face's dicts of an "array" and a "sampling_rate".
            sample_rate: That of the bare arrays.
            references: What was said in each recording.
        """
        recordings = [_recording(one, sample_rate) for one in inputs]
        return Report(self._core.transcribe(recordings, [references] if isinstance(references, str) else references))


def _recording(given: Any, sample_rate: int | None) -> bytes | Recording:
    if isinstance(given, str | os.PathLike):
        return encoded(given)
    if isinstance(given, tuple) and len(given) == 2:
        # Gradio puts the rate first.
        return Recording(*given) if np.ndim(given[0]) else Recording(given[1], given[0])
    if isinstance(given, list):
        raise TypeError("each input is an argument of its own\n  hint: transcribe(*inputs)")
    if hasattr(given, "shape"):
        return Recording(given, sample_rate)
    try:
        return Recording(
            np.asarray(given["raw" if isinstance(given, dict) and "raw" in given else "array"]), given["sampling_rate"]
        )
    except (KeyError, TypeError):
        raise TypeError(
            'an input is a path, an array, (array, rate), or has an "array" and a "sampling_rate"'
        ) from None


def merge_scores(parts: Iterable[Mapping[str, Any]]) -> Report:
    """One result, from what `transcribe` gave for each shard."""
    return Report(_core.merge_scores(list(parts)))


def error_rates(references: Iterable[str], heard: Iterable[str]) -> dict[str, float]:
    """The word and character error rates, pooled and as means, counted as `transcribe` counts them."""
    rates = _core.error_rates(list(zip(references, heard, strict=True)))
    return {name: rates.get(name, 0.0) for name in ("wer", "cer", "mean_wer", "mean_cer")}
