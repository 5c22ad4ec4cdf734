"""Takes a `DTensor` apart into this rank's part, and puts one together from that.

`torch.distributed.tensor` is imported only once one has been met, since that takes a second.
"""

import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from rowsparse.torch.ranks.collectives import Group, collective, rank_and_size
from rowsparse.torch.ranks.placement import block_of


@lru_cache(maxsize=256)
def _is_their_class(kind: type) -> bool:
    base = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return base is not None and issubclass(kind, base)


def is_dtensor(x: object) -> bool:
    """Return whether `x` is a `DTensor`."""
    return _is_their_class(type(x))  # type: ignore[arg-type]


def has_any(tensors: Iterable[object]) -> bool:
    """Return whether there is a `DTensor` among `tensors`."""
    return any(map(_is_their_class, {*map(type, tensors)}))


def local(x: Any) -> Any:
    """Return this rank's part of a `DTensor`, on the same memory, or any other value as it is."""
    if not is_dtensor(x):
        return x
    if torch.is_grad_enabled():
        with torch.no_grad():
            return local(x)
    part = x.to_local()
    return part.wait() if hasattr(part, "wait") else part  # if a collective is still writing it


def divided_axes(x: Any) -> dict[int, int]:
    """Return the axis of `x` that each dimension of its mesh divides, for those that do."""
    pairs = enumerate(x.placements)
    return {k: y.dim for k, y in pairs if hasattr(y, "dim") and x.device_mesh.size(k) > 1}


def groups_of(x: Any) -> tuple[Group, ...]:
    """Return the groups over which a sum of the parts of `x` counts each element once."""
    groups = map(x.device_mesh.get_group, divided_axes(x))
    return tuple(None if group is dist.group.WORLD else group for group in groups)


def sum_over(groups: Sequence[Group], device: str, values: list[float]) -> list[float]:
    """Return the sum of each value over the ranks of each group in turn. This is a collective."""
    total = torch.tensor(values, dtype=torch.float64, device=device)
    for group in groups:
        collective(dist.all_reduce, total, dist.ReduceOp.SUM, group)
    return total.tolist()


def is_partial(x: Any) -> bool:
    """Return whether the ranks hold terms of `x` that have yet to be reduced."""
    return any([y.is_partial() for y in x.placements])


def reduced(x: Any) -> Any:
    """Return `x` with no reduction left to do. If there was one, this is a collective."""
    from torch.distributed.tensor import Replicate

    if not is_partial(x):
        return x
    return x.redistribute(placements=[Replicate() if y.is_partial() else y for y in x.placements])


def part_like(x: torch.Tensor, like: Any) -> torch.Tensor:
    """Return this rank's part of `x` if that is divided as the `DTensor` `like` is.

    `x` is a whole plain tensor or a `DTensor`. If that has other placements, this is a collective.
    """
    from torch.distributed.tensor import distribute_tensor

    mesh, placements, given = like.device_mesh, like.placements, x
    if not is_dtensor(x):
        given = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)
    elif (theirs := _layout_of(x)) != (mesh, placements):
        if theirs[0] != mesh:
            raise ValueError(f"a DTensor is on {theirs[0]}, but its parameter is on {mesh}")
        given = x.redistribute(placements=placements)  # type: ignore[attr-defined]
    return local(given)


def _layout_of(x: Any) -> tuple[Any, Any]:
    """Return the mesh and the placements of a `DTensor`."""
    return x.device_mesh, x.placements


def check_alignment(like: Any, shape: Sequence[int], title: str) -> None:
    """Raise unless a tensor of `shape` that goes with the rows of `like` can be divided with it."""
    if tuple(shape) != like.shape and any(divided_axes(like).values()):
        raise ValueError(
            f"{title} has one value for a whole row, but its parameter's placements "
            f"{like.placements} divide the rows; shard that parameter along dimension 0"
        )


def from_part(part: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a `DTensor` view of `part`, which goes with this rank's elements or rows of `like`."""
    from torch.distributed.tensor import DTensor, Replicate

    placements, shape = like.placements, like.shape
    if part.shape != local(like).shape or not any(divided_axes(like).values()):
        shape = (*shape[:1], *part.shape[1:])[: part.ndim]
        placements = [Replicate() if getattr(x, "dim", -1) >= part.ndim else x for x in placements]
    whole = torch.empty(shape, device="meta")
    with torch.inference_mode(False):
        result = DTensor.from_local(
            part, like.device_mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        return result.to(part.device)  # which is not the mesh's if parameters are offloaded


def zeros_like(like: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a `DTensor` of zeros, with a value for each element or some for each row of `like`."""
    own = local(like)
    check_alignment(like, shape, "the optimizer's state")
    size = own.shape if tuple(shape) == like.shape else (len(own), *shape[1:])
    return from_part(own.new_zeros(size, dtype=dtype), like)


def own_block(x: Any) -> range | None:
    """Return this rank's rows of `x`, if it is cut into one block for each rank, in their order."""
    from torch.distributed.tensor import Shard

    rank, size = rank_and_size()
    is_cut = x.device_mesh.ndim == 1 and type(x.placements[0]) is Shard and not x.placements[0].dim
    is_in_order = is_cut and x.device_mesh.mesh.tolist() == [*range(size)]
    return block_of(len(x), rank, size) if is_in_order else None


def whole(x: Any) -> torch.Tensor:
    """Return all of a `DTensor` as a plain tensor. This is a collective."""
    full = x.detach().to(x.device_mesh.device_type).full_tensor()
    return full.wait() if hasattr(full, "wait") else full


def block_to_save(x: Any) -> torch.Tensor:
    """Return this rank's block of rows, however `x` is divided. This may be a collective."""
    if own_block(x) is not None:
        return local(x)
    rows = block_of(len(x), *rank_and_size())
    return whole(x)[rows.start : rows.stop].clone()
