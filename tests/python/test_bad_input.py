"""Files that are no checkpoints, or that ask for too much."""

import json
import struct
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint
from safetensors.numpy import save_file
from state_dicts import weights
from support import cli, cli_json, flip, refused

import tensorkeep as tk


def test_impostors_are_named():
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"
    cases = {
        pointer: "LFS pointer, not the file itself, which has 548105171",
        "": "empty",
        "<!DOCTYPE html>": "web page",
    }
    for content, cause in cases.items():
        Path("model.safetensors").write_text(content)
        assert cause in refused("ls", "model.safetensors")
    assert "no such file" in refused("ls", "nothing")


def test_paths_inside_a_file_stay_inside_its_folder():
    save_file({"w": np.ones(1)}, "secret.safetensors")
    Path("model").mkdir()
    for shard in ("../secret.safetensors", str(Path("secret.safetensors").resolve())):
        Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
        assert "outside its own folder" in refused("ls", "model")
    Path("model/shard").symlink_to("../secret.safetensors")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "shard"}}))
    assert list(tk.open("model")) == ["w"]
    save_file({"../../escape\x1b[2J": np.ones(1)}, "names.safetensors")
    assert "\x1b" not in cli("ls", "names.safetensors").stdout
    assert "not safe" in refused("convert", "names.safetensors", "names.npz")


def test_limits():
    save_file({f"t{i}": np.float32([i]) for i in range(100_000)}, "many.safetensors")
    for name in ("many.pt", "many.index", "many.npz", "many.msgpack"):
        cli("convert", "many.safetensors", name)
        assert cli_json("diff", "many.safetensors", name)["compared"] == 100_000
    Path("huge.safetensors").write_bytes(struct.pack("<Q", 200_000_000) + b'{"a":')
    assert "the limit is 100000000" in cli("ls", "huge.safetensors", status=2).stderr
    torch.save({"w": torch.zeros(1).expand(2**40)}, "bomb.pt")
    assert "limit on expansion" in cli("ls", "bomb.pt", "--hash", status=2).stderr


def test_a_damaged_magic_number_is_damage():
    torch.save(weights(1), "a.pt")
    flip("a.pt", 0)
    assert cli_json("verify", "a.pt", status=1)["checkpoints"][0]["status"] == "damaged"
    Path("notes.txt").write_text("no checkpoint")
    assert "known format" in refused("verify", "notes.txt")
