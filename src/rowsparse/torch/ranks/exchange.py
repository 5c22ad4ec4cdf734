"""The collectives that sparse reductions and sharded lookups are built from."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.gpu import host
from rowsparse.torch import internals
from rowsparse.torch.ranks.collectives import (
    Group,
    check_agreement,
    checksum_of,
    collective,
    opening_length,
)
from rowsparse.torch.views import tensor_of, view_of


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
    words, length = _padded(numbers, group), opening_length(group)
    rows = all_gather_words(words[:length], subject, group, device)
    if len(words) > length and subject is not None:
        rows = np.hstack([rows, all_gather_words(words[length:], subject, group, device)])
    return rows[:, : len(numbers)].tolist()


def all_gather_words(
    words: np.ndarray, subject: str | None, group: Group, device: torch.device
) -> np.ndarray:
    """Do what `all_gather_counts` does for a vector of int64, and return a row for each rank.

    The ranks must already be known to be at one step, since the message has the vector's length.
    """
    rows = host.download(_gathered(words, subject, group, device))
    if subject is not None:
        check_agreement(subject, rows[:, 0].tolist())
    return rows[:, 1:]


def _gathered(
    numbers: Sequence[int] | np.ndarray, subject: str | None, group: Group, device: torch.device
) -> torch.Tensor:
    mine = host.from_host(np.concatenate([[checksum_of(subject)], numbers], dtype=np.int64), device)
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    collective(dist.all_gather, gathered, mine, group)
    return torch.stack(gathered)


def announce(
    subject: str | None, group: Group, device: torch.device, numbers: Sequence[int] = ()
) -> list[list[int]]:
    """Check that all ranks are at the step `subject`, and return each one's `numbers`."""
    return all_gather_counts(numbers, subject, group, device)


def announce_without_waiting(subject: str, group: Group, device: torch.device) -> None:
    """Assert on the device that all ranks are at the step `subject`. The host does not wait."""
    checksums = _gathered(_padded((), group), subject, group, device)[:, 0]
    internals.assert_on_device(
        (checksums == checksums[0]).all(), "all ranks must make the same calls, in the same order"
    )


def _padded(numbers: Sequence[int], group: Group) -> np.ndarray:
    words = np.zeros(max(opening_length(group), len(numbers)), np.int64)
    words[: len(numbers)] = numbers
    return words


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


def all_to_all_parts(
    parts: Sequence[torch.Tensor],
    sent: Sequence[Sequence[int]],
    received: Sequence[Sequence[int]],
    group: Group,
) -> list[torch.Tensor]:
    """Exchange the rows of several matrices of any widths and types, in one collective.

    For each matrix, `sent` and `received` have the counts that `all_to_all_rows` takes.
    """
    sizes = [[x.shape[1] * x.itemsize] for x in parts]
    outgoing, incoming = (np.array(counts) * sizes for counts in (sent, received))
    flat = [x.detach().contiguous().view(-1).view(torch.uint8) for x in parts]
    if len(parts) > 1:
        pieces = [
            x.split_with_sizes(counts.tolist()) for x, counts in zip(flat, outgoing, strict=True)
        ]
        flat = [torch.cat([x for for_rank in zip(*pieces, strict=True) for x in for_rank])]
    totals = outgoing.sum(0).tolist(), incoming.sum(0).tolist()
    arrived = [tensor_of(all_to_all_rows(view_of(flat[0]), *totals, group))]
    if len(parts) > 1:
        by_rank = arrived[0].split_with_sizes(incoming.T.ravel().tolist())
        arrived = [torch.cat(by_rank[k :: len(parts)]) for k in range(len(parts))]
    return [
        x.as_strided(x.shape, (1,)).view(like.dtype).view(sum(counts), like.shape[1]).detach()
        for x, like, counts in zip(arrived, parts, received, strict=True)
    ]
