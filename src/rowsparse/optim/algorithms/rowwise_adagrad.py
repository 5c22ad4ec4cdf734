"""Adagrad with one accumulator for each row."""

from dataclasses import dataclass

from rowsparse.arrays.types import Shape
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.shape import reshape
from rowsparse.ops.sums import mean
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Rule
from rowsparse.optim.algorithms.adagrad import Adagrad
from rowsparse.optim.algorithms.sgd import descent_gradient
from rowsparse.optim.transition import Scalars


@dataclass
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which makes its state tiny.

    It is the method of FBGEMM's `EXACT_ROWWISE_ADAGRAD`. As under `Adagrad`, a zero gradient
    changes nothing unless there is weight decay. At step `t`::

        g = g + weight_decay * w
        sum = sum + mean(g * g over the row)
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    Args:
        params: The parameters to update.
        lr: The learning rate.
        lr_decay, weight_decay, initial_accumulator_value, eps, maximize, seed: As for `Adagrad`.

    Raises:
        ValueError: If an option is negative or not finite.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones((2, 2))
        >>> g = rs.RowSparseArray([[1.0, 7.0]], [1], (2, 2))
        >>> rs.optim.RowwiseAdagrad([w], lr=0.5).step([g])
        >>> w[1]
        array([0.9, 0.3])
    """

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"sum": shape[:1]}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        return rowwise_adagrad, super().rule(step)[1]


def mean_square_of_rows(g: Tracer) -> Tracer:
    """Return each row's mean square, in a shape that broadcasts against `g`."""
    return mean(g * g, tuple(range(1, g.ndim)), keepdims=True) if g.ndim > 1 else g * g


def rowwise_adagrad(
    g: Tracer, w: Tracer, total: Tracer, *, lr: float, eps: float, maximize: bool, l2: float | None
) -> tuple[Tracer, Tracer]:
    """Return the weight and each row's sum of mean squares after one step."""
    g = descent_gradient(g, w, maximize, l2)
    square = mean_square_of_rows(g)
    new = reshape(total, square.shape) + square
    return w - g * (lr / (sqrt(new) + eps)), reshape(new, total.shape)
