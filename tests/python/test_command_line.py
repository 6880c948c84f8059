"""Help, slips, completion and progress."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from support import COMMAND, ROOT, cli, refused

import tensorkeep as tk


def test_every_command_has_help_with_an_example():
    listed = cli("--help").stdout.split("Commands:")[1].split("\n\n")[0]
    commands = [line.split()[0] for line in listed.strip().splitlines()]
    assert len(commands) > 15
    for command in commands:
        assert f"\n  tensorkeep {command} " in cli(command, "--help").stdout
    assert "did you mean average?" in refused("avrage")
    assert "did you mean --model-only?" in refused("convert", "a", "b", "--model_only")
    assert "did you mean" not in refused("convert", "a", "b", "--zzzzzz=1")
    assert "either --min or --max" in refused("generate", "model", "text", "--best", 2, "--min", "--max")
    assert "go with --best" in refused("generate", "model", "text", "--weights", "run", "--metric", "wer")
    assert "--output is required" in refused("average", "a", "b")


def test_slips_on_the_command_line():
    run = ROOT / "examples/run"
    assert "--best needs a value" in refused("average", run, "--best", "-o", "a.pt")
    assert "no such folder" in refused("average", "rnu", "--best", 2, "-o", "a.pt")
    for output, cause in {
        "a.safetensor": "did you mean .safetensors",
        "-": "standard output",
        "web/model.json": "--to tfjs",
        "~/a.pt": 'folder named "~"',
    }.items():
        assert cause in refused("average", run, "--best", 2, "-o", output)
    cli("convert", run, "-o", "a.pt", "--to", "safetensors")
    assert Path("a.pt").is_file() and tk.open("a.pt").format == "safetensors"
    assert "one output" in refused("convert", run, "b.pt", "-o", "c.pt")
    assert cli("help", "ls").stdout == cli("ls", "--help").stdout
    assert (
        subprocess.check_output([sys.executable, "-m", "tensorkeep", "--version"], text=True) == cli("--version").stdout
    )


def test_the_ways_to_spell_an_option():
    run = ROOT / "examples/run"
    two = cli("best", run, "-n", 2).stdout
    assert len(two.splitlines()) == 2
    for spelled in (["-n2", run], ["--count=2", run], ["--count", 2, "--", run]):
        assert cli("best", *spelled).stdout == two
    for output in (["-o", "-1.pt"], ["-fo", "-1.pt"], ["-fo-1.pt"], ["--force", "--", "-1.pt"]):
        cli("convert", run, *output)
    assert os.listdir() == ["-1.pt"]
    assert cli("latest", "--wait", run).stdout == cli("latest", run, "--wait", "1s").stdout
    assert "--force takes no value" in refused("convert", run, "--force=false", "-o", "-1.pt")
    assert "--output is given twice" in refused("convert", run, "-o", "a.pt", "--output", "b.pt")
    assert '"b" is one argument too many' in refused("ls", "a", "b")
    assert 'no option "-q"' in refused("ls", "a", "-q")
    assert "Usage: tensorkeep average [OPTIONS] PATH... -o OUT" in cli("average", "a", "-h").stdout


def test_completion_in_real_shells():
    probe = 'COMP_WORDS=(tensorkeep convert a b --to sa); COMP_CWORD=5; _tensorkeep; echo "${COMPREPLY[@]}"'
    script = cli("completion", "bash").stdout + probe
    assert subprocess.check_output(["bash", "-c", script], text=True) == "safetensors\n"
    Path("_tensorkeep").write_text(cli("completion", "zsh").stdout)
    driver = subprocess.check_output(
        ["zsh", "-f", ROOT / "tests/python/complete.zsh", "tensorkeep best x --metr"], text=True, timeout=60
    )
    assert "--metric" in driver


def test_progress_shows_only_on_a_terminal():
    torch.save({"w": torch.zeros(1).expand(2**28)}, "a.pt")
    terminal, stderr = pty.openpty()
    slow = {**os.environ, "TENSORKEEP_SIMD": "portable"}
    subprocess.run(
        [COMMAND, "ls", "a.pt", "--stats", "--hash"], stderr=stderr, stdout=subprocess.DEVNULL, env=slow, check=True
    )
    os.set_blocking(terminal, False)
    assert "% of 1.0 GiB" in os.read(terminal, 1 << 16).decode()
    assert cli("verify", "a.pt").stderr == ""


def test_the_searches_share_their_names():
    for command in ("decode", "transcribe", "generate"):
        assert all(name in cli(command, "--help").stdout for name in ("--beam-size N", "--vocab FILE"))
    Path("vocab").write_text("<blank>\na\n")
    # Greedy search finds only blanks, though "a" is likelier in sum.
    Path("scores.json").write_text("[[0.6, 0.4], [0.6, 0.4]]")
    for size, heard in ((1, ""), (4, "a")):
        assert cli("decode", "scores.json", "--vocab", "vocab", "--beam-size", size).stdout == heard + "\n"
        assert tk.Decoder(vocab="vocab", beam_size=size).decode([[0.6, 0.4]] * 2)[0].text == heard
    assert "--max-active" in refused("decode", "scores.json", "--graph", "TLG.fst", "--beam-size", 4)


def test_a_name_that_is_nearly_right_leads_to_the_right_one():
    assert "did you mean --beam-size?" in refused("generate", "model", "text", "--beam", 2)
    assert "did you mean --lora-alpha?" in refused("merge", "base", "--alpha", 2, "-o", "a.pt")
    assert "see --part" in refused("average", "run", "--ema", "-o", "a.pt")
    with pytest.raises(TypeError, match="did you mean 'lora_alpha'"):
        tk.merge("base", alpha=2)
    with pytest.raises(tk.Error, match='did you mean "beam_size"'):
        tk.Decoder(["", "a"], beamsize=2)


def test_the_part_ema_is_the_stored_average_in_any_framework():
    raw, average = torch.zeros(2), torch.ones(2)
    tk.save({"model": {"fc.weight": raw}, "ema": {"fc.weight": average}}, "a.pt")
    tk.save({"fc/kernel": raw.numpy(), "fc/kernel/ExponentialMovingAverage": average.numpy()}, "a.index")
    for path in ("a.pt", "a.index"):
        assert [list(weight) for weight in tk.load(tk.convert(path, f"{path}.npz", part="ema")).values()] == [[1, 1]]
    assert "--part" in refused("convert", "a.pt", "b.pt", "--moving-averages")
