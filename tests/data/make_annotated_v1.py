"""Writes annotated-v1: another trainer's folder, with scores and a pin that the first release's command recorded.

Usage: make_annotated_v1.py COMMAND, where COMMAND is that release's `tensorkeep`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RUN = Path(__file__).with_name("annotated-v1")
#: Each is a way in which the file that stands for a save is found.
FILES = {1: ["model.safetensors"], 2: ["net.safetensors"], 3: ["encoder.safetensors", "unet/decoder.safetensors"]}

for step, names in FILES.items():
    for size, name in enumerate(names, 1):
        path = RUN / f"step_{step}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({"w": np.full(size, step, "f4")}, path)
for step in FILES:
    subprocess.run([sys.argv[1], "score", RUN, str(step), f"wer={step}"], check=True)
subprocess.run([sys.argv[1], "pin", RUN, "2"], check=True)
