"""Moves whole rows: gathers, scatters, and sums over runs of rows."""

import math
from functools import cache
from typing import Any, NamedTuple

from rowsparse.arrays.base import Array
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend
from rowsparse.dtypes import DType, sum_type
from rowsparse.program.expr import load, present, reduce, where
from rowsparse.program.program import INDEXED, OPTIONAL, Buffer, Program, build


class IndexedRows(NamedTuple):
    """Rows of `source`, picked by `index` in the manner `kind`, that have not been gathered."""

    source: Any
    index: Array
    kind: str
    shape: Shape  # of one row
    dtype: DType

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.dtype, self.kind)

    @property
    def operand(self) -> tuple[Any, Array]:
        return self.source, self.index

    @property
    def width(self) -> int:
        return math.prod(self.shape)


def rows_at(x: Array, ids: Array) -> IndexedRows:
    """The rows `ids`, which must be in range, of a dense or row-sparse array."""
    if isinstance(x, SparseArray):
        places = backend().find(ids, None, x._pattern.indices, None)
        return IndexedRows(x._data, places, OPTIONAL, x.shape[1:], x.dtype)
    return IndexedRows(x, ids, INDEXED, x.shape[1:], x.dtype)


@cache
def _move(source: Buffer, target: Buffer, add: bool) -> Program:
    x = load(0, source.dtype)
    if add:
        wide = sum_type(target.dtype)
        x = x.cast(wide) + load(1, target.dtype).cast(wide)
    return build([source, target], {1: x})


def gather(rows: IndexedRows) -> Array:
    """The rows, one after another."""
    out = backend().empty((len(rows.index), *rows.shape), rows.dtype)
    program = _move(rows.buffer, Buffer(rows.dtype), False)
    backend().run(program, [rows.operand, out], len(rows.index), rows.width)
    return out


def scatter(source: Array, target: Array, index: Array, add: bool = False) -> None:
    """`target[index] = source`, or `+=`, for a distinct `index`.

    The target has the source's rows or, if those are single values, counts as flat.
    """
    program = _move(Buffer(source.dtype), Buffer(target.dtype, INDEXED), add)
    backend().run(program, [source, (target, index)], len(index), math.prod(source.shape[1:]))


@cache
def _dot(a: Buffer, b: Buffer, dtype: DType) -> Program:
    x, y = (load(slot, buffer.dtype).cast(sum_type(dtype)) for slot, buffer in enumerate((a, b)))
    total = where(present(0) & present(1), reduce("row", x * y), 0)
    return build([a, b, Buffer(dtype, wide=False)], {2: total})


def dot_rows(a: IndexedRows, b: IndexedRows, dtype: DType) -> Array:
    """The dot product of each pair of rows."""
    out = backend().empty((len(a.index),), dtype)
    backend().run(_dot(a.buffer, b.buffer, dtype), [a.operand, b.operand, out], len(out), a.width)
    return out
