"""Whatever lies in a folder, pruning takes nothing but superseded saves."""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, cli, snapshot, truncate

import tensorkeep as tk

HOUR = 3600


def weights(value, names=("a.weight", "b.weight")):
    return {name: np.full(64, value, "f4") for name in names}


def optimizer():
    return {"state": {0: {"exp_avg": np.ones(64, "f4")}}, "param_groups": [{}]}


def one_file(path, step):
    tk.save({"model": weights(step), "optimizer": optimizer()}, f"{path}.pt")


def with_optimizer_beside(path, step):
    tk.save(weights(step), f"{path}.safetensors")
    tk.save(optimizer(), f"{path}_optimizer.pt")


def shards_with_index(path, step):
    tk.save(weights(step), f"{path}.safetensors", shard_size=256)


def a_file_for_each_rank(path, step):
    for rank in (0, 1, 2):
        tk.save(weights(step), f"{path}_rank{rank}.pt")


def tensorflow_prefix(path, step):
    tk.save(weights(step), path, format="tf")


def folder_of_parts(path, step):
    tk.save(weights(step), f"{path}/unet/model.safetensors", shard_size=256)
    tk.save(weights(-step), f"{path}/critic.pt")
    tk.save(optimizer(), f"{path}/optimizer.bin")
    Path(path, "unet/config.json").write_text(json.dumps({"width": 64}))


def folder_of_ranks(path, step):
    for rank in (0, 1):
        tk.save(weights(step), f"{path}/mp_rank_0{rank}_model_states.pt")


LAYOUTS = [
    one_file,
    with_optimizer_beside,
    shards_with_index,
    a_file_for_each_rank,
    tensorflow_prefix,
    folder_of_parts,
    folder_of_ranks,
]


def files_under(folder):
    return {path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink()}


class Folder:
    """A run's folder, and the truth about it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layout = LAYOUTS[seed % len(LAYOUTS)]
        self.word = self.random.choice(["step_", "epoch", "checkpoint-", "net-iter"])
        self.clock = 1e9
        #: The files of the current training's saves, by step.
        self.saves = {}
        self.cut = set()
        self.scores = {}
        Path("run").mkdir()

    def write(self, action):
        before = files_under("run")
        action()
        self.clock += HOUR
        written = files_under("run") - before
        for file in written:
            for path in (file, *file.parents[:-2]):
                os.utime(path, (self.clock,) * 2)
        return written

    def save(self, step):
        return self.write(lambda: self.layout(f"run/{self.word}{step}", step))

    def train(self):
        if self.random.random() < 0.3:
            # An earlier training, which came further or saved at other steps.
            for step in self.random.choice([[700, 800, 900], [15, 25, 95]]):
                self.save(step)
        for step in range(10, 10 * self.random.randint(4, 7), 10):
            self.saves[step] = self.save(step)
        if self.random.random() < 0.7:
            self.scores = {step: self.random.random() for step in self.saves}
            column = "epoch" if self.word == "epoch" else "step"
            rows = [f"{step},{self.scores.get(step, '')}\n" for step in range(1, max(self.saves) + 1)]
            Path("run/metrics.csv").write_text(f"{column},val_loss\n" + "".join(rows))

    def any_save(self):
        return self.random.choice(sorted(self.saves))

    def add_stray(self):
        name = self.random.choice(["resnet50.pth", "avg_3.pt", "pretrained.safetensors", "vit_b_16.pth", "best.pt"])
        self.write(lambda: tk.save(weights(0, ["other.weight"]), f"run/{name}"))

    def add_sharded_model(self):
        self.write(lambda: tk.save(weights(0, "abc"), "run/base.safetensors", shard_size=256))

    def add_nested_run(self):
        name = self.random.choice(["ablation", "model_1", f"{self.word}5"])
        for step in (1, 2, 3):
            self.write(lambda step=step: one_file(f"run/{name}/epoch_{step}0", step))

    def add_link(self):
        target = self.random.choice(sorted(self.saves[self.any_save()]))
        link = Path("run", self.random.choice(["deployed", "exports/v1/model"]))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))

    def cut_a_file(self):
        step = self.random.choice([max(self.saves), self.any_save()])
        file = self.random.choice(sorted(self.saves[step]))
        times = (file.stat().st_mtime,) * 2
        truncate(file, file.stat().st_size // 2)
        os.utime(file, times)
        self.cut.add(step)

    def disturb(self):
        events = [self.add_stray, self.add_sharded_model, self.add_nested_run, self.add_link, *[self.cut_a_file] * 2]
        for event in self.random.sample(events, self.random.randint(0, 4)):
            event()


def prune_and_judge(seed):
    """Returns how many saves went."""
    folder = Folder(seed)
    folder.train()
    folder.disturb()
    before = snapshot("run")
    done = subprocess.run([COMMAND, "prune", "run", "--keep-last", "1", "--apply"], capture_output=True, text=True)
    assert done.returncode in (0, 1, 2), done.stderr
    after = snapshot("run")
    # A link that dangles reads as False.
    assert all(before[name] == content for name, content in after.items())
    if done.returncode:
        assert after == before
    gone = {Path(name) for name in before.keys() - after.keys() if before[name] is not False}
    deleted = [step for step, files in folder.saves.items() if files & gone]
    assert gone == {file for step in deleted for file in folder.saves[step]}, done.stdout
    sound = sorted(folder.saves.keys() - folder.cut)
    assert all(sound and step < sound[-1] for step in deleted), done.stdout
    wanted = {sound[-1], min(sound, key=lambda step: folder.scores.get(step, -step))} if sound else set()
    assert not wanted & set(deleted), done.stdout
    if not done.returncode and not folder.cut:
        cli("verify", cli("latest", "run").stdout.strip())
    return len(deleted)


@pytest.mark.parametrize("first", range(0, 210, 35))
def test_only_superseded_saves_go_and_the_newest_and_the_best_stay_whole(first, monkeypatch, tmp_path):
    pruned = 0
    for seed in range(first, first + 35):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        pruned += prune_and_judge(seed) > 0
    # Refusing everything would be safe too.
    assert pruned >= 20
