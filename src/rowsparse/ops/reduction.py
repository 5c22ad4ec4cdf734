"""The base class of reductions, with their type rule and a kernel for any choice of axes."""

import math
from dataclasses import dataclass
from functools import lru_cache

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType, Shape, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import DType, sum_type
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.rowwise import RowReduction
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.shape import reshape
from rowsparse.program import expr
from rowsparse.program.program import EACH, INDEXED, Buffer, Program, build


@dataclass(frozen=True)
class Reduction(RowReduction):
    """A reduction of one array of any storage type.

    A reduction over everything, each row or each column fuses as a row program. `run` handles the
    other choices of axes, as a reduction over segments.
    """

    keeps_rows = False  # whether row-sparse stays so with `keepdims`, unless axis 0 is reduced

    def result_type(self, dtype: DType) -> DType:
        """Return the element type of the result for an argument of type `dtype`."""
        raise NotImplementedError

    def infer(self, *types: ArrayType) -> ArrayType:
        (x,) = types
        sparse = self.keeps_rows and self.keepdims and x.stype == ROW_SPARSE and 0 not in self.axes
        return array_type(
            self._shape(x.shape), self.result_type(x.dtype), x.stype if sparse else DENSE
        )

    def _shape(self, shape: Shape) -> Shape:
        """Return the shape that the reduction makes of `shape`."""
        if self.keepdims:
            return tuple(1 if a in self.axes else n for a, n in enumerate(shape))
        return tuple(n for a, n in enumerate(shape) if a not in self.axes)

    def with_axes(self, y: Array) -> Array:
        """Return `y`, the result or its head gradient, with the reduced axes in place at size 1."""
        if self.keepdims:
            return y
        sizes = iter(y.shape)
        return reshape(
            y, [1 if a in self.axes else next(sizes) for a in range(y.ndim + len(self.axes))]
        )

    def run(self, x: ConcreteArray) -> DenseArray | RowSparseArray:
        given = type_of(x)
        result = self.infer(given)
        if isinstance(x, CSRArray) and given.stype == CSR and self.axes:
            return self._run_csr(x, given, result)
        data = x._data if isinstance(x, RowSparseArray) else to_dense(x)
        last = max(self.axes, default=data.ndim - 1)
        outer = [a for a in range(last + 1) if a not in self.axes]
        groups, size = (math.prod(data.shape[a] for a in axes) for axes in (outer, self.axes))
        lined_up = data.transpose([*outer, *self.axes, *range(last + 1, data.ndim)])
        out = backend().empty(self._shape(data.shape), result.dtype)
        program = _segment_program(self, given, EACH, EACH)
        starts = backend().arange(groups + 1) * size
        backend().run(
            program, [lined_up, out], groups * size, math.prod(data.shape[last + 1 :]), starts
        )
        if not isinstance(x, RowSparseArray) or 0 in self.axes:
            return out
        sparse = row_sparse(out, x._pattern, given.shape[0])
        return to_dense(sparse) if result.stype == DENSE else sparse

    def _run_csr(self, x: CSRArray, given: ArrayType, result: ArrayType) -> DenseArray:
        """Reduce each row or each column of a CSR matrix, reading only its stored values."""
        out, pattern = backend().zeros(result.shape, result.dtype), x._pattern
        operands: list[KernelOperand]
        if self.axes == (1,):
            program, operands = _segment_program(self, given, EACH, EACH), [x._data, out]
            starts = pattern.indptr
        else:
            columns, starts, order, _ = pattern.by_column(given.shape[1])
            program = _segment_program(self, given, INDEXED, INDEXED)
            operands = [(x._data, order), (out, columns.indices)]
        backend().run(program, operands, pattern.count, 1, starts)
        return out


@lru_cache(maxsize=1024)
def _segment_program(op: Reduction, x: ArrayType, reads: str, writes: str) -> Program:
    """Build the program that reduces each segment of rows to one row.

    `reads` and `writes` say how the rows of its input and its output are addressed.
    """
    dtype = op.result_type(x.dtype)
    total = expr.reduce("column", op.term(expr.load(0, x.dtype).cast(sum_type(dtype))), op.combine)
    return build(
        [Buffer(x.dtype, reads), Buffer(dtype, writes)], {1: op.finish(total, op.count(x))}
    )
