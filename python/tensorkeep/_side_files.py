"""The files that go into a step beside its tensors."""

import os
from collections.abc import Iterable, Mapping

from . import _core
from ._options import PathLike
from ._paths import encoded

SideFiles = PathLike | Iterable[PathLike] | Mapping[str, PathLike | bytes]


def read_side_files(files: SideFiles | None) -> dict[bytes, bytes]:
    """Their content, by their paths within the step."""
    if files is None:
        return {}
    if isinstance(files, str | bytes | os.PathLike):
        files = [files]
    named = files.items() if isinstance(files, Mapping) else [(None, path) for path in files]
    contents: dict[bytes, bytes] = {}
    for name, source in named:
        if name is not None and isinstance(source, bytes):
            found = {os.fsencode(name): source}
        elif isinstance(source, str) and ("\n" in source or source.startswith("{")):
            raise ValueError(f"the side file {name!r} is given as text, which means a path\n  hint: give text.encode()")
        else:
            found = _core.read_side_files(encoded(source), os.fsencode(name or ""))
        for in_step, content in found.items():
            _core.check_side_file_name(in_step)
            if contents.setdefault(in_step, content) != content:
                raise ValueError(f"two different side files are named {os.fsdecode(in_step)!r}")
    return contents
