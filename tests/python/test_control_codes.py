"""Text that others wrote cannot steer the terminal."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import COMMAND, cli, cli_json

import tensorkeep as tk

HOSTILE = "a\x1b[2J\x7f\x9b31m\u202e\r\nforged"


def assert_harmless(shown):
    assert not re.search("[\0-\t\v-\x1f\x7f-\x9f\u202e]|^forged", shown, re.MULTILINE), ascii(shown)


def on_terminal(*arguments):
    """Both streams, as a terminal gets them."""
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([COMMAND, *arguments], stdout=theirs, stderr=theirs):
        os.close(theirs)
        try:
            while more := os.read(ours, 1 << 16):
                shown += more
        except OSError:  # That is how Linux says that the other end is closed.
            pass
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


def test_names_and_values_in_a_file_are_spelled_out():
    torch.save({HOSTILE: torch.ones(2), "notes": {HOSTILE: HOSTILE}}, f"{HOSTILE}.pt")
    torch.save({"w": torch.ones(2)}, "plain.pt")
    for command, *rest in (["ls"], ["info"], ["verify"], ["show", "notes"], ["show", HOSTILE], ["diff", "plain.pt"]):
        for style in ([], ["--json"]):
            shown = on_terminal(command, f"{HOSTILE}.pt", *rest, *style)
            assert_harmless(shown)
            assert "31m" in shown
    assert_harmless(on_terminal("convert", f"{HOSTILE}.pt", f"{HOSTILE}.npz"))
    assert_harmless(on_terminal("ls", f"{HOSTILE}.absent"))
    assert "\\x9b" in on_terminal("ls", os.fsdecode(b"\x9b.absent"))
    assert cli_json("show", f"{HOSTILE}.pt", "notes")["value"] == {HOSTILE: HOSTILE}


def test_scores_and_folders_of_a_run_are_spelled_out():
    with tk.Run(HOSTILE) as run:
        run.save(1, {"w": np.ones(2)}, metrics={"loss": 1})
    Path("scores.json").write_text(json.dumps({HOSTILE: 0.5}))
    evaluator = "sh -c 'cat scores.json' sh"
    for command, *rest in (["watch", "-n", "1", "--exec", evaluator], ["history"], ["latest"], ["best"], ["info"]):
        shown = on_terminal(command, HOSTILE, *rest)
        assert_harmless(shown)
        assert "31m" in shown
    assert_harmless(on_terminal("prune", HOSTILE, "--keep-last", "1"))


def test_a_script_gets_the_exact_path():
    folder = "run\t\x9b\u202e"
    with tk.Run(folder) as run:
        run.save(1, {"w": np.ones(2)}, metrics={"loss": 1})
    for command, *rest in (["latest"], ["best"], ["watch", "-n", "1"]):
        assert Path(cli(command, folder, *rest).stdout.removesuffix("\n")).is_dir()


def test_errors_in_python_are_spelled_out():
    Path(f"{HOSTILE}.pt").write_text("no checkpoint")
    with pytest.raises(tk.Error, match="31m") as raised:
        tk.open(f"{HOSTILE}.pt")
    assert_harmless(str(raised.value))
