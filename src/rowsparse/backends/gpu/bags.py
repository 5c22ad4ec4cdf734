"""`Backend.collect_bags` on a GPU, which is one launch for the ids and one for any offsets."""

import operator
from collections.abc import Callable
from typing import NoReturn, cast

import torch

from rowsparse.backends.bags import BagLayout, Entries
from rowsparse.backends.gpu import host, index
from rowsparse.backends.gpu.array import GpuArray, ShortSegments
from rowsparse.backends.gpu.index_kernels import collect_ids, collect_offsets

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
    ids, tables, end = given.tensor, len(layout.tables), None
    chosen = _on_device(layout, ids.device), tables, layout.batch_tables, examples
    bags, length, size = examples * tables, 0, n
    if offsets is None or not len(offsets):
        length = n // (examples * layout.batch_tables or 1)
        if bags and length != 1 and not layout.pools:
            refuse()
        size = bags * length
        bounds = starts = ids.new_empty(bags + 1) if size else ids.new_zeros(bags + 1)
    else:
        bounds, starts = offsets.tensor, ids.new_empty(bags + 1)
        count, sizes = examples * layout.batch_tables + 1, (len(offsets), n)
        options = int(layout.pools), int(layout.allows_unused)
        faults = index.count_faults(
            collect_offsets, count, bounds, *sizes, *chosen, *options, starts
        )
        host.Promise(faults, refuse)
        if layout.batch_tables > 1:
            starts = starts.cumsum(0)
        if not layout.pools:
            size = min(bags, n)
        elif tables < layout.batch_tables or (layout.allows_unused and len(offsets) == count):
            end = host.Promise(starts[-1:])
            if size > _MOST_PADDED and layout.batch_tables > 1:
                size, end = operator.index(end), None
    with_origins = with_origins and layout.batch_tables > 1
    out = ids.new_empty(size)
    origins = ids.new_empty((2, size)) if with_origins else out
    args = ids, n, *chosen, length, bounds, starts, out, int(with_origins), origins
    host.Promise(index.count_faults(collect_ids, size, *args), refuse)
    length = length if layout.pools else 1
    return Entries(
        GpuArray(out),
        ShortSegments(starts, length) if length else GpuArray(starts),
        length,
        end,
        GpuArray(origins[0]) if with_origins else None,
        GpuArray(origins[1]) if with_origins else None,
    )


def _on_device(layout: BagLayout, device: torch.device) -> torch.Tensor:
    """Return `layout.tables` on a device, to which it is uploaded only once."""
    if device not in layout.on_device:
        layout.on_device[device] = GpuArray(host.from_host(layout.tables, device))
    return cast(GpuArray, layout.on_device[device]).tensor
