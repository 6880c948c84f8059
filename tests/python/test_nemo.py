"""NeMo's archives and exports, against what NeMo itself wrote and heard."""

import gzip
import io
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from speech_models import set_metadata, texts
from support import assert_same, cli, flip, mean_of, refused, truncate, unpack_real_run

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
MANIFEST = "run/manifest.jsonl"


@pytest.fixture
def expected():
    return unpack_real_run("nemo_speech", "models")


def members_of(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def write_archive(path, members, form=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=form) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def edit_configuration(path, old, new):
    members = members_of(path)
    assert old.encode() in members["./model_config.yaml"]
    write_archive(
        path, members | {"./model_config.yaml": members["./model_config.yaml"].replace(old.encode(), new.encode())}
    )


def weights_of(path):
    return torch.load(io.BytesIO(members_of(path)["./model_weights.ckpt"]), weights_only=True)


def labels_of(path):
    (table,) = (content for name, content in members_of(path).items() if name.endswith("tokenizer.vocab"))
    return [line.split("\t")[0] for line in table.decode().splitlines()]


@pytest.mark.parametrize("kind", ["ctc", "rnnt", "tdt"])
def test_an_export_gives_nemos_text(expected, kind):
    theirs = expected["text"][f"{kind}/model.nemo"]
    assert texts(tk.Transcriber(f"run/{kind}").transcribe(MANIFEST)) == theirs
    assert (
        tk.Transcriber(f"run/{kind}", beam=4).transcribe(MANIFEST)["wer"]
        <= tk.Transcriber(f"run/{kind}").transcribe(MANIFEST)["wer"]
    )
    labels = labels_of(f"run/{kind}/model.nemo")
    for archive in Path("run", kind).glob("*.nemo"):
        archive.unlink()
    with pytest.raises(tk.Error, match=r"put the model's \.nemo archive beside it"):
        tk.Transcriber(f"run/{kind}")
    if kind == "tdt":
        with pytest.raises(tk.MismatchError, match="give durations="):
            tk.Transcriber("run/tdt", labels=labels)
    durations = [0, 1, 2, 3, 4] if kind == "tdt" else None
    assert texts(tk.Transcriber(f"run/{kind}", labels=labels, durations=durations).transcribe(MANIFEST)) == theirs


def test_a_transducer_in_three_files_with_sherpas_metadata(expected):
    labels = labels_of("run/tdt/model.nemo")
    shutil.copy("run/tdt/encoder-model.onnx", "run/encoder.onnx")
    set_metadata("run/encoder.onnx", vocab_size=len(labels), normalize_type="per_feature")
    Path("run/tokens.txt").write_text("".join(f"{name} {i}\n" for i, name in enumerate([*labels, "<blk>"])))
    assert texts(tk.Transcriber("run").transcribe(MANIFEST)) == expected["text"]["tdt/model.nemo"]


def test_the_features_are_nemos(expected):
    heard = []

    def listen(audio_signal, length):
        heard.append((np.array(audio_signal[0]), length[0]))
        return np.zeros((1, 1, 2))

    tk.Transcriber(listen, labels=["a"], bins=80).transcribe("run/clip0.flac")
    features, length = heard[-1]
    assert length == expected["features"]["length"]
    np.testing.assert_allclose(features, np.load("run/features.npy")[:, :length], atol=2e-3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("window: hann", "window: hamming", "window: .* cannot be honoured"),
        ("frame_splicing: 1", "frame_splicing: 3", "frame_splicing"),
        ("normalize: per_feature", "normalize: all_features", "normalize"),
        ("  features: 80", "  features: 64", r"would get \[1, 64"),
        ("pad_to: 0", "a_new_setting: 0", "a_new_setting"),
    ],
)
def test_a_setting_of_the_preprocessor_is_honoured_or_refused(expected, old, new, cause):
    edit_configuration("run/rnnt/model.nemo", old, new)
    with pytest.raises(tk.Error, match=cause):
        tk.Transcriber("run/rnnt")


def test_archives_are_averaged_into_an_archive(expected):
    inputs = ["run/ctc/model.nemo", "run/ctc/later.nemo"]
    assert_same(tk.load(inputs[0]), weights_of(inputs[0]))
    cli("average", *inputs, "-o", "mean.nemo")
    first, second = map(weights_of, inputs)
    mean = {
        name: mean_of([first[name].numpy(), one.numpy()]) if one.is_floating_point() else one
        for name, one in second.items()
    }
    torch.testing.assert_close(
        weights_of("mean.nemo"), {name: torch.as_tensor(one) for name, one in mean.items()}, rtol=0, atol=0
    )
    others = {"./model_weights.ckpt": None}
    assert members_of("mean.nemo") | others == members_of(inputs[1]) | others
    assert "needs the weight" in refused("convert", "mean.nemo", "a.nemo", "--drop", "decoder")
    edit_configuration(inputs[0], "- <unk>", "- <other>")
    assert "differ in their vocabularies" in refused("average", *inputs, "-o", "a.nemo")
    assert "differ in their vocabularies" in refused("convert", inputs[0], "a.nemo", "--like", inputs[1])


def test_lightnings_checkpoints_become_an_archive_like_another(expected):
    os.mkdir("checkpoints")
    weights = weights_of("run/ctc/model.nemo")
    for epoch in range(3):
        state = {name: one + epoch if one.is_floating_point() else one for name, one in weights.items()}
        saved = {"state_dict": state, "epoch": epoch, "global_step": 10 * epoch, "optimizer_states": []}
        torch.save(saved, f"checkpoints/model--val_wer=0.{3 - epoch}-epoch={epoch}.ckpt")
    shutil.copy("run/ctc/model.nemo", "checkpoints")
    assert "--like" in refused("average", "checkpoints", "--best", 2, "-o", "best.nemo")
    cli("average", "checkpoints", "--best", 2, "--like", "checkpoints/model.nemo", "-o", "best.nemo")
    torch.testing.assert_close(
        weights_of("best.nemo"), {name: one + 1.5 if one.is_floating_point() else one for name, one in weights.items()}
    )
    cli("prune", "checkpoints", "--keep-last", 1, "--apply")
    assert Path("checkpoints/model.nemo").exists()


def test_other_kinds_of_tar_and_damage(expected):
    path = Path("run/ctc/model.nemo")
    members = {name.removeprefix("./"): content for name, content in members_of(path).items()} | {"é" * 99: b"x"}
    Path("old.nemo").write_bytes(gzip.compress(path.read_bytes()))
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        write_archive("other.nemo", members, form)
        for name in ("old.nemo", "other.nemo"):
            assert_same(weights_of(tk.convert(name, "copy.nemo", force=True)), weights_of(path))
        assert members_of("copy.nemo")["./" + "é" * 99] == b"x"
    with tarfile.open("other.nemo", "a") as archive:
        Path("newer").write_bytes(members_of("run/ctc/later.nemo")["./model_weights.ckpt"])
        archive.add("newer", "./model_weights.ckpt")
    assert_same(weights_of(tk.convert("other.nemo", "copy.nemo", force=True)), weights_of("run/ctc/later.nemo"))
    write_archive("split.nemo", {"model_config.yaml": b"", "mp_rank_00/model_weights.ckpt": b""})
    assert "split over several GPUs" in refused("info", "split.nemo")
    flip(path, path.read_bytes().index(weights_of(path)["preprocessor.featurizer.window"].numpy().tobytes()) + 9)
    assert "featurizer.window" in cli("verify", path, status=1).stdout
    truncate("other.nemo", 20_000)
    with pytest.raises(tk.DamagedError, match="cut short"):
        tk.open("other.nemo")
