"""The parameters of an `EmbeddingCollection`, and the lookups in them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import nn

from rowsparse.backends import backend
from rowsparse.kernels.cpu_lookup import LIMIT, LookupPlan, StackedTable
from rowsparse.kernels.pooling import Bags
from rowsparse.torch import internals
from rowsparse.torch.nn import planned_lookup
from rowsparse.torch.nn.arguments import on_backend_of
from rowsparse.torch.nn.collection_input import Batch
from rowsparse.torch.nn.embedding import Embedding
from rowsparse.torch.nn.lookup import BagLookup, Lookup
from rowsparse.torch.table.state import TableState, flush
from rowsparse.torch.views import FLOAT_TYPES, view_of


class Stack(Embedding):
    """The rows of several tables, one below the other. It is a table to `DistributedDataParallel`.

    Attributes:
        sections: The first row of each table, followed by the number of rows.
    """

    sections: Sequence[int] = ()

    @classmethod
    def of(cls, tables: Sequence[nn.Embedding | nn.EmbeddingBag]) -> Self:
        """Copy the weights of `tables`, which differ only in their heights and padding."""
        first, weights = tables[0], [table.weight for table in tables]
        for weight in weights:
            flush(weight)
        with torch.no_grad():
            values = torch.cat(weights)
        frozen = not first.weight.requires_grad
        stack = cls.from_pretrained(values, frozen, None, first.max_norm, first.norm_type)  # type: ignore[no-untyped-call]
        stack.sections = [0, *accumulate(map(len, weights))]
        stack._register()
        return stack

    def _state(self, table: torch.Tensor) -> TableState | None:
        if state := super()._state(table):
            state.sections = self.sections
        return state


class StackedLookup:
    """The lookup of those tables of a stack that pool their bags in one way.

    Attributes:
        stack: The number of the stack in its collection.
        mode: How the bags are pooled, or None if the tables are `Embedding`s.
        by_frequency: Whether the tables have `scale_grad_by_freq`.
        is_usual: Whether the options allow a planned lookup.
        tables: The tables, in their order in the collection.
    """

    def __init__(
        self,
        stack: int,
        mode: str | None,
        by_frequency: bool,
        unlimited: bool,
        tables: Sequence[StackedTable],
    ):
        self.stack, self.mode, self.tables = stack, mode, tables
        self.by_frequency = by_frequency
        self._rows = max(table.first_row + table.height for table in tables)
        self.is_usual = unlimited and not by_frequency and mode != "max" and self._rows < LIMIT
        self._plan: LookupPlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None}

    def run(self, module: Stack, stack: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the results of the tables side by side, with a row for each example."""
        module._state(stack)
        out = self._run_planned(stack, batch) if self.is_usual and batch.weights is None else None
        if out is not None:
            return out
        if stack.ndim != 2 or len(stack) < self._rows:
            raise ValueError(
                f"a parameter of the collection has changed its shape to {stack.shape}"
            )
        batch.check(stack.device)
        ids, starts, padding, weights = batch.select(self.tables)
        with on_backend_of(stack), backend().deferred_checks():
            no_gradient = None if padding is None else view_of(padding)
            if self.mode is None:
                lookup = Lookup(view_of(ids), len(stack), no_gradient, checked=True)
                out = module._look_up(stack, lookup, None, self.by_frequency)
                out = out if weights is None else out * weights[:, None].to(out.dtype)
            else:
                bags = Bags(view_of(ids), view_of(starts), len(stack))
                factors = None if weights is None else view_of(weights)
                lookup = BagLookup(bags, no_gradient, self.mode, factors)
                out = module._look_up(stack, lookup, weights, self.by_frequency)
        return out.reshape(batch.examples, len(self.tables) * stack.shape[1])

    @internals.without_subclass_hooks
    def _run_planned(self, stack: torch.Tensor, batch: Batch) -> torch.Tensor | None:
        """Do what `run` does by a plan, or return None as the functions of `planned_lookup` do."""
        ids, offsets = (
            planned_lookup.plain_ids(batch.input),
            planned_lookup.plain_ids(batch.offsets),
        )
        if ids is None or (offsets is None) != (batch.offsets is None):
            return None
        if not planned_lookup.can_plan(stack) or not 0 < batch.examples * len(batch.names) < LIMIT:
            return None
        (height, width), dtype, plan = stack.shape, FLOAT_TYPES[stack.dtype], self._plan
        if height < self._rows:
            return None
        if plan is None or plan.dtype is not dtype or plan.width != width:
            plan = self._plan = LookupPlan(dtype, width, self.mode, *self.tables)
        shape = batch.examples, len(self.tables) * width
        return planned_lookup.run(
            plan, stack, ids, offsets, batch.examples, len(batch.names), shape
        )
