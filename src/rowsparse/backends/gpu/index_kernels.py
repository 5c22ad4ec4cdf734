"""Triton kernels over index arrays, which are int64 unless a kernel says otherwise.

Each kernel takes the number of entries first. One with a `span` gives that many consecutive entries
to each thread block, and the others give it `BLOCK` entries. An array that a flag leaves unused is
never touched, so any other may be passed in its place.
"""

from functools import partial

import triton
import triton.language as tl

from rowsparse.backends.bags import ANY_KEY
from rowsparse.backends.gpu.functions import last_not_above, lower_bound
from rowsparse.backends.gpu.kernel import Kernel

BLOCK = tl.constexpr(256)
WIDE_BLOCK = tl.constexpr(2048)  # entries of a span that are taken at once
MOST_SPANS = tl.constexpr(1024)
RANKED = tl.constexpr(32)  # entries that one thread block of `sort_by_counting` places
_ANY_KEY = tl.constexpr(ANY_KEY)

Int64s, Int32s = tl.pointer_type(tl.int64), tl.pointer_type(tl.int32)

# A check has few spans, since the host reads a count from each. So each needs many threads,
# which get all the registers that so many can have.
_SpanKernel = partial(Kernel, warps=16, registers=128)


@triton.jit
def _entries():
    """Return the positions of this thread block's `BLOCK` entries."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _span(count, span):
    """Return the first entry of this thread block's span, and the entry after its last."""
    first = tl.program_id(0).to(tl.int64) * span
    return first, tl.minimum(first + span, count)


# Searches and gathers


@Kernel
def segment_ids(count: tl.int64, starts: Int64s, segments: tl.int64, out: Int64s):
    """Write each entry's segment, which is from 0 to `segments - 1` whatever `starts` holds."""
    k = _entries()
    tl.store(out + k, last_not_above(starts, 1, segments, k), mask=k < count)


@Kernel
def search(
    count: tl.int64,
    ids: Int64s,
    among: Int64s,
    size: tl.int64,
    by_segment: tl.int64,
    segment: Int64s,
    starts: Int64s,
    places: Int64s,
    found: Int64s,
):
    """Write where each id belongs in the sorted `among`, and whether it is there.

    With `by_segment`, id `k` is looked for only in the segment numbered `segment[k]`.
    """
    k = _entries()
    live = k < count
    low, high = k * 0, k * 0 + size
    if by_segment != 0:
        own = starts + tl.load(segment + k, mask=live, other=0)
        low, high = tl.load(own, mask=live, other=0), tl.load(own + 1, mask=live, other=0)
    wanted = tl.load(ids + k, mask=live, other=0)
    place = lower_bound(among, wanted, low, high, live)
    there = tl.load(among + place, mask=live & (place < high), other=-1) == wanted
    tl.store(places + k, place, mask=live)
    tl.store(found + k, there.to(tl.int64), mask=live)


@Kernel
def gather_int32(count: tl.int64, source: Int32s, ids: Int64s, out: Int64s):
    """Write `source[ids]` as int64."""
    k = _entries()
    live = k < count
    tl.store(out + k, tl.load(source + tl.load(ids + k, mask=live, other=0), mask=live), mask=live)


# Checks


@_SpanKernel
def count_outside(count: tl.int64, span: tl.int64, ids: Int64s, limit: tl.int64, faults: Int64s):
    """Count each span's ids that are negative, or `limit` or more."""
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        x = tl.load(ids + k, mask=k < stop, other=0)
        found += ((k < stop) & ((x < 0) | (x >= limit))).to(tl.int64)
        first += WIDE_BLOCK
    tl.store(faults + tl.program_id(0), tl.sum(found))


@triton.jit
def _with_next(ids, is_int32, k, stop, count):
    """Return the entries at `k`, the entries after them, and where both exist."""
    both = (k < stop) & (k + 1 < count)
    if is_int32 != 0:
        x = tl.load(ids.to(Int32s) + k, mask=k < stop, other=0).to(tl.int64)
        following = tl.load(ids.to(Int32s) + k + 1, mask=both, other=0).to(tl.int64)
    else:
        x = tl.load(ids + k, mask=k < stop, other=0)
        following = tl.load(ids + k + 1, mask=both, other=0)
    return x, following, both


@_SpanKernel
def count_descents(count: tl.int64, span: tl.int64, ids: Int64s, strict: tl.int64, faults: Int64s):
    """Count each span's ids that are above the next one, or with `strict` also equal to it."""
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    while first < stop:
        x, following, both = _with_next(ids, 0, first + tl.arange(0, WIDE_BLOCK), stop, count)
        found += (both & ((x > following) | ((x == following) & (strict != 0)))).to(tl.int64)
        first += WIDE_BLOCK
    tl.store(faults + tl.program_id(0), tl.sum(found))


# Bags. `layout` is `BagLayout.tables`, which chooses `tables` of the `batch_tables` in a batch.


@_SpanKernel
def collect_offsets(
    count: tl.int64,
    span: tl.int64,
    offsets: Int64s,
    given: tl.int64,
    ids: tl.int64,
    layout: Int64s,
    tables: tl.int64,
    batch_tables: tl.int64,
    examples: tl.int64,
    pools: tl.int64,
    allows_unused: tl.int64,
    out: Int64s,
    faults: Int64s,
):
    """Count the faults in `given` offsets into so many `ids`, and copy out the chosen bags.

    `count` is one more than the batch's bags. `out` gets 0 and then a number for each chosen bag:
    its end if the batch is for one table, and otherwise its length.
    """
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    tl.store(out, 0, mask=first == 0)
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        start = tl.load(offsets + k, mask=k < given, other=ids)
        end = tl.load(offsets + k + 1, mask=k + 1 < given, other=ids)
        wrong = (end < start) | ((k == 0) & (start != 0))
        wrong |= (k == count - 1) & (allows_unused == 0) & (start != ids)
        chosen = k < examples * tables
        bag = tl.load(layout + k % tables * 3) * examples + k // tables
        start = tl.load(offsets + bag, mask=chosen, other=0)
        end = tl.load(offsets + bag + 1, mask=chosen & (bag + 1 < given), other=ids)
        wrong |= chosen & (pools == 0) & (end - start != 1)
        tl.store(out + k + 1, tl.where(batch_tables == 1, end, end - start), mask=chosen)
        found += wrong.to(tl.int64)
        first += WIDE_BLOCK
    tl.store(faults + tl.program_id(0), tl.sum(found))


@_SpanKernel
def collect_ids(
    count: tl.int64,
    span: tl.int64,
    ids: Int64s,
    given: tl.int64,
    layout: Int64s,
    tables: tl.int64,
    batch_tables: tl.int64,
    examples: tl.int64,
    length: tl.int64,
    offsets: Int64s,
    starts: Int64s,
    out: Int64s,
    with_origins: tl.int64,
    origins: Int64s,
    faults: Int64s,
):
    """Copy `count` of the `given` ids out of the chosen bags, and count those out of range.

    If all bags have one positive `length`, this also writes their `starts`. Otherwise it reads
    those, and the batch's `offsets`; neither need have been checked. `origins` gets each id's
    table, and then each id's position in the batch.
    """
    first, stop = _span(count, span)
    found, bags = tl.zeros((WIDE_BLOCK,), tl.int64), examples * tables
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        live = k < stop
        used, table, position = live, k * 0, k
        if length > 0:
            if batch_tables > 1:  # One table is spared these divisions, which are slow in 64 bits.
                bag = k // length
                table = bag % tables
                source = bag // tables * batch_tables + tl.load(layout + table * 3)
                position = k + (source - bag) * length
            tl.store(starts + k + 1, (k + 1) * length, mask=live & (k < bags))
            tl.store(starts, 0, mask=first == 0)
        else:
            used = live & (k < tl.load(starts + bags))
            if batch_tables > 1:
                bag = last_not_above(starts, 1, bags, k)
                table = bag % tables
                source = tl.load(layout + table * 3) * examples + bag // tables
                position = k + tl.load(offsets + source) - tl.load(starts + bag)
                position = tl.maximum(tl.minimum(position, given - 1), 0)
        x, height = tl.load(ids + position, mask=live, other=0), tl.load(layout + table * 3 + 1)
        found += (used & (height != _ANY_KEY) & ((x < 0) | (x >= height))).to(tl.int64)
        tl.store(out + k, x + tl.load(layout + table * 3 + 2), mask=live)
        if with_origins != 0:
            tl.store(origins + k, table, mask=live)
            tl.store(origins + count + k, position, mask=live)
        first += WIDE_BLOCK
    tl.store(faults + tl.program_id(0), tl.sum(found))


# Sorting. With `is_int32`, the keys have that type.


@Kernel
def concatenate(
    count: tl.int64,
    sources: Int64s,
    arrays: tl.int64,
    row_bytes: tl.int64,
    keys: Int64s,
    is_int32: tl.int64,
    addresses: Int64s,
):
    """Join the ids of several sparse arrays into `keys`, and give each the address of its row.

    `sources` holds the entries before each array, then the address of each one's ids, and then the
    address of each one's rows.
    """
    k = _entries()
    live = k < count
    array = last_not_above(sources, 1, arrays, k)
    row = k - tl.load(sources + array)
    key = tl.load(tl.load(sources + arrays + array).to(Int64s) + row, mask=live)
    if is_int32 != 0:
        tl.store(keys.to(Int32s) + k, key.to(tl.int32), mask=live)
    else:
        tl.store(keys + k, key, mask=live)
    tl.store(addresses + k, tl.load(sources + 2 * arrays + array) + row * row_bytes, mask=live)


@partial(Kernel, warps=8)
def sort_by_counting(count: tl.int64, ids: Int64s, keys: Int64s, order: Int64s):
    """Sort a few ids stably, by counting for each one all those that go before it."""
    k = tl.program_id(0) * RANKED + tl.arange(0, RANKED)[:, None]
    own = tl.load(ids + k, mask=k < count, other=0)
    before, first = tl.zeros((RANKED, BLOCK), tl.int32), tl.full((), 0, tl.int32)
    while first < count:
        j = first + tl.arange(0, BLOCK)[None, :]
        other = tl.load(ids + j, mask=j < count, other=2**63 - 1)
        before += ((other < own) | ((other == own) & (j < k))).to(tl.int32)
        first += BLOCK
    rank = tl.sum(before, 1, keep_dims=True)
    tl.store(keys + rank, own, mask=k < count)
    tl.store(order + rank, k.to(tl.int64), mask=k < count)


@_SpanKernel
def count_segments(
    count: tl.int64, span: tl.int64, keys: Int64s, is_int32: tl.int64, counts: Int64s
):
    """Count the segments of equal sorted keys that end in each span. It is not for the last."""
    first, stop = _span(count, span)
    found = tl.zeros((WIDE_BLOCK,), tl.int64)
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        x, following, both = _with_next(keys, is_int32, k, stop, count)
        found += (both & (x != following)).to(tl.int64)
        first += WIDE_BLOCK
    tl.store(counts + tl.program_id(0), tl.sum(found))


@_SpanKernel
def unpack(
    count: tl.int64,
    span: tl.int64,
    keys: Int64s,
    is_int32: tl.int64,
    counts: Int64s,
    distinct: Int64s,
    starts: Int64s,
    order: Int64s,
    divisor: tl.int64,
    labels: Int64s,
):
    """Split sorted keys into segments, and add the last span's count to those of `count_segments`.

    `order` is also replaced by `order // divisor`, or if that is 0 by `labels[order]`.
    """
    first, stop = _span(count, span)
    spans = tl.arange(0, MOST_SPANS)
    earlier = tl.sum(tl.load(counts + spans, mask=spans < tl.program_id(0), other=0))
    before = earlier
    tl.store(starts, 0, mask=first == 0)
    while first < stop:
        k = first + tl.arange(0, WIDE_BLOCK)
        x, following, both = _with_next(keys, is_int32, k, stop, count)
        ends = (k < stop) & ((x != following) | (both == 0))
        segment = before + tl.cumsum(ends.to(tl.int32), 0) - 1
        tl.store(distinct + segment, x, mask=ends)
        tl.store(starts + segment + 1, k + 1, mask=ends)
        if divisor != 1:
            label = tl.load(order + k, mask=k < stop, other=0)
            if divisor == 0:  # noqa: SIM108
                label = tl.load(labels + label, mask=k < stop)
            else:
                label = label // divisor
            tl.store(order + k, label, mask=k < stop)
        before += tl.sum(ends.to(tl.int32))
        first += WIDE_BLOCK
    tl.store(counts + tl.program_id(0), before - earlier, mask=stop == count)
