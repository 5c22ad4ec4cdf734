"""Sends a sharded table's rows to the ranks that asked for them, and brings their gradients back.

NCCL needs all ranks to start their collectives in one order, even across groups. But ranks that use
different parameters start the reductions of `DistributedDataParallel` at different points of the
backward pass. So the gradients travel after all those. That takes two nodes of autograd for each
lookup: one keeps the gradient when it arrives, and the other runs last and sends all that are kept.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from rowsparse.backends import CPU, backend, running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.ranks.collectives import Group
from rowsparse.torch.ranks.exchange import all_to_all_parts, announce, announce_without_waiting
from rowsparse.torch.views import current_stream


class Route(NamedTuple):
    """For each matrix of a lookup, how many rows it sends to each rank, and receives from each."""

    sent: Sequence[Sequence[int]]
    received: Sequence[Sequence[int]]
    group: Group
    number: int  # of the lookup, which is the same on every rank


class _ReturnTrip:
    """Returns one lookup's gradients to the ranks that hold the rows, replacing `gradients`."""

    gradients: Sequence[torch.Tensor]  # of those matrices that need one

    def __init__(self, route: Route, trains: Sequence[bool]):
        sent, received = ([*compress(counts, trains)] for counts in route[:2])
        self._route = route._replace(sent=received, received=sent)
        self._backend, self._stream, self.trains = backend(), current_stream(), trains

    def travel(self) -> None:
        """Send each row's gradient to the rank that holds the row, and divide by the rank count."""
        sent, received, group, number = self._route
        on_stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        check = announce if self._backend is CPU else announce_without_waiting
        with running_on(self._backend), on_stream:
            check(f"the backward pass of lookup {number}", group, self.gradients[0].device)
            arrived = all_to_all_parts(self.gradients, sent, received, group)
            self.gradients = [g.div_(len(sent[0])) for g in arrived]


# The gradients that have yet to travel, in the order of their arrival, with their backward pass.
_waiting: WeakKeyDictionary[_ReturnTrip, int] = WeakKeyDictionary()


class _SendRows(torch.autograd.Function):
    """Sends the rows. In the backward pass it runs last, and sends all gradients that wait."""

    @staticmethod
    def forward(ctx: Any, route: Route, trip: _ReturnTrip, *rows: torch.Tensor) -> Any:
        ctx.trip, arrived = trip, all_to_all_parts(rows, route.sent, route.received, route.group)
        ctx.set_materialize_grads(False)
        return tuple(arrived)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *_: None) -> tuple[torch.Tensor | None, ...]:
        for trip, backward_pass in list(_waiting.items()):
            if backward_pass == internals.current_backward_pass():
                del _waiting[trip]
                trip.travel()
        gradients = iter(vars(ctx.trip).pop("gradients"))
        return None, None, *(next(gradients) if trains else None for trains in ctx.trip.trains)


class _KeepGradients(torch.autograd.Function):
    """Passes the rows on. In the backward pass it leaves their gradients for `_SendRows`."""

    @staticmethod
    def forward(ctx: Any, trip: _ReturnTrip, *rows: torch.Tensor) -> Any:
        ctx.trip = trip
        return tuple(x.detach() for x in rows)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        ctx.trip.gradients, _waiting[ctx.trip] = gradients, internals.current_backward_pass()
        return (None,) * (1 + len(gradients))


def send_rows(rows: Sequence[torch.Tensor], route: Route) -> list[torch.Tensor]:
    """Send matrices of rows along `route`, and return those that arrive. This is a collective."""
    trip = _ReturnTrip(route, trains := [x.requires_grad for x in rows])
    arrived = _SendRows.apply(route, trip, *rows)  # type: ignore[no-untyped-call]
    if not any(trains):
        return list(arrived)
    internals.run_last(arrived[0].grad_fn)
    kept = iter(_KeepGradients.apply(trip, *compress(arrived, trains)))  # type: ignore[no-untyped-call]
    return [next(kept) if learns else x.detach() for x, learns in zip(arrived, trains, strict=True)]
