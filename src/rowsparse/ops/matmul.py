"""Matrix products."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, TRANSPOSED, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.dtypes import compute_type, number_type, promote
from rowsparse.engine.calls import implements
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.elementwise import quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.rows import dot_rows, rows_at
from rowsparse.kernels.segments import segment_sum
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.retain import table_head
from rowsparse.ops.shape import Transpose, dense_head, reshape
from rowsparse.ops.storage import asarray, with_type
from rowsparse.ops.sums import unbroadcast


@dataclass(frozen=True)
class CSRProduct(Operator):
    """`a @ b` for a CSR matrix and a dense or row-sparse matrix or vector."""

    name = "matmul"

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        return array_type(a.shape[:1] + b.shape[1:], promote(a.dtype, b.dtype))

    def run(self, a: Array, b: Array) -> Array:
        rows = rows_at(b, a._pattern.indices)
        return segment_sum(rows, a._pattern.indptr, promote(a.dtype, b.dtype), a._data)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        a, b = call.args
        if g.shape != call.out.shape or type_of(g).stype != ROW_SPARSE:
            g = dense_head(g, call)
        return apply(TransposedProduct(), a, g) if i else _matrix_gradient(call, g, b)


@dataclass(frozen=True)
class TransposedProduct(Operator):
    """`a.T @ b` for the same operands. It stores the columns that `a` uses in the rows of `b`."""

    name = "matmul"

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        return array_type(a.shape[1:] + b.shape[1:], promote(a.dtype, b.dtype), ROW_SPARSE)

    def run(self, a: Array, b: Array) -> Array:
        height, pattern = a.shape[1], a._pattern
        rows = rows_at(b, pattern.entry_rows)
        if type_of(b).stype == DENSE:
            columns, starts, order = pattern.column_segments(height)
        else:
            met = np.flatnonzero(rows.index >= 0)
            columns, starts, order = backend().sort_into_segments(pattern.indices[met], height, met)
        rows = rows._replace(index=rows.index[order])
        data = segment_sum(rows, starts, promote(a.dtype, b.dtype), a._data, order)
        return row_sparse(data, Pattern(columns), height)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        a, b = call.args
        if i == 0 and not call.local[0]:
            return _matrix_gradient(call, b, dense_head(g, call))
        g = table_head(g, call.out, a)
        return apply(CSRProduct(), a, g) if i else _matrix_gradient(call, b, g)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return (
            local.get(0, True) and local.get(1, True)
            if types[1].stype != DENSE
            else local.get(0, True)
        )


def _matrix_gradient(call: ForwardCall, left: Array, right: Array) -> Array:
    """`left @ right.T`, the gradient of a product's CSR matrix: dense, unless that is local."""
    if call.local[0]:
        return apply(SampledProduct(), call.args[0], left, right)
    if left.ndim == 1:
        left, right = (reshape(x, (x.shape[0], 1)) for x in (left, right))
    return apply(DenseProduct(), left, apply(Transpose(2), right))


@dataclass(frozen=True)
class SampledProduct(Operator):
    """`left @ right.T` at the entries that a CSR matrix stores."""

    name = "matmul_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[0].shape, quotient_type(*types[1:]), CSR)

    def run(self, *args: Array) -> Array:
        like, left, right = args
        result, pattern = self.infer(*map(type_of, args)), like._pattern
        data = dot_rows(
            rows_at(left, pattern.entry_rows), rows_at(right, pattern.indices), result.dtype
        )
        return CSRArray._of(data, pattern, result)


@dataclass(frozen=True)
class DenseProduct(Operator):
    """The array library's own product, of operands with two or more dimensions."""

    name = "matmul"

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ValueError(f"matmul cannot broadcast shapes {a.shape} and {b.shape}") from None
        dtype = number_type(promote(a.dtype, b.dtype), "the type of a product")
        return array_type((*batch, a.shape[-2], b.shape[-1]), dtype)

    def why_dense(self, *types: ArrayType) -> str | None:
        if all(t.stype == DENSE for t in types):
            return None
        return "only csr, or its transpose, times a dense or row_sparse array has a sparse path"

    def run(self, a: Array, b: Array) -> Array:
        dtype = promote(a.dtype, b.dtype)
        a, b = (with_type(to_dense(x), compute_type(dtype)) for x in (a, b))
        with np.errstate(all="ignore"):
            return with_type(a @ b, dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        g, other = dense_head(g, call), apply(Transpose(2), asarray(call.args[1 - i], DENSE))
        full = apply(self, other, g) if i else apply(self, g, other)
        return unbroadcast(full, full.shape, call.args[i].shape)


@implements("matmul")
def matmul(a: Any, b: Any) -> Result:
    """`a @ b`. CSR times a dense or row-sparse array is dense; with `a.T` it is row-sparse.

    The gradient of `b` in `csr @ b` is row-sparse.
    """
    a, b = array_operand(a, "a", transposed=True), array_operand(b, "b", transposed=True)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul cannot multiply a of shape {a.shape} by b of shape {b.shape}")
    if b.ndim <= 2 and type_of(b).stype in (DENSE, ROW_SPARSE):
        if type_of(a).stype == CSR:
            return apply(CSRProduct(), a, b)
        if type_of(a).stype == TRANSPOSED:
            return apply(TransposedProduct(), a.T, b)
    left = reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    product = apply(DenseProduct(), left, reshape(b, (*b.shape, 1)) if b.ndim == 1 else b)
    *batch, rows, columns = product.shape
    return reshape(product, (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)))
