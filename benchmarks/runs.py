"""A run of 10,000 steps: whether saving slows down, and how long `latest` and `best` take."""

import time

import numpy as np
from common import COMMAND, Timing, heading, options, race, row, workspace

import tensorkeep as tk


def main() -> None:
    arguments = options(__doc__, steps=10_000)
    heading("retention", "save at steps 10-110", "save at the last 100", "`latest`", "`best`")
    policies = {"keeps all": {}, "last 2, best 5": {"keep_last": 2, "keep_best": 5}}
    for name, policy in policies.items():
        with workspace(arguments.folder) as work, tk.Run(work, metric="loss", **policy) as run:
            seconds = []
            for step, loss in enumerate(np.random.default_rng(0).random(arguments.steps)):
                start = time.perf_counter()
                run.save(step, {"w": np.ones(1000)}, {"loss": loss})
                run.wait()
                seconds.append(time.perf_counter() - start)
            times = race({verb: [COMMAND, verb, work] for verb in ("latest", "best")}, 21, lambda: None)
            row(name, Timing(seconds[10:110]), Timing(seconds[-100:]), times["latest"], times["best"])


if __name__ == "__main__":
    main()
