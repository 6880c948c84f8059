"""A loader's place within an epoch. test_exact_resume.py has the usual loaders, with whole trainings."""

import contextlib
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk


def train(loader, run, stop_at=None, peeks=False, reseeds=False):
    """Each step's place in its epoch, its batch, and a random number."""
    seen = []
    with contextlib.suppress(InterruptedError), tk.Checkpointer(run, {"loader": loader}, every_steps=1) as saver:
        peeks and next(iter(loader))
        for epoch in range(saver.epoch, 2):
            reseeds and torch.manual_seed(epoch)
            for number, batch in enumerate(loader, saver.first_batch):
                seen.append((number, batch.tolist(), torch.rand(1).item()))
                saver.end_step()
                if saver.step == stop_at:
                    raise InterruptedError
            saver.end_epoch()
    return seen


def broken_and_unbroken(make_loader, stop_at, **options):
    parts = []
    for run, stop in [("broken", stop_at), ("broken", None), ("unbroken", None)]:
        torch.manual_seed(len(parts) % 2)
        parts.append(train(make_loader(), run, stop, **options))
    return parts[0] + parts[1], parts[2]


class Shuffler:
    def __len__(self):
        return 12


class WithGenerator(Shuffler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(12).tolist())


class Noisy(WithGenerator):
    def __getitem__(self, index):
        return self.rng.random()


class CountingEpochs(Shuffler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(12), 12))


class Unrepeatable(Shuffler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(12), 12))


class Stream(IterableDataset):
    def __init__(self, draws):
        self.draws = draws

    def __iter__(self):
        return (row + (torch.rand(1).item() if self.draws else 0) for row in range(12))


def started_workers():
    loader = DataLoader(range(12), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    return loader


LOADERS = {
    "generator": lambda: DataLoader(range(12), 2, sampler=WithGenerator()),
    "concatenated": lambda: DataLoader(torch.utils.data.ConcatDataset([Noisy(), Noisy()]), 4),
    "epoch": lambda: DataLoader(range(12), 2, sampler=CountingEpochs()),
    "seed": lambda: DataLoader(range(12), 2, sampler=SeedableRandomSampler(range(12))),
    "stateful": lambda: StatefulDataLoader(range(12), 2, shuffle=True),
    "lasting workers": lambda: DataLoader(range(12), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "started workers": started_workers,
    "random collator": lambda: DataLoader(Stream(False), 2, collate_fn=lambda rows: torch.tensor(rows) + torch.rand(2)),
}


@pytest.mark.filterwarnings("error", "ignore:.*workers|.*set_vital|.*fork")
@pytest.mark.parametrize("stop_at", [4, 6, 11])
@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_with_the_same_batches(name, stop_at):
    broken, unbroken = broken_and_unbroken(LOADERS[name], stop_at)
    assert broken == unbroken


@pytest.mark.parametrize("stop_at", [3, 6, 8])
def test_a_loop_may_seed_each_epoch(stop_at):
    broken, unbroken = broken_and_unbroken(lambda: DataLoader(range(12), 2, shuffle=True), stop_at, reseeds=True)
    assert broken == unbroken


def test_a_look_at_a_batch_after_the_resume_is_named():
    with pytest.warns(tk.TensorkeepWarning, match="left before a step"):
        broken_and_unbroken(lambda: DataLoader(range(12), 2), 3, peeks=True)


def test_an_endless_loop_goes_on_from_a_passs_last_batch():
    def endless(loader):
        while True:
            yield from loader

    seen = []
    for steps in (2, 3):
        loader = DataLoader(range(4), 2)
        with tk.Checkpointer("run", {"loader": loader}) as saver:
            assert len(list(pickle.loads(pickle.dumps(loader)))) == 2
            for batch in itertools.islice(endless(loader), steps):
                seen.append(int(batch[0]))
                saver.end_step()
    assert seen == [0, 2, 0, 2, 0]


def test_an_order_that_cannot_be_drawn_again_is_named():
    with pytest.warns(tk.TensorkeepWarning, match="another order than before"):
        broken_and_unbroken(lambda: DataLoader(range(12), 11, sampler=Unrepeatable()), 1)
    with pytest.warns(tk.TensorkeepWarning, match="the stream draws from the global"):
        train(DataLoader(Stream(True), 2), "stream", 3)
        train(DataLoader(Stream(True), 2), "stream")
