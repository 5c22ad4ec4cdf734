"""Brings the row-sparse gradients of a backward pass to a leaf's `.grad`.

A table's gradient stays pending if it can. Otherwise the last node that uses the leaf returns the
sum over all uses, as a COO tensor of distinct sorted rows. A hook on the leaf's own node then adds
that to `.grad`, under a lock and by a single assignment.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from rowsparse.arrays.base import Array
from rowsparse.arrays.sparse import SparseArray
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.torch import internals
from rowsparse.torch.autograd.sparse_arrays import to_torch, values_of
from rowsparse.torch.autograd.user_hooks import Hooks, adapt_hooks
from rowsparse.torch.autograd.uses import Node, Uses
from rowsparse.torch.dense_compat.gradient import (
    SparseGradient,
    as_dense,
    as_table_gradient,
    is_plain_rows,
    replace_parts,
    settle,
)
from rowsparse.torch.dense_compat.hook import ATTRIBUTE, store_gradient, stored_gradient
from rowsparse.torch.table.coo import coo_of, rows_of, sum_of
from rowsparse.torch.table.pending_gradient import GradientPart, as_coo, total_of
from rowsparse.torch.table.store import store_of
from rowsparse.torch.views import current_stream, tensor_of

_NodeGradients: TypeAlias = tuple[torch.Tensor | None, ...]  # what autograd gives a node's hooks


def _nothing() -> None:
    """Stand in for a weak reference that is dead."""


class _Wrapper(NamedTuple):
    """The `DistributedDataParallel` of PyTorch's that reduces a leaf's gradient, if there is one.

    Its reducer reads the gradient in C++, and expects the same layout in every step.
    """

    module: Callable[[], torch.nn.Module | None] = _nothing
    needs_sparse: bool | None = None

    def set_layout(self, leaf: torch.Tensor, g: torch.Tensor) -> None:
        """Replace the leaf's gradient `g` if the wrapper needs the other layout."""
        if self.module() is None:
            return
        if self.needs_sparse is True and not g.is_sparse:
            every_row = torch.arange(len(g), device=g.device)[None]
            leaf.grad = internals.coo_tensor(every_row, g, g.shape)
        elif self.needs_sparse is False and g.is_sparse:
            leaf.grad = g.to_dense()


class _NodeHooks:
    """The hooks on a leaf's own node, which PyTorch shows only to one who has registered a hook.

    Attributes:
        before: Gives the pre-hooks, or None once the node is gone.
        ours: The key of the accumulator's own among them.
        after: Gives the hooks that run after the node, or None if they are not known.
    """

    def __init__(self) -> None:
        self.before: Callable[[], Hooks | None] = _nothing
        self.after: Callable[[], Hooks | None] = _nothing
        self.ours: int | None = None

    def leaf(self) -> torch.Tensor | None:
        """Return the leaf, which only the node holds, as an argument of the accumulator's hook."""
        ours: Any = (self.before() or {}).get(self.ours)  # type: ignore[arg-type]
        return ours and ours.args[0]

    def has_others(self) -> bool:
        """Return whether anyone else has a hook on the node."""
        return len(self.before() or ()) > 1 or bool(self.after())


class GradientAccumulator:
    """Sums the contributions that the uses of one leaf make to its gradient.

    In a backward pass it is called at three points:

    1. Each use adds a part to `left`, if that can stay pending. Otherwise it calls `gradient`, and
       the last such use returns the sum to autograd.
    2. `_store`, a pre-hook of the leaf's own node, adds what arrives there to `.grad`, or leaves
       that to PyTorch.
    3. PyTorch calls the accumulator itself after that node. It makes the parts that were left
       pending, and tidies up what PyTorch has stored. Being that hook, it lives as long as the
       leaf, and is in no copy of it.

    Attributes:
        uses: The nodes that will call `gradient`.
        left: Each part that a use has left, after the number of its pass and that use.
        was_indexed: Whether indexing has made a sparse contribution in this pass.
    """

    def __init__(self, is_first_hook: bool = False) -> None:
        self._is_first_hook = is_first_hook  # An earlier hook would miss what has been left.
        self.uses, self._wrapper, self.was_indexed = Uses(), _Wrapper(), False
        self._lock = threading.RLock()  # for a leaf that has no store
        self._is_for_table = False
        self._node_hooks = _NodeHooks()  # of the leaf's latest node
        self.left: list[tuple[int, weakref.ref[Node], GradientPart]] = []
        # From point 1 to 2: the sum that we made, which needs no copy and no check.
        self._sent: torch.Tensor | None = None
        # From point 2 to 3: whether we have stored it, and the threads in which PyTorch is storing.
        self._has_stored = False
        self._left_to_pytorch: set[int] = set()

    def is_observed(self) -> bool:
        """Return whether anything but a tensor hook would miss a gradient that is left pending."""
        is_wrapped = self._wrapper.module() is not None
        return self.has_hooks_on_node() or is_wrapped or not self._is_first_hook

    def has_hooks_on_node(self) -> bool:
        """Return whether anyone else has a hook on the leaf's own node."""
        return self._node_hooks.has_others()

    def has_hooked_node(self) -> bool:
        """Return whether a node of the leaf lives that we have hooked into, and others may too."""
        return self._node_hooks.before() is not None

    def note_wrapper(self, leaf: torch.Tensor) -> None:
        """Remember the `DistributedDataParallel` whose forward pass is running, if any is."""
        if (module := internals.running_ddp()) is not None and self._wrapper.module() is not module:
            self._wrapper = _Wrapper(
                weakref.ref(module), internals.ddp_expects_sparse(module, leaf)
            )
            self.uses.note_observer()

    def hook_into(self, target: Node, leaf: torch.Tensor, is_hidden: bool = False) -> None:
        """Have `_store` see what arrives at `target`, which is the leaf's own node.

        With `is_hidden`, anyone else who had found that node would have led to an earlier call.
        """
        if (hooks := target.metadata.get(self)) is None:
            hooks, self._is_for_table = _NodeHooks(), store_of(leaf) is not None
            handle = target.register_prehook(partial(self._store, leaf, hooks))
            hooks.before, hooks.ours = handle.hooks_dict_ref, handle.id
            target.metadata[self] = self._node_hooks = hooks
            self.uses.note_observer()
        if not is_hidden and hooks.after() is None:
            with target.register_hook(lambda *_: None) as handle:
                hooks.after = handle.hooks_dict_ref

    def _adapt_hooks(self, leaf: torch.Tensor) -> None:
        """Let the hooks that are about to get a table's sparse gradient return a dense one."""
        with internals.subclass_hooks_off():
            on_tensor: Any = internals.gradient_hooks(leaf)
        if on_tensor:
            adapt_hooks(on_tensor, leaf)
        if len(on_node := self._node_hooks.before() or {}) > 1:
            adapt_hooks(on_node, leaf, self._node_hooks.ours)

    def expect(self, leaf: torch.Tensor, g: torch.Tensor) -> None:
        """Prepare to store the coalesced gradient `g`, which a compiled graph will return."""
        self.expect_any(leaf)
        self._adapt_hooks(leaf)
        self._sent = g

    def expect_any(self, leaf: torch.Tensor) -> None:
        """Hook into the leaf's node, so that `_store` sees the gradient of any use."""
        self.hook_into(torch.autograd.graph.get_gradient_edge(leaf).node, leaf)

    def gradient(self, node: Node, parts: Sequence[Array | torch.Tensor]) -> torch.Tensor | None:
        """Add a node's contributions. Return the sum of all if it is the last, or else None.

        A tensor among them must be a coalesced COO tensor that nothing else holds.
        """
        stream = current_stream()
        if not (pooled := self.uses.pool(node, [(part, stream) for part in parts])):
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
        g = total if isinstance(total, torch.Tensor) else as_gradient(total)
        if self._is_for_table and (leaf := self._node_hooks.leaf()) is not None:
            self._adapt_hooks(leaf)
        if is_plain_rows(g):
            self._sent = g
            if self._is_for_table:
                g.__class__ = SparseGradient  # for the tensor hooks and `autograd.grad`
        return g

    def _store(
        self, leaf: torch.Tensor, hooks: _NodeHooks, incoming: _NodeGradients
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
            is_ours, self._sent = new is self._sent and not internals.gradient_hooks(leaf), None
            if not is_ours:
                settle(new)  # which a tensor hook may have edited through a view
            if store and store.index:
                new = store.receive(leaf, new)
            if others:
                others.discard(threading.get_ident())  # which a failed pass may have left there
            can_take = not others and not hooks.has_others() and _suits(leaf, new)
            if can_take and is_ours and leaf.grad is None:
                store_gradient(leaf, as_table_gradient(new, store) if store else new)
            elif not (can_take and _add(leaf, new, is_ours)):
                if not others and leaf.grad is not None:
                    settle(old := leaf.grad)
                    if is_plain_rows(old) and not internals.coo_count(old):
                        # PyTorch would resize its memory, which only its own allows.
                        replace_parts(old, torch.zeros_like(old))
                if store and type(new) is torch.Tensor and is_plain_rows(new):
                    new.__class__ = SparseGradient  # for the hooks that run after the node
                others.add(threading.get_ident())
                return None
            if store and store.index:
                store.hold_gradient(leaf)
            elif store and not store.stays_watched:
                store.watch_uses(leaf)  # so that a pass with only dense uses comes through here too
        self._has_stored = True
        return (None,)

    def __call__(self, leaf: torch.Tensor) -> None:
        """Finish the leaf's share of a backward pass, at the end of its own node."""
        if len(left := self.left) == 1 and self._node_hooks.before() is None:  # as in most steps
            store = leaf.__dict__[ATTRIBUTE]
            with store.lock, internals.subclass_hooks_off():
                is_due = left and left[0][0] == internals.current_backward_pass()
                if (
                    is_due
                    and not store.gradient_parts
                    and stored_gradient(leaf) is None
                    and not internals.gradient_hooks(leaf)
                    and (not store.index or store.admits_part(leaf, left[0][2]))
                ):
                    store.has_indexed_parts, self.was_indexed = self.was_indexed, False
                    return store.gradient_parts.append(left.pop(0)[2])
        with internals.subclass_hooks_off():
            was_indexed, self.was_indexed = self.was_indexed, False
            if left:
                self._add_what_was_left(leaf, was_indexed)
            has_stored, self._has_stored = self._has_stored, False
            if stored_gradient(leaf) is None:  # There is no gradient, or it is pending.
                return self._left_to_pytorch.discard(threading.get_ident())
            if not has_stored or self._left_to_pytorch or self._wrapper.module():
                self._put_in_order(leaf)
            if was_indexed and type(g := leaf.grad) is SparseGradient:
                g.is_from_indexing = True

    def _add_what_was_left(self, leaf: torch.Tensor, was_indexed: bool) -> None:
        """Take over the parts of the running pass, and drop those of passes that have failed."""
        number, store = internals.current_backward_pass(), store_of(leaf)
        with store.lock if store else self._lock:
            seen = self.left.copy()  # Other threads may be appending.
            self.left[: len(seen)] = [x for x in seen if x[0] != number and x[1]() is not None]
            parts = [part for its_number, _, part in seen if its_number == number]
            if parts and internals.gradient_hooks(leaf):
                raise RuntimeError(
                    "a hook was registered on a table while a backward pass was going through its "
                    "lookups, and has missed a part of the gradient. Register it before that pass"
                )
            if store and (was_indexed or not store.gradient_parts):
                store.has_indexed_parts = was_indexed
            if not parts or (store and store.add_to_gradient(leaf, parts)):
                return
            g = as_coo(total_of(parts))  # Something has changed since they were left.
            if not _add(leaf, g := store.receive(leaf, g) if store else g, True):
                leaf.grad = stored_gradient(leaf) + g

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
        self._wrapper.set_layout(leaf, g)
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
        if old is not None and internals.coo_count(old):
            total = sum_of(old, new)
        elif is_ours:
            total = new
        elif type(new) is SparseGradient and new.is_cpu and new.is_coalesced():
            total = new.clone()  # A hook has seen it, and may keep it.
        else:
            total = sum_of(new)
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
    hooks = internals.hooks_after_accumulation(leaf)
    if (accumulator := next((x for x in hooks if type(x) is GradientAccumulator), None)) is None:
        leaf.register_post_accumulate_grad_hook(accumulator := GradientAccumulator(not hooks))  # type: ignore[no-untyped-call]
    return accumulator


@internals.without_subclass_hooks
def accumulator_of_table(weight: torch.Tensor) -> None:
    """Attach the accumulator before any lookup, so that it can report a dense gradient.

    If someone holds the weight's node of autograd, it also learns of the hooks on that.
    """
    if weight.requires_grad:
        accumulator = accumulator_of(weight)
        if internals.is_eager() and not weight.is_inference():
            with torch.inference_mode(False), torch.enable_grad():
                accumulator.expect_any(weight)


@internals.without_subclass_hooks
def add_use(node: Node, leaf: torch.Tensor) -> GradientAccumulator:
    """Tell the accumulator of `leaf`, which is an input of `node`, of that use, and return it."""
    (accumulator := accumulator_of(leaf)).uses.add_node(node, leaf.shape)
    accumulator.note_wrapper(leaf)
    for target, _ in node.next_functions:
        if getattr(target, "variable", None) is leaf:
            accumulator.hook_into(target, leaf)
    return accumulator


def as_gradient(g: Array) -> torch.Tensor:
    """Return `g` as a dense or COO tensor, which takes over its values without a copy."""
    if isinstance(g, Tracer):  # an `AutogradTracer`, whose module imports this one
        g, values = g.value, g.tensor  # type: ignore[attr-defined]
    else:
        values = tensor_of(values_of(g))
    if not isinstance(g, SparseArray):
        return values
    is_rows = g._pattern.indptr is None
    return coo_of(g._pattern, values, g.shape[0]) if is_rows else to_torch(g, values)
