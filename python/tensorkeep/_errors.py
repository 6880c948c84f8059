"""Exceptions and warnings. The C++ library raises and reports through these."""

import errno
import logging
import re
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


_KEYWORDS = {
    "--min": 'mode="min"',
    "--max": 'mode="max"',
    "--to": "format=",
    "--greedy": "evaluate=",
    "--set": "switches=",
}
_FLAGS = (
    "--force",
    "--model-only",
    "--strip-wrappers",
    "--trim-ctc",
    "--moving-averages",
    "--check",
    "--own-weights",
    "--one-training",
    "--cmvn-from-test",
)


def in_python_terms(message: str) -> str:
    """Respell the command's options as keyword arguments."""

    def keyword(match: re.Match[str]) -> str:
        option = match[1]
        name = _KEYWORDS.get(option, option[2:].replace("-", "_") + ("=True" if option in _FLAGS else "="))
        return name + (match[2] or "")

    return re.sub(r"(?<![^ (])(--[a-z]+(?:-[a-z]+)*)(?=[ ,;)]|$)(?: (N\b|-?\d+|'[^']*'))?", keyword, message)


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(in_python_terms(message), TensorkeepWarning, stacklevel=level)


def log(message: str) -> None:
    logging.getLogger("tensorkeep").warning("%s", in_python_terms(message))
