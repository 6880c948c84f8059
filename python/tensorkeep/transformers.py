"""Makes Hugging Face's Trainer save through a run."""

import functools
from collections.abc import Mapping
from typing import Any

from ._options import PathLike
from ._run import Run, as_run
from ._transformers_settings import require_resumable, take_settings
from ._transformers_training import Training

__all__ = ["attach"]


def __dir__() -> list[str]:
    return __all__


def attach(trainer: Any, run: Run | PathLike, *, state: Mapping[str, Any] | None = None) -> Run:
    """From now on `trainer.train()` resumes from the run, and saves into it in the background. Returns the run.

    The Trainer's arguments still say when to save. Its `metric_for_best_model`, `greater_is_better` and
    `save_total_limit` count where the run has no metric, or no rules, of its own. Call it on every rank.

    Args:
        trainer: A Trainer, or one of a subclass, with or without PEFT.
        state: More to save and restore, such as a moving average that a subclass keeps.

    Example:
        >>> tk.transformers.attach(trainer, tk.Run("runs/sft", keep_last=1, keep_best=3))
        >>> trainer.train()
    """
    run = as_run(run)
    saves_scored_steps = bool(run.metric or run.rules["keep_best"])
    require_resumable(trainer, state)
    take_settings(trainer.args, run)
    # Attaching again replaces the run.
    own_train = getattr(trainer.train, "_tensorkeep_own_train", trainer.train)

    @functools.wraps(own_train)
    def train(resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        with Training(trainer, run, {} if state is None else state, saves_scored_steps) as training:
            start = training.resumption.choose_start(resume_from_checkpoint)
            if arguments:
                return own_train(start, *arguments, **keywords)
            return own_train(resume_from_checkpoint=start, **keywords)

    train._tensorkeep_own_train = own_train  # type: ignore[attr-defined]
    trainer.train = train
    return run
