"""Sends a sharded table's rows to the ranks that asked for them, and brings their gradients back.

NCCL needs all ranks to start their collectives in one order, even across groups. But ranks that use
different parameters start the reductions of `DistributedDataParallel` at different points of the
backward pass. So the gradients travel after all those. That takes two nodes of autograd for each
lookup: one keeps the gradient when it arrives, and the other runs last and sends all that are kept.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from rowsparse.backends import backend, running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.ops.arithmetic import divide
from rowsparse.torch import internals
from rowsparse.torch.distributed.exchange import all_gather_counts, all_to_all_rows
from rowsparse.torch.shards import Group
from rowsparse.torch.views import current_stream, tensor_of, view_of


class Route(NamedTuple):
    """How many rows one lookup sends to each rank of `group`, and receives from each."""

    sent: Sequence[int]
    received: Sequence[int]
    group: Group
    number: int  # of the lookup, which is the same on every rank


def announce(
    subject: str | None, group: Group, device: torch.device, numbers: Sequence[int] = ()
) -> list[list[int]]:
    """Do `all_gather_counts` with room for a count for each rank and for a table's fingerprint.

    So ranks that are at different stages send messages of one length, and get a clear error.
    """
    padding = [0] * (dist.get_world_size(group) + 3 - len(numbers))
    return all_gather_counts([*numbers, *padding], subject, group, device)


class _ReturnTrip:
    """The way back of one lookup's gradient, which `gradient` holds before and after it travels."""

    gradient: torch.Tensor

    def __init__(self, route: Route):
        self._route, self._backend, self._stream = route, backend(), current_stream()

    def travel(self) -> None:
        """Send each row's gradient to the rank that holds the row, divided by the ranks' number."""
        incoming, outgoing, group, number = self._route
        on_stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with running_on(self._backend), on_stream:
            announce(f"the backward pass of lookup {number}", group, self.gradient.device)
            g = all_to_all_rows(view_of(self.gradient), outgoing, incoming, group)
            self.gradient = tensor_of(divide(g, len(outgoing), out=g))


# The gradients that have yet to travel, in the order of their arrival, with their backward pass.
_waiting: WeakKeyDictionary[_ReturnTrip, int] = WeakKeyDictionary()


class _SendRows(torch.autograd.Function):
    """Sends the rows. In the backward pass it runs last, and sends all gradients that wait."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, route: Route, trip: _ReturnTrip) -> torch.Tensor:
        ctx.trip = trip
        ctx.set_materialize_grads(False)
        return tensor_of(all_to_all_rows(view_of(rows), route.sent, route.received, route.group))

    @staticmethod
    @uncompiled
    def backward(ctx: Any, _: None) -> tuple[torch.Tensor, None, None]:
        for trip, backward_pass in list(_waiting.items()):
            if backward_pass == internals.current_backward_pass():
                del _waiting[trip]
                trip.travel()
        return vars(ctx.trip).pop("gradient"), None, None


class _KeepGradient(torch.autograd.Function):
    """Passes the rows on. In the backward pass it leaves their gradient for `_SendRows`."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, trip: _ReturnTrip) -> torch.Tensor:
        ctx.trip = trip
        return rows.detach()

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        ctx.trip.gradient, _waiting[ctx.trip] = gradient, internals.current_backward_pass()
        return None, None


def send_rows(rows: torch.Tensor, route: Route) -> torch.Tensor:
    """Send `rows` along `route`, and return those that arrive. This is a collective."""
    trip = _ReturnTrip(route)
    arrived = _SendRows.apply(rows, route, trip)  # type: ignore[no-untyped-call]
    if arrived.grad_fn is None:
        return arrived
    internals.run_last(arrived.grad_fn)
    return _KeepGradient.apply(arrived, trip)  # type: ignore[no-untyped-call]
