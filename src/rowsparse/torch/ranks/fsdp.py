"""What a table has to know about PyTorch's `fully_shard`, which offers it no hook."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from rowsparse.torch import internals
from rowsparse.torch.ranks.callers import callers
from rowsparse.torch.ranks.collectives import rank_and_size
from rowsparse.torch.ranks.dtensors import is_dtensor

TWO_STEPS = (
    "spread the tables with rowsparse.torch.distributed.shard, and then name their weights in "
    "fully_shard(..., ignored_params=...)"
)
GATHERED = "_rowsparse_is_gathered"  # marks the parameter that FSDP lends a table for a pass

_PACKAGE = "torch.distributed.fsdp"


def _wrapped_class() -> type | None:
    """Return the base class of the modules under `fully_shard`, or None if there has been none."""
    base = getattr(sys.modules.get(_PACKAGE), "FSDPModule", None)
    return base if base and base.__subclasses__() else None


def is_in(model: nn.Module) -> bool:
    """Return whether `fully_shard` has been applied to any part of a model."""
    base = _wrapped_class()
    return base is not None and any(isinstance(x, base) for x in model.modules())


def has_taken(weight: object) -> bool:
    """Return whether a table's weight is a `DTensor`, or has been gathered from one for a pass."""
    return is_dtensor(weight) or hasattr(weight, GATHERED)


def is_calling() -> bool:
    """Return whether FSDP's own code, and no forward pass within it, has led to this call."""
    modules = (f"{x.f_globals.get('__name__')}." for x in callers())
    outside = (x for x in modules if not x.startswith(("rowsparse.", "torch.nn.", "torch._tensor")))
    return next(outside, "").startswith(f"{_PACKAGE}._fully_shard.")


def _batches_of(module: nn.Module) -> int:
    """Return the number of ranks over which FSDP averages a module's gradients."""
    parameters: list[Any] = [p for p in module.parameters() if is_dtensor(p)]
    counts = [
        p.device_mesh.shape[: 1 + p.placements[0].is_replicate()]  # two dimensions if it is hybrid
        for p in parameters
    ]
    return max((x[0] * (*x, 1)[1] for x in counts), default=rank_and_size()[1])


def refuse_replicas(ranks: Mapping[int, int]) -> None:
    """Raise if FSDP ignores a table that has copies whose gradients nothing averages.

    Args:
        ranks: The number of ranks that each table is spread over, by the `id` of its weight.
    """
    few = {key: count for key, count in ranks.items() if count < rank_and_size()[1]}
    if not few or not (base := _wrapped_class()):
        return
    for module in internals.wrapped_modules():
        for name, p in module.named_parameters() if isinstance(module, base) else ():
            if id(p) in few and few[id(p)] < (count := _batches_of(module)):
                raise RuntimeError(
                    f"fully_shard ignores {name!r}, which is not sharded over all its {count} "
                    f"ranks, so the copies of that table would drift apart; {TWO_STEPS}. Leave a "
                    "table that is tied to another layer out of ignored_params"
                )
