"""Writes what trackers write, for cases that no real run's folder has: crashes, rival runs, very long logs."""

import json
import sqlite3
import struct
import zlib
from pathlib import Path

WANDB_BLOCK = 32768


def varint(number):
    encoded = b""
    while number >= 0x80:
        encoded += bytes([number & 0x7F | 0x80])
        number >>= 7
    return encoded + bytes([number])


def field(number, content):
    """A protobuf field that holds a string or a message."""
    return varint(number << 3 | 2) + varint(len(content)) + content


def wandb_items(values):
    return b"".join(field(1, field(2, key.encode()) + field(16, json.dumps(values[key]).encode())) for key in values)


def wandb_history(row):
    return field(2, wandb_items(row))


def wandb_config(config):
    return field(17, field(4, wandb_items(config)))


def wandb_file(records):
    content = bytearray(b":W&B\xe1\xbe\0")
    for record in records:
        rest, is_first = record, True
        while rest:
            room = WANDB_BLOCK - len(content) % WANDB_BLOCK
            if room < 7:
                content += bytes(room)
                continue
            piece, rest = rest[: room - 7], rest[room - 7 :]
            kind = {(True, False): 1, (True, True): 2, (False, True): 3, (False, False): 4}[is_first, bool(rest)]
            content += struct.pack("<IHB", zlib.crc32(bytes([kind]) + piece), len(piece), kind) + piece
            is_first = False
    return bytes(content)


def add_wandb_run(folder, run_id, rows, config=None, time="20250101_000000", first_call=0):
    """Rows without a `_step` get the number of their call."""
    path = Path(folder, f"offline-run-{time}-{run_id}", f"run-{run_id}.wandb")
    path.parent.mkdir(parents=True)
    history = [wandb_history({"_step": call, "_runtime": 1.5, **row}) for call, row in enumerate(rows, first_call)]
    path.write_bytes(wandb_file([wandb_config(config or {}), *history]))
    return path


def add_file_store_run(store, run_id, scores, params=None, started=0, stage="active"):
    """`scores` are triples of name, step and value."""
    experiment = Path(store, "1")
    files = {f"{run_id}/meta.yaml": f"lifecycle_stage: {stage}\nrun_id: {run_id}\nstart_time: {started}\n"}
    files["meta.yaml"] = "experiment_id: '1'\n"
    files |= {f"{run_id}/params/{name}": value for name, value in (params or {}).items()}
    for name, step, value in scores:
        key = f"{run_id}/metrics/{name}"
        files[key] = files.get(key, "") + f"1700000000000 {value} {step}\n"
    for name, content in files.items():
        (experiment / name).parent.mkdir(parents=True, exist_ok=True)
        (experiment / name).write_text(content)
    return experiment / run_id


def mlflow_database(path, journal_mode="delete"):
    """The columns that we read, and no others."""
    database = sqlite3.connect(path)
    database.executescript(f"""
        PRAGMA page_size = 512;
        PRAGMA journal_mode = {journal_mode};
        CREATE TABLE runs (run_uuid TEXT PRIMARY KEY, name TEXT, start_time BIGINT, lifecycle_stage TEXT);
        CREATE TABLE metrics (key TEXT, step BIGINT, value FLOAT, is_nan BOOLEAN, run_uuid TEXT);
        CREATE INDEX metrics_of_run ON metrics (run_uuid);
        CREATE TABLE params (key TEXT, value TEXT, run_uuid TEXT);
        CREATE TABLE tags (key TEXT, value TEXT, run_uuid TEXT);
    """)
    return database


def add_database_run(database, run_id, scores, params=None, started=0, stage="active"):
    """A score of None is NaN, which MLflow stores as 0 with a flag."""
    rows = [(name, step, value or 0, value is None, run_id) for name, step, value in scores]
    with database:
        database.execute("INSERT INTO runs VALUES (?, '', ?, ?)", (run_id, started, stage))
        database.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?, ?)", rows)
        database.executemany("INSERT INTO params VALUES (?, ?, ?)", [(*one, run_id) for one in (params or {}).items()])
