"""What `prune` deletes from other trainers' folders, and what it never does."""

from pathlib import Path

import numpy as np
import pytest
from run_folders import EPOCHS, TABLE, chosen, doomed, lay_out, left_by_prune, make, state
from support import cli, cli_json, refused, truncate, unpack_real_run

import tensorkeep as tk


def test_files_of_one_step_stay_together():
    make([f"step{step}_layer{layer}.pt" for step in (100, 200) for layer in (0, 1)])
    assert left_by_prune() == ["step200_layer0.pt", "step200_layer1.pt"]


def test_a_link_of_any_name_protects_its_target():
    make(EPOCHS)
    Path("run/best").symlink_to("epoch1.pt")
    assert left_by_prune() == ["epoch1.pt", "epoch4.pt"]


@pytest.mark.parametrize("cell", ["oops", "0,5"])
def test_an_unreadable_log_stops_pruning(cell):
    make(EPOCHS)
    Path("run/metrics.csv").write_text(TABLE.replace("0.5", cell))
    assert "metrics.csv: line 4" in refused("prune", "run", "--keep-last", 1, "--apply")
    Path("mended.csv").write_text(TABLE)
    assert left_by_prune("--log", "mended.csv") == ["epoch2.pt", "epoch4.pt"]
    assert left_by_prune("--keep-best", 0) == ["epoch4.pt"]


@pytest.mark.parametrize("folder", ["ckpt_{}", "step_{}", "model_{}"])
@pytest.mark.parametrize("inner", [["epoch1.pt", "epoch2.pt", "epoch3.pt"], ["checkpoint-50/model.safetensors"]])
def test_numbered_trainings_are_not_pruned_even_with_a_pattern(folder, inner):
    lay_out({f"{folder.format(number)}/{name}": state() for number in (1, 2, 3) for name in inner})
    assert cli_json("prune", "run", "--keep-last", 1, "--pattern", folder[:4])["delete"] == []
    assert cli_json("info", "run")["runs"] == [folder.format(number) for number in (1, 2, 3)]


def test_retention_counts_saves_rather_than_their_names():
    Path("run").mkdir()
    for epoch, aliases in enumerate([["checkpoint1"], ["checkpoint2"], ["checkpoint3", "checkpoint_3_900"]], 1):
        history = [{"num_updates": 300 * epoch}]
        saved = {
            "model": {"fc.weight": np.ones(2)},
            "optimizer_history": history,
            "extra_state": {"train_iterator": {"epoch": epoch}},
        }
        for name in aliases:
            tk.save(saved, f"run/{name}.pt")
    assert [Path(entry.path).name for entry in tk.Run("run").prune(keep_last=2)] == ["checkpoint1.pt"]


@pytest.mark.parametrize("files", [["checkpoint-500/model.safetensors"], ["model.ckpt", "best.ckpt", "epoch=5.ckpt"]])
def test_numbered_trainings_are_not_pruned_as_if_they_were_saves(files):
    for number in (1, 2, 3):
        for name in files:
            tk.save(state(number), f"sweep/model_{number}/{name}")
    assert tk.Run("sweep").prune(keep_last=1) == []


@pytest.mark.parametrize("name", ["model_{}.pt", "{}/net.pt", "model_epochs{}0.pt", "epoch9_width{}.pt"])
def test_a_number_that_may_count_anything_stops_pruning_until_the_user_vouches(name):
    lay_out({name.format(number): state() for number in (1, 2, 3)})
    assert "counts time" in refused("prune", "run", "--keep-last", 1, "--apply")
    cli("prune", "run", "--keep-last", 1, "--pattern", ".", "--apply")
    assert [path.name for path in Path("run").iterdir()] == [name.format(3).split("/")[0]]


@pytest.mark.parametrize("stored, goes", [({1: 0, 2: 1, 3: 2}, True), ({1: 2, 2: 2, 3: 2}, False)])
def test_a_counter_in_the_files_shows_that_their_numbers_count_time(stored, goes):
    lay_out({f"net_{number}.pt": state(epoch=epoch) for number, epoch in stored.items()})
    cli("prune", "run", "--keep-last", 1, "--apply", status=0 if goes else 2)
    assert Path("run/net_1.pt").exists() != goes


def test_the_last_save_that_can_be_resumed_outlives_a_final_one_that_cannot():
    optimizer = {"state": {0: {"exp_avg": np.ones(1, "f4")}}, "param_groups": [{}]}
    lay_out({f"epoch{e}.pt": state(optimizer=optimizer) for e in (1, 2)} | {"epoch3.pt": state()})
    assert left_by_prune() == ["epoch2.pt", "epoch3.pt"]


def test_a_save_with_a_file_that_later_ones_lack_stays():
    lay_out({f"step_{step}/net.pt": state() for step in (1, 2, 3)} | {"step_1/notes.txt": "the one in the paper"})
    assert doomed() == ["step_2"]


def test_a_save_with_other_shapes_is_not_superseded():
    lay_out({f"epoch{epoch}.pt": state(size=2 if epoch == 2 else 1) for epoch in (1, 2, 3, 4)})
    assert left_by_prune() == ["epoch2.pt", "epoch4.pt"]


def test_an_optimizer_beside_the_model_is_read_and_goes_with_it():
    for epoch in (1, 2, 3):
        optimizer = {"state": {0: {"exp_avg": np.ones(999)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
        lay_out({f"epoch_{epoch}.pt": state(), f"optimizer_{epoch}.pt": optimizer})
    truncate("run/optimizer_3.pt", 2000)
    assert "optimizer_3.pt" in cli("verify", "run", status=1).stdout
    assert chosen("latest") == ["epoch_2.pt"]
    assert left_by_prune() == ["epoch_2.pt", "epoch_3.pt", "optimizer_2.pt", "optimizer_3.pt"]


def test_ranks_of_one_step_go_together_and_a_step_that_lacks_one_replaces_none():
    make([f"step{step}_rank{rank}.pt" for step in (1, 2, 3) for rank in (0, 1)][:-1])
    assert left_by_prune() == ["step2_rank0.pt", "step2_rank1.pt", "step3_rank0.pt"]


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "layer_0{}-model_states.pt", "checkpoint_{}.pt"])
def test_the_shards_of_one_model_are_no_run(name):
    lay_out({name.format(number): {f"layer{number}.weight": np.ones(1, "f4")} for number in (0, 1, 2)})
    cli("prune", "run", "--keep-last", 1, "--apply", status=1)
    assert len(list(Path("run").iterdir())) == 3
    assert "hint" in refused("convert", "run", "model.safetensors")


@pytest.mark.parametrize(
    "link, target",
    [
        ("best", "run/step_1"),
        ("run/deploy/v1/model.pt", "../../step_1/net.pt"),
        ("run/step_3/frozen.txt", "../step_1/net.pt"),
    ],
)
def test_a_link_from_anywhere_near_protects_its_target(link, target):
    lay_out({f"step_{step}/net.pt": state() for step in (1, 2, 3)})
    Path(link).parent.mkdir(parents=True, exist_ok=True)
    Path(link).symlink_to(target)
    assert doomed() == ["step_2"]


def test_saves_that_link_to_one_shared_file_do_not_protect_each_other():
    lay_out({f"step_{step}/net.pt": state() for step in (1, 2, 3)} | {"vocab.txt": "a"})
    for step in (1, 2, 3):
        Path(f"run/step_{step}/vocab.txt").symlink_to("../vocab.txt")
    cli("prune", "run", "--keep-last", 1, "--apply")
    assert sorted(path.name for path in Path("run").iterdir()) == ["step_3", "vocab.txt"]


def test_our_own_retention_leaves_the_target_of_a_link():
    with tk.Run("run", keep_last=1) as run:
        run.save(1, state())
        Path("run/deployed").symlink_to(run.latest().path)
        for step in (2, 3):
            run.save(step, state())
    assert [entry.step for entry in run.history() if entry.state == "complete"] == [1, 3]


def optimizer():
    return {"state": {0: {"exp_avg": np.ones(2)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def test_a_model_that_is_named_like_training_state_is_no_companion():
    lay_out({f"{name}_epoch{e}.pt": state() for e in (1, 2, 3) for name in ("net", "net_cosine_sched")})
    assert {f"net_cosine_sched_epoch{e}.pt" for e in (1, 2, 3)} <= set(left_by_prune("--pattern", "net_epoch"))


def test_only_the_chosen_models_optimizers_go_with_it_and_the_plan_names_them():
    lay_out({f"{net}_step{step}.pt": state() for step in (100, 200) for net in ("left", "right")})
    lay_out({f"{net}_optim_step{step}.pt": optimizer() for step in (100, 200) for net in ("left", "right")})
    plan = cli_json("prune", "run", "--keep-last", 1, "--pattern", "left_step")
    assert [one["companions"] for one in plan["delete"]] == [["left_optim_step100.pt"]]
    assert len(left_by_prune("--pattern", "left_step")) == 6
    assert Path("run/right_optim_step100.pt").exists()


def test_nothing_is_deleted_through_a_save_that_is_a_link():
    lay_out({f"step_{step}/model.pt": state() for step in (1, 2, 3)})
    Path("elsewhere").mkdir()
    Path("run/step_1").rename("elsewhere/step_1")
    Path("run/step_1").symlink_to("../elsewhere/step_1")
    cli("prune", "run", "--keep-last", 1, "--apply")
    assert [path.name for path in Path("run").iterdir()] == ["step_3"]
    assert Path("elsewhere/step_1/model.pt").exists()


@pytest.mark.parametrize("inside", [("epoch_1.pt", "epoch_2.pt"), ("best.pt", "last.pt"), ("m_100.pt", "m_200.pt")])
def test_rounds_that_are_trainings_of_their_own_stay(inside):
    lay_out({f"iter_{number}/{name}": state() for number in (1, 2, 3) for name in inside})
    assert doomed() == []


@pytest.mark.parametrize("pointer", [{"best.txt": "epoch2.pt\n"}, {"best_checkpoint.json": '{"path": "x/epoch2.pt"}'}])
def test_the_save_that_a_file_calls_best_stays(pointer):
    lay_out({name: state() for name in EPOCHS} | pointer)
    assert chosen("best") == ["epoch2.pt"]
    assert doomed() == ["epoch1.pt", "epoch3.pt"]


def test_the_saves_where_the_running_best_last_changed_stay():
    lay_out({f"epoch{e}.pt": state(best_acc=best) for e, best in enumerate((0, 0.5, 0.9, 0.9, 0.9), 1)})
    assert doomed() == ["epoch1.pt", "epoch4.pt"]


def test_a_second_number_that_changes_may_tell_models_apart():
    make([f"subject{subject}_epoch{epoch}.pt" for subject, epoch in ((1, 7), (2, 9), (3, 12))])
    assert "--pattern" in refused("prune", "run", "--keep-last", 1, "--apply")
    assert len(list(Path("run").iterdir())) == 3


def test_a_save_with_an_empty_optimizer_replaces_none():
    lay_out(
        {
            f"step_{s}/{name}": one
            for s in (1, 2, 3)
            for name, one in (("model.pt", state()), ("optimizer.pt", optimizer()))
        }
    )
    truncate("run/step_3/optimizer.pt", 0)
    assert doomed() == ["step_1"]


def test_a_step_that_lacks_one_of_its_ranks_is_damaged():
    unpack_real_run("deepspeed_zero3")
    piece = max(
        Path("run").glob("global_step*/*zero_pp_rank_1_*optim_states.pt"), key=lambda path: path.stat().st_mtime
    )
    piece.unlink()
    assert "rank 1 is missing" in cli("verify", piece.parent, status=1).stdout


def test_the_last_save_with_a_rarely_saved_optimizer_stays():
    lay_out(
        {f"model_epoch{e}.pt": state() for e in range(1, 7)} | {f"optimizer_epoch{e}.pt": optimizer() for e in (2, 4)}
    )
    assert left_by_prune() == ["model_epoch4.pt", "model_epoch6.pt", "optimizer_epoch2.pt", "optimizer_epoch4.pt"]


def test_an_empty_file_that_marks_a_save_keeps_it():
    lay_out({f"epoch_{epoch}/model.pt": state() for epoch in (1, 2, 3)} | {"epoch_2/KEEP": ""})
    assert doomed() == ["epoch_1"]


def test_a_configuration_that_mentions_a_save_does_not_make_it_the_best():
    lay_out({name: state() for name in EPOCHS} | {"best_config.yaml": "init_from: ../pretraining/epoch1.pt"})
    assert "no checkpoint has a score" in cli("best", "run", status=1).stderr
