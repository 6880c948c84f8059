"""Input that asks for too much is refused before the memory is spent, and docs/limits.md says what is too much."""

import pickle
import re
import resource
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, cli, cli_json

import tensorkeep as tk

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="macOS does not limit the address space")


def refusal_within(mebibytes, *arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20,) * 2)

    return cli(*arguments, status=2, preexec_fn=limit).stderr


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def safetensors_with(header):
    return struct.pack("<Q", len(header)) + header


def onnx_with(graph):
    return b"\x08\x08" + field(7, graph)


def npz_that_lists(count):
    entry = struct.pack("<4s24xH16x", b"PK\1\2", len("0000000.npy"))
    directory = b"".join([b"%b%07d.npy" % (entry, number) for number in range(count)])
    return b"PK\3\4" + directory + struct.pack("<4s8xII2x", b"PK\5\6", len(directory), 4)


ENTRY = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
TOO_MUCH = {
    "tensors.safetensors": (
        lambda: safetensors_with(b"{" + b",".join([ENTRY % number for number in range(1_000_001)]) + b"}"),
        "1000001 tensors; the limit is 1000000",
    ),
    "values.safetensors": (
        lambda: safetensors_with(b'{"a":[' + b"0," * 20_000_000 + b"0]}"),
        "limit of 20000000 values",
    ),
    "values.pkl": (lambda: b"\x80\x02(" + b"N" * 20_000_001 + b"l.", "limit of 20000000 values"),
    "lists.pkl": (lambda: b"\x80\x02(" + b"]" * 5_000_001 + b"l.", "limit of 5000000 lists"),
    "marks.pkl": (lambda: b"\x80\x02" + b"(" * 40_000_001 + b".", "limit of 40000000 opcodes"),
    "values.msgpack": (
        lambda: (
            b"\x81\xa1a\xdc" + struct.pack(">H", 20_000) + (b"\xdc" + struct.pack(">H", 1000) + bytes(1000)) * 20_000
        ),
        "limit of 20000000 values",
    ),
    "tensors.msgpack": (
        lambda: (
            b"\x81\xa1a\xdd" + struct.pack(">I", 1_000_001) + b"\xc7\x0b\x01\x93\x90\xa5uint8\xc4\x01\x00" * 1_000_001
        ),
        "limit of 1000000 arrays",
    ),
    "fields.onnx": (lambda: onnx_with(field(1, b"") * 5_000_001), "limit of 5000000 fields"),
    "tensors.onnx": (lambda: onnx_with(field(5, b"\x10\x01") * 1_000_001), "1000001 tensors; the limit is 1000000"),
    "values.pbtxt": (lambda: b'node { name: "a" op: "Const" }\nb: [' + b"0," * 20_000_000 + b"0]", "limit of 20000000"),
    "tensors.npz": (lambda: npz_that_lists(1_000_001), "1000001 tensors; the limit is 1000000"),
    "members.npz": (lambda: npz_that_lists(2_000_001), "limit of 2000000 members"),
    "tensors.gguf": (lambda: b"GGUF" + struct.pack("<IQQ", 3, 1_000_001, 0), "the limit is 1000000"),
}


@on_linux
@pytest.mark.parametrize("name", TOO_MUCH)
def test_input_past_a_limit_is_refused_before_the_memory_is_spent(name):
    content, limit = TOO_MUCH[name]
    Path(name).write_bytes(content())
    message = refusal_within(512, "ls", name)
    Path(name).unlink()
    assert name in message and limit in message


@on_linux
def test_a_packed_pickle_is_counted_before_it_is_unpacked():
    with (
        zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("packed/data.pkl", "w") as member,
    ):
        for _ in range(150):
            member.write(b"]" * 1_000_000)
    assert "limit of 5000000 lists" in refusal_within(128, "ls", "packed.pt")


@on_linux
def test_a_lack_of_memory_names_the_file():
    Path("allowed.pkl").write_bytes(b"\x80\x02(" + b"]" * 4_000_000 + b"l.")
    assert "allowed.pkl: out of memory" in refusal_within(256, "ls", "allowed.pkl")


def test_records_that_share_a_configuration_open():
    config = {f"option{number}": number for number in range(300)}
    torch.save({"w": torch.ones(2), "log": [{"config": config} for _ in range(2500)]}, "shared.pt")
    assert tk.load("shared.pt")["log"][-1] == {"config": config}
    cli("convert", "shared.pt", "copy.pt")
    assert Path("copy.pt").stat().st_size < 100_000


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_an_array_costs_its_bytes_once_however_often_it_is_named(protocol):
    Path("shared.pkl").write_bytes(pickle.dumps([np.ones(1 << 17)] * 500, protocol))
    assert len(cli_json("ls", "shared.pkl")["tensors"]) == 500


@pytest.mark.parametrize(
    "part",
    [
        "x" * 100_000,
        b"x" * 100_000,
        {"x" * 100_000: 1},
        1 << 800_000,
        np.array(["x" * 25_000]),
        [[] for _ in range(200)],
    ],
    ids=["text", "bytes", "key", "integer", "array of text", "lists"],
)
def test_shared_parts_are_limited_by_the_memory_that_they_would_take(part):
    Path("small.pkl").write_bytes(pickle.dumps({"w": np.ones(2), "many": [[part] * 100] * 100}))
    with pytest.raises(tk.Error, match=r"small\.pkl: the pickle's shared parts expand past the limit"):
        tk.load("small.pkl")


def test_the_page_gives_each_limit_with_its_value():
    units = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "MB": 10**6, "": 1}

    def numbers_in(line):
        plain = re.findall(r"(\d[\d,]*) ?([KMG]iB|MB|)", line)
        powers = re.findall(r"2\^(\d+)", line)
        return {int(digits.replace(",", "")) * units[unit] for digits, unit in plain} | {2 ** int(n) for n in powers}

    page = (ROOT / "docs/limits.md").read_text()
    constants = re.findall(r"constexpr \S+ (k\w+) = (.*);", (ROOT / "src/core/limits.h").read_text())
    assert {name for name, _ in constants} == set(re.findall(r"`(k[A-Z]\w+)`", page))
    for name, spelled in constants:
        number, _, shift = re.sub(r"std::\w+|[{}']", "", spelled).partition("<<")
        value = int(number) << int(shift or 0)
        assert any(value in numbers_in(line) for line in page.splitlines() if f"`{name}`" in line), name
