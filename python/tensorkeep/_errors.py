"""Exceptions and warnings. The C++ library raises and reports through these."""

import errno
import importlib.util
import logging
import shlex
import shutil
import sys
import warnings


class Error(Exception):
    """Base of all that tensorkeep raises. The message names the file, the cause and any remedy."""


class DamagedError(Error):
    """The stored bytes are proven wrong: cut short, malformed, or failing their checksum."""


class MismatchError(Error, ValueError):
    """Checkpoints do not fit each other, or a checkpoint does not fit the model."""


class NotFoundError(Error, LookupError):
    """There is no such checkpoint."""


class ReplacedError(Error):
    """Another writer has taken the run over."""


class StorageError(Error, OSError):
    """The storage failed or refused. Also a FileNotFoundError or PermissionError, where `errno` says so."""

    def __str__(self) -> str:
        return str(self.strerror)


class _MissingError(StorageError, FileNotFoundError):
    pass


class _DeniedError(StorageError, PermissionError):
    pass


class TensorkeepWarning(UserWarning):
    """Something was left out, passed over or changed."""


def io_error(code: int, message: str) -> StorageError:
    kinds = {errno.ENOENT: _MissingError, errno.EACCES: _DeniedError, errno.EPERM: _DeniedError}
    return kinds.get(code, StorageError)(code, message)


def install_hint(*packages: str) -> str:
    """A line that installs into the Python that is running: the `pip` on the PATH may be another's."""
    # uv makes environments without pip.
    by_uv = not importlib.util.find_spec("pip") and shutil.which("uv")
    command = (
        ["uv", "pip", "install", "--python", sys.executable] if by_uv else [sys.executable, "-m", "pip", "install"]
    )
    return f"\n  hint: {shlex.join([*command, *packages])}"


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TensorkeepWarning, stacklevel=level)


def log(message: str) -> None:
    logging.getLogger("tensorkeep").warning("%s", message)
