"""The requests that the C++ library makes of a URL, through fsspec, which signs and retries them."""

import contextlib
import errno
import importlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from . import _exit

_BUCKETS = ("s3", "s3a", "gs", "gcs", "abfs", "az")
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD")

# fsspec's threads take no more work once the interpreter starts to exit, which is before `atexit` runs. These hooks
# run last to first, so ours must come after theirs.
importlib.import_module("concurrent.futures.thread")
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_exit.finish_saves)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _request(url: str, action: str) -> Iterator[tuple[Any, str]]:
    """Gives the file system and the path. Whatever fails becomes a plain OSError that holds no credential."""
    try:
        yield importlib.import_module("fsspec").core.url_to_fs(url, use_listings_cache=False)
    except Exception as error:
        cause = str(error) or type(error).__name__
        if isinstance(error, ImportError):
            cause += "\n  hint: pip install fsspec s3fs"
        for name, value in os.environ.items():
            cause = cause.replace(value, "***") if _SECRET_NAME.search(name) and len(value) >= 8 else cause
        codes = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, NotImplementedError: errno.EROFS}
        code = next((code for kind, code in codes.items() if isinstance(error, kind)), errno.EIO)
        raise OSError(code, f"{url}: cannot {action}: {cause}") from None


def _scheme(url: str) -> str:
    return url.partition("://")[0]


def stat(url: str) -> tuple[bool, int, float, str, str] | None:
    with _request(url, "look at it") as (fs, path):
        try:
            info = fs.info(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        when = next((info[key] for key in ("LastModified", "mtime", "created") if info.get(key)), 0)
        version = next((info[key] for key in ("ETag", "etag", "generation", "blob_id") if info.get(key)), when)
        seconds = when.timestamp() if isinstance(when, datetime) else when if isinstance(when, float) else 0.0
        return info["type"] == "directory", info.get("size") or 0, seconds, fs.unstrip_protocol(path), str(version)


def names(url: str) -> list[str]:
    with _request(url, "list") as (fs, path):
        try:
            found = [name.rstrip("/") for name in fs.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name.rpartition("/")[2] for name in found if name.strip("/") != path.strip("/")]


def get(url: str, offset: int, size: int | None) -> bytes:
    with _request(url, "read") as (fs, path):
        return bytes(fs.cat_file(path) if size is None else fs.cat_file(path, start=offset, end=offset + size))


def _write(url: str, fs: Any, path: str, write: Callable[[], Any], waits: Sequence[float] = (0.1, 0.5, 2.0)) -> bool:
    """False if the name is taken."""
    if _scheme(url) == "hf":
        raise PermissionError("hf:// is only read")
    if _scheme(url) not in _BUCKETS:
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    for wait in (*waits, None):
        try:
            write()
            break
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if isinstance(error, FileExistsError) or code == "PreconditionFailed":
                return False
            # S3 answers so when two conditional writes of one name cross.
            if code != "ConditionalRequestConflict":
                raise
            if fs.exists(path):
                return False
            if wait is None:
                raise OSError("another writer used this name at the same moment\n  hint: try again") from error
            time.sleep(wait)
    return True


def put(url: str, content: bytes, replace: bool) -> bool:
    with _request(url, "write") as (fs, path):
        return _write(url, fs, path, lambda: fs.pipe_file(path, content, mode="overwrite" if replace else "create"))


def remove(url: str) -> None:
    with _request(url, "remove") as (fs, path):
        # Not `rm`, which would take "[1]" in a name for a pattern.
        for name in fs.find(path):
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(name)


class _MultipartUpload:
    def __init__(self, url: str) -> None:
        self._url, self._tags, self._is_complete = url, dict[int, str](), False
        with _request(url, "write") as (fs, path):
            bucket, key, _ = fs.split_path(path)
            self._which = {"Bucket": bucket, "Key": key}
            self._which["UploadId"] = fs.call_s3("create_multipart_upload", **self._which)["UploadId"]

    def send(self, part: int, offset: int, content: bytes) -> None:
        with _request(self._url, "write") as (fs, _):
            self._tags[part + 1] = fs.call_s3("upload_part", PartNumber=part + 1, Body=content, **self._which)["ETag"]

    def complete(self, replace: bool) -> bool:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        request = {"MultipartUpload": {"Parts": parts}, **self._which, **({} if replace else {"IfNoneMatch": "*"})}
        with _request(self._url, "write") as (fs, path):
            # After a conflict S3 takes no second try to complete an upload, and its parts are no longer at hand.
            self._is_complete = _write(
                self._url, fs, path, lambda: fs.call_s3("complete_multipart_upload", **request), ()
            )
        return self._is_complete

    def close(self) -> None:
        if not self._is_complete:
            with _request(self._url, "abort the upload") as (fs, _):
                fs.call_s3("abort_multipart_upload", **self._which)


class _SpooledUpload:
    """fsspec has no common way to send parts, so they are gathered in a temporary file."""

    def __init__(self, url: str) -> None:
        self._url, self._file = url, tempfile.NamedTemporaryFile()  # noqa: SIM115

    def send(self, part: int, offset: int, content: bytes) -> None:
        with _request(self._url, "write"):
            if os.pwrite(self._file.fileno(), content, offset) != len(content):
                raise OSError("the temporary folder is full")

    def complete(self, replace: bool) -> bool:
        mode = "overwrite" if replace else "create"
        with _request(self._url, "write") as (fs, path):
            return _write(self._url, fs, path, lambda: fs.put_file(self._file.name, path, mode=mode))

    def close(self) -> None:
        self._file.close()


def start_upload(url: str) -> _MultipartUpload | _SpooledUpload:
    return _MultipartUpload(url) if _scheme(url) in ("s3", "s3a") else _SpooledUpload(url)
