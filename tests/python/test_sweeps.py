"""Several runs ranked together, and the weights that stand in for a decay."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from support import cli, cli_json, refused

import tensorkeep as tk

LOSSES = {"fast": [3.0, 1.0, 4.0], "slow": [5.0, 4.5, 2.0], "<odd>": [1.5, 6.0, 7.0]}


def save_run(folder, scores, metric="val_loss", steps=(10, 20, 30, 40)):
    """Each save's weight is its score."""
    with tk.Run(folder) as run:
        for step, score in zip(steps, scores, strict=False):
            run.save(step, {"model": {"w": np.full(2, score)}}, {metric: score})


@pytest.fixture
def sweep():
    for name, losses in LOSSES.items():
        save_run(f"sweep/{name}", losses)
    return [f"sweep/{name}" for name in LOSSES]


def weight_of(path):
    return tk.load(path)["w"][0]


def test_one_ranking_one_table_and_one_page(sweep):
    for runs in (sweep, ["sweep"], [*sweep, "sweep/fast/"]):
        assert [one["score"] for one in cli_json("best", *runs, "-n", 4)["checkpoints"]] == [1, 1.5, 2, 3]
    history = cli_json("history", *sweep)
    assert Path(history["best"]).samefile(tk.Run("sweep/fast").best()[0].path)
    assert {run["run"]: run["best"] for run in history["runs"]} == dict(zip(sweep, [20, 30, 10], strict=True))
    assert cli("history", "sweep").stdout.count("best of run") == 2
    assert [entry.metrics["val_loss"] for entry in tk.Sweep(sweep, metric="val_loss", mode="max").best(2)] == [7, 6]
    assert {run: len(entries) for run, entries in tk.Sweep("sweep").history().items()} == dict.fromkeys(sweep, 3)
    tk.Sweep("sweep").report("page.html")
    page = Path("page.html").read_text()
    assert page.count('"divergesAt"') == 3 and "<odd>" not in page and page.index("fast") < page.index("slow")


def test_the_best_of_each_and_of_all(sweep):
    assert weight_of(tk.average(tk.Sweep("sweep"), "each.npz", best_of_each=1)) == 1.5
    assert weight_of(tk.average(sweep, "two.npz", best_of_each=2)) == 3
    assert weight_of(tk.average(sweep, "all.npz", best=2)) == 1.25
    assert "--best-of-each 3" in refused("average", "sweep", "--best-of-each", 4, "-o", "out.npz")
    assert "--best-of-each" in refused("average", "sweep", "-o", "out.npz")
    assert "one run" in refused("average", *sweep, "--last", 1, "-o", "out.npz")


def test_a_greedy_soup_keeps_what_helps(sweep):
    soup = tk.average(sweep, "soup.npz", best_of_each=1, evaluate=lambda path: abs(weight_of(path) - 1.3))
    assert sorted(one.score for one in soup.inputs) == [1, 1.5] and weight_of(soup) == 1.25


def test_runs_that_died_early_are_passed_over_and_other_metrics_refused(sweep):
    Path("empty").mkdir()
    save_run("unevaluated", [0.1], "loss")
    for options in ([], ["--metric", "val_loss"]):
        done = cli("best", "empty", "unevaluated", *sweep, *options)
        assert "fast" in done.stdout and "passed over empty" in done.stderr and "over unevaluated" in done.stderr
    save_run("other", [0.9], "val_accuracy")
    assert "--metric" in refused("best", *sweep, "other")


def test_models_of_two_initialisations_are_warned_of():
    random = np.random.default_rng(0)
    start, other = random.normal(3, size=(2, 100, 100))
    np.savez("start.npz", w=start), np.savez("other.npz", w=other)
    np.savez_compressed("tuned.npz", w=start + 0.5 * random.normal(size=start.shape))
    for combine in (lambda a, b: tk.average([a, b]), tk.merge):
        with pytest.warns(tk.TensorkeepWarning, match="one initialisation"):
            combine("start.npz", "other.npz")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            combine("start.npz", "tuned.npz")


DECAYS = {"linear": lambda t: 1 - t, "cosine": lambda t: (1 + np.cos(np.pi * t)) / 2, "sqrt": lambda t: 1 - np.sqrt(t)}


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("steps", [(10, 20, 30, 40), (10, 20, 30, 34)])
def test_a_decay_is_a_training_whose_later_stretches_count_for_less(decay, steps):
    stretches = np.array([2.0, -5.0, 11.0])
    save_run("run", 7 + np.cumsum([0, *stretches]), steps=steps)
    times = (np.array(steps[1:]) - steps[0]) / (steps[-1] - steps[0]) * 3 / 4
    mean = tk.average("run", "mean.npz", last=4, decay=decay)
    assert weight_of(mean) == pytest.approx(7 + DECAYS[decay](times) @ stretches, abs=1e-12)
    assert "not the best" in refused("average", "run", "--best", 2, "--decay", decay, "-o", "out.npz")
