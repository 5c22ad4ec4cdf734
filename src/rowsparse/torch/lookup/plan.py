"""Works out and caches all that a lookup can know before it sees its batch."""

from functools import lru_cache
from itertools import groupby
from typing import Any

import torch

from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.backends.bags import ANY_KEY
from rowsparse.torch import internals
from rowsparse.torch.lookup.description import parsed
from rowsparse.torch.lookup.native import NativePlan
from rowsparse.torch.lookup.node import signature_of
from rowsparse.torch.lookup.parts import Part, Weight, check_options, divide, height_of
from rowsparse.torch.lookup.read import Stores, Tables
from rowsparse.torch.views import backend_for

_MOST_PLANS_OF_A_TABLE = 8


class LookupPlan:
    """All that follows from a description and from the shapes and types of its parameters.

    It holds no tensor and no address, so it cannot go stale or keep a model alive. `_choices`, the
    current and the requested backend, is an argument only to be part of the cache's key.

    Attributes:
        limits: The height of each table, against which its ids are checked.
        sharded: For each process group, the numbers of the parts whose rows are spread over it.
        keyed: The numbers of the parts whose tables are dynamic, grouped by `Part.turn`.
        native: The one native call that can stand for all stages, if there is one.
    """

    def __init__(self, text: str, _choices: object, *signatures: tuple[Any, ...]):
        self.description = description = parsed(text)
        weights = [Weight(*signature) for signature in signatures]
        if len(devices := {weight.device for weight in weights}) != 1:
            raise ValueError(f"the tables must be on one device, but are on {devices}")
        self.device = devices.pop()
        self.backend = backend_for(torch.empty((1,), device=self.device), "weight")
        self.limits = [table.height or ANY_KEY for table in description.tables]
        for place in description.chosen:
            check_options(table := description.tables[place])
            self.limits[place] = height_of(table, weights[table.source])
        parts = divide(description, [x.kind for x in weights], [x.number for x in weights])
        self.parts = [Part(description, *part, self.limits, weights) for part in parts]
        self.places = tuple(part.places for part in self.parts)
        sharded = [(k, x.table) for k, x in enumerate(self.parts) if x.table.placement != "local"]
        names = dict.fromkeys(table.group for _, table in sharded)
        self.sharded = [[k for k, table in sharded if table.group == name] for name in names]
        keyed = [k for k, part in enumerate(self.parts) if part.has_keys]
        self.keyed = [list(turn) for _, turn in groupby(keyed, lambda k: self.parts[k].turn)]
        is_on_cpu = self.backend is CPU
        self.native = NativePlan.of(description, self.parts, weights) if is_on_cpu else None
        # A custom operator looks up only some tables, and must change none if another's id is bad.
        self.checks_others = len(description.chosen) < len(description.tables) and any(
            part.table.max_norm is not None for part in self.parts
        )


_cached_plan = lru_cache(maxsize=4096)(LookupPlan)


def plan_for(description: str, tables: Tables, stores: Stores) -> LookupPlan:
    """Return the plan of a lookup in these parameters. Subclass hooks must be off.

    The first one's store keeps the plan with a guard, which is quicker to check than the key of the
    cache is to build.
    """
    choices, store = (backend(), requested_backend()), stores[0]
    has_guard = store is not None and (len(tables) == 1 or _are_apart(tables))
    if store and has_guard and (known := store.plans.get(description)):
        its_choices, are_alike, plan = known
        if its_choices == choices and are_alike(*tables):
            return plan
    numbers = {id(x): k for k, x in enumerate(tables)}
    signatures = [(*signature_of(x), _has_addresses(x), numbers[id(x)]) for x in tables]
    plan = _cached_plan(description, choices, *signatures)
    if store and has_guard and all(x[4] for x in signatures):
        if len(store.plans) >= _MOST_PLANS_OF_A_TABLE:
            store.plans.clear()
        store.plans[description] = choices, internals.guard_for(tables), plan
    return plan


def _are_apart(tables: Tables) -> bool:
    """Return whether no two parameters are tied and none is freed, which a guard cannot tell."""
    addresses = {*map(torch.Tensor.data_ptr, tables), 0}
    return len(addresses) > len(tables)


def _has_addresses(x: torch.Tensor) -> bool:
    """Return whether kernels can address the rows: `x` is plain, contiguous and not freed."""
    is_plain = x.is_contiguous() and not (x.is_neg() or internals.has_own_dispatch(x))
    return is_plain and (x.data_ptr() != 0 or not x.numel())
