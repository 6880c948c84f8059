"""Saving and loading 498 MB in a bucket, beside a plain parallel upload and download of the same bytes.

Usage: python benchmarks/bucket.py --endpoint http://127.0.0.1:8333 --bucket NAME, with the server running.
"""

import io
import os

import boto3
from boto3.s3.transfer import TransferConfig
from common import gpt2_state, heading, options, race_calls, row

import tensorkeep as tk


def main() -> None:
    arguments = options(__doc__, endpoint="http://127.0.0.1:8333", bucket="benchmark")
    os.environ["AWS_ENDPOINT_URL"] = arguments.endpoint
    client, bucket = boto3.client("s3"), arguments.bucket
    if bucket not in [one["Name"] for one in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=bucket)
    state = {name: tensor.numpy() for name, tensor in gpt2_state(0).items()}
    content, url = b"".join(array.tobytes() for array in state.values()), f"s3://{bucket}/model.safetensors"
    parts = TransferConfig(multipart_chunksize=8 << 20, max_concurrency=8, io_chunksize=1 << 20)
    times = race_calls(
        {
            "our upload": lambda: tk.save(state, url),
            "plain upload": lambda: client.upload_fileobj(io.BytesIO(content), bucket, "plain", Config=parts),
            "our download": lambda: tk.load(url),
            "plain download": lambda: client.download_fileobj(bucket, "plain", io.BytesIO(), Config=parts),
        },
        arguments.rounds,
    )
    heading("498 MB", "tensorkeep", "boto3, 8 threads", "share of its speed")
    for way in ("upload", "download"):
        ours, plain = times[f"our {way}"], times[f"plain {way}"]
        row(way, ours, plain, f"{plain.median / ours.median:.0%}")
    for key in ("plain", "model.safetensors"):
        client.delete_object(Bucket=bucket, Key=key)


if __name__ == "__main__":
    main()
