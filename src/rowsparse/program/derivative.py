"""Derivatives of elementwise expressions, so that an operator states only its formula."""

from collections.abc import Callable

from rowsparse.dtypes import FLOATS
from rowsparse.program.expr import Expr, call, in_order, sign, where


def _power_base(g: Expr, out: Expr, x: Expr, p: Expr) -> Expr:
    return g * where(p.equals(0), 0, p * call("pow", x, p - 1))


def _power_exponent(g: Expr, out: Expr, x: Expr, p: Expr) -> Expr:
    return g * where(x.equals(0) & (p >= 0), 0, out * call("log", x))


# For each primitive, one rule per argument: (head, result, *arguments) -> that argument's share.
# Primitives that are missing are piecewise constant.
_RULES: dict[str, tuple[Callable[..., Expr] | None, ...]] = {
    "add": (lambda g, out, x, y: g, lambda g, out, x, y: g),
    "sub": (lambda g, out, x, y: g, lambda g, out, x, y: -g),
    "mul": (lambda g, out, x, y: g * y, lambda g, out, x, y: g * x),
    "div": (lambda g, out, x, y: g / y, lambda g, out, x, y: -(g * out) / y),
    "pow": (_power_base, _power_exponent),
    "neg": (lambda g, out, x: -g,),
    "abs": (lambda g, out, x: g * sign(x),),
    "sqrt": (lambda g, out, x: g * (0.5 / out),),
    "exp": (lambda g, out, x: g * out,),
    "expm1": (lambda g, out, x: g * call("exp", x),),
    "log": (lambda g, out, x: g / x,),
    "log1p": (lambda g, out, x: g / (1 + x),),
    "tanh": (lambda g, out, x: g * (1 - out * out),),
    "sin": (lambda g, out, x: g * call("cos", x),),
    "cos": (lambda g, out, x: -(g * call("sin", x)),),
    "sigmoid": (lambda g, out, x: g * (out * call("sigmoid", -x)),),
    "softplus": (lambda g, out, x: g * call("sigmoid", x),),
    "round": (lambda g, out, x: g,),
    "cast": (lambda g, out, x: g.cast(x.dtype),),
    "where": (None, lambda g, out, c, a, b: where(c, g, 0), lambda g, out, c, a, b: where(c, 0, g)),
}


def pull_back(result: Expr, argument: Expr, head: Expr) -> Expr | None:
    """`head` times the derivative of `result` by `argument`, or None where that is always zero."""
    order = in_order([result])
    depends = {argument}
    for x in order:
        if x.op in _RULES and x.dtype in FLOATS and not depends.isdisjoint(x.args):
            depends.add(x)
    shares = {result: head} if result in depends else {}
    for x in reversed(order):
        if x is argument or x not in shares:
            continue
        for arg, rule in zip(x.args, _RULES[x.op], strict=True):
            if rule is not None and arg in depends:
                share = rule(shares[x], x, *x.args)
                shares[arg] = shares[arg] + share if arg in shares else share
    return shares.get(argument)
