"""Defines the classes of `rowsparse.torch.optim`."""

from inspect import Parameter
from typing import Any, ClassVar

from rowsparse.optim.algorithms import (
    adagrad,
    adam,
    adamw,
    lamb,
    lars,
    rmsprop,
    rowwise_adagrad,
    rowwise_adam,
    sgd,
    sparse_adam,
)
from rowsparse.optim.constructor import keyword
from rowsparse.torch.optim.base import USUAL_ARGUMENTS, Optimizer


def _positional(name: str, default: bool | None) -> Parameter:
    """Return an argument for `set_constructor` that may be given by position or by keyword."""
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


_ADAGRAD = [_positional("foreach", None), *(p for p in USUAL_ARGUMENTS if p.name != "foreach")]
_ADAM = [*USUAL_ARGUMENTS, keyword("capturable", False)]
_RMSPROP = [
    *(_positional("capturable", False), _positional("foreach", None)),
    *(_positional("maximize", False), _positional("differentiable", False), keyword("lazy", False)),
]


# Each class takes its arguments and its docstring from its algorithm. `added` and `hidden` are
# needed only to match the signature of a class that PyTorch has.
class SGD(Optimizer, algorithm=sgd.SGD): ...


class Adagrad(Optimizer, algorithm=adagrad.Adagrad, added=_ADAGRAD):
    def share_memory(self) -> None:
        """Move the sums of squares to shared memory, for training in several processes."""
        self._fill_state()
        for state in self.state.values():
            state["sum"].share_memory_()


class RowwiseAdagrad(Adagrad, algorithm=rowwise_adagrad.RowwiseAdagrad, added=_ADAGRAD): ...


class Adam(Optimizer, algorithm=adam.Adam, added=_ADAM): ...


class AdamW(Adam, algorithm=adamw.AdamW, added=_ADAM, hidden=["decoupled_weight_decay"]):
    _fixed_options: ClassVar = {"decoupled_weight_decay": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # also after loading the state of an `Adam`
            group.update(self._fixed_options)


class RowwiseAdam(Optimizer, algorithm=rowwise_adam.RowwiseAdam, added=_ADAM): ...


class RMSprop(Optimizer, algorithm=rmsprop.RMSprop, added=_RMSPROP, hidden=["maximize"]): ...


class Lamb(Optimizer, algorithm=lamb.Lamb): ...


class Lars(Optimizer, algorithm=lars.Lars): ...


class SparseAdam(
    Optimizer,
    algorithm=sparse_adam.SparseAdam,
    added=[_positional("maximize", False)],
    hidden=["weight_decay", "amsgrad", "maximize", "decoupled_weight_decay"],
): ...
