"""Matrices in compressed sparse row form."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowsparse.arrays import hooks
from rowsparse.arrays.base import Array
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import (
    CSR,
    MAX_SIZE,
    TRANSPOSED,
    Shape,
    array_type,
    as_shape,
    check_storage,
)
from rowsparse.arrays.validation import as_dense, as_id_vector, as_starts
from rowsparse.backends import backend
from rowsparse.dtypes import BOOL


class CSRArray(SparseArray):
    """A matrix whose row `r` has the values `data[indptr[r]:indptr[r + 1]]`, at columns `indices`.

    A row's columns may come in any order and repeats are summed; afterwards they are sorted,
    distinct, int64 and the array's own. `data` is not copied when it needs no change.

    >>> CSRArray([1.0, 2.0], [2, 0], [0, 2, 2], (2, 3)).todense()
    array([[2., 0., 1.],
           [0., 0., 0.]])
    """

    __slots__ = ()

    def __init__(self, data: Any, indices: Any, indptr: Any, shape: Any):
        shape = as_shape(shape)
        check_storage(CSR, shape)
        columns = as_id_vector(indices, shape[1], "indices")
        data = as_dense(data, "data")
        if data.shape != columns.shape:
            raise ValueError(
                f"data must have the shape of indices, {columns.shape}, not {data.shape}"
            )
        starts = as_starts(indptr, len(columns), "indptr")
        if len(starts) != shape[0] + 1:
            raise ValueError(f"indptr must have {shape[0] + 1} entries, but has {len(starts)}")
        if starts[-1] != len(columns):
            raise ValueError(f"indptr must end at the {len(columns)} values, not at {starts[-1]}")
        falls = backend().zeros((len(columns) + 1,), BOOL)
        falls[1:-1] = columns[:-1] >= columns[1:]
        falls[starts] = False
        if not falls.any():
            self._data, self._pattern = data, Pattern(columns.copy(), starts.copy())
        else:
            self._data, self._pattern = _sort(
                data, backend().segment_ids(starts, len(columns)), columns, shape
            )
        self._type = array_type(shape, data.dtype, CSR)

    @property
    def indptr(self) -> Array:
        """Where each row's values start, and then their number: int64 and read-only."""
        return self._pattern.indptr.view()

    @property
    def T(self) -> Array:
        """The transpose. It costs nothing to make, and `x.T @ y` never writes it out."""
        return OVERLOADS["transpose"](self)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array` with its own arrays. Half types become float32."""
        from scipy.sparse import csr_array

        parts = self._scipy_data(), self._pattern.indices.copy(), self._pattern.indptr.copy()
        return csr_array(parts, self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return CSRArray, (self.data, self.indices, self.indptr, self.shape)


class TransposedCSR(CSRArray):
    """`source.T`. Its `indptr` would have an entry per column of the source, so it waits for a use.

    Its parts are worked out from the source on each request, and are read-only.
    """

    __slots__ = ("source",)

    def __init__(self, source: CSRArray):
        self.source = source
        self._type = array_type(source.shape[::-1], source._type.dtype, TRANSPOSED)

    def written_out(self) -> CSRArray:
        pattern = self.source._pattern
        data, pattern = _sort(self.source._data, pattern.indices, pattern.entry_rows, self.shape)
        return CSRArray._of(data, pattern, self._type._replace(stype=CSR))

    @property
    def _data(self) -> Array:
        data = self.written_out()._data
        data.setflags(write=False)
        return data

    @property
    def _pattern(self) -> Pattern:  # type: ignore[override]
        return self.written_out()._pattern

    @property
    def device(self) -> Any:
        return self.source.device

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def __repr__(self) -> str:
        return f"{self.source!r}.T"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.source, "T")


def starts_of(rows: Array, height: int) -> Array:
    """The `indptr` of entries in the sorted `rows`."""
    return rows.searchsorted(backend().arange(height + 1))


def _sort(data: Array, rows: Array, columns: Array, shape: Shape) -> tuple[Array, Pattern]:
    """Order entries by row and column, summing repeats."""
    height, width = shape
    used = None
    if height * width > MAX_SIZE:  # number only the columns in use, so that a position fits a word
        used, columns = np.unique(columns, return_inverse=True)
        width = len(used)
    data, positions = hooks.sum_duplicates(data, rows * width + columns, height * width)
    rows, columns = positions // max(width, 1), positions % max(width, 1)
    return data, Pattern(columns if used is None else used[columns], starts_of(rows, height))
