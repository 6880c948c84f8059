"""From recordings to text and error rates, through stand-in models."""

import json
import os
import shutil
from pathlib import Path

import kaldi_native_fbank
import keras
import numpy as np
import onnx.parser
import pytest
import python_speech_features
import sentencepiece
import soundfile
import tensorflow as tf
import tf_keras
from support import COMMAND, cli, cli_json, refused

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


def noise(path, seed, seconds=0.4):
    chance = np.random.default_rng(seed)
    loudness = np.repeat(chance.uniform(0.01, 0.3, round(20 * seconds)), 800)
    soundfile.write(path, loudness * chance.normal(size=len(loudness)).clip(-3, 3), 16000)
    return soundfile.read(path, dtype="int16")[0]


@pytest.fixture
def levels():
    """A model, laid out as Optimum's are, that hears a label in each tenth of a second, by the signal's level."""
    Path("levels").mkdir()
    graph = """<ir_version: 8, opset_import: ["" : 17]> g (float[1, N] input_values) => (float[1, T, 4] logits)
        <int64[1] second = {1}, float[4] levels = {0, 0.2, 0.4, 0.6}, float sharpness = {-100}> {
            channel = Unsqueeze(input_values, second)
            frames = AveragePool<kernel_shape = [1600], strides = [1600]>(channel)
            column = Transpose<perm = [0, 2, 1]>(frames)
            gap = Sub(column, levels)
            distance = Abs(gap)
            logits = Mul(distance, sharpness)
        }"""
    onnx.save(onnx.parser.parse_model(graph), "levels/model.onnx")
    Path("levels/vocab.json").write_text('{"<pad>": 0, "|": 1, "A": 2, "B": 3}')
    Path("levels/preprocessor_config.json").write_text('{"do_normalize": false, "sampling_rate": 16000}')
    return "levels"


def say(path, text, rate=16000, channels=1):
    signal = np.repeat([0.2 * level for letter in text for level in ("_ AB".index(letter), 0)], rate // 10)
    soundfile.write(path, np.tile(signal[:, None], channels), rate)


def test_recordings_of_any_rate_and_length(levels):
    say("a.wav", "AB BA")
    say("b.flac", "BB A", 44100, 2)
    assert cli("transcribe", levels, "a.wav", "b.flac").stdout == "AB BA\nBB A\n"
    say("long.wav", "AB ___" * 100)
    (long,) = tk.Transcriber(levels, segment_seconds=7.2).transcribe("long.wav")["utterances"]
    assert long["text"].split() == ["AB"] * 100
    assert [word["start"] for word in long["words"]] == pytest.approx(1.2 * np.arange(100), abs=0.11)
    with pytest.raises(tk.Error, match="other weights can be given only"):
        tk.Transcriber(levels, weights="run", best=2)
    os.remove("levels/preprocessor_config.json")
    with pytest.raises(tk.Error, match="does not say which features"):
        tk.Transcriber(levels)


ROWS = [("0.wav", "Ab, ba!"), ("1.wav", "a b a"), ("2.wav", "bb")]


@pytest.mark.parametrize(
    "table",
    [
        "wav_filename\twav_length_ms\ttranscript\tspeaker\n" + "".join(f"{p}\t1\t{t}\tx\n" for p, t in ROWS),
        "wav_filename,wav_filesize,transcript\n" + "".join(f"{p},1,{t}\n" for p, t in ROWS),
        "\ufeffTest set;;\r\n\r\nTranscript;WAV_Filename;\r\n" + "".join(f'"{t}"; {p} ;\r\n;;\r\n' for p, t in ROWS),
        'file,text,speaker\n0.wav,"Ab,\nba!",x\n1.wav,a b a\n2.wav,bb,"y"\n',
        'file\ttext\n0.wav\t"Ab, ba!\n1.wav\ta b a"\n2.wav\tbb\n',
    ],
)
def test_manifests_as_people_save_them_and_their_error_rates(levels, table):
    Path("set").mkdir()
    Path("set/test.csv").write_bytes(table.encode())
    say("set/0.wav", "AB BA")
    say("set/1.wav", "A A")
    Path("set/2.wav").write_bytes(b"not sound")
    with pytest.warns(tk.TensorkeepWarning, match="2.wav: cannot be read"):
        result = tk.Transcriber(levels).transcribe("set/test.csv")
    assert [one["word_errors"] for one in result["utterances"]] == [0, 1, 1] and result["unreadable"] == 1
    assert [result[name] for name in ("wer", "mean_wer", "cer")] == pytest.approx([2 / 6, (1 / 3 + 1) / 3, 4 / 12])


def test_shards_merge_and_scores_are_recorded(levels, monkeypatch):
    # A launcher's variables alone, as an evaluator inherits them, leave no row out.
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for number in range(5):
        say(f"{number}.wav", "AB " * number + "A")
    Path("test.csv").write_text("wav_filename,transcript\n" + "".join(f"{n}.wav,ab ab a\n" for n in range(5)))
    whole = tk.Transcriber(levels).transcribe("test.csv")
    assert whole["clips"] == 5
    Path("0.json").write_text(cli("transcribe", levels, "test.csv", "--shard", "0/2", "--json").stdout)
    Path("1.json").write_text(
        cli("transcribe", levels, "test.csv", "--json", env={"RANK": "1", "WORLD_SIZE": "2"}).stdout
    )
    assert cli_json("merge-scores", "1.json", "0.json")["utterances"] == whole["utterances"]
    assert "split 2 ways" in refused("merge-scores", "0.json") and "twice" in refused(
        "merge-scores", "0.json", "0.json"
    )
    with tk.Run("run") as run:
        run.save(1, {"w": np.ones(1)})
    command = f"sh -c '{COMMAND} transcribe levels test.csv' sh"
    cli("watch", "run", "--exec", command, "--timeout", "0.1")
    assert run.latest().metrics.keys() == {"wer", "cer", "mean_wer", "mean_cer", "rtf"}
    assert run.latest().metrics["wer"] == pytest.approx(whole["wer"], abs=1e-5)
    assert tk.error_rates(["It’s E\u0301-mail.", "你好吗"], ["it's é mail", "你 好"])["wer"] == pytest.approx(1 / 6)  # noqa: RUF001


def test_a_greedy_average_is_judged_by_its_transcripts(levels):
    say("a.wav", "AB BA")
    Path("test.csv").write_text("file,text\na.wav,ab ba\n")
    Path("run").mkdir()
    model = onnx.load("levels/model.onnx")
    # The first two each miss a letter, and their mean misses none. The third would spoil it.
    for step, (a, b) in enumerate([(0.1, 0.6), (0.7, 0.6), (9, 9)]):
        model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.float32([0, 0.2, a, b]), "levels"))
        onnx.save(model, f"run/model-{step}.onnx")
        tk.Run("run").score(step, wer=1 + step)
    evaluator = f"{COMMAND} transcribe {{}} test.csv --front-end raw --labels levels/vocab.json"
    cli("average", "run", "--best", 3, "--greedy", "--exec", evaluator, "--metric", "wer", "-o", "best.onnx")
    assert onnx.numpy_helper.to_array(onnx.load("best.onnx").graph.initializer[1]) == pytest.approx([0, 0.2, 0.4, 0.6])


class Listener(tk.Model):
    """Stands in for the runtime, and keeps the features that it is given."""

    def __init__(self, shape):
        self.inputs, self.heard = [tk.Port("features", "float32", shape)], []

    def __call__(self, inputs):
        self.heard.append(np.array(inputs["features"][0]))
        return {"logits": np.zeros((1, 1, 2), np.float32)}


@pytest.fixture
def features_of(monkeypatch):
    def features_of(path, shape, **options):
        listener = Listener(shape)
        monkeypatch.setattr("tensorkeep._models.load_for_core", lambda *_, **__: listener)
        Path("listener.onnx").touch()
        tk.Transcriber("listener.onnx", labels=["", "a"], **options).transcribe(path)
        return sorted(listener.heard[1:], key=len)

    return features_of


def kaldi_fbank(samples, bins, low_hz, rate=16000):
    window, size = rate // 40, 512 * rate // 16000
    frames = np.lib.stride_tricks.sliding_window_view(np.float64(samples), window)[:: rate // 100]
    frames = frames - frames.mean(1, keepdims=True)
    frames = (frames - 0.97 * np.c_[frames[:, 0], frames[:, :-1]]) * np.hanning(window) ** 0.85
    mels = np.log1p(np.r_[low_hz, np.fft.rfftfreq(size, 1 / rate)] / 700)
    corners = np.linspace(mels[0], mels[-1], bins + 2)
    filters = np.array([np.interp(mels[1:], corners[i : i + 3], [0, 1, 0]) for i in range(bins)])
    return np.log(np.abs(np.fft.rfft(frames, size)) ** 2 @ filters.T)


def test_filter_banks_and_their_deltas(features_of):
    samples = noise("a.wav", 0)
    (heard,) = features_of("a.wav", [1, -1, 80], front_end="fbank")
    assert heard == pytest.approx(kaldi_fbank(samples, 80, 20), abs=2e-3)
    plain = kaldi_fbank(samples, 40, 60)
    first = python_speech_features.delta(np.pad(plain, [(4, 4), (0, 0)], "edge"), 2)
    expected = np.stack([plain, first[4:-4], python_speech_features.delta(first, 2)[4:-4]], 2)
    Path("config.json").write_text('{"testset_config": {"audio_config": {"delta_delta": true}}}')
    for shape, options in [([1, -1, 40, 3], {"front_end": "athena"}), (None, {"config": "config.json"})]:
        assert features_of("a.wav", shape, **options)[0] == pytest.approx(expected, abs=2e-3)
    with pytest.raises(tk.Error, match="icefall and nemo take"):
        features_of("a.wav", None, front_end="mfcc", hop_ms=20)


@pytest.mark.parametrize("seed", range(8))
def test_filter_banks_are_kaldis_at_any_setting(features_of, seed):
    chance, options = np.random.default_rng(seed), kaldi_native_fbank.FbankOptions()
    frames, filters, is_icefall = options.frame_opts, options.mel_opts, seed % 2 == 1
    rate, window, hop = (
        int(chance.choice([8000, 16000, 22050])),
        float(chance.choice([20, 25, 50])),
        float(chance.choice([10, 12.5])),
    )
    samples = chance.normal(0, 0.1, chance.integers(rate // 8, rate)) + 0.2
    frames.samp_freq, frames.frame_length_ms, frames.frame_shift_ms, frames.dither = rate, window, hop, 0
    frames.snip_edges, filters.num_bins, filters.low_freq, filters.high_freq = not is_icefall, 30, 7 * seed, -100 * seed
    judge = kaldi_native_fbank.OnlineFbank(options)
    judge.accept_waveform(rate, (samples * (1 if is_icefall else 32768)).tolist())
    judge.input_finished()
    settings = {"sample_rate": rate, "window_ms": window, "hop_ms": hop, "low_hz": 7 * seed, "high_hz": -100 * seed}
    (ours,) = features_of((samples, rate), [1, -1, 30], front_end="icefall" if is_icefall else "fbank", **settings)
    np.testing.assert_allclose(ours, [judge.get_frame(i) for i in range(judge.num_frames_ready)], atol=2e-3)


def test_statistics_from_the_test_set_and_from_a_table(features_of):
    a, b, c = (kaldi_fbank(noise(f"{n}.wav", n, n / 5), 8, 20) for n in (1, 2, 3))
    Path("test.csv").write_text("file,speaker\n1.wav,x\n2.wav,y\n3.wav,x\n")

    def check(pools, **options):
        heard = features_of("test.csv", [1, -1, 8], front_end="fbank", **options)
        for ours, theirs, pool in zip(heard, (a, b, c), pools, strict=True):
            assert ours == pytest.approx((theirs - pool.mean(0)) / pool.std(0), abs=2e-3)

    check([np.r_[a, c], b, np.r_[a, c]], cmvn_from_test=True)
    check([np.r_[a, b, c]] * 3, cmvn_from_test=True, global_cmvn=True)
    Path("cmvn").write_text(f"speaker\tvar\tmean\nglobal\t{b.var(0).tolist()}\t{b.mean(0).tolist()}\n")
    check([b] * 3, cmvn="cmvn")
    Path("cmvn").write_text("x\t[1]\t[1\nglobal\t[1]\t[1]\n")
    with pytest.raises(tk.DamagedError, match='the row that starts "x'):
        check([], cmvn="cmvn")


def spectrogram(samples):
    window = np.hanning(320)
    frames = np.lib.stride_tricks.sliding_window_view(samples / 32768, 320)[::160]
    power = np.abs(np.fft.rfft(frames * window)) ** 2 / (np.sum(window**2) * 16000)
    power[:, 1:-1] *= 2
    return np.log(power + 1e-14)


@pytest.mark.parametrize("front_end", ["mfcc", "spectrogram"])
def test_a_four_input_keras_2_model_gives_keras_2s_text(front_end):
    samples = noise("a.wav", 0, 1)
    features = python_speech_features.mfcc(samples, 16000, numcep=26) if front_end == "mfcc" else spectrogram(samples)
    layers, backend = tf_keras.layers, tf_keras.backend
    tf_keras.utils.set_random_seed(0)
    sound = layers.Input((None, features.shape[1]), name="the_input")
    centred = layers.Rescaling(0.3, -0.3 * features.mean())(sound)
    hidden = layers.Bidirectional(layers.GRU(16, return_sequences=True, recurrent_activation="hard_sigmoid"), "sum")(
        centred
    )
    scores = layers.TimeDistributed(layers.Dense(29, activation="softmax"))(hidden)
    others = [
        layers.Input(s, name=n) for n, s in [("the_labels", [None]), ("input_length", [1]), ("label_length", [1])]
    ]
    loss = layers.Lambda(lambda a: tf_keras.backend.ctc_batch_cost(a[1], a[0], a[2], a[3]), name="ctc")(
        [scores, *others]
    )
    model, inference = tf_keras.Model([sound, *others], loss), tf_keras.Model(sound, scores)

    def text():
        ((labels,),), _ = backend.ctc_decode(inference(features[None]), [len(features)])
        return " ".join("".join(" abcdefghijklmnopqrstuvwxyz'"[i] for i in labels if i >= 0).split())

    def heard(path, **options):
        return tk.Transcriber(path, front_end=front_end, **options).transcribe("a.wav")["utterances"][0]["text"]

    Path("run").mkdir()
    model.save("cmodel.h5")
    Path("model.json").write_text(model.to_json())
    model.save_weights("model.h5")
    assert heard("cmodel.h5") == heard("model.json") == text() and len(text()) > 5
    weights = model.get_weights()
    for epoch, factor in enumerate([-1, -3]):
        model.set_weights([factor * weight for weight in weights])
        model.save_weights(f"run/w-{epoch}.h5")
    model.set_weights([-2 * weight for weight in weights])
    assert heard("cmodel.h5", weights="run", last=2) == text()


def test_the_blank_is_the_last_class_only_in_keras_2():
    noise("a.wav", 0)
    for name, version in [("2.h5", tf_keras), ("3.keras", keras)]:
        model = version.Sequential([version.Input((None, 26)), version.layers.Dense(3)])
        model.set_weights([np.zeros((26, 3)), np.array([0, 5, 0])])
        model.save(name)

    def heard(path, **options):
        transcriber = tk.Transcriber(path, front_end="mfcc", labels=["a", "b"], **options)
        return transcriber.transcribe("a.wav")["utterances"][0]["text"]

    assert (heard("2.h5"), heard("3.keras", blank=0)) == ("b", "a")
    with pytest.raises(tk.MismatchError, match="give blank=0"):
        heard("3.keras")


class StandIn(tf.Module):
    """An encoder with a CTC head, and a decoder that grows keener to end."""

    def __init__(self, bins, classes):
        self.x_net, self.ctc_head = tf.Variable(tf.zeros([bins, 8])), tf.Variable(tf.zeros([8, classes]))
        self.y_net, self.final_layer = tf.Variable(tf.zeros([classes, 8])), tf.Variable(tf.zeros([8, classes]))
        self.last_class = tf.one_hot(classes - 1, classes)

    def encode(self, features):
        memory = tf.tanh(features[:, ::4, :, 0] @ self.x_net)
        return {"memory": memory, "ctc": memory @ self.ctc_head + 5 * self.last_class}

    def decode(self, memory, tokens):
        hidden = tf.gather(self.y_net, tokens[:, -1]) + tf.reduce_mean(memory, 1)
        return {"logits": hidden @ self.final_layer + tf.cast(tf.shape(tokens)[1], tf.float32) * self.last_class}

    def predict(self, tokens):
        return self.decode(tf.zeros([1, 1, 8]), tokens)

    def train(self, folder, saves):
        """Saves as Athena's first generation does, and ends with the mean of all but the first, which is the worst."""
        Path(folder).mkdir(parents=True)
        checkpoint, chance = tf.train.Checkpoint(model=self), np.random.default_rng(saves)
        values = [chance.normal(0, saves**0.5, (saves, *variable.shape)) for variable in self.variables]
        for save in range(saves):
            for variable, value in zip(self.variables, values, strict=True):
                variable.assign(value[save])
            checkpoint.save(f"{folder}/ckpt")
        Path(folder, "n_best").write_text("".join(f"ckpt-{n + 1}\t0.{9 - n % 3 if n else 0}\n" for n in range(saves)))
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(np.float32(value[1:]).mean(0, np.float64))


def stand_in_for(config, bins, classes):
    model = StandIn(bins, classes)
    tokens = tf.TensorSpec([None, None], tf.int32, "tokens")
    encoder = (model.encode, [tf.TensorSpec([1, None, bins, 1], name="features")])
    decoder = (model.decode, [tf.TensorSpec([None, None, 8], name="memory"), tokens])
    tk.tensorflow.export(model, {"encoder": encoder, "decoder": decoder}, "exported")
    model.train(config["ckpt"], 11)
    Path(config["testset_config"]["data_csv"]).parent.mkdir(parents=True, exist_ok=True)
    Path(config["testset_config"]["data_csv"]).write_text("wav_filename\twav_length_ms\ttranscript\na.wav\t1\tthe\n")
    return model, kaldi_fbank(noise("a.wav", 0), bins, 60)


def expected_text(model, features, labels, lm=None, **options):
    def step_of(function):
        return lambda prefixes: function(np.int32([[len(tk.Vocabulary(labels)), *p] for p in prefixes]))["logits"]

    encoded = model.encode(np.float32(features)[None, :, :, None])
    step = step_of(lambda tokens: model.decode(encoded["memory"], tokens))
    limit = encoded["memory"].shape[1] + 1
    (best,) = tk.Decoder(labels, **options).decode_steps(
        step, limit, ctc_scores=encoded["ctc"], lm=lm and step_of(lm.predict)
    )
    assert best.text
    return best.text


def test_athenas_aishell_config(shared):
    path = shared / "speech/athena/aishell/decode.json"
    config = json.loads(path.read_text())
    model, features = stand_in_for(config, 80, 4233)
    for name in ("vocab", "cmvn"):
        shutil.copyfile(path.with_name(name), f"examples/asr/aishell/data/{name}")
    mean, variance = map(json.loads, path.with_name("cmvn").read_text().splitlines()[1].split("\t")[1:])
    options = {"search": "rescoring", "beam": 20, "ctc_weight": 0.7}
    expected = expected_text(model, (features - mean) / np.sqrt(variance), path.with_name("vocab"), **options)
    assert tk.Transcriber("exported", config=path).transcribe()["utterances"][0]["text"] == expected
    assert Path(config["inference_config"]["label_path"]).read_text() == "the (a)\n"
    tk.Transcriber("exported", config=path).transcribe("a.wav", references="你好 a")
    tk.Transcriber("exported", config=path).transcribe("a.wav")
    assert Path(config["inference_config"]["label_path"]).read_text() == "你 好 a (a)\n"
    tk.freeze("exported", "graphs/", signature=["encoder", "decoder"], weights=config["ckpt"], best=10, mode="max")
    assert tk.Transcriber("graphs", config=path, own_weights=True).transcribe()["utterances"][0]["text"] == expected
    Path("odd.json").write_text(json.dumps({**config, "inference_config": {"sampling_temperature": 2}}))
    with pytest.raises(tk.Error, match='"sampling_temperature" cannot be honoured'):
        tk.Transcriber("exported", config="odd.json")


def test_athenas_librispeech_config_with_a_second_runs_language_model(shared):
    path = shared / "speech/athena/librispeech.json"
    config = json.loads(path.read_text())
    model, features = stand_in_for(config, 40, 19)
    labels = config["testset_config"]["text_config"]["model"]
    text = ["the cat sat on the mat", "a dog sat on a log"] * 5
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_prefix=labels[:-6], vocab_size=18, minloglevel=2
    )
    lm = StandIn(1, 19)
    tk.tensorflow.export(lm, {"next": (lm.predict, [tf.TensorSpec([None, None], tf.int32, "tokens")])}, "lm")
    lm.train("lm-run", 2)
    Path("lm-run/n_best").write_text("index\tloss\nckpt-1\t2\nckpt-2\t1\n")
    Path(config["inference_config"]["lm_path"]).parent.mkdir()
    Path(config["inference_config"]["lm_path"]).write_text('{"ckpt": "lm-run"}')
    Path(config["trainset_config"]["data_csv"]).write_text("wav_filename\ttranscript\nb.wav\tx\n")
    training = kaldi_fbank(noise("b.wav", 1), 40, 60)
    expected = expected_text(
        model, (features - training.mean(0)) / training.std(0), labels, lm, beam=10, ctc_weight=0.5, lm_weight=0.7
    )
    for _ in range(2):
        assert tk.Transcriber("exported", config=path, lm_model="lm").transcribe()["utterances"][0]["text"] == expected
        # The statistics are computed once.
        Path("b.wav").unlink(missing_ok=True)


def test_athenas_frozen_pair_by_its_own_names():
    v1, table = tf.compat.v1, np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    with tf.Graph().as_default() as encoder:
        sound = v1.placeholder(tf.float32, [1, None, 40, 1], "deploy_encoder_input_seq")
        tf.identity(sound[:, : v1.placeholder(tf.int32, [1], "deploy_encoder_input_length")[0] : 4, :3, 0], "add_1")
    with tf.Graph().as_default() as decoder:
        memory = v1.placeholder(tf.float32, [1, None, 3], "deploy_decoder_encoder_output")
        mask = v1.placeholder(tf.float32, [1, 1, 1, None], "deploy_decoder_memory_mask")
        history = v1.placeholder(tf.float32, [1, None], "deploy_decoder_history_predictions")
        last = tf.cast(history[:, v1.placeholder(tf.int32, [1], "deploy_decoder_step")[0] - 1], tf.int32)
        after = 30 * tf.one_hot((last + 1) % 4, 4) + tf.tanh(tf.reduce_mean(memory, 1) @ table.T)
        tf.identity(after * (1 - tf.reduce_max(mask)), "strided_slice_3")
    for name, graph in [("encoder.pb", encoder), ("decoder.pb", decoder)]:
        tf.io.write_graph(graph, "pair", name, as_text=False)
    Path("pair/vocab").write_text("c 2\na 0\nb 1\n")
    noise("a.wav", 0)
    assert tk.Transcriber("pair", front_end="athena").transcribe("a.wav")["utterances"][0]["text"] == "abc"
    (cut,) = tk.Transcriber("pair", front_end="athena", max_seq_len=2).transcribe("a.wav")["utterances"]
    assert (cut["text"], cut["cut_off"]) == ("ab", True)
    with pytest.raises(tk.MismatchError, match=r"takes \[1, -1, 40, 1\]"):
        tk.Transcriber("pair", front_end="mfcc")


def test_a_run_of_meta_graphs_is_averaged_on_the_way():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        bias = v1.Variable(tf.zeros(4), name="bias")
        tf.add(0 * v1.placeholder(tf.float32, [1, None, 26], "features")[..., :4], bias, "logits")
        for step, values in enumerate([[0, 9, 0, 6], [0, 0, 9, 6]]):
            session.run(bias.assign(values))
            v1.train.Saver().save(session, "run/model", step)
    noise("a.wav", 0)
    options = {"front_end": "mfcc", "labels": ["", "a", "b", "c"], "outputs": ["logits"]}
    heard = [tk.Transcriber("run", last=n, **options).transcribe("a.wav")["utterances"][0]["text"] for n in (None, 2)]
    assert heard == ["b", "c"]


def athenas_config(name, inference=None, **data):
    audio = {"type": "Fbank", "filterbank_channel_count": 40}
    tests = {"data_csv": "test.csv", "audio_config": audio, "text_config": {"type": "vocab", "model": "vocab"}, **data}
    config = {
        "model": "mtl_transformer_ctc",
        "ckpt": "run",
        "inference_config": inference or {},
        "testset_config": tests,
    }
    Path(name).write_text(json.dumps(config))
    return config


def test_athenas_features_are_at_each_files_own_rate(features_of):
    noise("a.wav", 0)
    samples = soundfile.read("a.wav", dtype="int16")[0]
    soundfile.write("telephone.wav", samples, 8000)
    (own,) = features_of("telephone.wav", [1, -1, 40], front_end="athena")
    np.testing.assert_allclose(own, kaldi_fbank(samples, 40, 60, rate=8000), atol=2e-3)
    (resampled,) = features_of("telephone.wav", [1, -1, 40], front_end="athena", sample_rate=16000)
    assert np.abs(resampled - own).mean() > 1


def test_athenas_segments_with_a_transformer_language_model():
    inference = {
        "decoder_type": "attention_rescoring",
        "beam_size": 8,
        "ctc_weight": 0.1,
        "model_avg_num": 10,
        "enable_tf_function": True,
    }
    inference |= {"lm_type": "transformer", "lm_path": "lm.json", "lm_weight": 9, "lm_nbest_avg": 2}
    audio = {"type": "FbankFromLongWave", "filterbank_channel_count": 40, "window_type": "povey"}
    config = athenas_config("decode.json", inference, wav_scp="wav.scp", seg_file="segments", audio_config=audio)
    model, _ = stand_in_for(config, 40, 5)
    features = kaldi_fbank(noise("long.wav", 2, seconds=2)[4640:20000], 40, 60)
    for name, content in {
        "vocab": "a 0\nb 1\nc 2\nd 3\n",
        "wav.scp": "talk long.wav\n",
        "segments": "S1 talk 0.29 1.25\n",
        "test.csv": "wav_filename\twav_len\ttranscript\tspeaker\nS1\t960\tab\tx\n",
        "lm.json": '{"ckpt": "lm-run"}',
    }.items():
        Path(name).write_text(content)
    lm = StandIn(1, 5)
    ports = [tf.TensorSpec([None, None], tf.int32, "inputs"), tf.TensorSpec([None], tf.int32, "input_length")]
    tk.tensorflow.export(lm, {"next": (lambda inputs, length: lm.predict(inputs[:, : length[0]]), ports)}, "lm")
    lm.train("lm-run", 3)
    Path("lm-run/n_best").write_text("index\tloss\tAverageLoss\nckpt-1\t0\t3\nckpt-2\t1\t1\nckpt-3\t2\t2\n")
    options = {"search": "rescoring", "beam": 8, "ctc_weight": 0.1}
    expected = expected_text(model, features, "vocab", lm, lm_weight=9, **options)
    assert (
        expected != tk.Transcriber("exported", config="decode.json", lm_weight=0).transcribe()["utterances"][0]["text"]
    )
    assert (
        tk.Transcriber("exported", config="decode.json", lm_model="lm").transcribe()["utterances"][0]["text"]
        == expected
    )


@pytest.mark.parametrize(
    ("inference", "data", "cause"),
    [
        ({"decoding_chunk_size": 10}, {}, "decoding_chunk_size"),
        ({}, {"speed_permutation": [0.9, 1.0]}, "speed_permutation"),
        ({}, {"audio_config": {"preEph_coeff": 0}}, "preEph_coeff"),
    ],
)
def test_what_athena_would_do_otherwise_is_refused(inference, data, cause):
    athenas_config("decode.json", inference, **data)
    assert cause in refused("transcribe", "exported", "--config", "decode.json", "--own-weights")


@pytest.mark.parametrize("library", [keras, tf_keras], ids=lambda library: library.__name__)
def test_a_run_of_the_keras_callback_goes_wherever_a_model_does(library):
    library.utils.set_random_seed(0)
    layers, suffix = library.layers, ".keras" if library is keras else ".h5"
    model = library.Sequential(
        [library.Input((None, 26)), layers.Dense(8, name="hidden"), layers.BatchNormalization(), layers.Dense(29)]
    )
    model.compile(library.optimizers.SGD(1.0), "mse")
    model.save("untrained" + suffix)
    x, y = np.random.default_rng(0).normal(size=(2, 4, 5, 29))
    model.fit(x[..., :26], y, epochs=3, verbose=0, callbacks=[tk.keras.Checkpoint(run := tk.Run("run", metric="loss"))])
    assert np.array_equal(tk.keras.load("run", library=library.__name__)(x[..., :26]), model(x[..., :26]))
    loaded = tk.load_model("run")
    np.testing.assert_allclose(*loaded({loaded.inputs[0].name: x[..., :26]}).values(), model(x[..., :26]), atol=1e-5)
    noise("a.wav", 0)

    def heard(path, **options):
        return tk.Transcriber(path, front_end="mfcc", blank=-1, **options).transcribe("a.wav")["utterances"][0]["text"]

    model.save("last" + suffix)
    assert heard("run") == heard("untrained" + suffix, weights=run.latest().path) == heard("last" + suffix)
    run.restore({"model": model}, best=2)
    model.save("mean" + suffix)
    assert (
        heard("run", best=2)
        == heard("untrained" + suffix, weights="run", best=2)
        == heard("mean" + suffix)
        != heard("run")
    )
    cli("average", "run", "--best", 2, "--cut-at", "hidden", "-o", "cut" + suffix)
    np.testing.assert_allclose(
        library.models.load_model("cut" + suffix)(x[..., :26]),
        model.get_layer("hidden")(np.float32(x[..., :26])),
        atol=1e-6,
    )
