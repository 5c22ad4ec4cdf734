"""The index functions of `Backend` on a GPU, which check, sort, merge and search ids."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch

from rowsparse.backends.gpu import host, index_kernels
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.kernel import Kernel

_MOST_READ = 128  # counts that the host adds up for one check


def _launch_for_each_entry(
    kernel: Kernel, like: torch.Tensor, count: int, *args: torch.Tensor | int | None
) -> None:
    """Queue `kernel(count, *args)` on the device of `like`, with thread blocks for every entry."""
    kernel.launch(like.device, -(-count // index_kernels.BLOCK.value), count, *args)


def _spans(count: int, most: int) -> tuple[int, int]:
    """Divide `count` entries into at most `most` spans, and return their number and length."""
    block = index_kernels.WIDE_BLOCK.value
    span = block * max(-(-count // (block * most)), 1)
    return -(-count // span), span


def _count(kernel: Kernel, ids: torch.Tensor, option: int) -> GpuArray:
    """Run a counting kernel over contiguous ids, and return the count for each span."""
    blocks, span = _spans(ids.numel(), _MOST_READ)
    counts = ids.new_empty(blocks)
    kernel.launch(ids.device, blocks, ids.numel(), span, ids, option, counts)
    return GpuArray(counts)


def outside(ids: GpuArray, limit: int) -> GpuArray:
    """Count the ids that are out of range, span by span, without waiting for the device."""
    return _count(index_kernels.count_outside, ids.tensor, min(limit, 2**63 - 1))


def descents(ids: GpuArray, strict: bool) -> GpuArray:
    """Count the ids that are out of order, span by span, without waiting for the device."""
    return _count(index_kernels.count_descents, ids.tensor, int(strict))


def _key_type(limit: int) -> torch.dtype:
    """Return the narrowest type that holds sort keys up to `limit`."""
    return torch.int32 if limit < 2**31 else torch.int64


def _arange(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.arange(count, device=like.device)


def _counts_before(flags: torch.Tensor) -> torch.Tensor:
    """Return how many flags are set before each position, followed by their total."""
    return torch.cat([flags.new_zeros(1), flags.cumsum(0)])


def sort_into_segments(
    ids: GpuArray, limit: int, labels: GpuArray | int = 1, end: host.Promise | None = None
) -> tuple[GpuArray, GpuArray, GpuArray]:
    """Sort, and wait for the number of segments."""
    return queue_sort(ids, limit, labels, end)()


def queue_sort(
    ids: GpuArray, limit: int, labels: GpuArray | int, end: host.Promise | None
) -> Callable[[], tuple[GpuArray, GpuArray, GpuArray]]:
    """Sort with PyTorch, and find the segments with two kernels."""
    keys, count = ids.tensor, len(ids)
    if not count:
        nothing = keys.new_empty(0, dtype=torch.int64)
        return lambda: (GpuArray(nothing), GpuArray(nothing.new_zeros(1)), GpuArray(nothing + 0))
    if end is not None:  # the entries from there on become one last segment
        keys = torch.where(_arange(keys, count) < end.tensor, keys, limit)
    keys, order = keys.to(_key_type(limit)).sort(stable=True)
    blocks, span = _spans(count, index_kernels.MOST_SPANS.value)
    counts, distinct, starts = (order.new_empty(n) for n in (blocks, count, count + 1))
    # Both kernels are queued before the wait, so the results have room for all ids being distinct.
    index_kernels.count_segments.launch(keys.device, blocks, count, span, keys, counts)
    given = None if isinstance(labels, int) else labels.tensor
    index_kernels.unpack.launch(
        keys.device, blocks, count, span, keys, counts, distinct, starts, order, given
    )
    boundaries = host.Promise(counts)

    def finish() -> tuple[GpuArray, GpuArray, GpuArray]:
        kept = count if end is None else operator.index(end)
        segments, used = operator.index(boundaries) + (kept == count), order[:kept]
        if isinstance(labels, int) and labels > 1:
            used = used // labels
        return GpuArray(distinct[:segments]), GpuArray(starts[: segments + 1]), GpuArray(used)

    return finish


def compact(mask: GpuArray) -> tuple[GpuArray, host.Promise]:
    """Find where `mask` is set. The positions are padded, since their count would be a wait."""
    flags = mask.tensor
    places = torch.where(flags, _arange(flags, len(flags)), len(flags))
    return GpuArray(places.sort()[0]), host.Promise(flags.sum())


def places_of_rows(ids: GpuArray | int, count: int, height: int) -> GpuArray:
    """Scatter the positions with PyTorch."""
    assert isinstance(ids, GpuArray)
    places = ids.tensor.new_full((height,), -1)
    return GpuArray(places.index_copy_(0, ids.tensor, _arange(places, count)))


def outdated(stamps: GpuArray, ids: GpuArray, now: int) -> tuple[GpuArray, GpuArray]:
    """Return all of `ids`, since leaving some out would mean waiting for their number."""
    host.fetch_waiting()
    return ids, GpuArray(stamps.tensor[ids.tensor].long())


def merge_rows(
    indices: Sequence[GpuArray], data: Sequence[GpuArray], limit: int
) -> tuple[GpuArray, GpuArray, tuple[Sequence[GpuArray], GpuArray]]:
    """Merge by sorting all the ids together, each labelled with the address of its row."""
    rows = [x.contiguous() for x in data]
    *firsts, count = accumulate((len(x) for x in indices), initial=0)
    sources = [*firsts, *(x.tensor.data_ptr() for x in (*indices, *rows))]
    table = host.from_host(np.array(sources, np.int64), rows[0].device)
    keys, addresses = table.new_empty(count, dtype=_key_type(limit)), table.new_empty(count)
    row_bytes = math.prod(data[0].shape[1:]) * data[0].dtype.itemsize
    _launch_for_each_entry(
        index_kernels.concatenate, table, count, table, len(rows), row_bytes, keys, addresses
    )
    distinct, starts, labels = sort_into_segments(GpuArray(keys), limit, GpuArray(addresses))
    return distinct, starts, (rows, labels)


def segment_ids(starts: GpuArray, count: int) -> GpuArray:
    """Find each entry's segment by a binary search in `starts`."""
    out = starts.tensor.new_empty(count)
    _launch_for_each_entry(
        index_kernels.segment_ids, out, count, starts.tensor, len(starts) - 1, out
    )
    return GpuArray(out)


def _search(
    ids: GpuArray, id_starts: GpuArray | None, among: GpuArray, starts: GpuArray | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return where each id belongs in the sorted `among`, and 1 or 0 for whether it is there."""
    places, found = (ids.tensor.new_empty(len(ids)) for _ in range(2))
    segments: tuple[torch.Tensor | None, ...] = None, None
    if id_starts is not None and starts is not None:
        segments = segment_ids(id_starts, len(ids)).tensor, starts.tensor
    args = ids.tensor, among.tensor, len(among), *segments, places, found
    _launch_for_each_entry(index_kernels.search, places, len(ids), *args)
    return places, found


def find(
    ids: GpuArray, id_starts: GpuArray | None, among: GpuArray, starts: GpuArray | None
) -> GpuArray:
    """Find each id by a binary search."""
    places, found = _search(ids, id_starts, among, starts)
    return GpuArray(torch.where(found > 0, places, -1))


def merge(
    a: GpuArray, a_starts: GpuArray | None, b: GpuArray, b_starts: GpuArray | None, union: bool
) -> tuple[GpuArray, GpuArray | None, GpuArray, GpuArray]:
    """Merge by binary searches of one array's ids in the other, then wait for the result's size."""
    a_in_b, shared = _search(a, a_starts, b, b_starts)
    if not union:
        in_a = shared.nonzero()[:, 0].contiguous()
        starts = None if a_starts is None else GpuArray(_counts_before(shared)[a_starts.tensor])
        return GpuArray(a.tensor[in_a]), starts, GpuArray(in_a), GpuArray(a_in_b[in_a])
    b_in_a, shared = _search(b, b_starts, a, a_starts)
    added = _counts_before(1 - shared)
    count = len(a) + operator.index(host.Promise(added[-1]))
    out, in_a, in_b = (added.new_full((count,), -1) for _ in range(3))
    for ids, places, source in (
        (a, _arange(out, len(a)) + added[a_in_b], in_a),
        (b, b_in_a + added[:-1], in_b),
    ):
        out[places], source[places] = ids.tensor, _arange(out, len(ids))
    starts = None
    if a_starts is not None and b_starts is not None:
        starts = GpuArray(a_starts.tensor + added[b_starts.tensor])
    return GpuArray(out), starts, GpuArray(in_a), GpuArray(in_b)
