"""Views: reshaping, transposing, slicing and stopping a gradient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.types import (
    CSR,
    DENSE,
    ROW_SPARSE,
    SPARSE,
    TRANSPOSED,
    ArrayType,
    Shape,
    array_type,
    as_integers,
    as_shape,
)
from rowsparse.backends import backend
from rowsparse.engine.calls import implements, public
from rowsparse.engine.dispatch import apply, array_operand, operand, type_of
from rowsparse.engine.elementwise import Elementwise, first_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.rowwise import RowFormula, Storage
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.constants import constant
from rowsparse.ops.storage import asarray
from rowsparse.program.expr import Expr


@lru_cache(maxsize=1024)
def _broadcast_to(shape: Shape) -> Elementwise:
    return Elementwise("broadcast", lambda x: x, first_type, shape=shape)


def expand(g: Array, shape: Shape) -> Array:
    """Write out a head gradient that is constant along some axes."""
    return g if g.shape == shape else apply(_broadcast_to(shape), g)


def dense_head(g: Array, call: ForwardCall) -> Array:
    return expand(asarray(g, DENSE), call.out.shape)


class _View(RowFormula):
    """On its own it copies nothing; inside a kernel it does nothing."""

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

    def run(self, x: Array) -> Array:
        if self.storage(type_of(x)).stype == DENSE:
            return to_dense(x).reshape(self.shape)
        return row_sparse(x._data.reshape((len(x._data), *self.shape[1:])), x._pattern, x.shape[0])

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        shape = call.args[0].shape
        if shape and shape[:1] == self.shape[:1]:  # a head that is the same in all rows stays so
            rows = g.shape[0]
            return reshape(expand(g, (rows, *self.shape[1:])), (rows, *shape[1:]))
        return reshape(expand(g, self.shape), shape)


@implements("reshape")
def reshape(x: Any, shape: Any) -> Result:
    """`x` in another shape, as a view if possible; one size may be -1.

    A row-sparse array stays so while its first axis is unchanged.
    """
    x = array_operand(x, "x")
    sizes = as_integers(constant(shape, "shape"), "shape")
    known = -math.prod(sizes)
    full = sizes
    if sizes.count(-1) == 1 and known > 0:
        full = tuple(math.prod(x.shape) // known if n == -1 else n for n in sizes)
    if min(full, default=0) < 0 or math.prod(full) != math.prod(x.shape):
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {sizes}")
    return x if full == x.shape else apply(Reshape(as_shape(full)), x)


@dataclass(frozen=True)
class StopGradient(_View):
    name = "stop_gradient"
    differentiable = False

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]

    def storage(self, *types: ArrayType) -> Storage:
        return Storage(types[0].stype, (0,)) if types[0].stype in SPARSE else Storage(DENSE)

    def run(self, x: Array) -> Array:
        return x


@public
def stop_gradient(x: Any) -> Result:
    """`x`, as a constant to `grad` and `vjp`."""
    return apply(StopGradient(), operand(x, "x"))


@dataclass(frozen=True)
class Transpose(Operator):
    """Reverses the last `count` axes."""

    count: int
    name = "transpose"
    passes = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        shape, dtype, stype = types[0]
        shape = (*shape[: -self.count], *shape[-self.count :][::-1])
        return array_type(shape, dtype, {CSR: TRANSPOSED, TRANSPOSED: CSR}.get(stype, DENSE))

    def why_dense(self, *types: ArrayType) -> str | None:
        return "its rows become columns" if types[0].stype == ROW_SPARSE else None

    def run(self, x: Array) -> Array:
        if type_of(x).stype in (CSR, TRANSPOSED):
            return x.source if isinstance(x, TransposedCSR) else TransposedCSR(x)
        axes = list(range(x.ndim))
        return to_dense(x).transpose(axes[: -self.count] + axes[-self.count :][::-1])

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return apply(self, g)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0]


@implements("transpose")
def transpose(x: Array) -> Result:
    x = operand(x, "x", transposed=True)
    return x if x.ndim < 2 else apply(Transpose(x.ndim), x)


def _numpy_key(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keys hold slices as tuples, which can be hashed. With an ellipsis, NumPy gives a view."""
    parts = tuple(slice(*k) if isinstance(k, tuple) else k for k in key)
    return parts if Ellipsis in key else (*parts, Ellipsis)


@dataclass(frozen=True)
class Slice(Operator):
    key: tuple[Any, ...]
    name = "slice"
    passes = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        stand_in = np.broadcast_to(np.int8(0), types[0].shape)
        return array_type(stand_in[_numpy_key(self.key)].shape, types[0].dtype)

    def run(self, x: Array) -> Array:
        return x[_numpy_key(self.key)]

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return apply(Unslice(self.key, call.args[0].shape), dense_head(g, call))


@dataclass(frozen=True)
class Unslice(Operator):
    key: tuple[Any, ...]
    shape: Shape
    name = "slice_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(self.shape, types[0].dtype)

    def run(self, g: Array) -> Array:
        out = backend().zeros(self.shape, g.dtype)
        out[_numpy_key(self.key)] = g
        return out

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return apply(Slice(self.key), dense_head(g, call))


@implements("getitem")
def getitem(x: Array, key: Any) -> Result:
    def index(k: Any) -> int | None:
        k = constant(k, "an index")
        if k is not None and (np.ndim(k) or isinstance(k, bool) or not hasattr(k, "__index__")):
            raise TypeError(f"only basic slicing can be traced, not {k!r}; see rs.embedding")
        return None if k is None else int(k)

    op = Slice(
        tuple(
            k
            if k is Ellipsis
            else tuple(map(index, (k.start, k.stop, k.step)))
            if isinstance(k, slice)
            else index(k)
            for k in (key if isinstance(key, tuple) else (key,))
        )
    )
    x = array_operand(x, "x")
    if all(k in (None, Ellipsis, (None, None, None)) for k in op.key):
        return reshape(x, op.infer(type_of(x)).shape)
    if type_of(x).stype != DENSE:
        raise TypeError(f"only dense values can be sliced, not {x!r}; see rs.retain")
    return apply(op, x)
