"""Operators that take parts of an array: basic slices, and a sparse array's rows or entries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import DENSE, ROW_SPARSE, ArrayType, Shape, array_type
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray, Index
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.entries import (
    Positions,
    put_columns,
    put_entries,
    put_rows,
    put_submatrix,
    submatrix,
    take_columns,
    take_entries,
    take_rows,
)
from rowsparse.ops.embedding import EmbeddingGradient
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.shape import dense_head, expand
from rowsparse.ops.storage import asarray

# A basic index as an operator holds it: with an entry for each axis and each new one, and with each
# slice as a tuple of its start, stop and step, which can be hashed.
Key: TypeAlias = tuple[int | tuple[int | None, ...] | None, ...]
WHOLE = (None, None, None)
# The positions along the first axes of a sparse array. None stands for a vector of ids.
Spans: TypeAlias = tuple[range | None, ...]


def _numpy_key(key: Key) -> Index:
    """Return `key` as a NumPy index. It has an ellipsis, so that it always gives a view."""
    return (*(slice(*k) if isinstance(k, tuple) else k for k in key), Ellipsis)


def _full_head(key: Key, g: Array, call: ForwardCall) -> Array:
    """Return a head gradient in full shape, which stays row-sparse if `key` keeps every row."""
    if key[0] == WHOLE and type_of(g).stype == ROW_SPARSE and g.shape[0] == call.out.shape[0]:
        return expand(g, call.out.shape)
    return dense_head(g, call)


@dataclass(frozen=True)
class Slice(Operator):
    """The view `x[key]`, of a dense array, or of a row-sparse one if `key` keeps every row."""

    key: Key
    name = "slice"
    passes = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        sizes, shape = iter(types[0].shape), []
        for k in self.key:
            size = 1 if k is None else next(sizes)
            if not isinstance(k, int):
                shape.append(size if k in (None, WHOLE) else len(range(size)[slice(*k or WHOLE)]))
        return types[0]._replace(shape=tuple(shape))

    def run(self, x: DenseArray | RowSparseArray) -> DenseArray | RowSparseArray:
        if isinstance(x, RowSparseArray):
            return row_sparse(x._data[_numpy_key(self.key)], x._pattern, x.shape[0])
        return x[_numpy_key(self.key)]

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return apply(Unslice(self.key, call.args[0].shape), _full_head(self.key, g, call))

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local[0]


@dataclass(frozen=True)
class Unslice(Operator):
    """The gradient of `Slice`, which puts its argument at `key` in zeros of `shape`."""

    key: Key
    shape: Shape
    name = "slice_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]._replace(shape=self.shape)

    def run(self, g: DenseArray | RowSparseArray) -> DenseArray | RowSparseArray:
        if isinstance(g, RowSparseArray):
            data = Unslice(self.key, (len(g._data), *self.shape[1:])).run(g._data)
            return row_sparse(data, g._pattern, self.shape[0])  # type: ignore[arg-type]
        out = backend().zeros(self.shape, g.dtype)
        out[_numpy_key(self.key)] = g
        return out

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return apply(Slice(self.key), _full_head(self.key, g, call))


def _positions(spans: Spans, ids: Sequence[DenseArray]) -> list[Positions]:
    """Return the positions along each axis, with the next vector of `ids` in place of each None."""
    given = iter(ids)
    return [next(given) if span is None else span for span in spans]


@dataclass(frozen=True)
class Pick(Operator):
    """The operator that takes some rows or columns of a sparse array, in its storage.

    Its arguments are the array, and a vector of checked ids for each None in `spans`. A CSR matrix
    has two spans. A row-sparse array has one, or else all its rows and then None.
    """

    spans: Spans
    name = "take"

    def infer(self, *types: ArrayType) -> ArrayType:
        x, *ids = types
        sizes = (ids.pop(0).shape[0] if span is None else len(span) for span in self.spans)
        return x._replace(shape=(*sizes, *x.shape[len(self.spans) :]))

    def run(self, x: RowSparseArray | CSRArray, *ids: DenseArray) -> RowSparseArray | CSRArray:
        if isinstance(x, CSRArray):
            return submatrix(x, *_positions(self.spans, ids))
        if len(self.spans) > 1:
            return take_columns(x, *ids)
        return take_rows(x, *_positions(self.spans, ids))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        if i:
            return None
        x, *ids = call.args
        stype, spans = type_of(x).stype, self.spans
        if call.local[0] and (g.shape, type_of(g).stype) != (call.out.shape, stype):
            g = apply(RESTRICT, g, call.out)
        g = expand(g, call.out.shape)
        keeps_columns = len(spans) == 1 or spans[1] == range(x.shape[1])
        if keeps_columns and type_of(g).stype != stype:  # The head has whole rows.
            if ids and type_of(g).stype == DENSE:
                return apply(EmbeddingGradient(x.shape[0]), g, *ids)
            stype, spans = ROW_SPARSE, spans[:1]
        return apply(Place(spans, x.shape), asarray(g, stype), *ids)

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return local.get(0, False)


@dataclass(frozen=True)
class Place(Operator):
    """The gradient of `Pick`, which adds a sparse array to zeros of `shape` at the same places."""

    spans: Spans
    shape: Shape
    name = "take_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]._replace(shape=self.shape)

    def run(self, g: RowSparseArray | CSRArray, *ids: DenseArray) -> RowSparseArray | CSRArray:
        rows, *columns = _positions(self.spans, ids)
        if isinstance(g, CSRArray):
            return put_submatrix(g, rows, columns[0], self.shape)
        return (
            put_columns(g, ids[0], self.shape[1]) if columns else put_rows(g, rows, self.shape[0])
        )

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        if i:
            return None
        stored = apply(RESTRICT, g, call.out) if call.local[0] else expand(g, self.shape)
        return apply(Pick(self.spans), asarray(stored, type_of(call.out).stype), *call.args[1:])


@dataclass(frozen=True)
class TakeEntries(Operator):
    """The operator that takes the dense `x[rows, columns, ...]` of a sparse array.

    Its arguments are the array, and two or more arrays of checked ids that broadcast.
    """

    name = "take_entries"

    def infer(self, *types: ArrayType) -> ArrayType:
        x, *indices = types
        shape = np.broadcast_shapes(*(ids.shape for ids in indices))
        return array_type((*shape, *x.shape[len(indices) :]), x.dtype)

    def run(self, x: RowSparseArray | CSRArray, *indices: DenseArray) -> DenseArray:
        return take_entries(x, indices)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        x, *indices = call.args
        if i:
            return None
        return apply(PutEntries(x.shape, type_of(x).stype), dense_head(g, call), *indices)


@dataclass(frozen=True)
class PutEntries(Operator):
    """The gradient of `TakeEntries`, which is a sparse array of `shape` in the storage `stype`."""

    shape: Shape
    stype: str
    name = "take_entries_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(self.shape, types[0].dtype, self.stype)

    def run(self, g: DenseArray, *indices: DenseArray) -> RowSparseArray | CSRArray:
        return put_entries(g, indices, self.shape, self.stype)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        if i:
            return None
        # Only the entries that are stored are read, so a broadcast head is not written out.
        return apply(TakeEntries(), apply(RESTRICT, g, call.out), *call.args[1:])
