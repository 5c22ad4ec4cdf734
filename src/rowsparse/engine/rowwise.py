"""The two kinds of operator that are row programs, and so can share a kernel."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rowsparse.arrays.types import CSR, DENSE, ArrayType, Shape
from rowsparse.engine.operator import Operator
from rowsparse.program.expr import Expr


class Storage(NamedTuple):
    """How a formula's result is stored."""

    stype: str
    operands: tuple[int, ...] = ()  # whose patterns make a sparse result's
    union: bool = False  # of those patterns; otherwise their intersection
    factors: tuple[int, ...] = ()  # sparse operands whose absence makes the result zero


class RowFormula(Operator):
    """An operator that makes each element from one element of each argument."""

    keeps_zeros = False  # whether the storage rule holds for ordinary zeros, not only absent ones

    def fuses(self, *types: ArrayType) -> bool:
        return True

    def storage(self, *types: ArrayType) -> Storage:
        raise NotImplementedError

    def expression(self, result: ArrayType, *args: Expr) -> Expr:
        raise NotImplementedError

    def sources(self, arg: Shape, result: Shape) -> list[int | None]:
        """For each axis of an argument, the result's axis that it runs along, if any."""
        skipped = len(result) - len(arg)
        return [skipped + a if n == result[skipped + a] else None for a, n in enumerate(arg)]


@dataclass(frozen=True)
class RowReduction(Operator):
    """`finish(combine(term(x)))` over `axes`. Both `term` and `finish` take zero to zero."""

    axes: tuple[int, ...]
    keepdims: bool

    @property
    def combine(self) -> str:
        return "add"

    def term(self, x: Expr) -> Expr:
        return x

    def finish(self, total: Expr, count: int) -> Expr:
        return total

    def count(self, x: ArrayType) -> int:
        return math.prod(x.shape[a] for a in self.axes)

    def split(self, x: ArrayType) -> int:
        """How many leading axes of `x` count as rows."""
        return len(self.axes) if self.direction(x) == "column" else x.ndim - len(self.axes)

    def direction(self, x: ArrayType) -> str | None:
        """Whether this sums all of `x` ("total"), each "row" or each "column"; else None."""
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
