"""Trains a tiny GPT-2 with Hugging Face's Trainer. It wrote examples/run, which `./dev demo` averages.

The model learns to count in steps, modulo 31, at a learning rate so high that its checkpoints scatter.
Usage: make_run.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def sequences(count: int) -> list[dict[str, torch.Tensor]]:
    tokens = (torch.randint(31, (count, 1)) + torch.randint(1, 4, (count, 1)) * torch.arange(12)) % 31
    return [{"input_ids": row, "labels": row} for row in tokens]


def main(folder: str) -> None:
    set_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=31, eos_token_id=31)
    arguments = TrainingArguments(
        folder,
        max_steps=400,
        learning_rate=0.05,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        per_device_eval_batch_size=256,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=50,
        logging_steps=50,
        metric_for_best_model="eval_loss",
        save_only_model=True,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=sequences(2000), eval_dataset=sequences(256)).train()
    # These pickles hold paths of this machine, and are not needed.
    for path in Path(folder).glob("*/training_args.bin"):
        path.unlink()


if __name__ == "__main__":
    main(sys.argv[1])
