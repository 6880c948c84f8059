"""Our own run directory, from the command line and from Python."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import COMMAND, ROOT, cli, cli_json, flip, python, refused

import tensorkeep as tk


def fill(values, folder="run", **options):
    """Step i + 1 holds values[i], which is also its loss."""
    with tk.Run(folder, **options) as run:
        for step, value in enumerate(values, 1):
            run.save(step, {"w": np.float32([value])}, {"loss": value})
    return run


def evaluator(expression):
    Path("eval.py").write_text(
        f"import sys, tensorkeep as tk\nw = tk.load(sys.argv[1])['w'].item()\nprint({expression})"
    )
    return shlex.join([sys.executable, "eval.py"])


def test_a_step_is_plain_safetensors_and_the_run_can_be_moved():
    fill([3, 1, 2], metric="loss")
    shutil.move("run", "moved")
    (best,) = tk.Run("moved").best()
    assert (best.step, best.metrics, load_file(f"{best.path}/rank-00000.model.safetensors")["w"]) == (2, {"loss": 1}, 1)
    cli("average", "moved", "--best", 2, "-o", "mean.safetensors")
    assert {name: value.item() for name, value in load_file("mean.safetensors").items()} == {"w": 1.5}
    assert "█▁▅" in cli("history", "moved").stdout


def test_the_committed_run_of_format_version_1_opens_whole():
    run = tk.Run(ROOT / "tests/data/run-v1")
    assert [(e.step, e.state, e.pinned) for e in run.history()] == [
        (1, "complete", True),
        (2, "removed", False),
        (3, "complete", False),
    ]
    assert run.best()[0].metrics == {"wer": 0.25} and tk.verify(run)
    state = tk.load(run)
    assert state["model"]["b.weight"].tolist() == [3, 3] and state["plain"] == {1: (None, b"\xff", 2**70, -np.inf)}


def test_a_training_goes_on_in_a_run_of_format_version_1():
    shutil.copytree(ROOT / "tests/data/run-v1", "run")
    state = {"model": {"a.weight": np.zeros(2, np.float32), "b.weight": np.zeros(2, np.float32)}}
    with tk.Run("run", keep_last=2, keep_resumable=1) as run:
        assert run.restore(state) == 3
        run.save(4, state, {"wer": 0.5})
    assert [(e.step, e.resumable) for e in run.history() if e.state == "complete"] == [(1, True), (3, True), (4, True)]
    cli("average", "run", "--best", 2, "-o", "mean.npz")
    assert tk.load("mean.npz")["a.weight"].tolist() == [2, 2]
    shutil.rmtree("run/tensorkeep-journal")
    assert [one["step"] for one in cli_json("repair", "run", "--apply")["recovered"]] == [1, 3, 4]
    assert tk.verify(run)


def test_the_committed_run_of_format_version_2_opens_whole():
    run = tk.Run(ROOT / "tests/data/run-v2")
    assert [(e.step, e.state, e.pinned, e.resumable, e.metrics) for e in run.history()] == [
        (1, "complete", True, False, {"wer": 0.25}),
        (2, "removed", False, True, {"wer": 1}),
        (3, "complete", False, True, {"wer": 1, "cer": 0.5}),
    ]
    assert tk.verify(run)
    plain = {1: (None, b"\xff", 2**70, -np.inf), "order": list(range(1024)), "text": "é" * 8192}
    best, last = tk.load(run.best()[0]), tk.load(run)
    assert best.keys() == {"model", "plain"} and best["plain"] == last["plain"] == plain
    assert last["optimizer"]["state"][0]["exp_avg"].tolist() == [-3, -3] and not last["model"]["frozen.weight"].any()
    tk.average(run, "model/", best=2)
    assert tk.load("model")["b.weight"].tolist() == [2, 2] and Path("model/config.json").read_text() == '{"layers": 2}'


def test_pins_and_pruning():
    fill([5, 4, 3, 2, 1])
    cli("pin", "run", 1)
    cli("pin", "run", 2, "--for", "1h")
    cli("unpin", "run", 2)
    cli("prune", "run", "--keep-every", 3, "--apply")
    assert [one["step"] for one in cli_json("history", "run")["checkpoints"] if one["state"] == "complete"] == [1, 3, 5]
    assert len(list(Path("run").glob("step-*"))) == 3
    assert "no checkpoint of step 9" in cli("score", "run", 9, "a=1", status=1).stderr
    assert "nothing says what to keep" in refused("prune", "run", "--apply")


def test_waiting():
    assert "timed out" in cli("latest", "run", "--wait", "0.3s", status=1).stderr
    waiting = subprocess.Popen([COMMAND, "latest", "--wait", "run"], stdout=subprocess.PIPE, text=True)
    time.sleep(0.3)
    with tk.Run("run", keep_last=1) as run:
        run.save(10, {"w": np.ones(1)})
        path = waiting.communicate(timeout=20)[0].strip()
        for step in range(11, 16):
            run.save(step, {"w": np.zeros(1)})
    assert tk.load(path)["w"] == 1


def test_watch_gives_each_new_checkpoint():
    run = fill([1, 2])
    watching = subprocess.Popen([COMMAND, "watch", "run", "--json"], stdout=subprocess.PIPE, text=True)
    assert json.loads(watching.stdout.readline())["step"] == 2
    for step in (3, 4):
        run.save(step, {"w": np.ones(1)})
    assert [json.loads(watching.stdout.readline())["step"] for _ in range(2)] == [3, 4]
    watching.terminate()
    assert watching.wait(20) == -signal.SIGTERM
    run.score(1, wer=0.5)
    assert [entry.step for entry in run.watch(timeout=0)] == [2, 3, 4]
    assert not any(entry.pinned for entry in run.history())


def test_watch_records_an_evaluators_scores_and_never_expands_a_path():
    folder = "-a b; touch hacked $(touch hacked) '"
    fill([1, 2, 3], folder)
    command = evaluator("f'loading done\\nwer={abs(w - 2)} cer: 0.5'")
    cli("watch", "--exec", command, "-n", 2, "--", folder)
    assert cli("watch", "--exec", command, "--timeout", 0, "--", folder).stdout.count("wer=") == 1
    assert tk.Run(folder).best(metric="wer")[0].metrics == {"loss": 2, "wer": 0, "cer": 0.5}
    assert not Path("hacked").exists()
    assert "could be run as code" in refused("watch", "--exec", "sh -c 'cat {}'", "--", folder)
    assert "exited with status 1" in cli("watch", "--exec", "false", "--all", "-n", 1, "--", folder, status=2).stderr


def test_two_commands_each_score_every_step_and_a_third_of_the_same_metric_changes_nothing():
    fill([3, 1, 2])

    def scored_by(printed, status=0):
        return cli("watch", "run", "--exec", f"sh -c 'echo {printed}'", "--timeout", 0, status=status).stdout.count(
            "\n"
        )

    assert [scored_by("cer=1"), scored_by("wer=2"), scored_by("wer=2", 1), scored_by("wer=3", 1)] == [3, 3, 0, 0]
    assert {(entry.metrics["cer"], entry.metrics["wer"]) for entry in tk.Run("run").history()} == {(1, 2)}
    assert [entry.step for entry in tk.Run("run").watch(timeout=0, metric="bleu")] == [1, 2, 3]


def test_moving_and_greedy_averages():
    fill([1, 2, 8, 3.5])
    cli("average", "run", "--ema", 0.5, "-o", "ema.safetensors")
    assert tk.load("ema.safetensors")["w"] == ((1 / 2 + 2 / 2) / 2 + 8 / 2) / 2 + 3.5 / 2
    report = cli_json("average", "run", "--best", 4, "--greedy", "--exec", evaluator("abs(w - 2.2)"), "-o", "soup.pt")
    assert [one["step"] for one in report["inputs"]] == [1, 2, 4]
    assert sorted(path.name for path in Path().iterdir()) == ["ema.safetensors", "eval.py", "run", "soup.pt"]
    written = tk.average("run", "other.pt", best=4, evaluate=lambda path: {"accuracy": -tk.load(path)["w"].item()})
    assert [one.step for one in written.inputs] == [1]


def test_a_sliding_mean_follows_a_live_run():
    run = fill([1, 2])
    command = [COMMAND, "average", "run", "--last", "2", "--follow", "-o", "mean-{step}.pt", "--json"]
    following = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    for step, expected in ((3, 1.5), (4, 2.5)):
        assert tk.load(json.loads(following.stdout.readline())["output"])["w"] == expected
        run.save(step, {"w": np.float32([step])})
    following.terminate()
    following.wait(20)


WRITER = """
    import os, sys, numpy as np, tensorkeep as tk
    for _ in sys.stdin:
        if (child := os.fork()) == 0:
            run, state = tk.Run("run", keep_last=2, keep_best=1, metric="loss"), {"w": np.zeros(50_000)}
            step = run.restore(state) or 0
            os.write(1, b"started %d\\n" % os.getpid())
            while True:
                step += 1
                run.save(step, {"w": np.full(50_000, float(step))})
                run.score(step, loss=step * 7919 % 1009)
                os.write(1, b"saved %d\\n" % step)
        os.waitpid(child, 0)
        os.write(1, b"dead 0\\n")
"""


def test_two_hundred_kills_lose_nothing_that_was_acknowledged():

    chance, acknowledged = random.Random(0), [0]
    with subprocess.Popen(python(WRITER), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        for kill in range(200):
            print(file=parent.stdin, flush=True)
            event, pid = parent.stdout.readline().split()
            assert event == "started"
            # Some writers get past their first save, however slow the disk is.
            if kill % 4 == 0:
                acknowledged.append(int(parent.stdout.readline().split()[1]))
            time.sleep(chance.uniform(0, 0.04))
            os.kill(int(pid), signal.SIGKILL)
            while (line := parent.stdout.readline().split())[0] == "saved":
                acknowledged.append(int(line[1]))
            run = tk.Run("run")
            present = [entry for entry in run.history() if entry.state == "complete"]
            assert all((tk.open(entry)["w"].numpy() == entry.step).all() for entry in present)
            assert max((entry.step for entry in present), default=0) >= acknowledged[-1]
            if len(acknowledged) > 1:
                assert run.best()[0].metrics["loss"] <= min(step * 7919 % 1009 for step in acknowledged[1:])
    assert len(acknowledged) > 20
    with tk.Run("run") as run:
        run.save(10**6, {"w": np.zeros(1)})
    assert {str(path.resolve()) for path in Path("run").glob("step-*")} == {
        e.path for e in run.history() if e.state != "removed"
    }
    assert not list(Path("run").rglob("*.tk-partial"))


def test_a_suspended_writer_is_replaced():
    script = """
        import numpy as np, tensorkeep as tk
        run = tk.Run("run", keep_last=1)
        for step in range(1, 10**6):
            run.save(step, {"w": np.ones(2_000_000)})
            print(flush=True)
    """
    with subprocess.Popen(python(script), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as old:
        for _ in range(3):
            old.stdout.readline()
        old.send_signal(signal.SIGSTOP)
        with tk.Run("run", keep_last=1) as run:
            run.save(10**7, {"w": np.zeros(1)})
        old.send_signal(signal.SIGCONT)
        assert "ReplacedError" in old.communicate(timeout=60)[1]
    assert [path.name[:14] for path in Path("run").glob("step-*")] == ["step-010000000"]


@pytest.mark.parametrize("name", ["rank-00000.model.safetensors", "manifest.json"])
def test_a_flipped_byte_anywhere_in_a_step_is_found(name):
    run = fill([1, 2])
    path = Path(run.latest().path, name)
    original = path.read_bytes()
    for offset in [*range(30), *random.Random(0).sample(range(len(original) - 1), 60)]:
        flip(path, offset)
        assert not tk.verify("run"), offset
        with pytest.warns(tk.TensorkeepWarning, match="passed over step 2"):
            assert run.restore({"w": np.zeros(1, np.float32)}) == 1
        path.write_bytes(original)
