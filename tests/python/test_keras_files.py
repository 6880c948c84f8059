import json
import zipfile
from pathlib import Path

import h5py
import keras
import keras_models
import numpy as np
import pytest
import tf_keras
from keras_models import inputs_for, predict, randomised
from support import assert_same, cli, cli_json, mean_of, node, refused

import tensorkeep as tk

SAVED = [(keras, ".keras"), (keras, ".h5"), (tf_keras, ".h5"), (tf_keras, ".keras")]
everywhere = pytest.mark.parametrize(("library", "suffix"), SAVED, ids=[f"{k.__name__}{s}" for k, s in SAVED])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def fitted(library, seed):
    library.backend.clear_session()
    library.utils.set_random_seed(seed)
    model = keras_models.dense(library)
    model.compile("adam", library.losses.MeanSquaredError())
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 2)))
    return model


@everywhere
def test_keras_loads_our_average(library, suffix):
    models = [fitted(library, seed) for seed in range(3)]
    for i, model in enumerate(models):
        model.save(f"{i}{suffix}")
    expected = dict(enumerate(map(mean_of, zip(*(model.get_weights() for model in models), strict=True))))
    for name, options in {"whole": [], "small": ["--model-only"]}.items():
        cli("average", *(f"{i}{suffix}" for i in range(3)), "-o", f"{name}{suffix}", *options)
        loaded = library.models.load_model(f"{name}{suffix}")
        assert_same(dict(enumerate(loaded.get_weights())), expected)
        assert (getattr(loaded, "optimizer", None) is None) == (name == "small")
    assert "cannot be dropped" in refused("convert", f"0{suffix}", f"x{suffix}", "--drop", ".*dense")


@everywhere
def test_split_and_join(library, suffix):
    model = randomised(keras_models.branching(library))
    model.save(f"model{suffix}")
    cli("split", f"model{suffix}", "parts")
    (weights,) = Path("parts").glob("*.h5")
    if (library, suffix) != (keras, ".h5"):
        rebuilt = library.models.model_from_json(Path("parts/model.json").read_text())
        rebuilt.load_weights(str(weights))
        assert_same(*(dict(enumerate(one.get_weights())) for one in (rebuilt, model)))
    cli("join", "parts/model.json", weights, "-o", f"joined{suffix}")
    inputs = inputs_for(model)
    assert np.array_equal(predict(library.models.load_model(f"joined{suffix}"), inputs), predict(model, inputs))
    table = cli_json("info", "parts")["layers"]
    assert {row["name"]: row["parameters"] for row in table} == {one.name: one.count_params() for one in model.layers}
    keras_models.dense(library).save(f"other{suffix}")
    assert "layer" in refused("join", "parts/model.json", f"other{suffix}", "-o", f"wrong{suffix}")


@everywhere
def test_trimming_the_ctc_head_and_cutting(library, suffix):
    training, inference = keras_models.ctc(library)
    randomised(training).save(f"model{suffix}")
    assert cli_json("info", f"model{suffix}")["lambda_layers"] == ["ctc"]
    inputs = inputs_for(inference)
    for name, options in {"trimmed": ["--trim-ctc"], "cut": ["--cut-at", "y_pred"]}.items():
        cli("convert", f"model{suffix}", f"{name}{suffix}", *options)
        assert np.array_equal(predict(library.models.load_model(f"{name}{suffix}"), inputs), predict(inference, inputs))
    with pytest.raises(tk.Error, match="Lambda layer 'ctc' holds code"):
        tk.keras.load(f"model{suffix}")
    loaded = tk.keras.load(f"model{suffix}", trim_ctc=True)
    np.testing.assert_allclose(predict(loaded, inputs), predict(inference, inputs), atol=1e-6)
    assert "no layer" in refused("convert", f"model{suffix}", f"x{suffix}", "--cut-at", "nowhere")


@pytest.mark.parametrize(("library", "suffix"), SAVED[:3:2])
def test_info_names_custom_objects(library, suffix):
    class Doubler(library.layers.Layer):
        def call(self, x):
            return 2 * x

    def my_activation(x):
        return x

    library.Sequential([library.Input((2,)), library.layers.Dense(2, my_activation), Doubler()]).save(f"m{suffix}")
    assert cli_json("info", f"m{suffix}")["custom_objects"] == ["Doubler", "my_activation"]


@everywhere
def test_tfjs_predicts_the_same(library, suffix):
    expected = {}
    for name in ("dense", "convolutional", "recurrent", "masked", "branching"):
        if (name, library, suffix) == ("masked", keras, ".h5"):
            continue  # Keras 3 cannot load this one back itself.
        model = randomised(getattr(keras_models, name)(library))
        model.save(f"{name}{suffix}")
        cli("convert", f"{name}{suffix}", name, "--to", "tfjs")
        inputs = inputs_for(model)
        Path(name, "inputs.json").write_text(json.dumps([array.tolist() for array in inputs]))
        expected[name] = predict(model, inputs)
    for name, outputs in node("tfjs_predict.js", *expected).items():
        assert isinstance(outputs, list), (name, outputs)
        np.testing.assert_allclose(outputs[0], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.GRU(2, name="odd"),
        lambda: keras.layers.Dense(2, "hard_sigmoid", name="odd"),
        lambda: keras.layers.Conv1D(2, 2, padding="causal", name="odd"),
        lambda: keras.layers.Conv1D(2, 2, groups=2, name="odd"),
        lambda: keras.layers.ReLU(negative_slope=0.1, name="odd"),
        lambda: keras.layers.UnitNormalization(name="odd"),
        lambda: keras.layers.BatchNormalization(axis=1, name="odd"),
        lambda: keras.layers.Softmax(axis=1, name="odd"),
    ],
)
def test_what_tfjs_would_compute_differently_is_refused(layer):
    keras.Sequential([keras.Input((4, 2)), layer()]).save("m.keras")
    assert 'layer "odd"' in refused("convert", "m.keras", "web", "--to", "tfjs")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * keras.layers.GlobalAveragePooling1D()(x), "broadcast"),
        (lambda x: x * 0.5, "constant"),
        (lambda x: keras.layers.Add()([x, x, np.ones((1, 2, 2), "f")]), "constant"),
        (lambda x: keras.ops.softmax(x, axis=None), "no such operation"),
    ],
)
def test_inputs_that_tfjs_would_take_differently_are_refused(function, cause):
    x = keras.Input((2, 2))
    keras.Model(x, function(x)).save("m.keras")
    assert cause in refused("convert", "m.keras", "web", "--to", "tfjs")


def test_moving_between_frameworks_says_what_was_not_translated():
    import torch

    torch.save(torch.nn.GRU(3, 3).state_dict(), "gru.pt")
    assert "gate orders would not be translated" in refused("convert", "gru.pt", "gru.weights.h5")
    assert "gate orders are still those of PyTorch" in cli("convert", "gru.pt", "gru", "--to", "tf").stderr


def test_a_quantised_model_is_copied_but_not_averaged():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.quantize("int8")
    model.save("m.keras")
    assert "quantised" in refused("average", "m.keras", "m.keras", "-o", "mean.keras")
    cli("convert", "m.keras", "copy.keras")
    assert_same(tk.load("copy.keras"), tk.load("m.keras"))


def test_an_unzipped_model_keeps_its_architecture_and_its_assets():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.save("unzipped", zipped=False)
    Path("unzipped/assets/layer").mkdir(parents=True, exist_ok=True)
    Path("unzipped/assets/layer/vocabulary.txt").write_text("a")
    cli("convert", "unzipped", "one.keras")
    cli("average", "unzipped", "unzipped", "-o", "mean/")
    for copy, top in [("one.keras", zipfile.Path("one.keras")), ("mean", Path("mean"))]:
        np.testing.assert_array_equal(keras.saving.load_model(copy)(np.eye(3)), model(np.eye(3)))
        assert (top / "assets/layer/vocabulary.txt").read_text() == "a"


def test_unzipped_models_are_cut_and_may_differ_in_their_training():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="first"), keras.layers.Dense(1)])
    for name, rate in [("a", 0.1), ("b", 0.2)]:
        model.compile(keras.optimizers.Adam(rate), "mse")
        model.save(name, zipped=False)
    cli("average", "a", "b", "--cut-at", "first", "-o", "cut/")
    np.testing.assert_array_equal(keras.saving.load_model("cut")(np.eye(3)), model.layers[0](np.eye(3)))


def test_bfloat16_and_sharded_weights():
    model = randomised(keras_models.dense(keras))
    model.save_weights("m.weights.json", max_shard_size=60 / 2**30)
    cli("convert", "m.weights.json", "half.weights.h5", "--dtype", "bfloat16")
    assert {tensor.dtype for tensor in tk.open("half.weights.h5").values()} == {"bfloat16"}
    other = keras_models.dense(keras)
    other.load_weights("half.weights.h5")
    np.testing.assert_allclose(other.get_weights()[0], model.get_weights()[0], rtol=2**-8)


def test_compressed_and_big_endian_datasets_are_read_and_links_are_refused():
    values = np.arange(600, dtype=np.float32).reshape(20, 30)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("packed", data=values, compression="gzip", shuffle=True, chunks=(7, 7))
        file.create_dataset("unwritten", (3,), np.float32)
        file["big"] = values.astype(">f4")
    assert_same(tk.load("a.h5"), {"packed": values, "big": values, "unwritten": np.zeros(3, np.float32)})
    with h5py.File("b.h5", "w") as file:
        file["elsewhere"] = h5py.ExternalLink("a.h5", "big")
    with h5py.File("c.h5", "w") as file:
        file.create_dataset("elsewhere", (8,), np.uint8, external=[("a.h5", 0, 8)])
    assert all("not followed" in refused("ls", path) for path in ("b.h5", "c.h5"))


def test_load_keeps_what_keras_2_meant():
    layers = tf_keras.layers
    old = tf_keras.Sequential(
        [
            layers.Conv1D(3, 2, activation=tk.keras.clipped_relu, input_shape=(6, 2)),
            layers.BatchNormalization(),
            layers.SeparableConv1D(3, 2),
            layers.Bidirectional(layers.GRU(3, recurrent_activation="hard_sigmoid", reset_after=False)),
            layers.Dense(2, "hard_sigmoid"),
        ]
    )
    tk.keras.save(randomised(old), "saved")
    assert sorted(path.name for path in Path("saved").iterdir()) == ["model.h5", "model.json", "model_weights.h5"]
    inputs = [60 * inputs_for(old)[0]]
    for paths in (["saved/model.h5"], ["saved"], ["saved/model.json", "saved/model_weights.h5"]):
        loaded = tk.keras.load(*paths)
        assert isinstance(loaded, keras.Model)
        np.testing.assert_allclose(predict(loaded, inputs), predict(old, inputs), atol=1e-5)


def test_save_and_reset():
    model = randomised(keras_models.dense(keras))
    for _ in range(2):
        tk.keras.save(model, "saved")
    assert sorted(path.name for path in Path("saved").iterdir()) == ["model.json", "model.keras", "model.weights.h5"]
    inputs = inputs_for(model)
    assert np.array_equal(predict(tk.keras.load("saved/model.json"), inputs), predict(model, inputs))
    tk.keras.reset()
    assert keras.layers.Dense(1).name == "dense"


@pytest.mark.parametrize(("library", "suffix"), [(keras, ".keras"), (tf_keras, ".h5"), (tf_keras, ".keras")])
def test_tfjs_masks_and_clips_as_keras_does(library, suffix):
    frames = np.random.default_rng(0).normal(size=(3, 6, 2)).astype("f")
    frames[0, 4:] = frames[1, 2] = 7
    expected = {}
    for name, scale in [("padded", 1), ("padded_in_turn", 1), ("deep_speech", 40)]:
        model = randomised(getattr(keras_models, name)(library))
        model.save(f"{name}{suffix}")
        cli("convert", f"{name}{suffix}", name, "--to", "tfjs")
        Path(name, "inputs.json").write_text(json.dumps([(scale * frames).tolist()]))
        expected[name] = predict(model, [scale * frames])
    for name, outputs in node("tfjs_predict.js", *expected).items():
        assert isinstance(outputs, list), (name, outputs)
        np.testing.assert_allclose(outputs[0], expected[name], atol=1e-4, err_msg=name)


def test_tf_keras_is_given_clipped_relu():
    model = randomised(keras_models.deep_speech(tf_keras))
    tk.keras.save(model, "saved")
    inputs = [60 * inputs_for(model)[0]]
    np.testing.assert_array_equal(predict(tk.keras.load("saved", library="tf_keras"), inputs), predict(model, inputs))


def test_a_mask_that_keras_loses_on_the_way_is_refused():
    layers = [keras.layers.Masking(), keras.layers.LSTM(2, return_sequences=True), keras.layers.LSTM(2)]
    model, frames = keras.Sequential([keras.Input((None, 1)), *layers]), np.float32([[[1], [2], [0]]])
    assert not np.allclose(model(frames), model(frames[:, :2]))
    model.save("m.keras")
    assert "would give it a mask" in refused("convert", "m.keras", "web", "--to", "tfjs")


def test_a_whole_model_lends_its_architecture():
    first, second = (keras_models.dense(keras) for _ in range(2))
    first.save("first.keras")
    second.save_weights("second.weights.h5")
    inputs = inputs_for(second)
    assert np.array_equal(predict(tk.keras.load("first.keras", "second.weights.h5"), inputs), predict(second, inputs))


def test_a_model_with_a_vocabulary_is_split_only_if_its_architecture_holds_that():
    def save(lookup, name):
        words = keras.Input((1,), dtype="int64")
        (model := keras.Model(words, keras.layers.Embedding(4, 2)(lookup(words)))).save(name)
        return model

    (adapted := keras.layers.IntegerLookup()).adapt([5, 6, 7])
    save(adapted, "adapted.keras")
    assert "vocabularies" in refused("split", "adapted.keras", "parts/")
    cli("convert", "adapted.keras", "alone.weights.h5")
    model = save(keras.layers.IntegerLookup(vocabulary=[5, 6, 7]), "given.keras")
    cli("split", "given.keras", "parts/")
    cli("join", "parts/model.json", "parts/model.weights.h5", "-o", "joined.keras")
    np.testing.assert_array_equal(keras.models.load_model("joined.keras")(np.array([[6]])), model(np.array([[6]])))
