"""Kernels over index arrays, each thread for one entry. All arrays are int64."""

import triton
import triton.language as tl

from rowsparse.backends.gpu.primitives import lower_bound

BLOCK = tl.constexpr(256)


@triton.jit
def _entries():
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["count", "groups"])
def owners(count: tl.int64, starts, groups: tl.int64, out):
    """Each entry's group. Whatever `starts` holds, the result is from 0 to `groups - 1`."""
    k = _entries()
    tl.store(out + k, lower_bound(starts, k + 1, k * 0 + 1, groups, k < count) - 1, mask=k < count)


@triton.jit(do_not_specialize=["count", "size"])
def search(count: tl.int64, ids, among, size: tl.int64, group, starts, places, found):
    """Where each id belongs in the sorted `among`, within its group if any, and if it is there."""
    k = _entries()
    live = k < count
    low, high = k * 0, k * 0 + size
    if starts is not None:
        own = starts + tl.load(group + k, mask=live, other=0)
        low, high = tl.load(own, mask=live, other=0), tl.load(own + 1, mask=live, other=0)
    wanted = tl.load(ids + k, mask=live, other=0)
    place = lower_bound(among, wanted, low, high, live)
    there = tl.load(among + place, mask=live & (place < high), other=-1) == wanted
    tl.store(places + k, place, mask=live)
    tl.store(found + k, there.to(tl.int64), mask=live)


@triton.jit(do_not_specialize=["count"])
def unpack(count: tl.int64, keys, ranks, distinct, starts):
    """Split sorted keys into runs. `ranks` counts the changes of key up to each entry."""
    k = _entries()
    live = k < count
    rank = tl.load(ranks + k, mask=live, other=0)
    ends = live & (tl.load(ranks + k + 1, mask=k + 1 < count, other=-1) != rank)
    tl.store(distinct + rank, tl.load(keys + k, mask=ends, other=0).to(tl.int64), mask=ends)
    tl.store(starts + rank + 1, k + 1, mask=ends)
