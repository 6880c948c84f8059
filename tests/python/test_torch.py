import argparse
import collections
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from frameworks import from_torch
from safetensors.torch import load_file
from support import assert_same, cli, cli_json, refused

import tensorkeep as tk


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Tied(torch.nn.Module):
    def __init__(self, value=None):
        super().__init__()
        self.embed = torch.nn.Embedding(5, 3)
        self.norm = torch.nn.BatchNorm1d(3)
        self.head = torch.nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.ones(2), persistent=False)
        if value is not None:
            torch.nn.init.constant_(self.embed.weight, value)

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))


def trained(steps):
    torch.manual_seed(steps)
    model = Tied()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.arange(4)).square().sum().backward()
        optimizer.step()
    return model, optimizer


def arrays_of(state):
    return {name: from_torch(tensor.resolve_conj().resolve_neg().contiguous()) for name, tensor in state.items()}


def test_extras_are_read_and_nothing_runs():
    torch.save({"w": torch.ones(2), "best": np.float32(0.5), "stats": np.arange(3.0), "trap": Trap()}, "a.pt")
    state = tk.load("a.pt")
    assert (state["best"], state["stats"].tolist(), str(state["trap"].type)) == (0.5, [0, 1, 2], "posix.mkdir")
    assert [tensor["name"] for tensor in cli_json("ls", "a.pt")["tensors"]] == ["w", "stats"]
    assert "opaque objects, not run: posix.mkdir" in cli("ls", "a.pt").stdout
    assert cli("show", "a.pt", "best").stdout == "0.5\n"
    assert "left out 1 Python object" in cli("convert", "a.pt", "a.safetensors").stderr
    assert not Path("sprung").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_views_have_pytorchs_values(zipped):
    base = torch.arange(24.0).reshape(4, 6)
    state = {
        "base": base,
        "transposed": base.t(),
        "slice": base[1:3, 2::2],
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "offset": torch.arange(10)[3:7],
        "expanded": torch.arange(3.0).expand(4, 3),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "large": torch.randn(700, 2000).t(),
    }
    torch.save(state, "a.pt", _use_new_zipfile_serialization=zipped)
    assert_same(tk.load("a.pt"), arrays_of(state))
    cli("average", "a.pt", "a.pt", "-o", "b.pt")
    copy = torch.load("b.pt", mmap=True, weights_only=True)
    assert_same(arrays_of(copy), arrays_of(state))
    assert copy["transposed"].data_ptr() == copy["base"].data_ptr()
    cli("convert", "a.pt", "c.pt", "--keep", "slice")
    assert torch.load("c.pt")["slice"].untyped_storage().nbytes() == 16


def test_tied_weights_stay_tied():
    for i, value in enumerate([1, 2, 6]):
        torch.save(Tied(value).state_dict(), f"{i}.pt")
    cli("average", "0.pt", "1.pt", "2.pt", "-o", "mean.pt")
    mean = torch.load("mean.pt", mmap=True, weights_only=True)
    assert mean["head.weight"].data_ptr() == mean["embed.weight"].data_ptr()
    assert "1 tensor stored twice" in cli("convert", "mean.pt", "mean.safetensors").stderr
    stored = load_file("mean.safetensors")
    assert stored["head.weight"].eq(3).all() and stored["embed.weight"].eq(3).all()


def test_average_keeps_the_structure_and_takes_the_rest_from_the_newest():
    models = {}
    for step in (3, 9, 5):
        models[step], optimizer = trained(step)
        state = {"step": step, "model": models[step].state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "loss": torch.tensor(float(step))}, f"{step}.pt")
    cli("average", "3.pt", "9.pt", "5.pt", "-o", "mean.pt")
    mean = torch.load("mean.pt", mmap=True, weights_only=True)
    assert (mean["step"], mean["loss"], mean["optimizer"]["state"][0]["step"]) == (9, 9, 9)
    assert mean["model"]["norm.num_batches_tracked"] == 9
    expected = sum(models[step].norm.running_var.double() for step in (3, 9, 5)) / 3
    assert torch.equal(mean["model"]["norm.running_var"], expected.float())
    optimizer.load_state_dict(mean["optimizer"])
    assert "left out as training state" in cli("average", "3.pt", "9.pt", "5.pt", "-o", "mean.safetensors").stderr
    Tied().load_state_dict(load_file("mean.safetensors"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_objects_survive_for_the_trainers_own_loader(protocol):
    settings = argparse.Namespace(rate=0.1, huge=2**100, tags={"a"}, raw=b"\xff\x00", size=torch.Size([2]))
    settings.myself = settings
    extras = {"args": settings, "counts": collections.defaultdict(list, a=[1]), "array": np.eye(2, 3).T}
    torch.save({"state_dict": Tied().state_dict(), **extras}, "a.pt", pickle_protocol=protocol)
    cli("average", "a.pt", "a.pt", "-o", "b.pt")
    tk.save(tk.load("a.pt"), "c.pt")
    for path in ("b.pt", "c.pt"):
        state = torch.load(path, weights_only=False)
        assert state["args"].myself is state["args"]
        assert {**vars(state["args"]), "myself": 0} == {**vars(settings), "myself": 0}
        assert np.array_equal(state["array"], extras["array"])
    assert torch.load("b.pt", weights_only=False)["counts"]["new"] == []
    cli("average", "a.pt", "a.pt", "-o", "d.pt", "--model-only")
    Tied().load_state_dict(torch.load("d.pt", weights_only=True))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_module(zipped):
    for value in (1, 2):
        torch.save(Tied(value), f"{value}.pt", _use_new_zipfile_serialization=zipped)
    cli("average", "1.pt", "2.pt", "-o", "mean.pt")
    module = torch.load("mean.pt", weights_only=False)
    assert module.head.weight is module.embed.weight and module.head.weight.eq(1.5).all()
    cli("convert", "mean.pt", "weights.safetensors", "--model-only")
    Tied().load_state_dict(load_file("weights.safetensors"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_stays_a_program():
    for value in (1, 2):
        torch.jit.script(torch.nn.Sequential(torch.nn.Conv1d(1, 2, 1), torch.nn.ReLU())).save(f"{value}.pt")
    cli("average", "1.pt", "2.pt", "-o", "mean.pt")
    first, second, mean = (torch.jit.load(f"{name}.pt") for name in (1, 2, "mean"))
    expected = (first.state_dict()["0.weight"] + second.state_dict()["0.weight"]) / 2
    assert torch.equal(mean.state_dict()["0.weight"], expected)
    assert mean(torch.ones(1, 1, 3)).shape == (1, 2, 3)
    assert "TorchScript code" in cli("convert", "mean.pt", "weights.pt", "--model-only").stderr
    assert list(torch.load("weights.pt")) == ["0.weight", "0.bias"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_weights_of_a_frozen_module_are_its_constants():
    models = [torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2)).eval() for _ in range(3)]
    for i in (0, 1):
        torch.jit.freeze(torch.jit.script(models[i])).save(f"{i}.pt")
    first, second = (models[i].state_dict() for i in (0, 1))
    models[2].load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    cli("diff", "0.pt", "1.pt", status=1)
    cli("average", "0.pt", "1.pt", "-o", "mean.pt")
    torch.testing.assert_close(torch.jit.load("mean.pt")(torch.ones(1, 3)), models[2](torch.ones(1, 3)))
    assert "code needs" in refused("convert", "0.pt", "less.pt", "--drop", "CONSTANTS.c0")


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_of_quantised_modules_are_not_passed_over():
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)))
    torch.save(model, "module.pt")
    torch.jit.script(model).save("script.pt")
    for path in ("module.pt", "script.pt"):
        assert {tensor.role for tensor in tk.open(path).values()} == {"model"}
        assert "quantised" in refused("average", path, path, "-o", "mean.pt")


def test_a_distributed_checkpoint_of_two_ranks():
    import subprocess

    from support import python

    script = """
        import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(5, 7)
        model = {f"by.{axis}": distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1)}
        dcp.save({"model": model, "step": 7, "groups": [{"lr": 0.5}]}, checkpoint_id="dcp")
        dist.barrier()
        os._exit(0)  # Gloo's threads sometimes abort an interpreter that is shutting down.
    """
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen(python(script, rank, Path("store").resolve()), env=loopback) for rank in (0, 1)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    cli("convert", "dcp", "whole.pt")
    state = torch.load("whole.pt")
    assert (state["step"], state["groups"]) == (7, [{"lr": 0.5}])
    assert all(torch.equal(state["model"][f"by.{axis}"], torch.arange(35.0).reshape(5, 7)) for axis in (0, 1))


@pytest.mark.filterwarnings("ignore")
def test_quantised_and_sparse_tensors_are_copied_but_not_averaged():
    quantised = torch.quantize_per_channel(
        torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8
    )
    for name, tensor in {
        "q": quantised,
        "s": torch.eye(3).to_sparse(),
        "e": torch.ones(2).to(torch.float8_e5m2),
    }.items():
        torch.save({name: tensor, "w": torch.ones(1)}, f"{name}.pt")
        assert f'tensor "{name}' in refused("average", f"{name}.pt", f"{name}.pt", "-o", "out.pt")
        cli("convert", f"{name}.pt", f"{name}2.pt")
        plain = {"q": torch.Tensor.dequantize, "s": torch.Tensor.to_dense, "e": torch.Tensor.float}[name]
        assert torch.equal(plain(torch.load(f"{name}2.pt", weights_only=True)[name]), plain(tensor))


def test_several_sets_of_weights():
    state = {"model": Tied(1).state_dict(), "ema": Tied(2).state_dict(), "scaler": {"scale": torch.ones(())}}
    torch.save(state, "a.pt")
    assert "--part 'ema'" in cli("convert", "a.pt", "main.pt", "--model-only").stderr
    cli("convert", "a.pt", "ema.pt", "--model-only", "--keep", "ema/")
    assert [torch.load(path)["head.weight"][0, 0] for path in ("main.pt", "ema.pt")] == [1, 2]
    cli("convert", "a.pt", "moved.pt", "--rename", r"ema/(head)\.=other/\1_", "--drop", "model/norm")
    moved = torch.load("moved.pt")
    assert (list(moved["other"]), list(moved["model"])) == (["head_weight"], ["embed.weight", "head.weight"])


def test_a_file_without_checksums_says_so():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(3)}, "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert "checked structure only" in cli("verify", "a.pt").stdout


def test_a_bare_pickle_of_arrays_and_a_zip_that_was_packed_again():
    Path("a.pkl").write_bytes(pickle.dumps({"w": np.arange(6, dtype=">f4").reshape(2, 3).T}))
    assert tk.load("a.pkl")["w"].tolist() == [[0, 3], [1, 4], [2, 5]]
    state = {"w": torch.randn(1200, 1000), "t": torch.randn(30, 40).t()}
    torch.save(state, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    cli("convert", "b.pt", "b.safetensors")
    assert_same(arrays_of(load_file("b.safetensors")), arrays_of(state))
