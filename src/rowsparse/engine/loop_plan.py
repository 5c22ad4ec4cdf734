"""Binds a lowered program to arrays, by working out the loop's rows and each buffer's operand."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, SPARSE, Shape
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import BOOL, INT64
from rowsparse.engine.graph import sorted_terms
from rowsparse.engine.lower import MASK, PRESENCE, STORED, Domain, Lowering, Read
from rowsparse.kernels.storage import flat_positions, to_dense
from rowsparse.program.expr import Expr, in_order
from rowsparse.program.program import EACH, INDEXED, OPTIONAL, SAME, SCALAR, Buffer, Program, build
from rowsparse.sizes import are_ones, is_known

_UNUSED = Buffer(INT64, SCALAR, wide=False)  # fills the slot of a read that the program never makes

# The value of a leaf. Its node's type has settled whether it is a number, a dense array or a sparse
# one, so the code that runs on each call does not check that again.
_LeafValue: TypeAlias = Any
_Conversion: TypeAlias = Callable[[_LeafValue], DenseArray]


class _Fetch(NamedTuple):
    """Says how each call gets the kernel's operand for one input buffer.

    A leaf is an array or a number that the kernel reads and does not compute. The operand is the
    leaf's value, passed through `convert` if there is one. If the kernel gathers from it, it is
    paired with the index array that `index_from` gives.
    """

    leaf: int  # its position in `LoopPlan.leaves`
    convert: _Conversion | None = None
    index_from: Callable[[Pattern], DenseArray] | None = None  # takes the loop's pattern
    # Whether the leaf is sparse and read along the loop, at places that are known only at run time.
    follows_loop: bool = False
    copies: bool = False  # whether `convert` may give other memory than the leaf's values have


class BoundKernel(NamedTuple):
    """A program with the operands of its inputs, and the size of its loop."""

    program: Program
    operands: list[KernelOperand]
    pattern: Pattern | None  # the rows or entries to loop over, or None for a dense domain
    rows: int
    width: int


class Layout(NamedTuple):
    """A program that takes its inputs without conversion, so it can be bound once and reused."""

    program: Program
    sources: list[int | None]  # the position of each buffer's value, or None if it is never read
    rows_per_row: int  # how many of the loop's rows make one of the domain's
    width: int


class LoopPlan:
    """One kernel's program, and how to feed it from the values of `leaves`.

    `stores` maps buffer slots to the expressions that are written there. A slot is either one of
    the lowering's reads, which is updated in place, or one of the `outputs`, which come after them.
    """

    def __init__(self, lowering: Lowering, stores: Mapping[int, Expr], outputs: Sequence[Buffer]):
        self.domain = domain = lowering.domain
        used = {x.attr for x in in_order(stores.values()) if x.op in ("load", "present")}
        reads = [read if s in used or s in stores else None for read, s in lowering.reads.items()]
        terms = sorted_terms(domain.support or frozenset())
        sparse_nodes = [r.node for r in reads if r and r.part in (STORED, PRESENCE)]
        sparse_nodes += [node for term in terms for node in term]
        self.leaves = list(dict.fromkeys([*(read.node for read in reads if read), *sparse_nodes]))
        self._sparse_leaves = sorted({self.leaves.index(node) for node in sparse_nodes})
        self._terms = [[self.leaves.index(node) for node in term] for term in terms]
        self._integer_limits = [
            (self.leaves.index(node), np.iinfo(dtype.name))
            for node, dtype in lowering.integer_uses
            if node in self.leaves and dtype != INT64
        ]
        self._stype = domain.stype
        self._rows = math.prod(domain.shape[: domain.split])
        self._width = 1 if self._stype == CSR else math.prod(domain.shape[domain.split :])
        inputs = [self._input(read) if read else (_UNUSED, None) for read in reads]
        self._fetches = [fetch for _, fetch in inputs]
        self.program = build([*(buffer for buffer, _ in inputs), *outputs], stores)
        self._variants: dict[tuple[int, ...], Program] = {}

    def _input(self, read: Read) -> tuple[Buffer, _Fetch]:
        """Return the buffer for a read, and the recipe for its operand."""
        node, view, part = read
        leaf, (shape, split, _) = self.leaves.index(node), self.domain
        dtype = BOOL if part == MASK else node.type.dtype
        if node.type.stype == NUMBER:
            return Buffer(dtype, SCALAR, wide=False), _Fetch(leaf)
        if part == PRESENCE:  # never loaded, so any array will do
            return Buffer(INT64, EACH), _Fetch(
                leaf, lambda x: x._pattern.indices, follows_loop=True
            )
        steps: list[_Conversion] = []
        if part == STORED:
            steps.append(attrgetter("_data"))
        elif node.type.stype in SPARSE:
            steps.append(_stored_mask if part == MASK else to_dense)
        copies = part != STORED and bool(steps)
        if self._stype == CSR:
            index = None if part == STORED else _csr_index(view, shape)
            rows = EACH if part == STORED else INDEXED if index else SAME
            return Buffer(dtype, rows, rows == EACH), _Fetch(
                leaf, _chain(steps), index, part == STORED, copies
            )
        lead, rest = view[:split], view[split:]
        same = are_ones(lead) and (lead != shape[:split] or (not node.type.shape and bool(shape)))
        wide = not are_ones(rest) or (self._width == 1 and not same)
        full = (*(lead if same else shape[:split]), *(shape[split:] if wide else rest))
        if full != node.type.shape and (full != view or (wide and self._stype != DENSE)):
            steps.append(partial(_broadcast_view, view=view, full=full, stored=part == STORED))
        indexed = not same and part != STORED and self._stype != DENSE
        buffer = Buffer(dtype, SAME if same else INDEXED if indexed else EACH, wide)
        index = attrgetter("indices") if indexed else None
        copies = copies or math.prod(full) != math.prod(view)
        return buffer, _Fetch(leaf, _chain(steps), index, part == STORED, copies)

    def bind(self, values: Sequence[_LeafValue]) -> BoundKernel:
        """Bind the program to the values of `leaves`. The caller appends the outputs' operands."""
        for leaf, limits in self._integer_limits:
            if not limits.min <= values[leaf] <= limits.max:
                raise ValueError(f"the Python integer {values[leaf]} does not fit {limits.dtype}")
        pattern, places = self._align(values) if self._sparse_leaves else (None, {})
        operands: list[KernelOperand] = []
        scattered = []
        for fetch in self._fetches:
            if fetch is None:
                operands.append(0)
                continue
            leaf, convert, index_from, follows_loop, _ = fetch
            x = convert(values[leaf]) if convert else values[leaf]
            if index_from:
                assert pattern
                operands.append((x, index_from(pattern)))
            elif places and follows_loop and (index := places.get(leaf)) is not None:
                scattered.append(len(operands))
                operands.append((x, index))
            else:
                operands.append(x)
        program = self._variant(tuple(scattered)) if scattered else self.program
        rows, width = pattern.count if pattern else self._rows, self._width
        if program.ignores_rows:
            rows, width = rows * width, 1
        return tuple.__new__(BoundKernel, (program, operands, pattern, rows, width))

    def layout(self) -> Layout | None:
        """Return a `Layout` with which a caller can launch the program without calling `bind`.

        The result is None if an operand needs a check or a copy at each call, if the loop is over
        CSR entries, or if more than one leaf is sparse. The caller supplies the index of each
        indexed buffer. In a loop over the sparse leaf's rows, that is the leaf's ids. In a loop
        over all rows, it is each row's position among the stored ones, or -1.
        """
        fetches = [fetch for fetch in self._fetches if fetch]
        simple = len(self._sparse_leaves) <= 1 and self._stype != CSR and not self._integer_limits
        if not simple or any(fetch.copies for fetch in fetches):
            return None
        following = tuple(
            k for k, fetch in enumerate(self._fetches) if fetch and fetch.follows_loop
        )
        program = self._variant(following) if following and not self._terms else self.program
        leaves = [fetch.leaf if fetch else None for fetch in self._fetches]
        if program.ignores_rows:
            return Layout(program, leaves, self._width, 1)
        return Layout(program, leaves, 1, self._width)

    def _variant(self, scattered: tuple[int, ...]) -> Program:
        """Return the program in which these slots have an index array, and may lack some rows."""
        if scattered not in self._variants:
            buffers = enumerate(self.program.buffers)
            changed = [b._replace(rows=OPTIONAL) if s in scattered else b for s, b in buffers]
            self._variants[scattered] = self.program.with_buffers(changed)
        return self._variants[scattered]

    def _align(
        self, values: Sequence[SparseArray]
    ) -> tuple[Pattern | None, dict[int, DenseArray | None]]:
        """Return the pattern to loop over, and where each sparse leaf stores that pattern's rows.

        A leaf that stores exactly those rows has None, or no entry. Only sparse values are read.
        """
        if not self._terms:
            return None, {
                k: _places_of_all_rows(values[k]._pattern, self._rows) for k in self._sparse_leaves
            }
        if len(patterns := {values[k]._pattern for k in self._sparse_leaves}) == 1:
            return patterns.pop(), {}
        found: dict[tuple[Pattern, Pattern], DenseArray | None] = {}

        def merge(a: Pattern, b: Pattern, union: bool) -> Pattern:
            merged, found[merged, a], found[merged, b] = _merged(a, b, union)
            return merged

        terms = [
            reduce(partial(merge, union=False), [values[k]._pattern for k in term])
            for term in self._terms
        ]
        pattern = reduce(partial(merge, union=True), terms)
        others = {k: values[k]._pattern for k in self._sparse_leaves}
        for other in others.values():
            if (pattern, other) not in found:
                found[pattern, other] = _places_in(pattern, other)
        return pattern, {k: found[pattern, other] for k, other in others.items()}


def _merged(a: Pattern, b: Pattern, union: bool) -> tuple[Pattern, Any, Any]:
    """Return `a.merge(b, union)`. A recording cannot wait to see whether the patterns are equal."""
    if a is b or is_known(a.count + b.count):
        return a.merge(b, union)
    indices, indptr, *places = backend().merge(a.indices, a.indptr, b.indices, b.indptr, union)
    return Pattern(indices, None if a.indptr is None else indptr), places[0], places[1]


def _places_in(a: Pattern, b: Pattern) -> DenseArray | None:
    """Return `a.places_in(b)`, under the same condition as `_merged`."""
    if a is b or is_known(a.count + b.count):
        return a.places_in(b)
    return backend().find(a.indices, a.indptr, b.indices, b.indptr)


def best_split(domain: Domain, reads: Sequence[Read]) -> int:
    """Return the split of a dense domain with which the fewest operands have to be written out."""

    def misfits(split: int) -> int:
        parts = slice(split), slice(split, None)
        return sum(
            not are_ones(read.view[part]) and read.view[part] != domain.shape[part]
            for read in reads
            for part in parts
        )

    return min(range(1, len(domain.shape)), key=misfits, default=domain.split)


def _chain(steps: list[_Conversion]) -> _Conversion | None:
    """Compose at most two conversions, in order. The result is None if there are none."""
    if len(steps) < 2:
        return steps[0] if steps else None
    first, second = steps
    return lambda x: second(first(x))


def _broadcast_view(x: DenseArray, view: Shape, full: Shape, stored: bool) -> DenseArray:
    """Return `x` reshaped to `view` and broadcast to `full`, the shape that its buffer has.

    If `stored` is set, `x` holds a sparse array's stored rows and keeps their number. The broadcast
    is a view, of which the backend copies only the rows that the loop reads.
    """
    if stored:
        view, full = (x.shape[0], *view[1:]), (x.shape[0], *full[1:])
    return x.reshape(view) if view == full else np.broadcast_to(x.reshape(view), full)


def _stored_mask(x: SparseArray) -> DenseArray:
    """Return a dense array of bools that is true where `x` stores a value."""
    ones = backend().empty(x._data.shape, BOOL)
    ones[...] = True
    return to_dense(x._of(ones, x._pattern, x._type._replace(dtype=BOOL)))


def _csr_index(view: Shape, shape: Shape) -> Callable[[Pattern], DenseArray] | None:
    """Return a function that locates each entry of a CSR pattern in a dense operand.

    The operand has the shape `view`. The result is None if it has only one element.
    """
    if view[0] != 1 and view[1] != 1:
        return partial(flat_positions, width=shape[1])
    if view[0] != 1:
        return lambda pattern: pattern.entry_rows
    return (lambda pattern: pattern.indices) if view[1] != 1 else None


def _places_of_all_rows(pattern: Pattern, height: int) -> DenseArray | None:
    """Return each of `height` rows' position in `pattern`, or -1. If it has all, return None."""
    if pattern.count == height:
        return None
    return backend().places_of_rows(pattern.indices, pattern.count, height)
