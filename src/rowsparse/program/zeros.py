"""Learns whether sparsity survives a formula, by evaluating the formula at zero."""

from collections.abc import Collection
from enum import Enum, auto

import numpy as np

from rowsparse.program.expr import Expr, in_order
from rowsparse.program.primitives import find_primitive


class _Unknown(Enum):
    """A placeholder for a value that is known only at run time."""

    ELEMENT = auto()  # any value, which may come from a sparse array
    DENSE = auto()  # a value that comes only from numbers and dense arrays


def vanishes(result: Expr, zeros: Collection[Expr], dense: Collection[Expr]) -> bool:
    """Return whether `result` is zero wherever all of the inputs `zeros` are absent.

    Absent entries are structural zeros: they stay zero when they are multiplied by anything, and
    when they are divided by any of the inputs `dense`.
    """
    values: dict[Expr, float | _Unknown] = dict.fromkeys(dense, _Unknown.DENSE)
    values.update(dict.fromkeys(zeros, 0.0))
    with np.errstate(all="ignore"):
        for x in in_order([result]):
            if x not in values:
                values[x] = _evaluate(x, [values[arg] for arg in x.args])
    return values[result] == 0


def _evaluate(x: Expr, args: list[float | _Unknown]) -> float | _Unknown:
    """Return the value of the node `x`, as far as the values of its arguments determine it."""
    if not args:
        return float(x.attr) if x.op in ("const", "runtime_constant") else _Unknown.ELEMENT
    if x.op == "where":
        condition, a, b = args
        if isinstance(condition, float):
            return a if condition else b
        return a if a == b and isinstance(a, float) else _Unknown.ELEMENT
    if (x.op == "mul" and 0 in args) or (x.op == "div" and args == [0, _Unknown.DENSE]):
        return 0.0
    evaluate = find_primitive(x.op).evaluate
    if evaluate is None or _Unknown.ELEMENT in args:
        return _Unknown.ELEMENT
    return _Unknown.DENSE if _Unknown.DENSE in args else float(evaluate(*args))
