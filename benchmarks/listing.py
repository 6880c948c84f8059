"""Finding a save in a Hugging Face run of 5 and of 200, beside a plain read of the Trainer's records."""

import json
from pathlib import Path

import common
import numpy as np
from common import COMMAND, PLAIN_READ

import tensorkeep as tk


def write_run(folder: Path, saves: int) -> list[Path]:
    """Each save has 148 small tensors, and adds ten rows of the loss and an evaluation to the history."""
    weights = {name: np.ones(8, np.float32) for name in common.gpt2_shapes()}
    history: list[dict[str, float]] = []
    states = []
    for step in range(500, 500 * saves + 1, 500):
        history += [{"loss": 1 / at, "learning_rate": 1e-5, "step": at} for at in range(step - 450, step + 1, 50)]
        history.append({"eval_loss": 1 / step, "step": step})
        save = folder / f"checkpoint-{step}"
        tk.save(weights, save / "model.safetensors")
        states.append(save / "trainer_state.json")
        states[-1].write_text(json.dumps({"global_step": step, "log_history": history, "logging_steps": 50}, indent=2))
    return states


def main() -> None:
    arguments = common.options(__doc__)
    common.heading("Saves", "`ls`", "`latest`", "`best`", "Plain read of the records")
    for saves in (5, 200):
        with common.workspace(arguments.folder) as work:
            states = write_run(work, saves)
            commands = {verb: [COMMAND, verb, work] for verb in ("ls", "latest", "best")}
            common.row(saves, *common.race({**commands, "read": [*PLAIN_READ, *states]}, 21, lambda: None).values())


if __name__ == "__main__":
    main()
