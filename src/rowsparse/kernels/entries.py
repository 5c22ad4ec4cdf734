"""Picks rows, columns and entries out of sparse arrays, and puts them back for gradients.

The cost follows what is read and written. All ids are contiguous int64, and in range.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, Shape, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Compressed
from rowsparse.dtypes import INT64
from rowsparse.kernels.rows import IndexedRows, copy_of, gather, rows_at, scatter
from rowsparse.kernels.segments import segment_sum_program, sum_duplicates
from rowsparse.program.program import OPTIONAL, Buffer

Positions: TypeAlias = range | DenseArray  # along one axis; a vector of ids may have repeats
S = TypeVar("S", bound=RowSparseArray | CSRArray)


def compressed(x: CSRArray) -> Compressed[DenseArray]:
    """Return the parts of a CSR matrix as a backend takes them."""
    pattern = x._pattern
    assert pattern.indptr is not None
    return pattern.indptr, pattern.indices, x._data


def csr_of(matrix: Compressed[DenseArray], width: int) -> CSRArray:
    """Return a CSR matrix that owns these parts, whose rows are sorted and have no repeats."""
    starts, columns, values = matrix
    type = array_type((len(starts) - 1, width), values.dtype, CSR)
    return CSRArray._of(values, Pattern(columns, starts), type)


def summed_entries(matrix: Compressed[DenseArray], width: int) -> CSRArray:
    """Return a new CSR matrix from rows whose columns come in any order, summing the repeats."""
    (starts, columns, values), runs = backend().sort_within_segments(matrix, width)
    if runs is not None:
        terms, values = values, backend().empty(columns.shape, values.dtype)
        program = segment_sum_program(Buffer(values.dtype), values.dtype, None)
        backend().run(program, [terms, values], len(terms), 1, runs)
    return csr_of((starts, columns, values), width)


def _ids_of(positions: Positions, at: DenseArray | None = None) -> DenseArray:
    """Return `positions[at]`, or all of them, as an array."""
    if not isinstance(positions, range):
        return positions if at is None else positions[at]
    at = backend().arange(len(positions)) if at is None else at
    return at * (positions.step if len(positions) > 1 else 1) + positions.start


def _is_run(positions: Positions) -> bool:
    return isinstance(positions, range) and positions.step == 1


def _where(mask: DenseArray) -> DenseArray:
    """Return `np.flatnonzero` of a vector, without the Python layers of that function."""
    return mask.nonzero()[0] if type(mask) is np.ndarray else np.flatnonzero(mask)


def _in_range(ids: DenseArray, span: range) -> tuple[DenseArray, DenseArray]:
    """Return the positions of the ids that are in `span`, and their positions in `span`."""
    offsets = ids - span.start
    places = offsets // span.step
    kept = np.flatnonzero((places * span.step == offsets) & (places >= 0) & (places < len(span)))
    return kept, places[kept]


def _bounds(ids: DenseArray, low: int, high: int) -> list[int]:
    """Return the first and the stop position of the sorted ids from `low` up to `high`."""
    return ids.searchsorted(backend().from_host(np.array((low, high)))).tolist()


def _rows(data: DenseArray, places: DenseArray) -> DenseArray:
    """Return `data[places]`, which for a few rows NumPy does before a kernel has started."""
    if type(data) is np.ndarray and data.flags.carray and len(places) * data.strides[0] < 1 << 14:
        return data.take(places, 0)
    return gather(rows_at(data, places))


def take_rows(x: S, rows: Positions) -> S:
    """Return a copy of some rows of a sparse array, in its storage."""
    if isinstance(x, CSRArray):
        return submatrix(x, rows, range(x.shape[1]))  # type: ignore[return-value]
    ids, data = x._pattern.indices, x._data
    if not isinstance(rows, range):
        places = backend().find(rows, None, ids, None)
        ids = _where(places >= 0)
        data = _rows(data, places if len(ids) == len(rows) else places[ids])
    elif rows.step == 1:
        first, stop = _bounds(ids, rows.start, rows.stop)
        ids, data = ids[first:stop] - rows.start, copy_of(data[first:stop])
    else:
        first, stop = _bounds(ids, min(rows[0], rows[-1]), max(rows[0], rows[-1]) + 1)
        if len(rows) < (stop - first) // 8:
            return take_rows(x, _ids_of(rows))
        kept, ids = _in_range(ids[first:stop], rows)
        if rows.step < 0:
            kept, ids = kept[::-1], ids[::-1].copy()
        data = _rows(data, kept + first)
    return row_sparse(data, Pattern(ids), len(rows))  # type: ignore[return-value]


def run_of_rows(matrix: Compressed[DenseArray], first: int, stop: int) -> Compressed[DenseArray]:
    """Return the rows from `first` up to `stop`, with views of their ids and values."""
    starts, ids, values = matrix
    begin, end = int(starts[first]), int(starts[stop])
    return starts[first : stop + 1] - begin, ids[begin:end], values[begin:end]


def submatrix(x: CSRArray, rows: Positions, columns: Positions) -> CSRArray:
    """Return a copy of the entries of a CSR matrix that are in these rows and these columns."""
    (starts, ids, values), width, picked = compressed(x), x.shape[1], None
    if isinstance(rows, range) and rows.step == 1:
        if len(rows) < x.shape[0]:
            starts, ids, values = run_of_rows((starts, ids, values), rows.start, rows.stop)
        if _is_run(columns) and len(columns) == width:
            # Ids never change, so they are shared unless that would keep many others alive.
            ids = ids if 2 * len(ids) > x._pattern.count else copy_of(ids)
            return csr_of((starts, ids, copy_of(values)), width)
    else:
        picked = _ids_of(rows)
    matrix = starts, ids, values
    if isinstance(columns, range) and columns.step == 1:
        high = columns.stop if columns.stop < width else None
        return csr_of(backend().slice_segments(matrix, picked, columns.start, high), len(columns))
    if picked is not None:
        matrix = backend().slice_segments(matrix, picked, 0, None)
    return _take_columns(matrix, columns, width)


def _take_columns(matrix: Compressed[DenseArray], columns: Positions, width: int) -> CSRArray:
    """Return the columns of a matrix of `width` columns that do not form a run."""
    device, (starts, ids, values), count = backend(), matrix, len(columns)
    if isinstance(columns, range) and count > len(ids):
        kept, ids = _in_range(ids, columns)
        return summed_entries((kept.searchsorted(starts), ids, values[kept]), count)
    wanted = _ids_of(columns)
    if (wanted[1:] > wanted[:-1]).all():
        return csr_of(device.filter_segments(matrix, wanted, width), count)
    distinct, firsts, places = device.sort_into_segments(wanted, width)
    if len(distinct) < width:
        starts, ids, values = device.filter_segments(matrix, distinct, width)
    if len(distinct) == count:
        return summed_entries((starts, device.take(places, ids), values), count)
    # Each entry is repeated for every place at which its column is wanted.
    copies, ids, _ = device.slice_segments((firsts, places, places), ids, 0, None)
    values = device.take(values, device.segment_ids(copies, len(ids)))
    return summed_entries((copies[starts], ids, values), count)


def take_columns(x: RowSparseArray, columns: DenseArray) -> RowSparseArray:
    """Return `x[:, columns]` for a row-sparse array."""
    data = x._data
    taken = data.take(columns, 1) if isinstance(data, np.ndarray) else data[:, columns]
    return row_sparse(taken, x._pattern, x.shape[0])


def put_rows(g: RowSparseArray, rows: Positions, height: int) -> RowSparseArray:
    """Return the sum that has each row of `g` at its position among `height` rows."""
    ids = _ids_of(rows, g._pattern.indices)
    if isinstance(rows, range) and rows.step > 0:
        return row_sparse(copy_of(g._data), Pattern(ids), height)
    data, ids = sum_duplicates(g._data, ids, height)
    return row_sparse(data, Pattern(ids), height)


def put_columns(g: RowSparseArray, columns: DenseArray, width: int) -> RowSparseArray:
    """Return the sum that has each column of `g` at its position among `width` columns."""
    swap = [1, 0, *range(2, g.ndim)]
    sums, distinct = sum_duplicates(g._data.transpose(swap).copy(), columns, width)
    data = backend().zeros((g._pattern.count, width, *g.shape[2:]), g._data.dtype)
    data[:, distinct] = sums.transpose(swap)
    return row_sparse(data, g._pattern, g.shape[0])


def _spread(rows: DenseArray, starts: DenseArray, height: int) -> DenseArray:
    """Return the starts of all `height` rows, given those of the sorted `rows` that are in use."""
    lengths = backend().zeros((height + 1,), INT64)
    lengths[rows + 1] = starts[1:] - starts[:-1]
    return np.cumsum(lengths)


def put_submatrix(g: CSRArray, rows: Positions, columns: Positions, shape: Shape) -> CSRArray:
    """Return the sum that has each entry of `g` at its row and column in a matrix of `shape`."""
    starts, ids, values = compressed(g)
    if not (_is_run(rows) and len(rows) == shape[0]):
        distinct, firsts, order = backend().sort_into_segments(_ids_of(rows), shape[0])
        starts, ids, values = backend().slice_segments((starts, ids, values), order, 0, None)
        starts = _spread(distinct, starts[firsts], shape[0])
    if not (_is_run(columns) and len(columns) == shape[1]):
        ids = _ids_of(columns, ids)
    return summed_entries((starts, ids, values), shape[1])


def _flattened(indices: Sequence[DenseArray]) -> tuple[Shape, list[DenseArray]]:
    """Broadcast index arrays, and return their shape and each of them as a contiguous vector."""
    shapes = {ids.shape for ids in indices}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
    full = (ids if ids.shape == shape else np.broadcast_to(ids, shape).copy() for ids in indices)
    return shape, [ids.ravel() for ids in full]


def take_entries(x: RowSparseArray | CSRArray, indices: Sequence[DenseArray]) -> DenseArray:
    """Return the dense `x[tuple(indices)]`, for two or more index arrays that broadcast."""
    if isinstance(x, CSRArray):
        (starts, ids, values), (shape, pairs) = compressed(x), _flattened(indices)
        places = backend().find_entries(starts, ids, *pairs)
        return gather(IndexedRows(values, places, OPTIONAL, (), values.dtype)).reshape(shape)
    rows, *others = indices
    places = backend().find(rows.ravel(), None, x._pattern.indices, None).reshape(rows.shape)
    shape, flat = _flattened([places, *others])
    stored, rest = _where(flat[0] >= 0), x.shape[len(indices) :]
    out = backend().zeros((len(flat[0]), *rest), x._data.dtype)
    out[stored] = x._data[tuple(ids[stored] for ids in flat)]
    return out.reshape((*shape, *rest))


def put_entries(
    g: DenseArray, indices: Sequence[DenseArray], shape: Shape, stype: str
) -> RowSparseArray | CSRArray:
    """Return the sparse sum that has each element of `g` where `take_entries` took it from."""
    device, (_, (rows, *others)) = backend(), _flattened(indices)
    rest = shape[len(indices) :]
    values = g.reshape((len(rows), *rest))
    distinct, starts, order = device.sort_into_segments(rows, shape[0])
    if stype == CSR:
        matrix = _spread(distinct, starts, shape[0]), others[0][order], values[order]
        return summed_entries(matrix, shape[1])
    places = device.find(rows, None, distinct, None)
    for size, ids in zip(shape[1:], others, strict=False):
        places = places * size + ids
    count = len(distinct) * math.prod(shape[1 : len(indices)])
    data, (sums, places) = (
        device.zeros((count, *rest), g.dtype),
        sum_duplicates(values, places, count),
    )
    scatter(sums, data, places)
    return row_sparse(data.reshape((len(distinct), *shape[1:])), Pattern(distinct), shape[0])


def _place(ids: Any, wanted: int) -> int | None:
    """Return the position of one id in a sorted NumPy array, or None if it is not there."""
    place = ids.searchsorted(wanted)
    return place if place < len(ids) and ids[place] == wanted else None


def dense_row(x: RowSparseArray | CSRArray, row: int) -> np.ndarray:
    """Return one row of a sparse array on the CPU, which costs one search or none."""
    pattern, data, (shape, dtype, _) = x._pattern, x._data, x._type
    if pattern.indptr is None:
        place = _place(pattern.indices, row)
        return np.zeros(shape[1:], dtype) if place is None else np.array(data[place])
    out, entries = np.zeros(shape[1], dtype), slice(pattern.indptr[row], pattern.indptr[row + 1])
    out[pattern.indices[entries]] = data[entries]
    return out


def dense_column(x: CSRArray, column: int) -> DenseArray:
    """Return one column of a CSR matrix, which costs a search in each row."""
    matrix = backend().slice_segments(compressed(x), None, column, column + 1)
    return backend().expand_segments(matrix, 1).reshape(x.shape[:1])


def element(x: RowSparseArray | CSRArray, row: int, column: int) -> np.ndarray:
    """Return one element of a sparse matrix on the CPU, as an array of no dimensions."""
    pattern = x._pattern
    if pattern.indptr is None:
        values, place = x._data[:, column], _place(pattern.indices, row)
    else:
        entries = slice(pattern.indptr[row], pattern.indptr[row + 1])
        values, place = x._data[entries], _place(pattern.indices[entries], column)
    return np.zeros((), values.dtype) if place is None else np.array(values[place])


def nonzero_indices(x: ConcreteArray) -> list[DenseArray]:
    """Return the indices along each axis of the elements that are not zero, in row-major order."""
    if not isinstance(x, SparseArray):
        return list(np.nonzero(x))
    if isinstance(x, TransposedCSR):
        columns, rows = nonzero_indices(x.source)
        order = backend().sort_into_segments(copy_of(rows), x.shape[0])[2]
        return [rows[order], columns[order]]
    pattern, mask = x._pattern, x._data != 0
    if pattern.indptr is None:
        stored, *others = np.nonzero(mask)
        return [pattern.indices[stored], *others]
    if mask.all():
        return [backend().segment_ids(pattern.indptr, pattern.count), copy_of(pattern.indices)]
    stored = np.flatnonzero(mask)
    return [backend().segment_ids(pattern.indptr, pattern.count)[stored], pattern.indices[stored]]
