"""What `history` and `best` say of steps that have scores but no save."""

import enum
import json
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, cli_json

import tensorkeep as tk


class SaveStrategy(str, enum.Enum):
    STEPS = "steps"
    EPOCH = "epoch"
    BEST = "best"


def trainers_run(strategy, losses):
    """It evaluates every 10 steps, an epoch has 30, and only the last save is left."""
    history = [{"eval_loss": loss, "step": 10 * n, "epoch": n / 3} for n, loss in enumerate(losses, 1)]
    tk.save({"w": np.ones(2, "f")}, "run/checkpoint-60/model.safetensors")
    state = {"global_step": 60, "epoch": 2.0, "save_steps": 20, "log_history": history}
    Path("run/checkpoint-60/trainer_state.json").write_text(json.dumps(state))
    if strategy:
        torch.save(types.SimpleNamespace(save_strategy=SaveStrategy(strategy)), "run/checkpoint-60/training_args.bin")


@pytest.mark.parametrize(("strategy", "removed"), [("steps", [20, 40]), ("epoch", [30]), ("best", []), (None, [])])
def test_only_a_step_that_was_saved_is_removed(strategy, removed):
    trainers_run(strategy, [6, 5, 4, 3, 2, 1])
    states = {one["step"]: one["state"] for one in cli_json("history", "run")["checkpoints"]}
    assert states == {step: "removed" if step in removed else "logged" for step in range(10, 60, 10)} | {60: "complete"}
    assert "checkpoint-10" not in cli("history", "run").stdout
    assert cli_json("prune", "run", "--keep-last", 1)["delete"] == [] and tk.verify("run")


def test_best_says_removed_only_of_a_save():
    trainers_run("steps", [6, 5, 1, 4, 4, 3])
    said = cli("best", "run").stderr
    assert "step 30 has a better eval_loss" in said and "removed" not in said
    trainers_run("steps", [6, 1, 5, 4, 4, 3])
    assert '"checkpoint-20": well scored, but removed' in cli("best", "run").stderr
