"""Generating, scoring and synthesizing, through stand-in models. tests/models has the real ones."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import soundfile
import tensorflow as tf
import tokenizers
import torch
from support import cli, cli_json, needs
from transformers.audio_utils import mel_filter_bank

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = ["<pad>", "</s>", "one", "two", "three", "four"]
TEXTS = ["one", "two three four one two", "four four", "three one two"]


class Decoder(torch.nn.Module):
    """Its scores depend on the input, and on every token so far in its order, through a cache like Optimum's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.embed, self.out = torch.nn.Embedding(6, 4), torch.nn.Linear(4, 6)

    def forward(self, ids, hidden, mask, past=None):
        present = self.embed(ids)[:, None] if past is None else torch.cat([past, self.embed(ids)[:, None]], 2)
        state = torch.sin(present[:, 0].cumsum(1).sum(1) + (hidden * mask[..., None]).sum(1))
        return 4 * self.out(state)[:, None], present

    def forced(self, source, tokens):
        hidden = self.embed(torch.tensor([source]))
        rows = [
            self(torch.tensor([[0, *tokens[:i]]]), hidden, torch.ones(1, len(source)))[0] for i in range(len(tokens))
        ]
        return sum(row.log_softmax(-1)[0, 0, token].item() for row, token in zip(rows, tokens, strict=True))


def export_like_optimum(decoder, cached):
    def export(module, name, inputs, outputs):
        axes = {port: {0: "batch", 2 if "." in port else 1: f"length {port}"} for port in [*inputs, *outputs]}
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            f"model/{name}.onnx",
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            dynamo=False,
        )

    Path("model").mkdir()
    ids = torch.ones(2, 3, dtype=torch.int64)
    export(decoder.embed, "encoder_model", {"input_ids": ids}, ["last_hidden_state"])
    inputs = {"input_ids": ids, "encoder_hidden_states": torch.ones(2, 3, 4), "encoder_attention_mask": ids.clone()}
    export(decoder, "decoder_model", inputs, ["logits", "present.0.decoder.key"])
    if cached:
        inputs["past_key_values.0.decoder.key"] = torch.ones(2, 1, 5, 4)
        export(decoder, "decoder_with_past_model", inputs, ["logits", "present.0.decoder.key"])
    describe_like_optimum(decoder_start_token_id=0, eos_token_id=1)


def describe_like_optimum(**config):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save("model/tokenizer.json")
    Path("model/config.json").write_text(json.dumps({"model_type": "stand-in", **config}))


@pytest.mark.parametrize("cached", [True, False])
def test_beam_scores_are_the_models_own_and_a_batch_changes_nothing(cached):
    export_like_optimum(decoder := Decoder(), cached)
    generator = tk.Generator("model")
    together = generator.generate(TEXTS, return_beams=True, extra_length=6)
    two_best = generator.generate(TEXTS, n_best=2, extra_length=6)
    assert [[one.text for one in beams] for beams in two_best] == [
        [one.text for one in beams[:2]] for beams in together
    ]
    for text, beams in zip(TEXTS, together, strict=True):
        (alone,) = generator.generate(text, return_beams=True, extra_length=6)
        assert [beam.tokens for beam in alone] == [beam.tokens for beam in beams] and len(beams) == 4
        source = [*map(WORDS.index, text.split()), 1]
        for beam in beams:
            tokens = beam.tokens + [1] * (not beam.cut_off)
            assert beam.score == pytest.approx(
                decoder.forced(source, tokens) / ((5 + len(tokens)) / 6) ** 0.6, abs=1e-3
            )
    assert max(len(beam.tokens) for beams in together for beam in beams) > 3
    ((forced,),) = generator.generate("one", beam_size=1, extra_length=9, force_decode_length=True)
    assert len(forced.tokens) == 11
    (scored,) = cli_json("generate", "model", "--score", "one\ttwo four")["results"]
    assert scored["log_probability"] == pytest.approx(decoder.forced([2, 1], [3, 5, 1]), abs=1e-3)
    assert scored["perplexity"] == pytest.approx(np.exp(-scored["log_probability"] / 3))


def export_table(rows, output="logits"):
    """A model that gives the row of a text's first token."""
    Path("model").mkdir(exist_ok=True)
    Path("model/vocab").write_text("\n".join(WORDS))
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (int64[B, N] input_ids) => (float[B, C] {output}) <int64 zero = {{0}}> {{
            first = Gather<axis = 1>(input_ids, zero)
            {output} = Gather(table, first)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([rows[0]] * 2 + rows), "table"))
    onnx.save(model, "model/model.onnx")


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.array(logits)))


@pytest.mark.parametrize(
    ("config", "output", "scores", "expected", "labels"),
    [
        ({}, "logits", [0.25, 0.75], sigmoid([-0.5, 0.5]), None),
        (None, "logits", [0.25, 0.75], sigmoid([-0.5, 0.5]), None),
        (None, "dense", [0.25, 0.75], [0.25, 0.75], None),
        ({"problem_type": "multi_label_classification"}, "logits", [1, -1, 2], sigmoid([1, -1, 2]), ["0", "2"]),
        (None, "probabilities", [0.7, 0.1, 0.9], [0.7, 0.1, 0.9], ["0", "2"]),
        ({}, "logits", [0.2], sigmoid([0.2]), None),
        (None, "probability", [0.2], [0.2], None),
        ({"problem_type": "regression"}, "logits", [4.5, -1], None, None),
        (None, "dense", [0.2], None, None),
    ],
)
def test_kinds_of_classifier(config, output, scores, expected, labels):
    export_table([scores], output)
    if config is not None:
        describe_like_optimum(**config)
    (result,) = tk.Generator("model").classify("one")
    if expected is None:
        assert result == {"text": "one", "values": pytest.approx({str(i): score for i, score in enumerate(scores)})}
    else:
        assert [*result["probabilities"].values()] == pytest.approx(expected, abs=1e-6)
        assert (result["label"], result.get("labels")) == (str(np.argmax(scores)), labels)


def test_output_lines_match_the_files():
    export_table([[0.7, 0.9], [0.1, 0.6]], "probabilities")
    Path("texts").write_text("one \r\n\r\ntwo\r\n\r\n")
    assert (
        cli("generate", "model", "--classify", "--file", "texts").stdout == "0\t0.700000\t1\t0.900000\n\n1\t0.600000\n"
    )


def test_a_waveforms_rate_is_never_guessed_and_sentences_stay_text():
    export_table([[0.1, 0.2, 0.3]], "waveform")
    with pytest.raises(tk.Error, match="give sample_rate="):
        tk.Synthesizer("model").speak("one")
    Path("model/vocab").write_text("\n".join([*WORDS[:3], "two,=1"]))
    voice = tk.Synthesizer("model", sample_rate=8000)
    voice.write("one two,=1", "out")
    with pytest.raises(tk.Error, match=r"sentence 2: .*cannot spell"):
        voice.write(["one", "five"], "out", force=True)
    assert (
        Path("out/index.tsv").read_text().endswith('\t"one two,=1"\n')
        and soundfile.info("out/0001.wav").samplerate == 8000
    )
    describe_like_optimum(sampling_rate=16000)
    assert tk.Synthesizer("model").speak("one").rate == 16000
    with pytest.raises(tk.Error, match="speaks at 16000 Hz"):
        tk.Synthesizer("model", sample_rate=8000)


def export_module(path, **signatures):
    tk.tensorflow.export(tf.Module(), signatures, path)
    Path(path, "vocab").write_text("\n".join(WORDS))


def ids_named(name):
    return tf.TensorSpec([None, None], tf.int32, name)


def test_a_tensorflow_pair_with_attention_a_graph_with_its_search_inside_and_a_classifier():
    def copy(memory, tokens):
        attention = tf.eye(tf.shape(tokens)[1], tf.shape(memory)[1])[None]
        return {"logits": 20 * attention @ memory, "attention": attention}

    encoder = (lambda inputs: {"memory": tf.one_hot(inputs, 6)}, [ids_named("inputs")])
    export_module(
        "pair", encoder=encoder, decoder=(copy, [tf.TensorSpec([None, None, 6], name="memory"), ids_named("tokens")])
    )
    generator = tk.Generator("pair")
    found = [best for (best,) in generator.generate(TEXTS)]
    assert [one.text for one in found] == TEXTS
    generator.save_attention(TEXTS[2], found[2], "seen")
    assert np.array_equal(np.load("seen.npz")["attention"], np.eye(3)[None])
    picture = tf.image.decode_png(Path("seen.png").read_bytes()).numpy().sum(-1)
    assert picture[0, 0] == picture[-1, -1] > picture[0, -1]

    def reverse(input):
        ids = tf.sparse.to_dense(tf.io.parse_example(input, {"inputs": tf.io.VarLenFeature(tf.int64)})["inputs"])
        return {"outputs": tf.concat([ids[:, -2::-1], ids[:, -1:]], 1), "scores": tf.constant([-0.5])}

    export_module("inside", serving_default=(reverse, [tf.TensorSpec([None], tf.string, "input")]))
    ((best,),) = tk.Generator("inside").generate("one two three")
    assert (best.text, best.score) == ("three two one", -0.5)
    export_module("counter", classify=(lambda ids: tf.reduce_sum(tf.one_hot(ids - 2, 2), 1), [ids_named("ids")]))
    (classified,) = tk.Generator("counter").classify("two two two one")
    assert classified["label"] == "1" and classified["probabilities"]["1"] == pytest.approx(1 / (1 + np.exp(-2)))


def magnitudes(samples, size=1024, window=None, hop=256):
    taper = torch.hann_window(window or size)
    spectrum = torch.stft(
        torch.tensor(samples).float(), size, hop, window, taper, pad_mode="constant", return_complex=True
    )
    return spectrum.abs().T.numpy()


def test_griffin_lim_finds_a_signal_with_the_spectrum():
    time = np.arange(256 * 61, dtype=np.float32) / 22050
    wanted = magnitudes(np.sin(2 * np.pi * (300 + 900 * time) * time) * np.sin(5 * time))
    for frames in (wanted, wanted[:-1]):
        gaps = [
            np.linalg.norm(magnitudes(tk.griffin_lim(frames, iterations=n)) - frames) / np.linalg.norm(frames)
            for n in (1, 60)
        ]
        assert gaps[1] < 0.15 < gaps[0]
    odd = magnitudes(np.sin(2 * np.pi * 500 * time) * np.sin(5 * time), 1050)
    assert np.linalg.norm(
        magnitudes(tk.griffin_lim(odd, window=1050, fft_size=1050), 1050) - odd
    ) < 0.2 * np.linalg.norm(odd)
    with pytest.raises(tk.MismatchError, match="80 bins"):
        tk.griffin_lim(wanted[:, :80])


def test_athenas_spectrogram_comes_back_as_loud_as_it_was():
    tone = 0.1 * np.sin(2 * np.pi * 440 * np.arange(12000) / 24000)
    mel = np.log10(
        magnitudes(32768 * tone, 2048, 1200, 300) @ mel_filter_bank(1025, 80, 0, 12000, 24000, "slaney", "slaney")
    )
    Path("cmvn").write_text(f"speaker\tmean\tvar\nglobal\t{[2] * 80}\t{[9] * 80}\n")
    samples = tk.griffin_lim((mel - 2) / 3, "athena", cmvn="cmvn")
    assert len(samples) == len(tone) and samples.std() == pytest.approx(tone.std(), rel=0.3)
    assert np.abs(np.fft.rfft(samples)).argmax() * 2 == pytest.approx(440, abs=20)


def test_tacotrons_spectrogram_ends_at_its_first_long_silence():
    tone = 0.02 * np.sin(2 * np.pi * 440 * np.arange(10000) / 20000)
    sound = np.r_[tone, np.zeros(20000), tone]
    decibels = 20 * np.log10(magnitudes(sound - 0.97 * np.r_[0, sound[:-1]], 2048, 1000, 250) + 1e-5)
    samples = tk.griffin_lim((decibels + 80) / 100, "tacotron")
    assert len(samples) / 20000 == pytest.approx(0.7, abs=0.05) and np.abs(samples).max() == pytest.approx(1)
    assert np.abs(np.fft.rfft(samples, 20000)).argmax() == pytest.approx(440, abs=10)


class Voice(tf.Module):
    """Holds each token's spectrum for ten frames, louder for later speakers. It stops after the token "</s>"."""

    def __init__(self):
        self.spectra = tf.Variable(tf.zeros([6, 80]))

    def encode(self, ids, speaker):
        loudness = tf.cast(speaker, tf.float32)[:, None, None]
        return {
            "memory": tf.concat([tf.gather(self.spectra, ids) + loudness, tf.cast(ids == 1, tf.float32)[..., None]], 2)
        }

    def decode(self, memory, frames):
        alignment = tf.one_hot(
            tf.minimum(tf.range(tf.shape(frames)[1]) // 10, tf.shape(memory)[1] - 1), tf.shape(memory)[1]
        )
        heard = alignment[None] @ memory
        return {"frames": heard[..., :80], "stop": heard[..., 80], "alignment": alignment}


def test_from_a_run_to_recordings_and_a_voice_that_never_stops_is_cut_off():
    voice = Voice()
    encoder = (voice.encode, [ids_named("ids"), tf.TensorSpec([None], tf.int32, "speaker")])
    decoder = (voice.decode, [tf.TensorSpec([1, None, 81], name="memory"), tf.TensorSpec([1, None, 80], name="frames")])
    tk.tensorflow.export(voice, {"encoder": encoder, "decoder": decoder}, "voice")
    Path("voice/vocab").write_text("\n".join([*WORDS[:5], "=../x"]))
    checkpoint = tf.train.Checkpoint(model=voice)
    for offset in (-1, 1):
        voice.spectra.assign(np.where(np.arange(80) == 5 * np.arange(6)[:, None], 0, -9) + offset)
        checkpoint.save("run/ckpt")
    Path("sentences").write_text("one two\r\n\r\n=../x\r\n")
    options = ["--spectrogram", "mel", "--weights", "run", "--last", 2, "--end-id", 1, "--speaker", 5]
    done = cli("synthesize", "voice", "--file", "sentences", *options, "-o", "out")
    assert done.stdout == "out/0001.wav\nout/0002.wav\n" and "real-time factor" in done.stderr
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "0001.png",
        "0001.wav",
        "0002.png",
        "0002.wav",
        "index.tsv",
    ]
    assert Path("out/index.tsv").read_text().splitlines()[2].split("\t")[2:] == ["no", "'=../x"]
    samples, rate = soundfile.read("out/0001.wav", dtype="float32")
    assert (rate, len(samples)) == (22050, 20 * 256)
    # The eleventh and sixteenth of 80 mel filters are at 451 and 656 Hz. It is far too loud, and must not wrap.
    assert magnitudes(samples).argmax(1)[[4, 15]] * rate / 1024 == pytest.approx([451, 656], abs=25)
    assert 0.99 < np.abs(samples).max() <= 1 and np.abs(np.diff(samples)).max() < 0.5
    endless = tk.Synthesizer("voice", spectrogram="mel", frames_per_token=12, iterations=1)
    (clip,) = endless.write("one", "endless")["clips"]
    assert clip["cut_off"] and clip["seconds"] == pytest.approx(35 * 256 / 22050)
    with pytest.raises(tk.Error, match="holds speech already"):
        endless.write("two", "endless")


def test_a_piper_voice_gets_espeaks_phonemes():
    needs("espeak-ng")

    class Echo(torch.nn.Module):
        def forward(self, ids, lengths, scales):
            return (ids[:, : lengths[0]] * scales[1])[None]

    inputs = {"input": torch.ones(1, 3, dtype=torch.int64), "input_lengths": torch.tensor([3]), "scales": torch.ones(3)}
    torch.onnx.export(
        Echo(),
        tuple(inputs.values()),
        "v.onnx",
        input_names=list(inputs),
        dynamic_axes={"input": {1: "n"}},
        dynamo=False,
    )
    phonemes = "_^$ ,!nˈoʊsiː"  # noqa: RUF001
    config = {
        "audio": {"sample_rate": 8000},
        "num_speakers": 1,
        "phoneme_id_map": {p: [i] for i, p in enumerate(phonemes)},
    }
    Path("v.onnx.json").write_text(json.dumps(config))
    speech = tk.Synthesizer("v.onnx").speak("--No, see!")
    assert speech.rate == 8000 and not speech.samples[1::2].any()
    assert "".join(phonemes[int(i)] for i in speech.samples[::2]) == "^nˈoʊ, sˈiː!$"  # noqa: RUF001
    assert np.array_equal(tk.Synthesizer("v.onnx").speak("\x01No, [[[see!").samples, speech.samples)
    with pytest.raises(tk.Error, match="no speaker"):
        tk.Synthesizer("v.onnx", speaker=1)


@pytest.mark.parametrize("shifts", [True, False])
def test_a_graph_from_inputs_and_targets_to_logits_scores(shifts):
    v1, table = tf.compat.v1, np.random.default_rng(0).normal(size=(2, 6, 6)).astype("f")
    with tf.Graph().as_default() as graph:
        inputs, targets = (v1.placeholder(tf.int32, [None, None, 1, 1]) for _ in range(2))
        earlier = tf.pad(targets, [[0, 0], [1, 0], [0, 0], [0, 0]])[:, :-1] if shifts else targets
        tf.add(tf.gather(table[0], earlier), tf.reduce_sum(tf.gather(table[1], inputs), 1, True), "logits")
    tf.io.write_graph(graph, ".", "model.pb", as_text=False)
    Path("vocab").write_text("\n".join(WORDS))
    assert "the role targets" in cli("generate", "model.pb", "--score", "one\ttwo", status=2).stderr
    done = cli("generate", "model.pb", "--score", "one three\ttwo four", "--feed", "Placeholder_1=targets")
    scores = torch.tensor(table[0][[0, 3, 5]] + table[1][[2, 4, 1]].sum(0)).log_softmax(-1)
    assert float(done.stdout.split()[0]) == pytest.approx(scores[range(3), [3, 5, 1]].sum().item(), abs=1e-4)


def export_voice(speaker="speaker"):
    voice = Voice()
    voice.spectra.assign(np.where(np.arange(80) == 5 * np.arange(6)[:, None], 0, -9))
    encoder = (voice.encode, [ids_named("ids"), tf.TensorSpec([None], tf.int32, speaker)])
    decoder = (voice.decode, [tf.TensorSpec([1, None, 81], name="memory"), tf.TensorSpec([1, None, 80], name="frames")])
    tk.tensorflow.export(voice, {"encoder": encoder, "decoder": decoder}, "voice")
    return voice


def test_a_speakers_input_of_another_name():
    export_voice("identity")
    Path("voice/vocab").write_text("\n".join(WORDS))
    options = {"spectrogram": "mel", "end_id": 1, "iterations": 1}
    with pytest.raises(tk.MismatchError, match=r"identity.*\n.*--?feed|feed"):
        tk.Synthesizer("voice", speaker=1, **options)
    by_role, by_value, first = (
        tk.Synthesizer("voice", **given, **options).speak("one").samples
        for given in (
            {"feed": {"identity": "speaker"}, "speaker": 1},
            {"feed": {"identity": 1}},
            {"feed": {"identity": 0}},
        )
    )
    assert np.array_equal(by_role, by_value) and not np.array_equal(by_role, first)


def test_athenas_configuration_of_a_voice():
    voice = export_voice()
    voice.spectra.assign_add(tf.ones([6, 80]))
    tf.train.Checkpoint(model=voice).save("ckpts/ckpt")
    Path("vocab").write_text("<unk> 0\n~ 1\nh 2\ni 3\nhi 4\n<space> 5\n")
    Path("cmvn").write_text(f"audio_feature\tmean\tvar\nmel\t{[3.0] * 80}\t{[0.25] * 80}\nf0\t[1.0]\t[1.0]\n")
    Path("test.csv").write_text("utt_id\ttranscript\nfirst\th i <space> hi\n")
    audio = {
        "type": "MelSpectrum",
        "sample_rate": 22050,
        "window_length": 0.04644,
        "frame_length": 0.01161,
        "lower_frequency_limit": 0,
        "output_type": 3,
    }
    config = {
        "ckpt": "ckpts",
        "model": "tacotron2",
        "solver_type": "tts_solver",
        "model_config": {"max_output_length": 15, "end_prob": 0.5, "eunits": 512},
        "inference_config": {"model_avg_num": 0, "gl_iters": 3, "output_directory": "spoken"},
        "testset_config": {
            "data_csv": "test.csv",
            "cmvn_file": "cmvn",
            "audio_config": audio,
            "text_config": {"type": "eng_vocab", "model": "vocab"},
        },
    }
    Path("t2.json").write_text(json.dumps(config))
    cli("synthesize", "voice", "--config", "t2.json")
    frames = 0.5 * np.repeat(voice.spectra.numpy()[[2, 3, 5, 4, 1]], 10, 0)[:41] + 3
    expected = tk.griffin_lim(frames, "athena", sample_rate=22050, window=1024, hop=256, iterations=3)
    samples, rate = soundfile.read("spoken/0001.wav", dtype="float32")
    assert rate == 22050 and np.abs(expected).max() > 0.01
    np.testing.assert_allclose(samples, expected, atol=1e-4)
    with pytest.raises(tk.Error, match='no token "hello"'):
        tk.Synthesizer("voice", config="t2.json").speak("hello")
    Path("t2.json").write_text(json.dumps(config | {"inference_config": {"temperature": 2}}))
    assert '"temperature" cannot be honoured' in cli("synthesize", "voice", "--config", "t2.json", status=2).stderr
