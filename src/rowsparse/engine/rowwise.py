"""The kinds of operator that are row programs, and so can share a kernel."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.types import CSR, DENSE, ArrayType, Shape
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType, sum_type
from rowsparse.engine.operator import Operator
from rowsparse.program.expr import Expr, reduce


class Storage(NamedTuple):
    """The storage of a formula's result, and the arguments (by position) that decide it."""

    stype: str
    operands: tuple[int, ...] = ()  # the arguments whose patterns make a sparse result's pattern
    union: bool = False  # whether that is the union of their patterns, or the intersection
    factors: tuple[int, ...] = ()  # the sparse arguments whose absence makes the result zero


class RowFormula(Operator):
    """An operator that makes each element from one element of each argument."""

    keeps_zeros = False  # whether the storage rule holds for ordinary zeros, not only absent ones

    def fuses(self, *types: ArrayType) -> bool:
        return True

    def storage(self, *types: ArrayType) -> Storage:
        """Return how the result is stored, for arguments of these types."""
        raise NotImplementedError

    def expression(self, result: ArrayType, *args: Expr) -> Expr:
        """Return the expression for an element of the result, given the arguments' elements."""
        raise NotImplementedError

    def sources(self, arg: Shape, result: Shape) -> list[int | None]:
        """Return the result's axis that each axis of an argument runs along, or None if none."""
        skipped = len(result) - len(arg)
        return [skipped + a if n == result[skipped + a] else None for a, n in enumerate(arg)]


@dataclass(frozen=True)
class RowReduction(Operator):
    """An operator that computes `finish(combine(term(x)))` over `axes`.

    Both `term` and `finish` must take zero to zero, so that absent rows can be skipped.
    """

    axes: tuple[int, ...]
    keepdims: bool
    uses_count = False  # whether `finish` depends on the number of elements

    @property
    def combine(self) -> str:
        """The operation that combines the terms, which is "add" or "max"."""
        return "add"

    def term(self, x: Expr) -> Expr:
        """Return what the element `x` contributes to the reduction."""
        return x

    def finish(self, total: Expr, count: int) -> Expr:
        """Return the result, given the combined terms of `count` elements."""
        return total

    def on_sources(self) -> Operator:
        return replace(self, axes=tuple(1 - a for a in reversed(self.axes)))

    def count(self, x: ArrayType) -> int:
        """Return how many elements of `x`, stored or not, go into each element of the result."""
        return math.prod(x.shape[a] for a in self.axes)

    def split(self, x: ArrayType) -> int:
        """Return how many leading axes of `x` count as rows."""
        return len(self.axes) if self.direction(x) == "column" else x.ndim - len(self.axes)

    def direction(self, x: ArrayType) -> str | None:
        """Return whether this reduces all of `x` ("total"), each "row" or each "column".

        The result is None for other axes, which a row program cannot reduce.
        """
        n, ndim = len(self.axes), x.ndim
        if n == ndim:
            return "total"
        if x.stype == CSR:
            return None
        if self.axes == tuple(range(ndim - n, ndim)) and (x.stype == DENSE or n == ndim - 1):
            return "row"
        if self.axes == tuple(range(n)) and n and (x.stype == DENSE or n == 1):
            return "column"
        return None

    def fuses(self, *types: ArrayType) -> bool:
        return self.direction(*types) is not None


class Gather(Operator):
    """An operator that takes the rows of its first argument at the ids in its second."""

    def rows_read(self) -> dict[int, int]:
        return {0: 1}


class Segmented(NamedTuple):
    """The rows that a `SegmentReduction` reads, segment after segment."""

    rows: DenseArray
    starts: DenseArray
    weights: DenseArray | None = None  # a factor for each of `rows`
    pattern: Pattern | None = None  # the result's pattern, if it is row-sparse


class SegmentReduction(Operator):
    """An operator that reduces the rows of one argument, its *source*, over segments.

    The other arguments, such as ids and offsets, define the segments. If the source is an
    elementwise formula, `fuse` can compute each of its rows as it is added, without storing it.
    """

    source: int  # the position of the source among the arguments

    def row_axes(self, *types: ArrayType) -> int:
        """Return how many leading axes of the source number its rows."""
        return 1

    def needs_stored_rows(self, *types: ArrayType) -> bool:
        """Return whether the source must be stored first, so that it is rounded to its type."""
        return False

    def weights_type(self, *types: ArrayType) -> DType | None:
        """Return the element type of the rows' factors, if they have any."""
        return None

    def reduced(self, x: Expr, result: ArrayType) -> Expr:
        """Return the expression for a segment's result. Its rows `x` are weighted already."""
        return reduce("column", x.cast(sum_type(result.dtype)))

    def segments(self, height: int, *others: Any) -> Segmented:
        """Check the other arguments, and return the segments. The source has `height` rows."""
        raise NotImplementedError
