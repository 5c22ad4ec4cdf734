"""The graph of a trace's operator calls, which holds types and no data.

The *support* of a value is the set of rows (for CSR, of entries) where it may be other than zero.
Which rows an array stores is known only at run time, so a support is kept as a formula over the
patterns of sparse nodes. For sparse `a`, `b` and `c`, the support of `a * b + c` is "the rows that
both `a` and `b` store, and those that `c` stores". A kernel needs to compute only those rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import reduce
from typing import TypeAlias

from rowsparse.arrays.types import DENSE, NUMBER, ROW_SPARSE, SPARSE, ArrayType
from rowsparse.dtypes import INTEGERS
from rowsparse.engine.operator import Operator
from rowsparse.engine.rowwise import Gather, RowFormula, RowReduction
from rowsparse.program.expr import in_order
from rowsparse.sizes import Values, at_values

# A support is a union of terms, each of which is the intersection of its nodes' patterns. No term
# contains another, so equivalent formulas give equal supports.
Support: TypeAlias = frozenset[frozenset["Node"]]

# Shorter rows are gathered first, so that vectors can then run across them.
_SHORTEST_GATHERED_ROW = 4

_numbers = itertools.count()


class Node:
    """A value in a graph: an input, which has no `op`, or the result of calling `op` on `args`."""

    def __init__(self, type: ArrayType, op: Operator | None = None, args: tuple[Node, ...] = ()):
        self.type, self.op, self.args = type, op, args
        self.number = next(_numbers)  # orders the nodes by their creation
        self.types = tuple(arg.type for arg in args)
        # Whether a loop over entries can compute it, as `engine.entry_lowering` describes.
        self.is_dense_formula = self._is_dense_formula()
        # If it is made from the rows of a lookup, the number of its last axes that form a row.
        self.row_ndim = self._row_ndim()
        self.follows_lookup = bool(self.row_ndim) or self._reduces_lookup()
        self.fuses = op is not None and op.fuses(*self.types) and not self.follows_lookup
        self.support = self._support()

    def _is_dense_formula(self) -> bool:
        if not isinstance(self.op, RowFormula) or not self.op.fuses(*self.types):
            return False
        allowed = (DENSE,) if self.type.dtype in INTEGERS else (DENSE, NUMBER)  # which must fit
        return self.type.stype in allowed and all(
            x.type.stype in allowed and not x.support for x in self.args
        )

    def _row_ndim(self) -> int:
        op, shape = self.op, self.type.shape
        if isinstance(op, Gather) and self.types[0].stype == DENSE and self.type.size:
            row = self.types[0].shape[1:]
            return len(row) if math.prod(row) >= _SHORTEST_GATHERED_ROW else 0
        for x in self.args if self.is_dense_formula and self.type.size else ():
            assert isinstance(op, RowFormula)
            last = [*range(len(shape) - x.row_ndim, len(shape))]
            if x.row_ndim and op.sources(x.type.shape, shape)[-x.row_ndim :] == last:
                return x.row_ndim
        return 0

    def _reduces_lookup(self) -> bool:
        """Return whether this reduces looked-up rows, over all or none of a row's own axes."""
        if not isinstance(self.op, RowReduction) or not (x := self.args[0]).row_ndim:
            return False
        within = sum(a >= x.type.ndim - x.row_ndim for a in self.op.axes)
        return bool(self.op.axes) and within in (0, x.row_ndim)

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


def nodes_at(nodes: Iterable[Node], sizes: Values) -> dict[Node, Node]:
    """Return a copy of each of `nodes` and of all that they need, with these sizes in its types."""
    copies: dict[Node, Node] = {}
    for node in sorted(in_order(nodes), key=lambda x: x.number):
        args = tuple(copies[x] for x in node.args)
        copies[node] = Node(at_values(node.type, sizes), at_values(node.op, sizes), args)
    return copies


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
