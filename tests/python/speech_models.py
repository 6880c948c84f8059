"""A language in which each word is a tone, and tiny recognisers of it."""

import json
import warnings
from pathlib import Path

import kaldi_native_fbank
import numpy as np
import onnx
import soundfile
import torch
from torch import nn

WORDS = ["red", "green", "blue", "black"]
TOKENS = ["<blk>", "<sos/eos>", "<unk>", "▁red", "▁gre", "en", "▁bl", "ue", "ack"]
SPELLINGS = {"red": [3], "green": [4, 5], "blue": [6, 7], "black": [6, 8]}


def speak(words, chance, noise=0.003):
    """A quarter of a second for each word, after a pause."""
    time = np.arange(2400) / 16000
    parts = [np.r_[np.zeros(1600), 0.3 * np.sin(2 * np.pi * 500 * (1 + WORDS.index(word)) * time)] for word in words]
    signal = np.concatenate([*parts, np.zeros(1600)])
    return np.float32(signal + chance.normal(0, noise, len(signal)))


def write_test_set(path, count, noise=0.003):
    """Recordings, and NeMo's kind of manifest. Gives their paths and their texts."""
    chance, rows = np.random.default_rng(1), []
    for number in range(count):
        words = chance.choice(WORDS, 3)
        soundfile.write(Path(path).with_name(f"{number}.wav"), speak(words, chance, noise), 16000)
        rows.append({"audio_filepath": f"{number}.wav", "text": " ".join(words)})
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [Path(path).with_name(row["audio_filepath"]) for row in rows], [row["text"] for row in rows]


def lhotse_features(samples):
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = 80, -400
    computer = kaldi_native_fbank.OnlineFbank(options)
    computer.accept_waveform(16000, samples.tolist())
    computer.input_finished()
    return np.float32([computer.get_frame(i) for i in range(computer.num_frames_ready)])


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(80, width, 9, 4), nn.ReLU(), nn.Conv1d(width, width, 3, padding=1))

    def forward(self, x, x_lens):
        return self.layers((x / 8 + 1).transpose(1, 2)).transpose(1, 2), (x_lens - 5) // 4


class Decoder(nn.Module):
    context_size = 2

    def __init__(self, classes, width):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(classes, width), nn.Linear(2 * width, width)

    def forward(self, y):
        return self.mix((self.embedding(y.clamp(min=0)) * (y >= 0)[..., None]).flatten(-2).relu())


class Joiner(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.output = nn.Linear(width, classes)

    def forward(self, encoder_out, decoder_out):
        return self.output(torch.tanh(encoder_out + decoder_out))


def transducer_loss(scores, tokens):
    """Of one recording, with a token a frame at most. `scores` has a row for each frame and each number of tokens."""
    reached = torch.full([len(tokens) + 1], -1e4).index_fill(0, torch.tensor(0), 0)
    blanks, emissions = scores[:, :, 0], scores[:, torch.arange(len(tokens)), tokens]
    for blank, emission in zip(blanks, emissions, strict=True):
        reached = torch.logaddexp(reached + blank, nn.functional.pad(reached[:-1] + emission, (1, 0), value=-1e4))
    return -reached[-1]


def trained_transducer(steps=500, width=32):
    torch.manual_seed(0)
    chance = np.random.default_rng(0)
    parts = {"encoder": Encoder(width), "decoder": Decoder(len(TOKENS), width), "joiner": Joiner(len(TOKENS), width)}
    optimizer = torch.optim.Adam(nn.ModuleDict(parts).parameters(), 0.16 / width)
    for _ in range(steps):
        words = chance.choice(WORDS, 3)
        tokens = [token for word in words for token in SPELLINGS[word]]
        (frames,), _ = parts["encoder"](torch.tensor(lhotse_features(speak(words, chance)))[None], 0)
        contexts = parts["decoder"](torch.tensor([-1, 0, *tokens]).unfold(0, 2, 1))
        optimizer.zero_grad()
        transducer_loss(parts["joiner"](frames[:, None], contexts).log_softmax(-1), tokens).backward()
        optimizer.step()
    return parts


def export(module, path, inputs, outputs, **metadata):
    """As icefall does. `inputs` maps names to examples."""
    axes = {name: {0: "N"} for name in [*inputs, *outputs]}
    if "x" in inputs:
        axes |= {"x": {0: "N", 1: "T"}, outputs[0]: {0: "N", 1: "frames"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(module, tuple(inputs.values()), path, dynamo=False, opset_version=13, **names)
    set_metadata(path, **metadata)


def set_metadata(path, **metadata):
    model = onnx.load(path)
    known = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, known | {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)


def export_transducer(parts, folder, tokens=TOKENS):
    """Gives the files by the names that sherpa-onnx has for them."""
    Path(folder).mkdir()
    files = {name: f"{folder}/{name}-epoch-9-avg-2.onnx" for name in parts}
    features = {"x": torch.zeros(1, 99, 80), "x_lens": torch.tensor([99])}
    row = torch.zeros(1, parts["joiner"].output.in_features)
    about = {"model_type": "zipformer2", "version": 1, "model_author": "k2-fsa"}
    export(parts["encoder"], files["encoder"], features, ["encoder_out", "encoder_out_lens"], **about)
    context = {"y": torch.zeros(1, 2, dtype=torch.int64)}
    export(parts["decoder"], files["decoder"], context, ["decoder_out"], context_size=2, vocab_size=len(tokens))
    export(parts["joiner"], files["joiner"], {"encoder_out": row, "decoder_out": row.clone()}, ["logit"])
    Path(folder, "tokens.txt").write_text("".join(f"{name} {i}\n" for i, name in enumerate([*tokens, "#0", "#1"])))
    return {**files, "tokens": f"{folder}/tokens.txt"}


def texts(report):
    return [one["text"] for one in report["utterances"]]
