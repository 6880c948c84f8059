"""Public models, judged by Transformers. `./dev models` runs these; they download and export about 3 GB."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers
from huggingface_hub import snapshot_download
from real_models import ROOT, exported, merged, piper_voice, sentences
from transformers.audio_utils import mel_filter_bank

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
WAV2VEC2 = "facebook/wav2vec2-base-960h"
SPOKEN = [
    "The quick brown fox jumps over the lazy dog.",
    "He could wait no longer, so he went home.",
    "Is it going to rain this evening?",
    "She sells fresh bread at the market every morning.",
]


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_grad_enabled(False)


@pytest.fixture(scope="module")
def speech():
    if not (folder := ROOT.parent / "shared/speech").is_dir():
        pytest.skip("there is no ../shared/speech")
    return folder


def their_own(name, reader, kind):
    """Transformers' tokenizer or processor, and its model."""
    return reader.from_pretrained(name), kind.from_pretrained(name)


def heard_by(processor, clip):
    return processor(soundfile.read(clip)[0], sampling_rate=16000, return_tensors="pt")


def recogniser(**options):
    return tk.Transcriber(exported(WAV2VEC2, "automatic-speech-recognition"), **options)


def test_wav2vec2_greedily_with_a_beam_and_through_a_graph(speech):
    manifest, arpa = speech / "clips/transcripts.tsv", speech / "lm/librispeech_pruned.arpa.gz"
    greedy = recogniser().transcribe(manifest)
    processor, model = their_own(WAV2VEC2, transformers.AutoProcessor, transformers.AutoModelForCTC)
    scores = [model(**heard_by(processor, one["path"])).logits[0] for one in greedy["utterances"]]
    assert [one["text"] for one in greedy["utterances"]] == [
        " ".join(processor.decode(s.argmax(-1)).split()) for s in scores
    ]

    labels = exported(WAV2VEC2, "") / "vocab.json"
    unigrams = gzip.decompress(arpa.read_bytes()).decode().split("\\1-grams:")[1].split("\\2-grams:")[0]
    words = [fields[1] for fields in map(str.split, unigrams.splitlines()) if fields and fields[1][0] != "<"]
    Path("lexicon").write_text("".join(f"{word} {' '.join(word.upper())} |\n" for word in words))
    subprocess.run([sys.executable, ROOT / "examples/build_ctc_graph.py", labels, "lexicon", arpa, "."], check=True)
    searches = {
        "beam": {"beam": 50},
        "lm": {"lm": arpa},
        "graph": {"graph": "TLG.fst", "words": "words.txt", "acoustic_scale": 2},
    }
    references = [one["reference"] for one in greedy["utterances"]]
    rates = {
        name: tk.error_rates(references, [best.text for (best,) in tk.Decoder(labels, **options).decode_all(scores)])[
            "wer"
        ]
        for name, options in searches.items()
    }
    print(greedy["wer"], greedy["rtf"], rates)
    assert max(rates["lm"], rates["graph"]) <= greedy["wer"] < 0.1
    # Alone, a beam finds "mosets" likelier than "moses": one word of 347.
    assert rates["beam"] <= greedy["wer"] + 1.001 / 347


def test_whisper(speech):
    name, clips = "openai/whisper-tiny", sorted((speech / "clips").glob("arctic-axb*"))
    processor, model = their_own(name, transformers.AutoProcessor, transformers.AutoModelForSpeechSeq2Seq)
    folder = exported(name, "automatic-speech-recognition-with-past")
    for layout, beam in [(folder, 1), (folder, 2), (merged(folder), 5)]:
        theirs = [model.generate(**heard_by(processor, clip), num_beams=beam)[0] for clip in clips]
        ours = tk.Transcriber(layout, beam=beam).transcribe(*clips)["utterances"]
        assert [one["text"] for one in ours] == [
            processor.decode(ids, skip_special_tokens=True).strip() for ids in theirs
        ]


def test_a_kenlm_binary(speech):
    folder = speech / "emissions/ten_seconds"
    decoder = tk.Decoder(
        folder / "labels.json", lm=speech / "lm/ten_seconds.kenlm", lm_weight=2, word_bonus=0.5, beam=16
    )
    assert decoder.decode(np.load(folder / "logits.npy"))[0].text == "ten seconds"
    assert len(tk.LanguageModel(speech / "lm/toy_probing.kenlm").score("the cat")) == 3


def test_t5():
    name = "google-t5/t5-small"
    tokenizer, model = their_own(name, transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM)
    generator = tk.Generator(exported(name, "text2text-generation-with-past"))
    theirs = model.generate(
        **tokenizer(sentences(), padding=True, return_tensors="pt"), num_beams=1, max_new_tokens=100
    )
    greedy = [best.tokens[:100] for (best,) in generator.generate(sentences(), beam_size=1)]
    assert greedy == [[token for token in row[1:] if token > 1] for row in theirs.tolist()]
    for sentence, beams in zip(sentences(), generator.generate(sentences(), return_beams=True), strict=True):
        assert [beam.tokens for beam in generator.generate(sentence, return_beams=True)[0]] == [
            beam.tokens for beam in beams
        ]
        for beam in beams[::3]:
            length = len(beam.tokens) + 1
            total = (
                -length
                * model(**tokenizer(sentence, return_tensors="pt"), labels=torch.tensor([[*beam.tokens, 1]])).loss
            )
            assert beam.score == pytest.approx(total.item() / ((5 + length) / 6) ** 0.6, abs=1e-3)


def test_t5_with_a_merged_decoder():
    folder = exported("google-t5/t5-small", "text2text-generation-with-past")
    apart, together = (
        tk.Generator(one).generate(sentences()[::4], return_beams=True) for one in (folder, merged(folder))
    )
    for theirs, ours in zip(apart, together, strict=True):
        assert [(beam.tokens, pytest.approx(beam.score, abs=1e-4)) for beam in theirs] == [
            (beam.tokens, beam.score) for beam in ours
        ]


def test_gpt2():
    name = "distilbert/distilgpt2"
    tokenizer, model = their_own(name, transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    generator = tk.Generator(exported(name, "text-generation-with-past"))
    for text, scored, (best,) in zip(
        SPOKEN, generator.score(SPOKEN), generator.generate(SPOKEN, beam_size=1, extra_length=12), strict=True
    ):
        ids = tokenizer(text, return_tensors="pt").input_ids
        assert scored["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-3)
        assert best.text == tokenizer.decode(
            model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :], skip_special_tokens=True
        )


@pytest.mark.parametrize(
    "settings", [{"target_modules": "all-linear"}, {"target_modules": ["wte", "c_attn"]}, {"use_dora": True}]
)
def test_gpt2_with_a_merged_adapter(settings):
    name = "distilbert/distilgpt2"
    tokenizer, model = their_own(name, transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    ids = tokenizer(SPOKEN[0], return_tensors="pt").input_ids
    plain = model(ids).logits
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, **settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.add_(0.01 * torch.randn_like(weight))
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    tk.merge(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]), "adapter", "merged/")
    theirs, ours = adapted(ids).logits, transformers.AutoModelForCausalLM.from_pretrained("merged")(ids).logits
    print((ours - theirs).abs().max(), (plain - theirs).abs().max())
    assert (ours - theirs).abs().max() < 1e-3 < 0.1 < (plain - theirs).abs().max()


def test_a_classifier():
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", [*SPOKEN, "It was a film.", "Dull."]
    theirs = transformers.pipeline("text-classification", name)(texts)
    for ours, one in zip(tk.Generator(exported(name, "text-classification")).classify(texts), theirs, strict=True):
        assert (ours["label"], ours["probabilities"][one["label"]]) == (
            one["label"],
            pytest.approx(one["score"], abs=1e-3),
        )


def test_pipers_speech_is_understood():
    index = tk.Synthesizer(piper_voice()).write(SPOKEN, "speech")["index"]
    print(rate := recogniser().transcribe(index)["wer"])
    assert rate < 0.15


def test_clips_that_are_rebuilt_from_their_mel_spectrograms_are_understood(speech):
    rows = (speech / "clips/transcripts.tsv").read_text().splitlines()[::3]
    filters = mel_filter_bank(257, 80, 0, 8000, 16000, "slaney", "slaney")
    for name in (row.split("\t")[0] for row in rows[1:]):
        samples = torch.tensor(soundfile.read(speech / "clips" / name)[0])
        mel = (
            torch.stft(samples, 512, 128, window=torch.hann_window(512).double(), return_complex=True).abs().T.numpy()
            @ filters
        )
        soundfile.write(name, tk.griffin_lim(np.log(mel + 1e-6), "mel", sample_rate=16000, window=512, hop=128), 16000)
    Path("rebuilt.tsv").write_text("\n".join(rows))
    print(rate := recogniser().transcribe("rebuilt.tsv")["wer"])
    assert rate < 0.15


def downloaded(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])


def test_wav2vec2s_own_folder_and_hotwords(speech):
    report = tk.Transcriber(downloaded(WAV2VEC2)).transcribe(speech / "clips/transcripts.tsv")
    processor, model = their_own(WAV2VEC2, transformers.AutoProcessor, transformers.AutoModelForCTC)
    scores = [model(**heard_by(processor, one["path"])).logits[0] for one in report["utterances"]]
    assert [one["text"] for one in report["utterances"]] == [
        " ".join(processor.decode(s.argmax(-1)).split()) for s in scores
    ]

    from pyctcdecode import build_ctcdecoder

    labels = Path(downloaded(WAV2VEC2), "vocab.json")
    peer = build_ctcdecoder(tk.Vocabulary(labels).labels)
    changed = 0
    for one, logits in zip(report["utterances"], scores, strict=True):
        missed = [word for word in one["reference"].upper().split() if word not in one["text"].split()]
        if missed:
            ours = tk.Decoder(labels, hotwords=missed, beam=100).decode(logits)[0].text
            assert ours == peer.decode(logits.numpy(), hotwords=missed), missed
            changed += ours != one["text"]
    assert changed >= 5


@pytest.mark.parametrize(
    "options", [{}, {"language": "en"}, {"language": "german"}, {"language": "fr", "task": "translate"}]
)
def test_whispers_own_folder(speech, options):
    name, clips = "openai/whisper-tiny", sorted(clip for clip in (speech / "clips").iterdir() if clip.suffix != ".tsv")
    clips = clips[:: 4 if options else 1]
    processor, model = their_own(name, transformers.AutoProcessor, transformers.AutoModelForSpeechSeq2Seq)
    theirs = [model.generate(**heard_by(processor, clip), **options)[0] for clip in clips]
    ours = tk.Transcriber(downloaded(name), **options).transcribe(*clips)["utterances"]
    assert [one["text"] for one in ours] == [processor.decode(ids, skip_special_tokens=True).strip() for ids in theirs]
