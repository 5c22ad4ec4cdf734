"""The CPU backend, on NumPy arrays."""

from rowsparse.backends.cpu.index import arange, find, group, merge, merge_rows, owners
from rowsparse.backends.cpu.launch import block_rows, run
from rowsparse.backends.cpu.memory import empty, pieces, zeros
from rowsparse.backends.cpu.threads import alongside

__all__ = [
    "alongside",
    "arange",
    "block_rows",
    "empty",
    "find",
    "group",
    "merge",
    "merge_rows",
    "owners",
    "pieces",
    "run",
    "zeros",
]
