"""Names and logs that could lead to the wrong checkpoint being chosen or pruned."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import cli, cli_json, names, refused

import tensorkeep as tk

EPOCHS = [f"epoch{epoch}.pt" for epoch in range(1, 5)]
SCORES = [(1, 0.9, 0.9), (2, 0.2, 0.8), (3, 0.5, 0.7), (4, 0.6, 0.1)]
TABLE = "epoch,val_loss\n1,0.9\n2,0.2\n3,0.5\n4,0.6\n"


def make(files, folder="run", times=None):
    """`files` is a list of names, or maps each to Lightning's epoch and step."""
    Path(folder).mkdir(parents=True)
    for index, name in enumerate(files):
        state = {"w": np.ones(1, "f4")}
        if isinstance(files, dict):
            epoch, step = files[name]
            state = {"state_dict": state, "epoch": epoch, "global_step": step, "pytorch-lightning_version": "2.4"}
        tk.save(state, "saved.pt")
        os.rename("saved.pt", f"{folder}/{name}")
        os.utime(f"{folder}/{name}", (1e9 + (times[index] if times else index),) * 2)


def left_by_prune(*options, folder="run"):
    cli("prune", folder, "--keep-last", 1, "--apply", *options)
    return sorted(path.name for path in Path(folder).iterdir() if path.suffix in (".pt", ".pth", ".ckpt"))


def best(log, *options):
    Path("log").write_text(log)
    return names(cli("best", "run", "--log", "log", *options))


def doubt(log, *options):
    Path("log").write_text(log)
    return refused("best", "run", "--log", "log", *options)


@pytest.mark.parametrize(
    "files",
    [
        ["epoch1_step500.pt", "epoch1_step1000.pt", "epoch2_step500.pt"],
        ["ckpt_1_500.pt", "ckpt_1_1000.pt", "ckpt_2_200.pt"],
        ["model_20241230_235900.pt", "model_20241231_120000.pt", "model_20250101_080000.pt"],
        ["model_2024-12-30.pt", "model_2024-12-31.pt", "model_2025-01-01.pt"],
        ["acc95_1.pt", "acc97_2.pt", "acc93_3.pt"],
        ["epoch1_lr0.1.pt", "epoch2_lr0.1.pt", "epoch3_lr0.01.pt"],
        ["stage1_epoch9.pt", "stage1_epoch10.pt", "stage2_epoch1.pt"],
        ["model_500.pt", "model_900k.pt", "model_1.5M.pt"],
        ["20240101_epoch1.pt", "20240101_epoch2.pt", "20240102_epoch3.pt"],
        ["mean_teacher_1.pt", "mean_teacher_2.pt", "mean_teacher_3.pt"],
        ["resnet-48.pth", "resnet-49.pth", "resnet-50.pth"],
    ],
)
def test_all_counters_give_the_order(files):
    make(files, times=[3, 2, 1])
    assert names(cli("latest", "run")) == files[-1:]
    assert left_by_prune("--keep-best", 0) == files[-1:]


def test_dates_with_the_year_last_are_refused():
    make(["model_31-12-2024.pt", "model_01-01-2025.pt"])
    assert "order of dates" in refused("prune", "run", "--keep-last", 1, "--apply")


def test_a_counter_that_rises_throughout_is_the_step():
    make(["ckpt_1_500.pt", "ckpt_1_1000.pt", "ckpt_2_1500.pt"])
    assert [one["step"] for one in cli_json("history", "run")["checkpoints"]] == [500, 1000, 1500]


@pytest.mark.parametrize(
    "files",
    [
        ["step100_rank0.pt", "step100_rank1.pt", "step200_rank0.pt", "step200_rank1.pt"],
        ["consolidated.00.pth", "consolidated.01.pth"],
        ["fold0_epoch1.pt", "fold0_epoch2.pt", "fold1_epoch1.pt", "fold1_epoch2.pt"],
        ["step100_gpu0.pt", "step100_gpu1.pt", "step200_gpu0.pt", "step200_gpu1.pt"],
        ["run1_epoch1.pt", "run1_epoch2.pt", "run2_epoch1.pt"],
        ["model_bs32.pt", "model_bs64.pt"],
        ["G_100.pt", "D_100.pt", "G_200.pt", "D_200.pt", "checkpoint_last.pt"],
        {"epoch=0-step=10.ckpt": (0, 10), "epoch=0-step=10-EMA.ckpt": (0, 10), "epoch=1-step=20.ckpt": (1, 20)},
        ["model_seed1.pt", "model_seed2.pt"],
        ["model_lr0.1.pt", "model_lr0.01.pt", "model_lr1e-4.pt"],
        ["epoch1_lr0.1.pt", "epoch2_lr0.1.pt", "epoch1_lr0.01.pt", "epoch2_lr0.01.pt"],
        {"fold=0-epoch=1.ckpt": (1, 20), "fold=1-epoch=0.ckpt": (0, 10)},
    ],
)
def test_ranks_folds_and_seeds_are_series_of_their_own(files):
    make(files)
    assert "several series" in refused("prune", "run", "--keep-last", 1, "--apply")


def test_files_of_one_step_stay_together():
    make([f"step{step}_layer{layer}.pt" for step in (100, 200) for layer in (0, 1)])
    assert left_by_prune() == ["step200_layer0.pt", "step200_layer1.pt"]


def test_a_count_that_starts_again_on_another_date_is_another_training():
    make(["20240101_epoch8.pt", "20240101_epoch9.pt", "20240301_epoch1.pt"])
    assert "several trainings" in refused("prune", "run", "--keep-last", 1, "--apply")
    assert names(cli("latest", "run", "--pattern", "202403")) == ["20240301_epoch1.pt"]


@pytest.mark.parametrize(
    "files",
    [
        ["epoch1_acc91.5.pt", "epoch2_acc93.pt", "epoch3_acc92.pt"],
        ["epoch1_loss0.01.pt", "epoch2_loss5e-05.pt", "epoch3_loss0.002.pt"],
        ["epoch1_loss0.9.pt", "epoch2_loss0.2_best.pt", "epoch3_loss0.6.pt"],
        ["epoch1_mean_iou_0.5.pt", "epoch2_mean_iou_0.7.pt", "epoch3_mean_iou_0.6.pt"],
    ],
)
def test_the_best_name_need_not_look_like_the_others(files):
    make(files)
    assert names(cli("best", "run")) == [files[1]]
    assert left_by_prune() == files[1:]


@pytest.mark.parametrize(
    "files",
    [
        ["resnet-50.pth"],
        ["resnet-18.pth", "resnet-50.pth"],
        ["resnet50-19c8e357.pth"],
        ["vit_b_16.pth", "vit_b_32.pth"],
        ["llama-7b.pt", "llama-13b.pt"],
    ],
)
def test_published_models_are_no_run(files):
    make(files)
    assert cli("latest", "run", status=1).stdout == ""
    tk.save({"w": np.ones(1, "f4")}, "run/epoch3.pt")
    assert names(cli("latest", "run")) == ["epoch3.pt"]


@pytest.mark.parametrize("strays", [["pretrained_v2.ckpt"], ["sd-v1-4.ckpt"], ["sd-v1-4.ckpt", "sd-v1-5.ckpt"]])
def test_a_pretrained_model_is_not_of_a_lightning_run(strays):
    make({"epoch=0-step=10.ckpt": (0, 10), "epoch=1-step=20.ckpt": (1, 20)} | dict.fromkeys(strays, (6, 470000)))
    done = cli("latest", "run")
    assert names(done) == ["epoch=1-step=20.ckpt"] and strays[0] in done.stderr
    assert left_by_prune() == ["epoch=1-step=20.ckpt", *strays]


def test_one_lightning_callback_does_not_hide_another():
    scored = {f"epoch={e}-val_loss={loss}.ckpt": (e, 10 * e + 10) for e, loss in enumerate([0.5, 0.2, 0.4])}
    make(scored | {"epoch=1-step=20.ckpt": (1, 20)})
    assert names(cli("best", "run")) == ["epoch=1-val_loss=0.2.ckpt"]


def test_a_number_in_a_models_name_is_no_step():
    make(["resnet50.pth", "best_epoch3.pt", "best_epoch7.pt"])
    assert names(cli("latest", "run")) == ["best_epoch7.pt"]
    make(["resnet50.pth"], "pretrained")
    assert cli("latest", "pretrained", status=1).stdout == ""
    make(["resnet50_11.pth"], "pruned")
    assert names(cli("latest", "pruned")) == ["resnet50_11.pth"]


def test_a_link_of_any_name_protects_its_target():
    make(EPOCHS)
    Path("run/best").symlink_to("epoch1.pt")
    assert left_by_prune() == ["epoch1.pt", "epoch4.pt"]


@pytest.mark.parametrize("name", ["last.pt", "model_final.pth"])
def test_a_newer_file_without_a_number_is_pointed_out(name):
    make([*EPOCHS, name])
    assert f"{name} is newer than epoch4.pt" in cli("latest", "run").stderr


def test_the_log_is_found_from_inside_the_checkpoints_folder(monkeypatch):
    make(EPOCHS, "run/checkpoints")
    Path("run/metrics.csv").write_text(TABLE)
    monkeypatch.chdir("run/checkpoints")
    assert left_by_prune(folder=".") == ["epoch2.pt", "epoch4.pt"]


@pytest.mark.parametrize("cell", ["oops", "0,5"])
def test_an_unreadable_log_stops_pruning(cell):
    make(EPOCHS)
    Path("run/metrics.csv").write_text(TABLE.replace("0.5", cell))
    assert "metrics.csv: line 4" in refused("prune", "run", "--keep-last", 1, "--apply")
    Path("mended.csv").write_text(TABLE)
    assert left_by_prune("--log", "mended.csv") == ["epoch2.pt", "epoch4.pt"]
    assert left_by_prune("--keep-best", 0) == ["epoch4.pt"]


def test_a_bad_cell_spoils_only_its_column():
    make(EPOCHS)
    log = "epoch,train_loss,val_loss\n1,3,0.9\n2,oops,0.2\n3,2,0.5\n4,1,0.6\n"
    assert best(log, "--metric", "val_loss") == ["epoch2.pt"]
    assert 'line 3: "oops"' in doubt(log, "--metric", "train_loss")


def test_epochs_without_a_score_count_towards_the_offset():
    make(EPOCHS)
    assert "--epoch-offset" in doubt("epoch,val_loss\n1,\n2,0.2\n3,0.5\n4,0.6\n5,0.7\n")
    lines = [f'{{"epoch": {epoch}, "val_loss": {loss}}}\n' for epoch, loss in enumerate(["null", 0.2, 0.5, 0.6], 1)]
    assert best("".join(lines)) == ["epoch2.pt"]


def test_checkpoint_zero_may_be_from_before_the_training():
    make(["epoch0.pt", *EPOCHS])
    log = "epoch,val_loss\n0,0.9\n1,0.2\n2,0.5\n3,0.6\n"
    assert "--epoch-offset" in doubt(log)
    assert best(log, "--epoch-offset", 1) == ["epoch2.pt"]


@pytest.mark.parametrize(
    "line, options",
    [
        ("epoch {} val_loss: {} (best val_loss: {})\n", ["--metric", "val_loss"]),
        ("epoch {} val-loss: {} train-loss: {}\n", []),
        ("Epoch {}/4\nValidation\nloss: {}\nTraining\nloss: {}\n", []),
        ("epoch {0} loss: {2}\n== Validation ==\nepoch {0} loss: {1}\n", []),
        ("epoch {0} loss: {2} (train) loss: {1} (val)\n", []),
    ],
)
def test_scores_of_one_name_are_told_apart(line, options):
    make(EPOCHS)
    assert best("".join(line.format(*scores) for scores in SCORES), *options) == ["epoch2.pt"]


def test_two_values_on_one_line_are_refused():
    make(EPOCHS)
    assert 'gives "loss" twice' in doubt("".join("epoch {} loss: {} loss: {}\n".format(*one) for one in SCORES))


def test_rows_of_one_epoch_are_told_apart_or_refused():
    make(EPOCHS)
    log = "epoch,dataset,val_loss\n" + "".join("{0},a,{1}\n{0},b,{2}\n".format(*one) for one in SCORES)
    assert '"a_val_loss", "b_val_loss"' in doubt(log, "--metric", "val_loss")
    assert best(log, "--metric", "a_val_loss") == ["epoch2.pt"]
    assert "both give" in doubt(log.replace(",a,", ",1,").replace(",b,", ",2,"), "--metric", "val_loss")
