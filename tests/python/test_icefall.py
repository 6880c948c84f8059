"""icefall's exports, judged by sherpa-onnx, and its running means."""

import copy
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import sherpa_onnx
import soundfile
import speech_models
import torch
from speech_models import TOKENS, export, export_transducer, set_metadata, texts, write_test_set
from support import cli, refused

import tensorkeep as tk


@pytest.fixture(scope="module")
def parts():
    return speech_models.trained_transducer()


def heard_by(recogniser, paths):
    streams = [recogniser.create_stream() for _ in paths]
    for stream, path in zip(streams, paths, strict=True):
        stream.accept_waveform(16000, soundfile.read(path, dtype="float32")[0])
        recogniser.decode_stream(stream)
    return [stream.result for stream in streams]


def test_a_trained_transducer_gives_sherpas_text(parts):
    files = export_transducer(parts, "model")
    write_test_set("clean.jsonl", 6)
    assert tk.Transcriber("model").transcribe("clean.jsonl")["wer"] < 0.2
    # In this much noise it is unsure, and the searches part ways.
    paths, _ = write_test_set("noisy.jsonl", 24, noise=0.05)
    results = []
    for beam, method in [(1, "greedy_search"), (4, "modified_beam_search"), (9, "modified_beam_search")]:
        judge = sherpa_onnx.OfflineRecognizer.from_transducer(**files, decoding_method=method, max_active_paths=beam)
        results.append(texts(tk.Transcriber("model", beam=beam).transcribe("noisy.jsonl")))
        assert results[-1] == [result.text for result in heard_by(judge, paths)]
        assert (
            texts(tk.Transcriber(parts, beam=beam, front_end="icefall", bins=80, labels=TOKENS).transcribe(*paths))
            == results[-1]
        )
    assert results[0] != results[1]


def test_the_unknown_token_counts_as_the_blank(parts):
    keen = copy.deepcopy(parts)
    with torch.no_grad():
        keen["joiner"].output.weight[2], keen["joiner"].output.bias[2] = keen["joiner"].output.weight[0], 9
    judge = sherpa_onnx.OfflineRecognizer.from_transducer(**export_transducer(keen, "model"))
    paths, _ = write_test_set("test.jsonl", 4)
    assert texts(tk.Transcriber("model").transcribe(*paths)) == [result.text for result in heard_by(judge, paths)]


def test_which_export_is_meant_and_what_it_refuses(parts):
    files = export_transducer(parts, "model")
    (path,), _ = write_test_set("test.jsonl", 1)
    (theirs,) = heard_by(sherpa_onnx.OfflineRecognizer.from_transducer(**files), [path])
    Path("model/encoder-epoch-9-avg-2.int8.onnx").write_text("not meant")
    assert cli("transcribe", "model", path).stdout == theirs.text + "\n"
    for name in parts:
        shutil.copy(files[name], f"model/{name}-epoch-3-avg-1.onnx")
    with pytest.raises(tk.Error, match="several transducers"):
        tk.Transcriber("model")
    (heard,) = tk.Transcriber(files["joiner"]).transcribe(path)["utterances"]
    starts = [time for token, time in zip(theirs.tokens, theirs.timestamps, strict=True) if token.startswith(" ")]
    assert starts and [word["start"] for word in heard["words"]] == pytest.approx(starts, abs=0.06)
    for options, cause in [
        ({"front_end": "fbank"}, "takes the front end icefall"),
        ({"hotwords": "red"}, "takes only beam"),
        ({"language": "de"}, "only Whisper"),
        ({"labels": TOKENS[:-2]}, "7 labels"),
    ]:
        with pytest.raises(tk.Error, match=cause):
            tk.Transcriber(files["encoder"], **options)
    set_metadata(files["encoder"], decode_chunk_len=32)
    with pytest.raises(tk.Error, match="for streaming"):
        tk.Transcriber(files["encoder"])


def test_a_ctc_export_gives_sherpas_text():
    class Ctc(speech_models.Encoder):
        def forward(self, x, x_lens):
            logits, lengths = super().forward(x, x_lens)
            return (20 * logits).log_softmax(-1), lengths - 1

    torch.manual_seed(2)
    tokens = ["<blk>", *(f"▁w{i}" for i in range(19))]
    features = {"x": torch.zeros(1, 99, 80), "x_lens": torch.tensor([99])}
    about = {"model_type": "zipformer2_ctc", "model_author": "k2-fsa"}
    export(Ctc(len(tokens)), "model.onnx", features, ["log_probs", "log_probs_len"], **about)
    Path("tokens.txt").write_text("".join(f"{name} {i}\n" for i, name in enumerate([*tokens, "#0"])))
    paths, _ = write_test_set("test.jsonl", 4)
    expected = heard_by(sherpa_onnx.OfflineRecognizer.from_zipformer_ctc("model.onnx", "tokens.txt"), paths)
    assert texts(tk.Transcriber(".").transcribe(*paths)) == [result.text for result in expected]
    assert len(expected[0].text.split()) > 3


def test_the_running_mean_is_the_mean_of_the_batches_between():
    Path("exp").mkdir()
    period, each_epoch, seen = 4, 10, []
    chance, mean = np.random.default_rng(0), np.zeros(3)
    for batch in range(1, 5 * each_epoch + 6):
        weights = chance.normal(size=3)
        if batch % period == 0:
            seen.append(weights)
            mean += (weights - mean) * period / batch
        state = {
            "model": {"fc.weight": torch.tensor(weights).float(), "bn.num_batches_tracked": torch.tensor(batch)},
            "model_avg": {"fc.weight": torch.tensor(mean).float(), "bn.num_batches_tracked": torch.tensor(0)},
            "batch_idx_train": batch,
            "average_period": period,
        }
        for is_due, name in [
            (batch % each_epoch == 0, f"epoch-{batch // each_epoch}"),
            (batch % 9 == 0, f"checkpoint-{batch}"),
        ]:
            if is_due:
                torch.save(state, f"exp/{name}.pt")
                os.utime(f"exp/{name}.pt", (batch, batch))
    for inputs, first, last in [
        (["exp", "--last", 2], 30, 50),
        (["exp", "--last", 1], 40, 50),
        (["exp", "--last", 3, "--pattern", "checkpoint-"], 27, 54),
        (["exp/epoch-4.pt", "exp/epoch-1.pt"], 10, 40),
    ]:
        cli("average", *inputs, "--all-batches", "-o", "pretrained.pt", "--force")
        ((key, result),) = torch.load("pretrained.pt").items()
        assert key == "model" and result["bn.num_batches_tracked"] == 0
        np.testing.assert_allclose(result["fc.weight"], np.mean(seen[first // period : last // period], 0), atol=1e-6)
    assert sorted(tk.open(tk.average("exp", "flat.safetensors", last=2, all_batches=True))) == [
        "bn.num_batches_tracked",
        "fc.weight",
    ]
    shutil.copy("pretrained.pt", "exp/epoch-999.pt")
    assert cli("latest", "exp").stdout == "exp/checkpoint-54.pt\n"
    os.remove("exp/epoch-3.pt")
    assert "the save before them" in refused("average", "exp", "--last", 2, "--all-batches", "-o", "a.pt")
    assert "sets their weights" in refused("average", "exp", "--best", 2, "--all-batches", "-o", "a.pt")
    assert "lacks one" in refused("average", "pretrained.pt", "exp/epoch-1.pt", "--all-batches", "-o", "a.pt")
