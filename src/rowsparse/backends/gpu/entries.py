"""The functions of `Backend` on a GPU that pick, join and sort the entries of CSR matrices.

They are made of PyTorch's operators and the searches of `index.py`.
"""

from collections.abc import Sequence

import torch

from rowsparse.backends.gpu.array import GpuArray
from rowsparse.backends.gpu.index import find, segment_ids
from rowsparse.backends.protocol import Compressed


def _arange(like: GpuArray, count: int) -> GpuArray:
    return GpuArray(torch.arange(count, device=like.device))


def _positions(mask: GpuArray) -> GpuArray:
    return GpuArray(mask.tensor.nonzero()[:, 0].contiguous())


def _kept(matrix: Compressed[GpuArray], mask: GpuArray) -> Compressed[GpuArray]:
    """Return the entries at which `mask` is set."""
    starts, ids, values = matrix
    kept = _positions(mask)
    return kept.searchsorted(starts), ids[kept], values[kept]


def _entries_of(starts: GpuArray, rows: GpuArray) -> tuple[GpuArray, GpuArray]:
    """Return the starts that `rows` have on their own, and the positions of their entries."""
    firsts, out = starts[rows], GpuArray(starts.tensor.new_zeros(len(rows) + 1))
    out[1:] = GpuArray((starts[rows + 1] - firsts).tensor.cumsum(0))
    count = int(out[-1])
    return out, _arange(out, count) + (firsts - out[:-1])[segment_ids(out, count)]


def concatenate(
    parts: Sequence[GpuArray], axis: int = 0, shifts: Sequence[int] | None = None
) -> GpuArray:
    """Join the arrays with PyTorch."""
    if shifts:
        parts = [x + n if n else x for x, n in zip(parts, shifts, strict=True)]
    return GpuArray(torch.cat([x.tensor for x in parts], axis).contiguous())


def slice_segments(
    matrix: Compressed[GpuArray], rows: GpuArray | None, low: int, high: int | None
) -> Compressed[GpuArray]:
    """Gather whole rows, and then drop the entries that are out of range."""
    starts, ids, values = matrix
    if rows is not None:
        starts, entries = _entries_of(starts, rows)
        ids, values = ids[entries], values[entries]
    wanted = ids >= low if high is None else (ids >= low) & (ids < high)
    return _kept((starts, ids - low, values), wanted)


def filter_segments(
    matrix: Compressed[GpuArray], wanted: GpuArray, limit: int
) -> Compressed[GpuArray]:
    """Search for each id among those that are wanted."""
    starts, ids, values = matrix
    ranks = find(ids, None, wanted, None)
    return _kept((starts, ranks, values), ranks >= 0)


def join_segments(
    matrices: Sequence[Compressed[GpuArray]], shifts: Sequence[int]
) -> Compressed[GpuArray]:
    """Put all entries end to end, and sort them stably by row."""
    rows = torch.cat([segment_ids(starts, len(ids)).tensor for starts, ids, _ in matrices])
    starts, ids, values = zip(*matrices, strict=True)
    order, total = GpuArray(rows.argsort(stable=True)), sum(starts[1:], starts[0] + 0)
    return total, concatenate(ids, 0, shifts)[order], concatenate(values)[order]


def find_entries(starts: GpuArray, ids: GpuArray, rows: GpuArray, wanted: GpuArray) -> GpuArray:
    """Halve the range of every row at once, as often as the longest one needs."""
    low, high, keys = starts[rows].tensor, starts[rows + 1].tensor, wanted.tensor
    if not len(ids) or not len(rows):
        return GpuArray(torch.full_like(low, -1))
    end, last = high, len(ids) - 1
    for _ in range(int(GpuArray((high - low).max())).bit_length()):
        middle = (low + high) // 2
        is_below = (low < high) & (ids.tensor[middle.clamp(max=last)] < keys)
        low, high = torch.where(is_below, middle + 1, low), torch.where(is_below, high, middle)
    return GpuArray(torch.where((low < end) & (ids.tensor[low.clamp(max=last)] == keys), low, -1))


def sort_within_segments(
    matrix: Compressed[GpuArray], limit: int
) -> tuple[Compressed[GpuArray], GpuArray | None]:
    """Sort all entries stably by id, and then by row."""
    starts, ids, values = matrix
    order = ids.tensor.argsort(stable=True)
    by_row = GpuArray(order[segment_ids(starts, len(ids)).tensor[order].argsort(stable=True)])
    ids, begins_run = ids[by_row], GpuArray(order.new_ones(len(ids) + 1, dtype=torch.bool))
    begins_run[1:-1] = ids[1:] != ids[:-1]
    begins_run[starts] = True
    runs = _positions(begins_run)
    out = runs.searchsorted(starts), ids[runs[:-1]], values[by_row]
    return out, runs if len(runs) <= len(ids) else None
