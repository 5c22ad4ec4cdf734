"""A lookup as a custom operator, which is how `torch.compile` and `torch.fx` see it.

The operator runs the same code as an eager call. A graph can hold only tensors and constants, so
the module's options travel as a JSON *description*, from which that code is set up again.
"""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from rowsparse.backends import running_on
from rowsparse.torch import internals
from rowsparse.torch.interop.accumulation import (
    GradientAccumulator,
    accumulator_of,
    rows_of,
    sum_of,
)
from rowsparse.torch.nn import plain
from rowsparse.torch.nn.lookup import NO_SECOND_DERIVATIVE
from rowsparse.torch.table.hook import UNWATCHED_FUNCTIONS
from rowsparse.torch.table.state import own_state, state_of
from rowsparse.torch.views import backend_for

# An eager lookup, which takes the table, the input, the offsets and the per-sample weights.
EagerLookup: TypeAlias = Callable[[torch.Tensor, torch.Tensor, Any, Any], torch.Tensor]

# For each kind of module, the function that takes its options and returns its eager lookup.
BUILDERS: dict[str, Callable[..., EagerLookup]] = {}
_TAGS = [torch.Tag.cudagraph_unsafe]  # A lookup waits for the device.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe(kind: str, **options: Any) -> str:
    """Return the description of a module of that kind, with these options."""
    return json.dumps([kind, options], default=lambda number: number.item())


@lru_cache(maxsize=1024)
def _eager(description: str, renormalizes: bool) -> EagerLookup:
    kind, options = json.loads(description)
    return BUILDERS[kind](**options if renormalizes else {**options, "max_norm": None})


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
        out = _eager(description, True)(table, input, offsets, weights)
    if table.requires_grad and state_of(table):
        accumulator_of(table).note_wrapper(table)
    return out


@_lookup.register_fake
def _(table: torch.Tensor, input: torch.Tensor, offsets: Any, _: Any, description: str) -> Any:
    (kind, options), width = json.loads(description), table.shape[1]
    if kind == "Embedding":
        return table.new_empty((*input.shape, width))
    bags = input.shape[0] if offsets is None else offsets.shape[0]
    if kind == "EmbeddingBag":
        has_end = offsets is not None and options["include_last_offset"]
        return table.new_empty((bags - 1 if has_end else bags, width))
    examples = bags if offsets is None else (bags - 1) // len(options["names"])
    return table.new_empty((examples, options["count"] * width))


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
    """Return the gradient of the weights or of the table, by differentiating an eager lookup."""
    with internals.autograd_inside_an_operator():
        alias = torch.Tensor.detach(table).requires_grad_(not of_weights)
        own_state(alias)  # The forward pass has brought the rows that it reads up to date.
        if weights is not None:
            weights = weights.detach().requires_grad_(of_weights)
        out = _eager(description, False)(alias, input, offsets, weights)
        (g,) = torch.autograd.grad(
            out, weights if weights is not None and of_weights else alias, head
        )
    return g if g.is_sparse else g.contiguous()


@_gradient.register_fake
def _(
    head: Any, table: Any, input: Any, offsets: Any, weights: Any, _: str, of_weights: bool
) -> Any:
    return weights.new_empty(weights.shape) if of_weights else _fake_gradient(table, [])


@torch.library.custom_op("rowsparse::sum_gradients", mutates_args=(), tags=_TAGS)
@internals.without_subclass_hooks
def _sum(table: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    """Return the sum of a table's gradients. Inductor cannot add sparse tensors by itself."""
    total = sum_of(*parts) if len(parts) > 1 else parts[0].detach()
    if table.requires_grad and state_of(table):
        with internals.autograd_inside_an_operator():
            accumulator_of(table).expect(table, total)
    return total


@_sum.register_fake
def _fake_gradient(table: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    ids, values = table.new_empty((1, 0), dtype=torch.int64), table.new_empty((0, table.shape[1]))
    fake = torch.sparse_coo_tensor(ids, values, table.shape, check_invariants=False)
    # Inductor compares a node's new result with its old one by offset and then by storage, which a
    # sparse tensor lacks. An offset that equals nothing ends that comparison in time.
    vars(fake)["storage_offset"] = lambda: math.nan
    if torch.__version__ < "2.12":  # which also asks for the storage to rule out aliases
        vars(fake)["untyped_storage"] = values.untyped_storage
    return fake


@internals.without_subclass_hooks
def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    *tensors, ctx.description = inputs
    ctx.save_for_backward(*tensors)
    ctx.accumulator = None
    if plain.is_special(table := inputs[0]):  # It stands for the parameter in a trace.
        ctx.accumulator = vars(table).setdefault("_rowsparse_uses", GradientAccumulator())
    elif table.requires_grad and table.is_leaf:
        ctx.accumulator = accumulator_of(table)
    if ctx.accumulator:
        ctx.accumulator.add_use(ctx, table)


@internals.without_subclass_hooks
def _backward(ctx: Any, head: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled() and head.requires_grad:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    table, *rest = ctx.saved_tensors
    arguments, of_table = (head, table, *rest, ctx.description), None
    if ctx.needs_input_grad[0]:
        g = _gradient(*arguments, False)
        if ctx.accumulator is None:
            of_table = g.to_dense()
        elif plain.is_special(table):  # The compiler is tracing this pass.
            parts = ctx.accumulator.pool(ctx, [g])
            of_table = _sum(table, list(parts)) if parts else None
        else:
            with running_on(backend_for(g, "a gradient")):
                of_table = ctx.accumulator.gradient(ctx, table, [rows_of(g)])
    of_weights = _gradient(*arguments, True) if ctx.needs_input_grad[3] else None
    return of_table, None, None, of_weights, None


_lookup.register_autograd(_backward, setup_context=_save)

lookup = torch.ops.rowsparse.lookup.default
UNWATCHED_FUNCTIONS.update(
    getattr(torch.ops.rowsparse, name).default
    for name in ("lookup", "lookup_gradient", "sum_gradients")
)
