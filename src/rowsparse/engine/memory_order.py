"""Runs operators on Fortran-ordered arrays without copying them, by way of their transposes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowsparse.arrays.base import Result
from rowsparse.arrays.types import DENSE, NUMBER, ArrayType
from rowsparse.engine.operator import Operator


def following_memory_order(
    run: Callable[..., Result],
    op: Operator,
    types: Sequence[ArrayType],
    apply: Callable[..., Result],
) -> Callable[..., Result]:
    """Wrap `run`, which computes `op` on arguments of these types, to read them in their own order.

    If all the matrices among the arguments are in Fortran order, `apply` computes the transposed
    result from their transposes. The result is then in Fortran order too, as it is in NumPy.
    """
    matrices = [k for k, t in enumerate(types) if sum(n != 1 for n in t.shape) > 1]
    if not matrices or any(t.stype not in (DENSE, NUMBER) for t in types):
        return run
    ndim, first = max(t.ndim for t in types), matrices[0]
    flipped = op.on_sources() if op.passes and (ndim == 2 or op.broadcasts) else None
    if flipped is None:
        return run

    def transposed(x: Any) -> Any:
        return x.reshape((1,) * (ndim - x.ndim) + x.shape).T if getattr(x, "ndim", 0) else x

    def in_order(*args: Any, **into: Any) -> Result:
        if args[first].flags.c_contiguous or not all(_is_fortran(args[k]) for k in matrices):
            return run(*args, **into)
        return apply(flipped, *map(transposed, args)).T

    return in_order


def _is_fortran(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.fnc
