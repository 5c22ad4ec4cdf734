"""Joins arrays along an axis."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType, array_type, as_shape
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import INT64, promote
from rowsparse.engine.calls import implements
from rowsparse.engine.dispatch import apply, operand_list, type_of
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.constants import as_axes, constant
from rowsparse.ops.indexing import getitem
from rowsparse.ops.shape import reshape
from rowsparse.ops.storage import asarray, with_type


def _joined(parts: list[DenseArray], axis: int = 0) -> DenseArray:
    """Return dense arrays of one type joined along `axis`."""
    bounds, shape = [0, *accumulate(x.shape[axis] for x in parts)], parts[0].shape
    out = backend().empty((*shape[:axis], bounds[-1], *shape[axis + 1 :]), parts[0].dtype)
    for x, (first, stop) in zip(parts, pairwise(bounds), strict=True):
        out[(*[slice(None)] * axis, slice(first, stop))] = x
    return out


@dataclass(frozen=True)
class Concatenate(Operator):
    """The operator that joins arrays of one element type along `axis`."""

    axis: int
    name = "concatenate"

    def infer(self, *types: ArrayType) -> ArrayType:
        (shape, dtype, stype), axis = types[0], self.axis
        before, after = shape[:axis], shape[axis + 1 :]
        for k, t in enumerate(types):
            if (t.ndim, t.shape[:axis], t.shape[axis + 1 :]) != (len(shape), before, after):
                raise ValueError(
                    f"arrays[{k}] of shape {t.shape} cannot be joined to arrays[0] of shape "
                    f"{shape} along axis {axis}"
                )
        keeps = all(t.stype == stype for t in types) and (stype == ROW_SPARSE or not axis)
        size = sum(t.shape[axis] for t in types)
        return array_type(as_shape((*before, size, *after)), dtype, stype if keeps else DENSE)

    def why_dense(self, *types: ArrayType) -> str | None:
        if self.infer(*types).stype != DENSE or all(t.stype == DENSE for t in types):
            return None
        return "only row_sparse arrays, or csr arrays along axis 0, keep their storage"

    def run(self, *arrays: Any) -> ConcreteArray:
        result = self.infer(*map(type_of, arrays))
        if result.stype == DENSE:
            return _joined(list(map(to_dense, arrays)), self.axis)
        patterns, height = [x._pattern for x in arrays], result.shape[0]
        if self.axis:
            union = reduce(lambda a, b: a.merge(b, True)[0], patterns)
            data = _joined([gather(rows_at(x, union.indices)) for x in arrays], self.axis)
            return row_sparse(data, union, height)
        data = _joined([x._data for x in arrays])
        sizes = [x._pattern.count if result.stype == CSR else x.shape[0] for x in arrays]
        shifts = zip(patterns, accumulate(sizes, initial=0), strict=False)
        if result.stype == ROW_SPARSE:
            return row_sparse(data, Pattern(_joined([p.indices + n for p, n in shifts])), height)
        starts = _joined([backend().zeros((1,), INT64), *(p.indptr[1:] + n for p, n in shifts)])
        return CSRArray._of(data, Pattern(_joined([p.indices for p in patterns]), starts), result)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        if g.shape[self.axis] != call.out.shape[self.axis]:  # It is constant along the axis.
            return g if call.args[i].shape[self.axis] else self._part(g, slice(0))
        first = sum(x.shape[self.axis] for x in call.args[:i])
        return self._part(g, slice(first, first + call.args[i].shape[self.axis]))

    def _part(self, g: Array, part: slice) -> Array:
        return getitem(g, (*[slice(None)] * self.axis, part))


def _operands(arrays: Iterable[ArrayLike], axis: int, new_axes: int) -> tuple[list[Array], int]:
    """Return the arrays in their common type, and the axis as a number from 0."""
    given = operand_list(arrays, "arrays")
    if not given:
        raise ValueError("arrays must hold at least one array")
    if not isinstance(axis := constant(axis, "axis"), int | np.integer):
        raise TypeError(f"axis must be an integer, not {axis!r}")
    dtype = promote(*(x.dtype for x in given))
    return [with_type(x, dtype) for x in given], as_axes(axis, given[0].ndim + new_axes)[0]


@implements("concatenate")
def concatenate(arrays: Iterable[ArrayLike], axis: int = 0) -> Result:
    """Join arrays along one of their axes.

    Args:
        arrays: One or more arrays of any storage type, whose other axes have equal sizes.
        axis: The axis to join along.

    Returns:
        A new array in the common element type. It is row-sparse if all are, and CSR if all are and
        `axis` is 0. Otherwise it is dense, with a `StorageFallbackWarning` if any is sparse.

    Raises:
        ValueError: If there is no array, the shapes do not fit, or `axis` is out of range.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> x = rs.RowSparseArray([4.0], [1], 3)
        >>> rs.concatenate([x, x]).indices
        array([1, 4])
    """
    given, axis = _operands(arrays, axis, 0)
    return apply(Concatenate(axis), *given)


@implements("stack")
def stack(arrays: Iterable[ArrayLike], axis: int = 0) -> Result:
    """Join arrays of one shape along a new axis.

    Args:
        arrays: One or more arrays of any storage type.
        axis: The position of the new axis in the result.

    Returns:
        A new array in the common element type, which is row-sparse if all are. Along axis 0 each of
        them becomes one stored row, and so is made dense, with a `StorageFallbackWarning`.

    Raises:
        ValueError: If there is no array, the shapes differ, or `axis` is out of range.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.stack([np.zeros(3), np.ones(3)], axis=1).shape
        (3, 2)
    """
    given, axis = _operands(arrays, axis, 1)
    shape = given[0].shape
    for k, x in enumerate(given):
        if x.shape != shape:
            raise ValueError(f"arrays[{k}] has shape {x.shape}, but arrays[0] has {shape}")
    out = apply(Concatenate(axis), *(reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in given))
    return asarray(out, ROW_SPARSE) if all(type_of(x).stype == ROW_SPARSE for x in given) else out
