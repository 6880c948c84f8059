"""What the report says and draws. test_report_in_browser.py has how it looks and behaves."""

import html
import json
import math
import os
import re
import subprocess
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, ROOT, cli, flip, refused

import tensorkeep as tk


class Page:
    def __init__(self, *arguments):
        cli("report", *arguments, "-o", "page.html", "--force")
        source = Path("page.html").read_text(errors="replace")
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', source, re.DOTALL)[1])
        self.body = source[source.index("<body>") : source.index("<script")]
        self.text = html.unescape(re.sub(r"<[^>]*>", " ", self.body))
        self.alerts = [html.unescape(one) for one in re.findall(r'^<p class="alert">(.*)</p>', self.body, re.MULTILINE)]
        self.commands = [html.unescape(one) for one in re.findall(r"<code>(.*?)</code>", self.body)]
        self.titles = [chart["title"] for chart in self.data["charts"]]

    def line(self, metric):
        (line,) = self.data["charts"][self.titles.index(metric)]["lines"]
        return line

    def marks(self, metric):
        return {x: self.data["runs"][0]["saves"][entry][1] for entry, x, _ in self.line(metric)["saves"]}

    def table(self, name):
        rows = re.findall(r"<tr>(.*?)</tr>", self.body.split(f'data-name="{name}"')[1].split("</table>")[0])[1:]
        return [[html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)", row)] for row in rows]

    def run(self, command):
        path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-c", self.commands[command]], env={**os.environ, "PATH": path}, check=True)


def write_run(steps, folder="run", **columns):
    """Each column maps a step to its value."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for step in steps:
        tk.save({"w": np.float32([step])}, f"{folder}/step_{step}.npz")
    rows = sorted({step for column in columns.values() for step in column})
    lines = [["step", *columns], *([step, *(column.get(step, "") for column in columns.values())] for step in rows)]
    Path(folder, "metrics.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def test_every_row_of_every_metric_is_drawn():
    names = ["val_loss", "lr", "inference_time", *(f"metric_{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")]
    write_run([100, 200], **{name: {step: 1 / step for step in range(1, 251)} for name in names})
    page = Page("run")
    assert page.titles[0] == "val_loss" and sorted(page.titles) == sorted(names)
    assert all(page.line(name)["x"] == list(range(1, 251)) for name in names)
    assert page.line("lr")["y"] == pytest.approx([1 / step for step in range(1, 251)], rel=1e-6)
    assert page.marks("val_loss") == {100: "kept", 200: "best"}
    assert "The curves have 7 more metrics than this table" in page.text


def test_a_log_past_the_limit_keeps_its_spikes_and_says_so():
    values = {step: 1 + step % 7 / 10 for step in range(1, 1_200_001)} | {333_333: 99, 444_444: "nan", 555_555: 0.5}
    write_run([400_000, 1_000_000], loss=values)
    line = Page("run").line("loss")
    drawn = dict(zip(line["x"], line["y"], strict=True))
    assert line["thinned"] and 300_000 < len(drawn) <= 1_000_002
    assert [drawn[step] for step in (333_333, 444_444, 555_555)] == [99, "NaN", 0.5]
    assert {1, 400_000, 1_000_000, 1_200_000} <= drawn.keys()
    assert np.diff(line["x"]).max() < 20


def test_rows_that_a_resume_went_back_over_are_drawn_apart():
    write_run([10, 20])
    rows = [*((step, 1 if step < 15 else "nan") for step in range(1, 19)), *((step, 0.5) for step in range(11, 21))]
    Path("run/metrics.csv").write_text("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in rows))
    page = Page("run")
    line = page.line("loss")
    assert line["y"] == [1] * 10 + [0.5] * 10 and line["superseded"][0]["x"] == list(range(10, 19))
    assert not page.alerts


def test_rows_within_an_epoch_are_spread_over_it():
    Path("run").mkdir()
    for epoch in (1, 2):
        tk.save({"w": np.float32([epoch])}, f"run/epoch_{epoch}.npz")
    lines = [f"epoch: {epoch} step: {step} loss: {1 / epoch + step}\n" for epoch in (1, 2) for step in range(4)]
    Path("run/train.log").write_text("".join(lines))
    assert Page("run").line("loss")["x"] == [1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 2.75]


def falling(step):
    return 0.5 + 5 * math.exp(-step / 100) + 0.2 * (step % 3)


@pytest.mark.parametrize(
    ("metric", "value", "start"),
    [
        ("loss", lambda step: math.nan if step >= 700 else falling(step), 700),
        ("val_loss", lambda step: math.inf if step == 1000 else falling(step), 1000),
        ("grad_norm", lambda step: math.nan if step >= 990 else 1, 990),
        ("loss", lambda step: 6 if step >= 800 else falling(step), 800),
        ("val_loss", lambda step: 1e9 if step >= 800 else falling(step), 800),
        ("loss", lambda step: math.nan if step == 700 else falling(step), None),
        ("loss", lambda step: 1e9 if 500 <= step < 600 else falling(step), None),
        ("loss", lambda step: 60 if step == 1000 else falling(step), None),
        ("grad_norm", lambda step: math.inf if step == 1000 else 1, None),
        ("val_loss", lambda step: falling(step) + step / 200, None),
        ("accuracy", lambda step: step**2, None),
        ("train_kl_loss", lambda step: step**2, None),
        ("iou_of_absent_class", lambda step: math.nan, None),
    ],
)
def test_divergence_is_marked_and_a_hiccup_is_not(metric, value, start):
    scores = {metric: {step: value(step) for step in range(1, 1001)}, "val_wer": {500: 0.2, 1000: 0.1}}
    write_run([500, 1000], **scores)
    page = Page("run")
    assert page.line(metric)["divergesAt"] == start
    assert [f"step {start}" in alert for alert in page.alerts] == ([True] if start else [])


def test_saves_that_cannot_be_used_are_left_out_of_the_command():
    write_run([1, 2, 3, 4], val_loss={1: 3.1, 2: 3, 3: 2, 4: 1})
    tk.save({"w": np.float32([np.nan])}, "run/step_4.npz")
    tk.save({"w": np.float32([123.456])}, "run/step_3.npz")
    flip("run/step_3.npz", Path("run/step_3.npz").read_bytes().index(np.float32(123.456).tobytes()))
    page = Page("run", "--one-training")
    assert page.marks("val_loss") == {1: "kept", 2: "best", 3: "damaged", 4: "diverged"}
    assert "step_4.npz" in page.alerts[0] and "step_3.npz" in page.alerts[1]
    page.run(0)
    assert tk.load("average.npz")["w"] == 1.5


def test_the_proposed_average_leaves_out_what_would_spoil_it():
    write_run(range(1, 7), "sweep/good", val_loss={1: 9, 2: 5, 3: 2, 4: 1.5, 5: 1, 6: 4})
    assert Page("sweep/good").commands[0] == "tensorkeep average sweep/good --best 3 -o average.npz"
    write_run([1, 2], "sweep/near", val_loss={1: 9, 2: 2})
    write_run([1, 2], "sweep/poor", val_loss={1: 9, 2: 8})
    assert Page("sweep").commands[0] == "tensorkeep average sweep/good sweep/near --best-of-each 1 -o average.npz"
    write_run([200, 400, 600, 800], grad_norm={step: math.nan if step > 500 else 1 for step in range(10, 800, 10)})
    Page("run").run(0)
    assert tk.load("average.npz")["w"] == 300


def test_the_versions_of_a_lightning_training_are_drawn_together():
    for version, step in ((0, 10), (1, 20)):
        folder = Path(f"run/lightning_logs/version_{version}")
        tk.save({"state_dict": {"w": np.float32([step])}}, folder / f"checkpoints/epoch={version}-step={step}.ckpt")
        (folder / "metrics.csv").write_text(f"step,val_loss\n{step - 1},{1 / step}\n")
    page = Page("run")
    assert [run["name"] for run in page.data["runs"]] == ["version_0", "version_1"]
    assert "step=20.ckpt of version_1" in page.text


def test_the_trainers_log_is_found_in_a_step_of_ours():
    history = [{"loss": 1 / step, "step": step, "epoch": step / 7} for step in range(1, 5001)]
    with tk.Run("run") as run:
        run.save(5000, {"model": {"w": np.float32([1])}, "trainer_state": json.dumps({"log_history": history})})
    assert Page("run").line("loss")["x"] == list(range(1, 5001))


def test_saves_by_step_are_found_on_a_log_by_epoch():
    with tk.Run("run", metric="val_loss") as run:
        for epoch, loss in enumerate([3, 1, 2]):
            run.save(10 * epoch + 10, {"w": np.float32([epoch])}, {"val_loss": loss})
    Path("run/history.csv").write_text("epoch,val_loss\n0,3\n1,1\n2,2\n")
    page = Page("run")
    assert page.titles == ["val_loss"] and page.marks("val_loss") == {0: "kept", 1: "best", 2: "kept"}


def test_a_run_with_no_finite_save_still_has_its_page():
    write_run([1, 2], val_loss={1: 2, 2: 1})
    for step in (1, 2):
        tk.save({"w": np.float32([np.nan])}, f"run/step_{step}.npz")
    assert "step_2.npz are not finite" in Page("run").alerts[0]


def test_a_file_that_is_being_written_into_a_step_is_no_part_of_it():
    with tk.Run("run") as run:
        run.save(1, {"w": np.float32([1])})
    files = tk.verify("run")["checkpoints"][0]["files"]
    Path(run.latest().path, ".training-state-removed.1.tk-partial").touch()
    assert tk.verify("run")["checkpoints"][0]["files"] == files


def test_small_scores_are_not_taken_for_another_small_metric():
    with tk.Run("run", metric="loss") as run:
        for step, loss in enumerate([0.004, 0.001, 0.003], 1):
            run.save(step, {"w": np.float32([step])}, {"loss": loss})
    Path("run/metrics.csv").write_text("step,train_loss\n1,0.0003\n2,0.0002\n3,0.0001\n")
    page = Page("run")
    assert page.line("loss")["y"] == [0.004, 0.001, 0.003] and page.line("train_loss")["y"] == [3e-4, 2e-4, 1e-4]


def test_a_save_in_progress_is_not_called_damaged():
    write_run([1, 2, 3])
    os.truncate("run/step_3.npz", 100)
    page = Page("run")
    assert page.table("saves")[0][:2] == ["3", "being written"] and not page.alerts
    for step in (1, 2, 3):
        os.utime(f"run/step_{step}.npz", (time.time() - 3600 + step,) * 2)
    page = Page("run")
    assert page.table("saves")[0][:2] == ["3", "damaged"] and "step_3.npz" in page.alerts[0]


def test_it_says_why_no_save_is_best():
    write_run([1, 2], val_loss={1: 1, 2: 2}, val_acc={1: 0.5, 2: 0.7})
    page = Page("run")
    assert re.search("No save is best: .*which metric.*val_acc", page.text)
    assert page.commands[0] == "tensorkeep average run --last 2 -o average.npz"
    assert "The best save is step_2.npz, with the highest val_acc" in Page("run", "--metric", "val_acc").text
    assert "no checkpoints" in cli("report", "run/step_1.npz", "-o", "other.html", status=1).stderr
    assert "no metric" in refused("report", "run", "--metric", "wer", "-o", "other.html")


@pytest.mark.parametrize("folder", ["it's a $(run)", "-run", "two\nlines", "Läufe;*", os.fsdecode(b"caf\xe9")])
def test_names_in_the_commands_stay_text(folder):
    write_run([1, 2, 3], folder, **{"val `loss`": {1: 100, 2: 101, 3: 102}})
    page = Page(f"./{folder}", "--metric", "val `loss`", "--max", "--keep-last", 1, "--keep-best", 1)
    page.run(0)
    page.run(1)
    assert tk.load("average.npz")["w"] == 2 and len(list(Path(folder).iterdir())) == 4


def test_it_shows_what_the_writers_rules_keep_and_what_the_saves_cost():
    frozen = np.ones(1 << 20, np.float32)
    with tk.Run("run", metric="loss", keep_last=2, keep_best=2, keep_every=4) as run:
        for step, loss in enumerate([5, 1, 2, 6, 7, 8, 9, 9, 9], 1):
            run.save(step, {"model": {"frozen": frozen, "w": np.float32([step])}}, {"loss": loss})
    run.pin(4)
    page = Page("run")
    kept = {row[0]: row[3] for row in page.table("retention")}
    assert kept == {"--keep-last 2": "8, 9", "--keep-best 2": "2, 3", "--keep-every 4": "4, 8"}
    assert [step for step, mark in page.marks("loss").items() if mark == "pruned"] == [1, 5, 6, 7]
    sizes = {path.stat().st_ino: path.stat().st_size for path in Path("run").glob("step-*/*")}
    assert f"The saves take {sum(sizes.values()) / 2**20:.1f} MiB. They share files" in page.text
    assert Page("run", "--metric", "loss", "--max").table("retention") == page.table("retention")
    kept = {row[0]: row[3] for row in Page("run", "--keep-last", 1).table("retention")}
    assert kept == {"--keep-last 1": "9", "--keep-best 1": "2", "also: pinned": "4", "kept by no rule": "3, 8"}


@pytest.mark.parametrize("trainer", ["huggingface", "lightning", "lightning_tensorboard", "keras", "timm", "wandb"])
def test_a_real_trainers_log_and_scores_make_one_curve(trainer):
    with tarfile.open(ROOT / f"tests/fixtures/runs/{trainer}.tar.gz") as archive:
        archive.extractall(filter="data")
    page = Page("run")
    best = tk.Run("run").best()[0]
    marked = {page.data["runs"][0]["saves"][entry][0]: y for entry, _, y in page.line(page.titles[0])["saves"]}
    assert marked[Path(best.path).name] == pytest.approx(best.metrics[page.titles[0]], rel=1e-6)
    assert {"loss", "train_loss"} & set(page.titles) and not page.alerts
    page.run(0)


def test_two_logs_of_one_metric_make_one_curve():
    write_run([10, 20], **{"train/loss": {step: 1 / step for step in range(1, 16)}})
    Path("run/log.jsonl").write_text("".join(json.dumps({"step": s, "loss": 1 / s}) + "\n" for s in range(5, 26)))
    page = Page("run")
    assert len(page.titles) == 1 and page.line(page.titles[0])["x"] == list(range(1, 26))


@pytest.mark.parametrize(
    ("mebibytes", "leaks"),
    [
        ([100, 110, 120, 130], True),
        ([100, 100, 120, 120, 140, 140, 160, 160], True),
        ([100 + 10 * (epoch // 5) + 3 * (epoch % 2) for epoch in range(30)], True),
        ([100, 200, 200, 200, 200, 200, 200, 200], False),
        ([100, 150] * 8, False),
        ([100, 110, 120, 130, *[130] * 12], False),
    ],
)
def test_a_leak_is_told_from_a_step_and_from_noise(mebibytes, leaks):
    run = tk.Run("run")
    for epoch, size in enumerate(mebibytes):
        run.record_memory(epoch, size << 20, size << 20)
    assert ["grows steadily" in alert for alert in Page("run").alerts] == [True] * leaks
