"""Brings row-sparse gradients to a leaf's `.grad`, as a COO tensor of distinct sorted rows.

PyTorch adds sparse tensors slowly, in their own precision, and on a GPU by piling them up. So all
uses of a leaf hand their share to one gate in front of it, and the gate's hooks also take over the
accumulation across backward passes.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.arrays.base import Array
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import DENSE
from rowsparse.backends import CPU, backend, running_on
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.add_n import add_n
from rowsparse.torch.interop.sparse import to_torch, values_of
from rowsparse.torch.interop.views import tensor_of, view_of

_Contributions = dict[
    int, list[Array]
]  # by backward pass: several can be under way, and one can fail
_made_here: Any = WeakIdKeyDictionary()  # by the storage of their ids: gradients' patterns
_current_pass = torch._C._current_graph_task_id


class GradientAccumulator:
    """A node that uses the leaf takes `token` in its place, and keeps the gate alive."""

    def __init__(self, leaf: torch.Tensor):
        self.fits = leaf.shape, leaf.dtype, leaf.device, backend()
        self._contributions: _Contributions = {}
        self.token = _Sum.apply(leaf, self._contributions)  # type: ignore[no-untyped-call]
        accumulate_grad = self.token.grad_fn.next_functions[0][0]
        if "rowsparse" not in accumulate_grad.metadata:
            accumulate_grad.metadata["rowsparse"] = True
            accumulate_grad.register_prehook(partial(_accumulate, leaf, backend()))
            accumulate_grad.register_hook(partial(_mark_coalesced, leaf))

    def add(self, g: Array) -> None:
        if g is not None:
            self._contributions.setdefault(_current_pass(), []).append(g)


_accumulators: weakref.WeakValueDictionary[int, GradientAccumulator] = weakref.WeakValueDictionary()


def accumulator_of(leaf: torch.Tensor) -> GradientAccumulator:
    accumulator = _accumulators.get(
        id(leaf)
    )  # a gate keeps its leaf alive, so the id is still that one's
    if accumulator is None or accumulator.fits != (leaf.shape, leaf.dtype, leaf.device, backend()):
        accumulator = _accumulators[id(leaf)] = GradientAccumulator(leaf)
    return accumulator


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, contributions: _Contributions) -> torch.Tensor:
        ctx.contributions, ctx.backend = contributions, backend()
        ctx.set_materialize_grads(False)
        return leaf.new_empty(0)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, _: None) -> tuple[Any, ...]:
        contributions = ctx.contributions.pop(_current_pass(), None)
        if not contributions:
            return None, None
        with running_on(ctx.backend):
            return as_gradient(
                add_n(contributions) if len(contributions) > 1 else contributions[0]
            ), None


def as_gradient(g: Array) -> torch.Tensor:
    """A dense or COO tensor that takes over the values of `g`."""
    g, values = (g.value, g.tensor) if isinstance(g, Tracer) else (g, tensor_of(values_of(g)))  # type: ignore[attr-defined]
    if type_of(g).stype == DENSE:
        return values
    result = to_torch(g, values)
    if backend() is not CPU:
        _made_here[result._indices().untyped_storage()] = g._pattern, g.shape[0]
    return result


def rows_of(g: torch.Tensor) -> RowSparseArray:
    """A COO tensor of rows as a checked array. It shares the values unless they need sorting."""
    ids, values = g._indices(), view_of(g._values())
    if backend() is not CPU:  # checking the ids would be a wait
        pattern, height = _made_here.get(ids.untyped_storage(), (None, None))
        if pattern and (pattern.count, height) == (len(values), len(g)):
            same = (ids[0] == tensor_of(pattern.indices)).all()
            torch._assert_async(same, "a gradient's ids were changed in place; make a new tensor")
            return row_sparse(values, pattern, len(g))
    return RowSparseArray(values, view_of(ids[0]), g.shape)


def _is_rows(g: torch.Tensor | None) -> bool:
    return g is not None and g.is_sparse and g.sparse_dim() == 1 and not g.requires_grad


def _accumulate(leaf: torch.Tensor, device: Any, incoming: tuple[Any, ...]) -> Any:
    """Give PyTorch the sum of the old gradient and the new one, in place of both."""
    (new,), old = incoming, leaf.grad
    if _is_rows(new) and _is_rows(old) and not old._nnz():  # type: ignore[union-attr]
        old = leaf.grad = None
    if not _is_rows(new) or (new.is_coalesced() if old is None else not _is_rows(old)):
        return None
    with running_on(device):
        total = as_gradient(add_n([rows_of(g) for g in (old, new) if g is not None]))
    leaf.grad = None
    return (total,)


def _mark_coalesced(leaf: torch.Tensor, _: Any, incoming: tuple[Any, ...]) -> None:
    """PyTorch drops the flag when it stores a gradient."""
    (new,), g = incoming, leaf.grad
    if _is_rows(new) and _is_rows(g) and g._indices().data_ptr() == new._indices().data_ptr():  # type: ignore[union-attr]
        g._coalesced_(new.is_coalesced())  # type: ignore[union-attr]
