"""The requests that the C++ library makes of a URL, through fsspec, which signs and retries them."""

import contextlib
import errno
import importlib
import inspect
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from . import _exit, _sftp
from ._errors import install_hint

_BUCKETS = ("s3", "s3a", "gs", "gcs", "abfs", "az")
_S3 = ("s3", "s3a")
#: Azure's client returns before its copy is whole.
_COPIES_INSIDE = (*_S3, "gs", "gcs")
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD")
_NO_BUCKET = "there is no such bucket"
_buckets_seen: set[str] = set()

# fsspec's threads take no more work once the interpreter starts to exit, which is before `atexit` runs. These hooks
# run last to first, so ours must come after theirs.
importlib.import_module("concurrent.futures.thread")
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_exit.finish_saves)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _request(url: str, action: str) -> Iterator[tuple[Any, str]]:
    """Gives the file system and the path. Whatever fails becomes a plain OSError that holds no credential."""
    try:
        fsspec = importlib.import_module("fsspec")
        if _scheme(url) in _sftp.SCHEMES:
            with _sftp.connected(fsspec, url) as place:
                yield place
        else:
            yield fsspec.core.url_to_fs(url, use_listings_cache=False)
    except Exception as error:
        cause = str(error) or type(error).__name__
        if isinstance(error, ImportError):
            cause += install_hint("fsspec", "paramiko" if _scheme(url) in _sftp.SCHEMES else "s3fs")
        for name, value in os.environ.items():
            cause = cause.replace(value, "***") if _SECRET_NAME.search(name) and len(value) >= 8 else cause
        codes = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, NotImplementedError: errno.EROFS}
        code = next((code for kind, code in codes.items() if isinstance(error, kind)), errno.EIO)
        if _s3_code(error) == "NoSuchBucket":
            code, cause = errno.EIO, _NO_BUCKET
        raise OSError(code, f"{url}: cannot {action}: {cause}") from None


def _scheme(url: str) -> str:
    return url.partition("://")[0]


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _require_bucket(url: str, fs: Any, path: str, missing: OSError) -> None:
    """A name is missing. If that is because its bucket is, the run is not a new one, but misspelt."""
    if _s3_code(missing) == "NoSuchBucket":
        raise missing
    bucket = path.partition("/")[0]
    if _scheme(url) in _BUCKETS and _scheme(url) not in _S3 and bucket not in _buckets_seen:
        try:
            if not fs.exists(bucket):
                # Without the right to look at a bucket, gcsfs takes an empty one for missing. A listing tells.
                fs.ls(bucket)
        except FileNotFoundError:
            raise OSError(_NO_BUCKET) from None
        except OSError:
            pass  # One may use a bucket without the right to look at it.
        _buckets_seen.add(bucket)


def _names_below(url: str, fs: Any, path: str) -> list[str]:
    try:
        found = [name.rstrip("/") for name in fs.ls(path, detail=False)]
    except (FileNotFoundError, NotADirectoryError) as error:
        _require_bucket(url, fs, path, error)
        return []
    return [name.rpartition("/")[2] for name in found if name.strip("/") != path.strip("/")]


def _s3_info(url: str, fs: Any, path: str) -> dict[str, Any]:
    """s3fs takes a prefix for missing if the first page of its listing is empty, as it is after many deletions."""
    bucket, key, _ = fs.split_path(path)
    with contextlib.suppress(FileNotFoundError):
        if key:
            found = fs.call_s3("head_object", fs.req_kw, Bucket=bucket, Key=key)
            return {**found, "type": "file", "size": found["ContentLength"]}
    prefix = key.rstrip("/") + "/" if key else ""
    page = fs.call_s3("list_objects_v2", fs.req_kw, Bucket=bucket, Prefix=prefix, Delimiter="/", MaxKeys=1)
    is_empty = not page.get("Contents") and not page.get("CommonPrefixes")
    if key and is_empty and not (page.get("IsTruncated") and _names_below(url, fs, path)):
        raise FileNotFoundError(path)
    return {"type": "directory"}


def stat(url: str) -> tuple[bool, int, float, str, str, bool] | None:
    with _request(url, "look at it") as (fs, path):
        try:
            info = _s3_info(url, fs, path) if _scheme(url) in _S3 else fs.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            _require_bucket(url, fs, path, error)
            return None
        when = next((info[key] for key in ("LastModified", "mtime", "created") if info.get(key)), 0)
        version = next((info[key] for key in ("ETag", "etag", "generation", "blob_id") if info.get(key)), when)
        seconds = when.timestamp() if isinstance(when, datetime) else when if isinstance(when, float) else 0.0
        is_folder, is_link = info["type"] == "directory", _scheme(url) in _sftp.SCHEMES and _sftp.is_link(fs, path)
        return is_folder, info.get("size") or 0, seconds, fs.unstrip_protocol(path), str(version), is_link


def names(url: str) -> list[str]:
    with _request(url, "list") as (fs, path):
        return _names_below(url, fs, path)


def get(url: str, offset: int, size: int | None) -> bytes:
    with _request(url, "read") as (fs, path):
        if size is None:
            # Since 2026.3, s3fs first asks for the size, to see whether to fetch it in parts.
            asks_first = _scheme(url) in _S3 and "max_concurrency" in inspect.signature(fs._cat_file).parameters
            return bytes(fs.cat_file(path, max_concurrency=1) if asks_first else fs.cat_file(path))
        content = bytes(fs.cat_file(path, start=offset, end=offset + size))
        if len(content) > size:
            raise OSError("the server cannot send a part of a file (it ignores Range)\n  hint: download the file first")
        return content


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
            code = _s3_code(error)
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
        if _scheme(url) in _sftp.SCHEMES:
            return _sftp.write(fs, path, lambda name: fs.pipe_file(name, content), replace)
        return _write(url, fs, path, lambda: fs.pipe_file(path, content, mode="overwrite" if replace else "create"))


def remove(url: str) -> None:
    with _request(url, "remove") as (fs, path):
        if _scheme(url) in _sftp.SCHEMES and _sftp.is_link(fs, path):
            fs.ftp.remove(path)
            return
        # Not `rm`, which would take "[1]" in a name for a pattern.
        # Azure finds only what lies below a folder, and so not a file itself.
        found = fs.find(path) or ([path] if _scheme(url) not in _S3 and fs.isfile(path) else [])
        failures = []
        for name in found:
            try:
                fs.rm_file(name)
            except FileNotFoundError:
                pass
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        # Most buckets have no folders, but those with a hierarchical namespace do.
        if _scheme(url) not in _S3 and fs.isdir(path):
            for folder in reversed([folder for folder, _, _ in fs.walk(path)]):
                fs.rmdir(folder)


def copy(source: str, url: str) -> bool:
    if _scheme(url) not in _COPIES_INSIDE:
        return False
    with _request(url, "write") as (fs, path):
        original = source.partition("://")[2]
        if _scheme(url) in _S3:
            # One request, for up to 5 GB. s3fs would copy in parts, and leave them behind after a failure.
            (bucket, key, _), (from_bucket, from_key, _) = fs.split_path(path), fs.split_path(original)
            fs.call_s3("copy_object", Bucket=bucket, Key=key, CopySource={"Bucket": from_bucket, "Key": from_key})
        else:
            fs.cp_file(original, path)
    return True


class _MultipartUpload:
    def __init__(self, url: str) -> None:
        self._url, self._tags, self._is_complete = url, dict[int, str](), False
        with _request(url, "write") as (fs, path):
            bucket, key, _ = fs.split_path(path)
            self._which = {"Bucket": bucket, "Key": key}
            self._mark = {"tensorkeep-upload": secrets.token_hex(8)}
            started = fs.call_s3("create_multipart_upload", Metadata=self._mark, **self._which)
            self._which["UploadId"] = started["UploadId"]

    def send(self, part: int, offset: int, content: bytes) -> None:
        with _request(self._url, "write") as (fs, _):
            self._tags[part + 1] = fs.call_s3("upload_part", PartNumber=part + 1, Body=content, **self._which)["ETag"]

    def complete(self, replace: bool) -> bool:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        request = {"MultipartUpload": {"Parts": parts}, **self._which, **({} if replace else {"IfNoneMatch": "*"})}
        with _request(self._url, "write") as (fs, path):
            try:
                # After a conflict S3 takes no second try to complete an upload, and its parts are no longer at hand.
                is_named = _write(self._url, fs, path, lambda: fs.call_s3("complete_multipart_upload", **request), ())
            except OSError:
                if not self._has_arrived(fs):
                    raise
                is_named = True
            self._is_complete = is_named or self._has_arrived(fs)
        return self._is_complete

    def _has_arrived(self, fs: Any) -> bool:
        """If the answer to a first try was lost, the second finds the upload gone, or the name taken."""
        try:
            found = fs.call_s3("head_object", Bucket=self._which["Bucket"], Key=self._which["Key"])
        except OSError:
            return False
        return {name.lower(): value for name, value in found.get("Metadata", {}).items()} == self._mark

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
            if _scheme(self._url) in _sftp.SCHEMES:
                return _sftp.write(fs, path, lambda name: fs.put_file(self._file.name, name), replace)
            return _write(self._url, fs, path, lambda: fs.put_file(self._file.name, path, mode=mode))

    def close(self) -> None:
        self._file.close()


def start_upload(url: str) -> _MultipartUpload | _SpooledUpload:
    return _MultipartUpload(url) if _scheme(url) in _S3 else _SpooledUpload(url)
