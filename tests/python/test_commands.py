"""What every command promises, and `average`, `diff`, `verify`, `show` and `ls` on small files."""

import json
import os
import pty
import resource
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import COMMAND, ROOT, cli, cli_json, python, refused

import tensorkeep as tk


def test_f3_impostors_are_named():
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


def test_f12_overflow_is_refused():
    save_file({"big": np.float32([1, 1e30])}, "a.safetensors")
    for command in (["convert", "a.safetensors"], ["average", "a.safetensors", "a.safetensors", "-o"]):
        assert '"big"' in refused(*command, "b.safetensors", "--dtype", "float16")


def test_quantised_weights_are_neither_averaged_nor_cast_under_any_name():
    for value in (1, 2):
        bias, mask = np.float32([value]), np.tril(np.ones((2, 2), np.uint8))
        save_file(
            {
                "a.w_blocks": np.full((2, 2), value, np.uint8),
                "a.w_scales": np.ones(2, np.uint8),
                "a.bias": bias,
                "mask": mask,
            },
            f"{value}.safetensors",
        )
    both = ["1.safetensors", "2.safetensors", "-o", "mean.safetensors"]
    assert '"a.w_blocks" is quantised' in refused("average", *both)
    cli("average", *both, "--drop", "a.w_")
    assert {name: array.tolist() for name, array in load_file("mean.safetensors").items()} == {
        "a.bias": [1.5],
        "mask": [[1, 0], [1, 1]],
    }
    torch.save({"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(1)}, "fp8.pt")
    assert "cannot be cast" in refused("convert", "fp8.pt", "b.pt", "--dtype", "bfloat16")
    cli("convert", "fp8.pt", "b.pt", "--dtype", "bfloat16", "--drop", ".*scale")


def test_a_list_of_moving_averages_is_averaged_and_is_not_the_model():
    for value in (1.0, 3.0):
        torch.save(
            {"model": {"fc.weight": torch.full((2,), value)}, "ema": [torch.full((2,), 2 * value)]}, f"{value}.pt"
        )
    assert tk.average(["1.0.pt", "3.0.pt"])["ema/0"].numpy().tolist() == [4, 4]
    assert list(tk.average(["1.0.pt", "3.0.pt"], model_only=True)) == ["fc.weight"]


def test_metadata_that_npz_cannot_hold_is_reported():
    save_file({"w": np.ones(1)}, "a.safetensors", {"card": "x" * 70_000})
    assert "left out the metadata" in cli("convert", "a.safetensors", "a.npz").stderr
    assert np.load("a.npz")["w"] == 1


def test_f30_types():
    for i in range(3):
        save_file({"count": np.int64([2**53 + 1 + 2 * i]), "w": np.float16([60000])}, f"{i}.safetensors")
    cli("average", "0.safetensors", "1.safetensors", "2.safetensors", "-o", "mean.safetensors")
    mean = load_file("mean.safetensors")
    assert (mean["count"].tolist(), mean["w"].dtype, mean["w"].tolist()) == ([2**53 + 5], np.float16, [60000])


def test_f29_memory_does_not_grow_with_the_inputs():
    save_file({"w": np.ones(25_000_000, np.float32)}, "a.safetensors")
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"

    def peak_kib(count):
        command = python(script, COMMAND, "average", *["a.safetensors"] * count, "-o", f"{count}.safetensors")
        return int(subprocess.check_output(command, text=True).split()[-1])

    assert peak_kib(50) < min(peak_kib(5) + 8000, 100_000)
    assert load_file("50.safetensors")["w"].min() == 1


def test_weights_may_be_negative_and_are_recorded_without_private_paths():
    for value in (1, 5):
        save_file({"w": np.float64([value])}, f"{value}.safetensors")
    cli("average", Path("1.safetensors").resolve(), "5.safetensors", "--weights", "-1,3", "-o", "mean.safetensors")
    assert load_file("mean.safetensors")["w"] == 7
    record = json.loads(tk.open("mean.safetensors").metadata["tensorkeep.average"])
    assert record == {"inputs": ["1.safetensors", "5.safetensors"], "weights": [-1, 3]}
    assert "1 weight for 2" in refused("average", "1.safetensors", "5.safetensors", "--weights", "1", "-o", "x.pt")


def test_outputs_are_replaced_only_when_forced_and_inputs_never():
    save_file({"w": np.ones(1)}, "a.safetensors")
    cli("convert", "a.safetensors", "b.pt")
    os.chmod("b.pt", 0o600)
    assert "--force" in refused("convert", "a.safetensors", "b.pt")
    cli("convert", "a.safetensors", "b.pt", "--force")
    assert os.stat("b.pt").st_mode & 0o777 == 0o600
    os.symlink("a.safetensors", "link.safetensors")
    assert "one of the inputs" in refused("convert", "link.safetensors", "a.safetensors", "--force")


def test_f20_f21_no_temporary_folder_is_needed_and_a_failed_write_leaves_nothing():
    save_file({"w": np.ones(2_000_000)}, "a.safetensors")
    cli("convert", "a.safetensors", "b.pt", env={**os.environ, "TMPDIR": "/nowhere"})

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))

    assert "c.pt: cannot write: File too large" in refused("convert", "a.safetensors", "c.pt", preexec_fn=limit)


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


def test_f8_wrapper_prefixes():
    plain = {"fc.weight": torch.ones(2), "submodule.bias": torch.ones(1)}
    torch.save(plain, "plain.pt")
    torch.save({f"module._orig_mod.{name}": value.half() for name, value in plain.items()}, "wrapped.pt")
    assert cli("diff", "plain.pt", "wrapped.pt").stdout.count("module._orig_mod.") == 1
    cli("convert", "wrapped.pt", "stripped.pt", "--strip-wrappers")
    assert list(torch.load("stripped.pt")) == list(plain)
    torch.save({**plain, "module.fc.weight": torch.ones(2)}, "both.pt")
    assert "would both be named" in refused("convert", "both.pt", "x.pt", "--strip-wrappers")
    torch.save({"state_dict": plain}, "nested.pt")
    assert tk.diff("nested.pt", "plain.pt").notes == ['names in the first have the prefix "state_dict/"']


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_f9_weight_norm_in_both_spellings():
    old = torch.nn.utils.weight_norm(torch.nn.Conv1d(2, 2, 3))
    new, other = (torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(2, 2, 3)) for _ in range(2))
    new.load_state_dict(old.state_dict())
    torch.save(old.state_dict(), "old.pt")
    torch.save(new.state_dict(), "new.pt")
    assert "weight normalisation" in cli("diff", "old.pt", "new.pt").stdout
    with pytest.warns(tk.TensorkeepWarning, match="weight normalisation"):
        tk.restore(other, "old.pt")
    assert torch.equal(other.weight, new.weight)


def test_diff_ranks_by_change():
    first = {"same": np.float32([np.nan]), "little": np.float32([1, 1]), "much": np.float32([1]), "shape": np.ones(2)}
    first |= {"gone": np.ones(1), "count": np.int64([2**60])}
    second = {**first, "little": np.float64([1, 1.001]), "much": np.float32([2]), "shape": np.ones(3)}
    second["count"] = np.int64([2**60 + 1])
    del second["gone"]
    np.savez("a.npz", **first)
    save_file(second, "b.safetensors")
    report = cli_json("diff", "a.npz", "b.safetensors", status=1)
    assert [row["name"] for row in report["changed"]] == ["much", "little", "count"]
    assert (report["only_in_first"], report["incomparable"][0]["name"]) == (["gone"], "shape")
    assert [row["name"] for row in tk.diff("a.npz", "b.safetensors", rtol=0.01).changed] == ["much"]


def test_verify_tells_masks_from_divergence():
    save_file({"mask": np.float32([-np.inf, 0])}, "mask.safetensors")
    output = cli("verify", "mask.safetensors").stdout
    assert "1 infinite" in output and "checked structure only" in output
    save_file({"w": np.float16([np.nan, np.inf, 1])}, "nan.safetensors")
    assert '"w" holds 1 NaN and 1 infinite' in cli("verify", "nan.safetensors", status=1).stdout
    assert not tk.verify("nan.safetensors")


def test_show_and_statistics():
    values = np.arange(3_000_000, dtype=np.float32)
    tk.save({"w": values, "small": np.int8([[1, 2], [3, 4]]), "config": {"layers": [1, 2]}}, "a.pt")
    stats = cli_json("ls", "a.pt", "--stats")["tensors"][0]["stats"]
    assert [stats[k] for k in ("min", "max", "mean", "std")] == pytest.approx(
        [0, 2999999, 1499999.5, values.std(dtype="d")]
    )
    assert cli("show", "a.pt", "small").stdout == "small  int8 [2, 2]\n1 2\n3 4\n"
    assert cli_json("show", "a.pt", "config/layers")["value"] == tk.show("a.pt", "config/layers") == [1, 2]
    assert 'closest name is "small"' in refused("show", "a.pt", "smal")


def test_every_command_has_help_with_an_example():
    listed = cli("--help").stdout.split("Subcommands:")[1].split("\n\n")[0]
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
        assert cause in refused("average", run, "--best", 2, f"--output={output}")
    with pytest.raises(tk.Error, match='folder named "~"'):
        tk.Run("~/run")
    cli("convert", run, "-o", "a.pt", "--to", "safetensors")
    assert Path("a.pt").is_file() and tk.open("a.pt").format == "safetensors"
    assert "one output" in refused("convert", run, "b.pt", "-o", "c.pt")
    assert cli("help", "ls").stdout == cli("ls", "--help").stdout
    assert (
        subprocess.check_output([sys.executable, "-m", "tensorkeep", "--version"], text=True) == cli("--version").stdout
    )


def test_a_moving_average_goes_by_step_in_whatever_order_the_shell_lists():
    listed = sorted((ROOT / "examples/run").iterdir())
    assert listed[-1].name == "checkpoint-50"
    inputs = cli_json("average", *listed, "--ema", 0.5, "-o", "a.pt")["inputs"]
    assert [one["weight"] for one in inputs[-3:]] == [0.25, 0.5, 0.5**7]


def test_a_model_beside_the_checkpoints_does_not_hide_them():
    shutil.copytree(ROOT / "examples/run", "run")
    assert "copied" in cli("average", "run", "--best", 2, "-o", "run/").stderr
    assert "copied" not in cli("average", "run", "--best", 3, "-o", "run/", "--force").stderr
    assert "opening run/model.safetensors" in cli("ls", "run").stderr
    assert len(cli_json("average", "run", "--ema", 0.5, "-o", "a.pt")["inputs"]) == 8
    os.truncate("run/checkpoint-300/model.safetensors", 1000)
    assert "1 of 9 checkpoints unsound; newest sound step: 400" in cli("verify", "run", status=1).stdout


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
