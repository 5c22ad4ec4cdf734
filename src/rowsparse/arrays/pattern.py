"""Which rows or entries a sparse array stores."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from rowsparse.arrays.base import Array
from rowsparse.backends import backend


class Pattern:
    """Sorted, distinct row ids; or, given `indptr`, the sorted columns of each row.

    A pattern owns its arrays and never changes. Results that keep their input's rows share its
    pattern, so "same rows?" is usually an identity test.
    """

    def __init__(self, indices: Array, indptr: Array = None):
        indices.setflags(write=False)
        if indptr is not None:
            indptr.setflags(write=False)
        self.indices = indices
        self.indptr = indptr
        self.count = len(indices)
        self._column_segments: tuple[Array, Array, Array] | None = None

    def map_parts(self, convert: Callable[[Array], Array]) -> Pattern:
        indices = convert(self.indices)
        if indices is self.indices:
            return self
        return Pattern(indices, None if self.indptr is None else convert(self.indptr))

    def equals(self, other: Pattern) -> bool:
        if self is other or self.count != other.count:
            return self is other
        if self.indptr is not None and (self.indptr != other.indptr).any():
            return False
        return not (self.indices != other.indices).any()

    @cached_property
    def entry_rows(self) -> Array:
        """The row of each entry of a CSR pattern."""
        return backend().segment_ids(self.indptr, self.count)

    def column_segments(self, width: int) -> tuple[Array, Array, Array]:
        """Of a CSR pattern: the columns in use, where each one's run starts, and the entries so."""
        if self._column_segments is None:
            self._column_segments = backend().sort_into_segments(self.indices, width)
        return self._column_segments

    def merge(self, other: Pattern, union: bool) -> tuple[Pattern, Array, Array]:
        """The union or intersection, and its `places_in` each of the two."""
        if self.equals(other):
            return self, None, None
        indices, indptr, here, there = backend().merge(
            self.indices, self.indptr, other.indices, other.indptr, union
        )
        if len(indices) == self.count:
            return self, None, there
        if len(indices) == other.count:
            return other, here, None
        return Pattern(indices, None if self.indptr is None else indptr), here, there

    def places_in(self, other: Pattern) -> Array:
        """Where `other` stores each of our rows or entries, or -1. None if the two are equal."""
        if self.equals(other):
            return None
        return backend().find(self.indices, self.indptr, other.indices, other.indptr)
