"""Works out and caches all that a lookup can know before it sees its batch."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch

from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.backends.bags import ANY_KEY
from rowsparse.torch import internals
from rowsparse.torch.lookup.description import describe, parsed
from rowsparse.torch.lookup.parts import Part, Weight, check_options, divide, height_of
from rowsparse.torch.views import backend_for


class LookupPlan:
    """All that follows from a description and from the shapes and types of its parameters.

    It holds no tensor and no address, so it cannot go stale or keep a model alive. `_choices`, the
    current and the requested backend, is an argument only to be part of the cache's key.

    Attributes:
        limits: The height of each table, against which its ids are checked.
        sharded: For each process group, the numbers of the parts whose rows are spread over it.
        keyed: The numbers of the parts whose tables are dynamic, grouped by `Part.turn`.
        of_rows: If one part of local dynamic tables is all there is, and it is on the CPU, the
            description of the same lookup by row numbers. Otherwise it is None.
    """

    def __init__(self, text: str, _choices: object, *signatures: tuple[Any, ...]):
        self.description = description = parsed(text)
        self.weights = weights = [Weight(*signature) for signature in signatures]
        if len(devices := {weight.device for weight in weights}) != 1:
            raise ValueError(f"the tables must be on one device, but are on {devices}")
        self.device = devices.pop()
        self.backend = backend_for(torch.empty((1,), device=self.device), "weight")
        self.limits = [table.height or ANY_KEY for table in description.tables]
        for place in description.chosen:
            check_options(table := description.tables[place])
            self.limits[place] = height_of(table, weights[table.source])
        for _, place, mode in description.features:
            check_options(description.tables[place]._replace(mode=mode))
        parts = divide(description, [x.kind for x in weights], [x.number for x in weights])
        self.parts = [Part(description, *part, self.limits, weights) for part in parts]
        self.places = tuple(part.places for part in self.parts)
        sharded = [(k, x.table) for k, x in enumerate(self.parts) if x.table.placement != "local"]
        names = dict.fromkeys(table.group for _, table in sharded)
        self.sharded = [[k for k, table in sharded if table.group == name] for name in names]
        keyed = [k for k, part in enumerate(self.parts) if part.has_keys]
        self.keyed = [list(turn) for _, turn in groupby(keyed, lambda k: self.parts[k].turn)]
        self.of_rows = None
        if keyed and len(self.parts) == 1 and not sharded and self.backend is CPU:
            fixed = [
                x._replace(index_kind="identity", padding_idx=None) for x in description.tables
            ]
            self.of_rows = describe(
                description.form, fixed, description.chosen, description.features
            )
        # A custom operator looks up only some tables, and must change none if another's id is bad.
        self.checks_others = len(description.chosen) < len(description.tables) and any(
            part.table.max_norm is not None for part in self.parts
        )


_cached_plan = lru_cache(maxsize=4096)(LookupPlan)


def plan_for(description: str, tables: Sequence[torch.Tensor]) -> LookupPlan:
    """Return the plan of a lookup in these parameters. Subclass hooks must be off."""
    numbers = {id(x): k for k, x in enumerate(tables)}
    signatures = [
        (x.shape, x.dtype, x.device, x.requires_grad, _has_addresses(x), numbers[id(x)])
        for x in tables
    ]
    return _cached_plan(description, (backend(), requested_backend()), *signatures)


def _has_addresses(x: torch.Tensor) -> bool:
    """Return whether kernels can address the rows: `x` is plain, contiguous and not freed."""
    is_plain = x.is_contiguous() and not (x.is_neg() or internals.has_own_dispatch(x))
    return is_plain and (x.data_ptr() != 0 or not x.numel())
