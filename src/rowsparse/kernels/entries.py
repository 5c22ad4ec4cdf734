"""Picks rows, columns and entries out of sparse arrays, at the cost of what they store."""

import numpy as np

from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.kernels.rows import IndexedRows, gather, rows_at
from rowsparse.program.program import OPTIONAL


def take_rows(x: RowSparseArray | CSRArray, ids: DenseArray) -> RowSparseArray | CSRArray:
    """Return the rows `ids` of a sparse array, in its storage. The ids must be in range."""
    device, pattern = backend(), x._pattern
    if isinstance(x, RowSparseArray):
        places = device.find(ids, None, pattern.indices, None)
        stored = np.flatnonzero(places >= 0)
        return row_sparse(gather(rows_at(x._data, places[stored])), Pattern(stored), len(ids))
    assert pattern.indptr is not None
    firsts, starts = pattern.indptr[ids], device.zeros((len(ids) + 1,), ids.dtype)
    starts[1:] = np.cumsum(pattern.indptr[ids + 1] - firsts)
    count = int(starts[-1])
    entries = device.arange(count) + (firsts - starts[:-1])[device.segment_ids(starts, count)]
    taken = Pattern(pattern.indices[entries], starts)
    return CSRArray._of(x._data[entries], taken, x._type._replace(shape=(len(ids), x.shape[1])))


def find_in_range(indices: DenseArray, span: range) -> tuple[DenseArray, DenseArray]:
    """Return the positions of the indices that are in `span`, and their positions in `span`."""
    offsets = indices - span.start
    ids = offsets // span.step
    kept = np.flatnonzero((offsets % span.step == 0) & (ids >= 0) & (ids < len(span)))
    return kept, ids[kept]


def slice_columns(x: CSRArray, columns: range) -> CSRArray:
    """Return a range of the columns of a CSR matrix."""
    kept, ids = find_in_range(x._pattern.indices, columns)
    shape = (x.shape[0], len(columns))
    assert x._pattern.indptr is not None
    return CSRArray(x._data[kept], ids, kept.searchsorted(x._pattern.indptr), shape)


def take_entries(x: CSRArray, rows: DenseArray, columns: DenseArray) -> DenseArray:
    """Return the elements of a CSR matrix at indices that are in range, and that broadcast."""
    shape = np.broadcast_shapes(rows.shape, columns.shape)
    rows, columns = (np.broadcast_to(ids, shape).ravel().copy() for ids in (rows, columns))
    taken, one_each = take_rows(x, rows), backend().arange(len(rows) + 1)
    places = backend().find(columns, one_each, taken._pattern.indices, taken._pattern.indptr)
    return gather(IndexedRows(taken._data, places, OPTIONAL, (), x.dtype)).reshape(shape)


def nonzero(mask: ConcreteArray) -> list[DenseArray]:
    """Return the indices along each axis of the true elements of an array of any storage."""
    if not isinstance(mask, SparseArray):
        return list(np.nonzero(mask))
    stored, *others = np.nonzero(mask._data)
    rows = [mask._pattern.entry_rows[stored]] if isinstance(mask, CSRArray) else []
    return [*rows, mask._pattern.indices[stored], *others]
