"""Grouping, merging and searching of ids, as `backends.cpu.index` specifies them."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch

from rowsparse.backends.gpu import host, walks
from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.launch import start


def _walk(kernel: Any, like: torch.Tensor, count: int, *args: Any) -> None:
    start(kernel, like.device, -(-count // walks.BLOCK.value), count, *args)


def _numbers(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.arange(count, device=like.device)


def _before(flags: torch.Tensor) -> torch.Tensor:
    """How many flags are set before each place, and then in all."""
    return torch.cat([flags.new_zeros(1), flags.cumsum(0)])


def group(ids: GpuArray, limit: int, labels: Any = None, end: Any = None) -> Any:
    keys, count = ids.tensor, len(ids)
    if not count:
        return ids.copy(), GpuArray(keys.new_zeros(1)), ids.copy()
    if end is not None:  # the entries from there on become one last run
        keys = torch.where(_numbers(keys, count) < end.tensor, keys, limit)
    keys, order = (keys.int() if limit < 2**31 else keys).sort(stable=True)
    ranks = _before((keys[1:] != keys[:-1]).long())
    changes = host.Promise(ranks[-1])
    runs, kept = index(changes) + 1, count if end is None else index(end)
    distinct, starts = order.new_empty(runs), order.new_zeros(runs + 1)
    _walk(walks.unpack, keys, count, keys, ranks, distinct, starts)
    runs, places = runs - (kept < count), GpuArray(order[:kept])
    return (
        GpuArray(distinct[:runs]),
        GpuArray(starts[: runs + 1]),
        places if labels is None else labels[places],
    )


def keep(mask: GpuArray) -> tuple[GpuArray, Any]:
    flags = mask.tensor
    places = torch.where(flags, _numbers(flags, len(flags)), len(flags))
    return GpuArray(places.sort()[0]), host.Promise(flags.sum())


def stamp(stamps: GpuArray, ids: GpuArray, now: int) -> tuple[GpuArray, GpuArray]:
    """Here the ids must be distinct, and all are returned: a count would be a wait."""
    host.settle()
    before = stamps.tensor[ids.tensor].long()
    stamps.tensor.index_fill_(0, ids.tensor, now)
    return ids, GpuArray(before)


def merge_rows(indices: Sequence[GpuArray], data: Sequence[GpuArray], limit: int) -> Any:
    rows = [x.tensor.contiguous() for x in data]
    size = max(x[:1].nbytes for x in rows)
    places = torch.cat([_numbers(x, len(x)) * size + x.data_ptr() for x in rows])
    ids = GpuArray(torch.cat([x.tensor for x in indices]))
    distinct, starts, labels = group(ids, limit, GpuArray(places))
    return distinct, starts, (rows, labels)


def owners(starts: GpuArray, count: int) -> GpuArray:
    out = starts.tensor.new_empty(count)
    _walk(walks.owners, out, count, starts.tensor, len(starts) - 1, out)
    return GpuArray(out)


def _search(ids: GpuArray, id_starts: Any, among: GpuArray, starts: Any) -> Any:
    places, found = (ids.tensor.new_empty(len(ids)) for _ in range(2))
    groups = [None] * 2 if starts is None else [owners(id_starts, len(ids)).tensor, starts.tensor]
    _walk(
        walks.search, places, len(ids), ids.tensor, among.tensor, len(among), *groups, places, found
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
