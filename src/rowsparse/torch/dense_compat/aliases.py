"""Finds out whether a table's memory can be read in a way that the hook would not see.

Any other tensor or array on that memory, an *alias*, would show rows that are behind. So no step is
left pending while one is alive. The exception is the *source*: the tensor that the table was built
from, which many programs keep and never read again.
"""

from collections.abc import Sequence

import torch

from rowsparse.torch import internals
from rowsparse.torch.dense_compat.hook import Watched
from rowsparse.torch.diagnosis.causes import Cause


class Aliases:
    """Counts the aliases of one table's weight.

    Attributes:
        source: The tensor that the table was built from, if our constructor was given it.
    """

    def __init__(self) -> None:
        self.source: torch.Tensor | None = None
        self._presumed_sources = 0  # `convert` never sees the source, and can only count holders

    def presume_sources(self, weight: torch.Tensor) -> bool:
        """Count every present alias of the weight as a source, and return whether there is any."""
        self._presumed_sources = internals.other_holders(weight)
        return self._presumed_sources > 0

    def forget_dead_sources(self, weight: torch.Tensor, our_views: int) -> None:
        """Forget the sources that are gone, so that no later alias is mistaken for one."""
        if (
            self.source is not None
            and self.source.untyped_storage() is not weight.untyped_storage()
        ):
            self.source = None
        if self._presumed_sources:
            alive = max(self._holders(weight, our_views), 0)
            self._presumed_sources = min(self._presumed_sources, alive)

    def _holders(self, weight: torch.Tensor, our_views: int) -> int:
        """Count what holds the weight's memory, apart from our views and the known source."""
        count = internals.other_holders(weight) - our_views
        if self.source is not None:  # which keeps its base alive, if it is a view
            count -= 1 if internals.base_of(self.source) is None else 2
        return count

    def unseen_readers(self, tensors: Sequence[torch.Tensor], our_views: int) -> Cause | None:
        """Return why some reads of the weight or its state cannot be seen, or None if all can.

        `tensors` are the weight and then its state, and we hold `our_views` views of each.
        """
        if not internals.COUNTS_HOLDERS:
            return Cause(
                f"PyTorch {torch.__version__} does not tell rowsparse what shares its memory",
                "Upgrade rowsparse, use an earlier PyTorch, or pass lazy=True",
            )
        weight, *state = tensors
        self.forget_dead_sources(weight, our_views)
        if cause := _cause(weight, self._holders(weight, our_views) - self._presumed_sources):
            return cause._replace(reason=f"it {cause.reason}")
        for x in state:
            if cause := _cause(x, internals.other_holders(x) - our_views):
                return cause._replace(reason=f"its optimizer state {cause.reason}")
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
            "detach() or state_dict()",
            "Drop that one, or keep a clone",
        )
    return None
