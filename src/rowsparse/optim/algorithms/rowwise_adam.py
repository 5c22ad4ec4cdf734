"""AdamW with one second moment for each row."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from rowsparse.arrays.types import Shape
from rowsparse.dtypes import FLOAT64
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.shape import reshape
from rowsparse.ops.unary import sqrt
from rowsparse.optim.algorithm import Algorithm, Rule
from rowsparse.optim.algorithms.adam import checked_betas, corrected_arguments
from rowsparse.optim.algorithms.adam_drift import drift_for, shrink_of
from rowsparse.optim.algorithms.rowwise_adagrad import mean_square_of_rows
from rowsparse.optim.transition import Scalars, Transition, ZeroGradient
from rowsparse.program.expr import Expr


@dataclass
class RowwiseAdam(Algorithm):
    """AdamW with one second moment for each row, which halves its state or makes it tiny.

    The rows lie along the first axis, so on a vector or a scalar this is `AdamW`. At step `t`::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * mean(g * g over the row)
        w = w * (1 - lr * weight_decay) - lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)

    With `betas[0] == 0`, `m` is the gradient and is not kept, so the state is one number for each
    row. If a schedule then raises `betas[0]`, `m` starts from zero.

    Args:
        params: The parameters to update.
        lr: The learning rate.
        betas, eps, weight_decay, maximize, seed: As for `AdamW`.

    Raises:
        ValueError: If an option is out of its range.
        TypeError: If `betas` is not a pair of numbers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones((2, 2))
        >>> g = rs.RowSparseArray([[1.0, 7.0]], [1], (2, 2))
        >>> rs.optim.RowwiseAdam([w], lr=0.5, betas=(0, 0.95), weight_decay=0).step([g])
        >>> w[1]
        array([0.9, 0.3])
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    _: KW_ONLY
    maximize: bool = False

    optional_state = ("exp_avg",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.betas = checked_betas(self.betas)

    @property
    def dropped_state(self) -> tuple[str, ...]:
        return () if self.betas[0] else ("exp_avg",)

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return self.possible_state_shapes(shape) if self.betas[0] else {"exp_avg_sq": shape[:1]}

    def possible_state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"exp_avg": shape, "exp_avg_sq": shape[:1]}

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        return rowwise_adam, {
            **corrected_arguments(self.lr, self.betas, self.eps, step),
            "b1": self.betas[0] or None,
            "shrink": 1 - self.lr * self.weight_decay if self.weight_decay else None,
            "maximize": bool(self.maximize),
        }

    def zero_gradient(self) -> ZeroGradient:
        return drift_for(self.betas) if self.betas[0] else _DECAY


def rowwise_adam(
    g: Tracer,
    w: Tracer,
    *moments: Tracer,
    rate: float,
    b1: float | None,
    b2: float,
    eps: float,
    shrink: float | None,
    maximize: bool,
) -> tuple[Tracer, ...]:
    """Return the weight and its moments after one step. If `b1` is None, there is no first one."""
    g = -g if maximize else g
    square = mean_square_of_rows(g)
    m = g if b1 is None else moments[0] + (1 - b1) * (g - moments[0])
    v = b2 * reshape(moments[-1], square.shape) + (1 - b2) * square
    w = w if shrink is None else w * shrink
    first = [] if b1 is None else [m]
    return w - m * (rate / (sqrt(v) + eps)), *first, reshape(v, moments[-1].shape)


class _Decay(Transition):
    """With no first moment, the weight and the second moment each shrink by a product."""

    identity = (1.0, 1.0)

    def scalars(self, rule_arguments: Scalars) -> list[float]:
        return [shrink_of(rule_arguments), rule_arguments["b2"]]

    def extend(self, coefficients: Sequence[Expr], *scalars: Expr) -> Sequence[Expr]:
        return [x * factor for x, factor in zip(coefficients, scalars, strict=True)]

    def apply(self, factors: Sequence[Expr], *tables: Expr) -> Sequence[Expr]:
        return self.extend([x.cast(FLOAT64) for x in tables], *factors)


_DECAY = _Decay()
