"""Adagrad."""

from dataclasses import KW_ONLY, dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.algorithms.sgd import descent_gradient
from rowsparse.optim.transition import REPLAY, UNCHANGED, Scalars, ZeroGradient


@dataclass
class Adagrad(Algorithm):
    """Adagrad, which divides each weight's step by the root of its sum of squared gradients.

    The formula is that of `torch.optim.Adagrad`, after Duchi, Hazan and Singer, "Adaptive
    subgradient methods for online learning and stochastic optimization" (2011). At step `t`::

        g = g + weight_decay * w
        sum = sum + g * g
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    Args:
        params: The parameters to update.
        lr: The learning rate.
        lr_decay: How quickly the learning rate falls with the number of steps.
        weight_decay: The factor of an L2 penalty.
        initial_accumulator_value: The value that `sum` starts from.
        eps: What is added to the root, to keep the divisor from zero.
        maximize: Whether to follow the gradient uphill.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is negative or not finite.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones(3)
        >>> rs.optim.Adagrad([w], lr=0.5).step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w
        array([1. , 0.5, 1. ])
    """

    lr: float = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False

    @property
    def initial_state(self) -> float:
        return self.initial_accumulator_value

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"sum": shape}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        return adagrad, {
            "lr": self.lr / (1 + (step - 1) * self.lr_decay),
            "eps": self.eps,
            "maximize": bool(self.maximize),
            "l2": self.weight_decay or None,
        }

    def zero_gradient(self) -> ZeroGradient:
        return REPLAY if self.weight_decay else UNCHANGED


def adagrad(
    g: Tracer, w: Tracer, total: Tracer, *, lr: float, eps: float, maximize: bool, l2: float | None
) -> tuple[Tracer, Tracer]:
    """Return the weight and the sum of squares after one step."""
    g = descent_gradient(g, w, maximize, l2)
    total = total + g * g
    return w - lr * g / (sqrt(total) + eps), total
