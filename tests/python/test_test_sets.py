"""The ways in which recordings and their texts are given to `transcribe`."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from speech_models import texts

import tensorkeep as tk

LABELS = ["<blank>", "|", "a", "b"]


def levels(samples):
    """Hears a label in each tenth of a second, by the signal's level."""
    means = samples[:, : samples.shape[1] // 1600 * 1600].reshape(1, -1, 1600).mean(-1, keepdims=True)
    return -100 * abs(means - [0, 0.2, 0.4, 0.6])


def signal(text, rate=16000):
    return np.repeat([0.2 * level for letter in text for level in ("_ ab".index(letter), 0)], rate // 10)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_bytes(content.encode())
    else:
        soundfile.write(path, content, 8000)


def lines_of(*records):
    return "".join(json.dumps(record) + "\r\n\r\n" for record in records)


def heard(*inputs, **options):
    report = tk.Transcriber(levels, front_end="raw", labels=LABELS).transcribe(*inputs, **options)
    return [(one["text"], one.get("reference")) for one in report["utterances"]]


@pytest.fixture(autouse=True)
def recordings(in_temporary_folder):
    write("data/long.flac", signal("ab ba", 8000))
    write("data/short one.wav", signal("bb", 8000))


def test_json_lines():
    whole = {"audio_filepath": "short one.wav", "duration": 0.37, "text": "bb"}
    part = {"audio_filepath": "long.flac", "offset": 0.6, "duration": 0.2, "Text": "x"}
    write("data/nemo.json", "\ufeff" + lines_of(whole, part))
    write("data/list.json", json.dumps([whole, part], indent=2))
    assert heard("data/nemo.json") == heard("data/list.json") == [("bb", "bb"), ("b", "x")]
    source = {"type": "file", "channels": [0], "source": "data/long.flac"}
    cut = {
        "id": "c",
        "start": 0.6,
        "duration": 0.4,
        "supervisions": [{"text": "BA"}],
        "recording": {"sources": [source], "duration": 1},
    }
    Path("cuts.jsonl.gz").write_bytes(gzip.compress(lines_of(cut).encode()))
    assert heard("cuts.jsonl.gz") == [("ba", "BA")]
    cut["recording"]["transforms"] = [{"name": "Speed"}]
    for content, cause in [
        (lines_of(cut), "no transforms"),
        (lines_of(whole, {"text": "a"}), "line 3: it names no"),
        ("", "lists no"),
    ]:
        write("bad.jsonl", content)
        with pytest.raises(tk.Error, match=cause):
            heard("bad.jsonl")


def test_kaldis_files():
    write("test/wav.scp", "one data/short one.wav\r\ntwo\tflac -c -d -s data/long.flac |\n\n")
    assert heard("test") == [("bb", None), ("ab ba", None)]
    write("test/segments", "two-b two 0.6 -1\ntwo-a two 0 0.4\n")
    write("test/text", "two-a\ntwo-b  b  a\n")
    assert heard("test/wav.scp") == [("ba", "b  a"), ("ab", "")]
    write("table.tsv", "wav_filename\twav_len\ttranscript\ntwo-a\t400\tab\n")
    by_ids = tk.Transcriber(levels, front_end="raw", labels=LABELS, wav_scp="test/wav.scp", segments="test/segments")
    assert [(one["id"], one["word_errors"]) for one in by_ids.transcribe("table.tsv")["utterances"]] == [("two-a", 0)]
    for name, content, cause in [
        ("text", "two-a a\n", "no line for"),
        ("segments", "x two 2 1\n", "a later end"),
        ("segments", "x three 0 1\n", "not listed"),
        ("wav.scp", "three touch ran |\n", "commands are not run"),
    ]:
        write(f"test/{name}", content)
        with pytest.raises(tk.Error, match=cause):
            heard("test")
    assert not os.path.exists("ran")


def test_folders():
    write("data/19/19-1.FLAC", signal("a", 8000))
    write("data/19/19.trans.txt", "19-1 A\n")
    write("data/long.txt", "ab\r\nba\r\n")
    write("data/._long.flac", "a fork of macOS's")
    with pytest.warns(UserWarning, match="leave out 1 recording without a reference"):
        assert heard("data") == [("a", "A"), ("ab ba", "ab ba"), ("bb", None)]
    write("data/metadata.csv", "file_name,transcription\nshort one.wav,b\n")
    assert heard("data") == heard(".") == [("bb", "b")]
    os.mkdir("empty")
    with pytest.raises(tk.Error, match="holds no recordings"):
        heard("empty")


def test_arrays():
    stereo = np.stack([signal("ab", 44100)] * 2)
    inputs = [
        soundfile.read("data/long.flac", dtype="int16"),
        (stereo, 44100),
        (stereo.T, 44100),
        {"array": signal("b", 8000).tolist(), "sampling_rate": 8000},
        torch.tensor(signal("a")),
        "data/short one.wav",
    ]
    said = ["ab ba", "ab", "ab", "b", "a", "bb"]
    assert heard(*inputs, sample_rate=16000, references=said) == list(zip(said, said, strict=True))
    for given, cause in [
        (signal("a"), "needs its rate"),
        ((32768 * signal("a"), 16000), "between -1 and 1"),
        ((np.ones((9, 99)), 16000), "one recording"),
    ]:
        with pytest.raises(ValueError, match=cause):
            heard(given)
    with pytest.raises(tk.Error, match="2 references for 1 recording"):
        heard("data/long.flac", references=["a", "b"])


@pytest.mark.filterwarnings("ignore")
def test_there_is_no_real_time_factor_without_audio():
    report = tk.Transcriber(levels, front_end="raw", labels=LABELS).transcribe("missing.wav", references="a")
    assert (report["rtf"], report["wer"], texts(report)) == (None, 1, [""])


def test_inputs_get_roles_and_values():
    given = {}

    def model(x, n, keep, bias, on):
        given.update(n=n.tolist(), keep=keep.tolist(), bias=bias.tolist(), on=on.tolist())
        return levels(x)

    feed = {"n": "length", "keep": "0.5", "bias": [[1, 2]], "on": True}
    report = tk.Transcriber(model, front_end="raw", labels=LABELS, feed=feed).transcribe((signal("a"), 16000))
    assert texts(report) == ["a"] and given == {"n": [3200], "keep": 0.5, "bias": [[1, 2]], "on": 1}
    for wrong, cause in [
        ({}, "not clear what its inputs are"),
        (feed | {"m": 1}, 'no input "m"'),
        (feed | {"n": "size"}, "neither a role nor a value"),
        (feed | {"on": "length"}, "two inputs have the role"),
        (feed | {"bias": [[1], [2, 3]]}, "equally long"),
    ]:
        with pytest.raises(tk.Error, match=cause):
            tk.Transcriber(model, front_end="raw", labels=LABELS, feed=wrong)
