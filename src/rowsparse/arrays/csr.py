"""Matrices in compressed sparse row form."""

from __future__ import annotations

from operator import methodcaller
from typing import Any, TypeAlias

import numpy as np

from rowsparse.arrays import hooks
from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.reads import note_reads
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import (
    CSR,
    Shape,
    ShapeLike,
    array_type,
    as_shape,
    check_storage,
    transposed_storage,
)
from rowsparse.arrays.validation import as_dense, as_id_vector, as_starts
from rowsparse.backends import backend
from rowsparse.backends.cpu.layouts import checked_copies, is_index_vector
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL

_Parts: TypeAlias = tuple[DenseArray, DenseArray, bool]


class CSRArray(SparseArray):
    """A matrix in compressed sparse row form.

    Row `r` has the values `data[indptr[r]:indptr[r + 1]]`, at the columns in the same slice of
    `indices`. A row's columns may come in any order, and repeats are summed. The array keeps its
    own int64 copy of them, sorted and distinct. If `data` is a PyTorch tensor, the values stay a
    tensor, which autograd follows. Inside `grad`, `vjp` and `fuse` the arguments may be traced.

    Args:
        data: The stored values. They are not copied when they need no change.
        indices: The column of each value.
        indptr: The position of each row's first value, followed by the number of values.
        shape: The numbers of rows and columns.

    Raises:
        IndexError: If a column is out of range.
        TypeError: If an element type is not supported, or `shape` does not hold integers.
        ValueError: If `shape` is not that of a matrix, the lengths do not agree, an index is not a
            whole number, or `indptr` does not rise from 0 to the number of values.

    Example:
        >>> import rowsparse as rs
        >>> rs.CSRArray([1.0, 2.0], [2, 0], [0, 2, 2], (2, 3)).todense()
        array([[2., 0., 1.],
               [0., 0., 0.]])
    """

    # Only `TransposedCSR` uses these. They are here so that an object can change its class.
    __slots__ = ("_owns_source", "source")

    def __init__(self, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: ShapeLike):
        shape = as_shape(shape)
        check_storage(CSR, shape)
        data = as_dense(given := data, "data", masks=True)
        self._type = array_type(shape, data.dtype, CSR)
        columns, starts, is_sorted = _usual_parts(indices, indptr, shape, data) or _checked_parts(
            indices, indptr, shape, data
        )
        if is_sorted:
            self._data, self._pattern = data, Pattern(columns, starts)
        else:
            summed = hooks.summed_entries((starts, columns, data), shape[1])
            self._data, self._pattern = summed._data, summed._pattern
        note_reads((given, indices, indptr), (self._data,))

    @staticmethod
    def _traced(data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: ShapeLike) -> Result:
        """Stand in for the constructor when an argument is traced."""
        return hooks.OVERLOADS["assemble"](CSR, shape, data=data, indices=indices, indptr=indptr)

    @property
    def indptr(self) -> Result:
        """The read-only int64 offset of each row's values, followed by the number of values."""
        # This is a NumPy array: the subclass that holds tensors overrides the property.
        return self._pattern.indptr.view()  # type: ignore[union-attr]

    @property
    def T(self) -> Result:
        """The transpose. It costs nothing to make, and is sorted only if its order is needed."""
        return TransposedCSR(self)

    def to_scipy(self) -> Any:
        """Convert the matrix to SciPy's CSR format.

        Returns:
            A `scipy.sparse.csr_array` with its own arrays. Half types become float32.

        Example:
            >>> import rowsparse as rs
            >>> rs.CSRArray([5.0], [1], [0, 1], (1, 2)).to_scipy().toarray()
            array([[0., 5.]])
        """
        from scipy.sparse import csr_array

        pattern = self._pattern
        assert pattern.indptr is not None
        indices = self._scipy_indices(pattern.indices, pattern.indptr)
        matrix = csr_array((self._scipy_data(), *indices), self.shape)
        matrix.has_canonical_format = True
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return CSRArray, (self._data, self.indices, self.indptr, self.shape)


class TransposedCSR(CSRArray):
    """The lazy transpose of `source`, which is a CSR or row-sparse matrix.

    Its `indptr` would have an entry for each column of the source, so nothing is computed until it
    is needed. Its values are gathered from the source on each request, and are read-only.

    That is not so if it `owns_source`, as the result of `a.T * 2` does. It then stands for a new
    matrix, whose values a user may change, and becomes an ordinary one when they are asked for.
    """

    __slots__ = ()
    source: SparseArray

    def __init__(self, source: SparseArray, owns_source: bool = False):
        self.source, self._owns_source = source, owns_source
        shape, dtype, stype = source._type
        self._type = array_type(shape[::-1], dtype, transposed_storage(stype, owns_source))

    @property
    def T(self) -> Result:
        return self.source

    def written_out(self) -> CSRArray:
        """Return the transpose as an ordinary CSR matrix, with an entry for each stored value."""
        source = self.source
        pattern, order = source._pattern.transposed(self.shape[0])
        if order is None:
            data = source._data.T.copy().ravel()
        else:
            data = backend().take(source._data, order)
        return CSRArray._of(data, pattern, self._type._replace(stype=CSR))

    def settle(self) -> None:
        """If this transpose owns its source, turn it into an ordinary CSR matrix in place.

        A user may hold the source as this matrix's `T`, so the source becomes a view of it. If they
        have taken the source's values too, those must stay in force, and this remains a view.
        """
        source, lazy = self.source, type(self)
        if not self._owns_source or hasattr(source, "_is_exposed"):
            return
        written = self.written_out()
        plain: CSRArray = self
        plain.__class__ = type(written)
        plain._data, plain._pattern, plain._type = written._data, written._pattern, written._type
        del self.source
        if isinstance(source, CSRArray):
            del source._data, source._pattern
            source.__class__ = lazy
            TransposedCSR.__init__(source, self)  # type: ignore[arg-type]
        else:
            source._data = written._data.reshape(source._data.shape[::-1]).T

    @property
    def data(self) -> Result:
        self.settle()
        return self._data

    @data.setter
    def data(self, data: Result) -> None:
        raise AttributeError("data cannot be replaced; write into it with x.data[...] = values")

    @property
    def _data(self) -> DenseArray:  # type: ignore[override]
        data = self.written_out()._data
        data.setflags(write=False)
        return data

    @property
    def _pattern(self) -> Pattern:  # type: ignore[override]
        return self.source._pattern.transposed(self.shape[0])[0]

    @property
    def device(self) -> Any:
        return self.source.device

    @property
    def nnz(self) -> int:
        return self.source.nnz

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def _stored_values(self) -> DenseArray:
        return self.source._data

    def _assigned(self, result: Result) -> Result:
        if not self._can_take(result):
            return result
        self.source._assigned(hooks.OVERLOADS["asarray"](result.T, self.source.stype))
        return self

    def to_scipy(self) -> Any:
        return self.written_out().to_scipy()

    def __repr__(self) -> str:
        if self._owns_source:
            return f"CSRArray(shape={self.shape}, dtype={self.dtype}, stored={self.nnz})"
        return f"{self.source!r}.T"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._owns_source:
            return methodcaller("copy"), (self.source.T,)  # which owns its source too
        return getattr, (self.source, "T")


def _usual_parts(indices: Any, indptr: Any, shape: Shape, data: DenseArray) -> _Parts | None:
    """Do what `_checked_parts` does in one native pass, for NumPy's int32 and int64 vectors.

    The result is None for other arguments, and for bad ones, whose error `_checked_parts` raises.
    """
    if not (type(data) is np.ndarray and is_index_vector(indices) and is_index_vector(indptr)):
        return None
    if indices.shape != data.shape or len(indptr) != shape[0] + 1:
        return None
    return checked_copies(indices, indptr, shape[1])


def _checked_parts(indices: ArrayLike, indptr: ArrayLike, shape: Shape, data: DenseArray) -> _Parts:
    """Check the constructor's indices. Return copies, and whether each row's columns rise."""
    columns = as_id_vector(indices, shape[1], "indices")
    if data.shape != columns.shape:
        raise ValueError(f"data must have the shape of indices, {columns.shape}, not {data.shape}")
    starts = as_starts(indptr, len(columns), "indptr")
    if len(starts) != shape[0] + 1:
        raise ValueError(f"indptr must have {shape[0] + 1} entries, but has {len(starts)}")
    if starts[-1] != len(columns):
        raise ValueError(f"indptr must end at the {len(columns)} values, not at {starts[-1]}")
    unsorted = backend().zeros((len(columns) + 1,), BOOL)
    unsorted[1:-1] = columns[:-1] >= columns[1:]
    unsorted[starts] = False
    return columns.copy(), starts.copy(), not unsorted.any()
