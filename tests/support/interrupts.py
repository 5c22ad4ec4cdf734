"""Interrupts a call at a chosen line of rowsparse's code, as Ctrl-C would."""

import inspect
import signal
import sys
from pathlib import Path

import rowsparse

_SOURCE = str(Path(rowsparse.__file__).parent)


def interrupted(work, at, within=""):
    """Call `work` with Ctrl-C at the `at`-th call or return in our code; say if it came to that.

    Those are the points where Python looks for signals, apart from the ends of loops. Only those
    count that are in files whose paths in the package start with `within`.
    """
    left, start = at, str(Path(_SOURCE, within))

    def count(frame, event, _):
        nonlocal left
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # closing one would swallow the exception
            return
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(start):
            left -= 1
            if left == -1:
                sys.setprofile(None)
                signal.default_int_handler(signal.SIGINT, frame)

    try:
        sys.setprofile(count)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False
