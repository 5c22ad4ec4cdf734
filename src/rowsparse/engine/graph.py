"""The calls of a trace, as a graph of types."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import TypeAlias

from rowsparse.arrays.types import DENSE, ROW_SPARSE, SPARSE, ArrayType
from rowsparse.engine.operator import Operator
from rowsparse.engine.rowwise import RowFormula, RowReduction

# Where a value may be other than zero: a union of intersections of the patterns of sparse nodes.
# No term contains another, so equal sets of rows have equal supports.
Support: TypeAlias = frozenset[frozenset["Node"]]

_numbers = itertools.count()


class Node:
    """An input (with no `op`) or the result of a call."""

    def __init__(self, type: ArrayType, op: Operator | None = None, args: tuple[Node, ...] = ()):
        self.type, self.op, self.args = type, op, args
        self.number = next(_numbers)
        self.types = tuple(arg.type for arg in args)
        self.fuses = op is not None and op.fuses(*self.types)
        self.support = self._support()

    def _support(self) -> Support | None:
        """Dense values have a support too if they come from the row sums of a sparse array."""
        op = self.op if self.fuses else None
        if isinstance(op, RowReduction) and op.direction(*self.types) == "row":
            return self.args[0].support if op.split(*self.types) == 1 else None
        if isinstance(op, RowFormula) and (self.type.stype in SPARSE or op.keeps_zeros):
            types = self.types
            if self.type.stype == DENSE:
                types = tuple(
                    t._replace(stype=ROW_SPARSE) if arg.support and t.stype == DENSE else t
                    for arg, t in zip(self.args, types, strict=True)
                )
            storage = op.storage(*types)
            if storage.operands and (self.type.stype in SPARSE or storage.stype == ROW_SPARSE):
                supports = [self.args[i].support or frozenset() for i in storage.operands]
                return reduce(_union if storage.union else _intersection, supports)
        return frozenset({frozenset({self})}) if self.type.stype in SPARSE else None


def _union(a: Support, b: Support) -> Support:
    terms = a | b
    return frozenset(term for term in terms if not any(other < term for other in terms))


def _intersection(a: Support, b: Support) -> Support:
    return _union(frozenset(x | y for x in a for y in b), frozenset())


def contains(outer: Support, inner: Support) -> bool:
    return _union(outer, inner) == outer


def in_sequence(support: Support) -> list[list[Node]]:
    """The terms of a support in an order that is the same in every process."""
    terms = [sorted(term, key=lambda node: node.number) for term in support]
    return sorted(terms, key=lambda term: [node.number for node in term])
