"""Which save is the best, by the scores that trainers store and that users add."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from run_folders import LOSSES, chosen, doomed, lay_out, left_by_prune, make, mean, state
from support import cli, names, refused

import tensorkeep as tk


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


def test_one_lightning_callback_does_not_hide_another():
    scored = {f"epoch={e}-val_loss={loss}.ckpt": (e, 10 * e + 10) for e, loss in enumerate([0.5, 0.2, 0.4])}
    make(scored | {"epoch=1-step=20.ckpt": (1, 20)})
    assert names(cli("best", "run")) == ["epoch=1-val_loss=0.2.ckpt"]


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


def test_speechbrain():
    for epoch, loss in LOSSES.items():
        parts = {"model.ckpt": state(), "normalizer.ckpt": state(), "counter.ckpt": str(epoch)}
        parts["CKPT.yaml"] = f"# yamllint disable\nWER: {loss}\nend-of-epoch: true\nunixtime: 1700000000.5\n"
        lay_out({f"save/CKPT+2024-01-0{epoch}+10-0{5 - epoch}-00+00/{name}": part for name, part in parts.items()})
    assert chosen("best") == ["CKPT+2024-01-02+10-03-00+00"]
    assert chosen("latest") == ["CKPT+2024-01-04+10-01-00+00"]


def test_a_score_does_not_pass_to_other_shards_of_the_same_name():
    def write(value):
        weights = {name: np.float32([value]) for name in "ab"}
        tk.save(weights, "run/step-1/model.safetensors", shard_size=4, metadata={"padding": " " * 1000})

    write(1)
    tk.Run("run").score(1, wer=0.1)
    assert tk.Run("run").history()[0].metrics == {"wer": 0.1}
    write(2)
    assert tk.Run("run").history()[0].metrics == {}


@pytest.mark.parametrize("metric, best, asks", [("eval_wer", 0.9, True), ("eval_wer", 0.2, False)])
def test_a_trainers_best_that_goes_against_the_metrics_name_is_questioned(metric, best, asks):
    for step in LOSSES:
        history = [{"step": s, metric: LOSSES[s]} for s in range(1, step + 1)]
        record = json.dumps({"log_history": history, "best_metric": best})
        lay_out({f"checkpoint-{step}/pytorch_model.bin": state(), f"checkpoint-{step}/trainer_state.json": record})
    assert ("--min or --max" in cli("best", "run", status=2 if asks else 0).stderr) == asks
    assert chosen("best", "--min") == ["checkpoint-2"]
    assert doomed() == (["checkpoint-3"] if asks else ["checkpoint-1", "checkpoint-3"])


def test_scores_and_pins_that_the_first_release_recorded_still_hold():
    shutil.copytree(Path(__file__).parents[1] / "data/annotated-v1", "run")
    history = {Path(one.path).name: one for one in tk.Run("run").history()}
    assert {name: one.metrics["wer"] for name, one in history.items()} == {"step_1": 1, "step_2": 2, "step_3": 3}
    assert [name for name, one in history.items() if one.pinned] == ["step_2"]


@pytest.mark.parametrize(
    "save, scores, form",
    [
        ("epoch_{}/model.pt", "epoch_{}/metrics.json", '{{"val_loss": {}}}'),
        ("epoch_{}.pt", "epoch_{}.json", '{{"metrics": {{"val_loss": {}}}}}'),
        ("epoch_{}.pt", "epoch_{}.yaml", "ctc_loss: 0.3\ncv_loss: {}\n"),
    ],
)
def test_scores_in_a_small_file_beside_the_weights(save, scores, form):
    for epoch, loss in LOSSES.items():
        lay_out({save.format(epoch): state(), scores.format(epoch): form.format(loss)})
    assert chosen("best") == [save.format(2).split("/")[0]]


def test_losses_that_were_negated_for_ignite():
    make([f"checkpoint_{epoch}_val_loss={-loss}.pt" for epoch, loss in LOSSES.items()])
    assert "--max" in refused("best", "run")
    assert chosen("best", "--max") == ["checkpoint_2_val_loss=-0.2.pt"]


@pytest.mark.parametrize(
    "stored",
    [
        lambda losses: {"val_metrics": {"loss": losses[-1]}},
        lambda losses: {"metrics": {"val": {"loss": losses[-1]}, "train": {"loss": 0.0}}},
        lambda losses: {"val_losses": losses},
        lambda losses: {"history": {"val_loss": losses}},
        lambda losses: {"best_val_loss": losses[-1]},
        lambda losses: {"best_val_loss": min(losses)},
    ],
)
def test_a_stored_validation_score_beats_the_training_loss(stored):
    losses = list(LOSSES.values())
    lay_out({f"epoch{e}.pt": state(loss=1 / e, **stored(losses[:e])) for e in LOSSES})
    assert chosen("best") == ["epoch2.pt"]
    assert "epoch2.pt" not in doomed()


@pytest.mark.parametrize(
    "name",
    [
        lambda e, loss: f"epoch{e}_valloss{loss:.2f}".replace(".", "_"),
        lambda e, loss: f"epoch{e}_{loss:.2f}valloss_{90 + e:.1f}trainacc",
        lambda e, loss: f"net_e{e:03}_valacc{100 - loss:.1f}",
        lambda e, loss: f"epoch={e}-val_loss={loss - 1:.2f}",
    ],
)
def test_scores_in_names_as_people_spell_them(name):
    files = [name(epoch, loss) + ".pt" for epoch, loss in LOSSES.items()]
    make(files)
    assert chosen("best") == [files[1]]
    assert doomed() == [files[0], files[2]]
