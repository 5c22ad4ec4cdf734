"""Matrix products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, TRANSPOSED, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOATS, DType, compute_type, number_type, promote
from rowsparse.engine.calls import implements
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.elementwise import quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.rowwise import Segmented, SegmentReduction
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.rows import dot_rows, rows_at
from rowsparse.kernels.segments import bound_weighted_sum, segment_sum
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.arithmetic import multiply
from rowsparse.ops.retain import table_head
from rowsparse.ops.shape import Transpose, dense_head, reshape, transpose
from rowsparse.ops.storage import asarray, with_type
from rowsparse.ops.sums import sum, unbroadcast


@dataclass(frozen=True)
class CSRProduct(SegmentReduction):
    """The dense product `a @ b` of a CSR matrix and a dense or row-sparse matrix or vector."""

    name = "matmul"
    source = 1

    def rows_read(self) -> dict[int, int]:
        return {1: 0}

    def weights_type(self, *types: ArrayType) -> DType:
        return types[0].dtype

    def segments(self, height: int, *others: Any) -> Segmented:
        (a,) = others
        return Segmented(a._pattern.indices, a._pattern.indptr, a._data)

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        return array_type(a.shape[:1] + b.shape[1:], promote(a.dtype, b.dtype))

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        (a, b), result = types, self.infer(*types)
        if b.stype != DENSE:
            return self.run
        add = bound_weighted_sum(b.shape[1:], b.dtype, a.dtype, result.dtype, False)
        return lambda x, y: add((y, (p := x._pattern).indices), x._data, p.count, p.indptr)

    def run(self, a: CSRArray, b: DenseArray | RowSparseArray) -> DenseArray:
        assert a._pattern.indptr is not None
        rows = rows_at(b, a._pattern.indices)
        return segment_sum(rows, a._pattern.indptr, promote(a.dtype, b.dtype), a._data)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        a, b = call.args
        if g.shape != call.out.shape or type_of(g).stype != ROW_SPARSE:
            g = dense_head(g, call)
        return apply(TransposedProduct(), a, g) if i else _matrix_gradient(call, g, b)


@dataclass(frozen=True)
class TransposedProduct(Operator):
    """The product `a.T @ b` of a CSR matrix `a` and a dense or row-sparse matrix or vector `b`.

    The result is row-sparse. It has a row for each column that `a` uses in the stored rows of `b`.
    """

    name = "matmul"
    stored_rows_from = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        return array_type(a.shape[1:] + b.shape[1:], promote(a.dtype, b.dtype), ROW_SPARSE)

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        (a, b), result = types, self.infer(*types)
        if b.stype != DENSE:
            return self._with_row_sparse
        add = bound_weighted_sum(b.shape[1:], b.dtype, a.dtype, result.dtype, True)

        def run(x: CSRArray, y: DenseArray) -> RowSparseArray:
            used, starts, order, rows = x._pattern.by_column(a.shape[1])
            return RowSparseArray._of(
                add((y, rows), (x._data, order), len(rows), starts), used, result
            )

        return run

    def _with_row_sparse(self, a: CSRArray, b: RowSparseArray) -> RowSparseArray:
        height, rows = a.shape[1], rows_at(b, a._pattern.entry_rows)
        stored = np.flatnonzero(rows.index >= 0)
        ids = a._pattern.indices[stored]
        columns, starts, order = backend().sort_into_segments(ids, height, stored)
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
    """Return `left @ right.T` as the gradient of the CSR matrix in the product `call`.

    It is dense, unless it is needed only at the entries that the matrix stores (see `is_local`).
    """
    if call.local[0]:
        return apply(SampledProduct(), call.args[0], left, right)
    if left.ndim == 1:
        left, right = (reshape(x, (x.shape[0], 1)) for x in (left, right))
    return apply(DenseProduct(), left, apply(Transpose(2), right))


@dataclass(frozen=True)
class SampledProduct(Operator):
    """The product `left @ right.T`, computed only at the entries that a CSR matrix stores."""

    name = "matmul_gradient"

    def rows_read(self) -> dict[int, int]:
        return {2: 0}

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[0].shape, quotient_type(*types[1:]), CSR)

    def run(
        self, like: CSRArray, left: DenseArray | RowSparseArray, right: DenseArray | RowSparseArray
    ) -> CSRArray:
        result, pattern = self.infer(*map(type_of, (like, left, right))), like._pattern
        data = dot_rows(
            rows_at(left, pattern.entry_rows), rows_at(right, pattern.indices), result.dtype
        )
        return CSRArray._of(data, pattern, result)


@dataclass(frozen=True)
class DenseProduct(Operator):
    """The array library's own product of two operands that have two or more dimensions each."""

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

    def run(self, a: ConcreteArray, b: ConcreteArray) -> DenseArray:
        dtype = promote(a.dtype, b.dtype)
        left, right = (with_type(to_dense(x), compute_type(dtype)) for x in (a, b))
        with np.errstate(all="ignore"):
            return with_type(left @ right, dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        g, other = dense_head(g, call), apply(Transpose(2), asarray(call.args[1 - i], DENSE))
        full = apply(self, other, g) if i else apply(self, g, other)
        return unbroadcast(full, full.shape, call.args[i].shape)


def _turned(x: Array) -> Array:
    """Swap the last two axes of a batch of row or column vectors, which takes only a reshape."""
    return reshape(x, (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _dense_product(a: Array, b: Array) -> Array:
    """Return the dense product `a @ b`.

    If one operand is a batch of looked-up rows and the other a batch of vectors, the product is
    written as a multiplication and a sum. `fuse` can then compute it without storing the rows.
    """
    dtype = DenseProduct().infer(type_of(a), type_of(b)).dtype
    if dtype in FLOATS and type_of(a).stype == type_of(b).stype == DENSE:
        for rows, vector, axis in ((a, b, -1), (b, a, -2)):
            if not isinstance(rows, Tracer) or rows.ndim < 3 or vector.shape[axis] != 1:
                continue
            if rows._is_from_lookup(False):
                return sum(multiply(rows, _turned(vector)), axis, keepdims=True)
            if rows._is_from_lookup(True):
                rows = transpose(rows, [*range(rows.ndim - 2), -1, -2])
                return _turned(sum(multiply(rows, vector), -3 - axis, keepdims=True))
    return apply(DenseProduct(), a, b)


@implements("matmul")
def matmul(a: ArrayLike, b: ArrayLike) -> Result:
    """Return the matrix product `a @ b`, by NumPy's rules for shapes.

    A CSR matrix or its transpose, times a dense or row-sparse matrix or vector, has a sparse
    kernel, and the transpose is never written out. Any other product with a sparse operand is
    computed densely, with a `StorageFallbackWarning`. The gradient of `b` in `csr @ b` is
    row-sparse.

    Args:
        a: The left operand, with at least one dimension.
        b: The right operand, with at least one dimension.

    Returns:
        The product, which is row-sparse for `csr.T @ b` with a sparse kernel, and dense otherwise.

    Raises:
        ValueError: If an operand has no dimensions, or the shapes do not fit together.
        TypeError: If an operand is not numeric or both are bool.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> a = rs.asarray([[1.0, 0.0, 2.0], [0.0, 0.0, 3.0]], "csr")
        >>> rs.matmul(a, np.ones(3))
        array([3., 3.])
        >>> product = rs.matmul(a.T, np.ones(2))
        >>> product.indices, product.data
        (array([0, 2]), array([1., 5.]))
    """
    x, y = array_operand(a, "a", transposed=True), array_operand(b, "b", transposed=True)
    if not x.shape or not y.shape or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise ValueError(f"matmul cannot multiply a of shape {x.shape} by b of shape {y.shape}")
    if y.ndim <= 2 and type_of(y).stype in (DENSE, ROW_SPARSE):
        if type_of(x).stype == CSR:
            return apply(CSRProduct(), x, y)
        if type_of(x).stype == TRANSPOSED:
            return apply(TransposedProduct(), x.T, y)
    left = reshape(x, (1, *x.shape)) if x.ndim == 1 else x
    product = _dense_product(left, reshape(y, (*y.shape, 1)) if y.ndim == 1 else y)
    *batch, rows, columns = product.shape
    return reshape(product, (*batch, *[rows] * (x.ndim > 1), *[columns] * (y.ndim > 1)))
