"""Lets a step that knows only plain tensors update `DTensor` parameters, by this rank's parts.

Their state is made of `DTensor`s, as under PyTorch's optimizers, so that whatever saves or gathers
it sees the whole.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any

import torch

from rowsparse.arrays.types import Shape
from rowsparse.optim.algorithm import Algorithm
from rowsparse.torch.optim.state import state_table
from rowsparse.torch.optim.update import GroupRule
from rowsparse.torch.ranks import dtensors
from rowsparse.torch.ranks.dtensors import is_dtensor, local

States = MutableMapping[torch.Tensor, Any]


def any_state_table(
    p: torch.Tensor,
    x: torch.Tensor | None,
    name: str,
    shape: Shape,
    algorithm: Algorithm,
    copy: bool = False,
) -> torch.Tensor:
    """Return what `state_table` does, also for a `DTensor` parameter. Then `x` may be whole."""
    if not is_dtensor(p):
        return state_table(p, x, name, shape, algorithm, copy)
    if x is not None and x.shape != shape:
        raise ValueError(f"the state's {name!r} must have shape {shape}, not {tuple(x.shape)}")
    dtensors.check_alignment(p, shape, f"the state's {name!r}")
    own, part = local(p), None if x is None else dtensors.part_like(x, p)
    shape = algorithm.state_shapes(tuple(own.shape))[name]
    return dtensors.from_part(state_table(own, part, name, shape, algorithm, copy), p)


class LocalParts:
    """The plain stand-ins of an optimizer's `DTensor` parameters, during one step.

    Args:
        states: The optimizer's state of each parameter.
        kept: The stand-in of each parameter in the last step, by its `id`. A step is faster if it
            meets the same ones again.

    Attributes:
        states: The state of the stand-ins and of the other parameters.
        sums: For each stand-in, by its `id`, the function that adds numbers over all the parts.
    """

    def __init__(self, states: States, kept: dict[int, torch.Tensor]):
        self._own_states, self._before, self._kept = states, dict(kept), kept
        self.states: States = defaultdict(dict, states)
        self.sums: dict[int, Callable[[list[float]], list[float]]] = {}
        self._given: dict[torch.Tensor, tuple[torch.Tensor, dict[str, Any]]] = {}
        kept.clear()

    def of(self, parameters: Iterable[torch.Tensor], rule: GroupRule) -> list[torch.Tensor]:
        """Return a group's parameters, with a stand-in for each `DTensor`."""
        with torch.no_grad():
            return [self._stand_in(p, rule) if is_dtensor(p) else p for p in parameters]

    def _stand_in(self, p: Any, rule: GroupRule) -> torch.Tensor:
        part, own = local(p), self._before.get(id(p))
        if own is None or own.dtype != part.dtype or not own.is_set_to(part):
            own = part.detach()
        own = self._kept.setdefault(id(p), own)
        if (g := p.grad) is None or own in self._given:
            return own
        if dtensors.is_partial(p):
            raise ValueError(f"a parameter cannot have the placements {p.placements}")
        state = self._own_states.get(p, {})
        if not state:
            for name, shape in rule.algorithm.state_shapes(tuple(p.shape)).items():
                dtensors.check_alignment(p, shape, f"the state's {name!r}")
        parts = {
            name: dtensors.part_like(x, p) if name in rule.names and x is not None else x
            for name, x in state.items()
        }
        self._given[own], self.states[own] = (p, parts), dict(parts)
        own.grad = dtensors.part_like(g, p)
        if rule.is_scaled:
            groups = dtensors.groups_of(p)
            self.sums[id(own)] = partial(dtensors.sum_over, groups, p.device_mesh.device_type)
        return own

    def finish(self) -> None:
        """Give the optimizer the state that the step has made, and let go of the gradients."""
        for own, (p, given) in self._given.items():
            own.grad = None
            for name in given.keys() - self.states[own].keys():
                del self._own_states[p][name]
            for name, x in self.states.pop(own).items():
                if name == "step" or x is None:
                    self._own_states[p][name] = x
                elif x is not given.get(name) or not _is_part_of(x, self._own_states[p][name]):
                    self._own_states[p][name] = dtensors.from_part(x, p)
        torch.autograd.graph.increment_version([p for p, _ in self._given.values()])
        for p, state in self.states.items():
            if state:
                self._own_states.setdefault(p, state)


def _is_part_of(part: object, x: object) -> bool:
    """Return False if `part` was cut from a whole tensor or from one with other placements."""
    return part is x or (is_dtensor(x) and local(x).is_set_to(part))
