"""Checks what auditwheel does not: a Linux wheel's size, its licences, what it brings, and its command."""

import io
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

LARGEST_BYTES = 20_000_000
NEWEST_GLIBC = (2, 28)
LINKED = {"eigen", "fmt", "hdf5", "libaec", "libstdcxx", "libutf8proc", "nanobind", "openssl", "pcre2", "rapidjson"}
LINKED |= {"xxhash", "zlib", "zstd"}
BUNDLED = {"libaec", "libsqlite3", "libsz", "libutf8proc"}
ELF = b"\x7fELF"


def glibc_versions(program: bytes) -> Iterator[tuple[int, ...]]:
    for section in ELFFile(io.BytesIO(program)).iter_sections():
        if isinstance(section, GNUVerNeedSection):
            names = [version.name for _, versions in section.iter_versions() for version in versions]
            yield from (tuple(map(int, name[6:].split("."))) for name in names if re.match(r"GLIBC_\d", name))


def library_folders(program: bytes) -> Iterator[str]:
    for tag in ELFFile(io.BytesIO(program)).get_section_by_name(".dynamic").iter_tags():
        yield from filter(None, getattr(tag, "rpath", getattr(tag, "runpath", "")).split(":"))


def faults_of(path: Path) -> Iterator[str]:
    if path.stat().st_size > LARGEST_BYTES:
        yield f"it has {path.stat().st_size:,} bytes"
    with zipfile.ZipFile(path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}
    for name, content in files.items():
        if content.startswith(ELF) and max(glibc_versions(content), default=()) > NEWEST_GLIBC:
            yield f"{name} needs too new a glibc"
        if content.startswith(ELF) and not all(folder.startswith("$ORIGIN") for folder in library_folders(content)):
            yield f"{name} looks for libraries outside the wheel"
        if name.startswith("tensorkeep.libs/") and Path(name).name.partition("-")[0] not in BUNDLED:
            yield f"it brings {name}"
    if not any(name.endswith("/scripts/tensorkeep") and content.startswith(ELF) for name, content in files.items()):
        yield "its command is not native"
    licensed = {name.split("/")[2] for name in files if name.startswith("tensorkeep/licenses/")}
    yield from (f"it lacks the licence of {name}" for name in sorted(LINKED - licensed))


if __name__ == "__main__":
    sys.exit("\n".join(f"{path}: {fault}" for path in sys.argv[1:] for fault in faults_of(Path(path))) or None)
