"""Saves whose pieces have no index. test_real_trainers.py averages DeepSpeed's against its own answers."""

import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import load_file, save_file
from support import assert_same, cli, flip, refused, unpack_real_run

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def saved_by_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("dtensor_ranks.py")
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize("name", ["ranks", "local", "consolidated"])
def test_dtensors_join_in_every_placement(saved_by_ranks, name):
    cli("convert", saved_by_ranks / name, "model.pt", "--model-only")
    joined = {key: tensor.numpy() for key, tensor in torch.load("model.pt").items()}
    assert_same(dict(sorted(joined.items())), dict(sorted(load_file(saved_by_ranks / "whole.safetensors").items())))
    cli("verify", saved_by_ranks / name)


def test_a_run_of_the_hugging_face_writers_pieces(saved_by_ranks):
    for step in (1, 2):
        shutil.copytree(saved_by_ranks / "writer", f"run/step-{step}")
    assert "--like" in refused("average", "run", "--last", 2, "-o", "model/")
    cli("average", "run", "--last", 2, "--like", saved_by_ranks / "whole.safetensors", "-o", "model/")
    assert os.listdir("model") == ["model.safetensors"]
    assert_same(load_file("model/model.safetensors"), load_file(saved_by_ranks / "whole.safetensors"))
    os.remove("run/step-2/shard-00003-model-00001-of-00002.safetensors")
    assert cli("latest", "run").stdout == "run/step-1\n"
    cli("verify", "run/step-2", status=1)


def test_no_file_of_the_hugging_face_writer_is_lost_unnoticed(saved_by_ranks):
    shutil.copytree(saved_by_ranks / "writer", "save")
    files = sorted(Path("save").glob("shard-*"))
    assert len(files) == 12
    for file in files:
        file.rename("aside")
        assert file.name in refused("convert", "save", "model.safetensors")
        Path("aside").rename(file)


def test_the_hugging_face_writers_pieces_are_given_only_where_shapes_confirm_them(saved_by_ranks):
    shutil.copytree(saved_by_ranks / "writer", "save")
    like = saved_by_ranks / "whole.safetensors"
    whole = load_file(like)
    live = {name: np.zeros_like(array) for name, array in whole.items()}
    tk.restore(live, "save")
    assert_same(live, whole)
    assert "number of ranks" in refused("convert", "save", "model.pt")
    for use in (tk.load, lambda path: tk.save(tk.open(path), "x.pt"), lambda path: tk.Run("r").save(1, tk.open(path))):
        with pytest.raises(tk.Error, match="number of ranks"):
            use("save")


def test_the_hugging_face_writers_lost_last_rank_gives_no_short_tensor(saved_by_ranks):
    shutil.copytree(saved_by_ranks / "line_writer", "save")
    like = saved_by_ranks / "line.safetensors"
    cli("convert", "save", "model.safetensors", "--like", like)
    assert_same(load_file("model.safetensors"), load_file(like))
    os.remove("save/shard-00006-model-00001-of-00001.safetensors")
    assert "[10, 4] here, but [12, 4] there" in refused("convert", "save", "short.safetensors", "--like", like)
    refused("convert", "save", "short.safetensors")
    refused("show", "save", "fc.weight")
    with pytest.raises(tk.MismatchError):
        tk.restore({"fc.weight": np.zeros((12, 4), "f")}, "save")


def test_an_adapter_in_the_hugging_face_writers_pieces_does_not_shrink_its_base():
    base = {"fc.weight": np.ones((4, 4), "f"), "lm_head.weight": np.ones((8, 4), "f")}
    tk.save(base, "base.safetensors")
    shapes = {"fc.lora_A.weight": (2, 4), "fc.lora_B.weight": (4, 2), "lm_head.weight": (4, 4)}
    tensors = {f"base_model.model.{name}": np.ones(shape, "f") for name, shape in shapes.items()}
    places = json.dumps({name: {"saved_offsets": [0, 0]} for name in tensors})
    Path("lora").mkdir()
    save_file(tensors, "lora/shard-00001-model-00001-of-00001.safetensors", {"DCP_SHARDING_INFO": places})
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["fc"], "modules_to_save": ["lm_head"]}
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    assert "number of ranks" in refused("merge", "base.safetensors", "lora", "-o", "merged.safetensors")
    assert "number of ranks" in refused("average", "lora", "lora", "-o", "mean/")


def test_a_newest_save_without_the_hugging_face_writers_last_rank_is_unfinished(saved_by_ranks):
    for step in (1, 2):
        shutil.copytree(saved_by_ranks / "writer", f"run/step-{step}")
    for file in Path("run/step-2").glob("shard-00006-*"):
        file.unlink()
    done = cli("latest", "run")
    assert done.stdout == "run/step-1\n"
    assert "those of some ranks" in done.stderr


@pytest.mark.parametrize("pattern", ["ranks/model_rank{}.pt", "local/__{}.metadata", "local/__{}_0.distcp"])
def test_any_missing_rank_is_damage(saved_by_ranks, pattern):
    shutil.copytree(saved_by_ranks, ".", dirs_exist_ok=True)
    for rank in range(6):
        file = Path(pattern.format(rank))
        file.rename("aside")
        cli("verify", file.parent, status=1)
        refused("convert", file.parent, "model.safetensors")
        Path("aside").rename(file)


@pytest.mark.parametrize(
    ("save", "name"),
    [("parallel", "A_log"), ("local_parallel", "model/A_log"), ("submesh", "fc.weight"), ("uneven", "fc.weight")],
)
def test_pieces_that_nothing_says_how_to_join_are_refused_by_name(saved_by_ranks, save, name):
    message = refused("convert", saved_by_ranks / save, "model.safetensors")
    assert f'"{name}"' in message and "nothing says" in message


def test_running_statistics_are_rank_0s(saved_by_ranks):
    assert tk.open(saved_by_ranks / "local_parallel")["model/bn.running_mean"].numpy().tolist() == [0, 0, 0]


def test_ranks_files_side_by_side_in_a_run_are_joined(saved_by_ranks):
    Path("run").mkdir()
    for step, rank in itertools.product((100, 200), range(6)):
        shutil.copy(saved_by_ranks / f"ranks/model_rank{rank}.pt", f"run/step{step}_rank{rank}.pt")
    cli("average", "run", "--last", 2, "-o", "mean.safetensors")
    assert_same(load_file("mean.safetensors"), load_file(saved_by_ranks / "whole.safetensors"))


def test_one_ranks_dtensors_and_a_devices_tensors_are_plain():
    class OnDevice:
        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_cpu_tensor, (torch.ones(2), torch.float32, "xla:0", False)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        torch.save({"a": torch.distributed.tensor.distribute_tensor(torch.ones(2), mesh), "b": OnDevice()}, "one.pt")
    finally:
        torch.distributed.destroy_process_group()
    assert_same(tk.load("one.pt"), dict.fromkeys("ab", np.ones(2, "f")))


@pytest.mark.parametrize(
    "trainer", ["deepspeed_zero1", "deepspeed_zero3", "deepspeed_pipeline", "deepspeed_pipeline_tied"]
)
def test_any_missing_file_of_a_deepspeed_save_is_damage(trainer):
    expected = unpack_real_run(trainer)
    save = Path(expected["saves"][-1])
    for file in list(save.iterdir()):
        file.rename("aside")
        assert cli("latest", "run").stdout.strip() == expected["saves"][-2], file
        refused("convert", save, "model.safetensors")
        Path("aside").rename(file)


def test_a_zero_3_save_that_lost_both_files_of_its_last_rank_is_damaged():
    *_, before, save = unpack_real_run("deepspeed_zero3")["saves"]
    for kind in ("model", "optim"):
        max(Path(save).glob(f"*{kind}_states.pt")).unlink()
    assert cli("latest", "run").stdout.strip() == before
    assert "ranks saved it" in refused("convert", save, "model.safetensors")


def test_lightning_finds_a_deepspeed_saves_weights_where_it_looks():
    expected = unpack_real_run("deepspeed_lightning")
    save = expected["saves"][-1]
    cli("convert", save, "model.ckpt", "--dtype", "float32")
    weights = torch.load("model.ckpt", weights_only=False)["state_dict"]
    assert_same({name: one.numpy() for name, one in weights.items()}, tk.load(expected["model"][save]))


@pytest.mark.parametrize("trainer", ["deepspeed_zero1", "deepspeed_zero3"])
def test_an_optimizer_file_of_another_step_is_damage(trainer):
    *_, before, save = map(Path, unpack_real_run(trainer)["saves"])
    shutil.copy(max(before.glob("*optim_states.pt")), save)
    assert "not from the same save" in refused("convert", save, "model.safetensors")


def test_a_pipeline_without_zero_needs_each_layer_that_its_optimizer_has():
    layers = [torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)]
    optimizer = torch.optim.Adam(torch.nn.Sequential(*layers).parameters())
    torch.nn.Sequential(*layers)(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    Path("save").mkdir()
    torch.save({"module": None, "optimizer": optimizer.state_dict()}, "save/mp_rank_00_model_states.pt")
    for number, layer in enumerate(layers):
        torch.save(layer.state_dict(), f"save/layer_{number:02}-model_states.pt")
    cli("verify", "save")
    Path("save/layer_02-model_states.pt").unlink()
    assert "layer's file is missing" in cli("verify", "save", status=1).stdout


def test_a_second_name_of_a_zero_3_weight_gets_its_values():
    save = Path(unpack_real_run("deepspeed_zero3")["saves"][0])
    file = save / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    state = torch.load(file, weights_only=False)
    state["module"]["again.weight"] = state["module"]["hidden.weight"].detach()
    torch.save(state, file)
    weights = tk.open(save)
    assert weights["module/again.weight"].tobytes() == weights["module/hidden.weight"].tobytes() != b""


def test_a_ranks_missing_state_is_damage_where_the_names_count_the_ranks(saved_by_ranks):
    Path("save").mkdir()
    for rank in range(6):
        shutil.copy(saved_by_ranks / f"ranks/model_rank{rank}.pt", f"save/model_world_size_6_rank_{rank}.pt")
        torch.save({"state": {0: {"step": torch.ones(())}}}, f"save/optim_world_size_6_rank_{rank}.pt")
    cli("verify", "save")
    Path("save/optim_world_size_6_rank_1.pt").unlink()
    assert "only 5 of the 6" in cli("verify", "save", status=1).stdout
    cli("convert", "save", "model.safetensors")


def test_a_stage_without_its_optimizer_is_damage():
    save = Path(unpack_real_run("deepspeed_pipeline")["saves"][0])
    for file in save.glob("*mp_rank_01_optim_states.pt"):
        file.unlink()
    cli("verify", save, status=1)


def test_without_its_optimizer_a_zero_1_save_gives_the_trainings_weights():
    save = Path(unpack_real_run("deepspeed_zero1")["saves"][0])
    assert tk.open(save)["module/hidden.weight"].dtype == "float32"
    for file in save.glob("*optim_states.pt"):
        file.unlink()
    assert tk.open(save)["module/hidden.weight"].dtype == "bfloat16"


def test_tensor_parallel_ranks_are_refused():
    save = Path(unpack_real_run("deepspeed_zero2")["saves"][0])
    for file in list(save.iterdir()):
        shutil.copy(file, str(file).replace("mp_rank_00", "mp_rank_01"))
    assert "tensor-parallel" in refused("convert", save, "model.safetensors")
    for file in save.glob("*zero_pp_rank_1_*"):
        file.unlink()
    cli("verify", save, status=1)


def test_a_zero_3_save_beside_a_configuration_becomes_a_model_folder():
    expected = unpack_real_run("deepspeed_zero3")
    shutil.copytree(expected["saves"][0], "checkpoint-4/global_step4")
    Path("checkpoint-4/config.json").write_text("{}")
    for command in (["convert", "checkpoint-4", "one/"], ["average", "checkpoint-4", "checkpoint-4", "-o", "mean/"]):
        cli(*command, "--dtype", "float32")
        assert {file.name for file in Path(command[-1]).iterdir()} == {"config.json", "model.safetensors"}
        loaded, truth = tk.load(command[-1]), load_file(expected["model"][expected["saves"][0]])
        assert_same({name: loaded[name] for name in truth}, truth)


def training(value):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), value)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sizes": [value, 2], "step": int(value)}


def test_an_average_of_distributed_checkpoints_is_one():
    for step in (1, 3):
        dcp.save(training(float(step)), checkpoint_id=f"run/step-{step}")
    cli("average", "run", "--last", 2, "-o", "mean")
    dcp.load(loaded := training(9.0), checkpoint_id="mean")
    assert loaded["model"]["0.weight"].unique().tolist() == [2] and (loaded["sizes"], loaded["step"]) == ([3, 2], 3)
    assert loaded["optimizer"]["param_groups"][0]["lr"] == 3
    cli("average", "run", "--last", 2, "-o", "mean.pt")
    assert torch.load("mean.pt")["optimizer"]["param_groups"][0]["lr"] == 3


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_an_index_whose_records_are_shared(protocol):
    state = {"a": torch.rand(2, 3), "b": torch.rand(2, 3)}
    dcp.save(state, checkpoint_id="save")
    index = dcp.FileSystemReader("save").read_metadata()
    index.state_dict_metadata["b"].chunks = list(index.state_dict_metadata["a"].chunks)
    Path("save/.metadata").write_bytes(pickle.dumps(index, protocol))
    assert_same(tk.load("save"), state)


def test_pieces_that_look_alike_are_each_read_as_they_were_saved():
    rows = torch.rand(8, 2, 2)
    # Two alike, two transposed, two negated, and two in the second half of a larger storage.
    pieces = [row.clone() for row in rows[:2]] + [row.t().contiguous().t() for row in rows[2:4]]
    pieces += [(-row)._neg_view() for row in rows[4:6]] + [torch.stack([-row, row])[1] for row in rows[6:]]
    dcp.save({"w": rows.view(16, 2)}, checkpoint_id="save")
    index = dcp.FileSystemReader("save").read_metadata()
    (place,) = index.storage_data.values()
    index.storage_data, chunks = {}, []
    with open("save/__0_0.distcp", "wb") as file:
        for number, piece in enumerate(pieces):
            start, offset = torch.Size([2 * number, 0]), file.tell()
            torch.save(piece, stored := io.BytesIO())
            length = file.write(stored.getvalue())
            chunks.append(dcp.ChunkStorageMetadata(start, piece.shape))
            index.storage_data[dcp.metadata.MetadataIndex("w", start)] = replace(place, offset=offset, length=length)
    index.state_dict_metadata["w"].chunks = chunks
    Path("save/.metadata").write_bytes(pickle.dumps(index))
    dcp.load(loaded := {"w": torch.empty(16, 2)}, checkpoint_id="save")
    assert_same(tk.load("save"), loaded)
    flip("save/__0_0.distcp", Path("save/__0_0.distcp").read_bytes().index(rows[1].numpy().tobytes()))
    assert "checksum" in refused("convert", "save", "out.safetensors")


def test_any_checkpoint_is_written_as_a_distributed_one_over_another():
    torch.save(training(5.0), "last.pt")
    dcp.save(training(1.0), storage_writer=dcp.FileSystemWriter("out", thread_count=2))
    cli("convert", "last.pt", "out", "--to", "dcp", "--force")
    assert {file.name for file in Path("out").iterdir()} == {".metadata", "__0_0.distcp"}
    dcp.load(loaded := training(9.0), checkpoint_id="out")
    torch.testing.assert_close(loaded, training(5.0), rtol=0, atol=0)
    cli("verify", "out")
    cli("convert", "last.pt", "out/named.json", "--to", "dcp")
    assert Path("out/named.json/.metadata").exists()


def test_a_folder_from_zero_holds_the_model_without_its_wrapper():
    unpack_real_run("deepspeed_zero3")
    cli("average", "run", "--best", 2, "--model-only", "-o", "file.safetensors")
    Path("existing").mkdir()
    for folder in ("new/", "existing"):
        cli("average", "run", "--best", 2, "-o", folder)
        assert_same(load_file(Path(folder, "model.safetensors")), load_file("file.safetensors"))
