"""Loading a checkpoint, or a slice of one of its tensors."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import flip

import tensorkeep as tk

CUBE = torch.arange(4 * 5 * 6).reshape(4, 5, 6).bfloat16()
INDICES = [
    2,
    -1,
    np.s_[1:3],
    np.s_[:, 2],
    np.s_[..., ::4],
    np.s_[1, ..., -2:],
    np.s_[3, 4, 5],
    np.s_[9:],
    np.s_[::99],
    (),
]


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_slices_are_those_of_the_whole(name):
    tk.save({"w": CUBE, "turned": CUBE.transpose(0, 1)}, name)
    checkpoint = tk.open(name)
    for index in INDICES:
        assert checkpoint["w"][index].shape == CUBE[index].shape
        assert torch.equal(checkpoint["w"][index].torch(), CUBE[index])
    assert torch.equal(checkpoint["turned"][1:][::2, np.int64(3)].torch(), CUBE.transpose(0, 1)[1:][::2, 3])
    for index, error in [(4, IndexError), ((0, 0, 0, 0), IndexError), (np.s_[::-1], ValueError), ([0, 1], TypeError)]:
        with pytest.raises(error):
            checkpoint["w"][index]


def test_slices_can_be_saved_and_are_not_tied():
    tk.save({"w": CUBE}, "a.safetensors")
    whole = tk.open("a.safetensors")["w"]
    tk.save({"first": whole[0], "second": whole[1]}, "b.pt")
    assert torch.equal(torch.stack(list(torch.load("b.pt").values())), CUBE[:2])


@pytest.mark.skipif(sys.platform != "linux", reason="it counts with /proc")
def test_a_slice_reads_only_its_own_bytes():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    save_file({"w": torch.ones(1024, 4096)}, "a.safetensors")
    tensor = tk.open("a.safetensors")["w"]
    for index in (np.s_[8:16], np.s_[:, :32]):
        before = bytes_read()
        assert tensor[index].numpy().nbytes == 1 << 17
        assert bytes_read() - before < 1 << 18


def test_a_slice_is_checked_against_the_checksum_of_the_whole():
    torch.save({"w": torch.ones(100, 1000)}, "a.pt")
    flip("a.pt", 300_000)
    with pytest.raises(tk.DamagedError):
        tk.open("a.pt")["w"][0].numpy()


def test_loaded_tensors_outlive_the_file_and_each_other():
    state = {name: torch.randn(70_001) for name in "abc"}
    save_file(state, "a.safetensors")
    loaded = tk.load("a.safetensors", "torch")
    Path("a.safetensors").write_bytes(b"")
    loaded.pop("b").zero_()
    assert torch.equal(loaded["a"], state["a"]) and torch.equal(loaded["c"], state["c"])


def test_tensors_go_to_the_device_and_stay_tied():
    torch.save({"a": CUBE, "b": CUBE, "array": np.ones(2)}, "a.pt")
    loaded = tk.load("a.pt", "torch", device="meta")
    assert loaded["a"].is_meta and loaded["a"] is loaded["b"] and isinstance(loaded["array"], np.ndarray)
    assert torch.equal(tk.load("a.pt", "torch", device=torch.device("cpu"))["a"], CUBE)
    with pytest.raises(ValueError, match="framework='torch'"):
        tk.load("a.pt", device="cpu")


def test_pytorchs_plain_values_are_built_and_nothing_else():
    values = [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu"), torch.device("cuda", 1), torch.strided]
    values += [torch.per_tensor_affine, {torch.float16: 1}]
    torch.save({"w": CUBE, "values": values, "class": torch.Tensor, "function": print}, "a.pt")
    loaded = tk.load("a.pt", "torch")
    assert [(type(one), one) for one in loaded["values"]] == [(type(one), one) for one in values]
    assert isinstance(loaded["class"], tk.OpaqueClass) and isinstance(loaded["function"], tk.OpaqueClass)
    tk.save(loaded, "b.pt")
    assert torch.load("b.pt", weights_only=False)["values"] == values


def test_mapped_tensors_outlive_our_saves_and_write_nothing_back():
    state = {"odd": torch.ones(3, dtype=torch.uint8), "w": torch.arange(100_000.0), "half": torch.ones(400, 400).half()}
    save_file(state, "m.safetensors")
    mapped = tk.load("m.safetensors", "torch", mmap=True)
    assert all(torch.equal(mapped[name], tensor) for name, tensor in state.items())
    mapped["half"] += 1
    assert tk.load("m.safetensors")["half"].max() == 1
    with Path("m.safetensors").open("r+b") as file:
        file.seek(file.read().index(state["w"][50_000:50_004].numpy().tobytes()))
        file.write(bytes(4))
    assert mapped["w"][50_000] == 0
    tk.save({"w": torch.zeros(1)}, "m.safetensors")
    assert mapped["w"][-1] == 99_999


def test_mapping_skips_no_checksum():
    torch.save({"w": torch.arange(100_000.0)}, "m.pt")
    flip("m.pt", 200_000)
    with pytest.raises(tk.DamagedError):
        tk.load("m.pt", "torch", mmap=True)
