"""Each training is killed within an epoch and after an epoch's end, and must end with an unbroken one's weights."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same

#: An epoch has six steps, and every second is saved. So these go on from steps 2, 6, 10 and 12.
KILLS, RESUMES = [4, 8, 11, 13], [3, 7, 11, 13]

TRAININGS = [
    ("torch", "stateful_loader", 1),
    ("torch", "weighted_sampler", 1),
    ("torch", "plain_loader", 1),
    ("torch", "lasting_workers", 1),
    ("torch", "own_generator", 1),
    ("torch", "stream", 1),
    ("torch", "schedule_free", 1),
    ("torch", "zero_redundancy", 2),
    ("torch", "fsdp1", 2),
    ("accelerate", "default", 1),
    ("accelerate", "default", 2),
    ("accelerate", "stateful", 1),
    ("accelerate", "accumulating_a_stream", 1),
    ("trainer", "full", 1),
    ("trainer", "lora", 1),
    ("trainer", "full", 2),
    ("lightning", "stateful_loader", 1),
    ("lightning", "lasting_workers", 1),
    ("lightning", "stream", 1),
    ("lightning", "ddp", 2),
    ("lightning", "fsdp2", 2),
    ("jax", "flax_nnx", 1),
    ("jax", "across_hosts", 2),
    ("keras", "keras_3", 1),
    ("keras", "keras_3_dataset", 1),
    ("keras", "keras_2", 1),
    ("keras", "keras_2_dataset", 1),
]
#: `TRAIN_ON=cuda` runs these instead, on one GPU.
ON_A_GPU = [
    ("torch", "stateful_loader", 1),
    ("torch", "schedule_free", 1),
    ("torch", "zero_redundancy", 2),
    ("torch", "fsdp1", 2),
    ("accelerate", "default", 1),
    ("trainer", "full", 1),
    ("trainer", "lora", 1),
    ("trainer", "half_precision", 1),
    ("lightning", "stateful_loader", 1),
    ("lightning", "lasting_workers", 1),
    ("lightning", "half_precision", 1),
    ("lightning", "fsdp1", 1),
    ("lightning", "fsdp1", 2),
    ("jax", "flax_nnx", 1),
]


def kill_and_resume(framework, training, ranks, kills):
    script = Path(__file__).parent / "trainings/kill_and_resume.py"
    command = [sys.executable, script, f"with_{framework}", training, *map(str, [ranks, *kills])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    for rank in range(ranks):
        assert_same(dict(np.load(f"resumed-{rank}.npz")), dict(np.load(f"unbroken-{rank}.npz")))


@pytest.mark.parametrize(
    ("framework", "training", "ranks"), ON_A_GPU if os.environ.get("TRAIN_ON") == "cuda" else TRAININGS
)
def test_a_killed_training_ends_with_the_same_weights(framework, training, ranks):
    # Keras saves at an epoch's end only.
    kills, resumes = ([8, 13], [7, 13]) if framework == "keras" else (KILLS, RESUMES)
    kill_and_resume(framework, training, ranks, kills)

    begun = [int(step) for step in Path("resumed.steps").read_text().split()]
    unbroken = [int(step) for step in Path("unbroken.steps").read_text().split()]
    stretches = zip([1, *resumes], [*kills, unbroken[-1]], strict=True)
    assert begun == [step for first, last in stretches for step in range(first, last + 1)]


@pytest.mark.parametrize("training", ["ddp_accumulating", "fsdp2_accumulating"])
def test_lightnings_ranks_go_on_within_an_accumulation(training):
    kill_and_resume("lightning", training, 2, [6])
    assert Path("resumed.steps").read_text().split()[8:14] == ["5", "5", "6", "5", "6", "6"]
