"""Operators that take parts of an array: basic slices, and some rows of a sparse array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import (
    ROW_SPARSE,
    ArrayType,
    Shape,
)
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray, Index
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.entries import find_in_range, take_rows
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.ops.embedding import EmbeddingGradient
from rowsparse.ops.shape import dense_head, expand
from rowsparse.ops.storage import asarray

# A basic index as an operator holds it: with an entry for each axis and each new one, and with each
# slice as a tuple of its start, stop and step, which can be hashed.
Key: TypeAlias = tuple[int | tuple[int | None, ...] | None, ...]
WHOLE = (None, None, None)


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
                shape.append(len(range(size)[slice(*k or WHOLE)]))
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


@dataclass(frozen=True)
class TakeRows(Operator):
    """The operator that takes the rows of a sparse array at a vector of ids, in its storage."""

    name = "take_rows"

    def infer(self, *types: ArrayType) -> ArrayType:
        x, ids = types
        return x._replace(shape=ids.shape + x.shape[1:])

    def run(self, x: RowSparseArray | CSRArray, ids: DenseArray) -> RowSparseArray | CSRArray:
        return take_rows(x, as_ids(ids, x.shape[0], "the index"))

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        x, ids = call.args
        return None if i else apply(EmbeddingGradient(x.shape[0]), dense_head(g, call), ids)


@dataclass(frozen=True)
class SliceRows(Operator):
    """The operator that takes a range of a sparse array's rows, in its storage."""

    rows: range
    name = "slice_rows"

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]._replace(shape=(len(self.rows), *types[0].shape[1:]))

    def run(self, x: RowSparseArray | CSRArray) -> RowSparseArray | CSRArray:
        first, step, count = self.rows.start, self.rows.step, len(self.rows)
        if isinstance(x, CSRArray):
            return take_rows(x, backend().arange(count) * step + first)
        kept, ids = find_in_range(x._pattern.indices, self.rows)
        if step < 0:
            kept, ids = kept[::-1].copy(), ids[::-1].copy()
        return row_sparse(gather(rows_at(x._data, kept)), Pattern(ids), count)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        rows = asarray(expand(g, call.out.shape), ROW_SPARSE)
        return apply(UnsliceRows(self.rows, call.args[0].shape[0]), rows)


@dataclass(frozen=True)
class UnsliceRows(Operator):
    """The gradient of `SliceRows`, which puts a row-sparse array at `rows` among `height` rows."""

    rows: range
    height: int
    name = "slice_rows_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]._replace(shape=(self.height, *types[0].shape[1:]))

    def run(self, g: RowSparseArray) -> RowSparseArray:
        ids, order = (
            g._pattern.indices * self.rows.step + self.rows.start,
            slice(None, None, 1 if self.rows.step > 0 else -1),
        )
        return row_sparse(g._data[order].copy(), Pattern(ids[order].copy()), self.height)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return apply(SliceRows(self.rows), asarray(expand(g, call.out.shape), ROW_SPARSE))
