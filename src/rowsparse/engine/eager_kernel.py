"""Runs one operator as a kernel of one step. On small arrays it takes a single native call."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rowsparse.arrays.base import Operand
from rowsparse.arrays.construction import CLASSES
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, NUMBER, SPARSE, ArrayType
from rowsparse.backends import CPU, backend
from rowsparse.backends.cpu.direct import DirectLaunch
from rowsparse.backends.cpu.memory import ALIGNED_FROM
from rowsparse.engine.fused_kernel import FusedKernel
from rowsparse.engine.graph import Node
from rowsparse.engine.lower import domain_of
from rowsparse.engine.operator import Operator
from rowsparse.program.program import INDEXED


def eager_kernel(op: Operator, types: Sequence[ArrayType]) -> Callable[..., Operand]:
    """Return a function that runs `op` on arguments of these types.

    The function also takes `into`, as a `FusedKernel` does, but may return another array.
    """
    inputs = tuple(Node(t) for t in types)
    return kernel_of(inputs, Node(op.infer(*types), op, inputs))


def kernel_of(inputs: Sequence[Node], root: Node) -> Callable[..., Operand]:
    """Return a function of the values of `inputs` that computes `root` in one kernel."""
    kernel = FusedKernel(domain_of(root), [root])
    order = [inputs.index(leaf) for leaf in kernel.leaves]

    def run(*args: Operand, into: ConcreteArray | None = None) -> Operand:
        return kernel([args[k] for k in order], into)[0]

    return _direct(kernel, order, len(inputs), run)


def _direct(
    kernel: FusedKernel, order: list[int], count: int, general: Callable[..., Operand]
) -> Callable[..., Operand]:
    """Return `general` behind a quicker route, if the kernel can read its arguments as they are.

    That route takes small, contiguous arrays, of which the sparse ones share one pattern. The
    kernel has `count` arguments, and `order` has the position of each of its leaves among them.
    """
    plan, ((type, buffer, finish),) = kernel.loop_plan, kernel._results
    shape, dtype, stype = type
    fetches = plan._fetches
    if (
        stype == NUMBER
        or plan._integer_limits
        or (plan._sparse_leaves and not plan._terms)
        or any(fetch.copies for fetch in fetches if fetch)
    ):
        return general
    spread, width = (plan._width, 1) if plan.program.ignores_rows else (1, plan._width)
    stored = () if stype == CSR else shape[1:]
    out_size = math.prod(stored if stype in SPARSE else shape) * dtype.itemsize
    launch = DirectLaunch(plan.program, width)
    last = DirectLaunch(finish, math.prod(shape)) if finish else launch
    most_rows = launch.most_rows
    if not (most_rows and last.most_rows and spread and 0 < out_size < ALIGNED_FROM):
        return general
    if finish:  # With one group, the partial sums are those of an ordinary launch.
        most_rows = min(most_rows, CPU.block_rows(most_rows, width))
    if stype in SPARSE:
        most_rows = min(most_rows, ALIGNED_FROM // out_size * spread)
    dense_rows = plan._rows * spread
    sparse = sorted({order[leaf] for leaf in plan._sparse_leaves})
    if not sparse and not 0 < dense_rows <= most_rows:
        return general
    # A call's values are its arguments, the result, a zero for unused buffers, and the constants.
    rest = (None, 0, *launch.constants)
    places = [order[fetch.leaf] if fetch else count + 1 for fetch in fetches]
    # The last operand is surplus, and makes the getter return a tuple even for one other.
    picks = [*places, count, *range(count + 2, count + len(rest)), count + 1]
    operands_of = itemgetter(*picks)
    indexed = [(k, f.index_from) for k, f in enumerate(fetches) if f and f.index_from]
    scatters = buffer.rows == INDEXED
    if scatters:
        indexed.append((len(fetches), lambda pattern: pattern.indices))
    kind: Any = CLASSES.get(stype)
    allocate, new = np.zeros if scatters else np.empty, object.__new__
    out_shape, out_dtype = (math.prod(shape), buffer.dtype) if finish else (shape, dtype)

    def run(*args: Any, into: ConcreteArray | None = None) -> Operand:
        if backend() is not CPU:
            return general(*args, into=into)
        values, rows = [*args, *rest], dense_rows
        if sparse:
            pattern = args[sparse[0]]._pattern
            for k in sparse:
                if args[k]._pattern is not pattern:
                    return general(*args, into=into)
                values[k] = args[k]._data
            if not 0 < (rows := pattern.count * spread) <= most_rows:
                return general(*args, into=into)
        out = values[count] = allocate((pattern.count, *stored) if kind else out_shape, out_dtype)
        operands = operands_of(values)
        if indexed:
            operands = list(operands)
            for k, index_from in indexed:
                operands[k] = operands[k], index_from(pattern)
        if not launch.call(rows, width, rows, 1, 0, 0, *operands):
            return general(*args, into=into)
        if kind:
            result = new(kind)
            result._data, result._pattern, result._type = out, pattern, type
            return result
        if finish:
            partials, out = out, np.empty(shape, dtype)
            last.call(1, out_shape, 1, 1, 0, 0, partials, out, *last.constants)
        return out

    def run_on_stored(x: Any, into: ConcreteArray | None = None) -> Operand:
        """Do what `run` does, without its lists, for one sparse argument and a sparse result."""
        rows = (pattern := x._pattern).count * spread
        if 0 < rows <= most_rows and backend() is CPU:
            result: Any = new(kind)
            result._data = out = allocate((pattern.count, *stored), dtype)
            result._pattern, result._type = pattern, type
            if launch.call(rows, width, rows, 1, 0, 0, x._data, out):
                return result
        return general(x, into=into)

    is_plain = places == [0] and count == 1 and not (indexed or launch.constants)
    return run_on_stored if kind and is_plain else run
