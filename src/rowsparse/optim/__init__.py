"""Optimizers for dense arrays whose gradients are row-sparse, dense, or both.

`params` is a list or dict of dense arrays, which `step` changes in place, or a list of parameter
groups as in PyTorch. These optimizers are lazy: rows that a gradient lacks stay as they are.
Half-precision parameters have float32 state, and are rounded stochastically.
"""

from typing import ClassVar

from rowsparse.optim.algorithms import (
    adagrad,
    adam,
    adamw,
    ftrl,
    lamb,
    lars,
    rmsprop,
    rowwise_adagrad,
    rowwise_adam,
    sgd,
)
from rowsparse.optim.base import Optimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ftrl",
    "Lamb",
    "Lars",
    "RMSprop",
    "RowwiseAdagrad",
    "RowwiseAdam",
]


# Each class takes its arguments and its docstring from its algorithm.
class SGD(Optimizer, algorithm=sgd.SGD): ...


class Adagrad(Optimizer, algorithm=adagrad.Adagrad): ...


class RowwiseAdagrad(Adagrad, algorithm=rowwise_adagrad.RowwiseAdagrad): ...


class Adam(Optimizer, algorithm=adam.Adam, hidden=["decoupled_weight_decay"]): ...


class AdamW(Optimizer, algorithm=adamw.AdamW, hidden=["decoupled_weight_decay"]):
    _fixed_options: ClassVar = {"decoupled_weight_decay": True}  # saved states hold this option


class RowwiseAdam(Optimizer, algorithm=rowwise_adam.RowwiseAdam): ...


class Ftrl(Optimizer, algorithm=ftrl.Ftrl): ...


class RMSprop(Optimizer, algorithm=rmsprop.RMSprop): ...


class Lamb(Optimizer, algorithm=lamb.Lamb): ...


class Lars(Optimizer, algorithm=lars.Lars): ...
