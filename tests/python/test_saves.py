"""The parts and the files of one save."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from run_folders import chosen, lay_out, left_by_prune, mean, state
from support import cli, cli_json, refused, truncate, unpack_real_run

import tensorkeep as tk


@pytest.mark.parametrize(
    ("folder", "weights", "others"),
    [
        ("checkpoint-{}", "unet/diffusion_pytorch_model.safetensors", ["optimizer.bin"]),
        ("iter_0000{}", "mp_rank_00/model_optim_rng.pt", []),
        ("step-{}", "model.ckpt", ["counter.ckpt", "brain.ckpt"]),
    ],
)
def test_the_model_is_found_among_the_parts_of_a_folder(folder, weights, others):
    for step in (100, 300):
        for name in (weights, *others):
            tk.save({"fc.weight": np.float32([step if name == weights else 0])}, f"run/{folder.format(step)}/{name}")
    assert tk.average("run", last=2)["fc.weight"].numpy() == 200
    assert tk.verify("run")


def test_every_part_of_a_folder_is_verified():
    for epoch in (1, 2):
        for part in ("encoder", "decoder"):
            tk.save(state(np.nan if (epoch, part) == (1, "decoder") else 0), f"run/epoch_{epoch}/{part}.pt")
    assert [one["status"] for one in tk.verify("run").checkpoints] == ["not finite", "ok"]


def kinds_in(path):
    return {file["name"]: file["kind"] for file in tk.info(path).save["files"]}


def test_content_says_what_a_file_is_where_its_name_does_not():
    lay_out({"step_1/net.pt": state(), "step_1/data.pt": {"position": 7}, "step_1/lm.bin": "\0\1 no tensors"})
    lay_out({"step_1/vocab.txt": "a", "step_1/.env": "TOKEN=1"})
    expected = {"net.pt": "model", "data.pt": "state", "lm.bin": "unknown", "vocab.txt": "side", ".env": "unknown"}
    assert kinds_in("run/step_1") == expected
    done = cli("convert", "run", "out/", "--to", "safetensors")
    assert sorted(os.listdir("out")) == ["lm.bin", "model.safetensors", "vocab.txt"]
    assert '"data.pt"' in done.stderr and '".env"' in done.stderr
    assert tk.verify("run").checkpoints[0]["unjudged_files"] == [".env", "lm.bin", "vocab.txt"]


def test_info_on_a_run_says_why():
    unpack_real_run("diffusers")
    run = tk.info("run").run
    assert (run["trainer"], run["evidence"], run["saves"]) == ("Accelerate", "checked", 4)
    parts = tk.info("run/checkpoint-8").save["parts"]
    assert [(part["name"], part["moving_average"]) for part in parts] == [("unet", False), ("unet_ema", True)]
    shown = cli("info", "run/checkpoint-8").stdout
    assert "unet_ema (moving average)" in shown and "state  optimizer.bin" in shown


@pytest.mark.filterwarnings("ignore")
def test_one_file_gets_the_model_rather_than_its_moving_average_and_otherwise_asks():
    for step in (1, 2):
        lay_out({f"step_{step}/{part}.pt": state(value * step) for part, value in {"net": 2, "net_ema": 20}.items()})
    assert mean("--last", 2) == 3
    cli("average", "run", "--last", 2, "--part", "net_ema", "-o", "ema.pt")
    assert tk.load("ema.pt")["w"] == 30
    assert tk.load("run", part="net_ema")["w"] == 40
    assert cli("diff", "run/step_2", "run/step_2/net_ema.pt", "--part", "net", status=1)
    lay_out({f"step_{step}/critic.pt": state() for step in (1, 2)})
    assert '"critic", "net", "net_ema"' in refused("average", "run", "--last", 2, "-o", "other.pt")
    assert "no part" in refused("ls", "run", "--part", "ema")


def test_pieces_are_not_exported_as_if_they_were_the_model():
    lay_out({f"iter_1/mp_rank_0{rank}/model_optim_rng.pt": state() for rank in (0, 1)})
    lay_out({f"llama/consolidated.0{rank}.pth": state() for rank in (0, 1)})
    for path in ("run/iter_1", "run/llama", "run/llama/consolidated.00.pth"):
        assert "shard" in refused("convert", path, "model.safetensors")
    cli("convert", "run/llama/consolidated.00.pth", "consolidated.00.safetensors")


def test_verify_reads_each_piece_of_a_sharded_save():
    unpack_real_run("deepspeed_zero3")
    piece = "run/global_step20/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    truncate(piece, 1000)
    assert piece in cli("verify", "run", status=1).stdout
    assert chosen("latest") == ["global_step16"]


def test_weights_of_shape_zero_are_a_problem():
    lay_out({f"epoch{e}.pt": {"fc.weight": np.ones(size, "f4")} for e, size in {1: 4, 2: 4, 3: 0}.items()})
    assert [one["status"] for one in tk.verify("run").checkpoints] == ["ok", "ok", "empty weights"]
    assert left_by_prune() == ["epoch2.pt", "epoch3.pt"]


def test_a_save_that_we_cannot_read_is_not_damaged_and_nothing_falls_back():
    lay_out({"epoch1.pt": state(), "epoch2.pt": state(), "epoch3.pt": "version https://git-lfs.github.com/spec/v1\n"})
    assert cli_json("latest", "run")["state"] == "unreadable"
    with pytest.raises(tk.Error, match="LFS") as raised:
        tk.Run("run").restore(state())
    assert not isinstance(raised.value, tk.DamagedError)
    assert "not checked" in cli("verify", "run", status=2).stdout
    assert left_by_prune() == ["epoch2.pt", "epoch3.pt"]


def test_a_moving_average_in_a_file_of_its_own_gets_its_models_buffers():
    def network():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    model, average = network(), network()
    model(torch.randn(8, 4))
    parameters = {name: one.detach() for name, one in average.named_parameters()}
    for step in (1, 2):
        Path(f"run/step_{step}").mkdir(parents=True)
        torch.save({"state_dict": model.state_dict()}, f"run/step_{step}/net.pt")
        torch.save(network().state_dict(), f"run/step_{step}/critic.pt")
        torch.save(parameters, f"run/step_{step}/net_ema.pt")
    cli("convert", "run", "--part", "net_ema", "-o", "last.pt")
    cli("average", "run", "--last", 2, "--part", "net_ema", "-o", "mean.pt")
    for output in ("last.pt", "mean.pt"):
        (loaded := network()).load_state_dict(torch.load(output))
        torch.testing.assert_close(loaded.state_dict(), model.state_dict() | parameters)
    cli("convert", "run", "-o", "all/")
    assert torch.load("all/net_ema.pt").keys() == parameters.keys()


@pytest.mark.parametrize("is_nameless", [False, True])
def test_a_moving_average_in_a_file_of_its_own_gets_its_models_names(is_nameless):
    def network():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    average = torch.optim.swa_utils.AveragedModel(network())
    nameless = {"decay": 0.9, "num_updates": 1, "shadow_params": [one.detach() for one in average.parameters()]}
    for step in (1, 2):
        Path(f"run/step_{step}").mkdir(parents=True)
        torch.save(network().state_dict(), f"run/step_{step}/model.pt")
        torch.save(nameless if is_nameless else average.state_dict(), f"run/step_{step}/ema.pt")
    cli("convert", "run", "--part", "ema", "-o", "last.pt")
    cli("average", "run", "--last", 2, "--part", "ema", "-o", "mean.pt")
    for output in ("last.pt", "mean.pt"):
        torch.testing.assert_close(torch.load(output), average.module.state_dict())


def test_a_whole_training_state_gets_no_name_that_from_pretrained_would_take():
    Path("run").mkdir()
    for step in (1, 2):
        torch.save({"state_dict": torch.nn.Linear(2, 2).state_dict(), "global_step": step}, f"run/step={step}.ckpt")
    cli("average", "run", "--last", 2, "-o", "whole/")
    cli("average", "run", "--last", 2, "--model-only", "-o", "alone/")
    assert (os.listdir("whole"), os.listdir("alone")) == (["model.ckpt"], ["pytorch_model.bin"])


def test_a_moving_averages_file_may_hold_the_model_that_it_follows():
    def weights(prefix, value):
        return {f"{prefix}fc.weight": torch.full((3, 4), value), f"{prefix}fc.bias": torch.full((3,), value)}

    for step in (1, 2):
        Path(f"run/step_{step}").mkdir(parents=True)
        torch.save(weights("", 1.0), f"run/step_{step}/model.pt")
        counters = {"initted": torch.tensor(True), "step": torch.tensor(step)}
        torch.save(counters | weights("online_model.", 1.0) | weights("ema_model.", 2.0), f"run/step_{step}/ema.pt")
    cli("convert", "run", "--part", "ema", "-o", "last.pt")
    cli("average", "run", "--last", 2, "--part", "ema", "-o", "mean.pt")
    for output in ("last.pt", "mean.pt"):
        torch.testing.assert_close(torch.load(output), weights("", 2.0))


def test_a_list_of_parameters_is_not_paired_with_names_that_a_file_has_sorted():
    model = {f"{name}_proj.weight": torch.full((2, 2), float(number)) for number, name in enumerate("qkvo")}
    Path("save").mkdir()
    safetensors.torch.save_file(model, "save/model.safetensors")
    torch.save({"decay": 0.9, "shadow_params": list(model.values())}, "save/ema.pt")
    assert "without names" in refused("convert", "save", "--part", "ema", "-o", "ema.pt")
