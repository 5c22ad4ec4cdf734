"""Reads static arguments, such as axes and exponents, which choose an operator's variant."""

from typing import Any

import numpy as np

from rowsparse.arrays.types import ShapeLike, as_integers
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOATS, is_number
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer


def constant(x: Any, name: str) -> Any:
    """Return `x` with any traced numbers and scalar tensors in it replaced by their values.

    Lists become tuples. A value that cannot be fixed, such as one that needs a gradient, raises a
    `TypeError` that calls it `name`.
    """
    if holds_tensors(x):
        if getattr(x, "shape", None) != () or x.requires_grad:
            raise TypeError(f"{name} must be a constant number, not {x!r}")
        return x.item()
    if isinstance(x, tuple | list):
        return tuple(constant(item, name) for item in x)
    return constant(x._constant(name), name) if isinstance(x, Tracer) else x


def constant_number(x: object, name: str) -> float:
    """Return the argument `name` as a Python int or float. It may also be a scalar array."""
    if type(x) is float or type(x) is int:
        return x
    x = constant(x, name)
    if isinstance(x, (np.generic, DENSE_ARRAYS)) and not x.shape and is_number(x.dtype):
        return float(x.item()) if x.dtype in FLOATS else int(x)
    if not isinstance(x, int | float):
        raise TypeError(f"{name} must be a number, not {x!r}")
    return x if isinstance(x, float) else int(x)


def as_keepdims(keepdims: Any) -> bool:
    """Return `keepdims` as a bool. In its place NumPy takes `dtype` or `out`, which are refused."""
    if isinstance(keepdims, type | str | np.dtype) or getattr(keepdims, "ndim", 0) > 0:
        raise TypeError(f"keepdims must be a bool, not {keepdims!r}")
    return bool(keepdims)


def as_axes(axis: ShapeLike | None, ndim: int) -> tuple[int, ...]:
    """Return the ascending, non-negative axes that `axis` names, by NumPy's rules."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    given = as_integers(constant(axis, "axis"), "axis")
    for a in given:
        if not -ndim <= a < ndim:
            raise np.exceptions.AxisError(a, ndim)  # both a ValueError and an IndexError
    axes = tuple(sorted({a % ndim for a in given}))
    if len(axes) < len(given):
        raise ValueError(f"axis names an axis twice: {given}")
    return axes
