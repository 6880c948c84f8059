"""Ways in which a run of our own could lose its best checkpoint, or give a score to other weights."""

import contextlib
import signal
import subprocess

import lightning
import numpy as np
import pytest
import torch
from support import cli, python

import tensorkeep as tk


def weights(value):
    return {"model": {"w": np.full(3, value, np.float32)}}


def kept(run):
    return [entry.step for entry in run.history() if entry.state != "removed"]


@pytest.mark.filterwarnings("ignore")
def test_an_infinite_constant_does_not_cost_the_best():
    with tk.Run("run", keep_last=1, metric="loss") as run:
        for step, loss in enumerate([0.5, 0.1, 0.3, 0.4]):
            run.save(step, weights([step, np.inf, 0]), {"loss": loss})
    assert kept(run) == [1, 3] and run.best()[0].step == 1


@pytest.mark.parametrize("changed", [False, True])
def test_a_step_saved_again_keeps_its_score_only_with_its_weights(changed):
    with tk.Run("run") as run:
        run.save(1, weights(1), {"loss": 0.5})
        run.save(2, weights(2), {"loss": 0.1})
    with tk.Run("run") as run:
        run.save(2, weights(3 if changed else 2))
    assert run.latest().metrics == ({} if changed else {"loss": 0.1})


@pytest.mark.filterwarnings("ignore")
def test_a_restart_from_nothing_keeps_the_milestones_until_it_passes_them():
    with tk.Run("run", keep_every=10) as run:
        for step in (10, 20, 30):
            run.save(step, weights(step))
    with tk.Run("run", keep_every=10) as run:
        run.save(1, weights(1))
        run.wait()
        assert sorted(kept(run)) == [1, 10, 20, 30]
        run.save(20, weights(2))
    assert sorted(kept(run)) == [20, 30]


def test_a_metric_with_step_in_its_name_counts():
    with tk.Run("run", keep_last=1) as run:
        for step, loss in enumerate([0.5, 0.1, 0.3]):
            run.save(step, weights(step), {"step_loss": loss})
    assert kept(run) == [1, 2]


def test_a_checkpoint_whose_evaluation_failed_is_not_pruned():
    with tk.Run("run", keep_last=1, metric="wer") as run:
        run.save(1, weights(1))
        run.save(2, weights(2))
        run.wait()
        evaluate = "sh -c 'test -e tried && echo 0.5 || { touch tried; exit 1; }' {}"
        cli("watch", "run", "--exec", evaluate, "--metric", "wer", "--count", 2, status=2)
        run.save(3, weights(3))
    assert kept(run) == [1, 2, 3]


def test_a_schedule_by_steps_saves_the_scored_epochs():
    with tk.Checkpointer(tk.Run("run", metric="val_loss"), weights(0), every_steps=4) as saver:
        for loss in (0.3, 0.1, 0.2):
            for _ in range(5):
                saver.end_step()
            saver.end_epoch({"val_loss": loss})
    assert saver.run.best()[0].step == 10


@pytest.mark.parametrize(("ending", "saved"), [("plain", [4, 6]), ("exception", [4]), ("restore", [4])])
def test_the_last_step_is_saved_unless_the_state_is_no_longer_its_own(ending, saved):
    state = weights(0)
    with contextlib.suppress(KeyError), tk.Checkpointer("run", state, every_steps=4) as saver:
        for _ in range(6):
            saver.end_step()
        if ending == "restore":
            saver.run.restore(state, step=4)
        if ending == "exception":
            raise KeyError
    assert [entry.step for entry in saver.run.history()] == saved


def test_a_loop_that_counts_only_epochs_keeps_its_best():
    with tk.Checkpointer(tk.Run("run", metric="val_loss", keep_last=1), weights(0)) as saver:
        for loss in (3, 0.1, 7):
            saver.end_epoch({"val_loss": loss})
    assert [(entry.step, entry.metrics["val_loss"]) for entry in saver.run.best(2)] == [(2, 0.1), (3, 7)]


def test_a_misspelt_metric_is_reported_at_the_first_save():
    with pytest.warns(tk.TensorkeepWarning, match='did you mean "vall_loss"'), tk.Run("run", metric="val_loss") as run:
        run.save(1, weights(0), {"vall_loss": 1})


def test_a_state_that_cannot_be_saved_is_refused_before_the_training():
    with pytest.raises(TypeError, match="'data/source' is a object"):
        tk.Checkpointer("run", {**weights(0), "data": {"source": object()}}, every_minutes=60)


def test_resuming_in_mid_epoch_without_a_loader_warns():
    with tk.Checkpointer("run", weights(0), every_steps=1) as saver:
        saver.end_step()
    with pytest.warns(UserWarning, match="position in the data"):
        tk.Checkpointer("run", weights(0)).close()


def test_live_containers_are_restored_in_place():
    with tk.Run("run") as run:
        run.save(1, {**weights(1), "meta": {"epoch": 3, "seen": {1}}, "losses": [0.5], "two": {"a": [1], "b": [2]}})
    seen, losses, two = set(), [], {key: shared for shared in [[]] for key in "ab"}
    meta = {"epoch": 0, "seen": seen}
    run.restore({**weights(0), "meta": meta, "losses": losses, "two": two})
    assert (meta, seen, losses, two) == ({"epoch": 3, "seen": {1}}, {1}, [0.5], {"a": [1], "b": [2]})


def test_a_later_sigterm_ends_a_program_whose_loop_is_over():
    script = """
        import os, signal, time, numpy as np, tensorkeep as tk
        tk._signals._GRACE_SECONDS = 0.1
        tk.Checkpointer("run", {"w": np.ones(2)}).end_epoch()
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
    """
    assert subprocess.run(python(script), timeout=50).returncode == -signal.SIGTERM
    assert tk.Run("run").latest().step == 1


class Validated(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        self.log("rate", 1.0)
        return self.fc(batch).sum()

    def validation_step(self, batch):
        self.log("val_loss", float(self.global_step))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "scored"), [({"check_val_every_n_epoch": 2}, [6]), ({"val_check_interval": 2}, [2, 5, 8])]
)
def test_lightning_gives_a_score_only_to_the_step_that_earned_it(options, scored):
    callbacks = [tk.lightning.Checkpoint("run")]
    trainer = lightning.Trainer(max_epochs=3, logger=False, callbacks=callbacks, enable_progress_bar=False, **options)
    data = torch.utils.data.DataLoader(torch.ones(3, 2))
    trainer.fit(Validated(), data, data)
    scores = {entry.step: entry.metrics.get("val_loss") for entry in tk.Run("run").history()}
    assert {step: score for step, score in scores.items() if score} == {step: step for step in scored}
    assert tk.Run("run").latest().metrics["rate"] == 1
