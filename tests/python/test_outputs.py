"""Where an output goes, and what it leaves when it fails."""

import os
import resource
from pathlib import Path

import h5py
import numpy as np
from safetensors.numpy import save_file
from support import cli, refused

import tensorkeep as tk


def model_folder(name, value):
    Path(name).mkdir()
    Path(name, "config.json").write_text("{}")
    save_file({"fc.weight": np.full(2, value, np.float32)}, f"{name}/model.safetensors")


def test_overflow_is_refused():
    save_file({"big": np.float32([1, 1e30])}, "a.safetensors")
    for command in (["convert", "a.safetensors"], ["average", "a.safetensors", "a.safetensors", "-o"]):
        assert '"big"' in refused(*command, "b.safetensors", "--dtype", "float16")


def test_metadata_that_npz_cannot_hold_is_reported():
    save_file({"w": np.ones(1)}, "a.safetensors", {"card": "x" * 70_000})
    assert "left out the metadata" in cli("convert", "a.safetensors", "a.npz").stderr
    assert np.load("a.npz")["w"] == 1


def test_outputs_are_replaced_only_when_forced_and_inputs_never():
    save_file({"w": np.ones(1)}, "a.safetensors")
    cli("convert", "a.safetensors", "b.pt")
    os.chmod("b.pt", 0o600)
    assert "--force" in refused("convert", "a.safetensors", "b.pt")
    cli("convert", "a.safetensors", "b.pt", "--force")
    assert os.stat("b.pt").st_mode & 0o777 == 0o600
    os.symlink("a.safetensors", "link.safetensors")
    assert "one of the inputs" in refused("convert", "link.safetensors", "a.safetensors", "--force")


def test_no_temporary_folder_is_needed_and_a_failed_write_leaves_nothing():
    save_file({"w": np.ones(2_000_000)}, "a.safetensors")
    cli("convert", "a.safetensors", "b.pt", env={**os.environ, "TMPDIR": "/nowhere"})

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))

    assert "c.pt: cannot write: File too large" in refused("convert", "a.safetensors", "c.pt", preexec_fn=limit)


def test_the_name_of_keras_weights_must_fit_their_layout():
    with h5py.File("new.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones(2, np.float32)
    with h5py.File("old.h5", "w") as file:
        file.attrs["layer_names"] = [b"dense"]
        file["dense/kernel:0"] = np.ones(2, np.float32)
        file["dense"].attrs["weight_names"] = [b"kernel:0"]
    assert "end the name in .weights.h5" in refused("average", "new.weights.h5", "new.weights.h5", "-o", "mean.h5")
    assert "not in .weights.h5" in refused("convert", "old.h5", "copy.weights.h5")


def test_a_folder_must_open_as_what_was_written_into_it():
    model_folder("a", 1)
    model_folder("b", 3)
    assert "holds model.safetensors" in refused("convert", "a", "b", "--to", "torch", "--force")
    cli("convert", "a", "b/model.safetensors.index.json", "--force")
    cli("convert", "a", "b", "--force")
    assert tk.load("b")["fc.weight"][0] == 1


def test_an_average_of_model_folders_names_its_framework():
    model_folder("a", 1)
    model_folder("b", 3)
    cli("average", "a", "b", "-o", "mean")
    assert tk.open("mean").metadata["format"] == "pt"


def test_a_cast_gguf_keeps_its_vectors_and_says_its_type():
    import gguf

    writer = gguf.GGUFWriter("a.gguf", "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tensor("output.weight", np.ones((2, 2), np.float32))
    writer.add_tensor("output_norm.weight", np.ones(2, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    cli("convert", "a.gguf", "b.gguf", "--dtype", "float16")
    reader = gguf.GGUFReader("b.gguf")
    assert [tensor.tensor_type.name for tensor in reader.tensors] == ["F16", "F32"]
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_F16
