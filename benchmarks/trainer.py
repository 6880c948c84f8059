"""How long Hugging Face's Trainer stands still for a save of GPT-2 with AdamW: by itself, and attached to a run."""

import os
import time
from pathlib import Path
from typing import Any

import common
import torch
import transformers
from common import Timing

import tensorkeep as tk


class Stopwatch(transformers.TrainerCallback):
    """A pause is all that lies between a step's end and the next one's start, which is when the Trainer saves."""

    def __init__(self, run: tk.Run | None) -> None:
        self.pauses, self.until_durable = Timing(), Timing()
        self._run, self._ended_at = run, None

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self._ended_at = time.perf_counter()

    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        if self._ended_at is None:
            return
        self.pauses.seconds.append(time.perf_counter() - self._ended_at)
        # Real saves are minutes apart, so none waits for the one before.
        if self._run:
            self._run.wait()
        else:
            os.sync()
        self.until_durable.seconds.append(time.perf_counter() - self._ended_at)


def train(folder: Path, saves: int, *, is_attached: bool) -> Stopwatch:
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (saves + 1, 8))]
    arguments = transformers.TrainingArguments(
        folder / "out",
        per_device_train_batch_size=1,
        num_train_epochs=1,
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    run = tk.Run(folder / "run") if is_attached else None
    stopwatch = Stopwatch(run)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[stopwatch])
    trainer.remove_callback(transformers.PrinterCallback)
    if run:
        tk.transformers.attach(trainer, run)
    os.sync()
    trainer.train()
    return stopwatch


def main() -> None:
    arguments = common.options(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    common.heading("Trainer", "Pause", "Until durable", "First pause")
    for name, is_attached in {"By itself": False, "Attached to a run": True}.items():
        with common.workspace(arguments.folder) as work:
            watch = train(work, 2 * arguments.rounds, is_attached=is_attached)
        pauses, totals = watch.pauses.seconds, watch.until_durable.seconds
        common.row(name, Timing(pauses[1:]), Timing(totals[1:]), Timing(pauses[:1]))


if __name__ == "__main__":
    main()
