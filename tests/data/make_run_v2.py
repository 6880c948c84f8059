"""Wrote run-v2, which stays as it is: every later version must open it. Run it only for a new format version."""

import os
import sys

import numpy as np

import tensorkeep as tk

folder = sys.argv[1]


def state_at(step):
    weight = np.full(2, step, np.float32)
    return {
        "model": {"a.weight": weight, "b.weight": weight, "frozen.weight": np.zeros(16384, np.float32)},
        "optimizer": {"state": {0: {"exp_avg": -weight}}, "param_groups": [{"lr": 0.1}]},
        "plain": {1: (None, b"\xff", 2**70, -np.inf), "order": list(range(1024)), "text": "é" * 8192},
    }


options = {"keep_last": 1, "keep_resumable": 1, "metric": "wer", "files": {"config.json": b'{"layers": 2}'}}
with tk.Run(folder, **options) as run:
    for step in (1, 2, 3):
        run.save(step, state_at(step), {"wer": 1.0})
        if step == 1:
            run.score(1, wer=0.25)
    run.save(3, state_at(3))
    run.score(3, cer=0.5)

# The commit of step 1 is lost, and repaired.
os.remove(f"{folder}/tensorkeep-journal/0000000001.record")
tk.Run(folder).repair(apply=True)
