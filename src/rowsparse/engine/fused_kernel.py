"""Kernels that compute new arrays, for one eager call or for several fused steps."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from rowsparse.arrays.base import Operand, Result
from rowsparse.arrays.construction import CLASSES
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, SPARSE, ArrayType
from rowsparse.backends import backend
from rowsparse.backends.dense import DENSE_ARRAYS, DenseArray
from rowsparse.dtypes import sum_type
from rowsparse.engine.graph import Node
from rowsparse.engine.loop_plan import BoundKernel, LoopPlan, best_split
from rowsparse.engine.lower import (
    PRESENCE,
    STORED,
    Domain,
    Lowering,
    direction,
    reduces_over_rows,
)
from rowsparse.engine.rowwise import RowReduction
from rowsparse.program import expr
from rowsparse.program.program import EACH, INDEXED, Buffer, Program, build


class FusedKernel:
    """One kernel that computes the nodes `roots`, which share a `Domain`.

    It reads the nodes in its attribute `leaves`: those that are `ready`, and those that it cannot
    inline. `steps` holds the nodes that it computes.
    """

    def __init__(self, domain: Domain, roots: Sequence[Node], ready: Collection[Node] = ()):
        lowering = Lowering(domain, ready)
        values = [lowering.root(root) for root in roots]
        if _may_split_anywhere(lowering, roots, values):
            lowering.domain = domain._replace(split=best_split(domain, list(lowering.reads)))
        self._results = [
            (
                root.type,
                _output_buffer(domain, root),
                finishing_program(root) if reduces_over_rows(root) else None,
            )
            for root in roots
        ]
        # The results that need more work after the kernel: partial sums, and Python numbers.
        self._unfinished = [
            (k, type, finish)
            for k, (type, _, finish) in enumerate(self._results)
            if finish or type.stype == NUMBER
        ]
        dense = (root.type for root in roots if root.type.stype == DENSE and not domain.support)
        self._huge = [type for type in dense if type.size >= 1 << 31]
        stores = dict(enumerate(values, len(lowering.reads)))
        self.loop_plan = LoopPlan(lowering, stores, [buffer for _, buffer, _ in self._results])
        self.leaves, self.steps = self.loop_plan.leaves, {*lowering.steps, *roots}

    def __call__(
        self, values: Sequence[Operand], into: DenseArray | SparseArray | None = None
    ) -> list[Operand]:
        """Run the kernel on the values of `leaves`, and return those of the roots.

        A single result goes to `into`, if it can be written there directly.
        """
        for type in self._huge if into is None else ():
            backend().empty(type.shape, type.dtype)  # to fail before binding fills an index
        bound = self.loop_plan.bind(values)
        program, operands, pattern, rows, width = bound
        device, group_size = backend(), None
        results: list[Result] = []
        for type, buffer, finish in self._results:
            shape, dtype, stype = type
            if finish:
                group_size = device.block_rows(rows, width)
                out = device.empty((-(-rows // group_size), math.prod(shape)), buffer.dtype)
            elif buffer.rows == INDEXED:
                out = device.zeros(shape, dtype)
            elif into is not None and _can_store_into(into, type, bound):
                out = into._data if isinstance(into, SparseArray) else into
            elif stype in SPARSE:
                assert pattern
                out = device.empty((pattern.count, *(() if stype == CSR else shape[1:])), dtype)
            else:
                out = device.empty(shape, dtype)
            if pattern is None:
                operands.append(out)
                results.append(out)
            else:
                operands.append((out, pattern.indices) if buffer.rows == INDEXED else out)
                results.append(CLASSES[stype]._of(out, pattern, type) if stype in SPARSE else out)
        device.run(program, operands, rows, width, group_size)
        for k, type, finish in self._unfinished:
            results[k] = combine_partials(finish, results[k], type) if finish else results[k].item()
        return results


def _may_split_anywhere(lowering: Lowering, roots: Sequence[Node], values: list[expr.Expr]) -> bool:
    """Return whether the results are the same whichever leading axes count as the rows."""
    domain = lowering.domain
    return (
        domain.support is None
        and all(read.part not in (STORED, PRESENCE) for read in lowering.reads)
        and all(x.op not in ("row", "column", "down") for x in expr.in_order(values))
        and all(reduces_over_rows(root) or root.type.shape == domain.shape for root in roots)
    )


def _output_buffer(domain: Domain, root: Node) -> Buffer:
    """Return the buffer through which the kernel stores `root`."""
    if reduces_over_rows(root):
        wide = direction(root) == "column" and root.types[0].shape == domain.shape
        return Buffer(sum_type(root.type.dtype), EACH, wide)
    scatters = domain.support is not None and root.type.stype not in SPARSE
    return Buffer(root.type.dtype, INDEXED if scatters else EACH, root.type.shape == domain.shape)


def finishing_program(root: Node) -> Program:
    """Return the program that turns the partial sums of a reduction over rows into its result."""
    op, dtype = root.op, root.type.dtype
    assert isinstance(op, RowReduction)
    total = expr.reduce("column", expr.load(0, sum_type(dtype)), op.combine)
    value = op.finish(total, op.count(*root.types))
    return build([Buffer(sum_type(dtype)), Buffer(dtype)], {1: value})


def combine_partials(finish: Program, partials: DenseArray, type: ArrayType) -> DenseArray:
    """Run the second pass of a reduction over rows, on one row of `partials` for each group."""
    groups, width = partials.shape
    if not groups:
        partials, groups = backend().zeros((1, width), partials.dtype), 1
    out = backend().empty(type.shape, type.dtype)
    backend().run(finish, [partials, out], groups, width, groups)
    return out


def _can_store_into(into: DenseArray | SparseArray, type: ArrayType, bound: BoundKernel) -> bool:
    """Return whether the kernel can store into `into` without changing what it has yet to read."""
    if into.dtype != type.dtype or getattr(into, "stype", DENSE) != type.stype:
        return False
    if isinstance(into, SparseArray):
        assert bound.pattern
        if not into._pattern.equals(bound.pattern):
            return False
        into = into._data
    return into.flags.carray and not any(
        np.may_share_memory(x, into) and not (x is into and buffer.rows == EACH)
        for buffer, operand in zip(bound.program.buffers, bound.operands, strict=False)
        if isinstance(x := operand[0] if isinstance(operand, tuple) else operand, DENSE_ARRAYS)
    )
