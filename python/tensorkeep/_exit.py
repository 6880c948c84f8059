"""Finishes the saves that are in flight when the interpreter exits."""

import atexit
import os
import sys
import traceback
from typing import Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


#: Whatever may have a save in flight. Held strongly, so that a failure is still there to be reported at exit.
unfinished: set[_Closable] = set()


@atexit.register
def finish_saves() -> None:
    failed = False
    for saver in list(unfinished):
        try:
            saver.close()
        except Exception:
            traceback.print_exc()
            failed = True
    if failed:
        # An exception from an exit handler would leave the exit status at 0.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


os.register_at_fork(after_in_child=unfinished.clear)
