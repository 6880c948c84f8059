"""Real files that other people published."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from frameworks import read_tf
from support import COMMAND, assert_same, cli, mean_of

import tensorkeep as tk


def cases(shared, having="open"):
    found = [(path.parent, json.loads(path.read_text())) for path in sorted(shared.glob("corpus/*/expected.json"))]
    return [(folder, case) for folder, case in found if having in case]


def test_every_file_reads_as_its_framework_read_it(shared):
    subprocess.run([sys.executable, shared / "check_corpus.py", "--command", COMMAND], check=True)


def test_latest(shared):
    for folder, case in cases(shared, "latest"):
        assert Path(cli("latest", folder / case["open"]).stdout.strip()).name == case["latest"]


def test_the_average_leaves_leftovers_out(shared):
    run = shared / "corpus/run-srcnn-leftovers/srcnn_21"
    assert "6 leftovers" in cli("average", run, "--last", 5, "-o", "mean").stderr
    inputs = [read_tf(run / f"SRCNN.model-{step}") for step in range(1119500, 1122000, 500)]
    assert_same(read_tf("mean"), {name: mean_of([one[name] for one in inputs]) for name in inputs[0]})


@pytest.mark.filterwarnings("ignore")
def test_keras_models_predict_the_same_after_a_split_and_a_join(shared):
    for folder, case in cases(shared, "predict"):
        joined = f"{folder.name}{'.keras' if case['open'].endswith('.keras') else '.h5'}"
        cli("split", folder / case["open"], folder.name)
        cli("join", f"{folder.name}/model.json", *Path(folder.name).glob("*.h5"), "-o", joined)
        recorded = np.load(folder / "io.npz")
        (given,), (expected,) = ([recorded[k] for k in recorded if k.startswith(side)] for side in ("in:", "out:"))
        for library in ["keras"] if joined.endswith(".keras") else ["keras", "tf_keras"]:
            np.testing.assert_allclose(tk.keras.load(joined, library=library)(given), expected, atol=1e-4)


def test_damage_gives_an_answer_or_an_error(shared):
    chance = random.Random(0)
    for folder, case in cases(shared):
        copy = Path(shutil.copytree(folder, folder.name, copy_function=shutil.copyfile))
        files = [
            path for path in sorted(copy.rglob("*")) if path.is_file() and path.name not in ("expected.json", "io.npz")
        ]
        for _ in range(12):
            victim = chance.choice(files)
            original = victim.read_bytes()
            data = bytearray(original[: chance.randrange(len(original))] if chance.random() < 0.25 else original)
            for _ in range(3 if len(data) == len(original) else 0):
                # Headers and indexes lie at the ends.
                reach = chance.randrange(min(len(data), chance.choice([200, 4000, len(data)])))
                data[chance.choice([reach, -1 - reach])] = chance.randrange(256)
            victim.write_bytes(data)
            for command in (["ls", "--hash"], ["info"]):
                done = subprocess.run(
                    ["prlimit", f"--as={2**30}", COMMAND, *command, copy / case["open"]],
                    capture_output=True,
                    timeout=20,
                )
                assert done.returncode == 0 or (done.returncode == 2 and folder.name.encode() in done.stderr), (
                    victim,
                    done,
                )
            victim.write_bytes(original)
