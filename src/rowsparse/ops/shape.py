"""Operators that give views: reshaping, transposing and stopping a gradient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Operand, Result
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import (
    DENSE,
    ROW_SPARSE,
    SPARSE,
    ArrayType,
    Shape,
    ShapeLike,
    array_type,
    as_integers,
    as_shape,
    transposed_storage,
)
from rowsparse.backends.dense import DenseArray
from rowsparse.engine.dispatch import apply, array_operand, is_transpose, operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, first_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.rowwise import RowFormula, Storage
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.constants import as_axes, constant
from rowsparse.ops.storage import asarray
from rowsparse.program.expr import Expr
from rowsparse.sizes import traced_for

A = TypeVar("A", bound=Operand)


@lru_cache(maxsize=1024)
def _broadcast_to(shape: Shape) -> Elementwise:
    return Elementwise("broadcast", lambda x: x, first_type, shape=shape)


def expand(g: Array, shape: Shape) -> Array:
    """Return the head gradient `g` in the full `shape`, writing out the axes it is constant on."""
    return g if g.shape == shape else apply(_broadcast_to(shape), traced_for(g, shape))


def dense_head(g: Array, call: ForwardCall) -> Array:
    """Return the head gradient `g` as a dense array of the full shape of the result of `call`."""
    return expand(asarray(g, DENSE), call.out.shape)


class _View(RowFormula):
    """An operator that copies nothing when it runs alone, and is the identity inside a kernel."""

    passes = 0
    keeps_zeros = True

    def runs_alone(self, *types: ArrayType) -> bool:
        return True

    def expression(self, result: ArrayType, *args: Expr) -> Expr:
        return args[0]

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0]


@dataclass(frozen=True)
class Reshape(_View):
    """The operator that gives its argument the shape `shape`."""

    shape: Shape
    name = "reshape"

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(self.shape, types[0].dtype, self.storage(*types).stype)

    def storage(self, *types: ArrayType) -> Storage:
        (x,) = types
        keeps_rows = x.stype == ROW_SPARSE and x.shape[:1] == self.shape[:1]
        return Storage(ROW_SPARSE, (0,)) if keeps_rows else Storage(DENSE)

    def why_dense(self, *types: ArrayType) -> str | None:
        if types[0].stype in SPARSE and self.storage(*types).stype == DENSE:
            return "only a row_sparse array whose first axis stays keeps its storage"
        return None

    def fuses(self, *types: ArrayType) -> bool:
        before, after = ([n for n in shape if n != 1] for shape in (types[0].shape, self.shape))
        return before == after and not self.why_dense(*types)

    def sources(self, arg: Shape, result: Shape) -> list[int | None]:
        long_axes = (a for a, n in enumerate(result) if n != 1)
        sources = [None if n == 1 else next(long_axes) for n in arg]
        return [0, *sources[1:]] if arg and arg[:1] == result[:1] else sources

    def run(self, x: ConcreteArray) -> DenseArray | RowSparseArray:
        if not isinstance(x, RowSparseArray) or self.storage(x._type).stype == DENSE:
            return to_dense(x).reshape(self.shape)
        return row_sparse(
            x._data.reshape((x._data.shape[0], *self.shape[1:])), x._pattern, x.shape[0]
        )

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        shape = call.args[0].shape
        if shape and shape[:1] == self.shape[:1]:
            # A head gradient that is the same in all rows is not written out for each of them.
            rows = g.shape[0]
            return reshape(expand(g, (rows, *self.shape[1:])), (rows, *shape[1:]))
        return reshape(expand(g, self.shape), shape)


@implements("reshape")
def reshape(x: ArrayLike, shape: ShapeLike) -> Result:
    """Return `x` in another shape, as a view if possible.

    A row-sparse array stays row-sparse if its first axis is unchanged. Any other change to the
    shape of a sparse array gives a dense result and a `StorageFallbackWarning`.

    Args:
        x: An array of any storage type.
        shape: The new shape. One size may be -1, and is then worked out from the others.

    Returns:
        An array with the elements of `x`, in row-major order.

    Raises:
        ValueError: If `shape` has a different number of elements, or a negative size other than a
            single -1.
        TypeError: If a size is not an integer.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([[3.0, 4.0]], [1], (3, 2))
        >>> rs.reshape(x, (3, 1, -1))
        RowSparseArray(shape=(3, 1, 2), dtype=float64, stored=1)
    """
    array: Array = array_operand(x, "x", transposed=True)
    sizes = as_integers(constant(shape, "shape"), "shape")
    known = -math.prod(sizes)
    full = sizes
    if sizes.count(-1) == 1 and known > 0:
        full = tuple(math.prod(array.shape) // known if n == -1 else n for n in sizes)
    if any(n < 0 for n in full) or math.prod(full) != math.prod(array.shape):
        raise ValueError(f"an array of shape {array.shape} cannot take the shape {sizes}")
    return array if full == array.shape else apply(Reshape(as_shape(full)), array)


@implements("ravel")
def ravel(x: ArrayLike) -> Result:
    """Return the elements of `x` as a vector, in row-major order.

    The result's storage is that of `reshape`.

    Example:
        >>> import rowsparse as rs
        >>> rs.ravel([[1, 2], [3, 4]])
        array([1, 2, 3, 4])
    """
    array: Array = array_operand(x, "x")
    return reshape(array, math.prod(array.shape))


@implements("squeeze")
def squeeze(x: ArrayLike, axis: ShapeLike | None = None) -> Result:
    """Return `x` without the axes `axis`, which must have size 1, or without all such axes.

    The result's storage is that of `reshape`.

    Raises:
        ValueError: If an axis is out of range or repeated, or its size is not 1.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.squeeze(np.ones((1, 3, 1)), 0).shape
        (3, 1)
    """
    array: Array = array_operand(x, "x", transposed=True)
    shape = array.shape
    axes = as_axes(axis, len(shape))
    if axis is not None and any(shape[a] != 1 for a in axes):
        raise ValueError(f"only axes of size 1 can be squeezed, not {axis} of the shape {shape}")
    return reshape(array, [n for a, n in enumerate(shape) if n != 1 or a not in axes])


@implements("expand_dims")
def expand_dims(x: ArrayLike, axis: ShapeLike) -> Result:
    """Return `x` with new axes of size 1, which `axis` numbers among those of the result.

    The result's storage is that of `reshape`.

    Raises:
        ValueError: If an axis is out of range or repeated.

    Example:
        >>> import rowsparse as rs
        >>> rs.expand_dims(rs.zeros((5, 3)), 1)
        RowSparseArray(shape=(5, 1, 3), dtype=float32, stored=0)
    """
    array: Array = array_operand(x, "x")
    given = as_integers(constant(axis, "axis"), "axis")
    ndim, sizes = array.ndim + len(given), iter(array.shape)
    added = as_axes(given, ndim)
    return reshape(array, [1 if a in added else next(sizes) for a in range(ndim)])


@dataclass(frozen=True)
class StopGradient(_View):
    """The identity operator, whose result is a constant to differentiation."""

    name = "stop_gradient"
    differentiable = False

    def on_sources(self) -> Operator:
        return self

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]

    def storage(self, *types: ArrayType) -> Storage:
        return Storage(types[0].stype, (0,)) if types[0].stype in SPARSE else Storage(DENSE)

    def run(self, x: A) -> A:
        return x


@implements()
def stop_gradient(x: ArrayLike) -> Result:
    """Return `x` as a value that `grad` and `vjp` treat as a constant.

    Args:
        x: An array of any storage type, or a number.

    Returns:
        The same values in the same storage, without a copy.

    Raises:
        TypeError: If `x` is not numeric.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.grad(lambda x: rs.sum(x * rs.stop_gradient(x)))(np.array([1.0, 2.0]))
        array([1., 2.])
    """
    result = apply(StopGradient(), x := operand(x, "x"))
    if isinstance(x, Tracer) and isinstance(result, np.ndarray):
        # This array lives as long as the caller keeps it or a view of it. Views of a plain
        # `result.view()` would refer to the owner of the memory instead.
        x._add_view(result := np.lib.stride_tricks.as_strided(result))
    return result


@dataclass(frozen=True)
class Stored(Operator):
    """An identity operator that makes `fuse` write its argument to memory.

    Half types are rounded only when they are stored, so this makes all later kernels see the same
    values.
    """

    name = "identity"
    passes = 0
    takes_transposes = True

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]

    def run(self, x: A) -> A:
        return x

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return g

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0]


@dataclass(frozen=True)
class Transpose(Operator):
    """The operator that reverses the last `count` axes of its argument."""

    count: int
    of_temporary: bool = False  # whether the argument is a result that no user holds
    name = "transpose"
    passes = 0
    takes_transposes = True

    @property
    def swaps_last_axes(self) -> bool:  # type: ignore[override]
        return self.count == 2

    def infer(self, *types: ArrayType) -> ArrayType:
        shape, dtype, stype = types[0]
        shape = (*shape[: -self.count], *shape[-self.count :][::-1])
        return array_type(
            shape, dtype, transposed_storage(stype, self.of_temporary) if len(shape) == 2 else DENSE
        )

    def why_dense(self, *types: ArrayType) -> str | None:
        (x,) = types
        return "its first axis moves" if x.stype == ROW_SPARSE and x.ndim > 2 else None

    def run(self, x: ConcreteArray) -> ConcreteArray:
        if isinstance(x, SparseArray) and x.ndim == 2:
            return x.source if isinstance(x, TransposedCSR) else TransposedCSR(x, self.of_temporary)
        axes = list(range(x.ndim))
        return to_dense(x).transpose(axes[: -self.count] + axes[-self.count :][::-1])

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        stype = type_of(call.args[0]).stype
        if stype == DENSE and type_of(g).stype == ROW_SPARSE:
            g = asarray(g, DENSE)
        g = apply(Transpose(self.count), g)
        # As CSR, the gradient of a row-sparse matrix would take memory for each absent row.
        return asarray(g, stype) if stype == ROW_SPARSE and is_transpose(g) else g

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0]


def transpose_temporary(x: Array) -> Result:
    """Return the transpose of a matrix that no user holds, as a result that they may write to."""
    return apply(Transpose(2, of_temporary=True), x)


OVERLOADS["transpose_temporary"] = transpose_temporary


@dataclass(frozen=True)
class Permute(Operator):
    """The operator that puts the axes of its argument in the order `axes`."""

    axes: tuple[int, ...]
    name = "transpose"
    passes = 0

    @property
    def swaps_last_axes(self) -> bool:  # type: ignore[override]
        count = len(self.axes)
        return self.axes == (*range(count - 2), count - 1, count - 2)

    def infer(self, *types: ArrayType) -> ArrayType:
        shape, dtype, stype = types[0]
        stype = DENSE if self.axes[0] else stype
        return array_type(tuple(shape[a] for a in self.axes), dtype, stype)

    def why_dense(self, *types: ArrayType) -> str | None:
        return "its first axis moves" if types[0].stype == ROW_SPARSE and self.axes[0] else None

    def run(self, x: ConcreteArray) -> DenseArray | RowSparseArray:
        if isinstance(x, RowSparseArray) and not self.axes[0]:
            return row_sparse(x._data.transpose(list(self.axes)), x._pattern, x.shape[0])
        return to_dense(x).transpose(list(self.axes))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return transpose(g, [self.axes.index(a) for a in range(len(self.axes))])

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0]


@implements("transpose")
def transpose(x: ArrayLike, axes: Sequence[int] | None = None) -> Result:
    """Return `x` with its axes in another order, as a view if possible.

    Args:
        x: An array of any storage type.
        axes: The old number of each new axis. The default reverses the axes.

    Returns:
        The transpose of a sparse matrix is CSR, and shares the values of `x`. A row-sparse array
        stays so if its first axis stays. Otherwise the result is dense, with a
        `StorageFallbackWarning` for a row-sparse `x`.

    Raises:
        ValueError: If `axes` does not name each axis once.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.transpose(np.ones((1, 2, 3)), (0, 2, 1)).shape
        (1, 3, 2)
    """
    array: Array = array_operand(x, "x", transposed=True)
    usual = tuple(range(array.ndim))
    given = usual[::-1] if axes is None else as_integers(constant(axes, "axes"), "axes")
    order = tuple(a + array.ndim * (a < 0) for a in given)
    if tuple(sorted(order)) != usual:
        raise ValueError(f"axes must name each of the {array.ndim} axes once, but is {given}")
    if order == usual:
        return array
    return apply(Transpose(array.ndim) if order == usual[::-1] else Permute(order), array)
