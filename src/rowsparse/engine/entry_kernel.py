"""Kernels that fuse a lookup with the steps around it, so that its rows are never stored.

They loop over the lookup's entries, which `entry_lowering.py` defines.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rowsparse.arrays.base import Operand
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import DENSE, NUMBER, Shape
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import CurrentBackend, backend
from rowsparse.backends.cpu.recorder import Recorder
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import DType, sum_type
from rowsparse.engine.entry_lowering import (
    PICKS,
    READS,
    STORES,
    SUMS,
    EntryLowering,
    EntryRead,
    RowIndex,
    finished,
    is_row_wise,
    reduction_of,
)
from rowsparse.engine.fused_kernel import combine_partials, finishing_program
from rowsparse.engine.graph import Node
from rowsparse.engine.rowwise import Gather, RowReduction, SegmentReduction
from rowsparse.program.expr import Expr, load
from rowsparse.program.program import EACH, INDEXED, SAME, SCALAR, Buffer, build

Values = Mapping[Node, Any]  # the array or number for each node that a kernel reads


def _offsets(shape: Shape, strides: Shape) -> DenseArray:
    """Return the offset of each element of an array that has these strides, in one vector."""
    if isinstance(device := backend(), Recorder):
        return device.offsets(shape, strides)
    return _kept_offsets(shape, strides, device)


@lru_cache(maxsize=64)
def _kept_offsets(shape: Shape, strides: Shape, device: CurrentBackend) -> DenseArray:
    total = np.zeros((), np.int64)
    for count, stride in zip(shape, strides, strict=True):
        total = np.add.outer(total, np.arange(count) * stride)
    return device.from_host(total.flatten())


def _strides(lead: Shape, axes: Sequence[int]) -> Shape:
    """Return the strides, in elements, of an array that is broadcast along all but `axes`."""
    return tuple(
        [math.prod([lead[b] for b in axes if b > a]) * (a in axes) for a in range(len(lead))]
    )


def _groups(lead: Shape, axes: tuple[int, ...]) -> tuple[DenseArray | None, DenseArray]:
    """Return the order of the entries for a reduction over these axes, and the groups' starts."""
    kept = [a for a in range(len(lead)) if a not in axes]
    count, size = (math.prod([lead[a] for a in some]) for some in (kept, axes))
    starts, last = _offsets((count + 1,), (size,)), [*kept, *axes]
    if last == sorted(last):
        return None, starts
    strides = _strides(lead, range(len(lead)))
    return _offsets(tuple(lead[a] for a in last), tuple(strides[a] for a in last)), starts


class _Loop:
    """A row program that loops over entries, and builds its operands from the leaves' values.

    Args:
        lowering: The lowered steps, which say what buffers the program reads.
        value: The expression to store. It may load each entry's weight from the next slot.
        out: The buffer that `value` is stored to.
        has_order: Whether `run` will be given an `order`, which selects and arranges the entries.
        weights: The element type of the weights, or None if there are none.
    """

    def __init__(
        self,
        lowering: EntryLowering,
        value: Expr,
        out: Buffer,
        has_order: bool,
        weights: DType | None = None,
    ):
        self._lead, self._row, self._whole = lowering.lead, lowering.row, lowering.whole_lead
        self.count, self.width = math.prod(self._lead), math.prod(self._row)
        self._reads, self._whole_row = list(lowering.reads), lowering.whole_row
        self._inner = {
            x.node: _row_reduction(x.node, lowering.ready, PICKS)
            for x in self._reads
            if x.is_computed
        }
        buffers = [self._buffer(read, has_order) for read in self._reads]
        self._kinds = [x.rows for x in buffers]
        buffers += [] if weights is None else [Buffer(weights, EACH, wide=False)]
        self._program = build([*buffers, out], {len(buffers): value})
        self.steps: set[Node] = lowering.steps.union(
            self._inner, *(x.steps for x in self._inner.values())
        )
        self._lookups = list(lowering.lookups)
        leaves = [x.node for x in self._reads if not x.is_computed] + [x for x, _ in self._lookups]
        self.leaves: list[Node] = [*leaves, *(y for x in self._inner.values() for y in x.leaves)]

    def _buffer(self, read: EntryRead, has_order: bool) -> Buffer:
        node, rows, columns, is_computed = read
        if node.type.stype == NUMBER:
            return Buffer(node.type.dtype, SCALAR, wide=False)
        is_in_order = is_computed or (rows == RowIndex(self._whole) and not has_order)
        kind = EACH if is_in_order else INDEXED if rows.axes else SAME
        return Buffer(node.type.dtype, kind, bool(columns))

    def _index(self, rows: RowIndex, ids: Mapping[Any, Any], known: dict[RowIndex, Any]) -> Any:
        """Return the row for each entry of this run, or None if that is the entry's own number."""
        if rows not in known:
            if rows.outer is None:
                whole = self._index(RowIndex(self._whole), ids, known)
                inner = _offsets(self._lead, _strides(self._lead, rows.axes))
            elif rows.axes:
                whole, inner = self._index(rows.outer, ids, known), ids[rows.ids, rows.height]
            else:
                return self._index(RowIndex(()), ids, known)
            known[rows] = inner if whole is None else backend().take(inner, whole)
        return known[rows]

    def run(
        self,
        values: Values,
        out: DenseArray,
        order: DenseArray | None = None,
        groups: DenseArray | int | None = None,
        weights: DenseArray | None = None,
    ) -> DenseArray:
        """Fill and return `out`. The loop takes the entries in `order`, or else all."""
        ids = {key: _checked_ids(values, *key) for key in self._lookups}
        known, count = (
            {RowIndex(self._whole): order},
            self.count if order is None else order.shape[0],
        )
        operands: list[KernelOperand] = []
        for (node, rows, columns, is_computed), kind in zip(self._reads, self._kinds, strict=True):
            if is_computed:
                x = backend().empty((count,), node.type.dtype)
                index = self._index(rows, ids, known)
                self._inner[node].run(
                    values, x, backend().arange(count) if index is None else index
                )
            else:
                x = values[node]
                if kind != SCALAR and (
                    columns not in ((), self._whole_row) or not x.flags.c_contiguous
                ):
                    x = self._as_rows(x, columns)
            operands.append((x, self._index(rows, ids, known)) if kind == INDEXED else x)
        operands += [out] if weights is None else [weights, out]
        backend().run(self._program, operands, count, self.width, groups)
        return out

    def _as_rows(self, x: DenseArray, columns: tuple[int, ...]) -> DenseArray:
        """Return an array with one leading axis, and with whole rows unless it has no columns."""
        row = [n if a in columns else 1 for a, n in enumerate(self._row, -len(self._row))]
        x = x.reshape((x.size // math.prod(row), *row))
        return np.broadcast_to(x, (x.shape[0], *self._row)) if columns else x


def _checked_ids(values: Values, node: Node, height: int) -> DenseArray:
    is_checked = node.op is not None and node.op.ids_below == height
    return (values[node] if is_checked else as_ids(values[node], height, "ids")).reshape((-1,))


@dataclass
class EntryKernel:
    """One kernel that computes a node, from the values of `leaves`. It computes `steps` too."""

    leaves: list[Node]
    steps: set[Node]
    compute: Callable[[Values], Operand]

    def __call__(self, values: Sequence[Operand]) -> list[Operand]:
        """Run the kernel."""
        return [self.compute(dict(zip(self.leaves, values)))]  # noqa: B905


def entry_kernel(root: Node, ready: Collection[Node]) -> EntryKernel | None:
    """Return a kernel that computes `root` in a loop over entries, or None if none applies."""
    op = root.op
    if isinstance(op, SegmentReduction):
        return _segment_kernel(root, op, ready)
    if isinstance(op, Gather):
        table, ids = root.args
        if (
            table in ready
            or not is_row_wise(table)
            or not root.type.size
            or ids.type.size > table.type.shape[0]
        ):
            return None
        return _storing_kernel(root, ids.type.ndim, ready)
    if not root.follows_lookup:
        return None
    if isinstance(op, RowReduction):
        return _reducing_kernel(root, op, ready)
    is_view = op is not None and not op.passes and root.args[0] in ready
    return None if is_view else _storing_kernel(root, root.type.ndim - root.row_ndim, ready)


def _kernel(
    root: Node, loop: _Loop, compute: Callable[[Values], Operand], *more: Node
) -> EntryKernel:
    return EntryKernel([*dict.fromkeys([*loop.leaves, *more])], {root, *loop.steps}, compute)


def _storing_kernel(root: Node, split: int, ready: Collection[Node]) -> EntryKernel:
    """Return a kernel that stores every row of `root`, whose first `split` axes number the rows."""
    lowering, (shape, dtype, _) = EntryLowering(root, split, ready, STORES), root.type
    loop = _Loop(lowering, lowering.value, Buffer(dtype), False)
    return _kernel(root, loop, lambda values: loop.run(values, backend().empty(shape, dtype)))


def _row_reduction(root: Node, ready: Collection[Node], kind: str) -> _Loop:
    """Return the loop that reduces each row of the node's argument."""
    assert isinstance(root.op, RowReduction)
    (x,) = root.args
    lowering = EntryLowering(x, x.type.ndim - len(root.op.axes), ready, kind)
    value = finished(root, reduction_of(root, "row", lowering.value, is_whole=True))
    return _Loop(lowering, value, Buffer(root.type.dtype, wide=False), kind == PICKS)


def _reducing_kernel(root: Node, op: RowReduction, ready: Collection[Node]) -> EntryKernel:
    """Return a kernel that reduces looked-up rows within each row, across entries, or both."""
    (x,), (shape, dtype, _) = root.args, root.type
    split = x.type.ndim - x.row_ndim
    lead, axes = x.type.shape[:split], tuple(a for a in op.axes if a < split)
    if not axes:
        loop = _row_reduction(root, ready, READS)
        return _kernel(root, loop, lambda values: loop.run(values, backend().empty(shape, dtype)))
    lowering, is_wide = EntryLowering(x, split, ready, SUMS), axes == op.axes
    total = reduction_of(
        root, "column" if is_wide else "total", lowering.value, is_whole=len(axes) < split
    )
    if len(axes) < split:
        has_order = axes != tuple(range(split - len(axes), split))
        loop = _Loop(lowering, finished(root, total), Buffer(dtype, EACH, is_wide), has_order)

        def in_groups(values: Values) -> DenseArray:
            return loop.run(values, backend().empty(shape, dtype), *_groups(lead, axes))

        return _kernel(root, loop, in_groups)
    loop, finish = (
        _Loop(lowering, total, Buffer(total.dtype, EACH, is_wide), False),
        finishing_program(root),
    )

    def in_two_passes(values: Values) -> DenseArray:
        size = backend().block_rows(loop.count, loop.width)
        partials = backend().empty((-(-loop.count // size), root.type.size), total.dtype)
        return combine_partials(finish, loop.run(values, partials, None, size), root.type)

    return _kernel(root, loop, in_two_passes)


def _segment_kernel(
    root: Node, op: SegmentReduction, ready: Collection[Node]
) -> EntryKernel | None:
    """Return a kernel that computes each source row of a segment reduction as it adds it.

    The result is None if the source has to be stored, or if there is no step to fuse.
    """
    x, others = root.args[op.source], [y for k, y in enumerate(root.args) if k != op.source]
    if x.type.stype != DENSE or not x.type.size or op.needs_stored_rows(*root.types):
        return None
    split, picks = op.row_axes(*root.types), op.source in op.rows_read()
    lowering = EntryLowering(x, split, ready, PICKS if picks else SUMS)
    if not any(y.op and y.op.passes for y in lowering.steps) and not any(
        y.is_computed for y in lowering.reads
    ):
        return None
    value, weights = lowering.value, op.weights_type(*root.types)
    if weights is not None:
        wide = sum_type(root.type.dtype)
        value = value.cast(wide) * load(len(lowering.reads), weights).cast(wide)
    loop = _Loop(lowering, op.reduced(value, root.type), Buffer(root.type.dtype), True, weights)
    whole = _Loop(lowering, lowering.value, Buffer(x.type.dtype), False) if picks else None

    def compute(values: Values) -> Operand:
        given = [values[y] for y in others]
        rows, starts, factors, pattern = op.segments(loop.count, *given)
        if whole and rows.shape[0] > loop.count:  # Then it is less work to compute each row once.
            given.insert(op.source, whole.run(values, backend().empty(*x.type[:2])))
            return op.run(*given)
        out = backend().empty((starts.shape[0] - 1, *lowering.row), root.type.dtype)
        loop.run(values, out, rows, starts, factors)
        return out if pattern is None else RowSparseArray._of(out, pattern, root.type)

    return _kernel(root, loop, compute, *others)
