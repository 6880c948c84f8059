"""Checks the layers of docs/architecture.md: includes point down, and guessing stays where it belongs."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = [
    ["frontend/cli"],
    ["inference"],
    ["frontend"],
    ["tasks"],
    ["runs", "graph"],
    ["store", "trainers"],
    ["saves"],
    ["formats", "ops"],
    ["conventions"],
    ["facts"],
    ["containers"],
    ["io"],
    ["core"],
]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}
#: Public headers whose released paths are not those of their layers.
MOVED = {"search": "inference", "tasks/report": "frontend"}
#: Headers that the build writes.
GENERATED = {"report_assets.h"}

#: Patterns in these describe names that others chose, or the syntax of a file or a graph.
MAY_HAVE_PATTERNS = ("conventions/", "formats/", "graph/", "inference/", "trainers/known/", "trainers/logs/")
#: These have patterns for a syntax of our own, or for a stored format.
OWN_PATTERNS = (
    "core/pattern.",
    "io/paths.",
    "frontend/cli/parse.",
    "frontend/cli/hints.",
    "trainers/fingerprint.",
)
BUILT_IN_PATTERN = re.compile(r'\bPattern(?: \w+)?\(\s*R?"|\bstatic const Pattern\b|<regex>')


def layer_of(path: str) -> str:
    path = path.removeprefix("tensorkeep/")
    for old, layer in MOVED.items():
        if path.startswith(old + "/"):
            return layer
    return max((layer for layer in DEPTH if path.startswith(layer + "/")), key=len, default="")


def names_in(folder: str, pattern: str) -> set[str]:
    return {name for path in (ROOT / folder).rglob("*.[ch]*") for name in re.findall(pattern, path.read_text())}


FORMATS = names_in("src/formats", r'\{\.name = "([^"]+)"')
TRAINERS = names_in("src/trainers/known", r'name\(\) const override \{ return "([^"]+)"')
#: A comparison with a quoted name, either way round.
COMPARISON = re.compile(r'\b(format|trainer)(?:\.name|->name)? [!=]= "([^"]*)"|"([^"]*)" [!=]= \S*\b(format|trainer)\b')


def faults_in(name: str, source: str) -> Iterator[str]:
    own = layer_of(name)
    code = re.sub(r"^\s*//.*$|///<.*$", "", source, flags=re.MULTILINE)
    for included in re.findall(r'^#include "([^"]+)"', code, re.MULTILINE):
        other = layer_of(included)
        is_public = name.startswith("tensorkeep/")
        if is_public and not included.startswith("tensorkeep/"):
            yield f"a public header may not include the private {included}"
        elif included in GENERATED:
            continue
        elif own and other != own and DEPTH.get(other, -1) <= DEPTH[own]:
            yield f"{own}/ may not include {included}"
        elif included.startswith("trainers/known/") and own != "trainers":
            yield f"only trainers/ may include {included}"
    if BUILT_IN_PATTERN.search(code) and not name.startswith(MAY_HAVE_PATTERNS + OWN_PATTERNS):
        yield "a built-in pattern belongs in conventions/"
    if own != "formats":
        for found in COMPARISON.finditer(code):
            yield f"ask for a trait or a fact rather than compare names: {found[0]}"
    quoted = set(re.findall(r'"([^"\n]*)"', code))
    if own in ("core", "io", "containers", "facts", "ops", "saves", "runs"):
        for word in sorted(quoted & FORMATS - {"tensorkeep"}):
            yield f"the format name {word!r} belongs in formats/"
    if own in ("saves", "runs", "tasks", "store", "trainers") and not name.startswith("trainers/known/"):
        for word in sorted(quoted & TRAINERS):
            yield f"the trainer name {word!r} belongs in trainers/known/"


def main() -> int:
    assert FORMATS and TRAINERS, "the lists of formats and trainers were not found"
    faults = []
    for top in (ROOT / "include", ROOT / "src"):
        for path in sorted([*top.rglob("*.h"), *top.rglob("*.cpp")]):
            name = path.relative_to(top).as_posix()
            if name.startswith(("h5_worker/", "launcher/")):
                continue
            if not layer_of(name) and name.count("/") > (top.name == "include"):
                faults.append(f"{path}: its folder is in no layer")
            faults += [f"{path}: {fault}" for fault in faults_in(name, path.read_text())]
    print("\n".join(faults) or "all includes point down, and all guessing is in its place")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
