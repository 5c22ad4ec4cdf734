"""Kernels on rows that are picked by an index: gathers, scatters and row-wise dot products."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import Source
from rowsparse.dtypes import DType, sum_type
from rowsparse.program.expr import load, present, reduce, where
from rowsparse.program.program import INDEXED, OPTIONAL, Buffer, Program, build

_SHARED_COPY = 1 << 20  # bytes from which a kernel on all threads copies faster than NumPy


class IndexedRows(NamedTuple):
    """A lazy gather, which lets a kernel read the rows of `source` that `index` picks.

    `kind` is the access mode, such as `INDEXED` or `OPTIONAL`. For `ADDRESS`, `source` is a list of
    the arrays that the addresses point into.
    """

    source: Source | Sequence[Source]
    index: DenseArray  # type: ignore[assignment]  # it hides `tuple.index`
    kind: str
    shape: Shape  # the shape of one row
    dtype: DType

    @property
    def buffer(self) -> Buffer:
        """The buffer through which a program reads these rows."""
        return Buffer(self.dtype, self.kind)

    @property
    def operand(self) -> tuple[Source | Sequence[Source], DenseArray]:
        """The operand to pass to the backend for `buffer`."""
        return self.source, self.index

    @property
    def width(self) -> int:
        """The number of elements in one row."""
        return math.prod(self.shape)


def rows_at(x: DenseArray | RowSparseArray, ids: DenseArray) -> IndexedRows:
    """Select the rows `ids` of `x` lazily. The ids must be in range; absent rows read as zeros."""
    if isinstance(x, SparseArray):
        places = backend().find(ids, None, x._pattern.indices, None)
        return IndexedRows(x._data, places, OPTIONAL, x.shape[1:], x.dtype)
    return IndexedRows(x, ids, INDEXED, x.shape[1:], x.dtype)


@cache
def move_program(source: Buffer, target: Buffer, add: bool) -> Program:
    """Build the program that copies each source row to the target, or adds it there."""
    x = load(0, source.dtype)
    if add:
        wide = sum_type(target.dtype)
        x = x.cast(wide) + load(1, target.dtype).cast(wide)
    return build([source, target], {1: x})


def gather(rows: IndexedRows) -> DenseArray:
    """Copy the selected rows into a new contiguous array."""
    out = backend().empty((rows.index.shape[0], *rows.shape), rows.dtype)
    program = move_program(rows.buffer, Buffer(rows.dtype), False)
    backend().run(program, [rows.operand, out], rows.index.shape[0], rows.width)
    return out


def copy_of(x: DenseArray) -> DenseArray:
    """Return a contiguous copy of a dense array, which all threads make if it is large."""
    if x.nbytes < _SHARED_COPY or not x.flags.c_contiguous:
        return x.copy()
    out, buffer = backend().empty(x.shape, x.dtype), Buffer(x.dtype)
    backend().run(move_program(buffer, buffer, False), [x, out], x.size, 1)
    return out


def scatter(source: DenseArray, target: DenseArray, index: DenseArray, add: bool = False) -> None:
    """Do `target[index] = source`, or `+=` if `add` is set. `index` must have no repeats.

    The target's rows have the shape of the source's. If those are single values, `index` holds
    positions in the flattened target.
    """
    program = move_program(Buffer(source.dtype), Buffer(target.dtype, INDEXED), add)
    backend().run(program, [source, (target, index)], index.shape[0], math.prod(source.shape[1:]))


@cache
def _dot_program(a: Buffer, b: Buffer, dtype: DType) -> Program:
    """Build the program for `dot_rows`, in which a pair with an absent row gives zero."""
    x, y = (load(slot, buffer.dtype).cast(sum_type(dtype)) for slot, buffer in enumerate((a, b)))
    total = where(present(0) & present(1), reduce("row", x * y), 0)
    return build([a, b, Buffer(dtype, wide=False)], {2: total})


def dot_rows(a: IndexedRows, b: IndexedRows, dtype: DType) -> DenseArray:
    """Return the dot product of each row of `a` with the corresponding row of `b`."""
    out = backend().empty((a.index.shape[0],), dtype)
    backend().run(
        _dot_program(a.buffer, b.buffer, dtype), [a.operand, b.operand, out], out.shape[0], a.width
    )
    return out
