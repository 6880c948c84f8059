from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from frameworks import read_tf, write_tf
from support import assert_same, cli, cli_json, mean_of, refused

import tensorkeep as tk

v1 = tf.compat.v1


def trained(library, steps):
    library.utils.set_random_seed(steps)
    layers = library.layers
    model = library.Sequential([library.Input((3,)), layers.Dense(4), layers.BatchNormalization(), layers.Dense(1)])
    optimizer = library.optimizers.Adam()
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.random.normal((8, 3)), training=True) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return model, optimizer


@pytest.mark.parametrize("name", ["keras", "tf_keras"])
def test_tensorflow_restores_our_average_into_a_live_model(name):
    library = __import__(name)
    weights = []
    for step in (1, 2, 3):
        model, optimizer = trained(library, step)
        tf.train.Checkpoint(model=model, optimizer=optimizer, words=tf.Variable(["a", "bc"])).write(f"run/ckpt-{step}")
        weights.append(model.get_weights())
    expected = dict(enumerate(map(mean_of, zip(*weights, strict=True))))

    cli("average", "run", "--last", 3, "-o", "mean")
    live, live_optimizer = trained(library, 7)
    words = tf.Variable(["", ""])
    tf.train.Checkpoint(model=live, optimizer=live_optimizer, words=words).read("mean").assert_consumed()
    assert_same(dict(enumerate(live.get_weights())), expected)
    assert_same(*({i: v.numpy() for i, v in enumerate(o.variables)} for o in (live_optimizer, optimizer)))
    assert words.numpy().tolist() == [b"a", b"bc"]

    cli("average", "run", "--last", 3, "-o", "small", "--model-only", "--drop", "words", "--rename", "(.*)=x/\\1")
    fresh, _ = trained(library, 0)
    tf.train.Checkpoint(model=fresh).read("small").assert_consumed()
    assert_same(dict(enumerate(fresh.get_weights())), expected)
    assert len(tf.train.list_variables("small")) == len(expected) + 1


def test_every_piece_names_the_same_checkpoint():
    prefix = tf.train.Checkpoint(w=tf.Variable([1.0, 2.0])).save("run/ckpt")
    Path("run").rename("run[1]")
    prefix = prefix.replace("run", "run[1]")
    paths = [prefix, f"{prefix}.index", f"{prefix}.data-00000-of-00001", "run[1]", "run[1]/", "run[1]/checkpoint"]
    listings = [cli_json("ls", path, "--hash")["tensors"] for path in paths]
    assert len(listings[0]) == 3 and all(listing == listings[0] for listing in listings)
    Path(f"{prefix}.data-00000-of-00001").unlink()
    assert "ckpt-1.data-00000-of-00001" in refused("ls", prefix)


def part_of(value):
    return lambda shape, dtype, partition_info: tf.slice(value, partition_info.var_offset, shape)


def graph_with_partitions():
    values = {"rows": np.arange(400, dtype=np.float32).reshape(200, 2), "columns": np.arange(30.0).reshape(3, 10)}
    for axis, (name, value) in enumerate(values.items()):
        with tf.device(f"/cpu:{axis}"):
            partitioner = v1.fixed_size_partitioner(3, axis)
            v1.get_variable(name, value.shape, value.dtype, part_of(value), partitioner=partitioner)
    others = {"half": np.float16([1.5, -2]), "count": np.int64(-5), "flags": np.array([True, False])}
    others["words"] = np.array([b"ab", b"", b"\xff\x00"], object)
    for name, value in others.items():
        v1.Variable(value, name=name)
    return {**values, **others}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("sharded", [False, True])
def test_name_based_checkpoints_with_partitions(version, sharded):
    Path("run").mkdir()
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        expected = graph_with_partitions()
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(write_version=version, sharded=sharded)
        saver.save(session, "run/model", global_step=5)
        assert_same(tk.load("run"), expected)
        assert_same(tk.load("run/model-5"), expected)
        cli("convert", "run", "copy")
        assert_same(read_tf("copy"), expected)
        v1.train.Saver().restore(session, "./copy")


def test_sliced_objects_and_iterator_state_are_carried_over():
    def state():
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
        return tf.train.Checkpoint(w=tf.Variable(tf.zeros((50, 40))), data=iter(tf.data.Dataset.range(9)), table=table)

    saved = state()
    saved.w.assign(tf.random.normal((50, 40)))
    next(saved.data)
    saved.table.insert(["a"], tf.constant([7], tf.int64))
    policy = tf.train.experimental.MaxShardSizePolicy(3000)
    tf.train.Checkpoint(w=saved.w).write(
        "sliced", options=tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    )
    assert np.array_equal(tk.load("sliced")["w/.ATTRIBUTES/VARIABLE_VALUE"], saved.w)
    saved.write("a")
    cli("average", "a", "a", "-o", "b")
    restored = state()
    restored.read("b").assert_consumed()
    assert next(restored.data) == 1 and restored.table.lookup(["a"]) == 7


def test_a_saved_model_opens_as_its_variables():
    module = tf.Module()
    module.w = tf.Variable([2.0])
    module.f = tf.function(lambda x: {"y": x * module.w}, input_signature=[tf.TensorSpec([None], name="x")])
    tf.saved_model.save(module, "export", module.f)
    for path in ("export", "export/saved_model.pb", "export/variables"):
        assert tk.load(path)["w/.ATTRIBUTES/VARIABLE_VALUE"] == [2]
    (described,) = cli_json("info", "export")["signatures"]["serving_default"]["inputs"]
    assert (described["name"], described["shape"]) == ("x", [-1])


@pytest.mark.parametrize("as_text", [False, True])
def test_a_frozen_graphs_constants(as_text):
    values = {
        "filled": np.full((4, 5), 0.5, np.float32),
        "dense": np.arange(3000, dtype=np.float32),
        "negative": np.int32(-7),
        "half": np.float16([1, 2]),
        "text": np.array([b"a\n\xff", b""], object),
    }
    with tf.Graph().as_default() as graph:
        for name, value in values.items():
            tf.constant(0.5, shape=(4, 5), name=name) if name == "filled" else tf.constant(value, name=name)
        tf.add(v1.placeholder(tf.float32, [None], "x"), graph.get_tensor_by_name("dense:0"), name="y")
    tf.io.write_graph(graph, ".", "graph", as_text=as_text)
    assert_same(tk.load("graph"), values)
    facts = tk.info("graph")
    assert ([i["name"] for i in facts.inputs], [o["name"] for o in facts.outputs]) == (["x"], ["y"])


def test_an_index_of_several_blocks_goes_both_ways():
    chance = np.random.default_rng(0)
    arrays = dict(sorted((f"{chance.integers(99)}/{chance.bytes(60).hex()}", np.float32([i])) for i in range(6000)))
    write_tf(arrays, "theirs")
    cli("convert", "theirs", "ours", "--to", "tf")
    assert Path("theirs.index").stat().st_size > 3 * 2**18
    assert_same(tk.load("theirs"), arrays)
    assert_same(read_tf("ours"), arrays)
