"""LARS, which is SGD with a learning rate for each parameter."""

from dataclasses import dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.optim.algorithm import Rule, ScaledByNorms
from rowsparse.optim.algorithms.sgd import descent_gradient
from rowsparse.optim.transition import Scalars


@dataclass
class Lars(ScaledByNorms):
    """LARS, which is momentum SGD on a gradient that is scaled to the norm of each parameter.

    The formula is from You, Gitman and Ginsburg, "Large batch training of convolutional networks"
    (2017), with the learning rate outside the buffer as in `SGD`. The ratio is 1 if either norm is
    zero. A lazy step takes the norms over the rows that the gradient stores, and any other step has
    to go through every row::

        ratio = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w) + eps)
        b = momentum * b + ratio * (g + weight_decay * w)
        w = w - lr * b

    Args:
        params: The parameters to update.
        lr: The learning rate.
        momentum: The decay of the buffer `b`. With 0 there is no buffer.
        weight_decay: The factor of an L2 penalty.
        trust_coefficient: The norm of the scaled gradient, as a share of the parameter's.
        eps: What is added to the divisor of the ratio.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is negative or not finite.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.full(3, 2.0)
        >>> optimizer = rs.optim.Lars([w], lr=0.5, trust_coefficient=0.5)
        >>> optimizer.step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w
        array([2. , 1.5, 2. ])
    """

    lr: float
    momentum: float = 0.9
    weight_decay: float = 0
    trust_coefficient: float = 1e-3
    eps: float = 0

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"momentum_buffer": shape} if self.momentum else {}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        return lars, {"lr": self.lr, "momentum": self.momentum, "l2": self.weight_decay or None}

    def measured(self) -> Rule:
        return _weight_and_gradient

    def ratio(self, first: float, second: float) -> float:
        return self.trust_coefficient * first / (second + self.weight_decay * first + self.eps)


def _weight_and_gradient(g: Tracer, w: Tracer, *_: Tracer, **__: float) -> tuple[Tracer, Tracer]:
    return w, g


def lars(
    g: Tracer,
    w: Tracer,
    *buffer: Tracer,
    lr: float,
    momentum: float,
    l2: float | None,
    ratio: float,
) -> tuple[Tracer, ...]:
    """Return the weight after one step, and the buffer if there is one."""
    g = ratio * descent_gradient(g, w, False, l2)
    buffer = tuple(momentum * old + g for old in buffer)
    return w - lr * (buffer[0] if buffer else g), *buffer
