"""The sum of row-sparse arrays over the ranks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rowsparse.arrays.base import Array
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ROW_SPARSE
from rowsparse.dtypes import FLOATS, compute_type
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.tracing import untraced
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.ops.add_n import add_n
from rowsparse.ops.arithmetic import divide
from rowsparse.ops.storage import asarray, with_type
from rowsparse.torch.distributed.exchange import all_gather_counts, all_to_all_rows
from rowsparse.torch.interop.views import tensor_of, view_of

_MOST_DIRECT = 3  # ranks; with more, it pays to sum each row on one of them first


def _parts(ids: Array, data: Array, counts: Sequence[int], shape: Any) -> list[Array]:
    bounds = pairwise([0, *accumulate(counts)])
    return [RowSparseArray(data[a:b], ids[a:b], shape) for a, b in bounds]


def _from_everyone(x: Array, counts: Sequence[int], group: Any) -> list[Array]:
    """Each rank's array. gloo has no uneven all-gather, so each rank sends a copy to each other."""
    me, size = dist.get_rank(group), len(counts)
    sent, received = (
        [n * (k != me) for k, n in enumerate(ns)] for ns in ([counts[me]] * size, counts)
    )
    copies = [
        part if size == 2 else view_of(torch.cat([tensor_of(part)] * size)[len(part) :])
        for part in (x._pattern.indices, x._data)
    ]
    ids, data = (all_to_all_rows(part, sent, received, group) for part in copies)
    parts = _parts(ids, data, received, x.shape)
    return [*parts[:me], x, *parts[me + 1 :]]


def _from_owners(x: Array, size: int, group: Any) -> list[Array]:
    """Each rank's rows among those that this one sums."""
    ids = x._pattern.indices
    chosen = [np.flatnonzero(ids % size == k) for k in range(size)]
    order, sent = view_of(torch.cat(list(map(tensor_of, chosen)))), list(map(len, chosen))
    received = [row[dist.get_rank(group)] for row in all_gather_counts(sent, "rows", group)]
    ids, data = (
        all_to_all_rows(gather(rows_at(p, order)), sent, received, group) for p in (ids, x._data)
    )
    return _parts(ids, data, received, x.shape)


def _total(parts: list[Array], average: bool) -> Array:
    """In the ranks' order, so that all get the same bits."""
    if not average:
        return add_n(parts)
    total = add_n([with_type(x, compute_type(x.dtype)) for x in parts])
    return with_type(divide(total, len(parts), out=total), parts[0].dtype)


def reduce_rows(x: Array, counts: Sequence[int], group: Any, average: bool) -> Array:
    """For ranks that have agreed on the shape and type, and told each other their `counts`."""
    if len(counts) <= _MOST_DIRECT:
        return _total(_from_everyone(x, counts, group), average)
    owned = _total(_from_owners(x, len(counts), group), average)
    counts = [n for (n,) in all_gather_counts([len(owned._data)], "sums", group)]
    return add_n(_from_everyone(owned, counts, group))


@public
def all_reduce(x: Any, group: Any = None, average: bool = False) -> Array:
    """The sum, or mean, of each rank's row-sparse array or sparse tensor, as a new one.

    Every rank gets the same bits. Traffic follows the stored rows, and a rank may have none.
    """
    try:
        x = untraced(array_operand(x, "x"))
        if type_of(x).stype == "dense":
            raise TypeError("x is dense; use torch.distributed.all_reduce")
        if average and x.dtype not in FLOATS:
            raise TypeError(f"average=True needs a floating-point type, not {x.dtype}")
        x = asarray(x, ROW_SPARSE)
    except (TypeError, ValueError, IndexError):
        all_gather_counts([0], None, group, failed=True)
        raise
    subject = f"{x.dtype} of shape {x.shape} with average={bool(average)}"
    return reduce_rows(
        x, [n for (n,) in all_gather_counts([len(x._data)], subject, group)], group, average
    )
