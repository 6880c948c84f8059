"""Frozen graphs and exported SavedModels, judged by the real TensorFlow."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import COMMAND, cli, cli_json, refused

import tensorkeep as tk

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore")


def nodes_of(path):
    graph = v1.GraphDef.FromString(Path(path).read_bytes())
    return graph, [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def run_frozen(path, outputs, feeds):
    graph, nodes = nodes_of(path)
    assert not [n.op for n in nodes if "Variable" in n.op or n.op.startswith(("VarHandle", "Assign")) or n.device]
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph, name="")
        if any(node.name == "init_all_tables" for node in nodes):
            session.run("init_all_tables")
        return session.run(outputs, feeds)


def run_signature(frozen, **inputs):
    feeds = {port.tensor: inputs[port.name] for port in frozen.inputs}
    return run_frozen(frozen.path, {port.name: port.tensor for port in frozen.outputs}, feeds)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def freezable(shared):
    for path in sorted(shared.glob("corpus/*/expected.json")):
        if (case := json.loads(path.read_text())).get("freeze"):
            how = case["freeze"]
            ends = ["--signature", how["signature"]] if "signature" in how else ["--outputs", ",".join(how["outputs"])]
            yield path.parent, case["open"], ends


def test_real_models_reproduce_their_recorded_outputs(shared):
    for folder, model, ends in freezable(shared):
        recorded = np.load(folder / "io.npz")
        feeds, expected = ({k[len(s) :]: recorded[k] for k in recorded if k.startswith(s)} for s in ("in:", "out:"))
        cli("freeze", folder / model, *ends, "-o", f"{folder.name}.pb", env={})
        close_all(run_frozen(f"{folder.name}.pb", {name: name for name in expected}, feeds), expected)
        cli("freeze", folder / model, *ends, "--to", "savedmodel", "-o", folder.name, env={})
        with tf.Graph().as_default(), v1.Session() as session:
            v1.saved_model.load(session, ["serve"], folder.name)
            close_all(session.run({name: name for name in expected}, feeds), expected)


def close_all(actual, expected):
    for name, value in expected.items():
        close(actual[name], value)


def test_a_damaged_graph_gives_an_answer_or_an_error(shared):
    chance = random.Random(0)
    for folder, model, ends in freezable(shared):
        copy = Path(shutil.copytree(folder, folder.name, copy_function=shutil.copyfile))
        victim = next(iter([*copy.rglob("saved_model.pb"), *copy.rglob("*.meta")]))
        original = victim.read_bytes()
        for _ in range(25):
            data = bytearray(original)
            for at in chance.sample(range(len(data)), 200):
                # Letters and digits are mostly within names, so the graph parses, and is wrong.
                data[at] = chance.choice(b"01_a") if data[at - 2 : at + 1].isalnum() else data[at]
            victim.write_bytes(data)
            command = [COMMAND, "freeze", copy / model, *ends, "-o", "out.pb", "--force"]
            assert subprocess.run(command, capture_output=True, timeout=20).returncode in (0, 2)


@pytest.fixture(params=["reference", "resource", "functional"])
def session(request):
    """A graph with one of the kinds of variables and of control flow."""
    (v1.enable_control_flow_v2 if request.param == "functional" else v1.disable_control_flow_v2)()
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        with v1.variable_scope("", use_resource=request.param != "reference"):
            yield session
    v1.enable_control_flow_v2()


def weight(name, *shape, **options):
    return v1.get_variable(name, shape, initializer=v1.random_normal_initializer(), **options)


def save(session, path="run/model"):
    session.run(v1.global_variables_initializer())
    return v1.train.Saver().save(session, path)


def test_batch_norm_behind_a_training_switch(session):
    x, training = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.bool, [], "is_training")
    mean = weight("moving_mean", 3, trainable=False)

    def update():
        batch_mean = tf.reduce_mean(x, 0)
        with tf.control_dependencies([v1.assign(mean, batch_mean)]):
            return x - batch_mean

    y = tf.identity(tf.cond(training, update, lambda: x - mean) @ weight("w", 3, 2), "y")
    assert "is_training" in cli("freeze", save(session), "--outputs", "y", "-o", "a.pb").stderr
    close(run_frozen("a.pb", "y:0", {"x:0": noise(4, 3)}), session.run(y, {x: noise(4, 3), training: False}))
    assert "writes to a variable" in refused(
        "freeze", "run", "--outputs", "y", "--set", "is_training=true", "-o", "b.pb"
    )
    assert tk.freeze("run", "b.pb", outputs="y", check=True)[0].difference < 1e-5


def test_a_switch_that_means_the_opposite_stays_an_input():
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.get_variable("w", initializer=2.0)
        tf.where(v1.placeholder(tf.bool, [], "test_phase"), w, -w, "y")
        cli("freeze", save(session), "--outputs", "y", "-o", "a.pb")
    assert run_frozen("a.pb", "y:0", {"test_phase:0": True}) == 2


def test_a_graph_that_was_built_for_training_is_reported():
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2, 2, 3], "x")
        for name, training in {"train": True, "infer": False}.items():
            with tf.name_scope(name):
                statistics = [weight(f"{name}{i}", 3) for i in range(4)]
                normal = v1.nn.fused_batch_norm(x, *statistics, is_training=training, name="batch_norm/Fused")[0]
                tf.identity(tf.nn.dropout(normal, 0.5 if training else v1.placeholder(tf.float32, [])), "y")
        save(session)
    notes = cli("freeze", "run", "--outputs", "train/y", "-o", "a.pb").stderr
    assert "built for training" in notes and "train/batch_norm" in notes and "train/dropout" in notes
    assert "built for training" not in cli("freeze", "run", "--outputs", "infer/y", "-o", "b.pb").stderr


@pytest.mark.parametrize(("is_rate", "name"), [(False, None), (True, None), (False, "drop6")])
def test_dropout_that_is_on_by_default_is_turned_off(session, is_rate, name):
    x = v1.placeholder(tf.float32, [None, 50], "x")
    share = v1.placeholder_with_default(0.5, [], "share")
    tf.identity(tf.nn.dropout(x * weight("w", 50), share if is_rate else 1 - share, name=name), "y")
    save(session)
    assert "turns its dropout off" in cli("freeze", "run", "--outputs", "y", "--check", "-o", "a.pb").stderr
    expected = session.run("y:0", {x: noise(2, 50), share: 0 if is_rate else 1})
    close(run_frozen("a.pb", "y:0", {"x:0": noise(2, 50)}), expected)
    cli("freeze", "run", "--inputs", "x,share", "--outputs", "y", "-o", "b.pb")
    assert (run_frozen("b.pb", "y:0", {"x:0": noise(2, 50)}) == 0).any()


def test_a_random_choice_that_is_no_dropout_stays(session):
    x, share = v1.placeholder(tf.float32, [50], "x"), v1.placeholder_with_default(0.5, [], "share")
    with tf.name_scope("sampler"):
        chosen = tf.where(tf.random.uniform([50]) >= share, x * weight("w", 50), tf.zeros(50))
    tf.identity(chosen, "y")
    save(session)
    cli("freeze", "run", "--outputs", "y", "-o", "a.pb")
    assert (run_frozen("a.pb", "y:0", {"x:0": noise(50)}) == 0).any()


@pytest.mark.parametrize("is_last", [False, True])
def test_the_input_of_an_old_conditional_is_no_likely_output(session, is_last):
    v1.disable_control_flow_v2()
    try:
        hidden = tf.nn.relu(v1.placeholder(tf.float32, [4], "x") * weight("w", 4), "hidden")
        chosen = tf.cond(v1.placeholder(tf.bool, [], "is_training"), lambda: hidden * 2, lambda: hidden + 1)
    finally:
        v1.enable_control_flow_v2()
    last = chosen if is_last else tf.tanh(chosen, "y")
    save(session)
    assert [one["name"] for one in cli_json("info", v1.train.latest_checkpoint("run") + ".meta")["outputs"]] == [
        last.op.name
    ]


def test_a_placeholder_for_a_number_can_be_set(session):
    x, keep = v1.placeholder(tf.float32, [None, 50], "x"), v1.placeholder(tf.float32, name="keep_prob")
    tf.identity(v1.nn.dropout(x * weight("w", 50), keep_prob=keep), "y")
    save(session)
    (frozen,) = tk.freeze("run", "a.pb", outputs=["y"], switches={"keep_prob": 1})
    assert [port.name for port in frozen.inputs] == ["x"]
    close(run_frozen("a.pb", "y:0", {"x:0": noise(2, 50)}), session.run("y:0", {x: noise(2, 50), keep: 1}))
    assert "cannot be set" in refused("freeze", "run", "--outputs", "y", "--set", "x=0.5", "-o", "b.pb")


def test_variables_that_are_read_in_a_loop(session):
    ids = v1.placeholder(tf.int32, [None], "ids")
    table = weight("table", 10, 3, partitioner=v1.fixed_size_partitioner(3))
    embedded, w, rows = v1.nn.embedding_lookup(table, ids), weight("w", 3, 3), weight("rows", 10, 3)

    def step(i, state):
        return i + 1, tf.tanh(state @ w + embedded[i] + tf.gather(rows, ids[i]))

    y = tf.identity(tf.while_loop(lambda i, _: i < tf.size(ids), step, [0, tf.zeros([1, 3])])[1], "y")
    cli("freeze", save(session), "--outputs", "y", "-o", "a.pb")
    for given in ([1, 9], [0, 4, 5, 7, 2]):
        close(run_frozen("a.pb", "y:0", {"ids:0": given}), session.run(y, {ids: given}))


def test_moving_averages_are_reported_and_can_be_chosen(session):
    w = v1.get_variable("w", initializer=[1.0])
    tf.multiply(v1.placeholder(tf.float32, [1], "x"), w, "y")
    v1.train.ExponentialMovingAverage(0.9).apply([w])
    session.run(v1.global_variables_initializer())
    session.run(w.assign([5.0]))
    v1.train.Saver().save(session, "run/model")
    assert "--moving-averages takes those" in cli("freeze", "run", "--outputs", "y", "-o", "raw.pb").stderr
    assert "took the moving" in cli("freeze", "run", "--outputs", "y", "--moving-averages", "-o", "ema.pb").stderr
    assert [run_frozen(path, "y:0", {"x:0": [2]}) for path in ("raw.pb", "ema.pb")] == [10, 2]
    assert tk.freeze("run", "b.pb", outputs="y", moving_averages=True, check=True)[0].difference == 0


def test_several_graphs_from_the_last_of_a_run():
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable([0.0], name="w")
        with tf.device("/cpu:0"):
            tf.add(tf.multiply(v1.placeholder(tf.float32, [1], "x"), w, "hidden"), w, "y")
        saver = v1.train.Saver()
        for step in (1, 2, 4):
            session.run(w.assign([step]))
            saver.save(session, "run/model", step)
    assert "likely ones are y" in refused("freeze", "run", "-o", "a.pb").replace('"', "")
    assert "no node" in refused("freeze", "run", "--outputs", "z", "-o", "a.pb")
    cli("freeze", "run", "--last", 2, "--graph", "encoder=x->hidden", "--graph", "decoder=hidden->y", "-o", "out")
    assert run_frozen("out/encoder.pb", "hidden:0", {"x:0": [2]}) == 6
    assert run_frozen("out/decoder.pb", "y:0", {"hidden:0": [2]}) == 5
    assert "--force" in refused("freeze", "run", "--outputs", "y", "-o", "out/encoder.pb")
    tk.save({"other": np.ones(1, np.float32)}, "other.npz")
    assert 'variable "w"' in refused("freeze", "run", "--outputs", "y", "--weights", "other.npz", "-o", "a.pb")
    tk.save({"w": np.ones(2, np.float32)}, "wide.npz")
    assert "[2]" in refused("freeze", "run", "--outputs", "y", "--weights", "wide.npz", "-o", "a.pb")


def recurrent(library, seed):
    library.utils.set_random_seed(seed)
    layers = library.layers
    return library.Sequential([library.Input((None, 3)), layers.LSTM(4), layers.BatchNormalization(), layers.Dense(2)])


@pytest.mark.parametrize("name", ["keras", "tf_keras"])
def test_an_exported_lstm_takes_the_weights_of_a_training_checkpoint(name):
    library = __import__(name)
    model, trained = recurrent(library, 0), recurrent(library, 1)
    spec = tf.TensorSpec([None, None, 3], name="x")
    tk.tensorflow.export(model, {"predict": (lambda x: {"y": model(x)}, [spec])}, "exported")
    trained.compile(library.optimizers.Adam(), "mse")
    trained.train_on_batch(noise(2, 2, 3), noise(2, 2))
    tf.train.Checkpoint(optimizer=trained.optimizer, model=trained).save("run/ckpt")
    (frozen,) = tk.freeze("exported", "a.pb", weights="run", check=True)
    for length in (2, 7):
        close(run_signature(frozen, x=noise(2, length, 3))["y"], trained(noise(2, length, 3)))
    tk.freeze("exported", "serving/1", weights="run", format="savedmodel", check=True)
    served = tf.saved_model.load("serving/1")
    close(served.signatures["predict"](x=tf.constant(noise(2, 5, 3)))["y"], trained(noise(2, 5, 3)))
    assert len(tk.open("serving/1")) == len(trained.weights)


def test_tables_and_assets_are_built_in():
    Path("words.txt").write_text("a\nb\nc\n")
    module, index = tf.Module(), tf.lookup.TextFileIndex
    words = tf.lookup.TextFileInitializer("words.txt", tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    module.ids, module.w = tf.lookup.StaticHashTable(words, 3), tf.Variable([1.0, 2, 3, 4])
    module.bonus = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    module.bonus.insert(["c"], [10.0])

    def look_up(x):
        return {"y": tf.gather(module.w, module.ids.lookup(x)) + module.bonus.lookup(x)}

    spec = [tf.TensorSpec([None], tf.string, "x")]
    tk.tensorflow.export(module, {"a": (look_up, spec), "b": (lambda x: {"n": tf.size(x)}, spec)}, "exported")
    assert "several signatures" in refused("freeze", "exported", "-o", "a.pb")
    (frozen,) = tk.freeze("exported", "a.pb", signature="a", check=True)
    tk.freeze("exported", "serving", format="savedmodel")
    shutil.rmtree("exported")
    Path("words.txt").unlink()
    assert run_signature(frozen, x=["c", "a", "?"])["y"].tolist() == [13, 1, 4]
    served = tf.saved_model.load("serving")
    assert served.signatures["a"](x=tf.constant(["c"]))["y"] == 13
    np.savez("in.npz", x=np.array(["b", "c"]))
    tk.forward(tk.load_model("serving", signature="a"), "in.npz", "out.npz")
    assert np.load("out.npz")["y"].tolist() == [2, 13]


def test_what_cannot_be_frozen_is_refused_by_name():
    with tf.Graph().as_default(), v1.Session() as session:
        counter = v1.Variable(0, name="counter", use_resource=False)
        tf.identity(v1.assign_add(counter, 1, name="count_up"), "counted")
        tf.identity(v1.py_func(abs, [counter], tf.int32, name="in_python"), "absolute")
        tf.add(tf.random.normal([8]), tf.cast(counter, tf.float32), "noisy")
        save(session)
    assert "count_up" in refused("freeze", "run", "--outputs", "counted", "-o", "a.pb")
    assert "in_python" in refused("freeze", "run", "--outputs", "absolute", "-o", "a.pb")
    assert "differs" in cli("freeze", "run", "--outputs", "noisy", "--check", "-o", "a.pb", status=1).stderr
    assert [path.name for path in Path().iterdir()] == ["run"]
    tf.train.Checkpoint(w=tf.Variable(1.0)).write("objects")
    assert "tk.tensorflow.export" in refused("freeze", "objects", "-o", "a.pb")


def test_a_graph_past_two_gibibytes_is_refused_by_its_largest_node():
    with tf.Graph().as_default():
        tf.reduce_sum(v1.get_variable("huge", [2**29], initializer=v1.zeros_initializer()), name="y")
        v1.train.export_meta_graph("model.meta")
    header = json.dumps({"huge": {"dtype": "F32", "shape": [2**29], "data_offsets": [0, 2**31]}}).encode()
    with open("w.safetensors", "wb") as sparse:
        sparse.write(len(header).to_bytes(8, "little") + header)
        sparse.truncate(8 + len(header) + 2**31)
    message = cli("freeze", "model.meta", "--outputs", "y", "--weights", "w.safetensors", "-o", "a.pb", status=2).stderr
    assert '"huge"' in message and "2 GiB" in message and not Path("a.pb").exists()


def test_the_command_hands_over_to_python_to_run_a_frozen_graph():
    model = recurrent(tf_keras, 0)
    model.save("saved")
    (graph,) = cli_json("freeze", "saved", "-o", "a.pb")["graphs"]
    assert graph["inputs"][0]["shape"] == [-1, -1, 3] and graph["outputs"][0]["shape"] == [-1, 2]
    np.savez("in.npz", x=noise(2, 5, 3).astype(np.float64))
    cli("run", "a.pb", "--inputs", "in.npz", "-o", "out.npz", "--threads", 1)
    (output,) = np.load("out.npz").values()
    close(output, model(noise(2, 5, 3)))


def test_a_training_graph_suggests_its_prediction_before_its_loss():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        images, labels = (v1.placeholder(tf.float32, [None, 2], name) for name in ("images", "labels"))
        prediction = tf.add(images @ v1.Variable(tf.ones([2, 2])), images, "prediction")
        v1.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(labels - prediction), name="loss"))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "./model")
    assert 'likely ones are "prediction", "loss"' in refused("freeze", "model", "-o", "a.pb")


def test_a_frozen_graph_takes_its_inputs_by_either_printed_name():
    model = tf.Module()
    model.w = tf.Variable(2.0)
    specs = [tf.TensorSpec([None], name="a"), tf.TensorSpec([None], name="b")]
    tk.tensorflow.export(model, {"scaled": (lambda a, b: model.w * a - b, specs)}, "exported")
    (frozen,) = tk.freeze("exported", "model.pb")
    assert sorted(port.name for port in frozen.inputs) == ["a", "b"]
    for field in ("name", "tensor"):
        arrays = {getattr(port, field): np.float32([5 if port.name == "a" else 1]) for port in frozen.inputs}
        assert list(tk.load_model("model.pb")(arrays).values()) == [9]
        np.savez("in.npz", **arrays)
        tk.forward("model.pb", "in.npz", "out.npz", force=True)
        assert list(np.load("out.npz").values()) == [9]


def test_the_check_is_not_misled_by_tensorflows_rewrites():
    # Folded, as they are once they are constants, the two weights cancel. Unfolded, they round the input away.
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [4], "x")
        tf.identity(v1.Variable([-1e9] * 4) + (x + v1.Variable([1e9] * 4)), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "./model.ckpt")
    (frozen,) = tk.freeze("model.ckpt", "model.pb", outputs="y", check=True)
    assert frozen.difference == 0
    assert tk.load_model("model.pb")({"x": np.ones(4, "f")})["y"].tolist() == [1] * 4
