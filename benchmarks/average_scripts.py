"""The fastest averaging script that we could write with each framework. Usage: FRAMEWORK OUTPUT INPUT...

They are given every advantage: files are mapped, sums are in float32 and in place, tensors go one at a time so that
they stay in cache, and only TensorFlow checks checksums. Each flushes its output, and prints its time without imports.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def torch_mean(tensors: list[Any]) -> Any:
    total = tensors[0].float() + tensors[1]
    for tensor in tensors[2:]:
        total += tensor
    return total.div_(len(tensors)).to(tensors[0].dtype)


def with_safetensors() -> Callable[[str, list[str]], None]:
    from safetensors import safe_open
    from safetensors.torch import save_file

    def average(output: str, inputs: list[str]) -> None:
        files = [safe_open(path, "pt") for path in inputs]
        names = files[0].keys()
        save_file({name: torch_mean([file.get_tensor(name) for file in files]) for name in names}, output)

    return average


def with_torch() -> Callable[[str, list[str]], None]:
    import torch

    def average(output: str, inputs: list[str]) -> None:
        states = [torch.load(path, mmap=True, weights_only=True) for path in inputs]
        torch.save({name: torch_mean([state[name] for state in states]) for name in states[0]}, output)

    return average


def with_tensorflow() -> Callable[[str, list[str]], None]:
    import tensorflow as tf

    tf.constant(0)

    def average(output: str, inputs: list[str]) -> None:
        types = tf.train.load_checkpoint(inputs[0]).get_variable_to_dtype_map()
        means = []
        for name, dtype in types.items():
            parts = [
                tf.raw_ops.RestoreV2(prefix=path, tensor_names=[name], shape_and_slices=[""], dtypes=[dtype])[0]
                for path in inputs
            ]
            means.append(tf.cast(tf.add_n([tf.cast(part, tf.float32) for part in parts]) / len(parts), dtype))
        tf.raw_ops.SaveV2(prefix=output, tensor_names=list(types), shape_and_slices=[""] * len(types), tensors=means)

    return average


def main(framework: str, output: str, *inputs: str) -> None:
    average = {"safetensors": with_safetensors, "torch": with_torch, "tf": with_tensorflow}[framework]()
    start = time.perf_counter()
    average(output, list(inputs))
    for path in Path(output).parent.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    print("seconds", time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
