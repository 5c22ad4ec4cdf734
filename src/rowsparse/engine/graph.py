"""The graph of a trace's operator calls, which holds types and no data.

The *support* of a value is the set of rows (for CSR, of entries) where it may be other than zero.
Which rows an array stores is known only at run time, so a support is kept as a formula over the
patterns of sparse nodes. For sparse `a`, `b` and `c`, the support of `a * b + c` is "the rows that
both `a` and `b` store, and those that `c` stores". A kernel needs to compute only those rows.
"""

from __future__ import annotations

import itertools
from functools import reduce
from typing import TypeAlias

from rowsparse.arrays.types import DENSE, ROW_SPARSE, SPARSE, ArrayType
from rowsparse.engine.operator import Operator
from rowsparse.engine.rowwise import RowFormula, RowReduction

# A support is a union of terms, each of which is the intersection of its nodes' patterns. No term
# contains another, so equivalent formulas give equal supports.
Support: TypeAlias = frozenset[frozenset["Node"]]

_numbers = itertools.count()


class Node:
    """A value in a graph: an input, which has no `op`, or the result of calling `op` on `args`."""

    def __init__(self, type: ArrayType, op: Operator | None = None, args: tuple[Node, ...] = ()):
        self.type, self.op, self.args = type, op, args
        self.number = next(_numbers)  # orders the nodes by their creation
        self.types = tuple(arg.type for arg in args)
        self.fuses = op is not None and op.fuses(*self.types)
        self.support = self._support()

    def _support(self) -> Support | None:
        """Work out this node's support, which is None if it may be other than zero anywhere.

        Dense values have a support too if they come from the row sums of a sparse array.
        """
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
    """Return whether `inner` lies within `outer`, whatever the patterns turn out to be."""
    return _union(outer, inner) == outer


def sorted_terms(support: Support) -> list[list[Node]]:
    """Return the terms of a support in an order that is the same in every process."""
    terms = [sorted(term, key=lambda node: node.number) for term in support]
    return sorted(terms, key=lambda term: [node.number for node in term])
