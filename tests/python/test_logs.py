"""Scores from logs and trackers: where they are found, whose they are, and how long they may be."""

import gzip
import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import trackers
from support import COMMAND, cli, cli_json, flip, names, refused, snapshot, truncate

import tensorkeep as tk

LOSSES = {100: 0.9, 200: 0.2, 300: 0.5}
RIVAL_LOSSES = {100: 0.1, 200: 0.8, 300: 0.7}
TABLE = "step,val_loss\n" + "".join(f"{step},{loss}\n" for step, loss in LOSSES.items())


def make_saves(folder="run", name="step_{}.safetensors", numbers=LOSSES):
    for number in numbers:
        tk.save({"w": np.full(2, number, "f4")}, f"{folder}/{name.format(number)}")


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


def ranking(*arguments):
    """The steps from best to worst, with their scores."""
    return [(one["step"], one["score"]) for one in cli_json("best", *arguments, "-n", 9)["checkpoints"]]


def ranked(losses):
    return sorted(losses.items(), key=lambda item: item[1])


def write_events(folder, scalars):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = Path(folder, "events.out.tfevents.1.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for name, step, value in scalars:
            event = Event(step=step)
            if isinstance(value, bytes):
                event.summary.value.add(tag=name).image.encoded_image_string = value
            else:
                event.summary.value.add(tag=name, simple_value=value)
            RecordWriter(file).write(event.SerializeToString())
    return path


def triples(losses):
    return [("val/loss", step, loss) for step, loss in losses.items()]


@pytest.fixture(params=["mlruns", "mlflow.db", "wandb"])
def store(request):
    """The name of a store in "run", and a function that adds a run to it."""
    path = f"run/{request.param}"
    make_saves("run/checkpoints")

    def add_run(run_id, losses, params=None):
        if request.param == "mlruns":
            trackers.add_file_store_run(path, run_id, triples(losses), params)
        elif request.param == "mlflow.db":
            trackers.add_database_run(database, run_id, triples(losses), params)
        else:
            rows = [{"global_step": step, "val": {"loss": loss}} for step, loss in losses.items()]
            trackers.add_wandb_run(path, run_id, rows, params)

    with closing(trackers.mlflow_database(path if request.param == "mlflow.db" else ":memory:")) as database:
        yield path, add_run


def test_a_trackers_only_run_is_found_or_named(store):
    path, add_run = store
    add_run("a", LOSSES)
    add_run("without_scores", {})
    for arguments in (["run"], ["run/checkpoints"], ["run", "--log", path]):
        assert ranking(*arguments) == ranked(LOSSES)


def test_a_setting_tells_which_run_wrote_the_folder(store):
    _, add_run = store
    add_run("a", RIVAL_LOSSES, {"output_dir": "/old/other/checkpoints", "resume_dir": "run/checkpoints"})
    add_run("b", LOSSES, {"output_dir": "/old/run/checkpoints"})
    assert ranking("run") == ranked(LOSSES)


def test_runs_that_cannot_be_told_apart_are_asked_about_and_stop_pruning(store):
    path, add_run = store
    add_run("a", RIVAL_LOSSES)
    add_run("b", LOSSES)
    assert "--training 1 (a) or --training 2 (b)" in refused("best", "run", "--log", path)
    assert "2 runs" in refused("prune", "run", "--keep-last", 1, "--apply")
    assert ranking("run", "--training", 2) == ranked(LOSSES)
    assert "no training 3" in refused("best", "run", "--log", path, "--training", 3)


def test_a_run_that_saved_elsewhere_is_taken_only_when_named(store):
    path, add_run = store
    add_run("a", LOSSES, {"output_dir": "elsewhere"})
    assert 'saved to "elsewhere"' in refused("prune", "run", "--keep-last", 1, "--apply")
    assert ranking("run", "--log", path) == ranked(LOSSES)


def test_folders_that_share_a_store_each_get_their_own_run():
    for name, losses in (("a", LOSSES), ("b", RIVAL_LOSSES)):
        make_saves(f"checkpoints-{name}")
        trackers.add_file_store_run("mlruns", name, triples(losses), {"output_dir": f"checkpoints-{name}"})
    trackers.add_file_store_run("mlruns", "c", triples(RIVAL_LOSSES), {"output_dir": "checkpoints-a"}, stage="deleted")
    assert ranking("checkpoints-a") == ranked(LOSSES)
    assert ranking("checkpoints-b", "--log", "mlruns/1") == ranked(RIVAL_LOSSES)


@pytest.mark.parametrize("form", ["events", "mlruns", "mlflow.db"])
@pytest.mark.frameworks
def test_an_epoch_that_is_logged_beside_a_score_is_its_epoch(form):
    make_saves(name="epoch_{}.safetensors", numbers=[0, 1, 2])
    scores = []
    for epoch, loss in enumerate([0.75, 0.25, 0.5]):
        scores += [("val_loss", 50 * epoch + 49, loss), ("epoch", 50 * epoch + 49, epoch)]
    if form == "events":
        write_events("run/logs", scores)
    elif form == "mlruns":
        trackers.add_file_store_run("run/mlruns", "a", scores)
    else:
        with closing(trackers.mlflow_database("run/mlflow.db")) as database:
            trackers.add_database_run(database, "a", scores)
    assert ranking("run") == [(1, 0.25), (2, 0.5), (0, 0.75)]


def test_a_live_database_is_read_with_its_write_ahead_log_and_left_as_it_is():
    make_saves()
    with closing(trackers.mlflow_database("run/mlflow.db", journal_mode="wal")) as database:
        trackers.add_database_run(database, "a", triples(LOSSES | {100: None}))
        database.execute("UPDATE metrics SET value = 0.01 WHERE step = 300")  # It is not committed.
        assert Path("run/mlflow.db-wal").stat().st_size > 0
        before = snapshot()
        assert ranking("run") == [(200, 0.2), (300, 0.5)]
        assert snapshot() == before
    before = snapshot()
    assert ranking("run") == [(200, 0.2), (300, 0.5)]
    assert snapshot() == before


def test_a_database_in_the_middle_of_a_change_is_not_read():
    make_saves()
    with closing(trackers.mlflow_database("run/mlflow.db")) as database:
        trackers.add_database_run(database, "a", triples(LOSSES))
        # With so small a cache, a long change reaches the file before it is committed.
        database.execute("PRAGMA cache_size = 1")
        database.executemany("INSERT INTO metrics VALUES ('val/loss', 300, 0.01, 0, ?)", [("a",)] * 5000)
        assert "in the middle of a change" in cli("best", "run", "--log", "run/mlflow.db", status=2).stderr


def test_a_databases_views_are_not_run():
    make_saves()
    with closing(trackers.mlflow_database("mlflow.db")) as database:
        trackers.add_database_run(database, "a", triples(LOSSES))
        database.executescript("""
            DROP TABLE params;
            CREATE VIEW params AS WITH RECURSIVE endless(key, value, run_uuid) AS
                (SELECT 1, 2, 3 UNION ALL SELECT * FROM endless) SELECT * FROM endless
        """)
    assert "the database cannot be read" in refused("best", "run", "--log", "mlflow.db")


def test_a_damaged_database_stops_pruning():
    make_saves()
    with closing(trackers.mlflow_database("run/mlflow.db")) as database:
        trackers.add_database_run(database, "a", triples(LOSSES))
    truncate("run/mlflow.db", 1500)
    assert "mlflow.db: the database cannot be read" in refused("prune", "run", "--keep-last", 1, "--apply")
    write("run/mlflow.db", "This is no database at all.")
    assert "mlflow.db" in refused("prune", "run", "--keep-last", 1, "--apply")


def test_wandbs_count_of_calls_is_not_the_step():
    make_saves()
    rows = []
    for step in range(1, 301):
        rows.append({"loss": 1.0})
        if step % 10 == 0:
            rows.append({"val_loss": 1 / step})
    trackers.add_wandb_run("calls", "a", rows)
    assert "not clear" in refused("best", "run", "--log", "calls", "--metric", "val_loss")
    trackers.add_wandb_run("given", "a", [{"_step": step, "val_loss": loss} for step, loss in LOSSES.items()])
    assert ranking("run", "--log", "given") == ranked(LOSSES)


def test_a_resumed_wandb_run_is_one_run():
    make_saves()
    trackers.add_wandb_run("run/wandb", "a", [{"step": 100, "val_loss": 0.9}, {"step": 200, "val_loss": 7}])
    rows = [{"step": 200, "val_loss": 0.2}, {"step": 300, "val_loss": 0.5}]
    trackers.add_wandb_run("run/wandb", "a", rows, time="20250102_000000", first_call=2)
    assert ranking("run") == ranked(LOSSES)


def test_a_wandb_file_may_end_anywhere_but_not_be_damaged_within():
    make_saves()
    rows = [{"step": step, "note": "x" * 50_000, "val_loss": loss} for step, loss in LOSSES.items()]
    path = trackers.add_wandb_run("wandb", "a", rows)
    whole = path.read_bytes()
    assert ranking("run", "--log", path) == ranked(LOSSES)
    for content in (whole[:-1], whole[: 4 * 32768], whole[: 4 * 32768 + 3], whole[:-500] + bytes(9000)):
        path.write_bytes(content)
        assert ranking("run", "--log", path) == [(200, 0.2), (100, 0.9)]
    path.write_bytes(whole)
    flip(path, 60_000)
    assert "fails its checksum" in refused("best", "run", "--log", path)


def write_scalars(start, losses, written):
    path = f"run/{start}/vis_data/scalars.json"
    rows = []
    for epoch, loss in losses.items():
        rows += [{"loss": 1, "epoch": epoch, "iter": 9 * epoch, "step": 9 * epoch}, {"val/mse": loss, "step": epoch}]
    write(path, "".join(json.dumps(row) + "\n" for row in rows))
    os.utime(path, (written, written))


def test_the_logs_of_each_start_are_joined():
    make_saves(name="epoch_{}.safetensors", numbers=[1, 2, 3])
    saved = Path("run/epoch_3.safetensors").stat().st_mtime
    write_scalars("20250102_000000", {1: 0.9, 2: 7}, saved + 1)
    write_scalars("20250103_000000", {2: 0.2, 3: 0.5}, saved + 2)
    assert ranking("run") == [(2, 0.2), (3, 0.5), (1, 0.9)]
    write_scalars("20250101_000000", {1: 0.1, 2: 0.3, 3: 0.4}, saved - 1000)
    assert ranking("run") == [(2, 0.2), (3, 0.5), (1, 0.9)]
    write_scalars("20250101_000000", {1: 0.1, 2: 0.3, 3: 0.4}, saved)
    assert "2 trainings" in refused("best", "run")
    assert ranking("run", "--training", 1) == [(1, 0.1), (2, 0.3), (3, 0.4)]


@pytest.mark.parametrize("train, best", [([3.4, 2.1, 1.0], 200), ([0.1, 0.5, 0.8], 100)])
def test_the_trainings_own_score_tells_the_direction_of_a_bare_val(train, best):
    make_saves()
    lines = [f"iter {step}: train {own} val {LOSSES[step]}\n" for step, own in zip(LOSSES, train, strict=True)]
    write("run/train.log", "train 100 batches\n" + "".join(lines))
    assert ranking("run")[0] == (best, LOSSES[best])
    assert ranking("run", "--log", "run/train.log", "--metric", "val", "--min") == ranked(LOSSES)


def test_a_table_that_is_named_after_a_validation_metric_is_found():
    make_saves()
    write("run/logs/Valid_val_loss.csv", TABLE)
    assert ranking("run") == ranked(LOSSES)


def test_console_text_is_a_last_resort():
    make_saves()
    write("run/metrics.csv", TABLE)
    write("run/train.log", "step 100 val_acc 0.5\n")
    assert ranking("run") == ranked(LOSSES)


@pytest.mark.frameworks
def test_the_logs_of_other_runs_are_not_taken():
    make_saves("top/lightning_logs/version_1/checkpoints")
    write("top/lightning_logs/version_1/metrics.csv", TABLE)
    write_events("top/lightning_logs/version_0", [("val_acc", 100, 1)])
    assert ranking("top") == ranked(LOSSES)
    assert ranking("top", "--log", "top/lightning_logs", "--metric", "val_loss") == ranked(LOSSES)
    make_saves()
    write("run/metrics.csv", TABLE)
    make_saves("run/finetuned")
    write_events("run/finetuned/logs", [("val_acc", 100, 1)])
    assert ranking("run") == ranked(LOSSES)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read everything")
def test_a_forbidden_folder_stops_nothing_but_a_forbidden_log_stops_pruning():
    make_saves()
    write("run/metrics.csv", TABLE)
    os.mkdir("run/lost+found", 0)
    assert ranking("run") == ranked(LOSSES)
    os.chmod("run/metrics.csv", 0)
    assert "metrics.csv" in cli("prune", "run", "--keep-last", 1, status=2).stderr


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.frameworks
def test_pictures_and_an_unfinished_last_event_are_stepped_over(zipped):
    make_saves()
    scalars = [("val_loss", 100, 0.75), ("picture", 100, bytes(400_000)), ("val_loss", 200, 0.25), ("val_loss", 300, 0)]
    path = write_events("run", scalars)
    content = path.read_bytes()[:-3]
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert ranking("run") == [(200, 0.25), (100, 0.75)]


@pytest.mark.parametrize(
    "head, line",
    [
        ("step,loss,val_loss\n", "{},0.5,{}\n"),
        ("", '{{"step": {}, "val_loss": {}}}\n'),
        ("", "step {} | val loss {}\n"),
    ],
)
def test_a_long_log_takes_no_more_memory_than_a_short_one(head, line):
    make_saves(numbers=[10, 400_000, 499_999])

    def peak_kb(steps):
        write("log", head + "".join(line.format(step, abs(step - 400_000) + 0.5) for step in steps))
        command = ["time", "-f", "%M", COMMAND, "best", "run", "--log", "log"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert names(done) == ["step_400000.safetensors"]
        return int(done.stderr.split()[-1])

    assert peak_kb(range(500_000)) < peak_kb(range(350_000, 450_000)) + 4000
