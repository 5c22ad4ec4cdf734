"""Takes an optimizer's state apart for a checkpoint, and gives it back, with no copy of it.

Both go through the optimizer's own `state_dict` and `load_state_dict`, so that subclasses, hooks
and wrappers take part.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from rowsparse.torch.optim import base

_SHARED = ("state", "param_groups")  # the attributes that a wrapper may share with what it wraps


def checked_optimizers(optimizer: Any) -> list[Optimizer]:
    """Return the argument `optimizer` as a list, or raise `TypeError`."""
    given = (
        optimizer if isinstance(optimizer, list | tuple) else [optimizer] * (optimizer is not None)
    )
    for x in given:
        if not isinstance(x, Optimizer):
            raise TypeError(
                f"optimizer must be an Optimizer, a list of them or None, not {type(x).__name__}"
            )
    return [*map(_without_proxy, given)]


def _without_proxy(optimizer: Optimizer) -> Optimizer:
    """Return what a proxy such as Lightning's stands for, since that borrows all its methods."""
    _, *inner = with_wrapped(optimizer)
    is_proxy = inner and isinstance(optimizer, type(inner[0])) and "state" not in vars(optimizer)
    return inner[0] if is_proxy else optimizer


def with_wrapped(*optimizers: Optimizer) -> list[Optimizer]:
    """Return these optimizers, followed by those that they hold as attributes, at any depth."""
    found = list(optimizers)
    for optimizer in found:
        for value in vars(optimizer).values():
            for x in value if type(value) in (list, tuple) else [value]:
                if isinstance(x, Optimizer) and x not in found:
                    found.append(x)
    return found


def class_names(optimizer: Optimizer) -> list[str]:
    """Return the names of the optimizer's class and of those that it wraps, the innermost last."""
    return [type(x).__name__ for x in with_wrapped(optimizer)]


def tensors_in(x: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested dicts, lists and tuples."""
    if isinstance(x, torch.Tensor):
        yield x
    elif isinstance(x, Mapping | list | tuple):
        for y in x.values() if isinstance(x, Mapping) else x:
            yield from tensors_in(y)


class OptimizerState(NamedTuple):
    """An optimizer's `state_dict`, by parameter. It holds this rank's rows of a sharded table."""

    groups: list[dict[str, Any]]  # with the parameters themselves under "params"
    numbers: list[list[Any]]  # what the `state_dict` calls the parameters of each group
    states: dict[torch.Tensor, Any]
    loose: dict[Any, Any]  # what "state" has under keys that are no parameters
    rest: dict[str, Any]  # what the `state_dict` has beside "state" and "param_groups"

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters of all groups, in order."""
        return [p for group in self.groups for p in group["params"]]

    def load_into(self, optimizer: Optimizer) -> None:
        """Give the optimizer this state. One of ours keeps the very tensors."""
        groups = [{**x, "params": y} for x, y in zip(self.groups, self.numbers, strict=True)]
        pairs = zip(chain(*self.numbers), self.parameters(), strict=True)
        state = {k: self.states[p] for k, p in pairs if p in self.states}
        with base.sharing_state():
            optimizer.load_state_dict(
                {"state": self.loose | state, "param_groups": groups, **self.rest}
            )


def state_of(optimizer: Optimizer) -> OptimizerState:
    """Return the optimizer's state, or raise `TypeError` if that lacks PyTorch's layout."""
    with base.sharing_state():
        rest = dict(optimizer.state_dict())
    state, groups = rest.pop("state", None), rest.pop("param_groups", [])
    held = [list(group["params"]) for group in optimizer.param_groups]
    numbers = [list(group["params"]) for group in groups]
    is_usual = isinstance(state, Mapping) and [*map(len, held)] == [*map(len, numbers)]
    loose = dict(state) if is_usual else {}
    pairs = zip(chain(*numbers), chain(*held), strict=False)
    states = {p: loose.pop(k) for k, p in pairs if k in loose}
    if not is_usual or not all(isinstance(x, Mapping) for x in states.values()):
        raise TypeError(
            f"the state_dict of {type(optimizer).__name__} lacks the layout of PyTorch's "
            "optimizers; give a list of those that it wraps, and put its own state into extra"
        )
    own = [{**group, "params": x} for group, x in zip(groups, held, strict=True)]
    return OptimizerState(own, numbers, states, loose, rest)


def check_complete(optimizers: Sequence[Optimizer], states: Sequence[OptimizerState]) -> None:
    """Raise `ValueError` if a wrapper's `state_dict` leaves out the state of what it wraps."""
    everyone = with_wrapped(*optimizers)
    held = {id(x) for y in everyone for x in tensors_in(getattr(y, "state", None))}
    saved = sum(1 for x in states for _ in tensors_in([x.states, x.loose, x.rest]))
    if len(everyone) > len(optimizers) and saved < len(held):
        raise ValueError(
            f"the optimizer's state_dict leaves out the state of the {type(everyone[-1]).__name__} "
            "that it wraps; give both in a list"
        )


@contextmanager
def loading_into(optimizers: Sequence[Optimizer], undo: bool) -> Iterator[None]:
    """Surround the loading of optimizers, which is undone afterwards if it was only a trial.

    `load_state_dict` puts new objects in place of the state and the groups. So the old ones can be
    put back, and a wrapper that has shared them with what it wraps must be made to do so again.
    """
    everyone = with_wrapped(*optimizers)
    before = [dict(vars(x)) for x in everyone]
    try:
        yield
    finally:
        for optimizer, old in zip(everyone, before, strict=True) if undo else ():
            vars(optimizer).update(old)
    for name in _SHARED:
        pairs = [
            (vars(x), old[name]) for x, old in zip(everyone, before, strict=True) if name in old
        ]
        replaced = {id(old): new[name] for new, old in pairs if new[name] is not old}
        for attributes, old in pairs:
            attributes[name] = replaced.get(id(old), old)
