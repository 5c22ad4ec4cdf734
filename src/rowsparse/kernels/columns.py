"""Sums over the columns of a CSR matrix, which sort its entries only where that costs less."""

import math
from typing import Any
from weakref import WeakKeyDictionary

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu import column_sums as in_place
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType
from rowsparse.kernels.rows import rows_at
from rowsparse.kernels.segments import segment_sum
from rowsparse.kernels.storage import to_dense
from rowsparse.kernels.tables import contiguous, table_rows

# Entries are added in place if there are at most this many totals for each, and a few more.
_TOTALS_PER_ENTRY, _FREE_TOTALS = 4, 1 << 13
_WIDEST_ROW = 32  # of factors; for wider ones, a sort costs less than the passes over the entries

_used_columns: WeakKeyDictionary[Pattern, Pattern] = WeakKeyDictionary()


def _needs_no_sort(pattern: Pattern, columns: int, width: int) -> bool:
    if backend() is not CPU or not 0 < width <= _WIDEST_ROW:
        return False
    return columns * width <= _TOTALS_PER_ENTRY * pattern.count + _FREE_TOTALS


def _in_place(
    pattern: Any, values: Any, factors: Any, columns: int, used: Any, dtype: DType
) -> DenseArray:
    factors = factors if factors is None else contiguous(factors)
    parts = pattern.indptr, pattern.indices, values
    return in_place.column_sums(*parts, factors, columns, used, dtype)


def used_columns(pattern: Pattern, columns: int) -> Pattern:
    """Return the columns in which a CSR pattern with that many columns has an entry."""
    if (used := _used_columns.get(pattern)) is None:
        if pattern._by_column or not _needs_no_sort(pattern, columns, 1):
            return pattern.by_column(columns).columns
        marked = in_place.used_columns(pattern.indices, columns)  # type: ignore[arg-type]
        used = _used_columns[pattern] = Pattern(marked)
    return used


def used_column_sums(
    pattern: Pattern, values: DenseArray, columns: int, dtype: DType, factors: DenseArray | None
) -> tuple[DenseArray, Pattern]:
    """Return the rows of `column_sums` for the columns that are in use, and those columns."""
    if _needs_no_sort(pattern, columns, 1 if factors is None else math.prod(factors.shape[1:])):
        used = used_columns(pattern, columns)
        picks = None if used.count == columns else used.indices
        return _in_place(pattern, values, factors, columns, picks, dtype), used
    used, starts, order, rows = pattern.by_column(columns)
    if factors is None:
        return segment_sum(rows_at(values, order), starts, dtype), used
    return segment_sum(table_rows(factors, rows), starts, dtype, values, order), used


def column_sums(
    pattern: Pattern,
    values: DenseArray,
    columns: int,
    dtype: DType,
    factors: DenseArray | None = None,
) -> DenseArray:
    """Return the sum of each column of the CSR matrix that has this pattern and these values.

    Given a vector or matrix of `factors`, each value is first multiplied by that row of them which
    matches its own, so the result is `matrix.T @ factors`. Sums are 64-bit until they are stored.
    """
    if _needs_no_sort(pattern, columns, 1 if factors is None else math.prod(factors.shape[1:])):
        return _in_place(pattern, values, factors, columns, None, dtype)
    sums, used = used_column_sums(pattern, values, columns, dtype, factors)
    return (
        sums
        if backend() is CPU and used.count == columns
        else to_dense(row_sparse(sums, used, columns))
    )
