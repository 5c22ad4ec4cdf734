"""The CPU backend, on NumPy arrays."""

from rowsparse.backends.cpu.checks import descents, one_wait, outside, promise, refuse_if
from rowsparse.backends.cpu.index import arange, find, group, keep, merge, merge_rows, owners, stamp
from rowsparse.backends.cpu.launch import block_rows, run
from rowsparse.backends.cpu.memory import adopt, empty, pieces, upload, zeros
from rowsparse.backends.cpu.threads import alongside

__all__ = [
    "adopt",
    "alongside",
    "arange",
    "block_rows",
    "descents",
    "empty",
    "find",
    "group",
    "keep",
    "merge",
    "merge_rows",
    "one_wait",
    "outside",
    "owners",
    "pieces",
    "promise",
    "refuse_if",
    "run",
    "stamp",
    "upload",
    "zeros",
]
