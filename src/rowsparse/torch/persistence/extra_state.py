"""Puts back the extra state of a model's modules, if one of them refuses a new one."""

import pickle
from collections.abc import Callable
from contextlib import suppress

from torch import nn


def extra_state_restorer(model: nn.Module) -> Callable[[], None]:
    """Return a function that gives every module the extra state that it has now."""
    base = nn.Module.get_extra_state
    restorers = [_restorer(x) for x in model.modules() if type(x).get_extra_state is not base]

    def restore() -> None:
        for restorer in restorers:
            with suppress(Exception):  # The caller is about to raise the error that matters.
                restorer()

    return restore


def _restorer(module: nn.Module) -> Callable[[], None]:
    attributes, state, copy = vars(module).copy(), module.get_extra_state(), None
    # A module may change its state in place, and a pickle is the quickest deep copy.
    with suppress(Exception):
        copy = pickle.dumps(state)

    def restore() -> None:
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)
        module.set_extra_state(state if copy is None else pickle.loads(copy))

    return restore
