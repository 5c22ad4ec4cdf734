"""Joins arrays of one storage and element type along an axis, and adds up many sparse ones."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.kernels.entries import compressed, csr_of, summed_entries
from rowsparse.kernels.rows import SHARED_COPY, IndexedRows, copy_into
from rowsparse.kernels.segments import segment_sum
from rowsparse.program.program import ADDRESS


def join_dense(parts: Sequence[DenseArray], axis: int = 0) -> DenseArray:
    """Return dense arrays joined along `axis`."""
    if type(parts[0]) is np.ndarray and len(parts) * parts[0].nbytes < SHARED_COPY:
        return np.concatenate(parts, axis)  # type: ignore[arg-type]
    bounds, shape = [0, *accumulate(x.shape[axis] for x in parts)], parts[0].shape
    out = backend().empty((*shape[:axis], bounds[-1], *shape[axis + 1 :]), parts[0].dtype)
    for x, (first, stop) in zip(parts, pairwise(bounds), strict=True):
        copy_into(x, out[(*[slice(None)] * axis, slice(first, stop))])
    return out


def _shifted(parts: Sequence[DenseArray], sizes: Sequence[int]) -> DenseArray:
    """Join vectors of ids, adding to each the sum of the `sizes` of those before it."""
    return join_dense([x + n if n else x for x, n in zip(parts, _before(sizes), strict=True)])


def _before(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(sizes[:-1])]


def join_csr(matrices: Sequence[CSRArray], axis: int) -> CSRArray:
    """Return CSR matrices one below the other, or side by side if `axis` is 1."""
    parts = list(map(compressed, matrices))
    if axis:
        widths = [x.shape[1] for x in matrices]
        return csr_of(backend().join_segments(parts, _before(widths)), sum(widths))
    starts, ids, values = zip(*parts, strict=True)
    ends = _shifted([starts[0], *(x[1:] for x in starts[1:])], list(map(len, ids)))
    return csr_of((ends, join_dense(ids), join_dense(values)), matrices[0].shape[1])


def join_row_sparse(arrays: Sequence[RowSparseArray], axis: int, shape: Shape) -> RowSparseArray:
    """Return row-sparse arrays joined along `axis`, which gives an array of `shape`."""
    data, indices = [x._data for x in arrays], [x._pattern.indices for x in arrays]
    if not axis:
        pattern = Pattern(_shifted(indices, [x.shape[0] for x in arrays]))
        return row_sparse(join_dense(data), pattern, shape[0])
    if have_one_pattern(arrays):
        return row_sparse(join_dense(data, axis), arrays[0]._pattern, shape[0])
    device = backend()
    union = device.sort_into_segments(join_dense(indices), shape[0])[0]
    out, first = device.zeros((len(union), *shape[1:]), data[0].dtype), 0
    for ids, rows in zip(indices, data, strict=True):
        columns = slice(first, first := first + rows.shape[axis])
        out[(device.find(ids, None, union, None), *[slice(None)] * (axis - 1), columns)] = rows
    return row_sparse(out, Pattern(union), shape[0])


def have_one_pattern(arrays: Sequence[SparseArray]) -> bool:
    """Return whether sparse arrays of one storage all store the same rows or entries."""
    return all(arrays[0]._pattern.equals(x._pattern) for x in arrays[1:])


def sparse_sum(arrays: Sequence[SparseArray]) -> RowSparseArray | CSRArray:
    """Return the sum of sparse arrays of one type, on the union of their patterns."""
    device, (shape, dtype, _) = backend(), arrays[0]._type
    if isinstance(arrays[0], CSRArray):
        parts = list(map(compressed, arrays))  # type: ignore[arg-type]
        return summed_entries(device.join_segments(parts, [0] * len(parts)), shape[1])
    indices, data = [x._pattern.indices for x in arrays], [x._data for x in arrays]
    ids, starts, (source, addresses) = device.merge_rows(indices, data, shape[0])
    rows = IndexedRows(source, addresses, ADDRESS, shape[1:], dtype)
    return row_sparse(segment_sum(rows, starts, dtype), Pattern(ids), shape[0])
