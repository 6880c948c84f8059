"""A run of 10,000 steps: whether saving slows down, and what `latest` and `best` take beside a plain read."""

from pathlib import Path

import common
import numpy as np
from common import COMMAND, PLAIN_READ, Condition, Timing

import tensorkeep as tk

POLICIES = {"All": {}, "The last 2 and the best 5": {"keep_last": 2, "keep_best": 5}}


def train(run: tk.Run, steps: int) -> list[Timing]:
    """The cost of a durable save near the start, and near the end."""
    saves = Timing()
    for step, loss in enumerate(np.random.default_rng(0).random(steps)):
        saves.time(lambda step=step, loss=loss: (run.save(step, {"w": np.ones(100)}, {"loss": loss}), run.wait()))
    return [Timing(saves.seconds[10:110]), Timing(saves.seconds[-100:])]


def look_up(work: Path, condition: Condition) -> list[Timing]:
    journal = common.files_in(work / "tensorkeep-journal")
    commands = {"latest": [COMMAND, "latest", work], "best": [COMMAND, "best", work], "read": [*PLAIN_READ, *journal]}
    return list(common.race(commands, 11, lambda: common.set_cache(journal, cold=condition.cold)).values())


def main() -> None:
    arguments = common.options(__doc__, steps=10_000, only="")
    common.heading(
        "Retention", "Condition", "An early save", "A late save", "`latest`", "`best`", "Plain read of the journal"
    )
    for name, policy in ((name, policy) for name, policy in POLICIES.items() if arguments.only in name):
        for copies, conditions in common.by_size(arguments):
            with common.workspace(arguments.folder) as work, tk.Run(work, metric="loss", **policy) as run:
                saves = train(run, copies * arguments.steps)
                for condition in conditions:
                    common.row(
                        name,
                        condition.name,
                        *(("", "") if condition.name == "cold" else saves),
                        *look_up(work, condition),
                    )


if __name__ == "__main__":
    main()
