"""LAMB, which is Adam with a step whose norm is in proportion to the parameter's."""

from dataclasses import dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Rule, ScaledByNorms
from rowsparse.optim.algorithms.adam import checked_betas
from rowsparse.optim.transition import Scalars


@dataclass
class Lamb(ScaledByNorms):
    """LAMB, which scales Adam's direction to the norm of each parameter.

    The formula is from You and others, "Large batch optimization for deep learning: training BERT
    in 76 minutes" (2020). The ratio is 1 if either norm is zero. A lazy step takes the norms over
    the rows that the gradient stores, and any other step has to go through every row::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        u = m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * w
        w = w - lr * norm(w) / norm(u) * u

    Args:
        params: The parameters to update.
        lr: The learning rate.
        betas: The decays `b1` and `b2` of the two moving averages, each at least 0 and below 1.
        eps: What is added to the root, to keep the divisor from zero.
        weight_decay: The factor of the weight in the direction `u`.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is out of its range.
        TypeError: If `betas` is not a pair of numbers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.full(3, 2.0)
        >>> rs.optim.Lamb([w], lr=0.25).step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w
        array([2. , 1.5, 2. ])
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.betas = checked_betas(self.betas)

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"exp_avg": shape, "exp_avg_sq": shape}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        b1, b2 = self.betas
        return lamb, {
            "lr": self.lr,
            "b1": b1,
            "b2": b2,
            "m_scale": 1 / (1 - b1**step),
            "v_scale": 1 / (1 - b2**step),
            "eps": self.eps,
            "decay": self.weight_decay or None,
        }

    def measured(self) -> Rule:
        return _weight_and_direction

    def ratio(self, first: float, second: float) -> float:
        return first / second


def _direction(
    g: Tracer,
    w: Tracer,
    m: Tracer,
    v: Tracer,
    *,
    b1: float,
    b2: float,
    m_scale: float,
    v_scale: float,
    eps: float,
    decay: float | None,
) -> tuple[Tracer, Tracer, Tracer]:
    """Return the direction `u`, and the two moving averages after one step."""
    m = m + (1 - b1) * (g - m)
    v = b2 * v + (1 - b2) * (g * g)
    u = m * m_scale / (sqrt(v * v_scale) + eps)
    return u if decay is None else u + decay * w, m, v


def _weight_and_direction(
    g: Tracer, w: Tracer, m: Tracer, v: Tracer, *, lr: float, **scalars: float
) -> tuple[Tracer, Tracer]:
    return w, _direction(g, w, m, v, **scalars)[0]


def lamb(
    g: Tracer, w: Tracer, m: Tracer, v: Tracer, *, lr: float, ratio: float, **scalars: float
) -> tuple[Tracer, Tracer, Tracer]:
    """Return the weight and the two moving averages after one step."""
    u, m, v = _direction(g, w, m, v, **scalars)
    return w - lr * ratio * u, m, v
