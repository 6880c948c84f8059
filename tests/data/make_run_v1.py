"""Wrote run-v1, which stays as it is: every later version must open it. Run it only for a new format version."""

import sys

import numpy as np

import tensorkeep as tk

with tk.Run(sys.argv[1], keep_last=1, metric="wer") as run:
    for step in (1, 2, 3):
        weight = np.full(2, step, np.float32)
        run.save(
            step,
            {"model": {"a.weight": weight, "b.weight": weight}, "plain": {1: (None, b"\xff", 2**70, -np.inf)}},
            {"wer": 1.0},
        )
        if step == 1:
            run.pin(1)
            run.score(1, wer=0.25)
