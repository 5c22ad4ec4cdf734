"""Lets a user's hooks treat a table's sparse gradient as a dense one.

Autograd demands that a hook return the layout that it was given. So each hook is wrapped, and a
dense result becomes a COO tensor again.
"""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.gradient import SparseGradient, current, report_growth, settle
from rowsparse.torch.table.store import Store, store_of

Hooks = MutableMapping[int, Callable[..., Any]]  # by the ids of their handles, as PyTorch has them


class _Adapted:
    """A hook on a tensor, or a pre-hook on its node, which is given a tuple of one gradient."""

    def __init__(self, hook: Callable[..., Any], store: Store):
        functools.update_wrapper(self, hook)
        self._hook, self._store = hook, store.reference

    @uncompiled
    def __call__(self, given: Any) -> Any:
        g = given[0] if isinstance(given, tuple) else given
        if type(g) is torch.Tensor and g.is_sparse and g.sparse_dim() == 1:
            g.__class__ = SparseGradient
        with internals.subclass_hooks_on():  # They are off throughout `autograd.grad` of a table.
            result = self._hook(given)
        if type(g) is not SparseGradient or (result is None and g._shared is None):
            return result
        with internals.subclass_hooks_off():
            settle(g)
            if isinstance(result, tuple) and len(result) == 1:
                return (self._like(g, result[0]),)
            return self._like(g, result)

    def _like(self, g: torch.Tensor, result: Any) -> Any:
        """Return a hook's result as a COO tensor of its nonzero rows, and of those that `g` has."""
        if not isinstance(result, torch.Tensor):
            return result
        result = settle(current(result))
        if result.layout is not torch.strided or result.shape != g.shape:
            return result
        kept = result.detach().unsqueeze(-1).flatten(1).any(1).bool()
        kept[internals.coo_indices(g)[0]] = True
        ids = kept.nonzero()[:, 0]
        rows = internals.coo_tensor(ids[None], result[ids], g.shape)
        report_growth(rows, internals.coo_count(g), self._store())
        rows.__class__ = SparseGradient
        return rows


def adapt_hooks(hooks: Hooks, leaf: torch.Tensor, except_for: int | None = None) -> None:
    """Wrap those hooks on a table's gradient that are not wrapped yet."""
    for key, hook in list(hooks.items()):
        if key != except_for and type(hook) is not _Adapted and (store := store_of(leaf)):
            hooks[key] = _Adapted(hook, store)
