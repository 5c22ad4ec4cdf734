"""The sparsity pattern, which says what rows or entries a sparse array stores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu.layouts import are_equal, is_index_vector
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import INT64


class ByColumn(NamedTuple):
    """The entries of a CSR pattern, sorted into a segment for each column that is in use."""

    columns: Pattern
    starts: DenseArray
    order: DenseArray  # each entry's position in the CSR pattern
    rows: DenseArray  # each entry's row


class Transposition(NamedTuple):
    """The CSR pattern of a matrix's transpose, and where its entries come from."""

    pattern: Pattern
    # Each entry's position in the CSR pattern that was transposed. It is None for a row-sparse one.
    order: DenseArray | None


def _are_equal(given: Any, known: Any) -> bool:
    """Return whether an index vector of any type equals a pattern's, which has the same length."""
    if is_index_vector(given) and type(known) is np.ndarray:
        return are_equal(given, known)
    return not (given != known).any()


class Pattern:
    """The index arrays of a row-sparse or CSR array.

    A pattern owns its arrays and never changes. Results that keep their input's rows share its
    pattern, so comparing two patterns is usually an identity test.

    Attributes:
        indices: The sorted, distinct row ids. For CSR, the sorted, distinct columns of each row.
        indptr: For CSR, the offset of each row in `indices`, followed by `count`. Otherwise None.
        count: The number of stored rows or entries.
    """

    _entry_rows: DenseArray | None = None
    _by_column: ByColumn | None = None
    _transposed: Transposition | None = None

    def __init__(self, indices: DenseArray, indptr: DenseArray | None = None):
        indices.setflags(write=False)
        if indptr is not None:
            indptr.setflags(write=False)
        self.indices = indices
        self.indptr = indptr
        self.count = indices.shape[0]

    def map_parts(self, convert: Callable[[DenseArray], DenseArray]) -> Pattern:
        """Return the pattern with `convert` applied to its arrays, or itself if none changes."""
        indices = convert(self.indices)
        if indices is self.indices:
            return self
        return Pattern(indices, None if self.indptr is None else convert(self.indptr))

    def equals(self, other: Pattern) -> bool:
        """Return whether `other`, of the same storage type, stores the same rows or entries."""
        return self is other or self.has_parts(other.indices, other.indptr)

    def has_parts(self, indices: DenseArray, indptr: DenseArray | None = None) -> bool:
        """Return whether the index arrays of an array of the same shape equal this pattern's."""
        if self.count != len(indices):
            return False
        if self.indptr is not None and indptr is not None and not _are_equal(indptr, self.indptr):
            return False
        return _are_equal(indices, self.indices)

    @property
    def entry_rows(self) -> DenseArray:
        """The row of each entry of a CSR pattern."""
        if self._entry_rows is None:
            assert self.indptr is not None
            self._entry_rows = backend().segment_ids(self.indptr, self.count)
        return self._entry_rows

    def by_column(self, width: int) -> ByColumn:
        """Sort the entries of a CSR pattern of `width` columns by column, and cache the result."""
        if self._by_column is None and backend() is CPU and width <= self.count:
            pattern, order = self.transposed(width)
            ends: Any = pattern.indptr
            assert order is not None
            used = np.flatnonzero(ends[1:] > ends[:-1])
            firsts = np.append(ends[used], ends[-1])
            self._by_column = ByColumn(Pattern(used), firsts, order, pattern.indices)
        elif self._by_column is None:
            columns, starts, order = backend().sort_into_segments(self.indices, width)
            rows = backend().take(self.entry_rows, order)
            self._by_column = ByColumn(Pattern(columns), starts, order, rows)
        return self._by_column

    def transposed(self, width: int) -> Transposition:
        """Return the pattern of the transpose of a matrix of `width` columns, and cache it.

        It takes memory for each column. `by_column` takes it only for those that are in use.
        """
        known = self._transposed
        if known is None or len(known.pattern.indptr) != width + 1:  # type: ignore[arg-type]
            if self.indptr is None:
                ids = backend().empty((width, self.count), INT64)
                ids[...] = self.indices
                pattern = Pattern(ids.ravel(), backend().arange(width + 1) * self.count)
                known = Transposition(pattern, None)
            else:
                starts, rows, order = backend().transpose_segments(self.indptr, self.indices, width)
                known = Transposition(Pattern(rows, starts), order)
            self._transposed = known
        return known

    def merge(
        self, other: Pattern, union: bool
    ) -> tuple[Pattern, DenseArray | None, DenseArray | None]:
        """Return the union or intersection of two patterns, and where its rows lie in each of them.

        The positions are in the form that `places_in` returns. If the result equals one of the two
        patterns, it is that same object, and the positions in that pattern are None.
        """
        if self.equals(other):
            return self, None, None
        indices, indptr, in_self, in_other = backend().merge(
            self.indices, self.indptr, other.indices, other.indptr, union
        )
        if len(indices) == self.count:
            return self, None, in_other
        if len(indices) == other.count:
            return other, in_self, None
        return Pattern(indices, None if self.indptr is None else indptr), in_self, in_other

    def places_in(self, other: Pattern) -> DenseArray | None:
        """Return the position in `other` of each of this pattern's rows or entries, or -1.

        The result is None if the two patterns are equal.
        """
        if self.equals(other):
            return None
        return backend().find(self.indices, self.indptr, other.indices, other.indptr)
