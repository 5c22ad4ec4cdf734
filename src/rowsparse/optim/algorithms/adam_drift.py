"""The closed form of Adam's steps with a zero gradient, in which momentum moves the weight on.

Over a run of steps the weight loses `m * sum(c / (sqrt(v) + e))`, with one `c` and one `e` for each
step. With `z = (sqrt(v) - e0) / (sqrt(v) + e0)` for some central `e0`, each term is a Chebyshev
series in `z`, whose coefficients are the same for every row::

    1 / (sqrt(v) + e) = h * (1 + 2 * sum(r**j * T[j](z) for j >= 1)) / (sqrt(v) + e0)
    h = sqrt(e0 / e),   r = (1 - h) / (1 + h)

So a run is described by the sums of `c * h * r**j`, of which the first few are kept. The last of
those takes in all the later ones, which is exact at `z = 1`, where `sqrt(v)` is far above `eps`.
"""

import math
from collections.abc import Sequence

from numpy.polynomial.chebyshev import cheb2poly

from rowsparse.dtypes import FLOAT64
from rowsparse.optim.transition import REPLAY, Scalars, Transition, Trend, ZeroGradient
from rowsparse.program import expr
from rowsparse.program.expr import Expr, where

_SMALLEST_EPS = 1e-30  # its inverse fits a float32
_SMALLEST_B2 = 0.5

# The series is accurate for the steps soon after a run's start. Later ones weigh too little to
# matter, unless the rate has risen by more than this factor or `eps` has moved.
_LARGEST_RISE = 8


class _Drift(Transition):
    """The series, cut off after some terms.

    The coefficients are the weight's decay, the products of `b1 / sqrt(b2)` and of `sqrt(b2)`,
    `e0`, and a sum for each term.

    Attributes:
        reach: The largest spread, as `drift_for` defines it, for which there are enough terms.
    """

    def __init__(self, terms: int, reach: float, eps_tolerance: float):
        """Runs end when the logarithm of `eps` strays from its average by `eps_tolerance`."""
        self.identity = (1.0, 1.0, 1.0, 0.0, *[0.0] * terms)
        self.reach, self._eps_tolerance = reach, eps_tolerance
        self._centre = math.exp(terms * reach / 4)  # `e0` over the first step's `e`

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        rate, b1, b2, eps = (rule_arguments[name] for name in ("rate", "b1", "b2", "eps"))
        root = math.sqrt(b2)
        return [shrink_of(rule_arguments), b1 / root, root, rate, max(eps, _SMALLEST_EPS)]

    def follow(self, trend: Trend, rule_arguments: Scalars) -> Trend | None:
        """Keep averages of `log(eps)` and of the rate, and the recent low of the latter.

        They forget more slowly than the momentum fades, so they see the changes that a row can.
        """
        _, fading, _, rate, eps = self.scalars(rule_arguments)
        level, fading = math.log(eps), max(fading, 0.5)
        usual_level, usual_rate, low = trend or (level, rate, rate)
        if abs(level - usual_level) > self._eps_tolerance or rate > _LARGEST_RISE * low:
            return None
        usual_level = level + (usual_level - level) * fading ** (1 / 4)
        usual_rate = rate + (usual_rate - rate) * fading
        return usual_level, usual_rate, min(low / fading ** (1 / 16), usual_rate)

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        decay, ratio, root = (x * s for x, s in zip(coefficients[:3], scalars[:3], strict=True))
        shrink, _, its_root, rate, eps = scalars
        centre = where(coefficients[3].equals(0), eps / its_root * self._centre, coefficients[3])
        h = expr.sqrt(centre * root / eps)
        *kept, last = coefficients[4:]
        term, r, sums = rate * ratio, (1 - h) / (1 + h), []
        for old in kept:
            sums.append(old * shrink + term * h)
            term = term * r
        sums.append(last * shrink + term * (1 + h) * 0.5)  # which is `term * h / (1 - r)`
        return [decay, ratio, root, centre, *sums]

    def factors(self, coefficients: Sequence[Expr]) -> Sequence[Expr]:
        """Return the factors of `w`, `m` and `v`, `e0`, and the series in powers of `z`."""
        decay, ratio, root, centre, *sums = coefficients
        powers = [expr.const(0, FLOAT64)] * len(sums)
        for j, total in enumerate(sums):
            for k, weight in enumerate(cheb2poly([0] * j + [2 if j else 1]).tolist()):
                powers[k] = expr.call("fma", total, weight, powers[k]) if weight else powers[k]
        return [decay, ratio * root, root * root, where(centre.equals(0), 1, centre), *powers]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        w, m, v = tables
        first, second, centre, *powers, series = (x.cast(m.dtype) for x in factors[1:])
        inverse = 1 / (expr.sqrt(v) + centre)
        z = expr.call("fma", -2 * centre, inverse, 1)
        for coefficient in reversed(powers):
            series = expr.call("fma", series, z, coefficient)
        drift = m * (series * inverse)
        # In float32 the decay would have the same rounding error at every catch-up, and drift.
        return [w.cast(FLOAT64) * factors[0] - drift.cast(FLOAT64), m * first, v * second]


# There are few lengths, since each has its own kernels and a change between them ends all runs.
_DRIFTS = _Drift(5, 0.03, 0.1), _Drift(8, 0.125, 0.15), _Drift(14, 0.34, 0.15)


def drift_for(betas: tuple[float, float]) -> ZeroGradient:
    """Return the shortest series that is accurate for `betas`, or `REPLAY` if none is.

    That depends on the spread: how far `log(e)` moves while `log(c)` falls by one.
    """
    b1, b2 = betas
    root = math.sqrt(b2)
    if b2 < _SMALLEST_B2 or b1 >= root:
        return REPLAY
    spread = math.log(root) / math.log(b1 / root) if b1 else 0
    return next((drift for drift in _DRIFTS if spread <= drift.reach), REPLAY)


def shrink_of(rule_arguments: Scalars) -> float:
    """Return the factor by which a step's decoupled decay multiplies the weight."""
    return 1.0 if rule_arguments["shrink"] is None else float(rule_arguments["shrink"])
