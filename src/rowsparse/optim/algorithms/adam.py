"""Adam."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

from rowsparse.arrays.types import Shape
from rowsparse.dtypes import FLOAT64
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.ops.selection import maximum
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.algorithms.sgd import descent_gradient
from rowsparse.optim.transition import REPLAY, Scalars, Transition, ZeroGradient
from rowsparse.program import expr
from rowsparse.program.expr import Expr, const, where

_SMALLEST_EPS = 1e-30  # its inverse cube still fits a float64


@dataclass
class Adam(Algorithm):
    """Adam, which steps along the gradient's moving average over the root of its square's.

    The formula is that of `torch.optim.Adam`, after Kingma and Ba, "Adam: a method for stochastic
    optimization" (2015). The step `t` is counted for the whole parameter, not for each row::

        g = g + weight_decay * w
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        w = w - lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)

    Args:
        params: The parameters to update.
        lr: The learning rate.
        betas: The decays `b1` and `b2` of the two moving averages, each at least 0 and below 1.
        eps: What is added to the root, to keep the divisor from zero.
        weight_decay: The factor of an L2 penalty.
        amsgrad: Whether to divide by the largest `v` so far, as in Reddi, Kale and Kumar, "On the
            convergence of Adam and beyond" (2018).
        maximize: Whether to follow the gradient uphill.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is out of its range.
        TypeError: If `betas` is not a pair of numbers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones(3)
        >>> rs.optim.Adam([w], lr=0.5).step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w
        array([1. , 0.5, 1. ])
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False  # which makes it AdamW

    def __post_init__(self) -> None:
        super().__post_init__()
        self.betas = checked_betas(self.betas)

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        extra = ["max_exp_avg_sq"] if self.amsgrad else []
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *extra], shape)

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        decoupled = self.decoupled_weight_decay and self.weight_decay
        return adam, {
            **corrected_arguments(self.lr, self.betas, self.eps, step),
            "shrink": 1 - self.lr * self.weight_decay if decoupled else None,
            "maximize": bool(self.maximize),
            "l2": None if decoupled else self.weight_decay or None,
        }

    def zero_gradient(self) -> ZeroGradient:
        penalty = self.weight_decay and not self.decoupled_weight_decay
        b1, b2 = self.betas
        # With other betas the error of the closed form would exceed rounding.
        is_accurate = b1 <= 0.9 and b2 >= 0.999 and not (penalty or self.amsgrad)
        return _drift_for(self.eps) if is_accurate else REPLAY


def checked_betas(betas: tuple[float, float]) -> tuple[float, float]:
    """Return `betas` as two Python floats. Raise unless each is at least 0 and below 1."""
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, not {betas!r}")
    b1, b2 = (float(constant_number(b, "betas")) for b in betas)
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"betas must be at least 0 and below 1, not {(b1, b2)}")
    return b1, b2


def corrected_arguments(lr: float, betas: tuple[float, float], eps: float, step: int) -> Scalars:
    """Return the betas, and the `rate` and `eps` into which both bias corrections are folded."""
    b1, b2 = betas
    root = math.sqrt(1 - b2**step)
    return {"rate": lr * root / (1 - b1**step), "b1": b1, "b2": b2, "eps": eps * root}


def adam(
    g: Tracer,
    w: Tracer,
    m: Tracer,
    v: Tracer,
    *largest: Tracer,
    rate: float,
    b1: float,
    b2: float,
    eps: float,
    shrink: float | None,
    maximize: bool,
    l2: float | None,
) -> tuple[Tracer, ...]:
    """Return the weight and its state after one step.

    Both bias corrections are folded into `rate` and `eps`. AMSGrad passes a table of the `largest`
    `v` so far, and decoupled weight decay passes the factor `shrink`.
    """
    g = descent_gradient(g, w, maximize, l2)
    m = m + (1 - b1) * (g - m)
    v = b2 * v + (1 - b2) * (g * g)
    largest = tuple(maximum(old, v) for old in largest)
    w = w if shrink is None else w * shrink
    return w - rate * m / (sqrt(largest[0] if largest else v) + eps), m, v, *largest


# A run of two steps is exact, and one in which the step's number grows by a quarter is within 1e-7.
# From step 300 on, the momentum fades before the correction has changed that much.
_EARLY_STEPS = frozenset(
    [4, 6, 8, 10, 12, 14, 17, 21, 26, 32, 39, 48, 59, 73, 91, 113, 141, 176, 219, 273]
)
_LARGEST_JUMP = 0.002


class _AdamDrift(Transition):
    """The closed form of Adam's steps with a zero gradient, in which momentum moves the weight on.

    Over a run of steps the weight loses `m * sum(c / (sqrt(v) + 1 / u))`, with one `c` and one `u`
    for each step. The coefficients are the weight's decay, the products of `b1 / sqrt(b2)` and of
    `sqrt(b2)`, and the sums of `c * u**j` for `j` up to 3. Those four moments define a two-point
    Gauss quadrature, which approximates the sum by two terms. docs/catch-up.md has the derivation.
    """

    identity = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0)

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        rate, b1, b2, eps = (rule_arguments[name] for name in ("rate", "b1", "b2", "eps"))
        shrink = 1.0 if rule_arguments["shrink"] is None else rule_arguments["shrink"]
        root = math.sqrt(b2)
        return [shrink, b1 / root, root, rate, 1 / max(eps, _SMALLEST_EPS)]

    def ends_runs(self, step: int, first: Scalars, present: Scalars) -> bool:
        """End the runs where the bias correction of `eps` changes too fast for two terms.

        It does so in the first steps of training, and when `b2` changes.
        """
        ratio = (1 - present["b2"] ** step) / (1 - first["b2"] ** step)
        return step in _EARLY_STEPS or abs(ratio - 1) > _LARGEST_JUMP

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        decay, ratio, root = (x * s for x, s in zip(coefficients[:3], scalars[:3], strict=True))
        c, u = scalars[3] * ratio, scalars[4] * root
        terms = [c, c * u, c * u * u, c * u * u * u]
        sums = [x * scalars[0] + term for x, term in zip(coefficients[3:], terms, strict=True)]
        return [decay, ratio, root, *sums]

    def factors(self, coefficients: Sequence[Expr]) -> Sequence[Expr]:
        decay, ratio, root, total, *sums = coefficients
        mean, second, third = (where(total.equals(0), 1, x / total) for x in sums)
        variance = second - mean * mean
        spread = variance > 1e-9 * mean * mean  # below that it is rounding, and one point will do
        middle = where(spread, (third - mean * (3 * variance + mean * mean)) / (2 * variance), 0)
        half = where(spread, expr.sqrt(middle * middle + variance), 0)
        upper = total * where(spread, (half - middle) / (2 * half), const(1, FLOAT64))
        high, low = (1 / expr.maximum(mean + middle + side, 1e-30) for side in (half, -half))
        return [decay, ratio * root, root * root, upper, high, total - upper, low]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        w, m, v = tables
        first, second, c1, e1, c2, e2 = (x.cast(m.dtype) for x in factors[1:])
        drift = m * (c1 / (expr.sqrt(v) + e1) + c2 / (expr.sqrt(v) + e2))
        # In float32 the decay would have the same rounding error at every catch-up, and drift.
        return [w.cast(FLOAT64) * factors[0] - drift.cast(FLOAT64), m * first, v * second]


@lru_cache(maxsize=64)
def _drift_for(eps: float) -> _AdamDrift:
    """Return a separate transition for each `eps`, so that a change of `eps` starts a new run.

    The two-term approximation is not accurate over a run of steps in which `eps` jumps.
    """
    return _AdamDrift()
