"""Builds small run folders under "run", and asks the command about them."""

import os
from pathlib import Path

import numpy as np
from support import cli, cli_json, names, refused

import tensorkeep as tk

EPOCHS = [f"epoch{epoch}.pt" for epoch in range(1, 5)]


SCORES = [(1, 0.9, 0.9), (2, 0.2, 0.8), (3, 0.5, 0.7), (4, 0.6, 0.1)]


TABLE = "epoch,val_loss\n1,0.9\n2,0.2\n3,0.5\n4,0.6\n"


def make(files, folder="run", times=None):
    """`files` is a list of names, or maps each to Lightning's epoch and step."""
    Path(folder).mkdir(parents=True)
    for index, name in enumerate(files):
        state = {"w": np.ones(1, "f4")}
        if isinstance(files, dict):
            epoch, step = files[name]
            state = {"state_dict": state, "epoch": epoch, "global_step": step, "pytorch-lightning_version": "2.4"}
        tk.save(state, "saved.pt")
        os.rename("saved.pt", f"{folder}/{name}")
        os.utime(f"{folder}/{name}", (1e9 + (times[index] if times else index),) * 2)


def left_by_prune(*options, folder="run"):
    cli("prune", folder, "--keep-last", 1, "--apply", *options)
    return sorted(path.name for path in Path(folder).iterdir() if path.suffix in (".pt", ".pth", ".ckpt"))


def best(log, *options):
    Path("log").write_text(log)
    return names(cli("best", "run", "--log", "log", *options))


def doubt(log, *options):
    Path("log").write_text(log)
    return refused("best", "run", "--log", "log", *options)


LOSSES = {1: 0.9, 2: 0.2, 3: 0.6, 4: 0.3}


def state(value=0, size=1, **records):
    return {"model": {"w": np.full(size, value, "f4")}, **records}


def lay_out(files):
    """Writes texts and states under "run", each later than the one before."""
    for index, (name, content) in enumerate(files.items()):
        path = Path("run", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            tk.save(content, "saved.pt")
            os.rename("saved.pt", path)
        os.utime(path, (1e9 + index,) * 2)


def chosen(command, *options):
    return names(cli(command, "run", *options))


def doomed():
    return [Path(one["path"]).name for one in cli_json("prune", "run", "--keep-last", 1)["delete"]]


def mean(*options):
    cli("average", "run", *options, "-o", "mean.pt", "--force")
    return tk.load("mean.pt")["model"]["w"][0]
