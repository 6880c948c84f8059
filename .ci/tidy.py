"""Runs clang-tidy on each unit of a build, and on the source files that are no part of that build."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def tidy(arguments: list[str]) -> int:
    done = subprocess.run(["clang-tidy", "--quiet", *arguments], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode


def main() -> int:
    build = Path(sys.argv[1])
    units = [unit["file"] for unit in json.loads((build / "compile_commands.json").read_text())]
    jobs = [["-p", str(build), unit] for unit in units if "site-packages" not in unit]
    for source in (ROOT / "tests/fuzz/main.cpp", *ROOT.glob("examples/**/*.cpp")):
        jobs.append([str(source), "--", "-std=c++20", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(any(list(pool.map(tidy, jobs))))


if __name__ == "__main__":
    sys.exit(main())
