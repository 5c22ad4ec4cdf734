"""Norms and clipping over dense and sparse gradients together, with PyTorch's signatures."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
import torch.distributed as dist

from rowsparse.backends import running_on
from rowsparse.dtypes import FLOAT64, compute_type
from rowsparse.engine.dispatch import apply
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.exports import exported_from
from rowsparse.kernels.unsummed import Unsummed, row_norms
from rowsparse.ops.norms import CLIP_FACTOR, MultiSumSq, norm
from rowsparse.ops.storage import with_type
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import as_gradient
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.dense_compat.gradient import SparseGradient, replace_parts, settle
from rowsparse.torch.ranks import dtensors
from rowsparse.torch.ranks.collectives import Group, collective
from rowsparse.torch.ranks.dtensors import is_dtensor
from rowsparse.torch.ranks.exchange import announce
from rowsparse.torch.table import share
from rowsparse.torch.table.coo import rows_of
from rowsparse.torch.table.pending_gradient import summed
from rowsparse.torch.table.share_uses import unguarded
from rowsparse.torch.table.store import Store, store_of, with_locks
from rowsparse.torch.views import backend_for, tensor_of, view_of

Tensors: TypeAlias = torch.Tensor | Iterable[torch.Tensor]


def _as_list(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _coalesced_with_values(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `x` with any repeated rows summed, and the values that the result stores.

    The gradients of PyTorch's own embeddings can share one buffer, and so are copied. They are not
    marked coalesced, except that a single row always is, so the mark counts only for several rows.
    """
    if is_dtensor(x):
        return (x := dtensors.reduced(x)), dtensors.local(x)
    if x.is_complex() and x.layout != torch.strided:
        raise TypeError(f"a sparse gradient must be real, not {x.dtype}")
    x = x.resolve_conj() if x.is_complex() else settle(x)
    if not x.is_sparse:
        return x, x if x.layout == torch.strided else x.values()
    if not (x.is_coalesced() and internals.coo_count(x) > 1):
        with running_on(backend_for(x, "a gradient")):
            if x.sparse_dim() == 1:
                rows = rows_of(x)
                x = as_gradient(rows.copy() if len(rows.data) == internals.coo_count(x) else rows)
            else:
                x = x.coalesce().clone()
    return x, internals.coo_values(x)


def _gradient_values(parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """Return the stored values of each parameter's gradient, which may be changed in place.

    A gradient that may have repeated rows is first replaced by its coalesced form.
    """
    values = {}
    for p in dict.fromkeys(parameters):
        if (store := store_of(p)) and (part := store.pending_gradient(p)):
            store.gradient_parts[:] = parts = summed([part])
            values[p] = parts[0].values
        elif (given := p.grad) is not None:
            g, values[p] = _coalesced_with_values(given)
            if g is not given and type(given) is SparseGradient:
                replace_parts(given, g)
                values[p] = internals.coo_values(given)
            elif g is not given:
                p.grad = g
    return values


def _by_device(values: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Group tensors by their device."""
    groups: dict[torch.device, list[torch.Tensor]] = {}
    for x in values:
        groups.setdefault(x.device, []).append(x)
    return list(groups.values())


def _norm(values: list[torch.Tensor], p: float) -> torch.Tensor:
    """Return the `p`-norm of all elements of dense tensors, on the first one's device."""
    groups = _by_device(values)
    if len(groups) != 1:
        parts = [_norm(group, p).to(values[0].device) for group in groups]
        return _norm(parts, p) if parts else torch.tensor(0.0)
    with running_on(backend_for(values[0], "a gradient")):
        views = [view_of(x.abs() if x.is_complex() else x) for x in values]
        if p == 2:
            return tensor_of(MultiSumSq(as_norm=True).run(1.0, *views))
        parts = [tensor_of(norm(with_type(x, compute_type(x.dtype)), p)) for x in views]
        return tensor_of(norm(view_of(torch.stack(parts)), p))


def _norms_of_all_ranks(values: list[torch.Tensor], p: float, group: Group) -> torch.Tensor:
    """Return a vector of each rank's norm of its own `values`. This is a collective."""
    mine = _norm(values, p)
    if mine.is_cpu and "cpu:" not in dist.get_backend_config(group):  # as for offloaded gradients
        mine = mine.cuda()
    if mine.is_cpu:  # On a GPU, the host would have to wait for it.
        bits = announce(
            f"a norm of order {p}", group, mine.device, [int(mine.double().view(torch.int64))]
        )
        return torch.tensor(bits, device="cpu").view(torch.float64)[:, 0].to(mine.dtype)
    norms = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    collective(dist.all_gather, norms, mine, group)
    return torch.stack(norms)


def _total_norm(
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], p: float, error_if_nonfinite: bool
) -> torch.Tensor:
    """Return the `p`-norm of all the values in `pairs`, over every rank for what is sharded.

    Each pair is a parameter or gradient, which tells whether it is sharded, and its stored values.
    """
    if not (p := float(p)) > 0:
        raise ValueError(f"norm_type must be positive, not {p}")
    unsharded: list[torch.Tensor] = []
    sharded: dict[tuple[Group, ...], list[torch.Tensor]] = {}
    for owner, values in pairs:
        shard = share.of(owner)
        groups = shard.groups if shard else dtensors.groups_of(owner) if is_dtensor(owner) else ()
        (sharded.setdefault(groups, []) if groups else unsharded).append(values)
    for groups, parts in sharded.items():
        for group in groups:
            parts = [_norms_of_all_ranks(parts, p, group)]
        unsharded += parts
    total = _norm(unsharded, p)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the total norm of order {p} is non-finite ({total}), so the gradients cannot be "
            "clipped; pass error_if_nonfinite=False to go on anyway"
        )
    return total


@exported_from("rowsparse.torch")
@uncompiled
@torch.no_grad()
def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Return the norm of dense and sparse tensors, as if their elements were one vector.

    Repeated rows are summed first. If a tensor is a `DTensor`, or a sharded table's weight or
    gradient, the norm covers all shards, and every rank must make the call.

    Args:
        tensors: One tensor or several, usually gradients.
        norm_type: The order of the norm, which must be positive and may be `inf`.
        error_if_nonfinite: Whether to raise if the norm is NaN or infinite.
        foreach: Accepted as in PyTorch, and ignored.

    Returns:
        A tensor of no dimensions, which is float32, or float64 if one of `tensors` is.

    Raises:
        ValueError: If `norm_type` is not positive.
        TypeError: If a sparse tensor is complex.
        RuntimeError: If `error_if_nonfinite` is set and the norm is not finite.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> rst.get_total_norm([torch.tensor([3.0]), torch.tensor([0.0, 4.0]).to_sparse()])
        tensor(5.)
    """
    stored = internals.without_subclass_hooks(_coalesced_with_values)
    pairs = [(x, stored(hook.flush(unguarded(x)))[1]) for x in _as_list(tensors)]
    return internals.without_subclass_hooks(_total_norm)(pairs, norm_type, error_if_nonfinite)


@exported_from("rowsparse.torch")
@uncompiled
@internals.without_subclass_hooks
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scale dense and sparse gradients in place by `min(1, max_norm / (norm + 1e-6))`.

    The norm is computed by `get_total_norm`, which describes `norm_type`, `error_if_nonfinite`,
    `foreach` and further errors. As there, every rank must make the call if anything is sharded.

    Args:
        parameters: One parameter or several. Those without a gradient are skipped.
        max_norm: The largest norm that the gradients may have together.

    Returns:
        The norm before clipping.

    Raises:
        ValueError: If `max_norm` is negative.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.Embedding(10, 1)
        >>> table(torch.tensor([2, 7])).backward(torch.tensor([[3.0], [4.0]]))
        >>> rst.clip_grad_norm_(table.parameters(), 1.0)
        tensor(5.)
        >>> table.weight.grad.values().ravel()
        tensor([0.6000, 0.8000])
    """
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm}")
    listed = _as_list(parameters)
    options = float(max_norm), norm_type, error_if_nonfinite
    return with_locks(map(store_of, listed), _clip_by_norm, listed, *options)


def _clip_by_norm(
    parameters: list[torch.Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> torch.Tensor:
    unsummed = _unsummed_gradients(parameters) if norm_type == 2 else {}
    values = _gradient_values([p for p in parameters if store_of(p) not in unsummed])
    pairs = [*values.items()]
    if dtensors.has_any(values):  # A gradient need not be divided as its parameter is.
        pairs = [(p.grad if is_dtensor(p) else p, x) for p, x in pairs]  # type: ignore[misc]
    if unsummed:  # The norms of their rows stand in for their values.
        norms = tensor_of(row_norms([*unsummed.values()]))
        pairs.append((norms, norms))
    total = _total_norm(pairs, norm_type, error_if_nonfinite)
    if unsummed and not any(x.type.dtype == FLOAT64 for x in unsummed.values()):
        doubles = torch.float64, torch.complex128
        total = total if any(x.dtype in doubles for x in values.values()) else total.float()
    with running_on(backend_for(total, "the norm")):
        factor = tensor_of(apply(CLIP_FACTOR, view_of(total), max_norm))
    if not (factor.is_cpu and factor.item() == 1):  # on a GPU, reading it costs more than scaling
        for group in _by_device(list(values.values())):
            internals.multiply_all(group, factor.to(group[0].device))
        number = factor.item() if unsummed else 1.0
        for store, part in unsummed.items():
            store.gradient_parts[0] = part._replace(factor=number)
        _show_in_views(values)
    return total


def _unsummed_gradients(parameters: list[torch.Tensor]) -> dict[Store, Unsummed]:
    """Return the pending gradients that can be left a factor, and so need not be summed now."""
    found = {}
    for p in parameters:
        store = store_of(p)
        part = store.pending_gradient(p) if store and not store.placement else None
        if store and type(part) is Unsummed and part.factor == 1:
            found[store] = part
    return found


@exported_from("rowsparse.torch")
@uncompiled
@internals.without_subclass_hooks
@torch.no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp dense and sparse gradients in place to the range from `-clip_value` to `clip_value`.

    Repeated rows are summed first. `parameters` and `foreach` are as in `clip_grad_norm_`.

    Args:
        clip_value: The largest magnitude that an element may have.

    Raises:
        ValueError: If `clip_value` is negative.
        TypeError: If a gradient is complex.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.Embedding(10, 1)
        >>> table(torch.tensor([2, 7])).backward(torch.tensor([[3.0], [4.0]]))
        >>> rst.clip_grad_value_(table.parameters(), 3.5)
        >>> table.weight.grad.values().ravel()
        tensor([3.0000, 3.5000])
    """
    limit = float(clip_value)
    if not limit >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}")
    listed = _as_list(parameters)
    with_locks(map(store_of, listed), _clamp, listed, limit)


def _clamp(parameters: list[torch.Tensor], limit: float) -> None:
    gradients = _gradient_values(parameters).values()
    if any(values.is_complex() for values in gradients):
        raise TypeError("complex gradients cannot be clamped")
    for values in gradients:
        values.clamp_(-limit, limit)
    _show_in_views(parameters)


def _show_in_views(parameters: Iterable[torch.Tensor]) -> None:
    """Carry a change of the stored values over to the views that users hold of the gradients."""
    for p in parameters:
        if type(g := hook.stored_gradient(p)) is SparseGradient:
            settle(g)
