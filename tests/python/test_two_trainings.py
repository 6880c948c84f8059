"""Folders into which a second training wrote."""

import json
import os

import numpy as np
import pytest
from run_folders import LOSSES, chosen, doomed, lay_out, left_by_prune, make, state
from support import cli, cli_json, names, refused, unpack_real_run

import tensorkeep as tk


@pytest.mark.parametrize("again", [True, False])
def test_hugging_face_training_again_in_one_folder(again):
    for step in (3, 4, 1, 2):
        shift = again and step < 3
        history = [{"step": s, "eval_loss": LOSSES[s] + shift} for s in range(1, step + 1)]
        marker = f"checkpoint-{step}/trainer_state.json"
        lay_out({f"checkpoint-{step}/pytorch_model.bin": state(), marker: json.dumps({"log_history": history})})
        os.utime(f"run/{marker}", (1e9 + (step < 3) * 10 + step,) * 2)
    assert chosen("latest") == ["checkpoint-2" if again else "checkpoint-4"]
    assert doomed() == (["checkpoint-1"] if again else ["checkpoint-1", "checkpoint-3"])


HOUR = 3600


def written_in_order(epochs, pause=HOUR):
    make([f"epoch{epoch}.pt" for epoch in epochs], times=[pause * place for place in range(len(epochs))])


def test_a_training_that_began_again_is_the_current_one():
    written_in_order([7, 8, 9, 1, 2, 3])
    done = cli("latest", "run")
    assert names(done) == ["epoch3.pt"] and "earlier training" in done.stderr
    assert chosen("latest", "--one-training") == ["epoch9.pt"]
    assert left_by_prune() == ["epoch3.pt", "epoch7.pt", "epoch8.pt", "epoch9.pt"]


def test_saves_from_before_a_rollback_may_be_chosen_but_are_not_pruned():
    written_in_order([1, 2, 7, 8, 3, 4, 5])
    states = {one["step"]: one["state"] for one in cli_json("history", "run")["checkpoints"]}
    assert [step for step in states if states[step] == "leftover"] == [7, 8]
    assert doomed() == ["epoch3.pt", "epoch4.pt"]


def test_trainings_that_save_at_other_intervals_are_not_mixed():
    written_in_order([10, 20, 30, 15, 25, 35])
    assert [one["step"] for one in cli_json("average", "run", "--last", 3, "-o", "a.pt")["inputs"]] == [15, 25, 35]


@pytest.mark.parametrize("order", [[1, 10, 11, 2, 3], [3, 11, 1, 10, 2], [1, 2, 10, 11, 3]], ids=str)
def test_times_that_may_come_from_a_copy_make_prune_ask(order):
    written_in_order(order)
    assert chosen("latest") == ["epoch11.pt"]
    assert "--one-training" in refused("prune", "run", "--keep-last", 1, "--apply")
    assert left_by_prune("--one-training") == ["epoch11.pt"]


def test_a_quick_copy_raises_no_doubt():
    written_in_order([3, 11, 1, 10, 2], pause=0.2)
    assert left_by_prune() == ["epoch11.pt"]


def test_the_trainers_history_holds_whatever_a_copy_does_to_the_times():
    expected = unpack_real_run("huggingface")
    for place, save in enumerate(reversed(expected["saves"])):
        os.utime(f"{save}/trainer_state.json", (1e9 + place * HOUR,) * 2)
    assert chosen("latest") == ["checkpoint-20"]
    assert doomed() == ["checkpoint-4", "checkpoint-8", "checkpoint-16"]


def test_a_pretrained_model_does_not_displace_the_series():
    lay_out({f"checkpoints/epoch{epoch}.pt": state() for epoch in (1, 2)} | {"init_1.pt": state()})
    tk.save({"w": np.ones(1, "f4")}, "run/checkpoints/bert_model.ckpt", format="tf")
    assert chosen("latest") == ["epoch2.pt"]


@pytest.mark.parametrize("key", ["fold", "seed"])
def test_saves_that_store_other_folds_or_seeds_are_not_pruned(key):
    lay_out({f"checkpoint_{number}.pt": state(epoch=10 * number, **{key: number}) for number in (1, 2, 3)})
    assert key in refused("prune", "run", "--keep-last", 1)


def test_names_that_are_used_in_turn_are_ordered_by_their_stored_steps():
    lay_out({f"checkpoint_{step // 100 % 3}.pt": state(global_step=step) for step in (200, 300, 400)})
    assert chosen("latest") == ["checkpoint_1.pt"]
    assert "--one-training" in refused("prune", "run", "--keep-last", 1)


def test_one_save_that_was_touched_sets_no_other_aside():
    written_in_order([2, 3, 4, 1])
    assert chosen("latest") == ["epoch4.pt"]
    assert "--one-training" in refused("prune", "run", "--keep-last", 1)


def test_a_file_that_is_added_to_an_old_save_does_not_make_it_new():
    lay_out({f"step_{step}/model.pt": state() for step in (1, 2, 3)} | {"step_1/notes.txt": "good"})
    assert chosen("latest") == ["step_3"]
    assert doomed() == ["step_2"]


def test_a_frozen_model_in_each_save_does_not_hide_a_second_training():
    lay_out({f"step_{step}/{part}.pt": state() for step in (400, 500, 100, 200) for part in ("vae", "model")})
    for place, step in enumerate((400, 500, 100, 200)):
        os.utime(f"run/step_{step}/vae.pt", (1e8, 1e8))
        os.utime(f"run/step_{step}/model.pt", (1e9 + HOUR * place,) * 2)
    assert chosen("latest") == ["step_200"]
    assert doomed() == ["step_100"]
