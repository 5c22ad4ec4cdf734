"""Triton kernels over index arrays. Arrays are int64, except for sort keys, which may be int32.

Each kernel takes the number of entries first. One with a `span` gives that many consecutive entries
to each thread block, and the others give it `BLOCK` entries.
"""

import triton
import triton.language as tl

from rowsparse.backends.gpu.functions import lower_bound
from rowsparse.backends.gpu.kernel import Kernel

BLOCK = tl.constexpr(256)
WIDE_BLOCK = tl.constexpr(1024)  # entries of a span that are taken at once
MOST_SPANS = tl.constexpr(1024)


@triton.jit
def _entries():
    """Return the positions of this thread block's `BLOCK` entries."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@Kernel
def segment_ids(count: tl.int64, starts, segments: tl.int64, out):
    """Write each entry's segment, which is from 0 to `segments - 1` whatever `starts` holds."""
    k = _entries()
    live = k < count
    tl.store(out + k, lower_bound(starts, k + 1, k * 0 + 1, segments, live) - 1, mask=live)


@Kernel
def search(count: tl.int64, ids, among, size: tl.int64, segment, starts, places, found):
    """Write where each id belongs in the sorted `among`, and whether it is there.

    Unless `starts` is None, id `k` is looked for only in the segment numbered `segment[k]`.
    """
    k = _entries()
    live = k < count
    low, high = k * 0, k * 0 + size
    if starts is not None:
        own = starts + tl.load(segment + k, mask=live, other=0)
        low, high = tl.load(own, mask=live, other=0), tl.load(own + 1, mask=live, other=0)
    wanted = tl.load(ids + k, mask=live, other=0)
    place = lower_bound(among, wanted, low, high, live)
    there = tl.load(among + place, mask=live & (place < high), other=-1) == wanted
    tl.store(places + k, place, mask=live)
    tl.store(found + k, there.to(tl.int64), mask=live)


@Kernel
def concatenate(count: tl.int64, sources, arrays: tl.int64, row_bytes: tl.int64, keys, addresses):
    """Join the ids of several sparse arrays into `keys`, and give each the address of its row.

    `sources` holds the entries before each array, then the address of each one's ids, and then the
    address of each one's rows.
    """
    k = _entries()
    live = k < count
    array = tl.maximum(lower_bound(sources, k + 1, k * 0, arrays, live) - 1, 0)
    row = k - tl.load(sources + array)
    ids = tl.load(sources + arrays + array).to(tl.pointer_type(tl.int64))
    tl.store(keys + k, tl.load(ids + row, mask=live), mask=live)
    tl.store(addresses + k, tl.load(sources + 2 * arrays + array) + row * row_bytes, mask=live)


@triton.jit
def _span(count, span):
    """Return the first entry of this thread block's span, and the entry after its last."""
    first = tl.program_id(0).to(tl.int64) * span
    return first, tl.minimum(first + span, count)


@Kernel
def count_outside(count: tl.int64, span: tl.int64, ids, limit: tl.int64, counts):
    """Count each span's ids that are negative, or `limit` or more."""
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        x = tl.load(ids + k, mask=k < stop, other=0)
        found += ((k < stop) & ((x < 0) | (x >= limit))).to(tl.int64)
        first += WIDE_BLOCK
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit
def _with_next(ids, k, stop, count):
    """Return the entries at `k`, the entries after them, and where both exist."""
    both = (k < stop) & (k + 1 < count)
    return tl.load(ids + k, mask=k < stop, other=0), tl.load(ids + k + 1, mask=both, other=0), both


@Kernel
def count_descents(count: tl.int64, span: tl.int64, ids, strict: tl.int64, counts):
    """Count each span's ids that are above the next one, or with `strict` also equal to it."""
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    while first < stop:
        x, following, both = _with_next(ids, first + tl.arange(0, WIDE_BLOCK), stop, count)
        found += (both & ((x > following) | ((x == following) & (strict != 0)))).to(tl.int64)
        first += WIDE_BLOCK
    tl.store(counts + tl.program_id(0), tl.sum(found))


@Kernel
def count_segments(count: tl.int64, span: tl.int64, keys, counts):
    """Count the segments of equal sorted keys that end in each span, except for the very last."""
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    while first < stop:
        x, following, both = _with_next(keys, first + tl.arange(0, WIDE_BLOCK), stop, count)
        found += (both & (x != following)).to(tl.int64)
        first += WIDE_BLOCK
    tl.store(counts + tl.program_id(0), tl.sum(found))


@Kernel
def unpack(count: tl.int64, span: tl.int64, keys, counts, distinct, starts, order, labels):
    """Split sorted keys into segments, given the `counts` that `count_segments` wrote.

    Unless `labels` is None, `order` is also replaced by `labels[order]`.
    """
    first, stop = _span(count, span)
    spans = tl.arange(0, MOST_SPANS)
    before = tl.sum(tl.load(counts + spans, mask=spans < tl.program_id(0), other=0))
    tl.store(starts, 0, mask=first == 0)
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        x, following, both = _with_next(keys, k, stop, count)
        ends = (k < stop) & ((x != following) | (both == 0))
        segment = before + tl.cumsum(ends.to(tl.int32), 0) - 1
        tl.store(distinct + segment, x.to(tl.int64), mask=ends)
        tl.store(starts + segment + 1, k + 1, mask=ends)
        if labels is not None:
            label = tl.load(labels + tl.load(order + k, mask=k < stop, other=0), mask=k < stop)
            tl.store(order + k, label, mask=k < stop)
        before += tl.sum(ends.to(tl.int64))
        first += WIDE_BLOCK
