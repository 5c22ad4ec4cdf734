"""Takes the usual lookups on the CPU straight to their planned kernels.

Each function returns None if the call is not such a lookup, or if its input is bad. The caller then
takes the general way of `lookup.py`, which also has the error messages.
"""

from collections.abc import Callable
from typing import Protocol

import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.backends import CPU, backend, requested_backend, running_on
from rowsparse.backends.gpu.conversions import from_numpy
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.cpu_lookup import LIMIT, Entries, LookupPlan, plan_for_table
from rowsparse.torch import internals
from rowsparse.torch.interop.accumulation import GradientAccumulator, accumulator_of
from rowsparse.torch.interop.function_context import FunctionContext
from rowsparse.torch.nn.lookup import NO_SECOND_DERIVATIVE
from rowsparse.torch.table.state import state_of
from rowsparse.torch.views import FLOAT_TYPES


def plain_ids(x: object) -> torch.Tensor | None:
    """Return `x` as contiguous int64, if it is a plain tensor of integers on the CPU."""
    if type(x) is not torch.Tensor or not x.is_cpu or x.layout is not torch.strided:
        return None
    if x.is_nested or x.is_neg():
        return None
    if x.dtype is torch.int64:
        return x.contiguous()
    return x.long().contiguous() if x.dtype is torch.int32 else None


def can_plan(table: torch.Tensor) -> bool:
    """Return whether `table` is a plain table on the CPU, in a call that nothing transforms."""
    return (
        table.is_cpu
        and table.dtype in FLOAT_TYPES
        and table.ndim == 2
        and state_of(table) is not None
        and table.layout is torch.strided
        and table.is_contiguous()
        and backend() is CPU
        and requested_backend() != "triton"
        and not internals.is_transformed()
        and table.data_ptr() != 0
    )


@internals.without_subclass_hooks
def look_up(
    table: torch.Tensor,
    input: object,
    padding: int | None,
    mode: str | None = None,
    offsets: object = None,
    has_end: bool = False,
) -> torch.Tensor | None:
    """Do the lookup of an `Embedding`, or with a `mode` that of an `EmbeddingBag`."""
    if not can_plan(table) or (ids := plain_ids(input)) is None:
        return None
    (height, width), count, starts = table.shape, ids.numel(), None
    if mode is None:
        bags, shape = count, (*ids.shape, width)
    elif offsets is None and ids.ndim == 2:
        shape = (bags := len(ids), width)
    elif ids.ndim == 1 and (starts := plain_ids(offsets)) is not None and starts.ndim == 1:
        shape = (bags := starts.numel() - bool(has_end), width)
    else:
        return None
    if height >= LIMIT or not 0 < bags < LIMIT:
        return None
    plan = plan_for_table(FLOAT_TYPES[table.dtype], height, width, mode, padding)
    return run(plan, table, ids, starts, bags, 1, shape)


def run(
    plan: LookupPlan,
    stack: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    examples: int,
    bags_per_example: int,
    shape: tuple[int, ...],
) -> torch.Tensor | None:
    """Run a plan that was made for this stack's type and shape. Subclass hooks must be off."""
    trains = stack.requires_grad and torch.is_grad_enabled()
    starts = (0, 0) if offsets is None else (offsets.data_ptr(), offsets.numel())
    entries = plan.collect(ids.data_ptr(), ids.numel(), *starts, examples, bags_per_example, trains)
    state = state_of(stack)
    if entries is None or state is None:
        return None
    with state.lock:
        if behind := state.is_watched:
            state.catch_up(entries.ids)
        out = from_numpy(plan.forward(entries, stack.data_ptr(), shape, trains))
        if behind and trains and state.history:
            state.history.remember(entries.rows)
    return _apply((plan, entries, out), stack) if trains else out


class _Context(FunctionContext, Protocol):
    """What `_PlannedLookupFunction` keeps for its backward pass."""

    call: tuple[LookupPlan, Entries, torch.Tensor, torch.Size, GradientAccumulator]


class _PlannedLookupFunction(torch.autograd.Function):
    """The autograd node of a planned lookup, which is made after the forward pass has run."""

    @staticmethod
    def forward(
        ctx: _Context, call: tuple[LookupPlan, Entries, torch.Tensor], stack: torch.Tensor
    ) -> torch.Tensor:
        plan, entries, out = call
        accumulator = accumulator_of(stack)
        accumulator.add_use(ctx, stack)
        ctx.call = plan, entries, stack, stack.shape, accumulator
        return out

    @staticmethod
    @uncompiled
    def backward(ctx: _Context, given: torch.Tensor) -> tuple[None, torch.Tensor | None]:
        if given.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        plan, entries, stack, shape, accumulator = ctx.call
        head = given
        if type(head) is not torch.Tensor or head.layout is not torch.strided or head.is_neg():
            head = head.to_dense().resolve_neg().as_subclass(torch.Tensor)
        head = head.contiguous()
        if not head.data_ptr():  # Autograd's zero tensors have no memory.
            head = head.clone()
        rows, values = plan.backward(entries, head.data_ptr())
        if not accumulator.has_one_use():
            with running_on(CPU):
                part = row_sparse(values, Pattern(rows[0]), shape[0])
                return None, accumulator.gradient(ctx, stack, [part])
        ids = torch.from_numpy(rows)
        g = torch.sparse_coo_tensor(
            ids, from_numpy(values), shape, is_coalesced=True, check_invariants=False
        )
        return None, accumulator.hand_over(ctx, stack, g, ids)


# `Function.apply` spends microseconds on `torch.func`, which `can_plan` has ruled out.
_apply: Callable[..., torch.Tensor] = super(torch.autograd.Function, _PlannedLookupFunction).apply
