"""The scripts in examples/, run as a user runs them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import tensorkeep as tk

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def train(framework, *arguments):
    command = [sys.executable, EXAMPLES / f"train_{framework}.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def assert_is_mean_of_best(folder, output, names):
    """`names` maps each of the output's tensors that is checked to its name in the run."""
    best = [tk.open(entry) for entry in sorted(tk.Run(folder).best(3), key=lambda entry: entry.step)]
    assert len(best) == 3
    for name, saved in names.items():
        mean = np.mean([checkpoint[saved].numpy() for checkpoint in best], axis=0, dtype=np.float64)
        np.testing.assert_array_equal(tk.open(output)[name].numpy(), mean.astype(np.float32))


def test_pytorch_resumes_exactly_and_averages(tmp_path):
    unbroken = train("pytorch", tmp_path / "unbroken")
    first, second = train("pytorch", tmp_path / "resumed", 4), train("pytorch", tmp_path / "resumed")
    assert second[0].startswith("epoch 5:")
    assert first[:-1] + second[:-1] == unbroken[:-1]
    assert tk.diff(unbroken[-1], second[-1])
    names = ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert set(tk.open(second[-1])) == set(names)
    assert_is_mean_of_best(tmp_path / "resumed", second[-1], {name: f"model/{name}" for name in names})


def test_keras_writes_a_whole_averaged_model(tmp_path):
    output = train("keras", tmp_path)[-1]
    assert tk.Run(tmp_path).latest().step == 64
    assert tk.info(output).layers
    assert_is_mean_of_best(tmp_path, output, {"layers/dense/vars/0": "model/dense/kernel"})


def test_lightning_averages(tmp_path):
    output = train("lightning", tmp_path)[-1]
    assert tk.Run(tmp_path).latest().step == 64
    names = ["net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"]
    assert set(tk.open(output)) == set(names)
    assert_is_mean_of_best(tmp_path, output, {name: f"state_dict/{name}" for name in names})


def test_a_lora_is_merged_from_the_last_save_the_best_and_the_mean():
    config = hf.GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=2)
    hf.GPT2LMHeadModel(config).save_pretrained("tiny")
    hf.ByT5Tokenizer().save_pretrained("tiny")
    command = [sys.executable, EXAMPLES / "fine_tune_lora.py", "tuning", "tiny"]
    base, last, best, average = (float(line.split()[-1]) for line in subprocess.check_output(command).splitlines()[-4:])
    assert max(last, best, average) < base
    adapted = peft.PeftModel.from_pretrained(
        hf.GPT2LMHeadModel.from_pretrained("tiny"), tk.Run("tuning/run").best()[0].path
    )
    torch.testing.assert_close(
        hf.GPT2LMHeadModel.from_pretrained("tuning/best").state_dict(), adapted.merge_and_unload().state_dict()
    )


def test_an_encoder_and_a_decoder_are_frozen_from_the_best_three(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "freeze_encoder_decoder.py", tmp_path], check=True, timeout=300)
    encoder, decoder = (tk.load_model(tmp_path / f"graphs/{name}.pb") for name in ("encoder", "decoder"))
    spoken, heard = [3, 0, 5, 1], [6]
    (memory,) = encoder({"encoder_features": np.eye(6)[[spoken]]}).values()
    for _ in spoken:
        (logits,) = decoder({"decoder_memory": memory, "decoder_tokens": [heard]}).values()
        heard.append(logits.argmax())
    assert heard[1:] == spoken
    best = [tk.open(entry) for entry in tk.Run(tmp_path / "run").best(3, mode="max")]
    (key,) = (name for name, tensor in best[0].items() if tensor.shape == (32, 7) and tensor.role == "model")
    (frozen,) = (tensor for tensor in tk.open(tmp_path / "graphs/decoder.pb").values() if tensor.shape == (32, 7))
    np.testing.assert_allclose(frozen.numpy(), np.mean([one[key].numpy() for one in best], 0), atol=1e-6)


def test_a_recogniser_is_scored_averaged_and_frozen(tmp_path):
    command = [sys.executable, EXAMPLES / "recognise_speech.py", tmp_path]
    last, best, average = (float(line.split()[-1]) for line in subprocess.check_output(command).splitlines()[-3:])
    assert best <= last < 0.5 and average < 0.3
    assert len({entry.metrics["wer"] for entry in tk.Run("run").history()}) > 1


def test_a_model_shaped_like_athenas_is_exported_with_its_masks(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "export_athena_model.py", tmp_path],
        check=True,
        timeout=300,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert done.stdout == "cer=0.0\n"
    by_attention = tk.Transcriber(tmp_path / "exported", config=tmp_path / "decode.json", search="attention")
    with pytest.warns(UserWarning, match="8000 Hz"):
        assert by_attention.transcribe()["cer"] < 0.1
