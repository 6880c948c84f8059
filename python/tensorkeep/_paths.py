"""Every path that a caller gives goes through here. Those among keywords do so in the bindings."""

import os

from . import _core
from ._options import PathLike


def expanded(path: PathLike | bytes) -> str:
    """With the home folder in the place of a leading "~"."""
    return os.path.expanduser(os.fsdecode(path))


def encoded(path: PathLike | bytes) -> bytes:
    """For the C++ library."""
    return os.fsencode(expanded(path))


def absolute(path: PathLike) -> str:
    is_url = _core.is_url(os.fsencode(path).decode(errors="replace"))
    return os.fspath(path) if is_url else os.path.abspath(expanded(path))
