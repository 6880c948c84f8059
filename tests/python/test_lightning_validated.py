"""A step's scores are those of the weights that it exports, whatever hooks do after the validation."""

import contextlib
import copy

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from support import cli
from test_lightning_resume import QUIET, Interrupt
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = torch.arange(128.0).view(16, 8).square().sin()
KEY = "tensorkeep_after_validation"


def loss_of(outputs, inputs):
    return (outputs - inputs[:, :2]).square().mean()


class Regression(lightning.LightningModule):
    """An epoch has four batches."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        return loss_of(self.layer(batch), batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.layer(batch), batch))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Shrinking(Regression):
    def on_train_epoch_end(self):
        self.layer.weight.data.mul_(0.5)


class ShrinkingAtValidation(Regression):
    def on_validation_epoch_end(self):
        # Lightning repeats that check at a resume.
        if not self.trainer.sanity_checking:
            self.layer.weight.data.mul_(0.5)


class Masking(Regression):
    def on_train_epoch_end(self):
        prune.random_unstructured(self.layer, "weight", 0.2)


class Swapping(Regression):
    """Validates other weights than it trains, as a moving average does."""

    def on_validation_start(self):
        self.layer.weight.data.mul_(2)

    def on_validation_end(self):
        self.layer.weight.data.div_(2)


def fit(run, kind, more, **options):
    torch.manual_seed(0)
    ours = [tk.lightning.Checkpoint(tk.Run(run, metric="val_loss"))] if run else []
    trainer = lightning.Trainer(max_epochs=4, callbacks=[*more, *ours], **QUIET, **options)
    with contextlib.suppress(InterruptedError):
        trainer.fit(kind(), DataLoader(INPUTS, 4, shuffle=True), DataLoader(INPUTS, 16))
    return trainer


def weights_of(trainer):
    return {name: value.tolist() for name, value in trainer.lightning_module.state_dict().items()}


def loss_with(weights):
    for name in {"layer.weight", "layer.bias"} - weights.keys():
        weights[name] = weights[f"{name}_orig"] * weights[f"{name}_mask"]
    return loss_of(INPUTS @ weights["layer.weight"].T + weights["layer.bias"], INPUTS).item()


def loss_when_tested(module, run, more):
    trainer = lightning.Trainer(callbacks=[*more, tk.lightning.Checkpoint(run)], **QUIET)
    (scores,) = trainer.test(module, DataLoader(INPUTS, 16), ckpt_path=run.best()[0].path, verbose=False)
    return scores["val_loss"]


def pruning(**settings):
    return lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2, **settings)]


def averaging(**settings):
    if not hasattr(callbacks, "EMAWeightAveraging"):
        pytest.skip("this Lightning has no EMAWeightAveraging")
    return [callbacks.EMAWeightAveraging(decay=0.8, **settings)]


@pytest.mark.parametrize(
    ("kind", "make_more", "options", "scored_steps"),
    [
        (Regression, pruning(), {}, [4, 8, 12, 16]),
        (Regression, pruning(make_pruning_permanent=False), {}, [4, 8, 12, 16]),
        (Regression, pruning(prune_on_train_epoch_end=False), {"val_check_interval": 3}, [3, 7, 11, 15]),
        (Regression, averaging, {}, [4, 8, 12, 16]),
        (Regression, lambda: averaging(update_starting_at_epoch=0), {}, [4, 8, 12, 16]),
        (Regression, lambda: [callbacks.StochasticWeightAveraging(0.01, 3)], {}, [4, 8, 12, 16]),
        (Shrinking, list, {}, [8, 12, 16]),
        (ShrinkingAtValidation, list, {}, [8, 12, 16]),
        (Masking, list, {}, [8, 12, 16]),
        (Swapping, list, {}, [4, 8, 12, 16]),
    ],
)
def test_the_export_earned_its_score_and_the_resume_is_exact(kind, make_more, options, scored_steps):
    for batch in (4, 8):
        fit("run", kind, [*make_more(), Interrupt(batch)], **options)
    resumed = fit("run", kind, make_more(), **options)
    assert weights_of(resumed) == weights_of(fit(None, kind, make_more(), **options))

    run = tk.Run("run", metric="val_loss")
    scores = {entry.step: entry.metrics["val_loss"] for entry in run.history() if entry.metrics}
    assert list(scores) == scored_steps
    for step, score in scores.items():
        assert loss_with(run.open(step).load("torch")["state_dict"]) == pytest.approx(score)
    best = pytest.approx(min(scores.values()))
    cli("average", "run", "--best", 1, "-o", "best.ckpt")
    assert loss_with(torch.load("best.ckpt")["state_dict"]) == best
    cli("average", "run", "--best", len(scores), "-o", "mean.ckpt")
    assert loss_when_tested(Regression(), run, make_more()) == best


def test_a_module_that_is_pruned_already_is_tested_with_the_validated_weights():
    fit("run", Regression, pruning()())
    run, module = tk.Run("run", metric="val_loss"), Regression()
    prune.identity(module.layer, "weight")
    assert loss_when_tested(module, run, []) == pytest.approx(run.best()[0].metrics["val_loss"])


def test_the_step_that_loses_its_scores_is_named():
    with pytest.warns(tk.TensorkeepWarning, match=r"step 4 is saved without scores, as a hook changed layer\.weight"):
        fit("run", Shrinking, [])


def test_a_hook_that_leaves_the_weights_alone_costs_no_copy(monkeypatch):
    class Logging(Regression):
        def on_train_epoch_end(self):
            self.log("norm", self.layer.weight.norm())

    monkeypatch.delattr("tensorkeep._lightning_validated._copies_of")
    fit("run", Logging, [])
    assert KEY not in tk.Run("run").open(16).tree


@pytest.mark.parametrize("make_more", [list, pruning()])
def test_what_the_validation_fits_is_saved_as_it_was_fitted(make_more):
    class Calibrated(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("threshold", torch.zeros(1))
            self.temperature = torch.nn.Parameter(torch.zeros(1))

        def on_validation_epoch_end(self):
            self.temperature.data.fill_(self.global_step)

        def on_validation_end(self):
            self.threshold.fill_(self.global_step)

    fit("run", Calibrated, make_more())
    for entry in tk.Run("run").history():
        weights = tk.load(entry, "torch")["state_dict"]
        assert loss_with(weights) == pytest.approx(entry.metrics["val_loss"])
        assert weights["threshold"] == weights["temperature"] == entry.step


def test_a_frozen_teacher_that_follows_the_model_costs_no_step_its_scores():
    class Taught(Regression):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.layer).requires_grad_(False)

        def on_train_epoch_end(self):
            self.teacher.load_state_dict(self.layer.state_dict())

    fit("run", Taught, [])
    assert [entry.step for entry in tk.Run("run").history() if entry.metrics] == [4, 8, 12, 16]


def test_a_model_that_is_swapped_with_its_average_exports_the_average_under_both_names():
    class Averaged(Regression):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Sequential(self.layer, torch.nn.BatchNorm1d(2))
            self.ema = copy.deepcopy(self.layer).requires_grad_(False)

        def pairs(self):
            both = zip(self.ema.state_dict().values(), self.layer.state_dict().values(), strict=True)
            return [pair for pair in both if pair[0].is_floating_point()]

        def on_train_batch_end(self, *arguments):
            for average, weight in self.pairs():
                average.lerp_(weight, 0.1)

        def on_validation_start(self):
            for average, weight in self.pairs():
                held = average.clone()
                average.copy_(weight)
                weight.copy_(held)

        on_validation_end = on_validation_start

    fit("run", Averaged, [Interrupt(8)])
    assert weights_of(fit("run", Averaged, [])) == weights_of(fit(None, Averaged, []))
    for entry in tk.Run("run").history():
        module = Averaged().eval()
        module.load_state_dict(tk.load(entry, "torch")["state_dict"])
        for network in (module.layer, module.ema):
            assert loss_of(network(INPUTS), INPUTS).item() == pytest.approx(entry.metrics["val_loss"])


class Normalised(Regression):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), self.layer)


class WithFrozenBackbone(Normalised):
    def __init__(self):
        super().__init__()
        self.layer[:2].requires_grad_(False)


class Recomputing(Normalised):
    def __init__(self):
        super().__init__()
        self.layer[0] = checkpoint_wrapper(self.layer[0])


class RollingBack(Normalised):
    def on_fit_start(self):
        self.first = copy.deepcopy(self.state_dict())

    def on_train_epoch_end(self):
        self.load_state_dict(self.first)


class ExchangingModules(Normalised):
    def __init__(self):
        super().__init__()
        self.other = copy.deepcopy(self.layer).requires_grad_(False)

    def on_validation_start(self):
        self.layer, self.other = self.other, self.layer

    on_validation_end = on_validation_start


class LoadingAnAverage(lightning.Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.state_dict())

    def on_validation_start(self, trainer, module):
        self.trained = copy.deepcopy(module.state_dict())
        for name, value in self.trained.items():
            if value.is_floating_point():
                self.average[name].lerp_(value, 0.5)
        module.load_state_dict(self.average)

    def on_validation_end(self, trainer, module):
        module.load_state_dict(self.trained)


@pytest.mark.parametrize(
    ("kind", "is_averaged"),
    [(WithFrozenBackbone, True), (Recomputing, True), (RollingBack, False), (ExchangingModules, False)],
)
def test_a_step_never_mixes_validated_tensors_with_later_ones(kind, is_averaged):
    fit("run", kind, [LoadingAnAverage()] if is_averaged else [])
    scored = [entry for entry in tk.Run("run").history() if entry.metrics]
    assert len(scored) >= 3
    for entry in scored:
        module = kind().eval()
        module.load_state_dict(tk.load(entry, "torch")["state_dict"])
        assert loss_of(module.layer(INPUTS), INPUTS).item() == pytest.approx(entry.metrics["val_loss"])
