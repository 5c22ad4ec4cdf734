"""Divides an optimizer's state that was saved for stacks among the same tables, unstacked.

A `state_dict` knows parameters only by their places in its groups. So this works out the places
that the optimizer's parameters would have had with `stack=True`, and compares the saved shapes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import StateDict

from rowsparse.optim.algorithm import Algorithm
from rowsparse.torch import internals
from rowsparse.torch.table.store import DIGEST, store_of

# Parameters are named by `id` here, since `==` on tensors compares their elements.
_Slot: TypeAlias = tuple[int, ...]  # the parameters that one saved parameter holds, top to bottom
_Layout: TypeAlias = tuple[tuple[_Slot, ...], ...]  # the slots of each group

_MOST_LAYOUTS = 1024  # Beyond this, further collections are taken to have been all alike.


class Collection(Protocol):
    """What is needed here of `EmbeddingCollection`, whose module imports this one."""

    def _as_stacks(self) -> tuple[list[list[torch.Tensor]], list[torch.Tensor]]:
        """Return the parameters that `stack=True` would join, by stack, and all in order."""


_collections: WeakValueDictionary[int, Collection] = WeakValueDictionary()


def register(collection: Collection) -> None:
    """Let optimizers find a collection from its parameters, for as long as it lives."""
    _collections[id(collection)] = collection


def unregister(collection: Collection) -> None:
    """Forget a module that is no longer a collection."""
    _collections.pop(id(collection), None)


@internals.without_subclass_hooks
def unstacked(
    saved: StateDict,
    groups: Sequence[dict[str, Any]],
    algorithm_for: Callable[[dict[str, Any]], Algorithm],
) -> StateDict:
    """Return a saved state with an entry for each parameter of `groups`, if it was for stacks.

    Any other state is returned as it is. The argument is not changed.

    Raises:
        ValueError: If the groups have tables of a collection, and the state fits them in several
            ways, or has other numbers of parameters and fits in none.
    """
    parameters = {id(p): p for group in groups for p in group["params"]}
    collections = _collections_with(parameters)
    theirs = saved["param_groups"]
    if not collections or len(theirs) != len(groups) or (was_stacked := _says(saved)) is False:
        return saved
    present = tuple(tuple((id(p),) for p in group["params"]) for group in groups)
    counts, keys = [len(x["params"]) for x in theirs], [k for x in theirs for k in x["params"]]
    layouts = [x for x in _layouts(present, collections) if [*map(len, x)] == counts]
    if layouts == [present]:
        return saved
    algorithms = [algorithm_for({**a, **b}) for a, b in zip(groups, theirs, strict=True)]
    fitting: dict[object, _Layout] = {}  # Layouts that hand out the state alike count as one.
    for layout in layouts:
        slots = [(slot, x) for own, x in zip(layout, algorithms, strict=True) for slot in own]
        used = [(k, *x) for k, x in zip(keys, slots, strict=True) if saved["state"].get(k)]
        if not (was_stacked and layout == present) and all(
            _fits(saved["state"][k], [parameters[p] for p in slot], algorithm)
            for k, slot, algorithm in used
        ):
            fitting.setdefault(tuple(slot for _, slot, _ in used), layout)
    if len(fitting) > 1:
        raise ValueError(
            "the saved state fits an EmbeddingCollection's tables in several ways. Set its entry "
            "'stacked' to whether it was saved with stack=True, or use save_checkpoint, which goes "
            "by the tables' names"
        )
    if not fitting and (was_stacked or present not in layouts):
        raise ValueError(
            f"the saved state has groups of {counts} parameters, which doesn't match the "
            f"optimizer's {[*map(len, present)]}, nor its EmbeddingCollection's tables as stacks. "
            "If it was saved for stacks, use the same tables in their order, frozen and grouped "
            "as they were, or build the collection with stack=True"
        )
    layout = next(iter(fitting.values()), present)
    return saved if layout == present else _divided(saved, layout, present, parameters)


@internals.without_subclass_hooks
def with_layout(saved: StateDict, groups: Sequence[dict[str, Any]]) -> StateDict:
    """Return the state of `groups`, marked as unstacked if it could pass for that of stacks."""
    present = tuple(tuple((id(p),) for p in group["params"]) for group in groups)
    collections = _collections_with({id(p): p for group in groups for p in group["params"]})
    others = [x for x in _layouts(present, collections) if x != present]
    is_unclear = any([*map(len, x)] == [*map(len, present)] for x in others)
    return saved | {"stacked": False} if is_unclear else saved


def _collections_with(parameters: Mapping[int, object]) -> list[tuple[list[_Slot], list[int]]]:
    """Return the would-be stacks and the parameters of each collection that has any of these."""
    found = []
    for reference in _collections.valuerefs():  # which is a copy, so other threads may add to it
        stacks, own = ([], []) if (x := reference()) is None else x._as_stacks()
        if stacks and any(id(p) in parameters for p in own):
            found.append(([tuple(map(id, stack)) for stack in stacks], [*map(id, own)]))
    return found


def _says(saved: StateDict) -> bool | None:
    """Return whether a state was saved for stacks, if it says so or names its parameters."""
    if "stacked" in saved:
        return bool(saved["stacked"])
    names = [
        x for group in saved["param_groups"] for x in group.get("param_names", group["params"])
    ]
    if not all(isinstance(name, str) for name in names):
        return None
    return None if any("_stacks." in name for name in names) else False


def _layouts(present: _Layout, collections: list[tuple[list[_Slot], list[int]]]) -> list[_Layout]:
    """Return the distinct layouts that result from stacking any choice of the collections."""
    layouts, with_all = {present: None}, present
    for stacks, own in collections:
        with_all = _stacked(with_all, stacks, own)
        if len(layouts) < _MOST_LAYOUTS:
            layouts |= {_stacked(x, stacks, own): None for x in layouts}
    return list(layouts | {with_all: None})


def _stacked(layout: _Layout, stacks: list[_Slot], own: list[int]) -> _Layout:
    """Return a layout with one collection's stacks, which come before its other parameters.

    It is unchanged if a group has only part of a stack, or does not have the collection's
    parameters together and in their order, since the stacks' places are then unknown.
    """
    result = []
    for group in layout:
        places = {slot: k for k, slot in enumerate(group)}
        held = tuple((p,) for p in own if (p,) in places)
        start = places[held[0]] if held else 0
        touched = [stack for stack in stacks if any((p,) in places for p in stack)]
        joined = {(p,) for stack in touched for p in stack}
        if group[start : start + len(held)] != held or not joined <= places.keys():
            return layout
        others = [slot for slot in held if slot not in joined]
        result.append((*group[:start], *touched, *others, *group[start + len(held) :]))
    return tuple(result)


def _fits(state: Mapping[str, Any], parameters: list[torch.Tensor], algorithm: Algorithm) -> bool:
    """Return whether one saved parameter's state can be that of these, one below the other."""
    first = parameters[0]
    store = store_of(first)
    is_dynamic, is_sharded = bool(store and store.index), bool(store and store.placement)
    shape = (sum(map(len, parameters)), *first.shape[1:]) if first.ndim else ()
    for name, expected in algorithm.state_shapes(shape).items():
        if isinstance(x := state.get(name), torch.Tensor):
            skipped = is_dynamic or is_sharded  # Their saved heights are not those of today.
            is_shared_out = hasattr(x, "placements")  # as a `DTensor` is
            if x.shape[skipped:] != expected[skipped:] or is_shared_out != is_sharded:
                return False
    return (DIGEST in state) == is_dynamic


def _divided(
    saved: StateDict, layout: _Layout, present: _Layout, parameters: Mapping[int, torch.Tensor]
) -> StateDict:
    """Return the state in the `present` layout, given the one that it was saved in."""
    rest = dict(saved["state"])
    state: dict[int, dict[str, Any]] = {}
    for slots, group in zip(layout, saved["param_groups"], strict=True):
        for slot, key in zip(slots, group["params"], strict=True):
            if entry := rest.pop(key, None):
                state.update(zip(slot, _shares(entry, [parameters[p] for p in slot]), strict=True))
    groups = [
        {name: x for name, x in group.items() if name != "param_names"}
        | {"params": [p for (p,) in slots]}
        for slots, group in zip(present, saved["param_groups"], strict=True)
    ]
    return {**saved, "state": rest | state, "param_groups": groups}


def _shares(state: dict[str, Any], parameters: list[torch.Tensor]) -> Iterator[dict[str, Any]]:
    """Yield each table's rows of a stack's state, with the stack's count of steps."""
    if len(parameters) == 1:
        yield state
        return
    heights = [*map(len, parameters)]
    rows = {
        name: x.to_dense().split_with_sizes(heights)
        for name, x in state.items()
        if isinstance(x, torch.Tensor) and x.shape[:1] == (sum(heights),)
    }
    for k in range(len(heights)):
        yield state | {name: parts[k] for name, parts in rows.items()}
