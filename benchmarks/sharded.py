"""From a sharded save of GPT-2 with Adam to one safetensors file, beside `convert` of the same weights in one file."""

import io
import math
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import common
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.tensor import Shard, distribute_tensor

#: `./dev fixtures deepspeed_zero3` installs it. Without that, its column stays empty.
DEEPSPEED = common.ROOT / "build/fixtures/deepspeed_zero3/bin/python"
PEER = """
import os, sys, time
output = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
{imports}
began = time.perf_counter()
{call}
print("seconds", time.perf_counter() - began, file=output, flush=True)
"""
ZERO_TO_FP32 = PEER.format(
    imports="from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert",
    call="convert(sys.argv[1], sys.argv[2], tag='global_step1', safe_serialization=True)",
)
DCP_TO_TORCH = PEER.format(
    imports="from torch.distributed.checkpoint.format_utils import dcp_to_torch_save",
    call="dcp_to_torch_save(sys.argv[1], sys.argv[2])",
)
ORBAX_TO_SAFETENSORS = PEER.format(
    imports="import jax, numpy, orbax.checkpoint as ocp; from safetensors.numpy import save_file",
    call="""
checkpointer = ocp.PyTreeCheckpointer()
wanted = {"params": checkpointer.metadata(sys.argv[1]).item_metadata.tree["params"]}
as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=numpy.ndarray), wanted)
state = checkpointer.restore(sys.argv[1], ocp.args.PyTreeRestore(wanted, as_numpy, partial_restore=True))
save_file(state["params"], sys.argv[2])""",
)
#: Each matrix is cut along both axes, over a square of devices.
WRITE_ORBAX = """
import os, sys
side = round(int(sys.argv[3]) ** 0.5)
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={side * side}"
import jax, numpy, orbax.checkpoint as ocp
from safetensors import safe_open
mesh = jax.sharding.Mesh(numpy.reshape(jax.devices(), (side, side)), ("a", "b"))
def placed(array):
    axes = [axis if size % side == 0 else None for axis, size in zip("ab", array.shape)]
    return jax.device_put(array, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))
with safe_open(sys.argv[1], "numpy") as file:
    params = {name: placed(file.get_tensor(name)) for name in file.keys()}
state = {"params": params, "opt_state": {"mu": params, "nu": params}}
ocp.Checkpointer(ocp.PyTreeCheckpointHandler(save_concurrent_gb=2)).save(sys.argv[2], state)
"""


def write_orbax(weights: dict[str, torch.Tensor], folder: Path, devices: int) -> None:
    plain = folder.parents[1] / "plain.safetensors"
    save_file(weights, plain)
    weights.clear()
    subprocess.run([sys.executable, "-c", WRITE_ORBAX, plain, folder, str(devices)], check=True)
    plain.unlink()


def write_zero_3(weights: dict[str, torch.Tensor], folder: Path, ranks: int) -> None:
    """In DeepSpeed's layout, without running it: two cores cannot hold 256 of its ranks."""
    folder.mkdir(parents=True)
    for rank in range(ranks):
        shares = []
        for weight in weights.values():
            each = math.ceil(weight.numel() / ranks)
            share = weight.flatten()[rank * each :][:each]
            shares.append(torch.nn.functional.pad(share, (0, each - len(share))))
        vector = torch.cat(shares)
        adam = {"state": {0: {"exp_avg": vector / 2, "exp_avg_sq": vector / 4}}, "param_groups": [{"params": [0]}]}
        state = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": adam, "fp32_flat_groups": [vector]}
        model = {
            "module": {name: torch.empty(0) for name in weights},
            "param_shapes": [{name: weight.shape for name, weight in weights.items()}],
            "buffer_names": [],
            "shared_params": {},
        }
        torch.save({"optimizer_state_dict": state}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def write_as_rank(rank: int, weights: dict[str, torch.Tensor], folder: Path, ranks: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}.meeting", rank=rank, world_size=ranks)
    mesh = torch.distributed.init_device_mesh("cpu", (ranks,))
    model = {name: distribute_tensor(one, mesh, [Shard(0)], src_data_rank=None) for name, one in weights.items()}
    slots = {name: {"exp_avg": one, "exp_avg_sq": one} for name, one in model.items()}
    dcp.save({"model": model, "optimizer": {"state": slots}}, checkpoint_id=folder)
    os._exit(0)


def write_distributed(weights: dict[str, torch.Tensor], folder: Path, ranks: int) -> None:
    if ranks > 8:
        write_distributed_in_turn(weights, folder, ranks)
        return
    torch.multiprocessing.start_processes(write_as_rank, (weights, folder, ranks), ranks, start_method="fork")


def write_distributed_in_turn(weights: dict[str, torch.Tensor], folder: Path, ranks: int) -> None:
    """With PyTorch's own records, one rank after another: two cores cannot hold 256 processes."""
    prefixes = ["model.{}", "optimizer.state.{}.exp_avg", "optimizer.state.{}.exp_avg_sq"]
    state = {prefix.format(name): one for prefix in prefixes for name, one in weights.items()}
    keys = {
        prefix.format(name): [word.format(name) for word in prefix.split(".")]
        for prefix in prefixes
        for name in weights
    }
    described = {name: TensorStorageMetadata(TensorProperties(one.dtype), one.shape, []) for name, one in state.items()}
    places = {}
    folder.mkdir()
    for rank in range(ranks):
        with (folder / f"__{rank}_0.distcp").open("wb") as file:
            for name, one in state.items():
                each = math.ceil(len(one) / ranks)
                share, start = (
                    one[rank * each :][:each],
                    torch.Size([min(rank * each, len(one))] + [0] * (one.ndim - 1)),
                )
                torch.save(share.clone(), stored := io.BytesIO())
                described[name].chunks.append(ChunkStorageMetadata(start, share.shape))
                places[MetadataIndex(name, start, rank)] = _StorageInfo(
                    sys.intern(Path(file.name).name), file.tell(), stored.tell()
                )
                file.write(stored.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(described, keys, places)))


def prepare(files: list[Path], output: Path, *, cold: bool) -> None:
    common.empty(output)
    common.set_cache(files, cold=cold)


WRITERS = {"ZeRO-3": write_zero_3, "DCP": write_distributed, "Orbax": write_orbax}


def peer_for(kind: str, save: Path, out: Path) -> list[str | Path] | None:
    if kind == "DCP":
        return [sys.executable, "-c", DCP_TO_TORCH, save, out / "model.pt"]
    if kind == "Orbax":
        return [sys.executable, "-c", ORBAX_TO_SAFETENSORS, save, out / "model.safetensors"]
    return [DEEPSPEED, "-c", ZERO_TO_FP32, save.parent, out] if DEEPSPEED.exists() else None


def main() -> None:
    arguments = common.options(__doc__, only="")
    common.heading("Save", "Condition", "tensorkeep", "From one file", "The trainer's script")
    for copies, conditions in common.by_size(arguments):
        for kind, ranks in [("ZeRO-3", 8), ("ZeRO-3", 256), ("DCP", 4), ("DCP", 256), ("Orbax", 4), ("Orbax", 256)]:
            # JAX would need more memory than there is to write that one.
            if arguments.only not in ("", kind) or (kind == "Orbax" and ranks * copies > 256):
                continue
            with common.workspace(arguments.folder) as work:
                save, one, out = work / "run/global_step1", work / "one.pt", work / "out"
                save.parent.mkdir()
                weights = common.gpt2_state(0, copies)
                torch.save(weights, one)
                WRITERS[kind](weights, save, ranks)
                del weights
                commands = {
                    "ours": [common.COMMAND, "convert", save, out / "model.safetensors", "--model-only"],
                    "one": [common.COMMAND, "convert", one, out / "model.safetensors"],
                }
                # At ten times the size they would need more memory than there is.
                if copies == 1 and (peer := peer_for(kind, save, out)):
                    commands["peer"] = peer
                for condition in conditions:
                    files = [*common.files_in(save), one]
                    times = common.race(commands, condition.rounds, partial(prepare, files, out, cold=condition.cold))
                    cells = [times[name].with_peak() if name in times else "" for name in ("ours", "one", "peer")]
                    common.row(f"{kind}, {ranks} {'devices' if kind == 'Orbax' else 'ranks'}", condition.name, *cells)


if __name__ == "__main__":
    main()
