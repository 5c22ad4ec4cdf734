"""The index functions of `Backend` on a GPU, which check, sort, merge and search ids."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch

from rowsparse.backends.gpu import host, index_kernels
from rowsparse.backends.gpu.array import GpuArray, ShortSegments
from rowsparse.backends.gpu.kernel import Kernel

_MOST_READ = 128  # counts that the host adds up for one check
# Up to this many ids, comparing every pair takes an H100 less time than PyTorch's sort (32 against
# 53 microseconds at the limit), and is one launch where that has five or more.
_MOST_COUNTED = 8192


def _launch_for_each_entry(
    kernel: Kernel, like: torch.Tensor, count: int, *args: torch.Tensor | int
) -> None:
    """Queue `kernel(count, *args)` on the device of `like`, with thread blocks for every entry."""
    kernel.launch(like.device, -(-count // index_kernels.BLOCK.value), count, *args)


def _spans(count: int, most: int, shortest: int = 1) -> tuple[int, int]:
    """Divide `count` entries into at most `most` spans, and return their number and length."""
    block = index_kernels.WIDE_BLOCK.value
    span = block * max(-(-count // (block * most)), -(-shortest // block))
    return -(-count // span), span


def count_faults(
    kernel: Kernel, count: int, checked: torch.Tensor, *args: torch.Tensor | int
) -> torch.Tensor:
    """Queue a kernel that checks `count` entries, and return the count of faults for each span."""
    blocks, span = _spans(count, _MOST_READ)
    faults = checked.new_empty(blocks)
    kernel.launch(checked.device, blocks, count, span, checked, *args, faults)
    return faults


def outside(ids: GpuArray, limit: int) -> GpuArray:
    """Count the ids that are out of range, span by span, without waiting for the device."""
    limit = min(limit, 2**63 - 1)
    return GpuArray(count_faults(index_kernels.count_outside, ids.size, ids.tensor, limit))


def descents(ids: GpuArray, strict: bool) -> GpuArray:
    """Count the ids that are out of order, span by span, without waiting for the device."""
    return GpuArray(count_faults(index_kernels.count_descents, ids.size, ids.tensor, int(strict)))


def _key_type(count: int, limit: int) -> torch.dtype:
    """Return the type in which `count` keys up to `limit` are sorted."""
    return torch.int32 if limit < 2**31 and count > _MOST_COUNTED else torch.int64


def _sorted(ids: torch.Tensor, count: int, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ids in stable order as keys of `_key_type`, and the former position of each."""
    if count > _MOST_COUNTED:
        return ids.to(_key_type(count, limit)).sort(stable=True)
    keys, order = ids.new_empty(count), ids.new_empty(count)
    blocks = -(-count // index_kernels.RANKED.value)
    index_kernels.sort_by_counting.launch(ids.device, blocks, count, ids, keys, order)
    return keys, order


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
    """Sort, and find the segments with at most two more launches."""
    keys, count = ids.tensor, len(ids)
    if not count:
        nothing = keys.new_empty(0, dtype=torch.int64)
        return lambda: (GpuArray(nothing), GpuArray(nothing.new_zeros(1)), GpuArray(nothing + 0))
    if end is not None:  # the entries from there on become one last segment
        keys = torch.where(_arange(keys, count) < end.tensor, keys, limit)
    keys, order = _sorted(keys, count, limit)
    blocks, span = _spans(count, index_kernels.MOST_SPANS.value, _MOST_COUNTED)
    # Both kernels are queued before the wait, so the results have room for all ids being distinct.
    counts, distinct, starts = map(order.new_empty, (blocks, count, count + 1))
    device, args = keys.device, (count, span, keys, int(keys.dtype is torch.int32), counts)
    index_kernels.count_segments.launch(device, blocks - 1, *args)
    labelling = (labels, order) if isinstance(labels, int) else (0, labels.tensor)
    index_kernels.unpack.launch(device, blocks, *args, distinct, starts, order, *labelling)
    total = host.Promise(counts)

    def finish() -> tuple[GpuArray, GpuArray, GpuArray]:
        kept = count if end is None else operator.index(end)
        segments = operator.index(total) - (kept < count)
        used = order if kept == count else order[:kept]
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
    out = ids.tensor.new_empty(count := len(ids))
    _launch_for_each_entry(index_kernels.gather_int32, out, count, stamps.tensor, ids.tensor, out)
    return ids, GpuArray(out)


def merge_rows(
    indices: Sequence[GpuArray], data: Sequence[GpuArray], limit: int
) -> tuple[GpuArray, GpuArray, tuple[Sequence[GpuArray], GpuArray]]:
    """Merge by sorting all the ids together, each labelled with the address of its row."""
    rows = [x.contiguous() for x in data]
    *firsts, count = accumulate((len(x) for x in indices), initial=0)
    sources = [*firsts, *(x.tensor.data_ptr() for x in (*indices, *rows))]
    table = host.from_host(np.array(sources, np.int64), rows[0].device)
    keys, addresses = table.new_empty(count, dtype=_key_type(count, limit)), table.new_empty(count)
    row_bytes = math.prod(data[0].shape[1:]) * data[0].dtype.itemsize
    args = table, len(rows), row_bytes, keys, int(keys.dtype is torch.int32), addresses
    _launch_for_each_entry(index_kernels.concatenate, table, count, *args)
    distinct, starts, labels = sort_into_segments(GpuArray(keys), limit, GpuArray(addresses))
    return distinct, ShortSegments(starts.tensor, len(rows)), (rows, labels)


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
    segments = 0, places, places
    if id_starts is not None and starts is not None:
        segments = 1, segment_ids(id_starts, len(ids)).tensor, starts.tensor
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
