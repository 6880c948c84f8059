"""Runs each libFuzzer target for some seconds of processor time, from seeds that the real frameworks write.

    cmake --preset fuzz && cmake --build --preset fuzz && python tests/fuzz/run.py

What they find lands in build/fuzz/findings/TARGET. Once it is fixed, move it to tests/fuzz/findings/TARGET.
"""

import argparse
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build/fuzz"


def fuzz(target, seconds):
    findings = BUILD / "findings" / target
    findings.mkdir(parents=True, exist_ok=True)
    limits = ["-timeout=25", "-rss_limit_mb=2500", "-malloc_limit_mb=1024", "-max_len=16384"]
    command = [BUILD / "bin/tensorkeep-fuzz", BUILD / "corpus" / target, f"-artifact_prefix={findings}/", *limits]
    with (BUILD / f"{target}.log").open("w") as log:
        child = subprocess.Popen(command, env={**os.environ, "TENSORKEEP_FUZZ_TARGET": target}, stderr=log)
        resource.prlimit(child.pid, resource.RLIMIT_CPU, (seconds, seconds))
        used = os.wait4(child.pid, 0)[2]
    print(f"{target}: {used.ru_utime + used.ru_stime:.0f} s, {len(list(findings.iterdir()))} findings", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=300)
    arguments = parser.parse_args()
    if not (BUILD / "corpus").exists():
        from seeds import write_seeds

        write_seeds(BUILD / "corpus")
    targets = arguments.targets or sorted(path.name for path in (BUILD / "corpus").iterdir())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fuzz, targets, [arguments.seconds] * len(targets)))


if __name__ == "__main__":
    main()
