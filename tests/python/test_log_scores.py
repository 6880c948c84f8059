"""Matching the scores in a log to the saves of a run."""

from pathlib import Path

import pytest
from run_folders import EPOCHS, LOSSES, SCORES, TABLE, best, chosen, doomed, doubt, lay_out, left_by_prune, make, state
from support import cli, refused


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


@pytest.mark.parametrize("line", ["val_loss: {}", "Validation: loss: {}", "Test set: Average loss: {}"])
def test_a_score_on_a_line_of_its_own_is_of_the_epoch_before_it(line):
    log = "".join(f"epoch: {e} train_loss: {1 / e}\n{line.format(loss)}\n" for e, loss in LOSSES.items())
    lay_out({name: state() for name in EPOCHS} | {"logs/train.log": log})
    assert chosen("best") == ["epoch2.pt"]


def test_a_score_after_a_line_with_only_a_step_is_given_to_no_save():
    log = "".join(f"step: {100 * n} train_loss: {1 / n}\nval_loss: {loss}\n" for n, loss in LOSSES.items())
    lay_out({f"step{100 * n}.pt": state() for n in LOSSES} | {"train.log": log})
    assert "no step or epoch" in refused("prune", "run", "--keep-last", 1)


def test_the_best_that_is_evaluated_again_at_the_end_does_not_score_the_last_save():
    make([f"step{100 * n}.pt" for n in LOSSES])
    rows = [(100, 0.9), (200, 0.2), (300, 0.3), (400, 0.6), (400, 0.2)]
    log = "".join(f'{{"step": {step}, "eval_loss": {loss}}}\n' for step, loss in rows)
    assert best(log, "-n", 2) == ["step200.pt", "step300.pt"]


def test_lightnings_log_corrects_a_score_that_was_stored_before_validating():
    stale = {4: 0.0, 8: 0.9, 12: 0.2, 16: 0.6}
    make({f"step={step}-val_loss={loss:.2f}.ckpt": (0, step) for step, loss in stale.items()})
    Path("run/metrics.csv").write_text("epoch,step,val_loss\n0,3,0.9\n0,7,0.2\n0,11,0.6\n0,15,0.3\n")
    assert chosen("best") == ["step=8-val_loss=0.90.ckpt"]


def test_an_earlier_trainings_log_does_not_overrule_what_lightning_stored():
    make({f"step={4 * n}-val_loss={loss:.2f}.ckpt": (0, 4 * n) for n, loss in LOSSES.items()})
    Path("run/metrics.csv").write_text("epoch,step,val_loss\n0,3,0.8\n0,7,0.7\n0,11,0.5\n0,15,0.1\n")
    assert chosen("best") == ["step=8-val_loss=0.20.ckpt"]


@pytest.mark.parametrize(
    "summary", ["Best val_loss: 0.2", "Loaded best model, val_loss: 0.1999", "Done, val_loss: 0.1999"]
)
def test_a_summary_is_not_the_last_epochs_score(summary):
    make(EPOCHS)
    assert best("".join(f"epoch: {e} val_loss: {loss}\n" for e, loss in LOSSES.items()) + summary + "\n") == [
        "epoch2.pt"
    ]


def test_a_score_that_recurs_within_the_training_counts():
    make(EPOCHS[:3])
    accuracies = [0.5, 0.8, 0.95, 0.8, 0.7, 0.9]
    rows = [f"{place // 2 + 1},{100 * (place + 1)},{acc}\n" for place, acc in enumerate(accuracies)]
    assert best("epoch,step,val_acc\n" + "".join(rows)) == ["epoch3.pt"]


@pytest.mark.parametrize("numbers, epochs", [((1, 2, 3, 4), 4), ((2, 3, 4, 5), 6)])
def test_accelerates_own_names_count_from_zero_and_the_users_from_one(numbers, epochs):
    files = {"pytorch_model.bin": state(), "random_states_0.pkl": {"step": 0}}
    lay_out({f"checkpoints/checkpoint_{n}/{name}": content for n in numbers for name, content in files.items()})
    log = "epoch,val_loss\n" + "".join(f"{epoch},{0.1 if epoch == 3 else 1}\n" for epoch in range(1, epochs + 1))
    assert best(log) == ["checkpoint_3" if numbers[0] == 1 else "checkpoint_2"]


def log_of(form):
    return "".join(form.format(e=e, train=1 / e, val=loss, acc=100 - loss) + "\n" for e, loss in LOSSES.items())


@pytest.mark.parametrize("name", ["losses.csv", "slurm-1234.out", "train_20260101.log", "logs/run_a.log"])
def test_a_log_of_any_name_beats_a_stored_training_loss(name):
    log = TABLE if name.endswith(".csv") else log_of("Epoch {e} val_loss={val}")
    lay_out({f"epoch{e}.pt": state(loss=1 / e) for e in LOSSES} | {name: log, "labels.csv": "id,label\n1,2,3\n"})
    assert chosen("best") == ["epoch2.pt"]


def test_the_logs_of_two_trainings_are_not_taken_for_one():
    logs = {"fold1.csv": TABLE, "fold2.csv": "epoch,val_loss\n1,0.8\n2,0.7\n3,0.1\n4,0.5\n"}
    lay_out({name: state() for name in EPOCHS} | logs)
    assert "--training" in refused("prune", "run", "--keep-last", 1)


@pytest.mark.parametrize(
    "form",
    [
        "EPOCH {e}:\n  batch 1000 loss: {train}\nLOSS train {train:.2f} valid {val}",
        "Epoch: 0{e} | Epoch Time: 0m 3s\n\tTrain Loss: {train}\n\t Val. Loss: {val}",
        "Epoch {e}: loss (train) = {train}, loss (val) = {val}",
        "Epoch: [{e}][ 1/100]\tLoss {train}\nTest: [ 1/10]\tAcc@1 7{e}.00 (7{e}.00)\n *   Acc@1 {acc}",
        "Epoch {e} | Val Loss: {val}\nSaving checkpoint",
        "epoch {e}: train loss {train}, val loss {val}\nsaving checkpoint to out",
        "Epoch {e} val_loss {val} best_val_loss 0.2",
    ],
)
def test_what_common_loops_print(form):
    lay_out({name: state() for name in EPOCHS} | {"train.log": log_of(form)})
    assert chosen("best") == ["epoch2.pt"]


@pytest.mark.parametrize(
    "form, cause",
    [
        ("Validation loss: {val}\nEpoch {e} finished, train loss: {train}", "before any epoch"),
        ("Epoch {e} train loss: {train}\nthe validation loss came to {val}", "not in a form"),
    ],
)
def test_validation_scores_that_cannot_be_placed_stop_prune(form, cause):
    lay_out({name: state() for name in EPOCHS} | {"train.log": log_of(form)})
    assert cause in refused("prune", "run", "--keep-last", 1)


@pytest.mark.parametrize(("baseline", "closing"), [("", ""), ("0,9\n", ""), ("", "105,2\n")])
def test_scores_from_one_step_before_each_save_are_asked_about(baseline, closing):
    make(["step_0.pt", "step_75.pt", "step_90.pt", "step_105.pt"])
    Path("run/metrics.csv").write_text(f"step,val_loss\n{baseline}59,4\n74,3\n89,1\n104,2\n{closing}")
    assert "as at 74 for step_75.pt" in refused("best", "run")
    assert "one step before" in refused("prune", "run", "--keep-best", 1)
    assert cli("best", "run", "--epoch-offset", 1).stdout.split() == ["run/step_90.pt"]


def test_a_score_at_every_step_needs_no_question_though_the_newest_is_yet_to_come():
    make(["step_75.pt", "step_90.pt", "step_105.pt"])
    Path("run/metrics.csv").write_text("step,val_loss\n" + "".join(f"{i},{abs(i - 90)}\n" for i in range(105)))
    assert cli("best", "run").stdout.split() == ["run/step_90.pt"]
