"""The CPU backend, which works on NumPy arrays.

This module implements `rowsparse.backends.protocol.Backend`, where its functions are specified.
"""

from rowsparse.backends.cpu.batch import together
from rowsparse.backends.cpu.checks import deferred_checks, descents, outside, promise, refuse_if
from rowsparse.backends.cpu.entries import (
    concatenate,
    filter_segments,
    find_entries,
    join_segments,
    slice_segments,
    sort_within_segments,
)
from rowsparse.backends.cpu.index import (
    arange,
    collect_bags,
    compact,
    find,
    merge,
    merge_rows,
    outdated,
    places_of_rows,
    queue_sort,
    segment_ids,
    sort_into_segments,
)
from rowsparse.backends.cpu.launch import block_rows, compiled, run
from rowsparse.backends.cpu.layouts import (
    compress_segments,
    expand_segments,
    segment_starts,
    take,
    transpose_segments,
)
from rowsparse.backends.cpu.memory import (
    address,
    as_native,
    device,
    empty,
    from_host,
    pieces,
    zeros,
)
from rowsparse.backends.cpu.threads import overlap

__all__ = [
    "address",
    "arange",
    "as_native",
    "block_rows",
    "collect_bags",
    "compact",
    "compiled",
    "compress_segments",
    "concatenate",
    "deferred_checks",
    "descents",
    "device",
    "empty",
    "expand_segments",
    "filter_segments",
    "find",
    "find_entries",
    "from_host",
    "join_segments",
    "merge",
    "merge_rows",
    "outdated",
    "outside",
    "overlap",
    "pieces",
    "places_of_rows",
    "promise",
    "queue_sort",
    "refuse_if",
    "run",
    "segment_ids",
    "segment_starts",
    "slice_segments",
    "sort_into_segments",
    "sort_within_segments",
    "take",
    "together",
    "transpose_segments",
    "zeros",
]
