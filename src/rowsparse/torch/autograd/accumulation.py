"""Brings row-sparse gradients to a leaf's `.grad`, as a COO tensor of distinct sorted rows.

PyTorch adds sparse tensors slowly, in their own precision, and on a GPU by concatenating them. So
the nodes that use a leaf pool their contributions, and the last of them to run returns the sum. A
hook on the leaf's own node then adds that to `.grad`, under a lock and by a single assignment.
"""

import threading
import weakref
from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.arrays.base import Array
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.gpu.conversions import from_numpy
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.torch import internals
from rowsparse.torch.autograd.sparse_arrays import to_torch, values_of
from rowsparse.torch.dense_compat.gradient import (
    SparseGradient,
    as_dense,
    as_table_gradient,
    is_plain_rows,
    replace_parts,
    settle,
)
from rowsparse.torch.table.store import store_of
from rowsparse.torch.views import backend_for, current_stream, tensor_of, view_of

T = TypeVar("T")

Node: TypeAlias = Any  # of autograd's graph; the `ctx` of an autograd function is one
_NodeGradients: TypeAlias = tuple[torch.Tensor | None, ...]  # what autograd gives a node's hooks

# The pattern and height of each gradient that we made on a GPU, by the storage of its ids.
_known_patterns: MutableMapping[torch.UntypedStorage, tuple[Pattern, int]] = WeakIdKeyDictionary()


class GradientAccumulator:
    """Sums the contributions that the uses of one leaf make to its gradient.

    A node that uses the leaf calls `add_use` in its forward pass. In its backward pass, it returns
    the result of `gradient` for the leaf. The accumulator is also the leaf's hook, which PyTorch
    calls after each backward pass. So it lives as long as the leaf, and is in no copy of it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # for a leaf that has no store
        # The shape that each use saw. Autograd has a node for each shape that a table has had.
        self._uses: dict[weakref.ref[Node], torch.Size] = {}
        self._sent: torch.Tensor | None = None  # the last sum that we made, which is coalesced
        self._left_to_pytorch: set[int] = set()  # the threads in which PyTorch is adding to `.grad`
        self._has_stored = False  # whether `_store` has set `.grad` in this pass
        self._has_pooled = False  # whether any pass has had to sum several uses
        self._is_for_table = False
        self.was_indexed = False  # whether indexing has made a sparse contribution in this pass
        self._wrapper: weakref.ref[torch.nn.Module] | None = None  # a `DistributedDataParallel`
        self._wrapper_needs_sparse: bool | None = None

    def note_wrapper(self, leaf: torch.Tensor) -> None:
        """Find out which layout a running `DistributedDataParallel` needs for the gradient."""
        wrapper = internals.running_ddp()
        if wrapper is not None and not (self._wrapper and self._wrapper() is wrapper):
            self._wrapper_needs_sparse = internals.ddp_expects_sparse(wrapper, leaf)
            self._wrapper = weakref.ref(wrapper)

    def add_use(self, node: Node, leaf: torch.Tensor, target: Node | None) -> None:
        """Expect a contribution from `node`, which leads to the leaf's own node `target`.

        Subclass hooks must be off. A tensor that stands for the leaf in a trace has no `target`.
        """
        self._uses[weakref.ref(node, self._uses.pop)] = leaf.shape
        if target is not None and self not in target.metadata:
            self._hook_into(target, leaf)
        if internals.running_ddp():
            self.note_wrapper(leaf)

    def _hook_into(self, target: Node, leaf: torch.Tensor) -> None:
        handle: list[RemovableHandle] = []
        target.metadata[self], self._is_for_table = True, store_of(leaf) is not None
        handle.append(target.register_prehook(partial(self._store, leaf, handle)))

    def expect(self, leaf: torch.Tensor, g: torch.Tensor) -> None:
        """Prepare to store the coalesced gradient `g`, which a compiled graph will return."""
        self.expect_any(leaf)
        self._sent = g

    def expect_any(self, leaf: torch.Tensor) -> None:
        """Hook into the leaf's node, so that `_store` sees the gradient of any use."""
        target: Node = torch.autograd.graph.get_gradient_edge(leaf).node
        if self not in target.metadata:
            self._hook_into(target, leaf)

    def pool(self, node: Node, contributions: Sequence[T]) -> Sequence[T]:
        """Add a node's contributions. Return those of all nodes if it is the last, or else none."""
        if len(self._uses) == 1 and not self._has_pooled:
            return contributions
        # The pool is kept on the nodes, so that it is freed with them if the pass fails.
        key = id(self), internals.current_backward_pass()
        if key not in node.metadata:
            # Under threads, a live node can be missing from the uses, and then stays apart.
            uses = self._uses.copy()
            own_shape = uses.get(weakref.ref(node))
            alike = (use() for use, shape in uses.items() if shape == own_shape)
            nodes = [node, *(x for x in alike if x and x is not node and internals.will_run(x))]
            self._has_pooled |= len(nodes) > 1
            pool: tuple[list[None], list[T]] = [None] * len(nodes), []
            for use in nodes:
                use.metadata[key] = pool
        waiting, pooled = node.metadata.pop(key)
        waiting.pop()
        pooled += contributions
        return [] if waiting else pooled

    def gradient(self, node: Node, parts: Sequence[Array | torch.Tensor]) -> torch.Tensor | None:
        """Add a node's contributions. Return the sum of all if it is the last, or else None.

        A tensor among them must be a coalesced COO tensor that nothing else holds.
        """
        is_alone = len(self._uses) == len(parts) == 1 and not self._has_pooled
        if is_alone and type(parts[0]) is torch.Tensor:
            return self._send(parts[0])
        stream = current_stream()
        if not (pooled := self.pool(node, [(part, stream) for part in parts])):
            return None
        total, its_stream = pooled[0]
        if len(pooled) > 1 or its_stream != stream:
            # Autograd orders CUDA streams only for the gradients that pass through it.
            others = {other for _, other in pooled} - {stream}
            for other in others:
                stream.wait_stream(other)
            total = add_n([rows_of(x) if isinstance(x, torch.Tensor) else x for x, _ in pooled])
            for other in others:  # It may reuse the memory of its part as soon as that is freed.
                other.wait_stream(stream)
        total = total if isinstance(total, torch.Tensor) else as_gradient(total)
        return self._send(total) if is_plain_rows(total) else total

    def _send(self, g: torch.Tensor) -> torch.Tensor:
        if self._is_for_table:
            g.__class__ = SparseGradient  # for the tensor hooks and `autograd.grad`
        self._sent = g
        return g

    def _store(
        self, leaf: torch.Tensor, handle: list[Any], incoming: _NodeGradients
    ) -> _NodeGradients | None:
        """Add a sparse gradient to `.grad` in PyTorch's place, as a pre-hook of the leaf's node.

        Returning None leaves the gradient to PyTorch. That happens if it is dense, if other hooks
        on the node expect it, or if it no longer suits the leaf. It also happens while PyTorch is
        adding to `.grad` in another thread, since PyTorch does not take our lock.
        """
        if (new := incoming[0]) is None:
            return None
        store, others = store_of(leaf), self._left_to_pytorch
        with internals.subclass_hooks_off(), store.lock if store else self._lock:
            is_ours, self._sent = new is self._sent and not internals.has_gradient_hooks(leaf), None
            if not is_ours:
                settle(new)  # which a tensor hook may have edited through a view
            if store and store.index:
                new = store.receive(leaf, new)
            if others:
                others.discard(threading.get_ident())  # which a failed pass may have left there
            can_take = not others and len(handle[0].hooks_dict_ref()) == 1 and _suits(leaf, new)
            if can_take and is_ours and leaf.grad is None:
                leaf.grad = as_table_gradient(new, store) if store else new
            elif not (can_take and _add(leaf, new, is_ours)):
                if not others and leaf.grad is not None:
                    settle(leaf.grad)
                others.add(threading.get_ident())
                return None
            if store and store.index:
                store.hold_gradient(leaf)
            elif store and not store.stays_watched:
                store.watch_uses(leaf)  # so that a pass with only dense uses comes through here too
        self._has_stored = True
        return (None,)

    def __call__(self, leaf: torch.Tensor) -> None:
        """Put `.grad` in order at the end of the leaf's own node, unless `_store` has done so."""
        has_stored, self._has_stored = self._has_stored, False
        if not has_stored or self._left_to_pytorch or self._wrapper:
            with internals.subclass_hooks_off():
                self._put_in_order(leaf)
        if self.was_indexed:
            with internals.subclass_hooks_off():
                self.was_indexed = False
                if type(g := leaf.grad) is SparseGradient:
                    g.is_from_indexing = True

    def _put_in_order(self, leaf: torch.Tensor) -> None:
        """Coalesce what PyTorch has stored, report it if dense, and put it in DDP's layout."""
        store, thread = store_of(leaf), threading.get_ident()
        if (g := leaf.grad) is None:
            return self._left_to_pytorch.discard(thread)
        if thread in self._left_to_pytorch:
            if is_plain_rows(g) and not g.is_coalesced():
                replace_parts(g, sum_of(g))
            self._left_to_pytorch.discard(thread)
        if store:
            store.hold_gradient(leaf)
            could_be_sparse = store.followers or not store.is_indexed_only
            if not g.is_sparse and (could_be_sparse or store.reporter.listeners):
                store.reporter.report_dense_gradient(leaf)
            if store.followers and not store.stays_watched:
                store.watch_uses(leaf)
        # `DistributedDataParallel` expects the same layout in every step.
        if self._wrapper and self._wrapper():
            if self._wrapper_needs_sparse is True and not g.is_sparse:
                every_row = torch.arange(len(g), device=g.device)[None]
                leaf.grad = internals.coo_tensor(every_row, g, g.shape)
            elif self._wrapper_needs_sparse is False and g.is_sparse:
                leaf.grad = g.to_dense()
        if store and not self._left_to_pytorch and is_plain_rows(g := leaf.grad):
            as_table_gradient(g, store)


def _suits(leaf: torch.Tensor, g: torch.Tensor) -> bool:
    """Return whether the leaf has been neither frozen nor converted since the forward pass."""
    return leaf.requires_grad and g.dtype is leaf.dtype and g.get_device() == leaf.get_device()


def _add(leaf: torch.Tensor, new: torch.Tensor, is_ours: bool) -> bool:
    """Add a gradient to `.grad` in place, or return False if PyTorch has to do that.

    With `is_ours`, it is a coalesced COO tensor that nothing else holds, and so need not be copied.
    """
    old, store = leaf.grad, store_of(leaf)
    if type(old) is SparseGradient:
        settle(old)
        if new.layout is torch.strided:  # References to the old one then go on showing the sum.
            leaf.grad = as_dense(old)
    if not is_plain_rows(new):
        return False
    if old is None or is_plain_rows(old):
        has_rows = old is not None and internals.coo_count(old)
        total = (
            sum_of(old, new) if old is not None and has_rows else new if is_ours else sum_of(new)
        )
        if type(old) is SparseGradient:
            replace_parts(old, total)
        else:
            leaf.grad = as_table_gradient(total, store) if store else total
    elif old.layout is torch.strided and not old.requires_grad:
        old.add_(new)
    else:
        return False
    return True


def accumulator_of(leaf: torch.Tensor) -> GradientAccumulator:
    """Return the accumulator of a leaf that requires a gradient. Subclass hooks must be off."""
    for hook in internals.hooks_after_accumulation(leaf):
        if type(hook) is GradientAccumulator:
            return hook
    leaf.register_post_accumulate_grad_hook(accumulator := GradientAccumulator())  # type: ignore[no-untyped-call]
    return accumulator


@internals.without_subclass_hooks
def accumulator_of_table(weight: torch.Tensor) -> None:
    """Attach the accumulator before any lookup, so that it can report a dense gradient."""
    if weight.requires_grad:
        accumulator_of(weight)


@internals.without_subclass_hooks
def add_use(node: Node, leaf: torch.Tensor) -> GradientAccumulator:
    """Tell the accumulator of `leaf`, which is an input of `node`, of that use, and return it."""
    targets = (x for x, _ in node.next_functions if getattr(x, "variable", None) is leaf)
    (accumulator := accumulator_of(leaf)).add_use(node, leaf, next(targets, None))
    return accumulator


def rows_as_gradient(rows: DenseArray, values: DenseArray, height: int) -> torch.Tensor:
    """Return a COO tensor that takes over distinct sorted `rows` and their `values`."""
    if backend() is not CPU:
        return as_gradient(row_sparse(values, Pattern(rows), height))
    ids = torch.from_numpy(rows[None])
    return internals.coo_tensor(ids, from_numpy(values), (height, values.shape[1]))  # type: ignore[arg-type]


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


def known_pattern(ids: torch.Tensor, height: int) -> Pattern | None:
    """Return the pattern for the indices of a gradient on a GPU, if we made it for that height."""
    pattern, its_height = _known_patterns.get(ids.untyped_storage(), (None, None))
    return pattern if pattern and its_height == height and ids.shape == (1, pattern.count) else None


def assert_unchanged(known: Sequence[tuple[torch.Tensor, Pattern]]) -> None:
    """Assert on the GPU that ids still equal their patterns, without waiting for the device."""
    for device in {ids.device for ids, _ in known}:
        pairs = [(ids, tensor_of(x.indices)) for ids, x in known if ids.device == device]
        given, made = zip(*pairs, strict=True)
        same = given[0] == made[0] if len(pairs) == 1 else torch.cat(given, 1) == torch.cat(made)
        internals.assert_on_device(
            same.all(), "a gradient's ids were changed in place; make a new tensor"
        )


def rows_of(g: torch.Tensor) -> RowSparseArray:
    """Return a COO tensor with one sparse dimension as a row-sparse array, with its ids checked.

    The array shares the tensor's values, unless they have to be sorted or summed.
    """
    ids, values = internals.coo_indices(g), view_of(internals.coo_values(g))
    if backend() is not CPU and (pattern := known_pattern(ids, len(g))):
        assert_unchanged([(ids, pattern)])
        return row_sparse(values, pattern, len(g))
    return RowSparseArray(values, view_of(ids[0]), g.shape)


@uncompiled
def sum_of(*gradients: torch.Tensor) -> torch.Tensor:
    """Return the coalesced sum of COO tensors of rows, in memory of its own."""
    with running_on(backend_for(gradients[0], "a gradient")):
        return as_gradient(add_n([rows_of(g) for g in gradients]))
