"""Signals, and the end of a loop."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import python

import tensorkeep as tk


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def saved_steps():
    return [entry.step for entry in tk.Run("run").history()]


def test_a_run_that_declines_signals_installs_nothing_and_can_be_asked():
    before = signal.getsignal(signal.SIGTERM)
    with tk.Checkpointer(tk.Run("run", signals=False), {"w": np.ones(1)}) as saver:
        assert not saver.end_step() and signal.getsignal(signal.SIGTERM) is before
        saver.run.request_stop()
        assert [saver.end_step(), saver.end_step()] == [True, False]
        assert saved_steps() == [2]


def test_a_request_clears_once_the_programs_handler_has_run():
    seen = []
    with handling(signal.SIGHUP, lambda *_: seen.append(saved_steps())):
        run = tk.Run("run", signals=[signal.SIGHUP])
        with tk.Checkpointer(run, {"w": np.ones(1)}) as saver:
            stops = []
            for step in range(1, 6):
                step in (2, 4) and os.kill(os.getpid(), signal.SIGHUP)
                stops.append(saver.end_step())
    assert stops == [False, True, False, True, False] and seen == [[2], [2, 4]]


def test_a_request_without_a_handler_stands_until_the_run_is_closed():
    with tk.Run("run") as run:
        run.should_stop()
        os.kill(os.getpid(), signal.SIGUSR1)
        assert run.should_stop()
        run.save(1, {"w": np.ones(1)})
        assert run.should_stop() and run.stop_signal == signal.SIGUSR1
    with run:
        assert not run.should_stop()


@pytest.mark.parametrize("chains", [False, True])
def test_a_handler_that_is_installed_later_also_waits_for_the_save(chains):
    seen = []

    def later(number, frame):
        seen.append(("later", saved_steps()))
        chains and displaced(number, frame)

    with handling(signal.SIGTERM, lambda *_: seen.append("first")):
        with tk.Checkpointer("run", {"w": np.ones(1)}) as saver:
            displaced = signal.signal(signal.SIGTERM, later)
            saver.end_step()
            os.kill(os.getpid(), signal.SIGTERM)
            assert [saver.end_step(), saver.end_step()] == [True, False]
        assert signal.getsignal(signal.SIGTERM) is later
    assert seen == [("later", [2]), *["first"] * chains]


def test_a_signal_to_the_whole_job_leaves_the_loaders_workers_to_finish_the_step():
    script = """
        import os, subprocess, time, torch, tensorkeep as tk
        loader = torch.utils.data.DataLoader(torch.ones(400, 2), 2, num_workers=2)
        with tk.Checkpointer("run", {"model": torch.nn.Linear(2, 2), "loader": loader}, every_minutes=10) as saver:
            for number, batch in enumerate(loader, 1):
                if number == 12:
                    subprocess.run(["bash", "-c", f"kill -TERM -- -{os.getpid()}"], start_new_session=True)
                    time.sleep(0.3)
                if number % 10 == 0:
                    saver.end_step()
    """
    done = subprocess.run(python(script), start_new_session=True, capture_output=True, text=True, timeout=100)
    assert done.returncode == 128 + signal.SIGTERM and saved_steps() == [2], done.stderr


def test_the_last_step_is_saved_within_an_except_block():
    try:
        raise MemoryError
    except MemoryError:
        with tk.Checkpointer("run", {"w": np.ones(100_000)}) as saver:
            saver.end_step()
        saver.end_step()
        saver.close()
    assert saved_steps() == [1, 2]


@pytest.mark.parametrize("has_begun_another", [False, True])
def test_after_an_exception_it_is_saved_only_if_it_is_whole(has_begun_another, recwarn):
    model = torch.nn.Linear(1, 1)
    saver = tk.Checkpointer("run", {"model": model})
    try:
        saver.end_step()
        has_begun_another and model.bias.detach().add_(1)
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        saver.close()
    assert saved_steps() == ([] if has_begun_another else [1])
    assert any("step 1 was not saved" in str(told.message) for told in recwarn) == has_begun_another


def test_no_rank_waits_at_a_steps_end_and_all_stop_at_the_same():
    first_is_through = threading.Event()

    def train(rank):
        run = tk.Run("run", rank=rank, world_size=2, signals=False, timeout=60)
        with tk.Checkpointer(run, {"w": np.ones(1)}) as saver:
            assert rank == 0 or first_is_through.wait(60)
            while not saver.end_step():
                first_is_through.set()
                (rank, saver.step) == (1, 5) and run.request_stop()
                time.sleep(0.001)
        return saver.step

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, range(2))
    assert first == second > 5 and saved_steps() == [first]


def test_a_fused_step_counts_as_begun():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    saver = tk.Checkpointer("run", {"model": model, "optimizer": optimizer})
    model(torch.ones(1)).backward()
    try:
        saver.end_step()
        optimizer.step()
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.warns(tk.TensorkeepWarning, match="step 1 was not saved"):
            saver.close()


def test_a_signal_after_the_last_step_ends_the_program_once_that_is_saved():
    script = """
        import os, signal, numpy as np, tensorkeep as tk
        with tk.Checkpointer("run", {"w": np.ones(1)}) as saver:
            saver.end_step()
            os.kill(os.getpid(), signal.SIGTERM)
    """
    assert subprocess.run(python(script), timeout=100).returncode == -signal.SIGTERM and saved_steps() == [1]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_runs_give_the_signals_back_in_whatever_order_they_are_closed(order):
    with handling(signal.SIGTERM, print):
        runs = [tk.Run(f"run{number}").__enter__() for number in range(3)]
        for number in order:
            runs[number].close()
        assert signal.getsignal(signal.SIGTERM) is print
