"""TensorFlow's and Athena's run directories."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import cli, cli_json, names, refused, snapshot, truncate

import tensorkeep as tk

KEY = "model/w/.ATTRIBUTES/VARIABLE_VALUE"


def athena_run(folder="run", saves=5):
    """As Athena saves: the state file lists only the newest."""
    model = tf.Module()
    model.w = tf.Variable([0.0])
    checkpoint = tf.train.Checkpoint(model=model)
    for number in range(1, saves + 1):
        model.w.assign([number])
        checkpoint.save(f"{folder}/ckpt")


def managed_run(folder="run", steps=(10, 20, 30, 40)):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable([1.0])), folder, None)
    for step in steps:
        manager.save(step)


def point_state_at(*paths):
    lines = [f'model_checkpoint_path: "{paths[-1]}"', *(f'all_model_checkpoint_paths: "{path}"' for path in paths)]
    Path("run/checkpoint").write_bytes("\r\n".join(lines).encode())


@pytest.mark.parametrize(
    "folder", ["/gone/", r"C:\\Users\\r\303\251n\\", "C:\\runs\\new\\", "../elsewhere/", "gs://bucket/"]
)
def test_stale_paths_resolve_in_the_folder(folder):
    managed_run()
    point_state_at(f"{folder}ckpt-20", f"{folder}ckpt-30")
    done = cli("latest", "run")
    assert (
        done.stdout == "run/ckpt-30\n"
        and '1 leftover, later than the state file\'s latest (ckpt-30): "ckpt-40"' in done.stderr
    )
    chosen = cli_json("average", "run", "--last", 3, "-o", "mean")["inputs"]
    assert [one["step"] for one in chosen] == [10, 20, 30]
    assert "only 3" in refused("average", "run", "--last", 4, "-o", "other")


def test_a_copy_never_reads_or_prunes_the_original():
    managed_run()
    point_state_at(*(Path(f"run/ckpt-{step}").resolve() for step in (10, 20, 30, 40)))
    shutil.copytree("run", "copy")
    original = snapshot("run")
    for path in Path("copy").glob("ckpt-40*"):
        path.unlink()
    assert cli("latest", "copy").stdout == "copy/ckpt-30\n"
    cli("prune", "copy", "--keep-last", 1, "--apply")
    assert snapshot("run") == original
    assert tf.train.latest_checkpoint("copy") == "copy/ckpt-30"


def test_pruning_keeps_the_state_file_true():
    managed_run()
    cli("score", "run", 10, "wer=0.1")
    cli("score", "run", 30, "wer=0.3")
    before = snapshot()
    assert "nothing was deleted" in cli("prune", "run", "--keep-last", 1).stdout and snapshot() == before
    cli("prune", "run", "--keep-last", 1, "--apply")
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), "run", None)
    assert manager.checkpoints == ["run/ckpt-10", "run/ckpt-40"]
    assert len(list(Path("run").glob("ckpt-*"))) == 4


def test_a_half_written_newest_is_passed_over():
    managed_run()
    truncate("run/ckpt-40.index", 100)
    truncate("run/ckpt-30.data-00000-of-00001", 10)
    done = cli("latest", "run")
    assert done.stdout == "run/ckpt-20\n" and "ckpt-40" in done.stderr and "ckpt-30" in done.stderr
    assert "newest sound step: 20" in cli("verify", "run", status=1).stdout


def test_older_than_and_another_state_file():
    athena_run()
    for number, age in {1: 7200, 2: 4000, 3: 3000}.items():
        os.utime(f"run/ckpt-{number}.index", (time.time() - age,) * 2)
    assert names(cli("latest", "run", "--older-than", "1h")) == ["ckpt-2"]
    assert cli("latest", "run", "--older-than", "3h", status=1).stdout == ""
    assert names(cli("latest", "run", "--older-than", "3h", "--or-newest")) == ["ckpt-5"]
    Path("run/best_loss").write_text('model_checkpoint_path: "ckpt-3"')
    assert names(cli("latest", "run", "--state-file", "best_loss")) == names(cli("best", "run")) == ["ckpt-3"]


def test_the_first_generation_of_n_best():
    athena_run()
    Path("run/n_best").write_text(
        "".join(f"ckpt-{i}\t{score}\n" for i, score in enumerate([0.1, 0.9, 0.5, 0.8, 0.3], 1))
    )
    assert "--min or --max" in refused("best", "run")
    assert names(cli("best", "run", "-n", 2, "--metric", "AverageLoss")) == ["ckpt-1", "ckpt-5"]
    done = cli("average", "run", "--best", 2, "--max", "-o", "mean.safetensors")
    assert "0.9" in done.stdout and tk.load("mean.safetensors")[KEY] == 3
    Path("run/best_loss").write_text('model_checkpoint_path: "ckpt-2"')
    assert names(cli("best", "run", "-n", 2)) == ["ckpt-2", "ckpt-4"]


@pytest.mark.parametrize(
    ("scores", "lowest_loss", "metric", "own_name", "step"),
    [
        ([0.2, 0.6, 0.8, 0.9, 0.85], None, "dev_accuracy", "CTCAccuracy", 4),
        ([0.2, 0.6, 0.8, 0.9, 0.85], 3, "dev_accuracy", "Accuracy", 4),
        ([0.2, 0.6, 0.8, 0.85, 0.9], 5, "dev_accuracy", "score", 5),
        ([7, 5, 4, 3, 3.5], None, "dev_loss", "AverageLoss", 4),
        ([0.9, 0.5, 0.4, 0.3, 0.2], 5, "dev_loss", "loss", 5),
        ([0.5, 0.4, 0.6, 0.8, 0.9], 2, "dev_loss", "score", 2),
    ],
)
def test_the_one_column_of_n_best_gets_a_name_and_a_direction(scores, lowest_loss, metric, own_name, step):
    athena_run()
    Path("run/n_best").write_text("".join(f"ckpt-{i}\t{score}\n" for i, score in enumerate(scores, 1)))
    if lowest_loss:
        Path("run/best_loss").write_text(f'model_checkpoint_path: "ckpt-{lowest_loss}"')
    history = cli_json("history", "run")
    assert (history["metric"], history["best"]) == (metric, step)
    assert names(cli("best", "run", "--metric", own_name)) == [f"ckpt-{step}"]


def test_accuracies_are_not_taken_for_losses_because_the_lowest_loss_had_the_lowest():
    athena_run()
    Path("run/n_best").write_text("ckpt-1\t0.901\nckpt-2\t0.905\nckpt-3\t0.912\nckpt-4\t0.915\nckpt-5\t0.913\n")
    Path("run/best_loss").write_text('model_checkpoint_path: "ckpt-1"')
    assert "--max" in refused("best", "run")
    assert names(cli("best", "run", "--metric", "Accuracy")) == ["ckpt-4"]


@pytest.mark.parametrize(
    "table",
    [
        "ckpt-1\t0,1\r\nckpt-2\t0,05\r\n",
        "Best models\n\nckpt-1;0,1\nckpt-2;0,05\n",
        "ckpt-1,0.1\nckpt-2,0.05",
        "ckpt-1\t0.1\nckpt-2\t0.05\nckpt-3\t0.",
    ],
)
def test_n_best_as_people_save_it(table):
    athena_run()
    Path("run/n_best").write_text(table)
    best = cli_json("best", "run", "--min")["checkpoints"]
    assert [(one["step"], one["score"]) for one in best] == [(2, 0.05)]


def test_the_second_generation_of_n_best():
    athena_run()
    rows = ["index\tloss\tAccuracy", "ckpt-1\t3\t0.1", "ckpt-2\t1\t0.5", "ckpt-3\t2\t0.7", "ckpt-4\tnan\tnan"]
    Path("run/n_best_dev").write_text("\n".join(rows))
    Path("run/best_loss_dev").write_text("ckpt-2\t1")
    assert '"Accuracy", "loss"' in refused("best", "run")
    assert names(cli("best", "run", "--metric", "accuracy", "-n", 5)) == ["ckpt-3", "ckpt-2", "ckpt-1"]
    assert names(cli("best", "run", "--metric", "loss")) == ["ckpt-2"]
    Path("run/n_best_dev").unlink()
    assert names(cli("best", "run")) == ["ckpt-2"]


def test_a_log_that_holds_two_trainings(shared):
    log = shared / "speech/athena/thchs30_train.log.gz"
    athena_run()
    best = cli_json("best", "run", "--log", log, "--metric", "Accuracy", "-n", 5)["checkpoints"]
    assert [(one["step"], one["score"]) for one in best] == [
        (5, 0.9942),
        (4, 0.9778),
        (3, 0.8199),
        (2, 0.2978),
        (1, 0.0249),
    ]
    assert "2 trainings" in refused("best", "run", "--log", log, "--metric", "loss")
    assert (
        cli_json("best", "run", "--log", log, "--metric", "loss", "--training", 1)["checkpoints"][0]["score"] == 24.9274
    )
    Path("run").rename("rnnlm")
    assert cli_json("best", "rnnlm", "--log", log, "--metric", "loss")["checkpoints"][0]["score"] == 7.2181


def test_scores_from_tensorboard():
    managed_run()
    with tf.summary.create_file_writer("run/eval").as_default():
        for step, loss in {10: 3, 20: 1, 30: 2}.items():
            tf.summary.scalar("loss", loss, step)
            tf.summary.histogram("weights", np.arange(5), step)
    assert names(cli("best", "run")) == ["ckpt-20"]
