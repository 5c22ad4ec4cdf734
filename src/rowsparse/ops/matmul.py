"""Matrix products."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import (
    CSR,
    DENSE,
    ROW_SPARSE,
    TRANSPOSED,
    TRANSPOSED_RESULT,
    TRANSPOSED_ROWS,
    TRANSPOSES,
    ArrayType,
    array_type,
)
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL, FLOATS, DType, number_type, promote
from rowsparse.engine.dispatch import apply, array_operand, operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.rowwise import Segmented, SegmentReduction
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.products import (
    csr_by_table,
    dense_product,
    product_kernel,
    sampled_product,
    transposed_by_table,
)
from rowsparse.kernels.segments import bound_weighted_sum
from rowsparse.kernels.storage import to_dense
from rowsparse.kernels.tables import copied_rows
from rowsparse.ops.arithmetic import multiply
from rowsparse.ops.retain import RESTRICT, table_head
from rowsparse.ops.shape import Transpose, dense_head, expand, reshape, transpose
from rowsparse.ops.storage import asarray, dense_fallback
from rowsparse.ops.sums import sum, unbroadcast


def _product_type(a: ArrayType, b: ArrayType) -> DType:
    return number_type(promote(a.dtype, b.dtype), "the type of a product")


def _stype(x: Array) -> str:
    return type_of(x).stype


def _flip(x: Array) -> Array:
    """Return the transpose of a matrix. A vector is its own."""
    return apply(Transpose(2), x) if x.ndim == 2 else x


def _column(x: Array) -> Array:
    """Return a vector as a matrix of one column, and a matrix as it is."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape), 1))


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
        return array_type(a.shape[:1] + b.shape[1:], _product_type(a, b))

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        (a, b), result = types, self.infer(*types)
        if b.stype != DENSE:
            return self.run
        add = bound_weighted_sum(b.shape[1:], b.dtype, a.dtype, result.dtype)

        def run(x: CSRArray, y: DenseArray) -> DenseArray:
            if not y.flags.c_contiguous:
                return csr_by_table(x, y, result.dtype)
            pattern: Any = x._pattern
            return add((y, pattern.indices), x._data, pattern.count, pattern.indptr)

        return run

    def run(self, a: CSRArray, b: DenseArray | RowSparseArray) -> DenseArray:
        return csr_by_table(a, b, promote(a.dtype, b.dtype))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        a, b = call.args
        if g.shape != call.out.shape or _stype(g) != ROW_SPARSE:
            g = dense_head(g, call)
        return apply(TransposedProduct(), a, g) if i else _outer_gradient(a, g, b, call.local[0])


@dataclass(frozen=True)
class TransposedProduct(Operator):
    """The product `a.T @ b` of a CSR matrix `a` and a dense or row-sparse matrix or vector `b`.

    The result is row-sparse. It has a row for each column that `a` uses in the stored rows of `b`.
    """

    name = "matmul"
    stored_rows_from = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        return array_type(a.shape[1:] + b.shape[1:], _product_type(a, b), ROW_SPARSE)

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        dtype = _product_type(*types)
        return lambda a, b: transposed_by_table(a, b, dtype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        a, b = call.args
        if i == 0 and not call.local[0]:
            return _outer_gradient(a, b, dense_head(g, call), False)
        g = table_head(g, call.out, a)
        return apply(CSRProduct(), a, g) if i else _outer_gradient(a, b, g, True)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local.get(0, True) and (types[1].stype == DENSE or local.get(1, True))


@dataclass(frozen=True)
class Product(Operator):
    """The product of two matrices or vectors in any storage, which may be lazy transposes."""

    name = "matmul"
    takes_transposes = True

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        stype, _ = product_kernel(a.stype, b.stype, a.ndim)
        return array_type(a.shape[:-1] + b.shape[1:], _product_type(a, b), stype)

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        a, b = types
        kernel, dtype = product_kernel(a.stype, b.stype, a.ndim)[1], _product_type(a, b)
        return lambda x, y: kernel(x, y, dtype)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        a, b = types
        if a.stype == ROW_SPARSE and a.ndim == 2 and b.stype != TRANSPOSED_ROWS:
            return local.get(0, True)  # The result has the rows of `a`, whatever `b` stores.
        if b.stype == TRANSPOSED_ROWS and (a.stype != ROW_SPARSE or a.ndim == 1):
            return local.get(1, True)
        return all(local.values())

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        (a, b), out, local = call.args, call.out, call.local[i]
        types = [type_of(a), type_of(b)]
        if _stype(out) == DENSE:
            g = dense_head(g, call)
        elif self.is_local(types, {i: local}):
            g = _restricted(g, out)
        if i and types[0].stype == TRANSPOSED_RESULT and types[1].stype in (DENSE, ROW_SPARSE):
            return apply(TransposedProduct(), a, g)  # which is row-sparse, as for any CSR matrix
        if a.ndim == b.ndim == 1:
            return multiply(g, call.args[1 - i])
        x, other = call.args[i], call.args[1 - i]
        if x.ndim == 1:
            found = _product(_flip(a) if i else b, expand(g, out.shape))
        else:
            if other.ndim == 1:
                g = expand(g, out.shape)
            else:
                g, other = (_flip(g), _flip(a)) if i else (g, b)
                if g.shape[1] != other.shape[1]:  # The head is constant along the summed axis.
                    other = sum(other, 1, keepdims=True)
            left, right = (other, g) if i else (g, other)
            found = _outer_gradient(x, left, right, local)
        is_kept = types[i].stype != DENSE or _stype(found) == ROW_SPARSE
        return found if is_kept else asarray(found, DENSE)


def _product(a: Array, b: Array) -> Array:
    """Return the product of two matrices or vectors, by the operator for their storage."""
    if (left := type_of(a).stype) in (CSR, TRANSPOSED) and type_of(b).stype in (DENSE, ROW_SPARSE):
        return apply(CSRProduct(), a, b) if left == CSR else apply(TransposedProduct(), _flip(a), b)
    return apply(Product(), a, b)


def _restricted(g: Array, out: Array) -> Array:
    """Return the head gradient `g` of a sparse result in its storage, as far as it is stored."""
    if (g.shape, _stype(g)) == (out.shape, _stype(out)):
        return g
    if _stype(out) in TRANSPOSES:
        return _flip(_restricted(_flip(g), _flip(out)))
    return apply(RESTRICT, g, out)


def _outer_gradient(x: Array, left: Array, right: Array, local: bool) -> Array:
    """Return `left @ right.T` as the gradient of the matrix `x`. Vectors count as columns.

    If the gradient is `local`, it is computed only where `x` is stored (see `Operator.is_local`).
    """
    if _stype(x) in TRANSPOSES:  # A CSR gradient would otherwise have a row for each column.
        return _flip(_outer_gradient(_flip(x), right, left, local))
    if local and _stype(x) == CSR:
        return apply(SampledProduct(), x, left, right)
    left, right = _column(left), _column(right)
    if local and _stype(left) in (DENSE, ROW_SPARSE):
        left = apply(RESTRICT, left, apply(StoredRows(), x))
    return _product(left, _flip(right))


@dataclass(frozen=True)
class StoredRows(Operator):
    """Makes a column with the stored rows of a row-sparse matrix. Its values are left unset."""

    name = "select_rows"
    passes = 0
    differentiable = False

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type((types[0].shape[0], 1), BOOL, ROW_SPARSE)

    def run(self, x: RowSparseArray) -> RowSparseArray:
        return row_sparse(backend().empty((x._pattern.count, 1), BOOL), x._pattern, x.shape[0])


@dataclass(frozen=True)
class SampledProduct(Operator):
    """The product `left @ right.T`, computed only at the entries that a CSR matrix stores."""

    name = "matmul_gradient"
    takes_transposes = True

    def rows_read(self) -> dict[int, int]:
        return {2: 0}

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[0].shape, quotient_type(*types[1:]), CSR)

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        result = self.infer(*types)
        return lambda like, left, right: CSRArray._of(
            sampled_product(like, left, right, result.dtype), like._pattern, result
        )

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        if i == 0:
            return None
        g = apply(RESTRICT, g, call.out)
        return _product(g if i == 1 else _flip(g), call.args[3 - i])

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return True


@dataclass(frozen=True)
class BatchProduct(Operator):
    """The products of two batches of matrices, whose leading axes are broadcast together.

    If an operand is row-sparse along the first of those axes, so is the result.
    """

    name = "matmul"

    def infer(self, *types: ArrayType) -> ArrayType:
        a, b = types
        left, right = a.shape[:-2], b.shape[:-2]
        try:
            is_plain = not left or not right or left == right
            batch = left or right if is_plain else np.broadcast_shapes(left, right)
        except ValueError:
            raise ValueError(f"matmul cannot broadcast shapes {a.shape} and {b.shape}") from None
        shape = (*batch, a.shape[-2], b.shape[-1])
        is_sparse = any(t.stype == ROW_SPARSE and _spans_batch(t, shape) for t in types)
        return array_type(shape, _product_type(a, b), ROW_SPARSE if is_sparse else DENSE)

    def why_dense(self, *types: ArrayType) -> str | None:
        shape = self.infer(*types).shape
        if all(t.stype == DENSE or _spans_batch(t, shape) for t in types):
            return None
        return "broadcasting repeats the stored values"

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        result = self.infer(*types)
        if result.stype == DENSE:
            return lambda a, b: dense_product(to_dense(a), to_dense(b), result.dtype)
        spans = [_spans_batch(t, result.shape) for t in types]
        sparse = [k for k, t in enumerate(types) if spans[k] and t.stype == ROW_SPARSE]

        def run(*args: Any) -> RowSparseArray:
            pattern = args[sparse[0]]._pattern.merge(args[sparse[-1]]._pattern, union=False)[0]

            def matrices(x: ConcreteArray, is_picked: bool) -> DenseArray:
                if isinstance(x, RowSparseArray) and x._pattern is pattern and is_picked:
                    return x._data
                return copied_rows(x, pattern.indices) if is_picked else to_dense(x)  # type: ignore[arg-type]

            a, b = map(matrices, args, spans)
            return RowSparseArray._of(dense_product(a, b, result.dtype), pattern, result)

        return run

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        other = call.args[1 - i]
        if _stype(call.out) == DENSE or _stype(g) != ROW_SPARSE or g.shape != call.out.shape:
            is_local = _stype(call.out) == ROW_SPARSE and self.is_local(
                [type_of(x) for x in call.args], {i: call.local[i]}
            )
            g = apply(RESTRICT, g, call.out) if is_local else dense_head(g, call)
        other = _swapped(asarray(other, DENSE) if other.ndim == 2 else other)
        full = apply(self, other, g) if i else apply(self, g, other)
        return unbroadcast(full, full.shape, call.args[i].shape)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return all(local[k] or types[k].stype == DENSE for k in local)


def _spans_batch(x: ArrayType, result: tuple[int, ...]) -> bool:
    """Return whether the first axis of an operand is the first axis of a batch of products."""
    return x.ndim == len(result) and x.shape[0] == result[0]


def _swapped(x: Array) -> Array:
    """Return a batch of matrices with each of them transposed."""
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def _turned(x: Array) -> Array:
    """Swap the last two axes of a batch of row or column vectors, which takes only a reshape."""
    return reshape(x, (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _over_lookup(a: Array, b: Array) -> Array | None:
    """Return `a @ b` as a multiplication and a sum, which `fuse` computes without storing rows.

    That needs a batch of looked-up rows and a batch of vectors. Otherwise the result is None.
    """
    dtype = BatchProduct().infer(type_of(a), type_of(b)).dtype
    if dtype in FLOATS and _stype(a) == _stype(b) == DENSE:
        for rows, vector, axis in ((a, b, -1), (b, a, -2)):
            if not isinstance(rows, Tracer) or rows.ndim < 3 or vector.shape[axis] != 1:
                continue
            if rows._is_from_lookup(False):
                return sum(multiply(rows, _turned(vector)), axis, keepdims=True)
            if rows._is_from_lookup(True):
                return _turned(sum(multiply(_swapped(rows), vector), -3 - axis, keepdims=True))
    return None


def _by_one_matrix(a: Array, b: Array) -> Array:
    """Return the dense product of a batch and one matrix, as a single product of matrices."""
    if b.ndim > 2:
        *batch, inner, width = b.shape
        side_by_side = transpose(b, [b.ndim - 2, *range(b.ndim - 2), -1])
        flat = _product(a, reshape(side_by_side, (inner, math.prod(batch) * width)))
        product = reshape(asarray(flat, DENSE), (a.shape[0], *batch, width))
        return transpose(product, [*range(1, b.ndim - 1), 0, -1])
    *batch, inner = a.shape
    flat = _product(reshape(a, (math.prod(batch), inner)), b)
    return reshape(asarray(flat, DENSE), (*batch, b.shape[1]))


def _batch_product(a: Array, b: Array) -> Array:
    """Return the product of two operands of two or more dimensions, one of which has more."""
    if (product := _over_lookup(a, b)) is not None:
        return product
    if a.ndim == 2 and _stype(a) != DENSE:
        return _by_one_matrix(a, dense_fallback(b, "matmul"))
    if b.ndim == 2 and (_stype(b) != DENSE or _stype(a) == DENSE):
        return _by_one_matrix(dense_fallback(a, "matmul"), b)
    return apply(BatchProduct(), a, b)


@implements("matmul")
def matmul(a: ArrayLike, b: ArrayLike) -> Result:
    """Return the matrix product `a @ b`, by NumPy's rules for shapes.

    Matrices and vectors may have any storage, and sparse ones are not made dense. The gradient of
    `b` in `csr @ b` is row-sparse.

    Args:
        a: The left operand, with at least one dimension.
        b: The right operand, with at least one dimension.

    Returns:
        The product. It is CSR if both operands are, or if `b` is the transpose of a row-sparse
        matrix. Otherwise it is row-sparse if `a` is a row-sparse matrix, and for `csr.T @ b`. The
        other products are dense.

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
    left, right = x.shape, y.shape
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ValueError(f"matmul cannot multiply a of shape {left} by b of shape {right}")
    if len(left) <= 2 and len(right) <= 2:
        return _product(x, y)
    if len(left) > 1 and len(right) > 1:
        return _batch_product(x, y)
    x, y = (_flip(_column(x)), y) if len(left) == 1 else (x, _column(y))
    product = _batch_product(x, y)
    return reshape(product, (*product.shape[:-2], product.shape[-1 if len(left) == 1 else -2]))


@implements("dot")
def dot(a: ArrayLike, b: ArrayLike) -> Result:
    """Return `np.dot(a, b)`, the sum over the last axis of `a` and the last but one of `b`."""
    x, y = operand(a, "a"), operand(b, "b")
    left, right = type_of(x).shape, type_of(y).shape
    if not left or not right:
        return multiply(x, y)
    if len(left) == 1 or len(right) <= 2:
        return matmul(x, y)
    if left[-1] != right[-2]:
        raise ValueError(f"dot cannot multiply a of shape {left} by b of shape {right}")
    product = asarray(matmul(reshape(x, (math.prod(left[:-1]), left[-1])), y), DENSE)
    in_order = transpose(product, [product.ndim - 2, *range(product.ndim - 2), -1])
    return reshape(in_order, (*left[:-1], *right[:-2], right[-1]))


@implements("matvec")
def matvec(a: ArrayLike, v: ArrayLike) -> Result:
    """Return `a @ v` as a dense array, for a vector or a matrix of columns `v`."""
    return asarray(matmul(a, v), DENSE)


@implements("rmatvec")
def rmatvec(a: ArrayLike, v: ArrayLike) -> Result:
    """Return `a.T @ v` as a dense array, for a vector or a matrix of columns `v`."""
    return asarray(_flip(matmul(_flip(array_operand(v, "v", transposed=True)), a)), DENSE)
