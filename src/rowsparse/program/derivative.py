"""Differentiates elementwise expressions, so that an operator has to state only its formula."""

from rowsparse.dtypes import FLOATS
from rowsparse.program.expr import Expr, in_order
from rowsparse.program.primitives import find_primitive


def pull_back(result: Expr, argument: Expr, head: Expr) -> Expr | None:
    """Return the head gradient times the derivative of `result` with respect to `argument`.

    The result is None if that derivative is always zero. A primitive that is not in the table, or
    lacks a rule for one of its arguments, raises `NotImplementedError`.
    """
    order = in_order([result])
    depends = {argument}
    for x in order:
        if x.dtype in FLOATS and not depends.isdisjoint(x.args):
            rules = find_primitive(x.op).derivatives
            if len(rules) != len(x.args):
                raise NotImplementedError(f"{x.op!r} needs a derivative rule for each argument")
            if any(rules):
                depends.add(x)
    gradients = {result: head} if result in depends else {}
    for x in reversed(order):
        if x is argument or x not in gradients:
            continue
        for arg, rule in zip(x.args, find_primitive(x.op).derivatives, strict=True):
            if rule is not None and arg in depends:
                term = rule(gradients[x], x, *x.args)
                gradients[arg] = gradients[arg] + term if arg in gradients else term
    return gradients.get(argument)
