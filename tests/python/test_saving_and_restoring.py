import copy
import io
import random
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from support import flip, python
from torch import nn

import tensorkeep as tk

TRAIN = [sys.executable, Path(__file__).with_name("train_torch.py")]


def network(seed, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def losses_of(*arguments, status=0):
    done = subprocess.run([*TRAIN, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return dict(line.split() for line in done.stdout.splitlines() if line[:1].isdigit())


@pytest.mark.parametrize("loop", ["plain", "lightning"])
@pytest.mark.frameworks
def test_a_training_that_is_stopped_gives_the_same_losses(loop):
    unbroken = losses_of(loop, "unbroken")
    assert len(unbroken) == 24
    # An epoch has six steps: killed within one, terminated within one, and killed just after one's end.
    resumed = losses_of(loop, "run", "KILL", 4, status=-signal.SIGKILL)
    resumed |= losses_of(loop, "run", "TERM", 9, status=128 + signal.SIGTERM)
    assert tk.Run("run").latest().step == 9 and Path("handled").read_text() == "9"
    resumed |= losses_of(loop, "run", "KILL", 13, status=-signal.SIGKILL)
    assert tk.Run("run").latest().step == 12
    assert resumed | losses_of(loop, "run") == unbroken


def test_the_file_holds_the_values_at_the_call():
    state = {"w": torch.ones(5_000_000), "a": np.ones(3), "counters": {"step": 1, "seen": [1]}}
    with tk.Run("run") as run:
        run.save(1, state)
        state["w"].zero_()
        state["a"][:] = 0
        state["counters"]["step"] = 2
        state["counters"]["seen"].append(2)
    assert run.restore(state) == 1
    assert state["w"].min() == 1 and state["a"].min() == 1 and state["counters"] == {"step": 1, "seen": [1]}


def test_memory_stays_flat():
    script = """
        import resource, numpy as np, tensorkeep as tk
        state, peaks = {"w": np.ones(2_000_000)}, []
        with tk.Run("run", keep_last=1) as run:
            for step in range(100):
                run.save(step, state)
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(peaks[-1] - peaks[5])
    """
    assert int(subprocess.check_output(python(script))) < 12_000


def test_a_failure_is_raised_at_the_latest_at_exit():
    script = """
        import resource, sys, numpy as np, tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        tk.Run("run", keep_last=1).save(int(sys.argv[1]), {"w": np.ones(int(sys.argv[1]))})
    """
    subprocess.run(python(script, 10), check=True)
    done = subprocess.run(python(script, 10**6), capture_output=True, text=True)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert [entry.step for entry in tk.Run("run").history()] == [10]


def test_a_fork_in_mid_save_does_no_harm():
    script = """
        import os, sys, torch, tensorkeep as tk
        run, state = tk.Run("run"), {"w": torch.ones(20_000_000)}
        for step in range(3):
            run.save(step, state)
            if (child := os.fork()) == 0:
                del run
                sys.exit(0)
            assert sum(torch.utils.data.DataLoader(range(4), num_workers=2)) == 6
            assert os.waitpid(child, 0)[1] == 0
    """
    subprocess.run(python(script), check=True, timeout=120)
    report = tk.verify("run")
    assert report and len(report.checkpoints) == 3


def test_sigterm_still_ends_a_program_that_never_asks():
    script = """
        import os, signal, time, numpy as np, tensorkeep as tk
        with tk.Run("run") as run:
            run.save(1, {"w": np.ones(5_000_000)})
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
    """
    assert subprocess.run(python(script), timeout=50).returncode == -signal.SIGTERM
    assert tk.Run("run").latest().step == 1


def test_generators_and_odd_containers_come_back():
    model = network(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def state():
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 1, 3])
        return {"scheduler": scheduler, "own": np.random.default_rng(), "torch": torch.Generator(), "seen": {1}}

    def draws(state):
        own = state["own"].random(), torch.rand(1, generator=state["torch"])
        return random.random(), np.random.rand(), torch.rand(1), *own

    saved, fresh = state(), state()
    saved["seen"].add(2)
    run = tk.Run("run")
    run.save(1, saved)
    expected = draws(saved)
    run.restore(fresh)
    assert draws(fresh) == expected and fresh["seen"] == {1, 2}
    assert sorted(fresh["scheduler"].milestones.elements()) == [1, 1, 3]
    with pytest.raises(TypeError, match=r"'data/loader' is a DataLoader.*\n.*StatefulDataLoader"):
        run.save(2, {"data": {"loader": torch.utils.data.DataLoader([1])}})


def test_a_misfit_is_one_message_and_changes_nothing():
    saved = nn.ModuleDict({"backbone": network(0), "head": nn.Linear(2, 9)})
    live = nn.ModuleDict({"encoder": network(1), "head": nn.Linear(2, 5)})
    before = copy.deepcopy(live)
    run = tk.Run("run")
    run.save(1, {"model": saved})
    with pytest.raises(tk.MismatchError) as caught:
        run.restore({"model": live, "optimizer": torch.optim.Adam(live.parameters())})
    for part in (
        'missing in "model": "encoder.0.weight"',
        'unexpected in "model": "backbone.0.weight"',
        '"head.bias" is float32 [9]',
        'rename={"backbone.": "encoder."}',
        'missing: "optimizer"',
    ):
        assert part in str(caught.value)
    assert same_weights(live, before)
    with pytest.warns(tk.TensorkeepWarning, match="only in part"):
        run.restore(live, partial=True, rename={"backbone.": "encoder."})
    assert same_weights(live["encoder"], saved["backbone"]) and same_weights(live["head"], before["head"])


def test_damage_changes_nothing_and_never_starts_afresh():
    run, live = tk.Run("run"), network(1)
    assert run.restore(live) is None
    with pytest.raises(tk.NotFoundError, match="timed out"):
        run.restore(live, wait=0.1)
    run.save(1, {"model": network(0, 500)})
    live = network(1, 500)
    flip(f"{run.latest().path}/rank-00000.model.safetensors", 5000)
    with pytest.warns(tk.TensorkeepWarning), pytest.raises(tk.DamagedError, match="every checkpoint is damaged"):
        run.restore(live)
    assert same_weights(live, network(1, 500))


def test_the_best_and_the_average_of_the_best():
    run, live = tk.Run("run", metric="wer"), nn.Linear(1, 1)
    for step, wer in enumerate([0.2, 0.9, 0.1, 0.5], 1):
        nn.init.constant_(live.weight, step)
        run.save(step, {"model": live}, {"wer": torch.tensor(wer)})
    assert (run.restore(live, best=True), live.weight.item()) == (3, 3)
    assert (run.restore(live, best=2), live.weight.item()) == (3, 2)
    assert (run.restore(live, step=1), live.weight.item()) == (1, 1)


@pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")
def test_any_format_goes_into_a_model():
    source = network(0)
    source.tied = nn.Linear(3, 4)
    source.tied.weight = source[0].weight
    optimizer = torch.optim.Adam(source.parameters())
    source[0](torch.ones(3)).sum().backward()
    optimizer.step()
    wrapped = {f"module.{name}": value for name, value in source.state_dict().items()}
    torch.save({"state_dict": wrapped, "optimizer_states": [optimizer.state_dict()], "global_step": 7}, "a.ckpt")
    torch.save({"model": source}, "whole.pt")
    save_model(source, "a.safetensors")
    tk.convert("a.ckpt", "tf", format="tf", model_only=True)
    for path in ("whole.pt", "a.safetensors", "tf", "a.ckpt"):
        live = copy.deepcopy(source).to(torch.float64)
        for parameter in live.parameters():
            nn.init.zeros_(parameter)
        tk.restore(live, path)
        assert same_weights(live.float(), source), path
    fresh = torch.optim.Adam(live.parameters())
    assert tk.restore({"model": live, "optimizer": fresh}, "a.ckpt") == 7
    assert torch.equal(fresh.state[live[0].bias]["exp_avg"], optimizer.state[source[0].bias]["exp_avg"])
    with pytest.raises(tk.MismatchError, match="another kind"):
        tk.restore({"model": live, "optimizer": torch.optim.RMSprop(live.parameters())}, "a.ckpt")


@pytest.mark.frameworks
def test_jax_state():
    import jax
    import optax
    from flax.training.train_state import TrainState

    def state(seed):
        params = {"dense": {"kernel": jax.random.normal(jax.random.key(seed), (2, 2), "bfloat16")}}
        return {
            "train": TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1)),
            "key": jax.random.key(seed),
        }

    saved, live = state(0), state(1)
    saved["train"] = saved["train"].apply_gradients(grads=saved["train"].params)
    run = tk.Run("run")
    run.save(1, saved)
    run.restore(live)
    assert all(
        (a == b) is True or (a == b).all() for a, b in zip(jax.tree.leaves(live), jax.tree.leaves(saved), strict=True)
    )
    assert isinstance(live["train"].params["dense"]["kernel"], jax.Array)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(is_terminal):
    output = io.StringIO()
    output.isatty = lambda: is_terminal
    progress = tk.Progress(epochs=2, file=output)
    for epoch in range(2):
        for batch in progress.epoch([1, 2, 6], epoch):
            progress.record(loss=torch.tensor(batch + epoch))
    text = output.getvalue()
    assert "Epoch 2/2" in text and "3/3" in text and text.rstrip().endswith("loss=4]")
    assert ("\r" in text) == is_terminal and text.count("\n") == 2


@pytest.mark.parametrize("period", [1, 2])
def test_memory_watch_names_a_leak(period):
    class Leak:
        pass

    watch, leaks = tk.MemoryWatch("run"), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            assert not {"MemorySample", "Counter"} & watch.end_epoch().types.keys()
    with pytest.warns(tk.TensorkeepWarning, match=r"grows steadily.*Leak.*test_saving_and_restoring.py"):
        for epoch in range(10):
            if epoch % period == 0:
                # So large a block comes from the system, and not from memory that an earlier test has freed.
                leaks += [b"x" * 40_000_000, *(Leak() for _ in range(1000))]
            watch.end_epoch()
    watch.close()
    watch.run.report("report.html")
    assert re.search("grows steadily.*Leak.*test_saving_and_restoring.py", Path("report.html").read_text())
