"""Scales rows down to a table's `max_norm`, as a lookup does before it reads them."""

from functools import cache

import torch

from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOAT64, DType
from rowsparse.ops.norms import Norm
from rowsparse.program import expr
from rowsparse.program.program import INDEXED, Buffer, Program, build
from rowsparse.torch.views import view_of


@cache
def _program(dtype: DType, max_norm: float, p: float) -> Program:
    """Build the program that scales rows down in place, with the epsilon that PyTorch uses."""
    w, norm = expr.load(0, dtype), Norm((1,), True, p)
    size = norm.finish(expr.reduce("row", norm.term(w.cast(FLOAT64)), norm.combine), 0)
    limit = expr.runtime_constant(max_norm, FLOAT64)
    factor = expr.where(size > limit, limit / (size + 1e-7), 1)
    return build([Buffer(dtype, INDEXED)], {0: w * factor.cast(w.dtype)})


def renorm(weight: torch.Tensor, rows: DenseArray, max_norm: float, p: float) -> None:
    """Scale those of the distinct `rows` whose `p`-norm is above `max_norm` down to it."""
    table = view_of(weight)
    backend().run(_program(table.dtype, max_norm, p), [(table, rows)], len(rows), table.shape[1])
    torch.autograd.graph.increment_version(weight)
