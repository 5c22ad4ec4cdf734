"""The optimizers' signatures. Names, defaults and formulas are PyTorch's.

`params` is a list or dict of dense arrays, which `step` changes in place. Half-precision tables
have float32 state, and are rounded stochastically from `seed`.
"""

from typing import Any

from rowsparse.optim import methods
from rowsparse.optim.base import Optimizer


class SGD(Optimizer):
    """Gradient descent, with momentum and L2 weight decay if asked for."""

    _method = methods.SGD()

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = True,
        seed: int = 0,
    ):
        super().__init__(
            params,
            lazy,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            seed=seed,
        )


class Adagrad(Optimizer):
    """`w -= lr * g / (sqrt(sum) + eps)`, where `sum` adds up `g * g`."""

    _method = methods.Adagrad()

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        lazy: bool = True,
        seed: int = 0,
    ):
        super().__init__(
            params,
            lazy,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            seed=seed,
        )


class RowwiseAdagrad(Adagrad):
    """`Adagrad` with one accumulator for each row, which is fed the row's mean square."""

    _method = methods.RowwiseAdagrad()


class Adam(Optimizer):
    """Adam. Its bias correction counts a table's steps, not a row's. Weight decay is L2."""

    _method = methods.Adam()

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = True,
        seed: int = 0,
    ):
        super().__init__(
            params,
            lazy,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            seed=seed,
        )


class AdamW(Optimizer):
    """`Adam` whose weight decay shrinks the weights directly, by `lr * weight_decay`."""

    _method = methods.Adam()

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = True,
        seed: int = 0,
    ):
        super().__init__(
            params,
            lazy,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            seed=seed,
            decoupled_weight_decay=True,
        )


class Ftrl(Optimizer):
    """FTRL-Proximal. With `l1` it sets weights to exactly zero."""

    _method = methods.Ftrl()

    def __init__(
        self,
        params: Any,
        lr: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 1.0,
        *,
        lazy: bool = True,
        seed: int = 0,
    ):
        super().__init__(params, lazy, lr=lr, l1=l1, l2=l2, beta=beta, seed=seed)
