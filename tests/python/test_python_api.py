import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import assert_same, cli, python, snapshot

import tensorkeep as tk


def test_importing_imports_no_framework():
    check = "import sys, tensorkeep as tk; tk.keras; print({'torch', 'tensorflow', 'keras', 'jax'} & set(sys.modules))"
    assert subprocess.check_output(python(check), text=True) == "set()\n"


def test_open_is_a_lazy_mapping_with_dlpack():
    arrays = {"half": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16), "scalar": np.array(2.5)}
    tk.save(arrays, "a.safetensors", metadata={"who": "me"})
    checkpoint = tk.open("a.safetensors")
    assert (len(checkpoint), checkpoint["half"].shape, checkpoint["half"].dtype) == (2, (2, 3), "bfloat16")
    assert checkpoint.metadata == {"who": "me"}
    assert_same(checkpoint, arrays)
    assert torch.equal(torch.from_dlpack(checkpoint["half"]), torch.arange(6).reshape(2, 3).bfloat16())
    assert np.from_dlpack(checkpoint["scalar"]) == 2.5


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_tree_comes_back_whole(name):
    tied = torch.randn(3, 2).bfloat16()
    plain = {"betas": (0.9, None), 3: [True, b"\x00", "é", float("inf"), 2**80], "$odd": {}}
    tk.save({"model": {"a": tied, "b": tied, "t": tied.t(), "flags": tied > 0}, "plain": plain}, name)
    state = tk.load(name, framework="torch")
    assert state["plain"] == plain
    assert torch.equal(state["model"]["t"], tied.t()) and torch.equal(state["model"]["flags"], tied > 0)
    assert (state["model"]["a"].data_ptr() == state["model"]["b"].data_ptr()) == (name == "a.pt")


@pytest.mark.frameworks
def test_arrays_of_every_framework_and_layout():
    import jax.numpy as jnp
    import tensorflow as tf

    base = np.arange(12, dtype=np.float32).reshape(3, 4)
    state = {
        "reversed": base[::-1, ::2],
        "broadcast": np.broadcast_to(base[0], (2, 4)),
        "swapped": base.astype(">f4"),
        "jax": jnp.asarray(base, jnp.bfloat16),
        "tf": tf.Variable(base),
        "parameter": torch.nn.Parameter(torch.tensor(base)),
    }
    tk.save(state, "a.safetensors")
    for name, array in tk.load("a.safetensors").items():
        assert np.array_equal(array, state[name].detach() if name == "parameter" else state[name]), name


def test_saving_onto_the_source():
    values = np.arange(100_000, dtype=np.float32)
    tk.save({"w": values}, "a.safetensors")
    with safe_open("a.safetensors", "pt") as file:
        mapped = file.get_tensor("w")
    lazy = tk.open("a.safetensors")
    tk.save({"extra": np.ones(3), "w": mapped, "again": lazy["w"]}, "a.safetensors")
    tk.save(tk.open("a.safetensors"), "a.safetensors")
    saved = tk.load("a.safetensors")
    assert all(np.array_equal(array, values) for array in (mapped, lazy["w"].numpy(), saved["w"], saved["again"]))


def test_average_and_convert():
    for value in (1, 3):
        tk.save({"model": {"fc.weight": np.float32([value])}, "step": value}, f"{value}.pt")
    written = tk.average(["1.pt", "3.pt"], "mean.safetensors", weights=[3, 1], dtype=torch.float16)
    assert [(one.path, one.weight) for one in written.inputs] == [("1.pt", 3), ("3.pt", 1)]
    assert_same(tk.load(written), {"fc.weight": np.float16([1.5])})
    assert tk.average(["1.pt", "3.pt"]).load()["model"]["fc.weight"] == 2
    assert any("plain value" in note for note in tk.convert("1.pt", "a.npz", rename={"model/": ""}).notes)
    assert list(np.load("a.npz")) == ["fc.weight"]


def test_a_run_brings_its_own_metric_to_an_average():
    with tk.Run("run", metric="loss") as run:
        for step, (loss, wer) in enumerate([(0.1, 0.9), (0.9, 0.1)], 1):
            run.save(step, {"model": {"w": np.float32([step])}}, {"loss": loss, "wer": wer})
    by_wer = tk.Run("run", metric="wer")
    for source, options, step in [("run", {}, 1), (by_wer, {}, 2), (by_wer, {"metric": "loss"}, 1)]:
        assert tk.average(source, best=1, **options)["model/w"].numpy() == step
    assert tk.average(by_wer, last=2)["model/w"].numpy() == 1.5


def test_following_a_run():
    with tk.Run("run") as run:
        for step in (1, 2):
            run.save(step, {"model": {"w": np.float32([step])}})

        def go_on(written):
            if written.inputs[-1].step == 2:
                run.save(3, {"model": {"w": np.float32([3])}})
                run.wait()

        tk.follow_average("run", "mean-{step}.npz", last=2, timeout=0.3, on_written=go_on)
    assert [np.load(f"mean-{step}.npz")["w"] for step in (2, 3)] == [1.5, 2.5]


@pytest.mark.parametrize(
    ("words", "keywords"),
    [
        ("--to tfjs --dtype float16", {"format": "tfjs", "dtype": np.dtype("float16")}),
        (
            "--to tf --shard-size 30 --rename a(?=b)=c --drop z",
            {"format": "tf", "shard_size": np.int64(30), "rename": {"a(?=b)": "c"}, "drop": ["z"]},
        ),
    ],
)
def test_the_command_and_python_write_the_same(words, keywords):
    tk.save({name: np.arange(5, dtype="f") / 3 for name in ("ab", "ac", "z")}, "in.npz")
    cli("convert", "in.npz", "command/", *words.split())
    tk.convert("in.npz", "python/", **keywords)
    assert list(snapshot("command").values()) != [] and sorted(snapshot("command").values()) == sorted(
        snapshot("python").values()
    )


def test_errors_are_typed_and_speak_python():
    tk.save({"w": np.ones(2)}, "a.pt")
    tk.save({"w": np.ones(3)}, "b.pt")
    with pytest.raises(FileNotFoundError, match=r"^nothing\.pt: "):
        tk.open("nothing.pt")
    with pytest.raises(tk.MismatchError, match=r"a\.pt.*\[2\].*b\.pt.*\[3\]"):
        tk.average(["a.pt", "b.pt"], "c.pt")
    with pytest.raises(tk.Error, match="replace it with force=True"):
        tk.convert("a.pt", "b.pt")
    with pytest.raises(tk.Error, match=r"^best= takes a whole number"):
        tk.average(".", best=0)
    with pytest.raises(TypeError, match="'modelonly'"):
        tk.convert("a.pt", "c.pt", modelonly=True)


def test_a_tilde_is_the_home_folder_in_paths_and_only_there(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    state = {"~/w": np.ones(2, "f"), "b": np.ones(1, "f")}
    tk.save(state, "~/base/model.safetensors")
    Path("home/base/config.json").write_text("{}")
    Path("home/labels").write_text("<blank>\na\n")
    with tk.Run("~/run", files="~/labels") as run:
        run.save(1, {"model": state}, {"loss": 1})
    run.report(Path("~/report.html"))
    tk.average("~/run", "~/like/", last=1, like=Path("~/base"))
    assert tk.verify("~/like") and tk.diff("~/like", "~/base") and tk.Sweep(["~/run"]).best()
    assert list(tk.load(tk.convert("~/base", "~/a.npz", keep="~/"))) == ["~/w"]
    tk.save({"log": state["b"]}, "~/log.npz")
    assert list(tk.load(tk.convert("~/log.npz", "~/renamed.npz", rename={"log": "~/log"}))) == ["~/log"]
    assert tk.Decoder("~/labels").decode([[0, 1]])[0].text == "a"
    cli("convert", "home/run", "--like=~/base", "--output=~/by-command/")
    assert os.listdir() == ["home"] and Path("home/by-command/config.json").exists()


def test_dir_lists_only_the_api():
    assert dir(tk) == sorted(tk.__all__) and dir(tk.tensorflow) == ["export"]


def test_the_hint_to_install_names_this_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(tk.Error, match=rf"hint: .*{re.escape(sys.executable)}.* onnxruntime$"):
        tk.load_model("model.onnx")
