"""FTRL-Proximal."""

from dataclasses import dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.unary import abs, clip, relu, sign, sqrt
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.transition import Scalars


@dataclass
class Ftrl(Algorithm):
    """FTRL-Proximal, whose L1 penalty sets weights to exactly zero.

    The formula is from McMahan and others, "Ad click prediction: a view from the trenches" (2013).
    The weight follows from the state `z` and `n` alone::

        z = z + g - (sqrt(n + g * g) - sqrt(n)) / lr * w
        n = n + g * g
        w = -sign(z) * max(abs(z) - l1, 0) / ((beta + sqrt(n)) / lr + l2)

    Args:
        params: The parameters to update.
        lr: The learning rate, which must be positive.
        l1: The factor of the L1 penalty.
        l2: The factor of the L2 penalty.
        beta: What is added to the root, which keeps the first steps small.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is negative or not finite, or `lr` is zero.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.zeros(3)
        >>> rs.optim.Ftrl([w], lr=0.5, l1=2).step([rs.RowSparseArray([-4.0, -1.0], [1, 2], 3)])
        >>> w
        array([0. , 0.2, 0. ])
    """

    lr: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lr:
            raise ValueError("lr must be positive, but is 0.0")

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"z": shape, "n": shape}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        return ftrl, {"lr": self.lr, "l1": self.l1, "l2": self.l2, "beta": self.beta}


def ftrl(
    g: Tracer, w: Tracer, z: Tracer, n: Tracer, *, lr: float, l1: float, l2: float, beta: float
) -> tuple[Tracer, Tracer, Tracer]:
    """Return the weight, `z` and `n` after one step."""
    new = n + g * g
    z = z + g - (sqrt(new) - sqrt(n)) / lr * w
    stiffness = clip((beta + sqrt(new)) / lr + l2, 1e-37)  # zero before a weight's first gradient
    return -sign(z) * relu(abs(z) - l1) / stiffness, z, new
