import json
import os
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
COMMAND = str(Path(sys.executable).with_name("tensorkeep"))


def needs(program):
    """conda-forge lacks some programs. Only when `./dev` says so is a test that needs one left out."""
    if program in os.environ.get("TENSORKEEP_TEST_WITHOUT", "").split():
        pytest.skip(f"there is no {program}")


def cli(*arguments, status=0, **options):
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


def refused(*arguments, **options):
    """The message of a command that must exit with 2 and change nothing."""
    before = snapshot()
    message = cli(*arguments, status=2, **options).stderr
    assert snapshot() == before
    return message


def names(done):
    return [Path(line).name for line in done.stdout.splitlines()]


def snapshot(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    Path(path).write_bytes(data)


def truncate(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


def python(code, *arguments):
    """A command line that runs `code` in a new interpreter."""
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def assert_same(actual, expected):
    """The same names, dtypes, shapes and bits."""
    assert sorted(actual) == sorted(expected)
    for name, want in expected.items():
        got, want = np.asarray(actual[name]), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        assert got.tolist() == want.tolist() if got.dtype == object else got.tobytes() == want.tobytes(), name


def mean_of(arrays):
    return (sum(np.asarray(array, np.float64) for array in arrays) / len(arrays)).astype(arrays[0].dtype)


def node(script, *arguments):
    done = subprocess.run(["node", ROOT / "tests/js" / script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def unpack_real_run(name, kind="runs"):
    """Unpacks a folder that a real trainer wrote, as "run", and returns the trainer's own answers."""
    with tarfile.open(ROOT / f"tests/fixtures/{kind}/{name}.tar.gz") as archive:
        archive.extractall(filter="tar")
    return json.loads(Path("expected.json").read_text())
