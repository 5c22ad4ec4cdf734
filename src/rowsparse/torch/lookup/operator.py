"""A lookup as a custom operator, which is how `torch.compile` and `torch.fx` see it.

The operator takes one parameter and a description, and runs the same code as an eager call. It
keeps nothing between its passes: the operator for its gradient sorts the ids again.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from rowsparse.backends import running_on
from rowsparse.engine.tensor_support import uncompiled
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
from rowsparse.torch.lookup.unread import unread_lookup
from rowsparse.torch.table.coo import sum_of
from rowsparse.torch.table.pending_gradient import Summed, as_coo
from rowsparse.torch.table.store import is_special, store_for, store_of
from rowsparse.torch.views import backend_for, source_of, tensor_of

_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe  # A lookup waits for the device.
_LIBRARY: Any = torch.library.Library("rowsparse", "FRAGMENT")  # type: ignore[no-untyped-call]


def _operator(name: str, is_differentiable: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `torch.library.custom_op`, whose checks cost more than a lookup."""

    def define(kernel: Callable[..., Any]) -> Any:
        _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()), tags=_TAGS)
        plain = uncompiled(internals.without_subclass_hooks(kernel))
        _LIBRARY.impl(name, plain, "CompositeExplicitAutograd")
        if not is_differentiable:
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        internals.let_through_traps(_LIBRARY, name)
        UNWATCHED_FUNCTIONS.add(operator := getattr(torch.ops.rowsparse, name).default)
        return operator

    return define


def calls_for(description: Description) -> list[tuple[int, str, tuple[int, ...]]]:
    """Return the parameter's number, the description and the tables' places for each call."""
    form, tables, *_ = description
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
    form, tables, chosen = parsed(description)[:3]
    changes: dict[str, Any] = {"source": 0} if renormalizes else {"source": 0, "max_norm": None}
    return describe(form, [table._replace(**changes) for table in tables], chosen)


@_operator("lookup", is_differentiable=True)
def lookup(
    table: torch.Tensor,
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    description: str,
) -> torch.Tensor:
    text, store = _for_one_parameter(description, True), store_for(table)
    with torch.no_grad(), internals.keeping_version(table):
        out = run_lookup(text, (), [table], (input, offsets, weights))[0][0]
    if store and internals.running_ddp() is not None and table.requires_grad:
        accumulator_of(table).note_wrapper(table)
    return out


@torch.library.register_fake(lookup)  # type: ignore[untyped-decorator]
def _(table: torch.Tensor, input: torch.Tensor, offsets: Any, _: Any, description: str) -> Any:
    form, tables, chosen = parsed(description)[:3]
    if form == ROWS:
        shape = tuple(input.shape)
    elif offsets is None:
        shape = (input.shape[0],)
    elif form == BAGS:
        shape = (offsets.shape[0] - bool(tables[0].include_last_offset),)
    else:
        shape = ((offsets.shape[0] - 1) // len(tables),)
    return table.new_empty((*shape, len(chosen) * table.shape[1]))


@_operator("lookup_gradient")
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
    with running_on(backend_for(table, "weight")):
        sorted_ids = unread_lookup(
            _for_one_parameter(description, False), table, input, offsets, weights
        )
        source = source_of(head := head.to_dense().contiguous())
        # These two cases read rows, which the forward pass has brought up to date and scaled.
        if weights is not None and of_weights:
            g = sorted_ids.weights_gradient(source, source_of(table), weights.numel())
            return tensor_of(g).view(weights.shape)
        if sorted_ids.pooling.mode == "max":
            sorted_ids.forward(source_of(table), True, head.shape)
        return _expected(table, as_coo(Summed.of(sorted_ids.gradient(source)[0])))


def _expected(table: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    """Return `g`, which the table's accumulator may store without a copy if it arrives there."""
    if table.requires_grad and store_of(table):
        with internals.autograd_inside_an_operator():
            accumulator_of(table).expect(table, g)
    return g


@torch.library.register_fake(_gradient)  # type: ignore[untyped-decorator]
def _(
    head: Any, table: Any, input: Any, offsets: Any, weights: Any, _: str, of_weights: bool
) -> Any:
    return weights.new_empty(weights.shape) if of_weights else internals.fake_coo_like(table)


@_operator("sum_gradients")
def _sum(table: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    """Return the sum of a table's gradients. Inductor cannot add sparse tensors by itself."""
    return _expected(table, sum_of(*parts))


@torch.library.register_fake(_sum)  # type: ignore[untyped-decorator]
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
        return _sum(table, list(parts)) if len(parts) > 1 else next(iter(parts), None)
    with running_on(backend_for(g, "a gradient")):
        return ctx.accumulator.gradient(ctx, [g])


torch.library.register_autograd(lookup, _backward, setup_context=_save, lib=_LIBRARY)
