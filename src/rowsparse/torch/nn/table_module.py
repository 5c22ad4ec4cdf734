"""The base class of the modules that look rows up in a table."""

from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import nn
from torch.fx import Proxy

from rowsparse.backends import CPU, backend
from rowsparse.torch import internals
from rowsparse.torch.interop.accumulation import accumulator_of
from rowsparse.torch.nn import plain
from rowsparse.torch.nn.lookup import Lookup, LookupState, renorm
from rowsparse.torch.table.state import TableState, flush, own_state, state_of
from rowsparse.torch.views import unhooked_view_of, use_huge_pages

_USUAL_GETATTR = nn.Module.__getattr__


class TableModule(nn.Module):
    """The base class of the modules whose weight is a table's parameter.

    It needs no attributes beyond those of `nn.Embedding` and `nn.EmbeddingBag`, so `convert` can
    turn those modules into its subclasses by changing only their class.
    """

    weight: torch.Tensor
    max_norm: float | None
    norm_type: float

    def _register(self) -> None:
        """Set up a module that has just been built, converted or unpickled."""
        if self._state(table := self._table()):
            use_huge_pages(table)

    def _table(self) -> torch.Tensor:
        """Return the weight, which under a parametrization is computed."""
        table = internals.own_weight(self)
        return self.weight if table is None else table

    def _state(self, table: torch.Tensor) -> TableState | None:
        """Return the state of `table`, which gets one if it is a parameter that has values."""
        state = state_of(table)
        if state is None and isinstance(table, nn.Parameter) and not plain.is_special(table):
            state = own_state(table)
        if state and table.requires_grad and not state.has_accumulator:
            state.has_accumulator = accumulator_of(table).warns_if_dense = True
        return state

    def _is_traced_by_fx(self, input: object) -> bool:
        """Return whether `torch.fx` is tracing the call, whose input may be a constant."""
        # It replaces `__getattr__` meanwhile, which is much quicker to test than the weight.
        may_be = nn.Module.__getattr__ is not _USUAL_GETATTR
        return isinstance(input, Proxy) or (may_be and isinstance(self.weight, Proxy))

    def _height(self, table: torch.Tensor) -> int:
        """Return the number of rows that ids may refer to."""
        return len(table)

    def _look_up(
        self, table: torch.Tensor, lookup: Lookup, weights: torch.Tensor | None, by_frequency: bool
    ) -> torch.Tensor:
        """Run `lookup`, after applying pending steps and `max_norm` to the rows that it reads."""
        owner = self._state(table)
        with owner.lock if owner else nullcontext():
            history, values = owner and owner.pending(), unhooked_view_of(table)
            state = LookupState(lookup, table, weights, by_frequency)
            if self.max_norm is None and not history:
                out = backend().overlap(lambda: lookup.forward(values), state.prepare)
                return state.attach(out)
            if owner and history:
                _catch_up(owner, lookup, state, len(values))
                if state.segments:
                    history.remember(state.segments.rows)
            else:
                state.prepare()
            if self.max_norm is not None:
                reuse = state.segments if lookup.padding is None else None
                rows = reuse.rows if reuse else lookup.distinct_ids()
                renorm(values, rows, self.max_norm, self.norm_type)
                torch.autograd.graph.increment_version(table)
            return state.attach(lookup.forward(values))

    def train(self, mode: bool = True) -> Self:
        """Set the training mode as PyTorch does. Leaving it brings every row up to date."""
        if not mode:
            flush(internals.own_weight(self))
        return super().train(mode)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()


def _catch_up(table: TableState, lookup: Lookup, state: LookupState, height: int) -> None:
    """Call `state.prepare`, and bring the rows that the lookup reads up to date."""
    if backend() is CPU:
        backend().overlap(lambda: table.catch_up(lookup.ids), state.prepare)
    else:  # A GPU needs distinct ids, which `prepare` finds.
        state.prepare()
        table.catch_up(state.segments.rows if state.segments else lookup.distinct_ids())
        if isinstance(lookup.padding, int):  # Its row is read, though it is in no segment.
            table.catch_up(backend().arange(1) + lookup.padding % height)
        elif lookup.padding is not None:
            table.catch_up(lookup.distinct_ids())
