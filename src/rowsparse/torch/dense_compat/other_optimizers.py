"""Tells whether a parameter is in an optimizer of another library.

PyTorch keeps no list of optimizers, and its hooks on a step miss one that reads gradients at any
other time. So importing this module has every optimizer report itself when it gets parameters.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from rowsparse.engine.tensor_support import uncompiled

_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

checks: list[Callable[[list[torch.Tensor]], None]] = []  # of each new group of any optimizer


def _reporting(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    @uncompiled
    def report(self: Optimizer, *args: Any, **options: Any) -> None:
        method(self, *args, **options)
        _optimizers[id(self)] = self
        for check in checks if method.__name__ == "add_param_group" else ():
            check(self.param_groups[-1]["params"])

    return report


for _name in ("add_param_group", "__setstate__"):  # for a new optimizer, and for a copy
    setattr(Optimizer, _name, _reporting(getattr(Optimizer, _name)))


def _groups_of(optimizer: object) -> list[dict[str, Any]]:
    return getattr(optimizer, "__dict__", {}).get("param_groups", [])


def is_in_another_optimizer(p: torch.Tensor, ours: Iterable[object]) -> bool:
    """Return whether `p` is in an optimizer that is none of `ours`, and no wrapper around one.

    A wrapper is known by sharing the parameter groups of the optimizer inside it.
    """
    own = {id(group) for optimizer in ours for group in _groups_of(optimizer)}
    groups = (group for x in _optimizers.valuerefs() for group in _groups_of(x()))
    return any(id(group) not in own and id(p) in map(id, group["params"]) for group in groups)
