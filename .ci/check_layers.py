"""Checks that every #include points down the layers of docs/architecture.md, never up or sideways."""

import re
import sys
from pathlib import Path

LAYERS = [["tasks"], ["runs", "graph"], ["formats", "ops", "search", "audio"], ["containers"], ["io"], ["core"]]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}


def main() -> int:
    library = Path(__file__).resolve().parents[1] / "src/tensorkeep"
    faults = []
    for path in sorted([*library.glob("*/**/*.h"), *library.glob("*/**/*.cpp")]):
        own = path.relative_to(library).parts[0]
        for included in re.findall(r'^#include "([^"]+)"', path.read_text(), re.MULTILINE):
            other = included.removeprefix("tensorkeep/").split("/")[0]
            if other != own and DEPTH.get(other, -1) <= DEPTH[own]:
                faults.append(f"{path}: {own}/ may not include {included}")
    print("\n".join(faults) or "all includes point down")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
