"""CTC beam search and WFST search beside their peers: the same scores, language model and graph, one thread each.

Usage: python benchmarks/search.py --manifest TEST.tsv --lm MODEL.arpa.gz, after `./dev models`.
For "10x" each recording's scores are repeated ten times over. No file is read while the time runs, so none is cold.
"""

import gzip
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from common import ROOT, by_size, heading, options, race_calls, row, use_peers, workspace

import tensorkeep as tk

Search = Callable[[Any], str]
LM_WEIGHT, WORD_BONUS, BEAM = 0.5, 1.0, 50


def pyctcdecode(labels: list[str], arpa: Path, words: list[str]) -> Search:
    from pyctcdecode import build_ctcdecoder

    decoder = build_ctcdecoder(labels, str(arpa), words, alpha=LM_WEIGHT, beta=WORD_BONUS)
    return lambda scores: decoder.decode(scores, beam_width=BEAM)


def flashlight(labels: list[str], arpa: Path, lexicon: Path) -> Search:
    from flashlight.lib.text import decoder, dictionary
    from flashlight.lib.text.decoder.kenlm import KenLM

    spellings = dictionary.load_words(str(lexicon))
    words, space = dictionary.create_word_dict(spellings), labels.index("|")
    lm, trie = KenLM(str(arpa), words), decoder.Trie(len(labels), space)
    for word, (spelling, *_) in [item for item in spellings.items() if item[1]]:
        index = words.get_index(word)
        trie.insert([labels.index(letter) for letter in spelling], index, lm.score(lm.start(False), index)[1])
    trie.smear(decoder.SmearingMode.MAX)
    # Its language model's scores are to base 10.
    settings = decoder.LexiconDecoderOptions(
        BEAM, len(labels), 25, LM_WEIGHT * math.log(10), WORD_BONUS, -math.inf, 0, True, decoder.CriterionType.CTC
    )
    search = decoder.LexiconDecoder(settings, trie, lm, space, 0, words.get_index("<unk>"), [], False)
    return lambda scores: " ".join(
        words.get_entry(w) for w in search.decode(scores.ctypes.data, *scores.shape)[0].words if w >= 0
    )


def kaldi(folder: Path, scale: float) -> Search:
    import kaldi_decoder
    import kaldifst

    graph, words = kaldifst.StdVectorFst.read(str(folder / "TLG.fst")), (folder / "words.txt").read_text().split()[::2]
    settings = kaldi_decoder.FasterDecoderOptions(beam=16, max_active=7000, min_active=20)

    def search(scores: Any) -> str:
        decoder = kaldi_decoder.FasterDecoder(graph, settings)
        decoder.decode(kaldi_decoder.DecodableCtc(scale * scores))
        return " ".join(words[i] for i in kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])[2])

    return search


def ours(labels: list[str], **settings: Any) -> Search:
    decoder = tk.Decoder(labels, **settings)
    return lambda scores: decoder.decode(scores)[0].text


def scores_of(manifest: Path, model: Path) -> tuple[list[Any], list[str]]:
    rows = [line.split("\t") for line in manifest.read_text().splitlines()[1:]]
    network, scores = tk.load_model(model / "model.onnx"), []
    for name, _ in rows:
        samples = soundfile.read(manifest.parent / name, dtype="float32")[0]
        (logits,) = network({"input_values": ((samples - samples.mean()) / samples.std())[None]})["logits"]
        scores.append(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    return scores, [text for _, text in rows]


def main() -> None:
    arguments = options(__doc__, manifest="", lm="")
    model = use_peers().exported("facebook/wav2vec2-base-960h", "automatic-speech-recognition")
    scores, references = scores_of(Path(arguments.manifest), model)
    labels = [label.lower() for label in tk.Vocabulary(model / "vocab.json").labels]
    with workspace(arguments.folder) as work:
        arpa, lexicon = work / "lm.arpa", work / "lexicon"
        arpa.write_bytes(gzip.decompress(Path(arguments.lm).read_bytes()))
        unigrams = arpa.read_text().split("\\1-grams:")[1].split("\\2-grams:")[0].splitlines()
        words = [fields[1] for fields in map(str.split, unigrams) if fields and fields[1][0] != "<"]
        lexicon.write_text("".join(f"{word} {' '.join(word)} |\n" for word in words))
        (work / "labels").write_text("\n".join(labels))
        subprocess.run(
            [sys.executable, ROOT / "examples/build_ctc_graph.py", work / "labels", lexicon, arpa, work], check=True
        )
        weights = {"lm": arpa, "lm_weight": LM_WEIGHT, "word_bonus": WORD_BONUS, "beam": BEAM}
        searches = {
            # Each pair drops prefixes at the same threshold: pyctcdecode's 10, or our 25.
            "tensorkeep, any word": ours(labels, beam_threshold=10, **weights),
            "pyctcdecode": pyctcdecode(labels, arpa, words),
            "tensorkeep, lexicon": ours(labels, lexicon=lexicon, **weights),
            "flashlight-text": flashlight(labels, arpa, lexicon),
            "tensorkeep, graph": ours(labels, graph=work / "TLG.fst", words=work / "words.txt", acoustic_scale=2),
            "kaldi-decoder": kaldi(work, 2),
        }
    for copies, _ in by_size(arguments):
        longer = [np.tile(one, (copies, 1)) for one in scores]
        calls = {
            name: lambda search=search, longer=longer: list(map(search, longer)) for name, search in searches.items()
        }
        times = race_calls(calls, 3 * arguments.rounds if copies == 1 else arguments.rounds)
        heading(f"{sum(map(len, longer))} frames", "Time", "Word error rate")
        for name, call in calls.items():
            rates = tk.error_rates([" ".join([text] * copies) for text in references], call())
            row(name, times[name], f"{rates['wer']:.2%}")


if __name__ == "__main__":
    main()
