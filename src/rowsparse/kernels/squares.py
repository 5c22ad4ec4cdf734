"""Kernels that sum the squares of any number of arrays in a fixed number of launches."""

from collections.abc import Sequence
from functools import cache

from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOAT64, DType
from rowsparse.program import expr
from rowsparse.program.program import PIECE, SCALAR, Buffer, Program, build


@cache
def _square_pieces(dtype: DType) -> Program:
    """Build the program that scales the elements of each piece and sums their squares."""
    x = expr.load(0, dtype).cast(FLOAT64) * expr.load(2, FLOAT64)
    buffers = [Buffer(dtype, PIECE), Buffer(FLOAT64), Buffer(FLOAT64, SCALAR, wide=False)]
    return build(buffers, {1: expr.reduce("total", x * x)})


@cache
def _add_pieces(dtype: DType, root: bool) -> Program:
    """Build the program that adds each group of partial sums, and takes the root if asked to."""
    total = expr.reduce("total", expr.load(0, FLOAT64))
    return build([Buffer(FLOAT64), Buffer(dtype)], {1: expr.sqrt(total) if root else total})


def sums_of_squares(arrays: Sequence[DenseArray], scale: float, dtype: DType) -> DenseArray:
    """Return the sum of `(scale * x) ** 2` for each array `x`, in two launches altogether.

    The arrays must have one element type.
    """
    device = backend()
    operand, starts, firsts, size = device.pieces(arrays)
    partials, out = device.empty((len(starts) - 1,), FLOAT64), device.empty((len(arrays),), dtype)
    device.run(_square_pieces(arrays[0].dtype), [operand, partials, scale], size, 1, starts)
    device.run(_add_pieces(dtype, False), [partials, out], len(partials), 1, firsts)
    return out


def root_of_sum(squares: DenseArray, dtype: DType) -> DenseArray:
    """Return the square root of the sum of a float64 vector, as an array of no dimensions."""
    out, count = backend().zeros((), dtype), len(squares)
    backend().run(_add_pieces(dtype, True), [squares, out], count, 1, count)
    return out
