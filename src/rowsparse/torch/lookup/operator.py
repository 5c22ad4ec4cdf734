"""A lookup as a custom operator, which is how `torch.compile` and `torch.fx` see it.

The operator takes one parameter and a description, and runs the same code as an eager call. It
keeps nothing between its passes: its gradient comes from differentiating a second eager lookup.
"""

from functools import lru_cache
from typing import Any

import torch

from rowsparse.backends import running_on
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import (
    GradientAccumulator,
    accumulator_of,
    add_use,
)
from rowsparse.torch.dense_compat.hook import UNWATCHED_FUNCTIONS
from rowsparse.torch.lookup.description import BAGS, ROWS, Description, describe, parsed
from rowsparse.torch.lookup.node import NO_SECOND_DERIVATIVE
from rowsparse.torch.lookup.parts import divide
from rowsparse.torch.lookup.run import run_lookup
from rowsparse.torch.table.coo import sum_of
from rowsparse.torch.table.store import is_special, store_for, store_of
from rowsparse.torch.views import backend_for

_TAGS = [torch.Tag.cudagraph_unsafe]  # A lookup waits for the device.


def calls_for(description: Description) -> list[tuple[int, str, tuple[int, ...]]]:
    """Return the parameter's number, the description and the tables' places for each call."""
    form, tables, _ = description
    each = range(len(tables))  # No two parameters count as alike, since a call takes only one.
    parts = [places for _, places in divide(description, each, each)]
    parts.sort(key=lambda places: tables[places[0]].max_norm is not None)  # These change rows.
    return [
        (tables[places[0]].source, describe(form, tables, places), tuple(places))
        for places in parts
    ]


@lru_cache(maxsize=4096)
def _for_one_parameter(description: str, renormalizes: bool) -> str:
    """Return the description for a lookup that is given only the chosen tables' parameter."""
    form, tables, chosen = parsed(description)
    changes: dict[str, Any] = {"source": 0} if renormalizes else {"source": 0, "max_norm": None}
    return describe(form, [table._replace(**changes) for table in tables], chosen)


def _eager(description: str, renormalizes: bool, table: torch.Tensor, *arguments: Any) -> Any:
    text = _for_one_parameter(description, renormalizes)
    store_for(table)
    return run_lookup(text, (), [table], arguments)[0][0]


@torch.library.custom_op("rowsparse::lookup", mutates_args=(), tags=_TAGS)
@internals.without_subclass_hooks
def _lookup(
    table: torch.Tensor,
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    description: str,
) -> torch.Tensor:
    with torch.no_grad(), internals.keeping_version(table):
        out = _eager(description, True, table, input, offsets, weights)
    if table.requires_grad and store_of(table):
        accumulator_of(table).note_wrapper(table)
    return out


@_lookup.register_fake
def _(table: torch.Tensor, input: torch.Tensor, offsets: Any, _: Any, description: str) -> Any:
    form, tables, chosen = parsed(description)
    if form == ROWS:
        shape = tuple(input.shape)
    elif offsets is None:
        shape = (input.shape[0],)
    elif form == BAGS:
        shape = (offsets.shape[0] - bool(tables[0].include_last_offset),)
    else:
        shape = ((offsets.shape[0] - 1) // len(tables),)
    return table.new_empty((*shape, len(chosen) * table.shape[1]))


@torch.library.custom_op("rowsparse::lookup_gradient", mutates_args=(), tags=_TAGS)
@internals.without_subclass_hooks
def _gradient(
    head: torch.Tensor,
    table: torch.Tensor,
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    description: str,
    of_weights: bool,
) -> torch.Tensor:
    """Return the gradient of the per-sample weights if `of_weights`, and otherwise the table's."""
    with internals.autograd_inside_an_operator():
        # The forward pass has brought the rows that this reads up to date, and scaled them.
        alias = torch.Tensor.detach(table).requires_grad_(not of_weights)
        if weights is not None:
            weights = weights.detach().requires_grad_(of_weights)
        out = _eager(description, False, alias, input, offsets, weights)
        (g,) = torch.autograd.grad(
            out, weights if weights is not None and of_weights else alias, head
        )
    return g if g.is_sparse else g.contiguous()


@_gradient.register_fake
def _(
    head: Any, table: Any, input: Any, offsets: Any, weights: Any, _: str, of_weights: bool
) -> Any:
    return weights.new_empty(weights.shape) if of_weights else internals.fake_coo_like(table)


@torch.library.custom_op("rowsparse::sum_gradients", mutates_args=(), tags=_TAGS)
@internals.without_subclass_hooks
def _sum(table: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    """Return the sum of a table's gradients. Inductor cannot add sparse tensors by itself."""
    total = sum_of(*parts) if len(parts) > 1 else parts[0].detach()
    if table.requires_grad and store_of(table):
        with internals.autograd_inside_an_operator():
            accumulator_of(table).expect(table, total)
    return total


@_sum.register_fake
def _(table: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    return internals.fake_coo_like(table)


@internals.without_subclass_hooks
def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Keep the inputs, and count this use of the table, as an eager lookup does."""
    *tensors, ctx.description = inputs
    ctx.save_for_backward(*tensors)
    table, ctx.accumulator, ctx.is_sparse = tensors[0], None, True
    if is_special(table):  # The compiler is tracing, and this tensor stands for the parameter.
        ctx.accumulator = vars(table).setdefault("_rowsparse_uses", GradientAccumulator())
        ctx.accumulator.uses.add_node(ctx, table.shape)
    elif table.requires_grad and table.is_leaf:
        ctx.accumulator = add_use(ctx, table)


@internals.without_subclass_hooks
def _backward(ctx: Any, head: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled() and head.requires_grad:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    table, *rest = ctx.saved_tensors
    arguments, of_table = (head, table, *rest, ctx.description), None
    if ctx.needs_input_grad[0]:
        of_table = _with_other_uses(ctx, table, _gradient(*arguments, False))
    of_weights = _gradient(*arguments, True) if ctx.needs_input_grad[3] else None
    return of_table, None, None, of_weights, None


def _with_other_uses(ctx: Any, table: torch.Tensor, g: torch.Tensor) -> torch.Tensor | None:
    """Return what this node passes on: the sum over all uses if it is the last, or else None."""
    if ctx.accumulator is None:  # The table is not a leaf.
        return g.to_dense()
    if is_special(table):  # In a trace, the sum has to be an operator too.
        parts = ctx.accumulator.uses.pool(ctx, [g])
        return _sum(table, list(parts)) if parts else None
    with running_on(backend_for(g, "a gradient")):
        return ctx.accumulator.gradient(ctx, [g])


_lookup.register_autograd(_backward, setup_context=_save)

lookup = torch.ops.rowsparse.lookup.default
UNWATCHED_FUNCTIONS.update(
    getattr(torch.ops.rowsparse, name).default
    for name in ("lookup", "lookup_gradient", "sum_gradients")
)
