"""Runs `weight[ids]`, `F.embedding` and their like as our own lookups, under our optimizers.

Whether the gradient may be sparse is known only in the backward pass, so the lookup's node is told
how to give a dense one. Whatever our lookup refuses is left to PyTorch, which has the errors.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F

from rowsparse.backends import running_on
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.diagnosis.warning import users_line
from rowsparse.torch.lookup import node
from rowsparse.torch.lookup.description import BAGS, ROWS, Table, describe, parsed
from rowsparse.torch.lookup.run import run_lookup
from rowsparse.torch.lookup.targets import Targets, takes_sparse_indexing
from rowsparse.torch.lookup.unread import unread_lookup
from rowsparse.torch.table.store import Store, store_of
from rowsparse.torch.views import FLOAT_TYPES, backend_for

_Rows: TypeAlias = torch.Tensor | None  # None if the read has to keep its dense gradient

_PLAIN = describe(ROWS, [Table()])


def read_sparsely(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> _Rows:
    """Return the result of an eager call that autograd records, or None to leave it to PyTorch."""
    read = _READS.get(function)
    return read(*args, **options) if read else None


@lru_cache(maxsize=1024)
def _description(mode: str | None, padding: Any, has_end: bool) -> str:
    return describe(BAGS if mode else ROWS, [Table(mode, padding, include_last_offset=has_end)])


# These have the signatures of PyTorch's functions. Any other option leaves the call to PyTorch.


def _rows(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
    **others: Any,
) -> _Rows:
    if max_norm is not None or scale_grad_by_freq or sparse or others:
        return None
    if padding_idx is not None and not isinstance(padding_idx, int | np.integer):
        return None
    return _look_up(_embedded, _description(None, padding_idx, False), weight, input)


def _raw_rows(weight: Any, indices: Any, padding_idx: Any = -1, *rest: Any, **more: Any) -> _Rows:
    padding = None if padding_idx < 0 else padding_idx  # Only `F.embedding` counts it from the end.
    return _rows(indices, weight, padding, None, 2.0, *rest, **more)


def _pooled_rows(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    mode: Any = "mean",
    sparse: Any = False,
    per_sample_weights: Any = None,
    include_last_offset: Any = False,
    padding_idx: Any = None,
    **others: Any,
) -> _Rows:
    if (
        max_norm is not None
        or scale_grad_by_freq
        or sparse
        or others
        or mode not in ("sum", "mean")
    ):
        return None
    if padding_idx is not None and not isinstance(padding_idx, int | np.integer):
        return None
    text = _description(mode, padding_idx, bool(include_last_offset))
    return _look_up(_embedded, text, weight, input, offsets, per_sample_weights)


def _index_select(input: Any = None, dim: Any = None, index: Any = None, **others: Any) -> _Rows:
    if dim != 0 or type(index) is not torch.Tensor or index.ndim != 1 or others:
        return None
    return _look_up(_selected, _PLAIN, input, index)


def _index(table: Any, index: Any) -> _Rows:
    """Return `table[index]`, if that picks rows by some ids and then slices them."""
    if type(index) is torch.Tensor:
        return _look_up(_indexed, _PLAIN, table, index) if index.ndim else None
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_basic = all(x is None or x is ... or type(x) in (int, slice) for x in rest)
    if isinstance(first, slice) or not is_basic or (ids := hook.row_ids(table, index)) is None:
        return None
    if (rows := _index(table, ids)) is None or not rest:
        return rows
    return rows[(*[slice(None)] * ids.ndim, *rest)].contiguous()


_READS: dict[Callable[..., Any], Callable[..., _Rows]] = {
    F.embedding: _rows,
    F.embedding_bag: _pooled_rows,
    torch.embedding: _raw_rows,
    torch.index_select: _index_select,
    torch.Tensor.index_select: _index_select,
    torch.Tensor.__getitem__: _index,
}


def _look_up(
    check: Callable[..., torch.Tensor | None],
    description: str,
    table: Any,
    ids: Any,
    offsets: Any = None,
    weights: Any = None,
) -> _Rows:
    """Run a lookup, and tell its node that it stands for one of PyTorch's functions.

    `check` returns the ids as our lookup takes them, or None if PyTorch would not take the call.
    A batch that an earlier call's binding accepts needs no check, unless it has weights.
    """
    if not (isinstance(table, hook.Watched) and (store := store_of(table))):  # type: ignore[arg-type]
        return None
    if not takes_sparse_indexing(store):
        return None
    binding = store.bindings.get(description) if weights is None else None
    try:
        if binding is None or (out := binding.repeat([table], [store], ids, offsets, None)) is None:
            out, ids = _checked(check, description, table, store, ids, offsets, weights)
    except (IndexError, TypeError, ValueError):
        return None
    if out is not None and (ctx := out.grad_fn) is not None:
        node.stand_for_indexing(ctx, description, (ids, offsets, weights), users_line())
    return out


@internals.without_subclass_hooks
def _checked(
    check: Callable[..., torch.Tensor | None],
    description: str,
    table: Any,
    store: Store,
    ids: Any,
    *others: Any,
) -> tuple[_Rows, Any]:
    """Return the result of a lookup, and the ids that it was given in the end."""
    is_supported = table.dtype in FLOAT_TYPES and (table.is_cpu or table.is_cuda)
    if not (is_supported and table.requires_grad and type(ids) is torch.Tensor):
        return None, ids
    if hook.row_ids(table, ids) is None or (ids := check(description, table, ids, *others)) is None:
        return None, ids
    if table.ndim != 2:
        return _in_any_shape(table, store, ids), ids
    return run_lookup(description, (), [table], (ids, *others))[0][0], ids


def _embedded(
    description: str, table: torch.Tensor, ids: torch.Tensor, offsets: Any, weights: Any
) -> torch.Tensor | None:
    padding = parsed(description).tables[0].padding_idx
    if table.ndim != 2 or not (padding is None or -len(table) <= padding < len(table)):
        return None
    if offsets is not None and (
        type(offsets) is not torch.Tensor or offsets.dtype not in (torch.int64, torch.int32)
    ):
        return None
    if weights is not None and (
        type(weights) is not torch.Tensor or weights.dtype != table.dtype or weights.requires_grad
    ):
        return None
    return ids


def _selected(description: str, table: torch.Tensor, ids: torch.Tensor, *_: None) -> torch.Tensor:
    return ids


def _indexed(
    description: str, table: torch.Tensor, ids: torch.Tensor, *_: None
) -> torch.Tensor | None:
    """Return ids that count from the start, on the table's device."""
    if ids.is_cpu and not (ids.numel() and int(ids.min()) < 0):
        return ids.to(table.device)
    if not ids.is_cpu and ids.device != table.device:
        return None
    ids = ids.to(table.device, torch.int64)
    return ids.add(ids < 0, alpha=len(table))


def _in_any_shape(table: torch.Tensor, store: Store, ids: torch.Tensor) -> torch.Tensor:
    """Look up rows that are not vectors. PyTorch reads them, and our lookup has the gradient."""
    matrix = table.new_empty(()).expand(len(table), table.shape[1:].numel())
    lookup = unread_lookup(_PLAIN, matrix, ids, None, None)
    with store.lock, running_on(backend_for(table, "weight")):
        store.catch_up_any(ids)
        with torch.no_grad():
            out = table[ids]
        return node.attach((lookup, [table], Targets.of([table], [store]), (), out), None, table)
