"""What an export says: a note for what may need attention, one line for the routine, and every name in JSON."""

from pathlib import Path

import numpy as np
import pytest
from support import cli, cli_json, unpack_real_run

import tensorkeep as tk


def names_in(account, action):
    return [name for tally in account if tally["action"].startswith(action) for name in tally["names"]]


@pytest.mark.parametrize("trainer", ["huggingface", "lightning", "tensorflow", "deepspeed_zero2", "fairseq"])
def test_a_plain_export_prints_one_line(trainer):
    unpack_real_run(trainer)
    (line,) = cli("average", "run", "--last", 2, "--model-only", "-o", "out/").stderr.splitlines()
    assert "tensors averaged" in line and "left out as training state" in line and "note:" not in line


def test_what_needs_attention_is_a_note_and_every_file_is_named_in_json():
    unpack_real_run("huggingface")
    note, _ = cli("average", "run", "--last", 2, "-o", "a.safetensors").stderr.splitlines()
    assert note.startswith('tensorkeep: note: left out "config.json"')
    result = cli_json("average", "run", "--last", 2, "-o", "b.safetensors")
    files = {path.name for path in Path(result["inputs"][-1]["path"]).iterdir()}
    assert set(names_in(result["account"], "left out")) == files - {"model.safetensors"}
    assert len(result["notes"]) == 1


def test_every_tensor_is_accounted_for_and_one_that_may_be_learned_stands_out():
    weights = {"fc.weight": np.ones((2, 2), "f")}
    moments = {number: {"exp_avg": np.zeros((2, 2), "f")} for number in range(20)}
    state = {"model": weights, "ema": {"fc.weight": np.zeros((2, 2), "f")}, "centers": np.ones(3, "f")}
    tk.save({**state, "optimizer": {"state": moments, "param_groups": []}}, "a.pt")
    written = tk.convert("a.pt", "b.safetensors", model_only=True)
    left_out = {name for tally in written.account if tally.kind == "tensor" for name in tally.names}
    assert left_out == set(tk.open("a.pt")) - {"model/fc.weight"}
    doubted, copy, summary = written.notes
    assert '"centers"' in doubted and "part='ema'" in copy and summary.startswith("21 tensors")


def test_a_callbacks_scores_are_not_pointed_out_as_unaveraged():
    unpack_real_run("lightning")
    assert cli_json("average", "run", "--best", 2, "-o", "mean.ckpt")["notes"] == []
