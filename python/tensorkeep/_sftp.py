"""What fsspec's SFTP file system lacks: links, whole files or none, and a connection that comes back."""

import contextlib
import secrets
import stat
import threading
from collections.abc import Callable, Iterator
from typing import Any

SCHEMES = ("sftp", "ssh")
#: paramiko's connection takes one request at a time.
_lock = threading.RLock()


@contextlib.contextmanager
def connected(fsspec: Any, url: str) -> Iterator[tuple[Any, str]]:
    with _lock:
        fs, path = fsspec.core.url_to_fs(url)
        if fs.ftp.sock.closed:
            fs.clear_instance_cache()
            fs, path = fsspec.core.url_to_fs(url)
        yield fs, path


def is_link(fs: Any, path: str) -> bool:
    try:
        return stat.S_ISLNK(fs.ftp.lstat(path).st_mode)
    except FileNotFoundError:
        return False


def write(fs: Any, path: str, write_to: Callable[[str], Any], replace: bool) -> bool:
    """False if the name is taken."""
    folder, _, name = path.rpartition("/")
    temporary = f"{folder}/.{name[:200]}.{secrets.token_hex(4)}.tk-partial"
    fs.makedirs(folder, exist_ok=True)
    try:
        write_to(temporary)
        # The protocol's own rename refuses a name that is taken.
        (fs.ftp.posix_rename if replace else fs.ftp.rename)(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            fs.ftp.remove(temporary)
        if replace or not fs.exists(path):
            raise
        return False
    return True
