"""Chooses the best of ten checkpoints by a very long log, beside the fastest Python that does the same."""

import json
import random
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import COMMAND, heading, options, row, workspace

SAVES = 10
VALIDATION_EVERY = 1000
NAMES = ["loss", "lr", "grad_norm"]
#: The training's numbers are drawn from so many, to write a gigabyte quickly.
VARIETY = 9973


def validation_loss(step: int) -> float:
    return 1 + step * 7919 % 10007 / 8192


def csv_rows(numbers: list[float]) -> Callable[[int], bytes]:
    cells = ",".join(f"{number:.6g}" for number in numbers).encode()
    return lambda step: b"%d,%s,\n" % (step, cells)


def json_rows(numbers: list[float]) -> Callable[[int], bytes]:
    members = json.dumps(dict(zip(NAMES, numbers, strict=True)))[1:].encode()
    return lambda step: b'{"step": %d, %s\n' % (step, members)


def console_rows(numbers: list[float]) -> Callable[[int], bytes]:
    pairs = " | ".join(f"{name}: {number:.4g}" for name, number in zip(NAMES, numbers, strict=True)).encode()
    return lambda step: b"2025-01-02 10:00:01,120 INFO step %d | %s\n" % (step, pairs)


TEXT_FORMS = {
    "CSV": ("metrics.csv", b"step,loss,lr,grad_norm,val_loss\n", csv_rows, b"%d,,,,%r\n"),
    "JSON Lines": ("metrics.jsonl", b"", json_rows, b'{"step": %d, "val_loss": %r}\n'),
    "Console text": ("train.log", b"", console_rows, b"2025-01-02 10:00:01,120 INFO step %d | val_loss: %r\n"),
}


def write_text_log(folder: Path, form: str, size: int) -> tuple[Path, int]:
    """Gives the file and its last step."""
    name, head, rows_of, validation = TEXT_FORMS[form]
    rows = [rows_of([random.random(), random.random() / 1000, 9 * random.random()]) for _ in range(VARIETY)]
    step = 0
    with (folder / name).open("wb") as file:
        file.write(head)
        while file.tell() < size:
            file.write(b"".join(rows[i % VARIETY](i) for i in range(step + 1, step + VALIDATION_EVERY + 1)))
            step += VALIDATION_EVERY
            file.write(validation % (step, validation_loss(step)))
    return folder / name, step


def event_records(tag: str, steps: Any, values: Any) -> Any:
    """One record a row, with one scalar each, as PyTorch writes them. The steps are padded to four bytes."""
    import numpy as np

    table = np.arange(256, dtype="u4")
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)

    def with_checksum(rows: Any) -> Any:
        crc = np.full(len(rows), 0xFFFFFFFF, "u4")
        for column in rows.T:
            crc = table[(crc ^ column) & 255] ^ (crc >> 8)
        masked = ((~crc >> 15) | (~crc << 17)) + np.uint32(0xA282EAD8)
        return np.hstack([rows, masked.view("u1").reshape(-1, 4)])

    def constant(content: bytes) -> Any:
        return np.tile(np.frombuffer(content, "u1"), (len(steps), 1))

    step_bytes = (steps[:, None] >> np.array([0, 7, 14, 21]) & 127 | np.array([128, 128, 128, 0])).astype("u1")
    summary = bytes([0x2A, len(tag) + 9, 0x0A, len(tag) + 7, 0x0A, len(tag)]) + tag.encode() + b"\x15"
    value_bytes = np.asarray(values, "f4").view("u1").reshape(-1, 4)
    events = np.hstack([constant(struct.pack("<BdB", 0x09, 1.7e9, 0x10)), step_bytes, constant(summary), value_bytes])
    return np.hstack([with_checksum(constant(struct.pack("<Q", events.shape[1]))), with_checksum(events)])


def write_event_log(folder: Path, size: int) -> tuple[Path, int]:
    import numpy as np

    path, step, random_numbers = folder / "events.out.tfevents.1.host", 0, np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < size:
            steps = np.arange(step + 1, step + 50 * VALIDATION_EVERY + 1)
            training = np.hstack([event_records(name, steps, random_numbers.random(len(steps))) for name in NAMES])
            validated = steps[VALIDATION_EVERY - 1 :: VALIDATION_EVERY]
            validation = event_records("val_loss", validated, [validation_loss(one) for one in validated])
            file.write(np.hstack([training.reshape(len(validated), -1), validation]).tobytes())
            step = int(steps[-1])
    return path, step


def peer_scores(form: str, path: str) -> Iterator[tuple[int, float]]:
    """Steps and validation losses. Each peer is told the log's form and the metric's name, and reads no other."""
    import gzip

    if form == "TensorBoard":
        from tensorboard.compat.proto.event_pb2 import Event

        # TensorBoard's own reader, which checks the checksums, takes many times as long.
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
            while head := file.read(12):
                event = Event.FromString(file.read(struct.unpack_from("<Q", head)[0] + 4)[:-4])
                if event.summary.value[0].tag == "val_loss":
                    yield event.step, event.summary.value[0].simple_value
        return
    with gzip.open(path, "rt") if path.endswith(".gz") else open(path) as lines:
        if form == "CSV":
            import csv

            next(lines)
            yield from ((int(cells[0]), float(cells[4])) for cells in csv.reader(lines) if cells[4])
        elif form == "JSON Lines":
            yield from ((one["step"], one["val_loss"]) for one in map(json.loads, lines) if "val_loss" in one)
        else:
            pattern = re.compile(r"step (\d+) \| val_loss: (\S+)")
            yield from ((int(found[1]), float(found[2])) for found in map(pattern.search, lines) if found)


def measure(command: list[Any], expected: str) -> str:
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["time", "-f", "%U %S %M", "-o", usage.name, *map(str, command)]
        printed = subprocess.run(timed, capture_output=True, text=True, check=True).stdout
        user, system, peak_kb = map(float, usage.read().split())
    if expected not in printed:
        raise RuntimeError(f"{command} chose {printed}, not {expected}")
    return f"{user + system:.1f} s, {peak_kb * 1024 / 1e6:.0f} MB"


def compare(folder: Path, form: str, size: int, with_peer: bool) -> None:
    import numpy as np

    import tensorkeep as tk

    log, last_step = write_event_log(folder, size) if form == "TensorBoard" else write_text_log(folder, form, size)
    gap = last_step // VALIDATION_EVERY // SAVES * VALIDATION_EVERY
    steps = [gap * number for number in range(1, SAVES + 1)]
    for step in steps:
        tk.save({"w": np.zeros(1, "f4")}, folder / f"run/step_{step}.safetensors")
    best = f"step_{min(steps, key=validation_loss)}."
    ours = [COMMAND, "best", folder / "run", "--metric", "val_loss", "--log"]
    plain = measure([*ours, log], best)
    peer = measure([sys.executable, __file__, "peer", form, log, *steps], best) if with_peer else ""
    subprocess.run(["gzip", "-1", log], check=True)
    row(form, f"{last_step:,}", plain, measure([*ours, f"{log}.gz"], best), peer)


def main() -> None:
    if sys.argv[1:2] == ["peer"]:
        saved = set(map(int, sys.argv[4:]))
        scores = {step: score for step, score in peer_scores(sys.argv[2], sys.argv[3]) if step in saved}
        print(f"step_{min(scores, key=scores.__getitem__)}.")
        return
    arguments = options(__doc__, megabytes=1000, only="", alone=False)
    heading("Log", "Steps", "tensorkeep", "The same, gzipped", "Python")
    for form in [*TEXT_FORMS, "TensorBoard"]:
        if form.startswith(arguments.only):
            with workspace(arguments.folder) as folder:
                compare(folder, form, arguments.megabytes * 1_000_000, not arguments.alone)


if __name__ == "__main__":
    main()
