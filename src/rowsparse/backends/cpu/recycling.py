"""Reuses the memory of freed results. Faulting in fresh pages costs more than most kernels do."""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

_SMALLEST = 1 << 20  # bytes; the C library recycles smaller blocks well
_MOST_IDLE = 1 << 28  # bytes in all idle blocks
_MOST_HELD = 1 << 28  # bytes in the idle blocks that the system cannot take back
_RECLAIMABLE = 1 << 26  # from this size, Linux may take an idle block's pages when it needs them
if sys.platform == "linux":
    _MOST_IDLE = max(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 10, _MOST_IDLE)

_MADV_FREE = 8  # Linux's number, which `mmap` lacks in some builds of Python
HUGE_PAGE = 1 << 21

# The blocks that wait to be reused, by id and oldest first. A finalizer can run in any thread and
# between any two lines, so there is no lock: whoever pops a block has it.
idle: dict[int, np.ndarray] = {}


def advise(start: int, size: int, advice: int) -> None:
    """Call Linux's `madvise` on the whole huge pages of a range. A refusal changes nothing."""
    first, stop = -(-start // HUGE_PAGE) * HUGE_PAGE, (start + size) // HUGE_PAGE * HUGE_PAGE
    if first < stop:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(stop - first), advice)


def allocate(size: int) -> np.ndarray:
    """Return at least `size` bytes. A large block becomes idle when the last view of it dies."""
    if not _SMALLEST <= size <= _MOST_IDLE // 2:
        return np.empty(size, np.uint8)
    for key, memory in reversed(idle.copy().items()):
        if size <= len(memory) <= size + size // 4 and idle.pop(key, None) is not None:
            break
    else:
        memory = np.empty(size + size // 16, np.uint8)  # so that a slightly larger result fits
    loan = np.frombuffer(memory.data, np.uint8)  # its views refer to it, and not to `memory`
    weakref.finalize(loan, _take_back, memory).atexit = False
    return loan


def _take_back(memory: np.ndarray) -> None:
    """Add a block to the idle ones, and free the oldest of them that exceed the limits."""
    if len(memory) >= _RECLAIMABLE and sys.platform == "linux":
        advise(memory.ctypes.data, len(memory), _MADV_FREE)
    idle[id(memory)] = memory
    total = held = 0
    for key, other in reversed(idle.copy().items()):
        total, held = total + len(other), held + len(other) * (len(other) < _RECLAIMABLE)
        if total > _MOST_IDLE or held > _MOST_HELD:
            idle.pop(key, None)
