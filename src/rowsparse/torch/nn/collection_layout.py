"""Decides which tables of an `EmbeddingCollection` share a stack, and which share a lookup."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from rowsparse.kernels.cpu_lookup import StackedTable
from rowsparse.ops.embedding import MODES
from rowsparse.torch import internals
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag
from rowsparse.torch.nn.stack import Stack, StackedLookup

Table: TypeAlias = nn.Embedding | nn.EmbeddingBag


class Place(NamedTuple):
    """Where the rows of one table are."""

    stack: int
    first: int
    stop: int


def checked_tables(tables: Any) -> dict[str, Table]:
    """Return the tables by their names in a `state_dict`, or raise if they cannot be stacked."""
    named: dict[str, Any]
    if isinstance(tables, Mapping | nn.ModuleDict):
        named = {str(name): module for name, module in tables.items()}
    elif isinstance(tables, Sequence | nn.ModuleList):
        named = {str(k): module for k, module in enumerate(tables)}
    else:
        raise TypeError(f"tables must be a list or dict of modules, not {type(tables).__name__}")
    for name, module in named.items():
        kinds = nn.Embedding, nn.EmbeddingBag, Embedding, EmbeddingBag
        forward = getattr(getattr(module, "forward", None), "__func__", None)
        if (
            not any(forward is kind.forward for kind in kinds)
            or internals.own_weight(module) is None
        ):
            raise TypeError(
                f"table {name!r} must be an Embedding or EmbeddingBag with its usual forward and "
                f"weight, not {type(module).__name__}"
            )
        if getattr(module, "mode", "sum") not in MODES:
            raise ValueError(f"the mode of table {name!r} must be one of {MODES}")
        if getattr(module, "mode", None) == "max" and module.scale_grad_by_freq:
            raise ValueError(f'table {name!r}: mode="max" does not go with scale_grad_by_freq')
    if len(devices := {module.weight.device for module in named.values()}) != 1:
        raise ValueError(
            f"there must be tables, all on one device, but their devices are {devices}"
        )
    return named


def stack_weights(modules: Sequence[Table]) -> tuple[nn.ModuleList, list[Place]]:
    """Copy the weights of tables that are alike into one stack each, and say where each went."""
    alike: dict[object, list[Table]] = {}
    first_user: dict[torch.Tensor, Table] = {}
    for module in modules:
        weight, limit = module.weight, (module.max_norm, module.norm_type)
        if (first := first_user.setdefault(weight, module)) is module:
            kind = (
                weight.shape[1],
                weight.dtype,
                weight.requires_grad,
                getattr(module, "mode", None),
            )
            group = alike.setdefault((kind, limit, module.scale_grad_by_freq), [])
            group += [] if module in group else [module]
        elif limit != (first.max_norm, first.norm_type):
            raise ValueError("tables that share a weight must have one max_norm and norm_type")
    stacks, places = [Stack.of(group) for group in alike.values()], {}
    for k, (stack, group) in enumerate(zip(stacks, alike.values(), strict=True)):
        for module, bounds in zip(group, pairwise(stack.sections), strict=True):
            places[module.weight] = Place(k, *bounds)
    return nn.ModuleList(stacks), [places[module.weight] for module in modules]


def group_lookups(modules: Sequence[Table], places: Sequence[Place]) -> list[StackedLookup]:
    """Return a lookup for each set of tables that have one stack and one way of pooling."""
    groups: dict[tuple[int, str | None, bool, int], list[StackedTable]] = {}
    for k, (module, place) in enumerate(zip(modules, places, strict=True)):
        by_frequency = bool(module.scale_grad_by_freq)
        # Tables that share their rows count their ids separately.
        turn = places[:k].count(place) if by_frequency else 0
        height = place.stop - place.first
        padding = -1 if module.padding_idx is None else module.padding_idx % height
        groups.setdefault(
            (place.stack, getattr(module, "mode", None), by_frequency, turn), []
        ).append(StackedTable(k, height, place.first, padding))
    return [
        StackedLookup(stack, mode, by_frequency, modules[tables[0].place].max_norm is None, tables)
        for (stack, mode, by_frequency, _), tables in groups.items()
    ]


def runs_of(
    lookups: Sequence[StackedLookup], widths: Sequence[int]
) -> tuple[list[list[int]], list[tuple[int, int]]]:
    """Cut the lookups' results into runs of neighbouring tables.

    Returns the widths of each lookup's runs, and the lookup and number of each run in the result.
    """
    lookup_of = {table.place: k for k, lookup in enumerate(lookups) for table in lookup.tables}
    runs: list[list[int]] = [[] for _ in lookups]
    order = []
    for k, places in groupby(range(len(widths)), lookup_of.__getitem__):
        order.append((k, len(runs[k])))
        runs[k].append(sum(widths[place] for place in places))
    return runs, order
