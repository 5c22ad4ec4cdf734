"""Marks the parameters that hold one rank's rows of a table, for clipping and checkpoints."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook, other_optimizers
from rowsparse.torch.dense_compat.gradient import NO_NORM, SparseGradient
from rowsparse.torch.ranks import fsdp
from rowsparse.torch.ranks.callers import callers
from rowsparse.torch.ranks.collectives import rank_and_size
from rowsparse.torch.ranks.placement import UNSHARDED, BlockPlacement, ShardedPlacement
from rowsparse.torch.table import share_uses
from rowsparse.torch.table.share_uses import plain, unguarded
from rowsparse.torch.table.store import own_store, store_of

_CLIPPING = inspect.unwrap(nn.utils.clip_grad_norm_).__code__
_SCALING = torch.amp.GradScaler.unscale_.__code__, torch.amp.GradScaler.step.__code__
_any_was_marked = False

_NO_PLAIN_SCALER = (
    "a plain GradScaler would skip a step only on the rank whose shard overflowed; use "
    "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler, or bfloat16 with no scaler"
)


@uncompiled
def _marked_gradient(weight: nn.Parameter) -> torch.Tensor | None:
    """Return a shard's gradient, linked to its store so that `of` can tell its placement."""
    g = hook.GRADIENT.__get__(weight)
    if g is not None and isinstance(weight, BlockShard):
        return _shown(weight, g)
    if g is not None:
        vars(g)[hook.ATTRIBUTE] = store_of(weight)
        if g.is_sparse:
            g.__class__ = SparseGradient  # which refuses PyTorch's norms, since they differ by rank
    return g


def _shown(weight: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    """Return a gradient as a `Share`, except to our own code, which runs with hooks off."""
    if isinstance(placement := of(weight), BlockPlacement) and internals.subclass_hooks_are_on():
        return share_uses.guarded(g, placement)
    return g


def _refuse_one_ranks_view(weight: nn.Parameter, caller: FrameType | None) -> None:
    """Raise if PyTorch's clipping or its plain `GradScaler` is reading a shard's gradient.

    Both would decide from this rank's rows alone. Neither offers a hook, so this searches
    the PyTorch frames on the call stack for their public functions.
    """
    while caller and caller.f_globals.get("__name__", "").startswith("torch."):
        if caller.f_code is _CLIPPING and hook.GRADIENT.__get__(weight) is not None:
            raise NotImplementedError(NO_NORM)
        if caller.f_code in _SCALING and weight.requires_grad and (placement := of(weight)):
            kind = type(caller.f_locals["self"])  # A subclass may ask the other ranks afterwards.
            is_plain = kind.__name__ == "GradScaler" and kind.__module__.startswith("torch.")
            if is_plain and placement.share[1] > 1:
                raise NotImplementedError(_NO_PLAIN_SCALER)
        caller = caller.f_back


def _refuse_lightnings_broadcast(weight: nn.Parameter, caller: FrameType | None) -> None:
    """Raise if Lightning is about to copy rank 0's shard over the others, as before evaluation."""
    name, placement = caller.f_globals.get("__name__", "") if caller else "", of(weight)
    if (
        name.startswith(("lightning.", "pytorch_lightning."))
        and placement
        and placement.share[1] > 1
    ):
        raise TypeError(
            "Lightning's DDPStrategy overwrites every shard with rank 0's before it evaluates; "
            "use rowsparse.torch.lightning.SparseDDPStrategy"
        )


class ShardParameter(nn.Parameter):
    """A parameter that holds one rank's rows. It marks its gradient as sharded when that is read.

    `get_total_norm` is given gradients without their parameters, and has to tell which are sharded.
    """

    shows_gradient = True

    @property
    def grad(self) -> torch.Tensor | None:
        # A dense gradient stays a plain tensor, so code that sees one rank alone is stopped here.
        if not torch.compiler.is_dynamo_compiling():
            _refuse_one_ranks_view(self, sys._getframe(1))
        return _marked_gradient(self)

    @grad.setter
    def grad(self, g: torch.Tensor | None) -> None:
        hook.GRADIENT.__set__(self, unguarded(g))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def detach(self) -> torch.Tensor:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_sync_module_states":
            _refuse_lightnings_broadcast(self, caller.f_back)
        return hook.detach_for(caller, self)


class BlockShard(ShardParameter):
    """One of several shares of a fixed table. It stays watched, so `share_uses` sees every use."""

    is_share = True
    answer, set_ = staticmethod(share_uses.answer), share_uses.Share.set_

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> RemovableHandle:
        """Register a hook as PyTorch does. It is given the gradient as a `Share`."""
        placement = of(self)

        def guarded_hook(g: torch.Tensor | None) -> Any:
            if g is None or not isinstance(placement, BlockPlacement):
                return hook(g)  # type: ignore[arg-type]
            return plain(hook(share_uses.guarded(g, placement)))

        return super().register_hook(torch.utils.hooks.unserializable_hook(guarded_hook))  # type: ignore[no-untyped-call]


def _rule(
    x: Any, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    if not isinstance(x, nn.Parameter):  # It is the optimizer's state.
        return NotImplemented
    if function is torch.Tensor.detach:
        for caller in islice(callers(), 12):
            if caller.f_code.co_name == "_sync_module_states":
                _refuse_lightnings_broadcast(x, caller.f_back)
            elif caller.f_code is nn.Parameter.__new__.__code__:  # Its result has no store.
                refuse_share(x, "a new parameter")
    try:
        return share_uses.answer(function, args, options)
    except NotImplementedError:
        if not fsdp.is_calling():
            raise
    raise ValueError(f"fully_shard cannot take over a sharded table; {fsdp.TWO_STEPS}")


def mark(weight: torch.Tensor, placement: ShardedPlacement) -> None:
    """Record that `weight` holds this rank's rows of a table that is split by `placement`."""
    global _any_was_marked
    store = own_store(weight)
    _any_was_marked, store.placement = True, placement
    store.watch_uses(weight)
    if isinstance(placement, BlockPlacement) and dist.is_initialized() and placement.share[1] > 1:
        store.rules[share_uses.RULE] = _rule
        vars(weight).pop(share_uses.PLACEMENT, None)  # if it was made from another share
        if type(weight) in (nn.Parameter, ShardParameter, share_uses.Share):
            weight.__class__ = BlockShard
        store.keep_watching(weight)
    elif type(weight) is nn.Parameter:
        weight.__class__ = ShardParameter


def refuse_share(x: Any, use: str) -> None:
    """Raise if `x` stands for one of several shares of a fixed table, which `use` cannot take."""
    if hasattr(x, "is_share") and isinstance(placement := of(x), BlockPlacement):
        share_uses.refuse(use, placement)


def refuse_replicas(parameters: Iterable[torch.Tensor]) -> None:
    """Raise if any of these is a table that FSDP ignores, and whose copies would drift apart."""
    if rank_and_size()[1] > 1:
        stores = {id(p): x for p in parameters if (x := store_of(p)) and p.requires_grad}
        placements = {k: x.placement or UNSHARDED for k, x in stores.items() if not x.is_replicated}
        fsdp.refuse_replicas({key: x.share[1] for key, x in placements.items()})


other_optimizers.checks.append(refuse_replicas)


def in_use() -> bool:
    """Return whether this process trains sharded tables, and so saves distributed checkpoints."""
    return _any_was_marked and dist.is_initialized()


def of(x: torch.Tensor) -> ShardedPlacement | None:
    """Return how the table whose weight or gradient is `x` is split, or None if it is not."""
    store = store_of(x)
    return store.placement if store else x.__dict__.get(share_uses.PLACEMENT)
