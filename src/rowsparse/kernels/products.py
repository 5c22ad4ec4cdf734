"""Kernels for the product of two matrices or vectors, for each pair of storage types."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import (
    CSR,
    DENSE,
    ROW_SPARSE,
    TRANSPOSE_OF,
    TRANSPOSED,
    TRANSPOSED_RESULT,
    TRANSPOSED_ROWS,
    array_type,
)
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu import blas, sampled
from rowsparse.backends.cpu.csr_product import csr_product
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOAT64, FLOATS, INT64, DType, compute_type
from rowsparse.kernels.columns import column_sums, used_column_sums, used_columns
from rowsparse.kernels.entries import take_rows
from rowsparse.kernels.rows import IndexedRows, dot_rows, move_program
from rowsparse.kernels.segments import segment_sum
from rowsparse.kernels.storage import to_csr, to_dense
from rowsparse.kernels.tables import contiguous, copied_rows, places_among, table_rows
from rowsparse.program.program import OPTIONAL, Buffer

Kernel = Callable[[Any, Any, DType], Any]  # takes two operands and the element type of the result

# The product of CSR matrices keeps a total for each column of the right one. If those are more than
# this many for each of its entries, and a few more, the columns in use are numbered anew.
_TOTALS_PER_ENTRY, _FREE_TOTALS = 8, 1 << 12


def _stype(x: ConcreteArray) -> str:
    stype = x._type.stype if isinstance(x, SparseArray) else DENSE
    return TRANSPOSED if stype == TRANSPOSED_RESULT else stype


def _transposed(x: Any) -> Any:
    """Return the transpose of a matrix without copying it. A vector is its own."""
    if isinstance(x, SparseArray):
        return x.source if isinstance(x, TransposedCSR) else TransposedCSR(x) if x.ndim > 1 else x
    return x.T


def _cast(x: DenseArray, dtype: DType) -> DenseArray:
    """Return `x` in the element type `dtype`, copying it only if it has another."""
    if x.dtype == dtype:
        return x
    if x.ndim == 2 and not x.flags.c_contiguous and x.T.flags.c_contiguous:
        return _cast(x.T, dtype).T
    out = backend().empty(x.shape, dtype)
    backend().run(move_program(Buffer(x.dtype), Buffer(dtype), False), [x, out], x.size, 1)
    return out


def _rows(x: DenseArray | RowSparseArray, ids: DenseArray) -> DenseArray:
    """Return the rows `ids` as a dense array, which may be the table's own values."""
    is_all = isinstance(x, SparseArray) and ids is x._pattern.indices
    return x._data if is_all else copied_rows(x, ids)  # type: ignore[union-attr]


def _csr(data: DenseArray, pattern: Pattern, width: int) -> CSRArray:
    shape = len(pattern.indptr) - 1, width  # type: ignore[arg-type]
    return CSRArray._of(data, pattern, array_type(shape, data.dtype, CSR))


def _csr_rows(x: CSRArray, ids: DenseArray) -> tuple[CSRArray, DenseArray]:
    """Return a plain CSR matrix and row ids, which pick from it the rows `ids` of `x`.

    Of a lazy transpose, it has only the rows with an entry and one empty row, so it stays small.
    """
    if not isinstance(x, TransposedCSR):
        return x, ids
    used, starts, order, rows = x.source._pattern.by_column(x.shape[0])
    packed = Pattern(rows, np.append(starts, len(rows)))
    places = places_among(ids, used, x.shape[0])
    if used.count < x.shape[0]:
        places = np.where(places < 0, used.count, places)
    return _csr(_rows(x.source._data, order), packed, x.shape[1]), places


def dense_product(a: Any, b: Any, dtype: DType) -> DenseArray:
    """Return the array library's own product. Half types are multiplied as float32."""
    wide = compute_type(dtype)
    if not a.dtype == b.dtype == wide == dtype:
        return _cast(dense_product(_cast(a, wide), _cast(b, wide), wide), dtype)
    if type(a) is np.ndarray:
        return blas.matmul(a, b)
    if a.ndim == 1 or b.ndim == 1:
        product = dense_product(
            a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, dtype
        )
        return product.reshape(a.shape[:-1] + b.shape[1:])
    return a @ b


def csr_by_table(a: CSRArray, b: DenseArray | RowSparseArray, dtype: DType) -> DenseArray:
    """Return the dense product of a CSR matrix and a dense or row-sparse matrix or vector."""
    assert a._pattern.indptr is not None
    return segment_sum(table_rows(b, a._pattern.indices), a._pattern.indptr, dtype, a._data)


def transposed_by_table(
    a: CSRArray, b: DenseArray | RowSparseArray, dtype: DType
) -> RowSparseArray:
    """Return `a.T @ b`, which has a row for each column that `a` uses in the stored rows of `b`."""
    if isinstance(b, RowSparseArray):
        a, b = take_rows(a, b._pattern.indices), b._data
    width = a._type.shape[1]
    return row_sparse(*used_column_sums(a._pattern, a._data, width, dtype, b), width)


def _dense_by_csr(a: DenseArray, b: CSRArray, dtype: DType) -> DenseArray:
    return column_sums(b._pattern, b._data, b._type.shape[1], dtype, a.T).T


def _dense_by_rows(a: DenseArray, b: RowSparseArray, dtype: DType) -> DenseArray:
    ids = b._pattern.indices
    if type(a) is np.ndarray and a.flags.c_contiguous and a.ndim == 2:
        return dense_product(a.take(ids, -1), b._data, dtype)
    return dense_product(copied_rows(a.T, ids).T, b._data, dtype)


def _over_stored_rows(
    a: RowSparseArray, b: DenseArray | RowSparseArray, dtype: DType
) -> DenseArray:
    """Return `a.T @ b`, which is a sum over the rows that both store."""
    if isinstance(b, RowSparseArray) and b._pattern is not a._pattern:
        _, *places = a._pattern.merge(b._pattern, union=False)
        left, right = (
            x._data if k is None else _rows(x._data, k) for x, k in zip((a, b), places, strict=True)
        )
        return dense_product(left.T, right, dtype)
    return dense_product(a._data.T, _rows(b, a._pattern.indices), dtype)


def _row_by_row(kernel: Kernel) -> Kernel:
    """Return the kernel for a row-sparse left operand, given that for a dense one."""
    return lambda a, b, dtype: row_sparse(kernel(a._data, b, dtype), a._pattern, a._type.shape[0])


def _block(a: RowSparseArray, b: TransposedCSR, dtype: DType) -> CSRArray:
    """Return the product of a row-sparse matrix and the transpose of another, as CSR."""
    rows, columns = a._pattern, b.source._pattern
    values = dense_product(a._data, b.source._data.T, dtype)
    lengths = backend().zeros((a.shape[0] + 1,), INT64)
    lengths[rows.indices + 1] = columns.count
    indices = np.broadcast_to(columns.indices, values.shape).copy().ravel()
    return _csr(values.ravel(), Pattern(indices, np.cumsum(lengths)), b.shape[1])


def _csr_by_csr(a: CSRArray, b: CSRArray, dtype: DType) -> CSRArray:
    """Return the CSR product, which has an entry wherever two stored entries meet."""
    a, width = to_csr(a), b.shape[1]
    b, inner = _csr_rows(b, a._pattern.indices)
    if backend() is not CPU:  # List all terms, and let the constructor sort and add them.
        terms, wide = take_rows(b, inner), FLOAT64 if dtype in FLOATS else INT64
        values = _cast(a._data, wide)[terms._pattern.entry_rows] * _cast(terms._data, wide)
        starts = terms._pattern.indptr[a._pattern.indptr]  # type: ignore[index]
        total = CSRArray(values, terms._pattern.indices, starts, (a.shape[0], width))
        return _csr(_cast(total._data, dtype), total._pattern, width)
    columns, used = b._pattern.indices, None
    if width > _TOTALS_PER_ENTRY * len(columns) + _FREE_TOTALS:
        used = used_columns(b._pattern, width)
        columns = places_among(columns, used, width)
    left: Any = a._data, inner, a._pattern.indptr
    right: Any = b._data, columns, b._pattern.indptr
    data, indices, indptr = csr_product(left, right, width if used is None else used.count, dtype)
    pattern = Pattern(indices if used is None else _rows(used.indices, indices), indptr)
    return _csr(_cast(data, dtype), pattern, width)


def _flipped(kernel: Kernel) -> Kernel:
    """Return the kernel that computes `a @ b` as `(b.T @ a.T).T`, given that for the latter."""

    def run(a: ConcreteArray, b: ConcreteArray, dtype: DType) -> ConcreteArray:
        product = kernel(_transposed(b), _transposed(a), dtype)
        if isinstance(product, SparseArray):
            return TransposedCSR(product, owns_source=True) if product.ndim == 2 else product
        return product.T

    return run


def _on_source(kernel: Kernel) -> Kernel:
    """Return the kernel for a lazy transpose on the left, given one that takes its source."""
    return lambda a, b, dtype: kernel(a.source, b, dtype)


def _table_of_kernels() -> dict[tuple[str, str], tuple[str, Kernel]]:
    """Return the result's storage and the kernel for each pair of matrices' storage types."""
    table: dict[tuple[str, str], tuple[str, Kernel]] = {
        (DENSE, DENSE): (DENSE, dense_product),
        (DENSE, ROW_SPARSE): (DENSE, _dense_by_rows),
        (DENSE, CSR): (DENSE, _dense_by_csr),
        (DENSE, TRANSPOSED): (DENSE, _flipped(csr_by_table)),
        (ROW_SPARSE, TRANSPOSED_ROWS): (CSR, _block),
    }
    for right in (DENSE, ROW_SPARSE, CSR, TRANSPOSED):
        table[ROW_SPARSE, right] = ROW_SPARSE, _row_by_row(table[DENSE, right][1])
    for right in (DENSE, ROW_SPARSE):
        table[CSR, right] = DENSE, csr_by_table
        table[TRANSPOSED, right] = ROW_SPARSE, _on_source(transposed_by_table)
        table[TRANSPOSED_ROWS, right] = DENSE, _on_source(_over_stored_rows)
    for left, right in itertools.product((CSR, TRANSPOSED), repeat=2):
        table[left, right] = CSR, _csr_by_csr
    # Each of the other pairs is the transpose of one of those.
    for pair, (stype, kernel) in list(table.items()):
        right, left, result = (TRANSPOSE_OF.get(s, DENSE) for s in (*pair, stype))
        table.setdefault((left, right), (result, _flipped(kernel)))
    for (left, right), found in list(table.items()):
        kinds = ([s, TRANSPOSED_RESULT] if s == TRANSPOSED else [s] for s in (left, right))
        table.update(dict.fromkeys(itertools.product(*kinds), found))  # type: ignore[arg-type]
    # To users, a result such as `a.T * 2` is a plain CSR matrix, so these products are dense.
    table[TRANSPOSED_RESULT, DENSE] = DENSE, _flipped(_dense_by_csr)
    by_rows = table[TRANSPOSED, ROW_SPARSE][1]
    table[TRANSPOSED_RESULT, ROW_SPARSE] = DENSE, lambda *args: to_dense(by_rows(*args))
    return table


_KERNELS = _table_of_kernels()


def product_kernel(left: str, right: str, left_ndim: int) -> tuple[str, Kernel]:
    """Return the storage of the product of operands in these storage types, and its kernel."""
    if left_ndim == 2 or (left == DENSE and right != TRANSPOSED_ROWS):
        return _KERNELS[left, right]
    if right in (DENSE, ROW_SPARSE):
        return DENSE, _over_stored_rows
    stype, kernel = _KERNELS[TRANSPOSE_OF[right], left]
    return stype, _flipped(kernel)


def sampled_product(like: CSRArray, left: Any, right: Any, dtype: DType) -> DenseArray:
    """Return the values of `left @ right.T` at the entries that `like` stores."""
    pattern, kinds = like._pattern, {_stype(left), _stype(right)}
    if TRANSPOSED_ROWS in kinds and kinds <= {TRANSPOSED_ROWS, DENSE}:
        stored = [x.source._pattern for x in (left, right) if isinstance(x, TransposedCSR)]
        ids = stored[0].merge(stored[-1], union=False)[0].indices
        left, right = (_rows(_transposed(x), ids).T for x in (left, right))
    elif not kinds <= {DENSE, ROW_SPARSE}:
        left, right = (x if _stype(x) == TRANSPOSED else to_csr(x) for x in (left, right))
        return _sampled_from_csr(like, left, right, dtype)
    rows = table_rows(right, pattern.indices)
    if backend() is CPU and _stype(left) == DENSE and rows.width <= sampled.WIDEST_ROW:
        parts: Any = pattern.indptr, contiguous(left), contiguous(rows.source), rows.index  # type: ignore[arg-type]
        if left.size and parts[2].size:
            return sampled.sampled_dots(*parts, dtype)  # type: ignore[call-arg]
    return dot_rows(table_rows(left, pattern.entry_rows), rows, dtype)


def _sampled_from_csr(like: CSRArray, left: CSRArray, right: CSRArray, dtype: DType) -> DenseArray:
    """Do `sampled_product` by going through the rows of one matrix, and searching the other's.

    It goes through the matrix whose rows at the entries of `like` are shorter in all.
    """
    pattern = like._pattern
    left, left_ids = _csr_rows(left, pattern.entry_rows)
    right, right_ids = _csr_rows(right, pattern.indices)
    if not pattern.count:
        return backend().empty((0,), dtype)

    def cost(x: CSRArray, ids: DenseArray) -> int:
        starts: Any = x._pattern.indptr
        return int(np.cumsum(starts[ids + 1] - starts[ids])[-1])

    sides = [(right, right_ids), (left, left_ids)]
    (walked, walked_ids), (searched, ids) = sorted(sides, key=lambda side: cost(*side))
    rows, starts, order = backend().sort_into_segments(ids, searched.shape[0])
    terms, among = take_rows(walked, walked_ids[order]), take_rows(searched, rows)
    ends: Any = terms._pattern.indptr
    places = backend().find(
        terms._pattern.indices, ends[starts], among._pattern.indices, among._pattern.indptr
    )
    found = IndexedRows(among._data, places, OPTIONAL, (), among.dtype)
    out = backend().empty((pattern.count,), dtype)
    out[order] = segment_sum(found, ends, dtype, terms._data)
    return out
