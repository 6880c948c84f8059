"""Freezes a 498 MB graph, beside TensorFlow's own freezer with its imports left out.

Protobuf's 2 GiB allows four times that size, so the condition "10x" is cut down to that.
"""

import os
import sys
import time
from pathlib import Path

import common
from common import COMMAND, Condition


def write_model(prefix: Path, copies: int) -> None:
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [], "x")
        weights = [
            v1.Variable(tf.random.normal(shape), name=name) for name, shape in common.gpt2_shapes(copies).items()
        ]
        tf.add_n([tf.reduce_sum(weight * x) for weight in weights], "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(prefix))


def freeze_with_tensorflow(prefix: str, output: str) -> None:
    import tensorflow as tf

    v1 = tf.compat.v1
    start = time.perf_counter()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        v1.train.import_meta_graph(f"{prefix}.meta", clear_devices=True).restore(session, prefix)
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    with open(output, "wb") as file:
        file.write(frozen.SerializeToString())
        file.flush()
        os.fsync(file.fileno())
    print("seconds", time.perf_counter() - start)


def measure(prefix: Path, output: Path, condition: Condition) -> None:
    def prepare() -> None:
        common.empty(output.parent)
        common.set_cache(common.files_in(prefix.parent), cold=condition.cold)

    commands = {
        "ours": [COMMAND, "freeze", prefix, "--outputs", "y", "-o", output],
        "copy": ["dd", f"if={prefix}.data-00000-of-00001", f"of={output}", "bs=4M", "conv=fsync"],
        "theirs": [sys.executable, __file__, "--peer", prefix, output],
    }
    ours, copy, theirs = common.race(commands, condition.rounds, prepare).values()
    common.row(condition.name.replace("10x", "4x"), f"**{ours}**, {ours.peak_mb:.0f} MB", copy, theirs.with_peak())


def main() -> None:
    arguments = common.options(__doc__)
    common.heading("Condition", "tensorkeep", "Flushed copy", "TensorFlow's freezer")
    with common.workspace(arguments.folder) as folder:
        for copies, conditions in common.by_size(arguments):
            common.empty(folder / "run")
            write_model(folder / "run/model", min(copies, 4))
            for condition in conditions:
                measure(folder / "run/model", folder / "out/frozen.pb", condition)


if __name__ == "__main__":
    freeze_with_tensorflow(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
