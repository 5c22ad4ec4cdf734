"""Turns an optimizer of `torch.optim` into ours of the same name, in place."""

import inspect
from typing import Any

import torch

from rowsparse.torch import internals, optim
from rowsparse.torch.optim.base import Optimizer


def convert_optimizer(optimizer: Any) -> None:
    """Change the class of an optimizer, or raise and leave it as it is."""
    if isinstance(optimizer, Optimizer):
        return optimizer._follow(optimizer._all_parameters())
    name = type(optimizer).__name__
    if name not in optim.__all__ or type(optimizer) is not getattr(torch.optim, name, None):
        raise TypeError(
            f"rowsparse has no optimizer for {type(optimizer).__module__}.{name}. It converts "
            f"those of torch.optim itself, and has {', '.join(sorted(optim.__all__))}"
        )
    if "step" in vars(optimizer) and not internals.is_schedulers_step(optimizer.step):
        raise TypeError("other code has replaced this optimizer's step; convert it before that")
    kind, groups = getattr(optim, name), optimizer.param_groups
    accepted = inspect.signature(kind).parameters
    # A new optimizer checks the options and the state, and has defaults for our extra options.
    options = {option: x for option, x in optimizer.defaults.items() if option in accepted}
    ours = kind([dict(group) for group in groups], **options)
    state = {
        p: ours._restored_state(p, saved, ours._algorithm(group))[0]
        for group in ours.param_groups
        for p in group["params"]
        if (saved := optimizer.state.get(p))
    }
    internals.change_class(optimizer, kind)
    optimizer.defaults = {**optimizer.defaults, **ours.defaults}
    optimizer.state.update(state)
    for group, filled in zip(groups, ours.param_groups, strict=True):
        group.update({option: x for option, x in filled.items() if option not in group})
    optimizer._follow(optimizer._all_parameters())
