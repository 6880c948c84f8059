"""`ls`, `show`, `verify` and `diff`."""

import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from safetensors.numpy import save_file
from support import ROOT, cli, cli_json, refused

import tensorkeep as tk


def test_names_are_paired_through_wrappers():
    plain = {"fc.weight": torch.ones(2), "submodule.bias": torch.ones(1)}
    torch.save(plain, "plain.pt")
    torch.save({f"module._orig_mod.{name}": value.half() for name, value in plain.items()}, "wrapped.pt")
    assert cli("diff", "plain.pt", "wrapped.pt").stdout.count("module._orig_mod.") == 1
    cli("convert", "wrapped.pt", "stripped.pt", "--strip-wrappers")
    assert list(torch.load("stripped.pt")) == list(plain)
    torch.save({**plain, "module.fc.weight": torch.ones(2)}, "both.pt")
    assert "would both be named" in refused("convert", "both.pt", "x.pt", "--strip-wrappers")
    torch.save({"state_dict": plain}, "nested.pt")
    assert tk.diff("nested.pt", "plain.pt").notes == ['names in the first have the prefix "state_dict/"']


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_in_both_spellings():
    old = torch.nn.utils.weight_norm(torch.nn.Conv1d(2, 2, 3))
    new, other = (torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(2, 2, 3)) for _ in range(2))
    new.load_state_dict(old.state_dict())
    torch.save(old.state_dict(), "old.pt")
    torch.save(new.state_dict(), "new.pt")
    assert "weight normalisation" in cli("diff", "old.pt", "new.pt").stdout
    with pytest.warns(tk.TensorkeepWarning, match="weight normalisation"):
        tk.restore(other, "old.pt")
    assert torch.equal(other.weight, new.weight)


def test_diff_ranks_by_change():
    first = {"same": np.float32([np.nan]), "little": np.float32([1, 1]), "much": np.float32([1]), "shape": np.ones(2)}
    first |= {"gone": np.ones(1), "count": np.int64([2**60])}
    second = {**first, "little": np.float64([1, 1.001]), "much": np.float32([2]), "shape": np.ones(3)}
    second["count"] = np.int64([2**60 + 1])
    del second["gone"]
    np.savez("a.npz", **first)
    save_file(second, "b.safetensors")
    report = cli_json("diff", "a.npz", "b.safetensors", status=1)
    assert [row["name"] for row in report["changed"]] == ["much", "little", "count"]
    assert (report["only_in_first"], report["incomparable"][0]["name"]) == (["gone"], "shape")
    assert [row["name"] for row in tk.diff("a.npz", "b.safetensors", rtol=0.01).changed] == ["much"]


def test_verify_tells_masks_from_divergence():
    save_file({"mask": np.float32([-np.inf, 0])}, "mask.safetensors")
    output = cli("verify", "mask.safetensors").stdout
    assert "1 infinite" in output and "checked structure only" in output
    save_file({"w": np.float16([np.nan, np.inf, 1])}, "nan.safetensors")
    assert '"w" holds 1 NaN and 1 infinite' in cli("verify", "nan.safetensors", status=1).stdout
    assert not tk.verify("nan.safetensors")


def test_show_and_statistics():
    values = np.arange(3_000_000, dtype=np.float32)
    tk.save({"w": values, "small": np.int8([[1, 2], [3, 4]]), "config": {"layers": [1, 2]}}, "a.pt")
    stats = cli_json("ls", "a.pt", "--stats")["tensors"][0]["stats"]
    assert [stats[k] for k in ("min", "max", "mean", "std")] == pytest.approx(
        [0, 2999999, 1499999.5, values.std(dtype="d")]
    )
    assert cli("show", "a.pt", "small").stdout == "small  int8 [2, 2]\n1 2\n3 4\n"
    assert cli_json("show", "a.pt", "config/layers")["value"] == tk.show("a.pt", "config/layers") == [1, 2]
    assert 'closest name is "small"' in refused("show", "a.pt", "smal")


def test_a_model_beside_the_checkpoints_does_not_hide_them():
    shutil.copytree(ROOT / "examples/run", "run")
    assert "copied" in cli("average", "run", "--best", 2, "-o", "run/").stderr
    assert "copied" not in cli("average", "run", "--best", 3, "-o", "run/", "--force").stderr
    assert "opening run/model.safetensors" in cli("ls", "run").stderr
    assert len(cli_json("average", "run", "--ema", 0.5, "-o", "a.pt")["inputs"]) == 8
    os.truncate("run/checkpoint-300/model.safetensors", 1000)
    assert "1 of 9 checkpoints unsound; newest sound step: 400" in cli("verify", "run", status=1).stdout
