"""Lowers the steps around a lookup to one row program, which loops over the lookup's entries.

The *entries* are the positions along the leading axes of an array, and each has a row. The loop may
take any of them in any order, so every array is read through an index. A gather is then only a
further index, and the steps that make its table are computed just for the rows that it reads.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from rowsparse.arrays.types import DENSE, Shape
from rowsparse.dtypes import FLOAT32, sum_type
from rowsparse.engine.graph import Node
from rowsparse.engine.rowwise import Gather, RowFormula, RowReduction
from rowsparse.program import expr
from rowsparse.program.expr import Expr

# For each axis of a node, the axis that it runs along, or None if it has size 1. Those that number
# the rows count from 0, and those within a row are negative.
Axes: TypeAlias = tuple[int | None, ...]

# The most products of looked-up rows that are added in float32. A row's are spread over 16 lanes.
_SHORT_SUMS = {"row": 256, "column": 16, "total": 0}

# What a loop does with the rows of its body.
STORES = "stores"  # It stores each.
READS = "reads"  # It reduces each to one value.
SUMS = "sums"  # It reduces all of them over groups of entries.
PICKS = "picks"  # It reads only some.


class RowIndex(NamedTuple):
    """Says which row of an array belongs to each entry.

    The row is given by the entry's position along `axes`. An array that feeds a gather's table has
    only axis 0. Its row is the id that `outer` picks from `ids`, which must be below `height`.
    """

    axes: tuple[int, ...]
    ids: Node | None = None
    height: int = 0
    outer: RowIndex | None = None


class EntryRead(NamedTuple):
    """One input buffer of a loop over entries."""

    node: Node
    rows: RowIndex
    columns: tuple[int, ...]  # the axes within a row that the node runs along
    is_computed: bool = False  # whether it is a row reduction that needs a loop of its own first


def reduction_of(node: Node, over: str, x: Expr, *, is_whole: bool = False) -> Expr:
    """Return the total of a `RowReduction` whose argument is `x`, before its `finish`.

    With `is_whole`, no second pass will add to it, so it need not have 64 bits.
    """
    op = node.op
    assert isinstance(op, RowReduction)
    # Each product is rounded to float32 anyway, and a few additions add errors of that same size.
    is_dot = node.follows_lookup and x.op == "mul" and x.dtype == FLOAT32 and op.term(x) is x
    if is_dot and is_whole and op.count(*node.types) <= _SHORT_SUMS[over]:
        return Expr(over, FLOAT32, (x,), op.combine)
    return expr.reduce(over, op.term(x.cast(sum_type(node.type.dtype))), op.combine)


def finished(node: Node, total: Expr) -> Expr:
    """Return the value of a `RowReduction`, given its total."""
    assert isinstance(node.op, RowReduction)
    return node.op.finish(total, node.op.count(*node.types)).cast(node.type.dtype)


class EntryLowering:
    """The expression for the rows of `body`, whose first `split` axes number the entries.

    Args:
        body: A dense node.
        split: The number of those axes.
        ready: Nodes that have been stored already.
        loop: `STORES`, `READS`, `SUMS` or `PICKS`.

    Attributes:
        reads: The buffer slot of each read.
        steps: The nodes that were inlined.
        lookups: The ids of each gather among them, with the height of its table.
        value: The expression.
    """

    def __init__(self, body: Node, split: int, ready: Collection[Node], loop: str):
        shape, self.ready = body.type.shape, ready
        self.lead, self.row, self._loop = shape[:split], shape[split:], loop
        self._row_axes = _long_axes(self.row, -len(self.row))
        axes = (*_long_axes(self.lead, 0), *self._row_axes)
        self.whole_lead, self.whole_row = _divided(axes)
        self.reads: dict[EntryRead, int] = {}
        self.steps: set[Node] = set()
        self.lookups: dict[tuple[Node, int], None] = {}
        self._values: dict[tuple[Node, RowIndex, Axes], Expr] = {}
        top = RowIndex(self.whole_lead)
        self.value = (self._inline if loop == STORES else self._value)(body, top, axes)

    def _value(self, node: Node, frame: RowIndex, axes: Axes) -> Expr:
        """Return the current element of a node, whose `axes` refer to those of `frame`."""
        if (key := (node, frame, axes)) not in self._values:
            lead, columns = _divided(axes)
            can_compute = node not in self.ready and self._can_compute(node, frame, axes)
            is_apart = can_compute and (x := _reduced_rows(node)) is not None and x != self.row
            if can_compute and not is_apart:
                self._values[key] = self._inline(*key)
            else:
                read = EntryRead(node, frame._replace(axes=lead), columns, is_apart)
                slot = self.reads.setdefault(read, len(self.reads))
                self._values[key] = expr.load(slot, node.type.dtype)
        return self._values[key]

    def _can_compute(self, node: Node, frame: RowIndex, axes: Axes) -> bool:
        """Return whether to compute a node inside the loop, instead of reading it from memory.

        A node is read if the loop would otherwise compute each of its values many times over.
        """
        lead, columns = _divided(axes)
        if node.op is None or columns not in ((), self.whole_row):
            return False
        is_repeated = lead != frame.axes
        if isinstance(node.op, Gather):
            table, count = node.args[0], node.args[1].type.ndim
            is_aligned = not _divided(axes[:count])[1] and not _divided(axes[count:])[0]
            is_plain = table in self.ready or not is_row_wise(table)
            return table.type.stype == DENSE and is_aligned and (is_plain or not is_repeated)
        if node.is_dense_formula and not (node.op.passes and (lead or columns)):
            return True  # It is a view or a scalar.
        if is_repeated or not is_row_wise(node):
            return False
        if frame.ids is not None:  # With more ids than rows, it is less work to make the table.
            return frame.ids.type.size <= frame.height and (node.is_dense_formula or not columns)
        if self._loop == SUMS:
            # A single value for each entry is stored, since other sums are likely to need it too.
            return node.is_dense_formula and bool(columns or not self.whole_row)
        is_alike = self._loop == PICKS or _reduced_rows(node) == self.row
        return node.is_dense_formula or (not columns and is_alike)

    def _inline(self, node: Node, frame: RowIndex, axes: Axes) -> Expr:
        op = node.op
        self.steps.add(node)
        if isinstance(op, Gather):
            (table, ids), count = node.args, node.args[1].type.ndim
            height, outer = table.type.shape[0], frame._replace(axes=_divided(axes[:count])[0])
            self.lookups[ids, height] = None
            return self._value(table, RowIndex((0,), ids, height, outer), (0, *axes[count:]))
        if isinstance(op, RowReduction):
            inner = (*axes[: op.split(*node.types)], *self._row_axes)
            return finished(
                node, reduction_of(node, "row", self._value(node.args[0], frame, inner))
            )
        assert isinstance(op, RowFormula)
        args = []
        for x in node.args:
            sources = op.sources(x.type.shape, node.type.shape)
            args.append(
                self._value(x, frame, tuple(None if a is None else axes[a] for a in sources))
            )
        return op.expression(node.type, *args)


def is_row_wise(node: Node) -> bool:
    """Return whether any row of a node can be computed on its own."""
    return node.is_dense_formula or _reduced_rows(node) is not None


def _reduced_rows(node: Node) -> Shape | None:
    """Return the shape of the dense rows that a node reduces, if that is what it does."""
    if isinstance(op := node.op, RowReduction) and op.direction(x := node.types[0]) == "row":
        return x.shape[op.split(x) :] if x.stype == DENSE and x.size and not node.support else None
    return None


def _long_axes(shape: Shape, first: int) -> Axes:
    """Number the axes of `shape` from `first` on, with None for each axis of size 1."""
    return tuple(None if n == 1 else a for a, n in enumerate(shape, first))


def _divided(axes: Axes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return those of `axes` that number the rows, and those within a row."""
    used = [a for a in axes if a is not None]
    return tuple(a for a in used if a >= 0), tuple(a for a in used if a < 0)
