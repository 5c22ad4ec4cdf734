"""`Backend.collect_bags` on a GPU, with PyTorch's operators."""

import operator
from collections.abc import Callable
from typing import NoReturn, cast

import torch
import torch.nn.functional as F

from rowsparse.backends.bags import ANY_KEY, BagLayout, Entries
from rowsparse.backends.gpu import host, index
from rowsparse.backends.gpu.array import GpuArray

# Up to this many ids, sorting as many as the whole batch has is taken to cost less than a wait.
_MOST_PADDED = 1 << 18


def collect_bags(
    given: GpuArray | int,
    n: int,
    offsets: GpuArray | None,
    examples: int,
    layout: BagLayout,
    with_origins: bool,
    refuse: Callable[[], NoReturn],
) -> Entries:
    """Queue the checks. Only a long batch for several tables, with offsets, waits for them here."""
    assert isinstance(given, GpuArray)
    given, bags = given.ravel(), examples * layout.batch_tables
    length = n // bags if bags and offsets is None else 0
    if offsets is None or not len(offsets):
        starts = torch.arange(bags + 1, device=given.device) * length
        if bags and length != 1 and not layout.pools:
            refuse()
    else:
        starts = _checked_starts(offsets.tensor, bags, n, layout.allows_unused, refuse)
    if layout.batch_tables > 1:
        return _selected(given.tensor, starts, examples, offsets is not None, layout, refuse)
    _, height, shift = layout.tables[0].tolist()
    end = host.Promise(starts[-1]) if offsets is not None and layout.allows_unused else None
    if height != ANY_KEY:
        used = given.tensor
        if end is not None:
            used = torch.where(torch.arange(n, device=given.device) < starts[-1], used, 0)
        host.Promise(index.outside(GpuArray(used), height).tensor, refuse)
    if offsets is not None and not layout.pools:
        host.Promise((starts.diff() != 1).sum(), refuse)
    return Entries(given + shift, GpuArray(starts), length if layout.pools else 1, end, None, None)


def _checked_starts(
    offsets: torch.Tensor, bags: int, n: int, allows_unused: bool, refuse: Callable[[], NoReturn]
) -> torch.Tensor:
    """Return a copy of the offsets that includes the end of the last bag, and queue their check."""
    padded = F.pad(offsets, (0, 1), value=n)
    wrong = (padded[1:] < padded[:-1]).sum() + (padded[0] != 0)
    host.Promise(wrong if allows_unused else wrong + (padded[bags] != n), refuse)
    return padded[: bags + 1]


def _selected(
    given: torch.Tensor,
    starts: torch.Tensor,
    examples: int,
    is_ragged: bool,
    layout: BagLayout,
    refuse: Callable[[], NoReturn],
) -> Entries:
    """Return the entries of some tables from a batch that is for several."""
    if (device := given.device) not in layout.on_device:
        layout.on_device[device] = GpuArray(host.from_host(layout.tables, device))
    places, heights, shifts = cast(GpuArray, layout.on_device[device]).tensor.T
    count, example = len(places), torch.arange(examples, device=device)[:, None]
    bags = places * examples + example if is_ragged else example * layout.batch_tables + places
    firsts, lengths = starts[bags.view(-1)], starts.diff()[bags.view(-1)]
    new_starts = F.pad(lengths.cumsum(0), (1, 0))
    size, end = len(given) * count // layout.batch_tables, None
    if is_ragged and not layout.pools:
        size = min(len(lengths), len(given))
        host.Promise((lengths != 1).sum(), refuse)
    elif is_ragged and count < layout.batch_tables:
        size, end = len(given), host.Promise(new_starts[-1])
        if size > _MOST_PADDED:
            size, end = operator.index(end), None
    if size and not len(lengths):  # These ids are in no bag.
        refuse()
    bag_of = index.segment_ids(GpuArray(new_starts), size).tensor
    each = torch.arange(size, device=device)
    # The offsets may still be unchecked.
    positions = (each + (firsts - new_starts[:-1])[bag_of]).clamp(0, len(given) - 1)
    ids, tables = given[positions], bag_of % count
    limits = heights[tables]
    is_outside = (limits != ANY_KEY) & ((ids < 0) | (ids >= limits))
    host.Promise((is_outside & (each < new_starts[-1])).sum(), refuse)
    length = 1 if not layout.pools else 0 if is_ragged or not size else size // len(lengths)
    origins = GpuArray(tables), GpuArray(positions)
    return Entries(GpuArray(ids + shifts[tables]), GpuArray(new_starts), length, end, *origins)
