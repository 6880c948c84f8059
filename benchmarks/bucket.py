"""A 498 MB file to a bucket and back, beside a plain parallel upload and a flushed download of the same bytes.

Usage: python benchmarks/bucket.py --endpoint http://127.0.0.1:8333 --bucket NAME, with the server running.
"""

import os
from pathlib import Path

import boto3
import common
from boto3.s3.transfer import TransferConfig
from common import COMMAND, Condition

import tensorkeep as tk

PARTS = TransferConfig(multipart_chunksize=8 << 20, max_concurrency=8, io_chunksize=1 << 20)


def measure(work: Path, bucket: str, condition: Condition) -> None:
    client, local, url = boto3.client("s3"), work / "model.safetensors", f"s3://{bucket}/model.safetensors"

    def download() -> None:
        client.download_file(bucket, "plain", str(work / "out/plain"), Config=PARTS)
        os.sync()

    def prepare() -> None:
        common.empty(work / "out")
        common.set_cache([local], cold=condition.cold)

    calls = {
        "our upload": lambda: tk.convert(local, url, force=True),
        "plain upload": lambda: client.upload_file(str(local), bucket, "plain", Config=PARTS),
        "our download": lambda: tk.convert(url, work / "out/model.safetensors"),
        "plain download": download,
    }
    times = common.race_calls(calls, condition.rounds, prepare)
    (command,) = common.race({"": [COMMAND, "convert", url, work / "out/model.pt"]}, 1, prepare).values()
    common.row(condition.name, *times.values(), f"{command.peak_mb:.0f} MB")
    for key in ("plain", "model.safetensors"):
        client.delete_object(Bucket=bucket, Key=key)


def main() -> None:
    arguments = common.options(__doc__, endpoint="http://127.0.0.1:8333", bucket="benchmark")
    os.environ["AWS_ENDPOINT_URL"] = arguments.endpoint
    client = boto3.client("s3")
    if arguments.bucket not in [one["Name"] for one in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=arguments.bucket)
    common.heading("Condition", "Our upload", "boto3's", "Our download", "boto3's", "The command's memory")
    with common.workspace(arguments.folder) as work:
        for copies, conditions in common.by_size(arguments):
            tk.save(common.gpt2_state(0, copies), work / "model.safetensors")
            for condition in conditions:
                measure(work, arguments.bucket, condition)


if __name__ == "__main__":
    main()
