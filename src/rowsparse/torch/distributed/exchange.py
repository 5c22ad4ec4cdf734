"""The two collectives that sparse reductions and sharded lookups are built from."""

import math
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.torch.collectives import collective
from rowsparse.torch.shards import Group
from rowsparse.torch.views import tensor_of

_FAILED = -1  # sent in place of a checksum, which is never negative


def all_gather_counts(
    numbers: Sequence[int], subject: str | None, group: Group, device: torch.device
) -> list[list[int]]:
    """Return every rank's `numbers`, after checking that the ranks are ready and agree.

    Otherwise they all raise here, before any rows move.

    Args:
        numbers: This rank's counts. Every rank must give equally many.
        subject: A description of what is about to be exchanged, which must be the same on all.
            None says that this rank was given bad input. It then only tells the others, and its
            caller raises its own error.
        group: The ranks that take part.
        device: Where this rank has the rows, and so where the group can communicate.

    Raises:
        RuntimeError: If another rank has failed.
        ValueError: If another rank has a different `subject`.
    """
    failed = subject is None
    checksum = _FAILED if failed else zlib.crc32(repr(subject).encode())
    mine = torch.tensor([checksum, *numbers], device=device)
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    collective(dist.all_gather, gathered, mine, group)
    rows = torch.stack(gathered).tolist()
    for rank, (theirs, *_) in enumerate(() if failed else rows):
        if theirs == _FAILED:
            raise RuntimeError(f"rank {rank} was given bad input; its own error names the cause")
        if theirs != checksum:
            raise ValueError(
                f"this rank has {subject}, but rank {rank} has something else; all ranks must "
                "make the same calls, forward and backward, in the same order"
            )
    return [row[1:] for row in rows]


def _as_bytes(x: DenseArray) -> torch.Tensor:
    """Return the elements of `x` as a flat uint8 tensor, which is a view if `x` is contiguous."""
    flat = tensor_of(x.ravel())
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # NumPy may give any stride


def all_to_all_rows(
    rows: DenseArray, sent: Sequence[int], received: Sequence[int], group: Group
) -> DenseArray:
    """Exchange rows between all ranks, and return those that arrive, in the ranks' order.

    Rank `k` is sent the next `sent[k]` of `rows`, and `received[k]` rows come from it.
    """
    out = backend().empty((sum(received), *rows.shape[1:]), rows.dtype)
    size = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    incoming, outgoing = ([n * size for n in counts] for counts in (received, sent))
    collective(dist.all_to_all_single, _as_bytes(out), _as_bytes(rows), incoming, outgoing, group)
    return out
