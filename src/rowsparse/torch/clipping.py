"""Norms and clipping over dense and sparse gradients together, with PyTorch's signatures."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from rowsparse.backends import running_on
from rowsparse.dtypes import compute_type
from rowsparse.engine.dispatch import apply
from rowsparse.ops.norms import CLIP_FACTOR, MultiSumSq, norm
from rowsparse.ops.storage import with_type
from rowsparse.torch import shards
from rowsparse.torch.interop.gradients import coalesced, stored_values
from rowsparse.torch.interop.views import backend_for, tensor_of, view_of

Tensors: TypeAlias = torch.Tensor | Iterable[torch.Tensor]


def _listed(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _values(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if x.is_complex():
        raise TypeError(f"gradients must be real, not {x.dtype}")
    if x.is_sparse:
        with running_on(backend_for(x, "a gradient")):
            x = coalesced(x)
    return x, stored_values(x)


def _gradient_values(parameters: Tensors) -> dict[torch.Tensor, torch.Tensor]:
    """The values that each one's gradient stores, to be changed in place, with repeats summed."""
    values = {}
    for p in dict.fromkeys(_listed(parameters)):
        if p.grad is not None:
            g, values[p] = _values(p.grad)
            if g is not p.grad:
                p.grad = g
    return values


def _by_device(values: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[torch.device, list[torch.Tensor]] = {}
    for x in values:
        groups.setdefault(x.device, []).append(x)
    return list(groups.values())


def _norm(values: list[torch.Tensor], p: float) -> torch.Tensor:
    groups = _by_device(values)
    if len(groups) != 1:
        parts = [_norm(group, p).to(values[0].device) for group in groups]
        return _norm(parts, p) if parts else torch.tensor(0.0)
    with running_on(backend_for(values[0], "a gradient")):
        views = list(map(view_of, values))
        if p == 2:
            return tensor_of(MultiSumSq(joined=True).run(1.0, *views))
        parts = [tensor_of(norm(with_type(x, compute_type(x.dtype)), p)) for x in views]
        return tensor_of(norm(view_of(torch.stack(parts)), p))


def _across_ranks(values: list[torch.Tensor], p: float, group: Any) -> torch.Tensor:
    """The norm of each rank's shards."""
    mine = _norm(values, p)
    norms = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(norms, mine, group)
    return torch.stack(norms)


def _total_norm(
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], p: float, error_if_nonfinite: bool
) -> torch.Tensor:
    """Of parameters or gradients, each with the values that count for it."""
    if not (p := float(p)) > 0:
        raise ValueError(f"norm_type must be positive, not {p}")
    whole: list[torch.Tensor] = []
    spread: dict[Any, list[torch.Tensor]] = {}
    for owner, values in pairs:
        shard = shards.of(owner)
        (spread.setdefault(shard.group, []) if shard else whole).append(values)
    total = _norm([*whole, *(_across_ranks(xs, p, group) for group, xs in spread.items())], p)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the total norm of order {p} is non-finite ({total}), so the gradients cannot be "
            "clipped; pass error_if_nonfinite=False to go on anyway"
        )
    return total


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """The norm of dense and sparse tensors together: float32, or float64 if one of them is."""
    return _total_norm(
        [(x, _values(x)[1]) for x in _listed(tensors)], norm_type, error_if_nonfinite
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scale the gradients by `min(1, max_norm / (norm + 1e-6))`, and return their norm before."""
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm}")
    values = _gradient_values(parameters)
    total = _total_norm(values.items(), norm_type, error_if_nonfinite)
    with running_on(backend_for(total, "the norm")):
        factor = tensor_of(apply(CLIP_FACTOR, view_of(total), float(max_norm)))
    if not (factor.is_cpu and factor == 1):  # on a GPU, looking would cost more than scaling
        for group in _by_device(list(values.values())):
            torch._foreach_mul_(group, factor.to(group[0].device))
    return total


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Limit the gradients' values to the range from `-clip_value` to `clip_value`."""
    limit = float(clip_value)
    if not limit >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}")
    for values in _gradient_values(parameters).values():
        values.clamp_(-limit, limit)
