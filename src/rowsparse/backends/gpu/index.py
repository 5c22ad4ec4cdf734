"""Grouping, merging and searching of ids, as `backends.cpu.index` specifies them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import index
from typing import Any

import numpy as np
import torch

from rowsparse.backends.gpu import host, index_kernels
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.kernel import Kernel

_MOST_READ = 128  # counts that the host adds up for one check


def _launch_for_each_entry(kernel: Kernel, like: torch.Tensor, count: int, *args: Any) -> None:
    kernel.launch(like.device, -(-count // index_kernels.BLOCK.value), count, *args)


def _spans(count: int, most: int) -> tuple[int, int]:
    """Divide `count` entries into at most `most` spans, and return their number and length."""
    span = index_kernels.WIDE_BLOCK.value * max(
        -(-count // (index_kernels.WIDE_BLOCK.value * most)), 1
    )
    return -(-count // span), span


def _count(kernel: Kernel, ids: torch.Tensor, option: int) -> GpuArray:
    """Run a counting kernel over contiguous ids, and return the count for each span."""
    blocks, span = _spans(ids.numel(), _MOST_READ)
    counts = ids.new_empty(blocks)
    kernel.launch(ids.device, blocks, ids.numel(), span, ids, option, counts)
    return GpuArray(counts)


def outside(ids: GpuArray, limit: int) -> GpuArray:
    return _count(index_kernels.count_outside, ids.tensor, min(limit, 2**63 - 1))


def descents(ids: GpuArray, strict: bool) -> GpuArray:
    return _count(index_kernels.count_descents, ids.tensor, int(strict))


def _key_type(limit: int) -> torch.dtype:
    return torch.int32 if limit < 2**31 else torch.int64


def _numbers(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.arange(count, device=like.device)


def _before(flags: torch.Tensor) -> torch.Tensor:
    """How many flags are set before each place, and then in all."""
    return torch.cat([flags.new_zeros(1), flags.cumsum(0)])


def sort_into_segments(ids: GpuArray, limit: int, labels: Any = None, end: Any = None) -> Any:
    keys, count = ids.tensor, len(ids)
    if not count:
        nothing = keys.new_empty(0, dtype=torch.int64)
        return GpuArray(nothing), GpuArray(nothing.new_zeros(1)), GpuArray(nothing.clone())
    if end is not None:  # the entries from there on become one last run
        keys = torch.where(_numbers(keys, count) < end.tensor, keys, limit)
    keys, order = keys.to(_key_type(limit)).sort(stable=True)
    blocks, span = _spans(count, index_kernels.MOST_SPANS.value)
    counts, distinct, starts = (order.new_empty(n) for n in (blocks, count, count + 1))
    # Both kernels are queued before the wait, so the results have room for all ids being distinct.
    index_kernels.count_segments.launch(keys.device, blocks, count, span, keys, counts)
    given = None if labels is None else labels.tensor
    index_kernels.unpack.launch(
        keys.device, blocks, count, span, keys, counts, distinct, starts, order, given
    )
    segments, kept = index(host.Promise(counts)) + 1, count if end is None else index(end)
    if kept < count:
        segments, order = segments - 1, order[:kept]
    return GpuArray(distinct[:segments]), GpuArray(starts[: segments + 1]), GpuArray(order)


def compact(mask: GpuArray) -> tuple[GpuArray, Any]:
    flags = mask.tensor
    places = torch.where(flags, _numbers(flags, len(flags)), len(flags))
    return GpuArray(places.sort()[0]), host.Promise(flags.sum())


def stamp(stamps: GpuArray, ids: GpuArray, now: int) -> tuple[GpuArray, GpuArray]:
    """Here the ids must be distinct, and all are returned: a count would be a wait."""
    host.fetch_waiting()
    before = stamps.tensor[ids.tensor].long()
    stamps.tensor.index_fill_(0, ids.tensor, now)
    return ids, GpuArray(before)


def merge_rows(indices: Sequence[GpuArray], data: Sequence[GpuArray], limit: int) -> Any:
    rows = [x.tensor.contiguous() for x in data]
    *firsts, count = accumulate((len(x) for x in indices), initial=0)
    sources = [*firsts, *(x.tensor.data_ptr() for x in indices), *(x.data_ptr() for x in rows)]
    table = host.from_host(np.array(sources, np.int64), rows[0].device)
    keys, addresses = table.new_empty(count, dtype=_key_type(limit)), table.new_empty(count)
    row_bytes = math.prod(data[0].shape[1:]) * data[0].dtype.itemsize
    _launch_for_each_entry(
        index_kernels.concatenate, table, count, table, len(rows), row_bytes, keys, addresses
    )
    distinct, starts, labels = sort_into_segments(GpuArray(keys), limit, GpuArray(addresses))
    return distinct, starts, (rows, labels)


def segment_ids(starts: GpuArray, count: int) -> GpuArray:
    out = starts.tensor.new_empty(count)
    _launch_for_each_entry(
        index_kernels.segment_ids, out, count, starts.tensor, len(starts) - 1, out
    )
    return GpuArray(out)


def _search(ids: GpuArray, id_starts: Any, among: GpuArray, starts: Any) -> Any:
    places, found = (ids.tensor.new_empty(len(ids)) for _ in range(2))
    groups = (
        [None] * 2 if starts is None else [segment_ids(id_starts, len(ids)).tensor, starts.tensor]
    )
    _launch_for_each_entry(
        index_kernels.search,
        places,
        len(ids),
        ids.tensor,
        among.tensor,
        len(among),
        *groups,
        places,
        found,
    )
    return places, found


def find(ids: GpuArray, id_starts: Any, among: GpuArray, starts: Any) -> GpuArray:
    places, found = _search(ids, id_starts, among, starts)
    return GpuArray(torch.where(found > 0, places, -1))


def merge(a: GpuArray, a_starts: Any, b: GpuArray, b_starts: Any, union: bool) -> Any:
    a_in_b, shared = _search(a, a_starts, b, b_starts)
    if not union:
        in_a = shared.nonzero()[:, 0].contiguous()
        starts = None if a_starts is None else GpuArray(_before(shared)[a_starts.tensor])
        return GpuArray(a.tensor[in_a]), starts, GpuArray(in_a), GpuArray(a_in_b[in_a])
    b_in_a, shared = _search(b, b_starts, a, a_starts)
    added = _before(1 - shared)
    count = len(a) + index(host.Promise(added[-1]))
    out, in_a, in_b = (added.new_full((count,), -1) for _ in range(3))
    for ids, places, source in (
        (a, _numbers(out, len(a)) + added[a_in_b], in_a),
        (b, b_in_a + added[:-1], in_b),
    ):
        out[places], source[places] = ids.tensor, _numbers(out, len(ids))
    starts = None if a_starts is None else GpuArray(a_starts.tensor + added[b_starts.tensor])
    return GpuArray(out), starts, GpuArray(in_a), GpuArray(in_b)
