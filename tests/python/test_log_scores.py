"""Matching the scores in a log to the saves of a run."""

from pathlib import Path

import pytest
from run_folders import EPOCHS, LOSSES, SCORES, TABLE, best, chosen, doomed, doubt, lay_out, left_by_prune, make, state


def test_the_log_is_found_from_inside_the_checkpoints_folder(monkeypatch):
    make(EPOCHS, "run/checkpoints")
    Path("run/metrics.csv").write_text(TABLE)
    monkeypatch.chdir("run/checkpoints")
    assert left_by_prune(folder=".") == ["epoch2.pt", "epoch4.pt"]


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
