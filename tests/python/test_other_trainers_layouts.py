"""Folders laid out as other trainers and home-made scripts leave them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import cli, cli_json, names, refused

import tensorkeep as tk

LOSSES = {1: 0.9, 2: 0.2, 3: 0.6, 4: 0.3}


def state(value=0, size=1, **records):
    return {"model": {"w": np.full(size, value, "f4")}, **records}


def lay_out(files):
    """Writes texts and states under "run", each later than the one before."""
    for index, (name, content) in enumerate(files.items()):
        path = Path("run", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            tk.save(content, "saved.pt")
            os.rename("saved.pt", path)
        os.utime(path, (1e9 + index,) * 2)


def chosen(command, *options):
    return names(cli(command, "run", *options))


def doomed():
    return [Path(one["path"]).name for one in cli_json("prune", "run", "--keep-last", 1)["delete"]]


def mean(*options):
    cli("average", "run", *options, "-o", "mean.pt", "--force")
    return tk.load("mean.pt")["model"]["w"][0]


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


def test_only_best_and_last():
    results = "epoch,val/box_loss\n1,0.9\n2,0.2\n"
    lay_out({"weights/best.pt": state(epoch=-1), "weights/last.pt": state(epoch=-1), "results.csv": results})
    assert chosen("best") == ["best.pt"]
    assert chosen("latest") == ["last.pt"]
    assert doomed() == []


def test_the_trainers_best_stands_where_no_score_decides():
    lay_out({"best.pt": state(7), "net_1.pt": state(), "net_2.pt": state()})
    assert chosen("best") == ["best.pt"]
    assert mean("--best", 1) == 7
    cli("score", "run", 1, "wer=3")
    assert chosen("best") == ["net_1.pt"]


def test_validation_decides_rather_than_the_test_set():
    lay_out({f"net_{e}.pt": state(val_loss=loss, test_loss=1 / e) for e, loss in LOSSES.items()})
    assert chosen("best") == ["net_2.pt"]


def test_lightning_is_known_by_its_files():
    def saved(name, epoch):
        callback = {"monitor": "wer", "best_k_models": {f"/old/{name}": LOSSES[epoch]}}
        return state(epoch=epoch, callbacks={"ModelCheckpoint": callback}, **{"pytorch-lightning_version": "2.4"})

    files = {f"model-{epoch}-{loss}.ckpt": epoch for epoch, loss in LOSSES.items()}
    lay_out({f"lightning_logs/version_1/checkpoints/{name}": saved(name, epoch) for name, epoch in files.items()})
    lay_out({"lightning_logs/version_0/hparams.yaml": "{}"})
    assert chosen("best") == ["model-2-0.2.ckpt"]


@pytest.mark.parametrize(
    "log, head, line",
    [
        ("summary.csv", "epoch,eval_top1\n", "{0},{2}\n"),
        ("val_log.csv", "epoch,loss\n", "{0},{1}\n"),
        ("ckpt/log.txt", "", '{{"epoch": {0}, "test_loss": {1}}}\n'),
    ],
)
def test_logs_with_usual_names_are_found(log, head, line):
    lay_out({f"ckpt/epoch_{e}.pt": state(loss=1 / e) for e in LOSSES} | {"results.json": '{"wer": 3}'})
    lay_out({log: head + "".join(line.format(epoch, loss, 1 - loss) for epoch, loss in LOSSES.items())})
    assert chosen("best") == ["epoch_2.pt"]
    assert doomed() == ["epoch_1.pt", "epoch_3.pt"]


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
    lay_out({f"epoch_{e}/{part}.pt": state() for e in (1, 2) for part in ("encoder", "decoder")})
    lay_out({"epoch_3/encoder.pt": state(), "1/sample.png": "", "2/sample.png": ""})
    assert chosen("latest") == ["epoch_2"]
    assert doomed() == ["epoch_1"]


@pytest.mark.parametrize("folder, parts", [("{}", ["a.pt", "b.pt"]), ("ckpt_{}", ["epoch1.pt", "epoch2.pt"])])
def test_numbered_trainings_are_not_pruned_as_checkpoints(folder, parts):
    lay_out({f"{folder.format(number)}/{part}": state() for number in (1, 2) for part in parts})
    assert doomed() == []


def test_speechbrain():
    for epoch, loss in LOSSES.items():
        parts = {"model.ckpt": state(), "normalizer.ckpt": state(), "counter.ckpt": str(epoch)}
        parts["CKPT.yaml"] = f"# yamllint disable\nWER: {loss}\nend-of-epoch: true\nunixtime: 1700000000.5\n"
        lay_out({f"save/CKPT+2024-01-0{epoch}+10-0{5 - epoch}-00+00/{name}": part for name, part in parts.items()})
    assert chosen("best") == ["CKPT+2024-01-02+10-03-00+00"]
    assert chosen("latest") == ["CKPT+2024-01-04+10-01-00+00"]


def test_a_scored_orbax_run_can_be_pruned():
    lay_out({f"{step}/_CHECKPOINT_METADATA": "{}" for step in LOSSES})
    lay_out({"metrics.csv": "checkpoint,loss\n" + "".join(f"run/{step},{loss}\n" for step, loss in LOSSES.items())})
    assert doomed() == ["1", "3"]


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


@pytest.mark.parametrize("files", [["checkpoint-500/model.safetensors"], ["model.ckpt", "best.ckpt", "epoch=5.ckpt"]])
def test_numbered_trainings_are_not_pruned_as_if_they_were_saves(files):
    for number in (1, 2, 3):
        for name in files:
            tk.save(state(number), f"sweep/model_{number}/{name}")
    assert tk.Run("sweep").prune(keep_last=1) == []


def test_every_part_of_a_folder_is_verified():
    for epoch in (1, 2):
        for part in ("encoder", "decoder"):
            tk.save(state(np.nan if (epoch, part) == (1, "decoder") else 0), f"run/epoch_{epoch}/{part}.pt")
    assert [one["status"] for one in tk.verify("run").checkpoints] == ["not finite", "ok"]


def test_a_score_does_not_pass_to_other_shards_of_the_same_name():
    def write(value):
        weights = {name: np.float32([value]) for name in "ab"}
        tk.save(weights, "run/step-1/model.safetensors", shard_size=4, metadata={"padding": " " * 1000})

    write(1)
    tk.Run("run").score(1, wer=0.1)
    assert tk.Run("run").history()[0].metrics == {"wer": 0.1}
    write(2)
    assert tk.Run("run").history()[0].metrics == {}
