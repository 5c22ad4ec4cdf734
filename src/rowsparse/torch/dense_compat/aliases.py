"""Finds out whether a table's memory can be read in a way that the hook would not see.

Any other tensor or array on that memory, an *alias*, would show rows that are behind. So no step is
left pending while one is alive.
"""

from collections.abc import Sequence

import torch

from rowsparse.torch import internals
from rowsparse.torch.dense_compat.hook import Watched
from rowsparse.torch.diagnosis.causes import Cause


def unseen_readers(tensors: Sequence[torch.Tensor], our_views: int) -> Cause | None:
    """Return why some reads of the weight or its state cannot be seen, or None if all can.

    `tensors` are the weight and then its state, and we hold `our_views` views of each.
    """
    if not (internals.COUNTS_HOLDERS and internals.CAN_TRAP):
        return Cause(
            f"PyTorch {torch.__version__} does not tell rowsparse what reads its memory",
            "Upgrade rowsparse, use an earlier PyTorch, or pass lazy=True",
        )
    for k, x in enumerate(tensors):
        if cause := _cause(x, internals.other_holders(x) - our_views):
            return cause._replace(reason=f"{'its optimizer state' if k else 'it'} {cause.reason}")
    return None


def _cause(x: torch.Tensor, aliases: int) -> Cause | None:
    """Return how `x` can be read around the hook, or None. The caller prefixes the subject."""
    kind = x.unwatched_class if isinstance(x, Watched) else type(x)
    lazy = "Pass lazy=True, if the rows that a gradient lacks may stay as they are"
    if kind is not torch.Tensor and internals.has_own_hook(kind):
        return Cause(f"is a {kind.__name__}, which has its own __torch_function__", lazy)
    if x.is_cpu and (storage := x.untyped_storage()).is_shared() and not storage.filename:
        return Cause("is in shared memory, which other processes can read", lazy)
    if aliases > 0:
        return Cause(
            "shares its memory with a tensor or array that is still alive, such as a kept .data, "
            "detach() or state_dict(), or the tensor that it was built from",
            "Drop that one, or keep a clone",
        )
    return None
