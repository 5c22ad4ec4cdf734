"""Stochastic gradient descent."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Self, TypeVar

from rowsparse.arrays.types import Shape
from rowsparse.dtypes import FLOAT64
from rowsparse.engine.tracing import Tracer
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.transition import UNCHANGED, Scalars, Transition, ZeroGradient
from rowsparse.program.expr import Expr, const, where


@dataclass
class SGD(Algorithm):
    """Stochastic gradient descent, with momentum and L2 weight decay if asked for.

    The formula is that of `torch.optim.SGD`. Nesterov's momentum follows Sutskever, Martens, Dahl
    and Hinton, "On the importance of initialization and momentum in deep learning" (2013)::

        g = g + weight_decay * w
        b = momentum * b + (1 - dampening) * g      (b = g at the first step)
        w = w - lr * (g + momentum * b if nesterov else b)

    Args:
        params: The parameters to update.
        lr: The learning rate.
        momentum: The decay of the buffer `b`. With 0 there is no buffer.
        dampening: The share of each gradient that is kept out of the buffer.
        weight_decay: The factor of an L2 penalty.
        nesterov: Whether to use Nesterov's momentum, which needs a momentum and no dampening.
        maximize: Whether to follow the gradient uphill.
        seed: The seed for the stochastic rounding of half-precision weights.

    Raises:
        ValueError: If an option is negative or not finite, or `nesterov` does not fit the others.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones(3)
        >>> rs.optim.SGD([w], lr=0.5).step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w
        array([ 1., -1.,  1.])
    """

    lr: float = 1e-3
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    optional_state = ("momentum_buffer",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov=True needs a momentum, and a dampening of zero")

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"momentum_buffer": shape} if self.momentum else {}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        scalars = {"lr": self.lr, "maximize": bool(self.maximize), "l2": self.weight_decay or None}
        if not self.momentum:
            return sgd, scalars
        return momentum_sgd, {
            "momentum": self.momentum,
            "undamped": 1.0 if step == 1 else 1 - self.dampening,
            "nesterov": bool(self.nesterov),
            **scalars,
        }

    def zero_gradient(self) -> ZeroGradient:
        return _MOMENTUM if self.momentum else _DECAY if self.weight_decay else UNCHANGED

    def for_new_state(self) -> Self:
        """Return SGD without dampening, since a new buffer starts with the whole gradient."""
        return replace(self, dampening=0) if self.dampening else self


V = TypeVar("V", Tracer, Expr)  # the transitions below run the rules on expressions


def descent_gradient(g: V, w: V, maximize: bool, l2: V | float | None) -> V:
    """Return the gradient to descend along, with the L2 penalty's added unless `l2` is None."""
    g = -g if maximize else g
    return g if l2 is None else g + l2 * w


def sgd(g: V, w: V, *, lr: V | float, maximize: bool, l2: V | float | None) -> V:
    """Return the weight after one step without momentum."""
    return w - lr * descent_gradient(g, w, maximize, l2)


def momentum_sgd(
    g: V,
    w: V,
    buffer: V,
    *,
    lr: V | float,
    momentum: V | float,
    undamped: V | float,
    nesterov: bool,
    maximize: bool,
    l2: V | float | None,
) -> tuple[V, V]:
    """Return the weight and the buffer after one step with momentum."""
    g = descent_gradient(g, w, maximize, l2)
    buffer = momentum * buffer + undamped * g
    return w - lr * (g + momentum * buffer if nesterov else buffer), buffer


_ZERO = const(0, FLOAT64)


class _Decay(Transition):
    """Weight decay alone multiplies the weight, so the one coefficient is the product so far."""

    identity = (1.0,)

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        return [rule_arguments["lr"], rule_arguments["l2"] or 0.0]

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        lr, l2 = scalars
        return [sgd(_ZERO, coefficients[0], lr=lr, l2=l2, maximize=False)]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        return [tables[0].cast(FLOAT64) * factors[0]]


class _Momentum(Transition):
    """The closed form of momentum SGD's steps with a zero gradient.

    A step is linear in the weight and the buffer, so a run of steps is a 2 x 2 matrix. The
    coefficients are the weight and buffer that result from `(1, 0)`, and then those from `(0, 1)`.
    """

    identity = (1.0, 0.0, 0.0, 1.0)

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        others = [rule_arguments[name] for name in ("momentum", "undamped", "nesterov")]
        return [rule_arguments["lr"], rule_arguments["l2"] or 0.0, *others]

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        lr, l2, momentum, undamped, nesterov = scalars
        step = partial(
            momentum_sgd, _ZERO, lr=lr, l2=l2, momentum=momentum, undamped=undamped, maximize=False
        )
        return [
            where(nesterov > 0, ahead, plain)
            for row in (coefficients[:2], coefficients[2:])
            for ahead, plain in zip(
                step(*row, nesterov=True), step(*row, nesterov=False), strict=True
            )
        ]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        w, buffer = (x.cast(FLOAT64) for x in tables)
        # Without decay the buffer does not depend on the weight, even on an infinite one.
        from_weight = [w * factors[0], where(factors[1].equals(0), 0, w * factors[1])]
        return [from_weight[k] + buffer * factors[k + 2] for k in range(2)]


_DECAY, _MOMENTUM = _Decay(), _Momentum()
