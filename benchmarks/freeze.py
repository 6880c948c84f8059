"""Freezes a 498 MB graph, beside TensorFlow's own freezer with its imports left out."""

import os
import sys
import time
from pathlib import Path

from common import COMMAND, empty, files_in, gpt2_shapes, heading, options, race, row, set_cache, workspace


def write_model(prefix: Path) -> None:
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [], "x")
        weights = [v1.Variable(tf.random.normal(shape), name=name) for name, shape in gpt2_shapes().items()]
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


def main() -> None:
    arguments = options(__doc__)
    with workspace(arguments.folder) as folder:
        prefix, output = folder / "run/model", folder / "out/frozen.pb"
        write_model(prefix)

        def prepare() -> None:
            empty(output.parent)
            set_cache(files_in(prefix.parent), cold=False)

        commands = {
            "ours": [COMMAND, "freeze", prefix, "--outputs", "y", "-o", output],
            "theirs": [sys.executable, __file__, "--peer", prefix, output],
        }
        ours, theirs = race(commands, arguments.rounds, prepare).values()
    heading("tensorkeep", "peak", "TensorFlow", "peak", "times as fast")
    row(ours, f"{ours.peak_mb:.0f} MB", theirs, f"{theirs.peak_mb:.0f} MB", f"{theirs.median / ours.median:.1f}")


if __name__ == "__main__":
    freeze_with_tensorflow(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
