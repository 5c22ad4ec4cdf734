"""How a row moves under a dense optimizer while its gradient is zero.

A *transition* is a few numbers that take a row across any run of such steps. docs/catch-up.md has
the derivation.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rowsparse.dtypes import FLOAT64
from rowsparse.optim import methods, rules
from rowsparse.program.expr import Expr, const, maximum, sqrt, where

_SMALLEST_EPS = 1e-30  # its inverse cube still fits a float64


class Motion:
    """Its expressions are float64, except for the tables' own values."""

    at_rest: tuple[float, ...]  # the transition across no steps

    def scalars(self, rule: Mapping[str, Any]) -> list[float]:
        """What `extend` needs of one step, from the scalars of that step's rule."""
        raise NotImplementedError

    def extend(self, transition: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        """The transition across one more step."""
        raise NotImplementedError

    def factors(self, transition: Sequence[Expr]) -> Sequence[Expr]:
        """As many numbers, in the form that `move` takes."""
        return transition

    def move(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        """The weight and its state after the transition."""
        raise NotImplementedError


class Decay(Motion):
    """SGD with weight decay alone."""

    at_rest = (1.0,)

    def scalars(self, rule: Mapping[str, Any]) -> list[float]:
        return [rule["lr"], rule["l2"] or 0.0]

    def extend(self, transition: Sequence[Expr], *scalars: Any) -> Sequence[Expr]:
        lr, l2 = scalars
        return [rules.sgd(0, *transition, lr=lr, l2=l2, maximize=False)]

    def move(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        return [tables[0].cast(FLOAT64) * factors[0]]


class Momentum(Motion):
    """The rule is linear, so a transition is what it makes of a unit weight and a unit buffer."""

    at_rest = (1.0, 0.0, 0.0, 1.0)

    def scalars(self, rule: Mapping[str, Any]) -> list[float]:
        return [rule["lr"], rule["l2"] or 0.0, rule["momentum"], rule["share"], rule["nesterov"]]

    def extend(self, transition: Sequence[Expr], *scalars: Any) -> Sequence[Expr]:
        *amounts, nesterov = scalars
        options = dict(zip(("lr", "l2", "momentum", "share"), amounts, strict=True), maximize=False)
        return [
            where(nesterov > 0, ahead, plain)
            for w, buffer in (transition[:2], transition[2:])
            for ahead, plain in zip(
                *(rules.momentum_sgd(0, w, buffer, nesterov=n, **options) for n in (True, False)),
                strict=True,
            )
        ]

    def move(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        w, buffer = (x.cast(FLOAT64) for x in tables)
        return [w * factors[k] + buffer * factors[k + 2] for k in range(2)]


class Adam(Motion):
    """The weight loses `m * sum(c / (sqrt(v) + 1 / u))`, with a `c` and a `u` for each step.

    A transition holds the weight's decay, the products of `b1 / sqrt(b2)` and of `sqrt(b2)`, and
    the sums of `c * u**j` for `j` up to 3. Those give the two-point Gauss rule for the terms.
    """

    at_rest = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0)

    def scalars(self, rule: Mapping[str, Any]) -> list[float]:
        shrink, root = 1.0 if rule["shrink"] is None else rule["shrink"], math.sqrt(rule["b2"])
        return [shrink, rule["b1"] / root, root, rule["rate"], 1 / max(rule["eps"], _SMALLEST_EPS)]

    def extend(self, transition: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        decay, ratio, root = (x * s for x, s in zip(transition[:3], scalars[:3], strict=True))
        c, u = scalars[3] * ratio, scalars[4] * root
        terms = [c, c * u, c * u * u, c * u * u * u]
        sums = [x * scalars[0] + term for x, term in zip(transition[3:], terms, strict=True)]
        return [decay, ratio, root, *sums]

    def factors(self, transition: Sequence[Expr]) -> Sequence[Expr]:
        decay, ratio, root, total, *sums = transition
        mean, second, third = (where(total.equals(0), 1, x / total) for x in sums)
        variance = second - mean * mean
        spread = variance > 1e-9 * mean * mean  # below that it is rounding, and one point will do
        middle = where(spread, (third - mean * (3 * variance + mean * mean)) / (2 * variance), 0)
        half = where(spread, sqrt(middle * middle + variance), 0)
        upper = total * where(spread, (half - middle) / (2 * half), const(1, FLOAT64))
        high, low = (1 / maximum(mean + middle + side, 1e-30) for side in (half, -half))
        return [decay, ratio * root, root * root, upper, high, total - upper, low]

    def move(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        w, m, v = tables
        first, second, c1, e1, c2, e2 = (x.cast(m.dtype) for x in factors[1:])
        drift = m * (c1 / (sqrt(v) + e1) + c2 / (sqrt(v) + e2))
        # In float32 the decay would have the same rounding error at every catch-up, and drift.
        return [w.cast(FLOAT64) * factors[0] - drift.cast(FLOAT64), m * first, v * second]


_DECAY, _MOMENTUM, _ADAM = Decay(), Momentum(), Adam()


def motion_of(method: methods.Method, options: methods.Options) -> Motion | str | None:
    """None if rows with no gradient stay as they are. A string says why there is no motion."""
    if isinstance(method, methods.SGD):
        return _MOMENTUM if options["momentum"] else _DECAY if options["weight_decay"] else None
    if options["weight_decay"] and not options.get("decoupled_weight_decay"):
        way_out = "AdamW's decay" if isinstance(method, methods.Adam) else "weight_decay=0"
        return f"weight_decay is added to the gradient; use {way_out} for the table"
    if not isinstance(method, methods.Adam):
        return None
    if options["amsgrad"]:
        return "amsgrad=True keeps a maximum; turn it off for the table"
    b1, b2 = options["betas"]
    if b1 > b2 or not b2:  # from sqrt(b2) they never do, and short of that the Gauss rule is poor
        return f"with betas={(b1, b2)} they die away too slowly; raise betas[1] to betas[0] or more"
    return _ADAM
