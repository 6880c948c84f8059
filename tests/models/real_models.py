"""Public models, downloaded and exported once into build/models."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "build/models"


def run_exporter(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "build/exporter"), "USE_TF": "0", "USE_FLAX": "0"}
    subprocess.run([sys.executable, *arguments], check=True, env=environment)


def exported(name, task):
    """The folder that `optimum-cli export onnx` writes."""
    folder = MODELS / name.split("/")[1]
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        run_exporter("-m", "optimum.exporters.onnx", "--model", name, "--task", task, "--no-post-process", draft)
        draft.rename(folder)
    return folder


def merged(folder):
    """A copy in the working directory, with both decoders in one file, as Optimum's post-processing leaves them."""
    copy = Path(folder.name)
    copy.mkdir()
    for file in folder.iterdir():
        if not file.name.startswith("decoder"):
            (copy / file.name).symlink_to(file)
    code = "import sys, optimum.onnx; optimum.onnx.merge_decoders(*sys.argv[1:3], save_path=sys.argv[3], strict=False)"
    decoders = [folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"]
    run_exporter("-c", code, *decoders, copy / "decoder_model_merged.onnx")
    return copy


def piper_voice():
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{name}.json", local_dir=MODELS)
    return hf_hub_download("rhasspy/piper-voices", name, local_dir=MODELS)


def sentences():
    """Twenty to translate."""
    subjects = ["The old teacher", "My neighbour", "A small child", "Nobody in the village"]
    predicates = [
        "reads a book.",
        "walked to the station early in the morning.",
        "does not understand why the train is late again today.",
        "bought fresh bread, two apples and a bottle of milk.",
        "would like to know whether it will rain tomorrow.",
    ]
    return [f"translate English to German: {subject} {predicate}" for subject in subjects for predicate in predicates]
