"""The positions of the largest and smallest elements.

Along a line of a sparse array there are two candidates: the first stored entry that attains the
extreme of the stored values, and the first absent entry, which is a zero.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, SupportsIndex

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import MAX_SIZE, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL, FLOAT32, HALVES, INT32, INT64, DType, sum_type
from rowsparse.engine.composite import Call, Composite
from rowsparse.engine.dispatch import apply, array_operand
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, Unconverted
from rowsparse.engine.operator import Operator
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.constants import as_axes, as_keepdims
from rowsparse.ops.extremes import Extreme
from rowsparse.ops.storage import with_type
from rowsparse.program import expr
from rowsparse.program.expr import Expr, load, where
from rowsparse.program.program import INDEXED, Buffer, Program, build

_SMALL, _LONG_LINE = 1 << 12, 512  # in elements
_FEW_LINES = 4


def _suits_numpy(x: np.ndarray, axis: int | None) -> bool:
    """Return whether `x` is small, has very few lines, or has long ones that lie together."""
    if axis is None or x.size < _SMALL or x.size <= _FEW_LINES * x.shape[axis]:
        return True
    is_last = x.flags.c_contiguous and x.strides[axis] == x.itemsize
    return x.shape[axis] >= _LONG_LINE and (is_last or (x.ndim == 2 and x.flags.fnc and not axis))


def _first_gap(ids: DenseArray) -> int:
    """Return the least number that is not among the sorted, distinct `ids`."""
    if not len(ids) or int(ids[0]):
        return 0
    return bisect.bisect(range(len(ids)), False, key=lambda k: int(ids[k]) > k)


@dataclass(frozen=True)
class ArgExtreme(Operator):
    """The operator that finds the first largest element, or the first smallest if `is_min`."""

    axis: int | None  # None stands for the flattened array
    keepdims: bool
    is_min: bool
    differentiable = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "argmin" if self.is_min else "argmax"

    @property
    def takes_transposes(self) -> bool:  # type: ignore[override]
        return self.axis is None

    def infer(self, *types: ArrayType) -> ArrayType:
        (x,) = types
        length = x.size if self.axis is None else x.shape[self.axis]
        if not length:
            raise ValueError(f"{self.name} needs elements, but the shape is {x.shape}")
        if length > MAX_SIZE:
            raise ValueError(f"a flat index into shape {x.shape} does not fit int64; give an axis")
        sizes = [n if self.axis not in (None, a) else None for a, n in enumerate(x.shape)]
        kept = (1 if n is None else n for n in sizes if self.keepdims or n is not None)
        return array_type(tuple(kept), INT64)

    def on_sources(self) -> Operator | None:
        return None if self.axis is None else replace(self, axis=1 - self.axis)

    def run(self, x: ConcreteArray) -> DenseArray:
        if not isinstance(x, SparseArray):
            return self._in_dense(x, self.axis, self.keepdims)
        shape = self.infer(x._type).shape
        if not (x.source if isinstance(x, TransposedCSR) else x)._pattern.count or not math.prod(
            shape
        ):
            return backend().zeros(shape, INT64)
        x = with_type(x, INT32) if x.dtype == BOOL else x
        if isinstance(x, TransposedCSR):
            return self._in_transpose(x).reshape(shape)
        if self.axis is None:
            out = backend().empty(shape, INT64)
            out[...] = self._in_whole(x)
            return out
        return (self._in_csr(x) if isinstance(x, CSRArray) else self._in_rows(x)).reshape(shape)

    def _in_dense(self, x: DenseArray, axis: int | None, keepdims: bool = False) -> DenseArray:
        """Search a dense array, with NumPy where that is quicker, and else by two reductions."""
        if isinstance(x, np.ndarray) and _suits_numpy(x, axis):
            x = with_type(x, FLOAT32) if x.dtype in HALVES else x
            search: Callable[..., Any] = x.argmin if self.is_min else x.argmax
            return np.asarray(search(axis, keepdims=keepdims))
        shape = ArgExtreme(axis, keepdims, self.is_min).infer(array_type(x.shape, x.dtype)).shape
        x, axis = (x.ravel(), 0) if axis is None else (x, axis)
        x, length = with_type(x, INT32) if x.dtype == BOOL else x, x.shape[axis]
        places = backend().arange(length).astype(INT32 if length < 2**31 else INT64)
        places = places.reshape((length, *[1] * (x.ndim - axis - 1)))
        return with_type(apply(_FirstExtreme(axis, self.is_min), x, places), INT64).reshape(shape)

    def _in_whole(self, x: SparseArray) -> int:
        """Return the flat index into a sparse array that stores some entries."""
        values, ids, starts = x._data.ravel(), x._pattern.indices, x._pattern.indptr
        found, width = self._in_dense(values, None), x.size // x.shape[0]
        k, best = int(found), values[int(found)].item()
        if starts is None:
            place = int(ids[k // width]) * width + k % width
        else:
            place = (int(starts.searchsorted(found + 1)) - 1) * width + int(ids[k])
        if len(values) == x.size or not (best >= 0 if self.is_min else best <= 0):
            return place
        if starts is None:
            gap = _first_gap(ids) * width
        else:
            row = int((starts[1:] - starts[:-1] < width).argmax())  # the first that is not full
            gap = row * width + _first_gap(ids[int(starts[row]) : int(starts[row + 1])])
        return gap if best else min(gap, place)

    def _in_transpose(self, x: TransposedCSR) -> DenseArray:
        """Return the flat index into a lazy transpose, from the candidates of its few long lines.

        Those are the rows of a CSR source, or the columns of a row-sparse one.
        """
        axis, width = int(not isinstance(x.source, CSRArray)), x.shape[1]
        found = apply(replace(self, axis=axis, keepdims=False), x)
        lines = backend().arange(len(found))
        places = lines * width + found if axis else found * width + lines
        best = apply(Extreme((axis,), False, self.is_min), x)
        return apply(_FirstExtreme(0, self.is_min), best, places)

    def _in_rows(self, x: SparseArray) -> DenseArray:
        """Search along an axis of a row-sparse array that stores some rows."""
        data, ids, height = x._data, x._pattern.indices, x.shape[0]
        found = self._in_dense(data, self.axis)
        if self.axis:
            out = backend().zeros((height, *found.shape[1:]), INT64)
            out[ids] = found
            return out
        found, width = found.ravel(), found.size
        best = data.reshape((-1, width))[found, backend().arange(width)]
        return self._choose(best, ids[found], _first_gap(ids), height)

    def _in_csr(self, x: CSRArray) -> DenseArray:
        """Search the rows or the columns of a CSR matrix that stores some entries."""
        pattern, (height, width) = x._pattern, x.shape
        assert pattern.indptr is not None
        if self.axis:
            return self._in_lines(x._data, pattern.indices, pattern.indptr, width)
        used, starts, order, rows = pattern.by_column(width)
        return to_dense(
            row_sparse(self._in_lines(x._data[order], rows, starts, height), used, width)
        )

    def _in_lines(
        self, values: DenseArray, places: DenseArray, starts: DenseArray, length: int
    ) -> DenseArray:
        """Search lines of `length` elements, each of which stores one segment of the entries."""
        device, count, lines = backend(), len(values), len(starts) - 1
        best, place, gap = (device.empty((lines,), t) for t in (values.dtype, INT64, INT64))
        line_of = device.segment_ids(starts, count)
        device.run(_segment_extreme(values.dtype, self.is_min), [values, best], count, 1, starts)
        operands = [values, (best, line_of), places, (starts, line_of), place, gap]
        device.run(_candidates(values.dtype), operands, count, 1, starts)
        return self._choose(best, place, gap, length)

    def _choose(
        self, best: DenseArray, place: DenseArray, gap: DenseArray | int, length: int
    ) -> DenseArray:
        """Choose between the stored extreme `best` at `place`, and the first absent entry.

        That lies at `gap`, which is `length` if every entry is stored.
        """
        return apply(_stored_or_absent(self.is_min), best, place, gap, length)


@dataclass(frozen=True)
class _FirstExtreme(Composite):
    """The least of the `places` along `axis` at which a dense array attains its extreme."""

    axis: int
    is_min: bool
    name = "argmax"

    def on_sources(self) -> Operator:
        return replace(self, axis=1 - self.axis)

    def steps(self, call: Call, *args: Any) -> Any:
        x, places = args
        best = call(Extreme((self.axis,), True, self.is_min), x)
        return call(Extreme((self.axis,), False, True), call(_PLACE_IF_ATTAINED, x, best, places))


_PLACE_IF_ATTAINED = Unconverted(
    "argmax",
    lambda x, best, place: where(expr.attains(x, best), place, np.iinfo(place.dtype).max),
    lambda x, best, place: place.dtype,
)


@cache
def _stored_or_absent(is_min: bool) -> Elementwise:
    """Return the operator behind `ArgExtreme._choose`."""

    def formula(best: Expr, place: Expr, gap: Expr, length: Expr) -> Expr:
        loses = (best > 0 if is_min else best < 0) | (best.equals(0) & (gap < place))
        return where(place.equals(MAX_SIZE) | (loses & (gap < length)), gap, place)

    return Unconverted("argmax", formula, lambda *_: INT64)


@cache
def _segment_extreme(dtype: DType, is_min: bool) -> Program:
    """Build the program that takes the extreme of each segment's values."""
    op = Extreme((0,), False, is_min)
    total = expr.reduce("column", op.term(load(0, dtype).cast(sum_type(dtype))), "max")
    return build([Buffer(dtype), Buffer(dtype)], {1: op.finish(total, 0)})


@cache
def _candidates(dtype: DType) -> Program:
    """Build the program that finds where each line attains its stored extreme, and its first gap.

    It reads each entry's value, its line's extreme, its place in the line and the line's start. A
    line that stores nothing gets the place `MAX_SIZE`. The entries before the first gap are those
    whose place is their rank among the line's entries.
    """
    place = load(2, INT64)
    hit = where(expr.attains(load(0, dtype), load(1, dtype)), place ^ MAX_SIZE, 0)
    first = expr.maximum(expr.reduce("column", hit, "max"), 0) ^ MAX_SIZE
    gap = expr.reduce("column", place.equals(expr.position(2) - load(3, INT64)).cast(INT64))
    inputs = [Buffer(dtype), Buffer(dtype, INDEXED), Buffer(INT64), Buffer(INT64, INDEXED)]
    return build([*inputs, Buffer(INT64), Buffer(INT64)], {4: first, 5: gap})


def _arg_extreme(x: ArrayLike, axis: SupportsIndex | None, keepdims: bool, is_min: bool) -> Result:
    array: Array = array_operand(x, "x", transposed=True)
    if isinstance(axis, tuple | list):
        raise TypeError(f"axis must be one integer or None, not {axis!r}")
    if axis is not None:
        (axis,) = as_axes(axis, array.ndim)
    return apply(ArgExtreme(axis, as_keepdims(keepdims), is_min), array)


@implements("argmax")
def argmax(x: ArrayLike, axis: SupportsIndex | None = None, keepdims: bool = False) -> Result:
    """Return the index of the largest element of `x` along `axis`. Absent entries count as zeros.

    Args:
        x: An array of any storage type.
        axis: The axis to search along, or None for an index into the flattened array.
        keepdims: Whether the searched axes stay in the result, with size 1.

    Returns:
        A dense array of int64, which has no gradient. A NaN wins, and of equal elements the first.

    Raises:
        ValueError: If the axis is empty or out of range, or a flat index would not fit int64.
        TypeError: If `axis` is not an integer or None.

    Example:
        >>> import rowsparse as rs
        >>> rs.argmax(rs.RowSparseArray([[-3.0, 4.0]], [1], (3, 2)), axis=0)
        array([0, 1])
    """
    return _arg_extreme(x, axis, keepdims, False)


@implements("argmin")
def argmin(x: ArrayLike, axis: SupportsIndex | None = None, keepdims: bool = False) -> Result:
    """Return the index of the smallest element of `x` along `axis`. Absent entries count as zeros.

    `x` is an array of any storage type, and the result is a dense array of int64. `axis`,
    `keepdims`, the treatment of NaN and of ties, and the errors are those of `argmax`.

    Example:
        >>> import rowsparse as rs
        >>> rs.argmin(rs.RowSparseArray([[-3.0, 4.0]], [1], (3, 2)), axis=0)
        array([1, 0])
    """
    return _arg_extreme(x, axis, keepdims, True)
