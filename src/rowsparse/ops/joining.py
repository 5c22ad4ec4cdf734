"""Joins arrays along an axis."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, DENSE, MAX_SIZE, ROW_SPARSE, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.dtypes import promote
from rowsparse.engine.dispatch import apply, operand_list, type_of, written_out
from rowsparse.engine.eager import implements
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.joining import join_csr, join_row_sparse
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.constants import as_axes, constant
from rowsparse.ops.indexing import getitem
from rowsparse.ops.shape import Reshape
from rowsparse.ops.storage import Convert, asarray, with_type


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
        keeps = all(t.stype == stype for t in types)
        size = sum(t.shape[axis] for t in types)
        if size > MAX_SIZE:
            raise ValueError(f"the joined axis would have {size} elements, more than 2**63 - 1")
        return array_type((*before, size, *after), dtype, stype if keeps else DENSE)

    def on_sources(self) -> Operator:
        return Concatenate(1 - self.axis)

    def why_dense(self, *types: ArrayType) -> str | None:
        if self.infer(*types).stype != DENSE or all(t.stype == DENSE for t in types):
            return None
        return "the result is sparse only if all the arrays are"

    def bound(self, *types: ArrayType) -> Callable[..., ConcreteArray]:
        (shape, _, stype), axis = self.infer(*types), self.axis
        if stype == CSR:
            return lambda *arrays: join_csr(arrays, axis)
        if stype == ROW_SPARSE:
            return lambda *arrays: join_row_sparse(arrays, axis, shape)
        if all(t.stype == DENSE for t in types):
            return lambda *arrays: backend().concatenate(arrays, axis)
        return lambda *arrays: backend().concatenate(list(map(to_dense, arrays)), axis)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return all(local.values())

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        if g.shape[self.axis] != call.out.shape[self.axis]:  # It is constant along the axis.
            return g if call.args[i].shape[self.axis] else self._part(g, slice(0))
        first = sum(x.shape[self.axis] for x in call.args[:i])
        return self._part(g, slice(first, first + call.args[i].shape[self.axis]))

    def _part(self, g: Array, part: slice | int) -> Array:
        return getitem(g, (*[slice(None)] * self.axis, part))


@dataclass(frozen=True)
class Stack(Concatenate):
    """The operator that joins arrays of one shape and element type along a new `axis`."""

    name = "stack"

    def _with_axis(self, types: Sequence[ArrayType]) -> tuple[Reshape, list[ArrayType]]:
        """Return the operator that adds the new axis to an argument, and its results' types."""
        shape = types[0].shape
        op = Reshape((*shape[: self.axis], 1, *shape[self.axis :]))
        return op, list(map(op.infer, types))

    def infer(self, *types: ArrayType) -> ArrayType:
        shape = types[0].shape
        for k, t in enumerate(types):
            if t.shape != shape:
                raise ValueError(f"arrays[{k}] has shape {t.shape}, but arrays[0] has {shape}")
        return super().infer(*self._with_axis(types)[1])

    def on_sources(self) -> None:  # type: ignore[override]
        return None

    def why_dense(self, *types: ArrayType) -> str | None:
        op, parts = self._with_axis(types)
        reasons = (*map(op.why_dense, types), Concatenate(self.axis).why_dense(*parts))
        return next(filter(None, reasons), None)

    def bound(self, *types: ArrayType) -> Callable[..., ConcreteArray]:
        op, parts = self._with_axis(types)
        join = Concatenate(self.axis).bound(*parts)
        return lambda *arrays: join(*map(op.run, arrays))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return self._part(g, 0 if g.shape[self.axis] == 1 else i)


def in_one_storage(arrays: list[Array]) -> list[Array]:
    """Return sparse matrices of several storages as CSR, and any other arrays as they are.

    Lazy transposes stay so only if all the arrays are of their kind.
    """
    stypes = {type_of(x).stype for x in arrays}
    if len(stypes) < 2:
        return arrays
    if DENSE in stypes or any(x.ndim != 2 for x in arrays):
        return list(map(written_out, arrays))
    # Stored zeros stay, since autograd gives a gradient only to what is stored.
    return [x if type_of(x).stype == CSR else apply(Convert(CSR, True), x) for x in arrays]


def _operands(arrays: Iterable[ArrayLike], axis: int, new_axes: int) -> tuple[list[Array], int]:
    """Return the arrays in their common type, and the axis as a number from 0."""
    given = operand_list(arrays, "arrays", transposed=True)
    if not given:
        raise ValueError("arrays must hold at least one array")
    if type(axis) is not int and not isinstance(axis := constant(axis, "axis"), int | np.integer):
        raise TypeError(f"axis must be an integer, not {axis!r}")
    if len(dtypes := {x.dtype for x in given}) > 1:
        dtype = promote(*dtypes)
        given = [with_type(x, dtype) for x in given]
    return given, as_axes(axis, given[0].ndim + new_axes)[0]


@implements("concatenate")
def concatenate(arrays: Iterable[ArrayLike], axis: int = 0) -> Result:
    """Join arrays along one of their axes.

    Args:
        arrays: One or more arrays of any storage type, whose other axes have equal sizes.
        axis: The axis to join along.

    Returns:
        A new array in the common element type. It is row-sparse if all are, and otherwise CSR if
        all are sparse. If only some are, it is dense, with a `StorageFallbackWarning`.

    Raises:
        ValueError: If there is no array, the shapes do not fit, or `axis` is out of range.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> x = rs.RowSparseArray([4.0], [1], 3)
        >>> rs.concatenate([x, x]).indices
        array([1, 4])
    """
    given, axis = _operands(arrays, axis, 0)
    return apply(Concatenate(axis), *in_one_storage(given))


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
    out = apply(Stack(axis), *given)
    return asarray(out, ROW_SPARSE) if all(type_of(x).stype == ROW_SPARSE for x in given) else out
