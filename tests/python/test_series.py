"""Which names in a folder are the saves of a run, and in what order."""

from pathlib import Path

import numpy as np
import pytest
from run_folders import EPOCHS, LOSSES, chosen, doomed, lay_out, left_by_prune, make, mean, state
from support import cli, cli_json, names, refused

import tensorkeep as tk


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
    assert left_by_prune("--keep-best", 0, "--pattern", ".") == files[-1:]


def test_dates_with_the_year_last_are_refused():
    make(["model_31-12-2024.pt", "model_01-01-2025.pt"])
    assert "order of dates" in refused("prune", "run", "--keep-last", 1, "--apply")


def test_a_counter_that_rises_throughout_is_the_step():
    make(["ckpt_1_500.pt", "ckpt_1_1000.pt", "ckpt_2_1500.pt"])
    assert [one["step"] for one in cli_json("history", "run")["checkpoints"]] == [500, 1000, 1500]


@pytest.mark.parametrize(
    "files",
    [
        ["lora_rank8_step1.pt", "lora_rank8_step2.pt", "lora_rank16_step1.pt", "lora_rank16_step2.pt"],
        ["epoch1_alpha1.pt", "epoch1_alpha4.pt", "epoch2_alpha1.pt", "epoch2_alpha4.pt"],
        ["fold0_epoch1.pt", "fold0_epoch2.pt", "fold1_epoch1.pt", "fold1_epoch2.pt"],
        ["step100_gpu0.pt", "step100_gpu1.pt", "step200_gpu0.pt", "step200_gpu1.pt"],
        ["run1_epoch1.pt", "run1_epoch2.pt", "run2_epoch1.pt"],
        ["model_bs32.pt", "model_bs64.pt"],
        ["G_100.pt", "D_100.pt", "G_200.pt", "D_200.pt", "checkpoint_last.pt"],
        {"epoch=0-step=10.ckpt": (0, 10), "epoch=0-step=10-EMA.ckpt": (0, 10), "epoch=1-step=20.ckpt": (1, 20)},
        {"asr_ema-epoch=0.ckpt": (0, 10), "asr_ema-epoch=0-EMA.ckpt": (0, 10), "asr_ema-epoch=1.ckpt": (1, 20)},
        ["model_seed1.pt", "model_seed2.pt"],
        ["model_lr0.1.pt", "model_lr0.01.pt", "model_lr1e-4.pt"],
        ["epoch1_lr0.1.pt", "epoch2_lr0.1.pt", "epoch1_lr0.01.pt", "epoch2_lr0.01.pt"],
        {"fold=0-epoch=1.ckpt": (1, 20), "fold=1-epoch=0.ckpt": (0, 10)},
    ],
)
def test_folds_seeds_and_settings_are_series_of_their_own(files):
    make(files)
    assert "several series" in refused("prune", "run", "--keep-last", 1, "--apply")


def test_a_count_that_starts_again_on_another_date_is_another_training():
    make(["20240101_epoch8.pt", "20240101_epoch9.pt", "20240301_epoch1.pt"])
    assert "several trainings" in refused("prune", "run", "--keep-last", 1, "--apply")
    assert names(cli("latest", "run", "--pattern", "202403")) == ["20240301_epoch1.pt"]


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


def test_a_number_in_a_models_name_is_no_step():
    make(["resnet50.pth", "best_epoch3.pt", "best_epoch7.pt"])
    assert names(cli("latest", "run")) == ["best_epoch7.pt"]
    make(["resnet50.pth"], "pretrained")
    assert cli("latest", "pretrained", status=1).stdout == ""
    make(["resnet50_11.pth"], "pruned")
    assert names(cli("latest", "pruned")) == ["resnet50_11.pth"]


@pytest.mark.parametrize("name", ["last.pt", "model_final.pth"])
def test_a_newer_file_without_a_number_is_pointed_out(name):
    make([*EPOCHS, name])
    assert f"{name} is newer than epoch4.pt" in cli("latest", "run").stderr


def test_a_save_with_several_names_counts_once():
    saves = {"2": (600, 0.5), "_3_900": (900, 0.2), "3": (900, 0.2), "_best": (900, 0.2), "_last": (900, 0.2)}
    lay_out(
        {
            f"checkpoint{name}.pt": state(
                updates, optimizer_history=[{"num_updates": updates}], extra_state={"val_loss": loss}
            )
            for name, (updates, loss) in saves.items()
        }
    )
    assert mean("--last", 2) == mean("--best", 2) == 750
    assert "only 2 complete" in refused("average", "run", "--last", 3, "-o", "three.pt")
    Path("run/checkpoint3.pt").write_bytes(b"")
    assert mean("--last", 2) == 750


def test_numbers_that_go_with_other_shapes_name_models():
    lay_out({f"model_{width}.pt": state(size=width) for width in (128, 256)})
    assert cli("latest", "run", status=1).stdout == ""
    assert chosen("latest", "--pattern", "model") == ["model_256.pt"]


def test_a_recorded_epoch_outweighs_a_published_name():
    lay_out({"resnet-50.pth": state(epoch=49)})
    assert chosen("latest") == ["resnet-50.pth"]


def test_best_and_last_take_their_place_by_the_epoch_they_record():
    files = {"epoch_1.pt": 1, "best.pt": 2, "epoch_3.pt": 3, "last.pt": 4}
    lay_out({name: state(epoch, epoch=epoch - 1, val_loss=LOSSES[epoch]) for name, epoch in files.items()})
    assert [one["step"] for one in cli_json("history", "run")["checkpoints"]] == [1, 2, 3, 4]
    assert chosen("best", "-n", 2) == ["best.pt", "last.pt"]
    assert chosen("latest") == ["last.pt"]
    assert doomed() == ["epoch_1.pt"]


@pytest.mark.parametrize("epoch", [2, 9], ids=["a copy", "of an earlier training"])
def test_a_last_file_need_not_be_a_further_save(epoch):
    lay_out({"last.pt": state(epoch, epoch=epoch)} | {f"net_{e}.pt": state(e, epoch=e) for e in (1, 2)})
    assert mean("--last", 2) == 1.5


@pytest.mark.parametrize(
    "folder, part, tracker",
    [
        ("iter_000{}", "mp_rank_00/model_optim_rng.pt", {"latest_checkpointed_iteration.txt": "2\n"}),
        ("global_step{}", "mp_rank_00_model_states.pt", {"latest": "global_step2"}),
    ],
)
def test_a_tracker_file_names_the_latest(folder, part, tracker):
    lay_out({f"{folder.format(step)}/{part}": state() for step in (1, 2, 3)} | tracker)
    assert chosen("latest") == [folder.format(2)]
    assert doomed() == [folder.format(1)]


def test_a_folder_that_lacks_a_part_is_unfinished():
    whole = {f"epoch_{e}/{part}.pt": state() for e in (1, 2) for part in ("encoder", "decoder")}
    lay_out(whole | {"epoch_3/encoder.pt": state(), "1/sample.png": "", "2/sample.png": ""})
    assert chosen("latest") == ["epoch_2"]
    assert doomed() == ["epoch_1"]


def test_a_setting_in_the_name_does_not_make_a_model_training_state():
    lay_out({f"resnet_optim-sgd_epoch{epoch}.pt": state(epoch) for epoch in (1, 2, 3)})
    assert chosen("latest") == ["resnet_optim-sgd_epoch3.pt"]
    assert mean("--last", 2) == 2.5


def test_a_training_may_go_on_with_fewer_ranks():
    ranks = {100: 4, 200: 4, 300: 2}
    lay_out({f"step_{s}/model_world_size_{n}_rank_{r}.pt": state() for s, n in ranks.items() for r in range(n)})
    assert chosen("latest") == ["step_300"]


def test_parts_with_sizes_in_their_names_are_no_run_of_their_own():
    lay_out({f"epoch_{epoch}/head_{size}.pt": state(size=size) for epoch in (1, 2) for size in (256, 512)})
    assert chosen("latest") == ["epoch_2"]


def test_data_beside_the_saves_is_not_verified_as_a_model():
    lay_out({name: state() for name in EPOCHS} | {"best_params.pkl": "no tensors"})
    np.save("run/final_predictions.npy", np.array([np.nan]))
    assert len(cli_json("verify", "run")["checkpoints"]) == len(EPOCHS)


def test_last_follows_a_series_of_bests():
    lay_out({f"best_epoch{epoch}.pt": state(epoch=epoch) for epoch in (1, 2, 3)} | {"last.pt": state(epoch=6)})
    assert chosen("latest") == ["last.pt"]


def test_numbers_that_may_be_ranks_of_experts_are_not_pruned():
    make([f"model_ep{rank}.pt" for rank in (0, 1, 2)])
    assert "--pattern" in refused("prune", "run", "--keep-last", 1)


def test_a_lightning_logger_of_any_name():
    make({"epoch=0-step=4.ckpt": (0, 4), "epoch=1-step=8.ckpt": (1, 8)}, "run/mine/version_0/checkpoints")
    assert chosen("latest") == ["epoch=1-step=8.ckpt"]


def test_a_folder_output_keeps_the_name_that_the_users_script_loads():
    lay_out({f"epoch_{epoch}/model.pt": state(epoch) for epoch in (1, 2)})
    cli("average", "run", "--last", 2, "-o", "mean/")
    assert tk.load("mean/model.pt")["model"]["w"] == 1.5
