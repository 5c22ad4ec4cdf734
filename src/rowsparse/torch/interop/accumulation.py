"""Brings row-sparse gradients to a leaf's `.grad`, as a COO tensor of distinct sorted rows.

PyTorch adds sparse tensors slowly, in their own precision, and on a GPU by concatenating them. So
every use of a leaf hands its contribution to one gradient accumulator in front of the leaf. Hooks
on PyTorch's `AccumulateGrad` node also take over the accumulation across backward passes.
"""

import weakref
from collections.abc import MutableMapping
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeGuard

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.arrays.base import Array
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.torch import internals
from rowsparse.torch.interop.function_context import FunctionContext
from rowsparse.torch.interop.sparse import to_torch, values_of
from rowsparse.torch.table.state import state_of
from rowsparse.torch.views import tensor_of, view_of

# Contributions are kept by backward pass, since several can be under way and one can fail.
_Contributions: TypeAlias = dict[int, list[Array]]
_NodeGradients: TypeAlias = tuple[torch.Tensor | None, ...]  # what autograd gives a node's hooks
_KEY = "rowsparse accumulator"  # in the metadata of an `AccumulateGrad` node

# The pattern and height of each gradient that we made on a GPU, by the storage of its ids.
_known_patterns: MutableMapping[torch.UntypedStorage, tuple[Pattern, int]] = WeakIdKeyDictionary()


class GradientAccumulator:
    """Sums the contributions that the uses of one leaf make to its gradient in a backward pass.

    A node that uses the leaf takes `token` as its input in place of the leaf, and must keep the
    accumulator alive. Its backward pass calls `add` and returns None for the token. Autograd runs
    the token's node after all such nodes, and that one passes the sum on to the leaf.
    """

    def __init__(self, leaf: torch.Tensor):
        self.made_for = _made_for(leaf)
        self._contributions: _Contributions = {}
        self.token = _SumContributions.apply(leaf, self._contributions)  # type: ignore[no-untyped-call]
        accumulate_grad = self.token.grad_fn.next_functions[0][0]
        if "rowsparse" not in accumulate_grad.metadata:
            accumulate_grad.metadata["rowsparse"] = True
            accumulate_grad.register_prehook(partial(_add_to_old_gradient, leaf, backend()))
            accumulate_grad.register_hook(partial(_mark_coalesced, leaf))

    def add(self, g: Array | None) -> None:
        """Add a contribution to the gradient of the current backward pass. None stands for zero."""
        if g is not None:
            self._contributions.setdefault(internals.current_backward_pass(), []).append(g)


def accumulator_of(leaf: torch.Tensor) -> GradientAccumulator:
    """Return the accumulator of `leaf`. A change of shape, type, device or backend renews it.

    A table's parameter refers to its own. For any other leaf, its `AccumulateGrad` node does.
    """
    table = state_of(leaf)
    node: Any = None if table else torch.autograd.graph.get_gradient_edge(leaf).node
    found = table.accumulator() if table else node.metadata.get(_KEY, type(None))()
    if isinstance(found, GradientAccumulator) and found.made_for == _made_for(leaf):
        return found
    accumulator = GradientAccumulator(leaf)
    if table:
        table.accumulator = weakref.ref(accumulator)
    else:
        node.metadata[_KEY] = weakref.ref(accumulator)
    return accumulator


def _made_for(leaf: torch.Tensor) -> tuple[object, ...]:
    """Return what an accumulator depends on. Its leaf stays alive, so the `id` is not reused."""
    return id(leaf), leaf.shape, leaf.dtype, leaf.device, backend()


class _SumContext(FunctionContext, Protocol):
    """What `_SumContributions` keeps for its backward pass."""

    contributions: _Contributions
    backend: CurrentBackend


class _SumContributions(torch.autograd.Function):
    """The node between a leaf and its token, whose gradient is the sum of the contributions."""

    @staticmethod
    def forward(
        ctx: _SumContext, leaf: torch.Tensor, contributions: _Contributions
    ) -> torch.Tensor:
        ctx.contributions, ctx.backend = contributions, backend()
        ctx.set_materialize_grads(False)
        return leaf.new_empty(0)

    @staticmethod
    @uncompiled
    def backward(ctx: _SumContext, _: None) -> tuple[torch.Tensor | None, None]:
        contributions = ctx.contributions.pop(internals.current_backward_pass(), None)
        if not contributions:
            return None, None
        with running_on(ctx.backend):
            total = add_n(contributions) if len(contributions) > 1 else contributions[0]
            return as_gradient(total), None


def as_gradient(g: Array) -> torch.Tensor:
    """Return `g` as a dense or COO tensor, which takes over its values without a copy."""
    if isinstance(g, Tracer):  # an `AutogradTracer`, whose module imports this one
        g, values = g.value, g.tensor  # type: ignore[attr-defined]
    else:
        values = tensor_of(values_of(g))
    if not isinstance(g, SparseArray):
        return values
    result = to_torch(g, values)
    if backend() is not CPU:
        _known_patterns[internals.coo_indices(result).untyped_storage()] = g._pattern, g.shape[0]
    return result


def rows_of(g: torch.Tensor) -> RowSparseArray:
    """Return a COO tensor with one sparse dimension as a row-sparse array, with its ids checked.

    The array shares the tensor's values, unless they have to be sorted or summed.
    """
    ids, values = internals.coo_indices(g), view_of(internals.coo_values(g))
    # The usual check would wait for the GPU. Ids that we made are compared asynchronously instead.
    if backend() is not CPU:
        pattern, height = _known_patterns.get(ids.untyped_storage(), (None, None))
        if pattern and (pattern.count, height) == (len(values), len(g)):
            same = (ids[0] == tensor_of(pattern.indices)).all()
            internals.assert_on_device(
                same, "a gradient's ids were changed in place; make a new tensor"
            )
            return row_sparse(values, pattern, len(g))
    return RowSparseArray(values, view_of(ids[0]), g.shape)


def _is_plain_rows(g: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    """Return whether `g` is a COO tensor of rows that autograd does not follow."""
    return g is not None and g.is_sparse and g.sparse_dim() == 1 and not g.requires_grad


def _add_to_old_gradient(
    leaf: torch.Tensor, device: CurrentBackend, incoming: _NodeGradients
) -> _NodeGradients | None:
    """Give PyTorch the sum of the old gradient and the new one, in place of both."""
    (new,), old = incoming, leaf.grad
    if _is_plain_rows(new) and _is_plain_rows(old) and not internals.coo_count(old):
        old = leaf.grad = None
    if not _is_plain_rows(new) or (new.is_coalesced() if old is None else not _is_plain_rows(old)):
        return None
    with running_on(device):
        total = as_gradient(add_n([rows_of(g) for g in (old, new) if g is not None]))
    leaf.grad = None
    return (total,)


def _mark_coalesced(leaf: torch.Tensor, _: _NodeGradients, incoming: _NodeGradients) -> None:
    """Restore the coalesced flag, which PyTorch drops when it stores a gradient in `.grad`."""
    (new,), stored = incoming, leaf.grad
    if (
        _is_plain_rows(new)
        and _is_plain_rows(stored)
        and internals.coo_indices(stored).data_ptr() == internals.coo_indices(new).data_ptr()
    ):
        internals.set_coalesced(stored, new.is_coalesced())
