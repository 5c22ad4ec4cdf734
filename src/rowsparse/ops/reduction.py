"""The base class of reductions, with their type rule and a kernel for any choice of axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rowsparse.arrays.base import Array, Operand
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType, Shape, array_type
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import DType, sum_type
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.eager_kernel import eager_kernel
from rowsparse.engine.elementwise import Elementwise, Unconverted
from rowsparse.engine.rowwise import RowReduction
from rowsparse.kernels.columns import column_sums
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.shape import reshape
from rowsparse.program import expr
from rowsparse.program.program import ADDRESS, EACH, INDEXED, Buffer, Program, build

_TILE = 128  # columns
_MOST_TILED_ROWS = 512  # more rows make enough groups for the threads to share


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

    def runs_alone(self, *types: ArrayType) -> bool:
        return not self.fuses(*types) or self._has_long_rows(*types)

    def _has_long_rows(self, x: ArrayType) -> bool:
        """Return whether this reduces the columns of an array whose rows are several tiles long."""
        return self.direction(x) == "column" and math.prod(x.shape[len(self.axes) :]) >= 4 * _TILE

    def bound(self, *types: ArrayType) -> Callable[..., Operand]:
        if not self.fuses(*types):
            return self.run
        kernel, result = eager_kernel(self, types), self.infer(*types)
        program = _segment_program(self, types[0], ADDRESS)

        def run(x: ConcreteArray) -> Operand:
            data = x._data if isinstance(x, SparseArray) else x
            if isinstance(data, np.ndarray) and 0 < data.size <= _MOST_TILED_ROWS * result.size:
                return _reduce_tiles(program, np.ascontiguousarray(data), result)
            return kernel(x)

        return run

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
        program = _segment_program(self, given)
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
        device, pattern, width = backend(), x._pattern, given.shape[1]
        if self.axes == (1,):
            out, program = device.empty(result.shape, result.dtype), _segment_program(self, given)
            device.run(program, [x._data, out], pattern.count, 1, pattern.indptr)
            return out
        if self.combine == "add":
            terms, finish = _column_steps(self, given)
            values = x._data if terms is None else apply(terms, x._data)
            if finish is None:
                return column_sums(pattern, values, width, result.dtype).reshape(result.shape)
            totals = column_sums(pattern, values, width, sum_type(result.dtype))
            return apply(finish, totals).reshape(result.shape)
        columns, starts, order, _ = pattern.by_column(width)
        out, program = (
            device.zeros(result.shape, result.dtype),
            _segment_program(self, given, INDEXED, INDEXED),
        )
        device.run(program, [(x._data, order), (out, columns.indices)], pattern.count, 1, starts)
        return out


@lru_cache(maxsize=1024)
def _column_steps(op: Reduction, x: ArrayType) -> tuple[Elementwise | None, Elementwise | None]:
    """Return the operators for a sum's terms and for its finish, or None for one that is idle."""
    dtype, count = op.result_type(x.dtype), op.count(x)
    wide = sum_type(dtype)
    terms = Unconverted(op.name, lambda value: op.term(value.cast(wide)), lambda _: wide)
    finish = Unconverted(op.name, lambda total: op.finish(total, count), lambda _: dtype)
    probe = expr.load(0, wide)
    return (
        None if op.term(probe) is probe else terms,
        None if op.finish(probe, count) is probe else finish,
    )


def _reduce_tiles(program: Program, x: np.ndarray, result: ArrayType) -> DenseArray:
    """Reduce the columns of `x`, whose rows have as many elements as the result, tile by tile.

    A tile's totals stay in registers, and the threads share the tiles however few rows there are.
    The last tile overlaps the one before it, so that it too is whole.
    """
    width, tiles = result.size, -(-result.size // _TILE)
    rows, out = x.size // width, CPU.empty((tiles * _TILE,), result.dtype)
    columns = np.minimum(np.arange(0, width, _TILE), width - _TILE) * x.itemsize + CPU.address(x)
    places = np.add.outer(columns, np.arange(0, x.nbytes, width * x.itemsize))
    starts = np.arange(0, places.size + 1, rows)
    CPU.run(program, [([x], places), out], places.size, _TILE, starts)
    out[width - _TILE : width] = out[-_TILE:]
    return out[:width].reshape(result.shape)


@lru_cache(maxsize=1024)
def _segment_program(op: Reduction, x: ArrayType, reads: str = EACH, writes: str = EACH) -> Program:
    """Build the program that reduces each segment of rows to one row.

    `reads` and `writes` say how the rows of its input and its output are addressed.
    """
    dtype = op.result_type(x.dtype)
    total = expr.reduce("column", op.term(expr.load(0, x.dtype).cast(sum_type(dtype))), op.combine)
    return build(
        [Buffer(x.dtype, reads), Buffer(dtype, writes)], {1: op.finish(total, op.count(x))}
    )
