"""The two collectives that everything here is made of."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from rowsparse.arrays.base import Array
from rowsparse.backends import backend
from rowsparse.torch.interop.views import tensor_of

_FAILED = -1


def all_gather_counts(
    numbers: Sequence[int], subject: Any, group: Any, failed: bool = False
) -> list[list[int]]:
    """Every rank's `numbers`, once all have said that they are ready and mean the same `subject`.

    Otherwise all raise, before any data moves. One that `failed` has its own error to raise.
    """
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    mark = _FAILED if failed else zlib.crc32(repr(subject).encode())
    mine = torch.tensor([mark, *numbers], device=device)
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, mine, group)
    rows = torch.stack(gathered).tolist()
    for rank, (theirs, *_) in enumerate(() if failed else rows):
        if theirs == _FAILED:
            raise RuntimeError(f"rank {rank} was given bad input; its own error names the cause")
        if theirs != mark:
            raise ValueError(f"this rank has {subject}, but rank {rank} has something else")
    return [row[1:] for row in rows]


def _bytes(x: Array) -> torch.Tensor:
    flat = tensor_of(x.ravel())
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # NumPy may give any stride


def all_to_all_rows(rows: Array, sent: Sequence[int], received: Sequence[int], group: Any) -> Array:
    """Send each rank the next so many rows, and return those that come, in the ranks' order."""
    out = backend().empty((sum(received), *rows.shape[1:]), rows.dtype)
    size = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    incoming, outgoing = ([n * size for n in counts] for counts in (received, sent))
    dist.all_to_all_single(_bytes(out), _bytes(rows), incoming, outgoing, group)
    return out
