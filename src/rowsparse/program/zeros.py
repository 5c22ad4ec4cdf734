"""Learns whether sparsity survives a formula by evaluating it at zero."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from rowsparse.program.expr import Expr, in_order

_ANY = object()  # an unknown element of an array
_SCALAR = object()  # an unknown number that is the same for all elements

_FOLD: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "cast": float,
    "round": float,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    **{
        name: getattr(np, name)
        for name in "abs sqrt exp expm1 log log1p tanh sin cos floor ceil trunc".split()  # noqa: SIM905
    },
}


def vanishes(result: Expr, zeros: Collection[Expr], scalars: Collection[Expr]) -> bool:
    """Whether `result` is zero wherever all of the inputs `zeros` are absent.

    Absent entries are structural: they stay zero times anything, and over any of `scalars`.
    """
    values: dict[Expr, Any] = {**dict.fromkeys(scalars, _SCALAR), **dict.fromkeys(zeros, 0.0)}
    with np.errstate(all="ignore"):
        for x in in_order([result]):
            if x not in values:
                values[x] = _evaluate(x, [values[arg] for arg in x.args])
    return values[result] == 0


def _evaluate(x: Expr, args: list[Any]) -> Any:
    if x.op in ("const", "setting"):
        return float(x.attr)
    if x.op == "where":
        condition, a, b = args
        if isinstance(condition, float):
            return a if condition else b
        return a if a == b and isinstance(a, float) else _ANY
    if (x.op == "mul" and 0 in args) or (x.op == "div" and args == [0, _SCALAR]):
        return 0.0
    if x.op not in _FOLD or _ANY in args:
        return _ANY
    return _SCALAR if _SCALAR in args else float(_FOLD[x.op](*args))
