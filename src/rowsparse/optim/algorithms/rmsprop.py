"""RMSprop."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.algorithms.sgd import descent_gradient
from rowsparse.optim.transition import REPLAY, Scalars, Transition, ZeroGradient
from rowsparse.program.expr import Expr


@dataclass
class RMSprop(Algorithm):
    """RMSprop, which divides the gradient by the root of its square's moving average.

    The formula is that of `torch.optim.RMSprop`, after Hinton's lecture "Neural networks for
    machine learning" (2012). The centered form is from Graves, "Generating sequences with recurrent
    neural networks" (2013)::

        g = g + weight_decay * w
        v = alpha * v + (1 - alpha) * g * g
        m = alpha * m + (1 - alpha) * g      (if centered, and otherwise 0)
        b = momentum * b + g / (sqrt(v - m * m) + eps)
        w = w - lr * b

    Args:
        params: The parameters to update.
        lr: The learning rate.
        alpha: The decay of the moving averages.
        eps: What is added to the root, to keep the divisor from zero.
        weight_decay: The factor of an L2 penalty.
        momentum: The decay of the buffer `b`. With 0 there is no buffer.
        centered: Whether to divide by the gradient's deviation, and not its root mean square.
        maximize: Whether to follow the gradient uphill.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is negative or not finite.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones(3)
        >>> rs.optim.RMSprop([w], lr=0.05).step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w.round(6)
        array([1. , 0.5, 1. ])
    """

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        extra = ["grad_avg"] * bool(self.centered) + ["momentum_buffer"] * bool(self.momentum)
        return dict.fromkeys(["square_avg", *extra], shape)

    @property
    def precise_state(self) -> tuple[str, ...]:
        """The two averages whose difference is the variance, which rounding could make negative."""
        return ("square_avg", "grad_avg") if self.centered else ()

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        return rmsprop, {
            "lr": self.lr,
            "alpha": self.alpha,
            "eps": self.eps,
            "momentum": self.momentum or None,
            "centered": bool(self.centered),
            "maximize": bool(self.maximize),
            "l2": self.weight_decay or None,
        }

    def zero_gradient(self) -> ZeroGradient:
        return REPLAY if self.weight_decay else _COASTING if self.momentum else _FADING


def rmsprop(
    g: Tracer,
    w: Tracer,
    v: Tracer,
    *others: Tracer,
    lr: float,
    alpha: float,
    eps: float,
    momentum: float | None,
    centered: bool,
    maximize: bool,
    l2: float | None,
) -> tuple[Tracer, ...]:
    """Return the weight and its state after one step. `others` are `m` and `b`, if in use."""
    g, state = descent_gradient(g, w, maximize, l2), list(others)
    variance = v = alpha * v + (1 - alpha) * (g * g)
    if centered:
        state[0] = m = state[0] + (1 - alpha) * (g - state[0])
        variance = v - m * m
    direction = g / (sqrt(variance) + eps)
    if momentum is not None:
        state[-1] = direction = momentum * state[-1] + direction
    return w - lr * direction, v, *state


class _Fading(Transition):
    """The closed form of RMSprop's steps with a zero gradient and no momentum.

    The weight stays as it is, and the moving averages shrink by the product of the alphas.
    """

    identity = (1.0,)

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        return [rule_arguments["alpha"]]

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        return [coefficients[0] * scalars[0]]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        return [tables[0], *(x * factors[0].cast(x.dtype) for x in tables[1:])]


class _Coasting(Transition):
    """The closed form of RMSprop's steps with a zero gradient, in which momentum moves the weight.

    The coefficients are the product of the alphas, the product of the momenta, and the distance
    that a momentum buffer of 1 moves the weight.
    """

    identity = (1.0, 1.0, 0.0)

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        return [rule_arguments[name] for name in ("alpha", "momentum", "lr")]

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        (faded, buffer, travel), (alpha, momentum, lr) = coefficients, scalars
        return [faded * alpha, buffer * momentum, travel + lr * buffer * momentum]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        w, *averages, buffer = tables
        faded, kept, travel = (x.cast(buffer.dtype) for x in factors)
        return [w - buffer * travel, *(x * faded for x in averages), buffer * kept]


_FADING, _COASTING = _Fading(), _Coasting()
