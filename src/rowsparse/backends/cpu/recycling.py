"""Reuses the memory of freed results. Faulting in fresh pages costs more than most kernels do."""

import weakref
from typing import Any

import numpy as np

_SMALLEST = 1 << 20  # bytes; the C library recycles smaller blocks well
_MOST_IDLE = 1 << 28

# By id, oldest first. A finalizer can run in any thread and between any two lines, so there is no
# lock: whoever pops a block has it.
idle: dict[int, Any] = {}


def block(size: int) -> Any:
    """At least `size` bytes, which come back here when the last view of them dies."""
    if not _SMALLEST <= size <= _MOST_IDLE // 2:
        return np.empty(size, np.uint8)
    for key, memory in reversed(idle.copy().items()):
        if size <= len(memory) <= size + size // 4 and idle.pop(key, None) is not None:
            break
    else:
        memory = np.empty(size + size // 16, np.uint8)  # the next batch has a few more rows
    loan = np.frombuffer(memory.data, np.uint8)  # its views refer to it, and not to `memory`
    weakref.finalize(loan, _take_back, memory).atexit = False
    return loan


def _take_back(memory: Any) -> None:
    idle[id(memory)] = memory
    total = 0
    for key, other in reversed(idle.copy().items()):
        total += len(other)
        if total > _MOST_IDLE:
            idle.pop(key, None)
