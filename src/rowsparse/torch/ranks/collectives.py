"""Wraps the collectives of `torch.distributed`, so that ranks raise together and exit cleanly."""

import pickle
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")
Group: TypeAlias = dist.ProcessGroup | None  # None stands for the default group

_FAILED = -1  # sent in place of a checksum, which is never negative

_small_work: deque[object] = deque(maxlen=64)
_large_work: deque[object] = deque(maxlen=2)


def collective(function: Callable[..., Any], *args: Any) -> None:
    """Call one of the collectives of `torch.distributed`, and wait for it.

    The last few on the CPU are kept alive, so that no thread of gloo is the one to free their
    tensors. That needs the GIL, which PyTorch may hold while it waits for those threads to end.
    """
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    if (work := function(*args, async_op=tensors[0].is_cpu)) is not None:
        is_small = sum(x.nbytes for x in tensors) < 1 << 16
        (_small_work if is_small else _large_work).append(work)
        work.wait()


def rank_and_size(group: Group = None) -> tuple[int, int]:
    """Return this process's rank and the number of ranks, which is one without a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return 0, 1


def device_of(model: object) -> AbstractContextManager[object]:
    """Return a context that makes a model's GPU the current one, for `from_every_rank`."""
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    device = next((p.device for p in parameters if p.is_cuda), None)
    return nullcontext() if device is None else torch.cuda.device(device)


def opening_length(group: Group) -> int:
    """Return how many numbers follow the checksum in the first message of any exchange.

    Gloo aborts the process if messages differ in length. With one length, ranks that are at
    different steps get each other's checksums, and raise.
    """
    return dist.get_world_size(group) + 31


def checksum_of(subject: str | None) -> int:
    """Return the number that stands for a step, or for this rank's failure if that is None."""
    return _FAILED if subject is None else zlib.crc32(repr(subject).encode())


def check_agreement(subject: str, checksums: Sequence[int]) -> None:
    """Raise unless every rank has sent the checksum of `subject`."""
    own = checksum_of(subject)
    for rank, theirs in enumerate(checksums):
        if theirs == _FAILED:
            raise RuntimeError(
                f"rank {rank} was given bad input or has failed; its own error names the cause"
            )
        if theirs != own:
            raise ValueError(
                f"this rank has {subject}, but rank {rank} has something else; all ranks must "
                "make the same calls, forward and backward, in the same order"
            )


def from_every_rank(value: T, group: Group = None) -> list[T]:
    """Return every rank's `value`, which is pickled on its way.

    `dist.all_gather_object` would not go through `collective`. A group that has no backend for the
    CPU sends through the current GPU.
    """
    if (size := rank_and_size(group)[1]) <= 1:
        return [value]
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"

    def gathered(own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own, device=device) for _ in range(size)]
        collective(dist.all_gather, parts, own.to(device), group)
        return [x.cpu() for x in parts]

    data = b"" if value is None else pickle.dumps(value)
    subject = "a call for all ranks, such as one that saves, loads or shards"
    opening = [checksum_of(subject), len(data), *[0] * (opening_length(group) - 1)]
    checksums, lengths = torch.stack(gathered(torch.tensor(opening, device="cpu"))).T[:2].tolist()
    check_agreement(subject, checksums)
    if not any(lengths):
        return [value] * size
    parts = gathered(torch.frombuffer(bytearray(data.ljust(max(lengths))), dtype=torch.uint8))
    pairs = zip(parts, lengths, strict=True)
    return [pickle.loads(x.numpy().tobytes()) if n else cast(T, None) for x, n in pairs]


def on_every_rank(work: Callable[[], T], group: Group = None) -> T:
    """Return `work()`, unless that raises on any rank. Then all raise that kind of error."""
    try:
        result = work()
    except Exception as error:
        kinds = TypeError, ValueError, OSError, MemoryError, RuntimeError
        kind = next((x for x in kinds if isinstance(error, x)), RuntimeError)
        from_every_rank((kind, str(error)), group)
        raise
    failures: list[Any] = from_every_rank(None, group)
    for rank, failure in enumerate(failures):
        if failure:
            raise failure[0](f"on rank {rank}, {failure[1]}")
    return result
