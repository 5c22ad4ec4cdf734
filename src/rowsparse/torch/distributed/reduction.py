"""Sums row-sparse arrays over the ranks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist

from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ROW_SPARSE, Shape
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOATS, compute_type
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.tracing import untraced
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.ops.add_n import add_n
from rowsparse.ops.arithmetic import divide
from rowsparse.ops.storage import asarray, with_type
from rowsparse.torch.ranks.collectives import Group
from rowsparse.torch.ranks.exchange import all_gather_counts, all_to_all_rows
from rowsparse.torch.views import current_device, tensor_of, view_of

# Up to this many ranks send their rows to all. With more, it pays to sum each row on one first.
_MAX_DIRECT_RANKS = 3


def _split_by_rank(
    ids: DenseArray, data: DenseArray, counts: Sequence[int], shape: Shape
) -> list[RowSparseArray]:
    """Return a row-sparse array for each rank, made of the next `counts[rank]` ids and rows."""
    bounds = pairwise([0, *accumulate(counts)])
    return [RowSparseArray(data[a:b], ids[a:b], shape) for a, b in bounds]


def _all_gather_rows(
    x: RowSparseArray, counts: Sequence[int], group: Group
) -> list[RowSparseArray]:
    """Return every rank's `x`, given the number of rows that each stores.

    gloo has no all-gather of uneven sizes, so each rank sends a copy to each of the others.
    """
    me, size = dist.get_rank(group), len(counts)
    sent, received = (
        [n * (k != me) for k, n in enumerate(ns)] for ns in ([counts[me]] * size, counts)
    )
    copies = [
        part if size == 2 else view_of(torch.cat([tensor_of(part)] * size)[len(part) :])
        for part in (x._pattern.indices, x._data)
    ]
    ids, data = (all_to_all_rows(part, sent, received, group) for part in copies)
    parts = _split_by_rank(ids, data, received, x.shape)
    return [*parts[:me], x, *parts[me + 1 :]]


def _scatter_by_id(x: RowSparseArray, size: int, group: Group) -> list[RowSparseArray]:
    """Send each row to rank `id % size`, and return what this rank gets from each rank."""
    ids = x._pattern.indices
    chosen = [np.flatnonzero(ids % size == k) for k in range(size)]
    order, sent = view_of(torch.cat(list(map(tensor_of, chosen)))), list(map(len, chosen))
    everyone = all_gather_counts(sent, "rows", group, current_device())
    received = [row[dist.get_rank(group)] for row in everyone]
    ids, data = (
        all_to_all_rows(gather(rows_at(p, order)), sent, received, group) for p in (ids, x._data)
    )
    return _split_by_rank(ids, data, received, x.shape)


def _sum_in_order(parts: list[RowSparseArray], average: bool) -> RowSparseArray:
    """Return the sum or mean of `parts`, added in rank order so that all get the same bits."""
    if not average:
        return add_n(parts)
    total = add_n([with_type(x, compute_type(x.dtype)) for x in parts])
    return with_type(divide(total, len(parts), out=total), parts[0].dtype)


def reduce_rows(
    x: RowSparseArray, counts: Sequence[int], group: Group, average: bool
) -> RowSparseArray:
    """Return the sum or mean of every rank's `x`.

    The ranks must have agreed on the shape and type already, and `counts` must hold the number of
    rows that each stores.
    """
    if len(counts) <= _MAX_DIRECT_RANKS:
        return _sum_in_order(_all_gather_rows(x, counts, group), average)
    owned = _sum_in_order(_scatter_by_id(x, len(counts), group), average)
    counts = [n for (n,) in all_gather_counts([len(owned._data)], "sums", group, current_device())]
    return add_n(_all_gather_rows(owned, counts, group))


@public
def all_reduce(x: ArrayLike, group: Group = None, average: bool = False) -> Result:
    """Return the sum or mean of a row-sparse array over the ranks, all of which must call this.

    Every rank gets the same bits. Traffic follows the stored rows, and a rank may have none.

    Args:
        x: This rank's row-sparse array or sparse tensor, which is not changed.
        group: The process group, or None for the default one.
        average: Whether to divide the sum by the number of ranks.

    Returns:
        A new row-sparse array on the union of the ranks' rows, or a COO tensor if `x` is a tensor.

    Raises:
        TypeError: If `x` is dense, or `average` is set and `x` has no floating-point type.
        ValueError: If the ranks differ in shape, type or `average`.
        RuntimeError: If another rank was given bad input.

    Example:
        On each of two ranks:

        >>> import torch.distributed as dist, rowsparse as rs, rowsparse.torch as rst
        >>> dist.init_process_group("gloo")  # doctest: +SKIP
        >>> mine = rs.RowSparseArray([1.0], [dist.get_rank()], 3)  # doctest: +SKIP
        >>> rst.distributed.all_reduce(mine).todense()  # doctest: +SKIP
        array([1., 1., 0.])
    """
    try:
        given = untraced(array_operand(x, "x"))
        if type_of(given).stype == "dense":
            raise TypeError("x is dense; use torch.distributed.all_reduce")
        if average and given.dtype not in FLOATS:
            raise TypeError(f"average=True needs a floating-point type, not {given.dtype}")
        rows: RowSparseArray = asarray(given, ROW_SPARSE)
    except (TypeError, ValueError, IndexError):
        device = current_device()
        if device.type not in dist.get_backend_config(group):  # `x` may have had no device at all.
            device = torch.device("cuda")
        all_gather_counts([0], None, group, device)
        raise
    subject = f"{rows.dtype} of shape {rows.shape} with average={bool(average)}"
    counts = [n for (n,) in all_gather_counts([len(rows._data)], subject, group, current_device())]
    return reduce_rows(rows, counts, group, average)
