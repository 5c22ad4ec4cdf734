"""Subscripts of traced and sparse arrays, by NumPy's rules."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, ROW_SPARSE, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL, FLOATS, INT64
from rowsparse.engine.calls import implements
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.operator import Operator
from rowsparse.engine.tracing import Tracer, concrete
from rowsparse.kernels.entries import nonzero, slice_columns, take_entries
from rowsparse.ops.arithmetic import add, multiply
from rowsparse.ops.constants import constant
from rowsparse.ops.embedding import embedding
from rowsparse.ops.shape import reshape, transpose
from rowsparse.ops.slices import WHOLE, Slice, SliceRows, TakeRows
from rowsparse.ops.storage import asarray


def _out_of_range(index: object, axis: int, size: int) -> IndexError:
    return IndexError(f"the index {index} is out of range for axis {axis} of size {size}")


@dataclass(frozen=True)
class Positions(Operator):
    """The operator that checks indices into an axis, and counts negative ones from its end."""

    axis: int
    size: int
    name = "index"
    passes = 0
    differentiable = False

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[0].shape, INT64)

    @property
    def ids_below(self) -> int:  # type: ignore[override]
        return self.size

    def run(self, given: DenseArray) -> DenseArray:
        ids = given.astype(INT64, order="C").reshape((-1,))
        if not operator.index(backend().promise(backend().outside(ids, self.size))):
            return ids.reshape(given.shape)
        wrong = (ids < (0 if given.dtype.kind == "u" else -self.size)) | (ids > self.size - 1)
        if wrong.any():
            raise _out_of_range(given.reshape((-1,))[wrong][0], self.axis, self.size)
        return (ids + (ids < 0) * self.size).reshape(given.shape)


@dataclass(frozen=True)
class Count(Operator):
    """The operator that numbers the elements of its argument, whose values it does not read."""

    name = "index"
    passes = 0
    differentiable = False

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[0].shape, INT64)

    def run(self, like: DenseArray) -> DenseArray:
        return backend().arange(like.size).reshape(like.shape)


def _parts(key: Any) -> list[Any]:
    """Return the entries of an index as None, ellipses, ints, tuples for slices, and arrays."""
    parts: list[Any] = []
    for k in key if isinstance(key, tuple) else (key,):
        if k is None or k is Ellipsis:
            parts.append(k)
        elif isinstance(k, slice):
            bounds = constant((k.start, k.stop, k.step), "a slice")
            parts.append(tuple(None if n is None else operator.index(n) for n in bounds))
        elif isinstance(k, bool | np.bool_ | float | str):
            raise TypeError(f"an index must be made of integers, slices and arrays, not {k!r}")
        elif isinstance(k, int | np.integer) or (isinstance(k, Tracer) and k._type.stype == NUMBER):
            parts.append(operator.index(constant(k, "an index")))
        else:
            ids = array_operand(
                np.zeros(0, INT64) if isinstance(k, list) and not k else k, "the index"
            )
            if ids.dtype in FLOATS or (type_of(ids).stype != DENSE and ids.dtype != BOOL):
                raise TypeError(f"an array index must be dense integers, or bools, not {ids!r}")
            parts.append(ids)
    return parts


def _is_mask(k: Any) -> bool:
    return getattr(k, "dtype", None) == BOOL


def _for_each_axis(parts: list[Any], x: Array) -> list[Any]:
    """Return an index with its ellipsis and masks written out, and with its integers checked."""
    used = sum(k.ndim if _is_mask(k) else k is not None and k is not Ellipsis for k in parts)
    ellipses = sum(k is Ellipsis for k in parts)
    if used > x.ndim or ellipses > 1:
        raise IndexError(f"the index has too many entries for an array of shape {x.shape}")
    key: list[Any] = []
    for k in parts if ellipses else [*parts, Ellipsis]:
        axis = sum(entry is not None for entry in key)
        if k is Ellipsis:
            key += [WHOLE] * (x.ndim - used)
        elif _is_mask(k):
            if not k.ndim or k.shape != x.shape[axis : axis + k.ndim]:
                raise IndexError(f"a mask of shape {k.shape} does not fit axis {axis} of {x.shape}")
            key += nonzero(concrete(k, "index by the mask"))
        elif isinstance(k, int) and not -x.shape[axis] <= k < x.shape[axis]:
            raise _out_of_range(k, axis, x.shape[axis])
        else:
            key.append(k)
    return key


def _is_array(k: Any) -> bool:
    return not (k is None or isinstance(k, int | tuple))


def _as_range(k: Any, size: int) -> range:
    """Return the positions that an integer or a slice picks along an axis."""
    return range(size)[slice(k, k + 1 or None) if isinstance(k, int) else slice(*k)]


def _sliced(x: Array, key: list[Any]) -> Array:
    """Return `x[key]` for an index that has no arrays."""
    op = Slice(tuple(key))
    if all(k in (None, WHOLE) for k in key):
        return reshape(x, op.infer(type_of(x)).shape)
    if type_of(x).stype == DENSE:
        return apply(op, x)
    if isinstance(x, CSRArray) and len(key) == 2 and key[1] != WHOLE:
        ranges = [_as_range(k, n) for k, n in zip(key, x.shape, strict=True)]
        part: Array = slice_columns(apply(SliceRows(ranges[0]), x), ranges[1])
        is_matrix = all(isinstance(k, tuple) for k in key)
        return part if is_matrix else reshape(asarray(part, DENSE), op.infer(x._type).shape)
    first = next(place for place, k in enumerate(key) if k is not None)
    if isinstance(row := key[first], int):
        x = asarray(apply(SliceRows(_as_range(row, x.shape[0])), x), DENSE)
        return _sliced(x, [*key[:first], 0, *key[first + 1 :]])
    if row != WHOLE:
        x = apply(SliceRows(_as_range(row, x.shape[0])), x)
        return _sliced(x, [*key[:first], WHOLE, *key[first + 1 :]])
    if first:
        return reshape(part := _sliced(x, key[first:]), (1,) * first + part.shape)
    if type_of(x).stype == ROW_SPARSE:
        return apply(op, x)
    columns = next(k for k in key[1:] if k is not None)  # of a CSR matrix
    part = _sliced(transpose(asarray(x, CSR)), [columns, WHOLE])
    return reshape(transpose(part), op.infer(type_of(x)).shape)


def _gathered(x: Array, indices: list[Array]) -> Array:
    """Return `x[tuple(indices)]`, for checked indices into its first axes."""
    rows, *others = indices
    is_sparse = type_of(x).stype != DENSE
    if is_sparse and rows.ndim == 1 and not others:
        return apply(TakeRows(), x, rows)
    if isinstance(x, CSRArray) and others and not any(isinstance(k, Tracer) for k in indices):
        return take_entries(x, *indices)  # type: ignore[arg-type]
    if is_sparse:  # Only the rows that are wanted become dense.
        taken = apply(TakeRows(), x, reshape(rows, -1) if rows.size else reshape(rows, 0))
        x, rows = asarray(taken, DENSE), apply(Count(), rows)
    elif others and rows.size < x.shape[0]:  # Whole rows first, for a row-sparse gradient.
        x, rows = reshape(embedding(x, rows), (rows.size, *x.shape[1:])), apply(Count(), rows)
    for size, ids in zip(x.shape[1:], others, strict=False):
        rows = add(multiply(rows, size), ids)
    count = len(indices)
    return embedding(reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])), rows)


@implements("getitem")
def getitem(x: ArrayLike, key: Any) -> Result:
    """Return `x[key]`. The gradient of an array that is indexed by ids of rows is row-sparse."""
    array: Array = array_operand(x, "x", transposed=True)
    parts = _parts(key)
    key = _for_each_axis(parts, array)
    if not any(map(_is_array, key)):
        return _sliced(array_operand(array, "x"), key)
    # As in NumPy, once the index has an array, its integers count as arrays too. The axes that the
    # arrays produce stay in place if the arrays are adjacent in the index, and otherwise go first.
    places = [p for p, k in enumerate(key) if _is_array(k) or isinstance(k, int)]
    given = [
        p for p, k in enumerate(parts) if k is not Ellipsis and (_is_array(k) or isinstance(k, int))
    ]
    indices = []
    for place in places:
        axis = sum(k is not None for k in key[:place])
        indices.append(
            apply(Positions(axis, array.shape[axis]), array_operand(key[place], "the index"))
        )
    try:
        ndim = len(np.broadcast_shapes(*(ids.shape for ids in indices)))
    except ValueError:
        shapes = [ids.shape for ids in indices]
        raise IndexError(f"index arrays of the shapes {shapes} do not broadcast") from None
    rest = [p for p in range(len(key)) if p not in places]
    part = _sliced(
        array_operand(array, "x"), [WHOLE if p in places else k for p, k in enumerate(key)]
    )
    out = _gathered(array_operand(transpose(part, [*places, *rest]), "x"), indices)
    before = places[0] if given[-1] - given[0] < len(given) else 0
    return transpose(
        out, [*range(ndim, ndim + before), *range(ndim), *range(ndim + before, out.ndim)]
    )
