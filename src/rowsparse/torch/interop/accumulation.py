"""Brings row-sparse gradients to a leaf's `.grad`, as a COO tensor of distinct sorted rows.

PyTorch adds sparse tensors slowly, in their own precision, and on a GPU by concatenating them. So
the nodes that use a leaf pool their contributions, and the last of them to run returns the sum.
Hooks take over the accumulation across backward passes too.
"""

import weakref
from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeGuard, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.arrays.base import Array
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, backend, running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.torch import internals
from rowsparse.torch.interop.sparse import to_torch, values_of
from rowsparse.torch.views import backend_for, current_stream, tensor_of, view_of
from rowsparse.torch.warning import warn

T = TypeVar("T")

Node: TypeAlias = Any  # of autograd's graph; the `ctx` of an autograd function is one
_NodeGradients: TypeAlias = tuple[torch.Tensor | None, ...]  # what autograd gives a node's hooks

# The pattern and height of each gradient that we made on a GPU, by the storage of its ids.
_known_patterns: MutableMapping[torch.UntypedStorage, tuple[Pattern, int]] = WeakIdKeyDictionary()


class GradientAccumulator:
    """Sums the contributions that the uses of one leaf make to its gradient in a backward pass.

    A node that uses the leaf calls `add_use` in its forward pass. In its backward pass, it returns
    the result of `gradient` for the leaf. The accumulator is also the leaf's hook, which PyTorch
    calls when it has stored a gradient. So it lives as long as the leaf, and is in no copy of it.
    """

    def __init__(self) -> None:
        self._uses: set[weakref.ref[Node]] = set()
        self._sent_ids: torch.Tensor | None = None  # of the gradient that is on its way to `.grad`
        self.warns_if_dense = False  # as it does, once, for the parameter of a table
        self._wrapper: weakref.ref[torch.nn.Module] | None = None  # a `DistributedDataParallel`
        self._wrapper_needs_sparse: bool | None = None

    def note_wrapper(self, leaf: torch.Tensor) -> None:
        """Find out which layout a running `DistributedDataParallel` needs for the gradient."""
        wrapper = internals.running_ddp()
        if wrapper is not None and not (self._wrapper and self._wrapper() is wrapper):
            self._wrapper_needs_sparse = internals.ddp_expects_sparse(wrapper, leaf)
            self._wrapper = weakref.ref(wrapper)

    def expect(self, leaf: torch.Tensor, g: torch.Tensor) -> None:
        """See to the storing of the coalesced gradient `g`, which a compiled graph returns."""
        self._sent_ids = internals.coo_indices(g).detach()
        if leaf.grad is not None:
            _add_before_storing(torch.autograd.graph.get_gradient_edge(leaf).node, leaf)

    @internals.without_subclass_hooks
    def store(self, leaf: torch.Tensor, g: torch.Tensor) -> None:
        """Add the coalesced gradient `g` to `.grad` by a backward pass of its own."""
        self._sent_ids = internals.coo_indices(g).detach()
        with torch.enable_grad():
            edge = torch.autograd.graph.get_gradient_edge(leaf)
        _add_before_storing(edge.node, leaf)
        torch.autograd.backward(leaf, g)

    def add_use(self, node: Node, leaf: torch.Tensor) -> None:
        """Expect a contribution from `node` in any backward pass that reaches it."""
        self._uses.add(weakref.ref(node, self._uses.discard))
        self.note_wrapper(leaf)

    def has_one_use(self) -> bool:
        """Return whether only one node is alive, which may then call `hand_over` by itself."""
        return len(self._uses) == 1

    def pool(self, node: Node, contributions: Sequence[T]) -> Sequence[T]:
        """Add a node's contributions. Return those of all nodes if it is the last, or else none."""
        if self.has_one_use():
            return contributions
        # The pool is kept on the nodes, so that it is freed with them if the pass fails.
        key = id(self), internals.current_backward_pass()
        if key not in node.metadata:
            alive = (use for reference in self._uses.copy() if (use := reference()))
            nodes = [use for use in alive if use is node or internals.will_run(use)]
            pool: tuple[list[None], list[T]] = [None] * len(nodes), []
            for use in nodes:
                use.metadata[key] = pool
        waiting, pooled = node.metadata.pop(key)
        waiting.pop()
        pooled += contributions
        return [] if waiting else pooled

    def gradient(
        self, node: Node, leaf: torch.Tensor, contributions: Sequence[Array]
    ) -> torch.Tensor | None:
        """Add a node's contributions. Return the sum of all if it is the last, or else None."""
        stream = current_stream()
        pooled = self.pool(node, [(part, stream) for part in contributions])
        if not pooled:
            return None
        parts, streams = zip(*pooled, strict=True)
        # Autograd orders CUDA streams only for the gradients that pass through it.
        others = set(streams) - {stream}
        for other in others:
            stream.wait_stream(other)
        total = as_gradient(add_n(parts) if len(parts) > 1 or others else parts[0])
        for other in others:  # It may reuse the memory of its part as soon as that is freed.
            other.wait_stream(stream)
        if not _is_plain_rows(total):
            return total
        return self.hand_over(node, leaf, total, internals.coo_indices(total).detach())

    @internals.without_subclass_hooks
    def hand_over(
        self, node: Node, leaf: torch.Tensor, g: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """Return the coalesced gradient `g`, whose indices are `ids`, and see to its storing."""
        self._sent_ids = ids
        if leaf.grad is not None:
            for target, _ in node.next_functions:
                if getattr(target, "variable", None) is leaf:
                    _add_before_storing(target, leaf)
        return g

    @internals.without_subclass_hooks
    def __call__(self, leaf: torch.Tensor) -> None:
        """Put a gradient that PyTorch has just stored in order. It drops the coalesced flag."""
        ids, self._sent_ids, g = self._sent_ids, None, leaf.grad
        if ids is not None and _is_plain_rows(g):
            if internals.coo_indices(g).data_ptr() == ids.data_ptr():
                internals.set_coalesced(g, True)
            elif not g.is_coalesced():  # PyTorch has added another sparse gradient to ours.
                leaf.grad = sum_of(g)
        elif g is not None and not g.is_sparse and self.warns_if_dense:
            self.warns_if_dense = False
            warn(
                f"the gradient of a table of shape {tuple(leaf.shape)} is dense, so its step costs "
                "at least as much as in plain PyTorch. The weight is used outside its module, as "
                "by a tied output layer or a penalty on the whole table. In place of such a "
                "penalty, use the optimizer's weight_decay; in place of weight[ids], look ids up"
            )
        # `DistributedDataParallel` has settled on one layout, whatever uses a step makes.
        if self._wrapper and self._wrapper() and (g := leaf.grad) is not None:
            if self._wrapper_needs_sparse is True and not g.is_sparse:
                every_row = torch.arange(len(g), device=g.device)[None]
                leaf.grad = torch.sparse_coo_tensor(
                    every_row, g, g.shape, is_coalesced=True, check_invariants=False
                )
            elif self._wrapper_needs_sparse is False and g.is_sparse:
                leaf.grad = g.to_dense()


def accumulator_of(leaf: torch.Tensor) -> GradientAccumulator:
    """Return the accumulator of a leaf that requires a gradient."""
    for hook in internals.hooks_after_accumulation(leaf):
        if type(hook) is GradientAccumulator:
            return hook
    leaf.register_post_accumulate_grad_hook(accumulator := GradientAccumulator())  # type: ignore[no-untyped-call]
    return accumulator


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


@uncompiled
def sum_of(*gradients: torch.Tensor) -> torch.Tensor:
    """Return the coalesced sum of COO tensors of rows, in memory of its own."""
    with running_on(backend_for(gradients[0], "a gradient")):
        return as_gradient(add_n([rows_of(g) for g in gradients]))


def _add_before_storing(node: Node, leaf: torch.Tensor) -> None:
    """Hook `_add_to_old_gradient` into the node that stores the leaf's gradient, only once."""
    if "rowsparse" not in node.metadata:
        node.metadata["rowsparse"] = True
        node.register_prehook(partial(_add_to_old_gradient, leaf))


@internals.without_subclass_hooks
def _add_to_old_gradient(leaf: torch.Tensor, incoming: _NodeGradients) -> _NodeGradients | None:
    """Give PyTorch the sum of the old gradient and the new one, in place of both."""
    (new,), old = incoming, leaf.grad
    if not (_is_plain_rows(new) and _is_plain_rows(old)):
        return None
    if internals.coo_count(old):
        new = sum_of(old, new)
        accumulator_of(leaf)._sent_ids = internals.coo_indices(new).detach()
    leaf.grad = None
    return (new,)
