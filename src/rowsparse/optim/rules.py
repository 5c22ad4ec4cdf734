"""What each optimizer does to one row. The formulas are PyTorch's.

An option that is off arrives as None or False, which leaves its arithmetic out of the kernel.
"""

from typing import Any

from rowsparse.arrays.types import Array
from rowsparse.ops.shape import reshape
from rowsparse.ops.sums import mean
from rowsparse.ops.unary import abs, clip, maximum, relu, sign, sqrt


def _descent(g: Array, w: Array, maximize: bool, l2: float | None) -> Array:
    g = -g if maximize else g
    return g if l2 is None else g + l2 * w


def sgd(g: Array, w: Array, *, lr: float, **descent: Any) -> Array:
    return w - lr * _descent(g, w, **descent)


def momentum_sgd(
    g: Array,
    w: Array,
    buffer: Array,
    *,
    lr: float,
    momentum: float,
    share: float,
    nesterov: bool,
    **descent: Any,
) -> Any:
    g = _descent(g, w, **descent)
    buffer = momentum * buffer + share * g
    return w - lr * (g + momentum * buffer if nesterov else buffer), buffer


def adagrad(g: Array, w: Array, total: Array, *, lr: float, eps: float, **descent: Any) -> Any:
    g = _descent(g, w, **descent)
    total = total + g * g
    return w - lr * g / (sqrt(total) + eps), total


def rowwise_adagrad(
    g: Array, w: Array, total: Array, *, lr: float, eps: float, **descent: Any
) -> Any:
    g = _descent(g, w, **descent)
    square = mean(g * g, tuple(range(1, g.ndim)), keepdims=True) if g.ndim > 1 else g * g
    new = reshape(total, square.shape) + square
    return w - g * (lr / (sqrt(new) + eps)), reshape(new, total.shape)


def adam(
    g: Array,
    w: Array,
    m: Array,
    v: Array,
    *largest: Array,
    rate: float,
    b1: float,
    b2: float,
    eps: float,
    shrink: float | None,
    **descent: Any,
) -> Any:
    """Both bias corrections are in `rate` and `eps`. AMSGrad has a table of the `largest` v."""
    g = _descent(g, w, **descent)
    m = m + (1 - b1) * (g - m)
    v = b2 * v + (1 - b2) * (g * g)
    largest = tuple(maximum(old, v) for old in largest)
    w = w if shrink is None else w * shrink
    return w - rate * m / (sqrt(largest[0] if largest else v) + eps), m, v, *largest


def ftrl(
    g: Array, w: Array, z: Array, n: Array, *, lr: float, l1: float, l2: float, beta: float
) -> Any:
    """FTRL-Proximal (McMahan and others, 2013). The weight follows from `z` and `n` alone."""
    new = n + g * g
    z = z + g - (sqrt(new) - sqrt(n)) / lr * w
    stiffness = clip((beta + sqrt(new)) / lr + l2, 1e-37)  # zero before a weight's first gradient
    return -sign(z) * relu(abs(z) - l1) / stiffness, z, new
