"""Builds sparse arrays from traced values, and reads the stored parts of traced sparse arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.construction import CLASSES
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import (
    CSR,
    DENSE,
    ArrayType,
    Shape,
    ShapeLike,
    array_type,
    as_shape,
    check_storage,
)
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import concrete
from rowsparse.kernels.rows import IndexedRows, gather
from rowsparse.ops.constants import constant
from rowsparse.ops.retain import RESTRICT, dense_operand
from rowsparse.ops.shape import dense_head
from rowsparse.program.program import OPTIONAL


@dataclass(frozen=True)
class Assemble(Operator):
    """A sparse array's constructor as an operator on `data`, `indices` and, for CSR, `indptr`."""

    stype: str
    shape: Shape
    passes = 0

    @property
    def name(self) -> str:  # type: ignore[override]
        return CLASSES[self.stype].__name__

    def infer(self, *types: ArrayType) -> ArrayType:
        data, indices, *indptr = types
        if indices.ndim != 1:
            raise ValueError(f"indices must have one dimension, but has shape {indices.shape}")
        if data.shape != (expected := _data_shape(self.stype, self.shape, indices)):
            raise ValueError(f"data must have shape {expected}, but has shape {data.shape}")
        if indptr and indptr[0].shape != (self.shape[0] + 1,):
            raise ValueError(
                f"indptr must have {self.shape[0] + 1} entries, but has shape {indptr[0].shape}"
            )
        return array_type(self.shape, data.dtype, self.stype)

    def run(self, *parts: DenseArray) -> SparseArray:
        return CLASSES[self.stype](*parts, self.shape)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        if i:
            return None
        if (g.shape, type_of(g).stype) != (self.shape, self.stype):
            g = apply(RESTRICT, g, call.out)
        return apply(ValuesAt(), g, *call.args[1:])

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return True


@dataclass(frozen=True)
class ValuesAt(Operator):
    """Reads a sparse array at the places that a constructor's `indices` and `indptr` name.

    It is the adjoint of `Assemble`, so each is the other's gradient.
    """

    name = "data"
    passes = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        x, indices, *_ = types
        return array_type(_data_shape(x.stype, x.shape, indices), x.dtype)

    def run(self, x: SparseArray, indices: DenseArray, *indptr: DenseArray) -> DenseArray:
        pattern, data = x._pattern, x._data
        if pattern.has_parts(indices, *indptr):
            return data
        ids = as_ids(indices, x.shape[x.stype == CSR], "indices")
        starts = as_ids(indptr[0], len(ids) + 1, "indptr", offsets=True) if indptr else None
        places = backend().find(ids, starts, pattern.indices, pattern.indptr)
        return gather(IndexedRows(data, places, OPTIONAL, data.shape[1:], data.dtype))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        shape, _, stype = type_of(call.args[0])
        return None if i else apply(Assemble(stype, shape), dense_head(g, call), *call.args[1:])


def _data_shape(stype: str, shape: Shape, indices: ArrayType) -> Shape:
    """Return the shape of the values that go with `indices` in a sparse array of `shape`."""
    return indices.shape if stype == CSR else (*indices.shape, *shape[1:])


@implements("assemble")
def assemble(stype: str, shape: ShapeLike, **parts: ArrayLike) -> Result:
    """Return the sparse array that a constructor makes of `parts`, some of which are traced."""
    sizes = as_shape(constant(shape, "shape"))
    check_storage(stype, sizes)
    return apply(Assemble(stype, sizes), *(dense_operand(x, name) for name, x in parts.items()))


@implements("stored_part")
def stored_part(x: ArrayLike, name: str) -> Result:
    """Return the `data`, `indices`, `indptr` or `nnz` of a traced sparse array.

    Raises:
        AttributeError: If `x` has no such part, or its pattern is not known, as inside `fuse`.
    """
    array = array_operand(x, "x", transposed=name == "nnz")
    if type_of(array).stype == DENSE or (name == "indptr" and array.stype != CSR):
        raise AttributeError(f"{x!r} has no {name}")
    try:
        value = concrete(array, "read")
    except TypeError:
        raise AttributeError(
            f"the stored parts of {x!r} are hidden inside fuse; pass them in on their own"
        ) from None
    if name == "nnz":
        return value.nnz
    if name != "data":
        return getattr(value._pattern, name).copy()
    parts = value._pattern.indices, value._pattern.indptr
    return apply(ValuesAt(), array, *(part for part in parts if part is not None))
