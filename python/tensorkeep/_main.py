"""`tensorkeep-py`: the native command's own code, in a process that can load models."""

import os
import signal
import sys

from . import _core


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.run_command([os.fsencode(argument) for argument in sys.argv]))
