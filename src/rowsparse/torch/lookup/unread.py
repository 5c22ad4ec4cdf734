"""Prepares the gradient of a lookup whose rows are read elsewhere."""

from typing import Any

import torch

from rowsparse.backends import running_on
from rowsparse.kernels.lookup import Lookup
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.plan import plan_for
from rowsparse.torch.lookup.read import PartRead


def unread_lookup(
    description: str, table: torch.Tensor, input: Any, offsets: Any, weights: Any
) -> Lookup:
    """Check and sort a batch for local tables of rows that are pooled alike, and read no row.

    The tables lie in the one parameter `table`. Subclass hooks must be off.
    """
    plan = plan_for(description, [table])
    (part,) = plan.parts
    with running_on(plan.backend), plan.backend.deferred_checks():
        batch = Batch(plan.description, plan.limits, plan.device, input, offsets, weights)
        entries = batch.collect(part.layout, part.needs_origins)
        (lookup := PartRead(part, entries, [table], [None]).lookup(weights, False)).sort()
    return lookup
