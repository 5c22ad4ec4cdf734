"""Measures the peak memory of a call."""

import tracemalloc

from rowsparse.backends.cpu import recycling


def peak_bytes(f):
    """Return the most memory that a second call of `f` holds at once."""
    f()
    recycling.idle.clear()
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
