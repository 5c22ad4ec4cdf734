"""Runs operators on Fortran-ordered arrays without copying them, by way of their transposes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rowsparse.arrays.base import Result
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.types import DENSE, NUMBER, ROW_SPARSE, ArrayType
from rowsparse.engine.operator import Operator
from rowsparse.engine.rowwise import RowReduction
from rowsparse.kernels.storage import to_dense

Function: TypeAlias = Callable[..., Result]


def following_memory_order(
    run: Function, op: Operator, types: Sequence[ArrayType], apply: Function
) -> Function:
    """Wrap `run`, which computes `op` on arguments of these types, to read them in their own order.

    If all the matrices among the arguments are in Fortran order, `apply` computes the transposed
    result from their transposes. The result is then in Fortran order too, as it is in NumPy.
    """
    matrices = [k for k, t in enumerate(types) if sum(n != 1 for n in t.shape) > 1]
    if not matrices or not op.passes:
        return run
    ndim, first = max(t.ndim for t in types), matrices[0]
    flipped = op.on_sources() if ndim == 2 or op.broadcasts else None
    if flipped is None:
        return run
    if any(t.stype not in (DENSE, NUMBER) for t in types):
        return _on_stored_rows(run, op, types, apply)

    def transposed(x: Any) -> Any:
        return x.reshape((1,) * (ndim - x.ndim) + x.shape).T if getattr(x, "ndim", 0) else x

    def in_order(*args: Any, **into: Any) -> Result:
        if args[first].flags.c_contiguous or not all(_is_fortran(args[k]) for k in matrices):
            return run(*args, **into)
        return apply(flipped, *map(transposed, args)).T

    return in_order


def _on_stored_rows(
    run: Function, op: Operator, types: Sequence[ArrayType], apply: Function
) -> Function:
    """Wrap `run` to treat Fortran-ordered stored rows as dense arrays, if they share a pattern.

    That is right if the absent rows do not matter, and the other arguments are alike for all rows.
    """
    sparse = [k for k, t in enumerate(types) if t.stype not in (DENSE, NUMBER)]
    x, result = types[sparse[0]], op.infer(*types)
    if isinstance(op, RowReduction):
        keeps_rows = 0 not in op.axes
        is_right = x.stype == ROW_SPARSE and (keeps_rows or not op.uses_count)
    else:
        keeps_rows = True
        is_right = (op.broadcasts and result.stype == ROW_SPARSE) and all(
            (t.shape, t.stype) == (result.shape, ROW_SPARSE)
            if k in sparse
            else t.ndim < x.ndim or t.shape[0] == 1
            for k, t in enumerate(types)
        )
    if not (is_right and op.fuses(*types)):
        return run

    def in_order(*args: Any, **into: Any) -> Result:
        first = args[sparse[0]]
        if not _is_fortran(first._data) or any(
            args[k]._pattern is not first._pattern for k in sparse
        ):
            return run(*args, **into)
        out = apply(op, *(a._data if k in sparse else a for k, a in enumerate(args)))
        out = row_sparse(out, first._pattern, x.shape[0]) if keeps_rows else out
        return out if result.stype == ROW_SPARSE else to_dense(out)

    return in_order


def _is_fortran(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.fnc
