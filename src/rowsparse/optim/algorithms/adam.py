"""Adam."""

import math
from dataclasses import KW_ONLY, dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.constants import constant_number
from rowsparse.ops.selection import maximum
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.algorithms.adam_drift import drift_for
from rowsparse.optim.algorithms.sgd import descent_gradient
from rowsparse.optim.transition import REPLAY, Scalars, ZeroGradient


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
        return REPLAY if penalty or self.amsgrad else drift_for(self.betas)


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
