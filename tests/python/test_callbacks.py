import contextlib
import io
import os
import signal
from pathlib import Path

import keras
import keras_models
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_same, cli

import tensorkeep as tk

both = pytest.mark.parametrize("library", [keras, tf_keras], ids=lambda library: library.__name__)
X, Y = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("f")


def compiled(library, seed):
    library.utils.set_random_seed(seed)
    layers = library.layers
    model = library.Sequential([library.Input((4,)), layers.Dense(5), layers.BatchNormalization(), layers.Dense(4)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def fit(model, epochs, *callbacks):
    return model.fit(X, Y, 4, epochs, 0, list(callbacks), validation_data=(X, Y), shuffle=False)


def state_of(model):
    return {i: variable.numpy() for i, variable in enumerate([*model.weights, *model.optimizer.variables])}


@both
def test_keras_resumes_exactly(library):
    unbroken = compiled(library, 0)
    scores = fit(unbroken, 4).history["val_loss"]
    fit(compiled(library, 0), 2, tk.keras.Checkpoint(tk.Run("run", metric="val_loss")))
    resumed, output = compiled(library, 1), io.StringIO()
    suffix = ".keras" if library is keras else ".h5"
    saving = tk.keras.Checkpoint(tk.Run("run", metric="val_loss"), template="files/model-{epoch}" + suffix)
    assert saving.best == min(scores[:2])
    history = fit(resumed, 4, saving, tk.keras.Progress(file=output), tk.keras.MemoryWatch())
    assert history.epoch == [2, 3] and saving.best == min(scores)
    assert_same(state_of(resumed), state_of(unbroken))
    assert [entry.step for entry in saving.run.history()] == [4, 8, 12, 16]
    assert sorted(os.listdir("files")) == [f"model-3{suffix}", f"model-4{suffix}"]
    assert "Epoch 4/4" in output.getvalue() and f"val_loss={scores[-1]:.4g}" in output.getvalue()
    saving.run.report("report.html")
    assert f"-o average{suffix}" in Path("report.html").read_text()
    assert '"memory, MiB"' in Path("report.html").read_text()


@both
def test_keras_own_callbacks_go_on_where_they_were(library):
    class Scores(library.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = [3.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0][epoch]

    def train(folder, seed, epochs):
        own = library.callbacks
        history = fit(
            model := compiled(library, seed),
            epochs,
            Scores(),
            tk.keras.Checkpoint(folder),
            own.ReduceLROnPlateau(patience=2),
            own.ModelCheckpoint(f"{folder}.weights.h5", save_best_only=True, save_weights_only=True),
            own.EarlyStopping(patience=4, restore_best_weights=True),
        )
        return state_of(model), history.epoch[-1], float(model.optimizer.learning_rate.numpy())

    state, *ending = train("unbroken", 0, 8)
    train("run", 0, 3)
    train("run", 1, 4)
    resumed, *resumed_ending = train("run", 2, 8)
    assert resumed_ending == ending == [5, pytest.approx(1e-5)]
    assert_same(resumed, state)
    assert tk.diff("run.weights.h5", "unbroken.weights.h5")
    assert {tensor.role for name, tensor in tk.open(tk.Run("run").history()[1]).items() if "best_weights" in name} == {
        "other"
    }


@both
@pytest.mark.parametrize("has_handler", [False, True])
def test_keras_saves_at_the_next_step_after_sigterm(library, has_handler):
    class Preempt(library.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if saving.step == 5:
                os.kill(os.getpid(), signal.SIGTERM)

    seen, saving = [], tk.keras.Checkpoint("run")
    handler = (lambda *_: seen.append(tk.Run("run").latest().step)) if has_handler else signal.SIG_DFL
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        if has_handler:
            fit(compiled(library, 0), 3, Preempt(), saving)
        else:
            with pytest.raises(SystemExit, match="143"):
                fit(compiled(library, 0), 3, Preempt(), saving)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [6] * has_handler and saving.run.latest().step == 6
    with pytest.warns(tk.TensorkeepWarning, match="position in the data cannot be restored"):
        assert fit(compiled(library, 1), 3, tk.keras.Checkpoint("run")).epoch == [1, 2]


@pytest.mark.parametrize(("writer", "reader"), [(keras, keras), (tf_keras, tf_keras), (tf_keras, keras)])
@pytest.mark.parametrize("kind", ["recurrent", "branching"])
def test_the_average_of_tensorflow_object_checkpoints_goes_into_a_keras_model(writer, reader, kind):
    source = keras_models.randomised(getattr(keras_models, kind)(writer))
    optimizer = writer.optimizers.Adam()
    optimizer.build(source.trainable_variables)
    weights, checkpoint = source.get_weights(), tf.train.Checkpoint(model=source, optimizer=optimizer)
    for factor in (0.5, 1.5, 9):
        source.set_weights([factor * weight for weight in weights])
        checkpoint.save("run/ckpt")
    Path("run/n_best").write_text("ckpt-1\t0.9\nckpt-2\t0.8\nckpt-3\t0.1\n")
    live = getattr(keras_models, kind)(reader)
    tk.Run("run", mode="max").restore(live, best=2)
    source.set_weights(weights)
    inputs = keras_models.inputs_for(source)
    np.testing.assert_allclose(keras_models.predict(live, inputs), keras_models.predict(source, inputs), atol=1e-5)
    with pytest.raises(tk.MismatchError, match=r"missing|misshapen"):
        tk.restore(keras_models.dense(reader), "run")


@pytest.mark.parametrize("kind", ["dense", "recurrent", "branching"])
def test_a_run_of_the_keras_callback_is_written_as_a_keras_model_and_for_the_browser(kind):
    model = keras_models.randomised(getattr(keras_models, kind)(keras))
    inputs = keras_models.inputs_for(model)
    model.compile("adam", "mse", metrics=[["mae"]] * len(model.outputs))
    given = inputs if len(inputs) > 1 else inputs[0]
    targets = keras.tree.map_structure(np.zeros_like, model(given))
    model.fit(given, targets, epochs=3, verbose=0, callbacks=[tk.keras.Checkpoint(run := tk.Run("run", metric="loss"))])
    cli("average", "run", "--best", 2, "-o", "mean.keras")
    cli("average", "run", "--best", 2, "-o", "web", "--to", "tfjs")
    assert "tensorkeep.keras" not in tk.open(tk.convert("run", "a.safetensors")).metadata
    run.restore({"model": model}, best=2)
    expected = keras_models.predict(model, inputs)
    np.testing.assert_array_equal(keras_models.predict(keras.models.load_model("mean.keras"), inputs), expected)
    model.save("own.keras")
    tk.convert("own.keras", "own", format="tfjs")
    assert tk.diff("web", "own") and "modelTopology" in Path("web/model.json").read_text()


def test_keras_files_and_tensorflow_modules():
    source, live = compiled(keras, 0), compiled(keras, 1)
    tk.save(source, "a.keras")
    tk.restore(live, "a.keras")
    assert_same(*(dict(enumerate(model.get_weights())) for model in (live, source)))
    with pytest.raises(tk.MismatchError):
        tk.restore(keras_models.dense(keras), "a.keras")
    module = tf.Module()
    module.parts = {"w": tf.Variable([1.0])}
    state = {"module": module, "count": tf.Variable(3)}
    with tk.Run("run") as run:
        run.save(1, state)
    module.parts["w"].assign([0.0])
    state["count"].assign(0)
    tk.restore(state, "run")
    assert (module.parts["w"], state["count"]) == ([1], 3)


@both
def test_our_callbacks_do_not_make_keras_wait_for_each_batch(library, monkeypatch):
    monkeypatch.setattr(keras.src.backend, "IS_THREAD_SAFE", True)
    callbacks = [
        tk.keras.Checkpoint("run", every_steps=3),
        tk.keras.Progress(file=io.StringIO()),
        tk.keras.MemoryWatch(),
    ]
    holder = library.callbacks.CallbackList(callbacks)
    assert holder._async_train if library is keras else holder._batch_hooks_support_tf_logs
    fit(compiled(library, 0), 2, *callbacks)
    assert [entry.step for entry in tk.Run("run").history()] == [3, 6, 8]


@both
def test_a_model_with_its_own_fit_resumes_and_is_told_what_its_data_forgets(library):
    class Own(library.Sequential):
        def fit(self, *arguments, **keywords):
            return super().fit(*arguments, **keywords)

    class Batches(library.utils.Sequence):
        def __len__(self):
            return 2

        def __getitem__(self, number):
            return X, Y

        def on_epoch_end(self):
            pass

    def train(epochs):
        model = Own([library.Input((4,)), library.layers.Dense(4)])
        model.compile("sgd", "mse")
        return model.fit(Batches(), epochs=epochs, verbose=0, callbacks=[tk.keras.Checkpoint("run")]).epoch

    train(1)
    with pytest.warns(tk.TensorkeepWarning, match=r"Batches\.on_epoch_end"):
        assert train(2) == [1]


@pytest.mark.parametrize("swaps", [False, True], ids=["for_validation", "on_epoch"])
def test_the_average_that_was_scored_is_saved_and_the_training_goes_on_from_the_weights(swaps):
    def train(*ours, last_epoch=None):
        def interrupt(epoch, logs):
            if epoch == last_epoch:
                raise InterruptedError

        model = compiled(keras, 0)
        model.compile(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), "mse")
        others = [keras.callbacks.SwapEMAWeights(swaps), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)]
        with contextlib.suppress(InterruptedError):
            fit(model, 3, *others, *ours)
        return state_of(model)

    for last_epoch in (2, None):
        with tk.Run("run", metric="val_loss") as run:
            resumed = train(tk.keras.Checkpoint(run, template="{epoch}.keras"), last_epoch=last_epoch)
    assert_same(resumed, train())
    cli("average", "run", "--best", 1, "-o", "best.keras")
    for path, entry in [("best.keras", run.best()[0]), ("run/1.keras", run.history()[0])]:
        loss = np.mean((keras.models.load_model(path)(X) - Y) ** 2)
        assert loss == pytest.approx(entry.metrics["val_loss"], rel=1e-5)


@both
def test_template_files_follow_the_runs_retention_only_if_asked(library):
    class Scores(library.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = [3.0, 1.0, 2.0, 2.0, 2.0][epoch]

    suffix = ".keras" if library is keras else ".h5"
    for folder, pruned, staying in [("all", False, [1, 2, 3, 4, 5]), ("kept", True, [2, 5])]:
        for epochs in (3, 5):
            run = tk.Run(folder, keep_last=1, keep_best=1, metric="val_loss")
            saving = tk.keras.Checkpoint(run, template="model-{epoch}" + suffix, prune_template=pruned)
            fit(compiled(library, 0), epochs, Scores(), saving)
        assert sorted(path.name for path in Path(folder).glob("model-*")) == [f"model-{n}{suffix}" for n in staying]
    saving = tk.keras.Checkpoint(
        tk.Run("rare", keep_last=1), template="m{epoch}" + suffix, prune_template=True, every_epochs=2
    )
    fit(compiled(library, 0), 4, saving)
    assert sorted(path.stem for path in Path("rare").glob("m?.*")) == ["m1", "m3", "m4"]
    assert "--pattern cannot choose" in cli("latest", "all", "--pattern", "model-", status=2).stderr
    assert cli("latest", "all", "--pattern", "step-").stdout == cli("latest", "all").stdout
