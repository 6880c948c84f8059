"""What our runs store: only what changed, side files, and the model alone of older steps."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import COMMAND, assert_same, cli, cli_json, flip, python, refused, snapshot, unpack_real_run
from transformers import GPT2Config, GPT2LMHeadModel

import tensorkeep as tk


def bytes_on_disk(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}.values())


def tiny_gpt(seed):
    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(vocab_size=4000, n_positions=16, n_embd=32, n_layer=1, n_head=2))


def fine_tune(run, steps, **options):
    """Trains only the last norm. Returns the state, and the weights of each step."""
    model = tiny_gpt(0).requires_grad_(False)
    trained = list(model.transformer.ln_f.requires_grad_(True).parameters())
    state, weights = {"model": model, "optimizer": torch.optim.Adam(trained, 0.1)}, {}
    for step in steps:
        tokens = torch.randint(4000, (2, 8))
        model(tokens, labels=tokens).loss.backward()
        state["optimizer"].step()
        run.save(step, state, {"loss": abs(step - 2.2)}, **options)
        weights[step] = {name: value.clone() for name, value in model.state_dict().items()}
    run.wait()
    return state, weights


def test_a_frozen_base_takes_three_copies_and_each_step_is_whole_alone():
    run = tk.Run("run")
    state, weights = fine_tune(run, range(1, 9))
    one = bytes_on_disk(run.latest().path)
    assert bytes_on_disk("run") < 3.3 * one
    shutil.copytree(run.latest().path, "alone")
    assert_same(tk.load("alone")["model"], weights[8])
    stored = {name: value for path in Path("alone").glob("*.model*") for name, value in load_file(path).items()}
    assert np.array_equal(stored["model/transformer.wpe.weight"], weights[8]["transformer.wpe.weight"])

    # Neither requires_grad nor the tensor's version knows of this change.
    state["model"].transformer.wte.weight.numpy()[17, 3] += 1
    run.save(9, state)
    assert_same(tk.load(run.latest())["model"], state["model"].state_dict())
    assert_same(tk.load(run.history()[6])["model"], weights[7])


def test_a_link_to_a_shared_file_keeps_only_the_step_that_it_names():
    run = tk.Run("run", keep_last=2, keep_best=0)
    state, _ = fine_tune(run, range(1, 4))
    os.symlink(next(Path(run.latest().path).glob("*unchanged*")), "run/base.safetensors")
    for step in range(4, 10):
        run.save(step, state)
    assert [entry.step for entry in run.history() if entry.state == "complete"] == [3, 8, 9]


def test_older_steps_keep_their_model_and_the_best_loads_with_its_side_files():
    tiny_gpt(1).save_pretrained("base")
    Path("base/.env").write_text("TOKEN=1")
    run = tk.Run("run", keep_best=2, keep_resumable=1, files="base")
    state, weights = fine_tune(run, range(1, 6), files={"notes/card.md": b"# Tiny"})
    kept = [(entry.step, entry.resumable) for entry in run.history() if entry.state == "complete"]
    assert kept == [(2, False), (3, False), (5, True)] and cli("history", "run").stdout.count("model only") == 2
    assert len(list(Path("run").glob("*/*.state.*"))) == 1 and tk.verify(run)

    cli("average", "run", "--best", 3, "-o", "model/")
    assert set(snapshot("model")) == {
        f"model/{name}"
        for name in ("config.json", "generation_config.json", "model.safetensors", "notes", "notes/card.md")
    }
    mean = sum(weights[step]["transformer.ln_f.bias"].double() for step in (2, 3, 5)) / 3
    assert torch.equal(GPT2LMHeadModel.from_pretrained("model").transformer.ln_f.bias, mean.float())

    with pytest.raises(tk.MismatchError, match="kept only its model"):
        run.restore(state, best=True)
    assert run.restore({"model": state["model"]}, best=True) == 2
    assert_same(state["model"].state_dict(), weights[2])
    assert run.restore(state) == 5

    cli("convert", "run", "last/")
    assert_same(GPT2LMHeadModel.from_pretrained("last").state_dict(), weights[5])
    cli("convert", "run", "last.ckpt")
    assert_same(torch.load("last.ckpt", weights_only=False)["model"], weights[5])

    flip(f"{run.latest().path}/notes/card.md", 3)
    assert "damaged" in refused("convert", "run", "again/")
    assert "card.md" in cli("verify", "run", status=1).stdout


@pytest.mark.parametrize("name", ["../up.json", "/top.json", "manifest.json", "rank-1.safetensors", ".hidden", "a\nb"])
def test_a_side_file_stays_within_its_step(name):
    with pytest.raises(tk.Error, match="cannot name a side file"):
        tk.Run("run").save(1, {"w": np.ones(1)}, files={name: b""})
    assert snapshot() == {}


def test_weights_that_are_put_into_a_step_are_neither_restored_nor_exported():
    with tk.Run("run") as run:
        run.save(1, {"a": np.ones(2), "b": np.ones(2)}, files={"config.json": b"{}"})
    step = run.latest().path
    tk.save({"a": np.zeros(2), "b": np.zeros(2)}, f"{step}/model.safetensors")
    cli("convert", "run", "out/", "--shard-size", 16)
    assert tk.load("out")["a"].all() and not Path("out/model.safetensors").exists()
    os.remove(f"{step}/manifest.json")
    assert "its manifest is missing" in refused("ls", step)
    with pytest.warns(match="damaged"), pytest.raises(tk.DamagedError):
        run.restore({"a": np.zeros(2), "b": np.zeros(2)})


def test_large_plain_values_come_back_as_they_were():
    plain = {
        "buffer": os.urandom(60_000_000),
        "text": "\0 é\udcff" * 10_000,
        "file": os.fsdecode(b"caf\xe9.wav"),
        "losses": [float("inf"), -0.0, *np.random.default_rng(0).random(5000).tolist()],
        "order": tuple(range(-2000, 2000)),
        "mixed": [1, 2.0, True] * 1000,
    }
    with tk.Run("run") as run:
        run.save(1, {"w": np.ones(1), **plain})
    assert Path(run.latest().path, "manifest.json").stat().st_size < 50_000
    loaded = tk.load("run")
    assert {name: repr(loaded[name]) for name in plain} == {name: repr(value) for name, value in plain.items()}
    assert not any("tensorkeep_values" in name for name in tk.open("run"))


@pytest.mark.parametrize(
    ("trainer", "removed"),
    [
        ("huggingface", {"optimizer.pt", "scheduler.pt", "rng_state.pth"}),
        ("huggingface_lora", {"optimizer.pt", "scheduler.pt", "rng_state.pth"}),
        ("deepspeed_zero2", set()),
        ("deepspeed_zero3", set()),
        ("lightning", set()),
        ("speechbrain", set()),
    ],
)
def test_other_trainers_saves_lose_only_files_that_hold_no_weights(trainer, removed):
    expected = unpack_real_run(trainer)
    before = snapshot("run")
    best = cli("best", "run").stdout
    cli("prune", "run", "--keep-resumable", 1)
    assert snapshot("run") == before
    cli("prune", "run", "--keep-resumable", 1, "--apply")
    after = snapshot("run")
    gone = before.keys() - after.keys()
    assert after.items() <= before.items() and {Path(path).name for path in gone} == removed
    assert len(gone) == len(removed) * (len(expected["saves"]) - 1)
    assert not any(path.startswith(latest + "/") for path in gone for latest in expected["latest"])
    assert cli("best", "run").stdout == best


def test_an_optimizer_stays_if_it_has_master_weights_or_the_newest_has_none():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    for step in (1, 2, 3):
        torch.save(model.state_dict(), f"model_step{step}.pt")
        master = {"fp32_from_fp16_params": [model.weight.data]} if step == 1 else {}
        torch.save(optimizer.state_dict() | master, f"optimizer_step{step}.pt")
    plan = cli_json("prune", ".", "--keep-resumable", 1)["keep"]
    assert [one.get("shed") for one in plan] == [None, ["optimizer_step2.pt"], None]
    Path("optimizer_step3.pt").write_bytes(Path("optimizer_step3.pt").read_bytes()[:500])
    cli("prune", ".", "--keep-resumable", 1, "--apply")
    assert Path("optimizer_step2.pt").exists()


@pytest.mark.parametrize(
    ("name", "content", "goes"),
    [
        ("scaler.pt", {"scale": 1024.0, "_growth_tracker": 3}, True),
        ("scaler.pt", {"mean": torch.ones(4), "std": torch.ones(4)}, False),
        ("custom_checkpoint_0.pkl", {"log_vars": torch.ones(3)}, False),
        ("optimizer.pt", {"state": {0: {"momentum_buffer": torch.ones(64)}}, "param_groups": []}, True),
        ("optimizer.pt", {"state": {0: {"slow_buffer": torch.ones(64)}}, "param_groups": []}, False),
        ("optimizer.pt", {"state": {}, "param_groups": [], "model": {"fc.weight": torch.ones(2)}}, False),
    ],
)
def test_a_file_named_as_state_goes_only_if_all_in_it_is_known(name, content, goes):
    for step in (1, 2):
        tk.save({"fc.weight": np.ones(4, np.float32)}, f"checkpoint-{step}/model.safetensors")
        torch.save(content, f"checkpoint-{step}/{name}")
    said = cli("prune", ".", "--keep-resumable", 1, "--apply").stderr
    assert Path("checkpoint-1", name).exists() == ("nothing is taken from 1 older" in said) == (not goes)


def test_damage_that_a_restore_by_number_finds_does_not_reach_the_next_step():
    run = tk.Run("run", keep_last=1, keep_best=0)
    state, _ = fine_tune(run, range(1, 4))
    shared = next(Path(run.latest().path).glob("*unchanged*"))
    before = shared.stat()
    flip(shared, -5)
    os.utime(shared, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(tk.DamagedError):
        run.restore(state, step=3)
    with pytest.warns(match="is damaged, so its content is written again"):
        run.save(4, state)
        run.wait()
    assert tk.verify(run)


def test_repair_from_the_command_line():
    with tk.Run("run") as run:
        for step in (1, 2, 3):
            run.save(step, {"w": np.float32([step])}, {"wer": 1 / step})
    assert "needs no repair" in cli("repair", "run").stdout
    for number in (2, 3):
        os.remove(f"run/tensorkeep-journal/000000000{number}.record")
    before = snapshot()
    for command in (["latest"], ["best"], ["history"], ["info"], ["ls"], ["prune", "--keep-last", 1]):
        assert "does not list steps 2, 3" in cli(command[0], "run", *command[1:]).stderr
    assert "recover and pin  wer=0.5" in cli("repair", "run").stdout and snapshot() == before
    cli("repair", "run", "--apply")
    assert cli("verify", "run").stderr == "" and run.prune(keep_last=1) == []
    assert cli("unpin", "run", "--recovered").stdout == "unpinned 3 steps\n"
    assert [entry.step for entry in run.prune(keep_last=1)] == [1, 2]
    assert "not a run that tensorkeep wrote" in refused("repair", ".")


def test_what_a_dead_process_began_is_cleared_and_a_live_ones_is_not():
    count = 100_000_000
    header = json.dumps({"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}}).encode()
    with open("large.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 4 * count)
    os.mkdir("out")
    writer = subprocess.Popen([COMMAND, "convert", "large.safetensors", "out/large.pt"])
    while not os.listdir("out"):
        time.sleep(0.001)
    writer.send_signal(signal.SIGSTOP)
    (partial,) = os.listdir("out")
    elsewhere = [Path(f"out/.m.pt.00000000-{process}-12345678.tk-partial") for process in (1, 2)]
    for path, age in zip(elsewhere, (0, 7200), strict=True):
        path.touch()
        os.utime(path, (time.time() - age,) * 2)
    tk.save({"w": np.ones(1)}, "out/m.npz")
    assert set(os.listdir("out")) == {partial, elsewhere[0].name, "m.npz"}
    writer.kill()
    writer.wait()
    tk.save({"w": np.ones(1)}, "out/m.npz")
    assert set(os.listdir("out")) == {elsewhere[0].name, "m.npz"}


def test_more_shards_than_a_process_may_have_open():
    tk.save({f"w{i}": np.full(4, i, np.float32) for i in range(200)}, "m/model.safetensors", shard_size=16)
    code = "import tensorkeep as tk; tk.average(['m'] * 3, 'mean.npz')"
    subprocess.run(python(code), check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48)))
    assert_same(tk.load("mean.npz"), tk.load("m"))
