"""Small valid inputs for each fuzz target, in the layouts that targets.cpp describes."""

import argparse
import contextlib
import io
import json
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import keras_models
import trackers
from frameworks import FORMATS
from support import unpack_real_run

import tensorkeep as tk

BETWEEN = b"<<>>"
ARRAYS = {"a/w": np.float32([[1, 2], [3, 4]]), "b": np.int64([5]), "h": np.float16([1, 2, 3])}


def read(*paths):
    return BETWEEN.join(Path(path).read_bytes() for path in paths)


def simple_formats():
    for name in ("safetensors", "npz", "flax", "gguf", "onnx"):
        FORMATS[name].write(ARRAYS, FORMATS[name].file)
        yield name, read(FORMATS[name].file)
    tk.save({"model": ARRAYS, "step": (1, b"x", {2: None})}, "tree.safetensors")
    yield "safetensors", read("tree.safetensors")
    np.savez_compressed("c.npz", f=np.asfortranarray(np.ones((2, 3), ">f8")), s=np.array(["ab"]))
    yield "npz", read("c.npz")
    for array in (np.ones((2, 3), ">i2").T, np.array([["é"], ["b"]])):
        np.save("a.npy", array)
        yield "npz", read("a.npy")


def torch_files():
    import torch
    import torch.distributed.checkpoint as dcp

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    loop = argparse.Namespace(tags={1}, array=np.eye(2), best=np.float32(1))
    loop.myself = loop
    views = {
        "t": torch.ones(2, 3).t(),
        "c": torch.ones(2, dtype=torch.cfloat).conj(),
        "u": torch.ones(2).to(torch.uint16),
    }
    training = {"model": model.state_dict(), "optimizer": torch.optim.Adam(model.parameters()).state_dict()}
    for state, protocol in ((model, 2), (training, 2), (views, 2), ({"args": loop, "s": torch.eye(2).to_sparse()}, 5)):
        torch.save(state, "a.pt", pickle_protocol=protocol)
        yield "pickle", zipfile.ZipFile("a.pt").read("a/data.pkl")
        torch.save(state, "a.pt", _use_new_zipfile_serialization=False)
        yield "torch_files", read("a.pt")
    dcp.save({"model": {"w": torch.ones(2, 2)}, "list": [{"a": 1}]}, checkpoint_id="dcp")
    yield "torch_files", read("dcp/.metadata", "dcp/__0_0.distcp")


def folder_of_files(folder, files, content=Path.read_bytes):
    return BETWEEN.join(piece for file in files for piece in (bytes(file.relative_to(folder)), content(file)))


def orbax_files():
    import orbax.checkpoint as ocp
    import tensorstore

    tree = {"a": [np.ones((4, 6), "f")], "n": 1, "s": "x", "e": None}
    in_chunks = {"a": [ocp.SaveArgs(chunk_byte_size=32)], "n": ocp.SaveArgs(), "s": ocp.SaveArgs(), "e": None}
    for zarr3 in (False, True):
        folder = Path(f"zarr{zarr3}").resolve()
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=zarr3)
        ocp.Checkpointer(handler).save(folder, ocp.args.PyTreeSave(tree, in_chunks))
        files = [file for file in folder.rglob("*") if file.is_file()]
        yield "orbax", folder_of_files(folder, files)
        for compression in (None, {"id": "zstd"}):
            copy = Path(f"ocdbt{zarr3}{bool(compression)}").resolve()
            config = {"compression": compression, "max_decoded_node_bytes": 200, "max_inline_value_bytes": 30}
            store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{copy}/", "config": config}).result()
            with tensorstore.Transaction(atomic=True) as transaction:
                for file in files:
                    store.with_transaction(transaction)[str(file.relative_to(folder))] = file.read_bytes()
            listed = json.loads((folder / "_METADATA").read_text()) | {"use_ocdbt": True}
            (copy / "_METADATA").write_text(json.dumps(listed))
            (copy / "_strings.json").write_bytes((folder / "_strings.json").read_bytes())
            yield "orbax", folder_of_files(copy, [file for file in copy.rglob("*") if file.is_file()])


def trainers_files():
    def pickle_of(file):
        archive = zipfile.ZipFile(file)
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))

    for trainer in ("deepspeed_zero1", "deepspeed_zero3", "deepspeed_pipeline_tied", "stable_baselines"):
        Path(trainer).mkdir()
        with contextlib.chdir(trainer):
            save = Path(unpack_real_run(trainer)["saves"][0])
            if save.is_dir():
                yield "torch_pieces", folder_of_files(save, sorted(save.iterdir()), pickle_of)
            else:
                states = [
                    io.BytesIO(zipfile.ZipFile(save).read(name)) for name in ("policy.pth", "actor.optimizer.pth")
                ]
                yield "sb3", BETWEEN.join([b'{"num_timesteps": 1}', *map(pickle_of, states)])


def quantised_files():
    import ml_dtypes

    settings = np.frombuffer(b'{"blocksize": 4, "shape": [2, 3]}', "u1")
    four_bits = {"w": np.ones((3, 1), "u1"), "w.absmax": np.ones(2, "f"), "w.quant_map": np.ones(16, "f")}
    for tensors in (
        four_bits | {"w.quant_state.bitsandbytes__nf4": settings},
        {"w": np.ones((4, 4), ml_dtypes.float8_e4m3fn), "w_scale_inv": np.ones((2, 2), "f")},
        {"w_blocks": np.ones((1, 2, 1, 16), "u1"), "w_scales": np.ones((1, 2, 1), "u1")},
    ):
        tk.save(tensors, "codes.safetensors")
        yield "safetensors", read("codes.safetensors")


def safetensors_pieces():
    from safetensors.numpy import save

    for second_start in ([2, 0], [0, 2]):
        parts = []
        for rank, start in enumerate(([0, 0], second_start), 1):
            places = json.dumps({"w": {"saved_offsets": start}})
            parts.append(f"shard-{rank:05}-model-00001-of-00001.safetensors".encode())
            parts.append(save({"w": np.ones((2, 2), "f")}, {"DCP_SHARDING_INFO": places}))
        yield "safetensors_pieces", BETWEEN.join(parts)


def table_entries(path):
    """Keys and values in turn, of a table whose first block holds them all."""
    data, at, key = Path(path).read_bytes(), 0, b""

    def varint():
        nonlocal at
        value, shift = 0, 0
        while True:
            value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
            if data[at - 1] < 128:
                return value

    while data[at : at + 3] != bytes(3):
        shared, fresh, size = varint(), varint(), varint()
        key, at = key[:shared] + data[at : at + fresh], at + fresh + size
        yield from (key, data[at - size : at])


def tensorflow_files():
    import tensorflow as tf

    v1 = tf.compat.v1
    tf.train.Checkpoint(model=tf.train.Checkpoint(w=tf.Variable([1.0]), s=tf.Variable(["a"]))).write("o")
    yield "tf_checkpoint", BETWEEN.join([read("o.data-00000-of-00001"), *table_entries("o.index")])
    with tf.Graph().as_default() as graph, v1.Session() as session:
        v1.get_variable("p", (4, 2), partitioner=v1.fixed_size_partitioner(2, 1))
        v1.Variable([1, 2], name="i")
        session.run(v1.global_variables_initializer())
        for version in (1, 2):
            v1.train.Saver(write_version=version).save(session, f"./v{version}")
    block = b"\0\2\1abx\1\1\0c" + bytes(4) + b"\1\0\0\0"
    for stored in (block + b"\0", bytes([len(block), 4 * len(block) - 4]) + block + b"\1"):
        index = b"\0\1\2b\0" + bytes([len(stored) - 1]) + bytes(4) + b"\1\0\0\0\0"
        yield "table", BETWEEN.join([stored, index])
    yield "tf_checkpoint", BETWEEN.join([b"", *table_entries("v1")])
    yield "tf_checkpoint", BETWEEN.join([read("v2.data-00000-of-00001"), *table_entries("v2.index")])
    with tf.Graph().as_default() as graph:
        tf.constant(["a", "b"]), tf.constant(np.float16([1, 2])), v1.placeholder(tf.float32) + tf.ones((3, 2))
        meta_graph = v1.train.export_meta_graph()
    yield "graph", graph.as_graph_def().SerializeToString()
    yield "graph", meta_graph.SerializeToString()
    yield "graph_text", str(graph.as_graph_def()).encode()
    event = v1.Event(wall_time=1, step=1, summary=v1.Summary(value=[v1.Summary.Value(tag="loss", simple_value=1)]))
    yield "logs", event.SerializeToString()


def keras_configs():
    import keras
    import tf_keras

    for library in (keras, tf_keras):
        inputs = [library.Input((2,), name=name) for name in "xy"]
        hidden = library.layers.Activation("relu", name="a")(inputs[0])
        yield (
            "keras_config",
            library.Model(inputs, library.layers.Add(name="ctc")([hidden, inputs[1]])).to_json().encode(),
        )
        yield "keras_config", keras_models.branching(library).to_json().encode()
        yield "keras_config", keras_models.masked(library).to_json().encode()


def text_files():
    weights = [{"name": "q", "shape": [2], "quantization": {"dtype": "uint8", "min": 0, "scale": 1}}]
    weights += [{"name": "s", "shape": [], "dtype": "string"}]
    yield (
        "json_formats",
        json.dumps([{"paths": ["part"], "weights": weights}]).encode() + BETWEEN + b"ab" + struct.pack("<I", 1) + b"c",
    )
    yield "json_formats", b'{"w": {"filename": "part", "shape": [1]}}' + BETWEEN + bytes(4)
    yield (
        "json_formats",
        json.dumps({"weight_map": dict.fromkeys(ARRAYS, "part")}).encode() + BETWEEN + read("m.safetensors"),
    )
    with tk.Run("run") as run:
        run.save(1, tk.open("tree.safetensors"))
    step = run.latest().path
    model = "rank-00000.model.safetensors"
    yield "json_formats", read(f"{step}/manifest.json", f"{step}/{model}").replace(model.encode(), b"part")
    for log in (
        b'Title\nepoch;"val loss"\n1;0,5\n2;25%\n',
        b'{"step": 1, "a": {"loss": NaN}}\n',
        b"Epoch 1/2\n - loss: 1\nstep 2 | val acc 0.5",
    ):
        yield "logs", log
    rows = [{"_step": step, "epoch": step + 1, "val": {"loss": 0.5}} for step in (0, 1)]
    records = [trackers.wandb_config({"output_dir": "run"}), *map(trackers.wandb_history, rows)]
    yield "wandb", BETWEEN.join(records)
    yield "wandb", trackers.wandb_file(records)
    yield "mlflow", BETWEEN.join([b"9 0.5 1\n9 nan 2\n", b"9 1.0 1\n9 2.0 2\n", b"run_id: a\nstart_time: 9\n"])
    with contextlib.closing(trackers.mlflow_database("mlflow.db", journal_mode="wal")) as database:
        trackers.add_database_run(database, "a", [("loss", 1, 0.5), ("epoch", 1, 1)], {"output_dir": "run"})
        yield "mlflow", read("mlflow.db", "mlflow.db-wal")
    state = b'model_checkpoint_path: "ckpt-2"\nall_model_checkpoint_paths: "C:\\\\ckpt-1"\n'
    yield "run_folder", BETWEEN.join([state, b"index\tloss\nckpt-1\t0.5\n", b"ckpt-1.index", b"ckpt-2.index"])
    yield "run_folder", BETWEEN.join([b"", b"", b"epoch=1-step=5-val_loss=0.2.ckpt", b"w.02-0.5.h5", b"last.ckpt"])
    name = "step-000000001-0123abcd-1"
    lines = [
        "writer\t1\t0123abcd\tloss\tmin",
        f"commit\t2\t{name}\t1\tfinite\tloss\t1",
        f"pin\t3\t{name}\ta\tinf",
        f"remove\t4\t{name}",
    ]
    yield "run_folder", "\n".join(lines).encode()


def speech_files():
    arpa = (
        b"\\data\\\nngram 1=3\nngram 2=1\n\\1-grams:\n-1 <s> -1\n-1 ab -.5\n-2 </s>\n\\2-grams:\n-1 <s> ab\n\\end\\\n"
    )
    for labels in (
        b"<blk> 0\na 1\nb 2\n<space> 3\n",
        b'["a", "b", " ", ""]',
        "<pad>\t0\n▁a\t-1\nb\t-2\n▁\t-3\n".encode(),
    ):
        yield "search_files", BETWEEN.join([labels, arpa, b"ab a b\n"])
    Path("words").write_text("<eps> 0\nyes 1\n")
    for kind in ("vector", "const"):
        command = ["fstcompile", f"--fst_type={kind}", "--osymbols=words", "--keep_osymbols"]
        yield "search_files", subprocess.check_output(command, input=b"0 1 1 yes 1\n1 0 0 <eps>\n1 1 2 <eps>\n1\n")
    yield "search_files", BETWEEN.join([b"", b'wav_filename,transcript\na.wav,"A, b"\n', b"global\t[1, 2]\t[3, 4]\n"])
    yield "search_files", b'{"inference_config": {"beam_size": 2}, "testset_config": {"audio_config": {"dither": 0}}}'
    yield "search_files", BETWEEN.join([b"'<pad>'\n'<EOS>'\n'a_'\n'\\'\n'u'\n'_'\n'9'\n';'\n", b"", b"a_ c"])
    yield "search_files", BETWEEN.join([b"r flac -d a.flac |\n", b"s r 0 1\n", b"s a b\n"])
    yield "search_files", BETWEEN.join([b"", b'{"audio_filepath": "a", "offset": 1, "duration": 2, "text": "a"}\n'])


def nemo_files():
    import torch

    unpack_real_run("nemo_speech", "models")
    with tarfile.open("run/tdt/model.nemo") as archive:
        configuration = archive.extractfile("./model_config.yaml").read()
    weights = io.BytesIO()
    torch.save({"a.weight": torch.ones(2)}, weights)
    yield "nemo", configuration + BETWEEN + zipfile.ZipFile(weights).read("archive/data.pkl")
    for form in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
        with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w", format=form) as archive:
            for name, content in {
                "model_config.yaml": b"a: 1",
                "model_weights.ckpt": weights.getvalue(),
                "b" * 101: b"",
            }.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        yield "nemo", whole.getvalue().rstrip(b"\0") + bytes(1024)


def write_seeds(corpus):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        formats = (simple_formats, torch_files, orbax_files, trainers_files, quantised_files, tensorflow_files)
        for make in (*formats, safetensors_pieces, keras_configs, text_files, speech_files, nemo_files):
            for number, (target, data) in enumerate(make()):
                (corpus / target).mkdir(parents=True, exist_ok=True)
                (corpus / target / f"{make.__name__}-{number}").write_bytes(data)
