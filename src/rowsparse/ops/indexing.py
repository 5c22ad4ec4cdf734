"""Subscripts of traced and sparse arrays, by NumPy's rules."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, ROW_SPARSE, ArrayType, Shape, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL, FLOATS, INT64
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.operator import Operator
from rowsparse.engine.tracing import Tracer, concrete
from rowsparse.kernels.entries import (
    nonzero_indices,
)
from rowsparse.ops.arithmetic import add, multiply
from rowsparse.ops.constants import constant
from rowsparse.ops.embedding import embedding
from rowsparse.ops.plain_indices import checked_ids, index_at_once, out_of_range, tidy
from rowsparse.ops.shape import reshape, transpose, transpose_temporary
from rowsparse.ops.slices import WHOLE, Pick, Slice, TakeEntries
from rowsparse.ops.storage import asarray

_PLAIN_BOUNDS = frozenset({int, type(None)})


@dataclass(frozen=True)
class CheckedIds(Operator):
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
        return checked_ids(given, self.axis, self.size)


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
            bounds: tuple[Any, ...] = k.start, k.stop, k.step
            if not _PLAIN_BOUNDS.issuperset(map(type, bounds)):
                given = constant(bounds, "a slice")
                bounds = tuple(None if n is None else operator.index(n) for n in given)
            parts.append(bounds)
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
    used = ellipses = 0
    for k in parts:
        if k is Ellipsis:
            ellipses += 1
        elif k is not None:
            used += k.ndim if _is_mask(k) else 1
    if used > x.ndim or ellipses > 1:
        raise IndexError(f"the index has too many entries for an array of shape {x.shape}")
    key: list[Any] = []
    new_axes = 0
    for k in parts if ellipses else [*parts, Ellipsis]:
        axis = len(key) - new_axes
        new_axes += k is None
        if k is Ellipsis:
            key += [WHOLE] * (x.ndim - used)
        elif _is_mask(k):
            if not k.ndim or k.shape != x.shape[axis : axis + k.ndim]:
                raise IndexError(f"a mask of shape {k.shape} does not fit axis {axis} of {x.shape}")
            key += nonzero_indices(concrete(k, "index by the mask"))
        elif isinstance(k, int) and not -x.shape[axis] <= k < x.shape[axis]:
            raise out_of_range(k, axis, x.shape[axis])
        else:
            key.append(k)
    return key


def _is_array(k: Any) -> bool:
    return not (k is None or isinstance(k, int | tuple))


def _as_range(k: Any, size: int) -> range:
    """Return the positions that an integer or a slice picks along an axis."""
    return tidy(range(size)[slice(k, k + 1 or None) if isinstance(k, int) else slice(*k)])


def _pick(x: Array, *key: Any) -> Array:
    """Return the part of a sparse array that a slice or a vector of ids picks along each axis."""
    spans = (None if _is_array(k) else _as_range(k, n) for k, n in zip(key, x.shape, strict=False))
    op, ids = Pick(tuple(spans)), [k for k in key if _is_array(k)]
    if isinstance(x, Tracer) or any(isinstance(k, Tracer) for k in ids):
        return apply(op, x, *ids)
    return op.run(x, *ids)  # type: ignore[arg-type]  # A plan for each slice would crowd the cache.


def _flat(ids: Array) -> Array:
    return ids if ids.ndim == 1 else reshape(ids, -1 if ids.size else 0)


def _sliced(x: Array, key: list[Any]) -> Array:
    """Return `x[key]` of a dense or row-sparse array, for a slice or an integer on each axis."""
    if all(k == WHOLE for k in key):
        return x
    if type_of(x).stype == DENSE or key[0] == WHOLE:
        return apply(Slice(tuple(key)), x)
    rows = _pick(_sliced(x, [WHOLE, *key[1:]]), key[0])  # The columns are a view, at no cost.
    return reshape(asarray(rows, DENSE), rows.shape[1:]) if isinstance(key[0], int) else rows


def _flat_index(shape: Shape, indices: list[Array]) -> Array:
    """Return the positions that indices into the first axes of `shape` have in row-major order."""
    places, *others = indices
    for size, ids in zip(shape[1:], others, strict=False):
        places = add(multiply(places, size), ids)
    return places


def _gathered(x: Array, indices: list[Array]) -> Array:
    """Return `x[tuple(indices)]` of a dense or row-sparse array, for ids into its first axes."""
    rows, *others = indices
    if type_of(x).stype != DENSE:
        if others:
            return _entries(x, indices)
        return _pick(x, rows) if rows.ndim == 1 else embedding(x, rows)
    if others and rows.size < x.shape[0]:  # Whole rows first, for a row-sparse gradient.
        x, rows = reshape(embedding(x, rows), (rows.size, *x.shape[1:])), apply(Count(), rows)
    count, places = len(indices), _flat_index(x.shape, [rows, *others])
    return embedding(reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])), places)


def _gathered_columns(x: Array, indices: list[Array]) -> Array:
    """Return `x[:, *indices]` of a row-sparse array, which keeps its rows."""
    height, count, places = x.shape[0], len(indices), _flat_index(x.shape[1:], indices)
    rest = x.shape[1 + count :]
    columns = reshape(x, (height, math.prod(x.shape[1 : 1 + count]), *rest))
    return reshape(_pick(columns, WHOLE, _flat(places)), (height, *places.shape, *rest))


def _moved(x: Array, first: int, count: int, place: int) -> Array:
    """Return `x` with the `count` axes from `first` on moved so that they begin at `place`."""
    others = [*range(first), *range(first + count, x.ndim)]
    return transpose(x, [*others[:place], *range(first, first + count), *others[place:]])


def _of_rows(x: Array, key: list[Any], before: int) -> Array:
    """Return the subscript of a dense or row-sparse array. `_subscript` describes the arguments."""
    places = [p for p, k in enumerate(key) if _is_array(k)]
    if not places:
        return _sliced(x, key)
    rest, indices = [p for p in range(len(key)) if p not in places], [key[p] for p in places]
    part = _sliced(x, [WHOLE if p in places else k for p, k in enumerate(key)])
    first = int(type_of(x).stype == ROW_SPARSE and places[0] > 0)
    axes = [*rest[:first], *places, *rest[first:]]
    part = part if axes == sorted(axes) else transpose(part, axes)
    out = (_gathered_columns if first else _gathered)(part, indices)
    return out if first == before else _moved(out, first, out.ndim - len(rest), before)


def _is_grid(rows: Array, columns: Array) -> bool:
    """Return whether two index arrays pair several rows with several columns, as `np.ix_` does."""
    is_column = rows.ndim == 2 and rows.shape[0] > 1 == rows.shape[1]
    return is_column and columns.size > 1 and columns.shape in ((columns.size,), (1, columns.size))


def _entries(x: Array, indices: list[Array]) -> Array:
    """Return the dense `x[tuple(indices)]` of a sparse array, for two or more arrays of ids."""
    if len(indices) > 2 or not (_is_grid(*indices) or _is_grid(*indices[::-1])):
        return apply(TakeEntries(), x, *indices)
    # A grid costs what its rows store, and not a search for each of its elements.
    rows, columns = map(_flat, indices)
    is_csr = type_of(x).stype == CSR
    part = _pick(x, rows, columns) if is_csr else _pick(_pick(x, rows), WHOLE, columns)
    part = asarray(part, DENSE)
    return part if _is_grid(*indices) else _moved(part, 1, 1, 0)


def _of_csr(x: Array, rows: Any, columns: Any) -> Array:
    """Return `x[rows, columns]` of a CSR matrix."""
    if _is_array(rows) and _is_array(columns):
        return _entries(x, [rows, columns])
    if all(isinstance(k, tuple) and k == WHOLE for k in (rows, columns)):
        return x
    part = _pick(x, *(_flat(k) if _is_array(k) else k for k in (rows, columns)))
    shape: Shape = ()
    for k, size in zip((rows, columns), part.shape, strict=True):
        shape += k.shape if _is_array(k) else () if isinstance(k, int) else (size,)
    is_matrix = all(isinstance(k, tuple) or getattr(k, "ndim", 0) == 1 for k in (rows, columns))
    return part if is_matrix else reshape(asarray(part, DENSE), shape)


def _of_transpose(x: Array, rows: Any, columns: Any) -> Array:
    """Return `x[rows, columns]` of a matrix's lazy transpose, by indexing its source."""
    if all(isinstance(k, tuple) and k == WHOLE for k in (rows, columns)):
        return x
    part = _subscript(transpose(x), [columns, rows], int(isinstance(columns, tuple)))
    if not (isinstance(rows, tuple) or isinstance(columns, tuple)):
        return part
    if part.ndim == 2:
        # A part of a CSR matrix is a copy, but these columns of a row-sparse source are a view.
        is_view = isinstance(rows, tuple) and isinstance(columns, tuple) and columns == WHOLE
        is_view = is_view and type_of(part).stype == ROW_SPARSE
        return transpose_temporary(part.copy() if is_view else part)
    part, last = asarray(part, DENSE), part.ndim - 1
    return _moved(part, last, 1, 0) if isinstance(rows, tuple) else _moved(part, 0, 1, last)


def _subscript(x: Array, key: list[Any], before: int) -> Array:
    """Return `x[key]`, where `key` has a slice, an integer or checked ids for each axis.

    It has no integers if it has ids. The axes that the ids make come after `before` others.
    """
    stype = type_of(x).stype
    if stype in (DENSE, ROW_SPARSE):
        return _of_rows(x, key, before)
    return (_of_csr if stype == CSR else _of_transpose)(x, *key)


def getitem(x: ArrayLike, key: Any) -> Result:
    """Return `x[key]`. The gradient of an array that is indexed by ids of rows is row-sparse."""
    found = index_at_once(x, key) if isinstance(x, SparseArray) else None
    return _getitem(x, key) if found is None else found


OVERLOADS["getitem"] = getitem


@implements()
def _getitem(x: ArrayLike, key: Any) -> Result:
    """Return `x[key]` for any array and any index."""
    array: Array = array_operand(x, "x", transposed=True)
    parts = _parts(key)
    key = _for_each_axis(parts, array)
    made: Shape = ()
    axes, before = [k for k in key if k is not None], 0
    if any(map(_is_array, axes)):
        axes, made, before = _with_checked_ids(parts, key, array.shape)
    elif type_of(array).stype == DENSE and any(k != WHOLE for k in axes):
        return apply(Slice(tuple(key)), array)
    others = list(filter(_makes_axis, key))
    place = sum(k is not None for k in others[:before])
    out = _subscript(array, axes, place)
    if len(axes) == len(key):
        return out
    sizes = iter((*out.shape[:place], *out.shape[place + len(made) :]))
    shape = [1 if k is None else next(sizes) for k in others]
    return reshape(out, (*shape[:before], *made, *shape[before:]))


def _with_checked_ids(
    parts: list[Any], key: list[Any], shape: Shape
) -> tuple[list[Any], Shape, int]:
    """Check the arrays of an index, which is given as `_parts` and `_for_each_axis` return it.

    Returns its entry for each axis, the shape that its arrays make, and how many of the result's
    axes come before those. As in NumPy, integers count as arrays. The axes that the arrays make
    stay in place if the arrays are adjacent in the index, and otherwise go first.
    """
    axes = [
        k
        if isinstance(k, tuple)
        else apply(CheckedIds(axis, shape[axis]), array_operand(k, "the index"))
        for axis, k in enumerate(k for k in key if k is not None)
    ]
    shapes = [k.shape for k in axes if not isinstance(k, tuple)]
    try:
        made = shapes[0] if all(s == shapes[0] for s in shapes) else np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of the shapes {shapes} do not broadcast") from None
    given = [p for p, k in enumerate(parts) if not (_makes_axis(k) or k is Ellipsis)]
    first = next(p for p, k in enumerate(key) if not _makes_axis(k))
    return axes, made, first if given[-1] - given[0] < len(given) else 0


def _makes_axis(k: Any) -> bool:
    return k is None or isinstance(k, tuple)


@implements("diagonal")
def diagonal(x: ArrayLike, offset: int = 0) -> Result:
    """Return the dense elements `x[i, i + offset]`, along a last axis if `x` has more than two."""
    array: Array = array_operand(x, "x", transposed=True)
    offset = constant(offset, "offset")
    if isinstance(offset, bool) or not isinstance(offset, int | np.integer):
        raise TypeError(f"offset must be an integer, not {offset!r}")
    if array.ndim < 2:
        raise ValueError(f"a diagonal needs two or more dimensions, but the shape is {array.shape}")
    row, column = max(-int(offset), 0), max(int(offset), 0)
    ids = backend().arange(max(min(array.shape[0] - row, array.shape[1] - column), 0))
    key = [ids + first if first and len(ids) else ids for first in (row, column)]
    out = _subscript(array, [*key, *[WHOLE] * (array.ndim - 2)], 0)
    return out if out.ndim == 1 else _moved(out, 0, 1, out.ndim - 1)


@implements("nonzero")
def nonzero(x: ArrayLike) -> tuple[Result, ...]:
    """Return the indices along each axis of the elements that are not zero, in row-major order."""
    array = array_operand(x, "x", transposed=True)
    return tuple(nonzero_indices(concrete(array, "find the nonzero elements of")))
