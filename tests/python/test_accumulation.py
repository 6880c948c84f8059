"""A Checkpointer's saves that fall within an accumulation of gradients."""

import contextlib

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk


def parts(is_sparse=False, kind=DataLoader):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3, sparse=is_sparse), torch.nn.Linear(3, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1), kind(torch.arange(5), shuffle=True)


def train(run, model, optimizer, loader, take_batch, last_step=None, at_epoch_start=list, **schedule):
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with contextlib.suppress(InterruptedError), tk.Checkpointer(run, state, **schedule) as saver:
        for _ in range(saver.epoch, 3):
            at_epoch_start()
            for batch in loader:
                if saver.step == last_step:
                    raise InterruptedError
                take_batch(batch, saver.step)
                saver.end_step()
            saver.end_epoch()
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("last_step", "is_sparse", "clears_each_epoch", "kind"),
    [
        (5, False, False, DataLoader),
        (7, False, False, DataLoader),
        (7, True, False, DataLoader),
        (7, False, True, DataLoader),
        (7, False, True, StatefulDataLoader),
    ],
)
def test_a_plain_loop_goes_on_with_its_gradients(last_step, is_sparse, clears_each_epoch, kind):
    def accumulate(run, last_step=None):
        model, optimizer, loader = parts(is_sparse, kind)

        def take_batch(batch, step):
            if step % 3 == 0:
                optimizer.zero_grad()
            model(batch).square().sum().backward()
            if step % 3 == 2:
                optimizer.step()

        clear = optimizer.zero_grad if clears_each_epoch else list
        return train(run, model, optimizer, loader, take_batch, last_step, clear, every_steps=1)

    accumulate("run", last_step)
    assert accumulate("run") == accumulate("unbroken")
    without = [step for step in range(1, 16) if not any("gradients" in name for name in tk.Run("run").open(step))]
    assert without == [3, 6, 9, 12, 15]


def test_gradients_from_before_the_resume_are_not_taken_for_saved_ones():
    def after_a_trial(run, last_step=None):
        model, optimizer, loader = parts()
        model(torch.arange(5)).sum().backward()

        def take_batch(batch, step):
            model(batch).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return train(run, model, optimizer, loader, take_batch, last_step, optimizer.zero_grad, every_steps=1)

    after_a_trial("run", 7)
    assert after_a_trial("run") == after_a_trial("unbroken")


def test_accelerate_goes_on_within_an_accumulation_that_spans_two_epochs():
    def accumulate(run, last_step=None):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer, loader = parts()
        # It ends an accumulation with the epoch only for a loader that it has prepared.
        model, optimizer = accelerator.prepare(model, optimizer)

        def take_batch(batch, step):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().sum())
                optimizer.step()
                optimizer.zero_grad()

        try:
            return train(run, model, optimizer, loader, take_batch, last_step)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()

    accumulate("run", 7)
    assert accumulate("run") == accumulate("unbroken")
