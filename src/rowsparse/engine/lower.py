"""Lowers connected steps of a graph to the expressions of one row program."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce
from operator import and_, or_
from typing import NamedTuple, TypeAlias

from rowsparse.arrays.types import CSR, DENSE, NUMBER, ROW_SPARSE, SPARSE, Shape
from rowsparse.dtypes import BOOL, INTEGERS, DType
from rowsparse.engine.entry_lowering import finished, reduction_of
from rowsparse.engine.graph import Node, Support, contains, sorted_terms
from rowsparse.engine.rowwise import RowFormula, RowReduction
from rowsparse.program import expr
from rowsparse.program.expr import Expr, in_order
from rowsparse.sizes import are_ones

# For each axis of a node, the domain's axis that it runs along, or None if it is broadcast.
Axes: TypeAlias = tuple[int | None, ...]

# What a read takes from its node.
VALUES = "values"  # the node as a dense array or number, converted if need be
STORED = "stored"  # what a sparse node stores, row by row along the loop
PRESENCE = "presence"  # whether a sparse node stores the loop's current row
MASK = "mask"  # a dense array of where it stores, for a sparse node that does not follow the loop


class Domain(NamedTuple):
    """The iteration space of one kernel.

    A kernel is a loop over the rows of an array of `shape`, and its *domain* says which rows those
    are: all of them, or only those in a support (see `engine.graph`). For a CSR support, the loop
    is over stored entries instead. Results can share a kernel only if they have the same domain.
    """

    shape: Shape
    split: int  # how many leading axes count as rows; the rest make the width
    support: Support | None  # None for a loop over all rows

    @property
    def stype(self) -> str:
        """The storage type of the arrays that make the support, or "dense" if there is none."""
        return next(iter(next(iter(self.support)))).type.stype if self.support else DENSE

    def axes(self, shape: Shape) -> Axes:
        """Return the domain's axes that a value of `shape` runs along. The shape must fit."""
        if shape == self.shape:
            return tuple(range(len(shape)))
        return (*range(self.split), *[None] * (len(shape) - self.split))

    def fits(self, shape: Shape) -> bool:
        """Return whether `shape` is this domain's, or has one element for each of its rows."""
        lead, rest = shape[: self.split], shape[self.split :]
        return shape == self.shape or (lead == self.shape[: self.split] and are_ones(rest))


class Read(NamedTuple):
    """One input buffer of a kernel."""

    node: Node
    view: Shape  # the node's shape, with its axes placed at those of the domain
    part: str  # VALUES, STORED, PRESENCE or MASK


def direction(node: Node) -> str | None:
    """Return the `RowReduction.direction` of a reduction that fuses, or None for other nodes."""
    if node.fuses and isinstance(node.op, RowReduction):
        return node.op.direction(*node.types)
    return None


def reduces_over_rows(node: Node) -> bool:
    """Return whether the node reduces over rows, so that nothing in its kernel can use it."""
    return direction(node) in ("column", "total")


def domain_of(root: Node, ready: Collection[Node] = ()) -> Domain:
    """Return the domain for computing `root`, made wide enough for a row reduction that feeds it.

    The `ready` nodes have been stored already, so the reductions among them do not count.
    """
    body = root.args[0] if reduces_over_rows(root) else root
    split = None
    if direction(root) == "column" and isinstance(root.op, RowReduction):
        split = root.op.split(body.type)
    support = body.support
    if support and split not in (None, 1):
        support = None
    if support:
        split = 1
    seen, stack = set(), [body]
    while stack:
        node = stack.pop()
        if node in seen or node in ready or not node.fuses or reduces_over_rows(node):
            continue
        seen.add(node)
        stack.extend(node.args)
        if isinstance(node.op, RowReduction):
            x = node.args[0]
            domain = Domain(x.type.shape, node.op.split(x.type), support)
            if (
                split in (None, domain.split)
                and domain.fits(body.type.shape)
                and _reduces_along_rows_of(node, domain)
            ):
                return domain
    return Domain(body.type.shape, min(1, body.type.ndim) if split is None else split, support)


def _reduces_along_rows_of(node: Node, domain: Domain) -> bool:
    """Return whether a row reduction runs along the domain's rows."""
    assert isinstance(node.op, RowReduction)
    x = node.args[0]
    return (x.type.shape, node.op.split(x.type)) == domain[:2] and domain.stype != CSR


class Lowering:
    """A builder of the expressions that compute nodes within one domain.

    A node that cannot be inlined becomes a read of an input buffer, and so do the `ready` nodes,
    which have been stored already.
    """

    def __init__(self, domain: Domain, ready: Collection[Node] = ()):
        self.domain, self._ready = domain, ready
        self.steps: set[Node] = set()  # the nodes that were inlined
        self.reads: dict[Read, int] = {}  # the buffer slot of each read
        # The nodes of Python integers, each with an integer type that its value has to fit.
        self.integer_uses: set[tuple[Node, DType]] = set()
        self._values: dict[tuple[Node, Axes], Expr] = {}

    def root(self, node: Node) -> Expr:
        """Return what to store for `node`: if it reduces over rows, each group's partial sum."""
        if not reduces_over_rows(node):
            return self.value(node, self.domain.axes(node.type.shape))
        (x,), op = node.args, node.op
        assert isinstance(op, RowReduction)
        over = (direction(node) or "") if x.type.shape == self.domain.shape else "down"
        return reduction_of(node, over, self.value(x, self.domain.axes(x.type.shape)))

    def value(self, node: Node, axes: Axes) -> Expr:
        """Return the expression for the current element of `node`, which runs along `axes`."""
        # Go backward to find the axes along which each step is used, and then forward to build it.
        order = in_order([node])
        wanted: dict[Node, dict[Axes, list[Axes] | None]] = {node: {axes: None}}
        for step in reversed(order):
            for use in wanted.get(step, ()):
                if (step, use) not in self._values and self._can_inline(step, use):
                    wanted[step][use] = uses = self._argument_axes(step, use)
                    for arg, arg_use in zip(step.args, uses, strict=True):
                        wanted.setdefault(arg, {}).setdefault(arg_use)
        for step in order:
            for use, inner in wanted.get(step, {}).items():
                if inner is not None:
                    self._values[step, use] = self._inline(step, inner)
                elif (step, use) not in self._values:
                    part = STORED if self._follows_loop(step, use) else VALUES
                    self._values[step, use] = expr.load(self.slot(step, use, part), step.type.dtype)
        return self._values[node, axes]

    def slot(self, node: Node, axes: Axes, part: str) -> int:
        """Return the slot of the buffer that reads `part` of `node`, and add it if it is new."""
        sizes = dict(zip(axes, node.type.shape, strict=True))
        view = tuple(sizes.get(a, 1) for a in range(len(self.domain.shape)))
        return self.reads.setdefault(Read(node, view, part), len(self.reads))

    def _follows_loop(self, node: Node, axes: Axes) -> bool:
        """Return whether the node is sparse, and its pattern lines up with the domain's rows."""
        if node.type.stype == ROW_SPARSE:
            return self.domain.stype != CSR and self.domain.split == 1 and axes[0] == 0
        return node.type.stype == CSR == self.domain.stype and axes == (0, 1)

    def _can_inline(self, node: Node, axes: Axes) -> bool:
        """Return whether this kernel can compute the node, so that it need not be read."""
        if not node.fuses or reduces_over_rows(node) or node in self._ready:
            return False
        if node.type.stype in SPARSE and not self._follows_loop(node, axes):
            return False
        if isinstance(node.op, RowReduction):
            lead = zip(axes[: self.domain.split], self.domain.shape, strict=False)
            in_place = all(a == k or n == 1 for k, (a, n) in enumerate(lead))
            return in_place and _reduces_along_rows_of(node, self.domain)
        return True

    def _argument_axes(self, node: Node, axes: Axes) -> list[Axes]:
        """Return the axes that each argument runs along, if the node runs along `axes`."""
        if not isinstance(node.op, RowFormula):
            return [self.domain.axes(self.domain.shape)]
        return [
            tuple(None if a is None else axes[a] for a in node.op.sources(t.shape, node.type.shape))
            for t in node.types
        ]

    def _inline(self, node: Node, uses: list[Axes]) -> Expr:
        """Return the node's expression. Those of its arguments, along `uses`, must exist."""
        op = node.op
        self.steps.add(node)
        args = [self._values[use] for use in zip(node.args, uses, strict=True)]
        if isinstance(op, RowReduction):
            total = reduction_of(node, "row", *args)
            if node.support and (stored := self._in_support(node.support)):
                total = expr.skip_unless(stored, total)
                if op.combine == "max":  # A row that is skipped has the lowest value, and not zero.
                    value = op.finish(total, op.count(*node.types))
                    return expr.where(stored, value, 0).cast(node.type.dtype)
            return finished(node, total)
        assert isinstance(op, RowFormula)
        if node.type.dtype in INTEGERS:
            self.integer_uses |= {(x, node.type.dtype) for x in node.args if x.type.stype == NUMBER}
        value = op.expression(node.type, *args)
        storage = op.storage(*node.types)
        guards = [self._presence(node.args[i], uses[i]) for i in storage.factors]
        if storage.union and node.support:
            guards.append(self._in_support(node.support))
        known = [guard for guard in guards if guard is not None]
        return expr.where(reduce(and_, known), value, 0) if known else value

    def _presence(self, node: Node, axes: Axes) -> Expr | None:
        """Return a test of whether a sparse node stores the current element, or None if it must."""
        if node.support and self._follows_loop(node, axes):
            return self._in_support(node.support)
        return expr.load(self.slot(node, axes, MASK), BOOL)

    def _in_support(self, support: Support) -> Expr | None:
        """Return a test of whether the current row lies in `support`, or None if it must."""
        if self.domain.support and contains(support, self.domain.support):
            return None

        def stores(source: Node) -> Expr:
            return expr.present(self.reads.setdefault(Read(source, (), PRESENCE), len(self.reads)))

        return reduce(or_, (reduce(and_, map(stores, term)) for term in sorted_terms(support)))
