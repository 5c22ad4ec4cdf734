"""Trains with Lightning on several ranks. Importing this module imports Lightning."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from rowsparse.torch import internals
from rowsparse.torch.distributed import gathering
from rowsparse.torch.distributed.parallel import DistributedDataParallel
from rowsparse.torch.ranks.collectives import on_every_rank
from rowsparse.torch.table import share

__all__ = ["SparseDDPStrategy"]


class SparseDDPStrategy(DDPStrategy):
    """Lightning's `DDPStrategy`, with rowsparse's `DistributedDataParallel` as the wrapper.

    It takes the arguments of `DDPStrategy`, which passes those that it does not know, such as
    `find_unused_parameters`, on to the wrapper. To shard tables, call `shard` in the module's
    `configure_model`. A checkpoint then has all their rows and optimizer state, which rank 0
    gathers in its memory, and it loads under any number of ranks.

    Raises:
        ValueError: On every rank, if a callback or hook adds one rank's share of a table to a
            checkpoint, or if there are sharded tables and `start_method` is not "popen".

    Example:
        >>> import lightning
        >>> from rowsparse.torch.lightning import SparseDDPStrategy
        >>> strategy = SparseDDPStrategy(find_unused_parameters=True)
        >>> trainer = lightning.Trainer(devices=2, strategy=strategy)  # doctest: +SKIP
    """

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        ids = self.determine_ddp_device_ids()
        # As in Lightning, the wrapper is built on a side stream, which CUDA graphs need.
        with torch.cuda.stream(torch.cuda.Stream()) if ids else nullcontext():  # type: ignore[no-untyped-call]
            return DistributedDataParallel(model, device_ids=ids, **self._ddp_kwargs)

    def setup(self, trainer: Trainer) -> None:
        """Set the model up, without copying rank 0's shards over the others' for evaluation."""
        module = self.lightning_module
        names = [n for n, p in module.named_parameters(remove_duplicate=False) if share.of(p)]
        if names and self._start_method != "popen":
            raise ValueError(
                f"with start_method={self._start_method!r}, only rank 0's rows of a sharded table "
                "would return to the main process; leave it at 'popen'"
            )
        with internals.ddp_ignores(module, [*names, *(f".{name}" for name in names)]):
            super().setup(trainer)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the module's state, with whole tables on rank 0. This is a collective."""
        with gathering.whole_tables(self.lightning_module, self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Return an optimizer's state, with whole tables on rank 0. This is a collective."""
        state = super().optimizer_state(optimizer)
        if not any(share.of(p) for group in optimizer.param_groups for p in group["params"]):
            return state
        return gathering.whole_state(self.lightning_module, optimizer, state, self.is_global_zero)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Give each optimizer this rank's part of its saved state."""
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        states = [gathering.own_state(self.lightning_module, *pair) for pair in pairs]
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        """Write the checkpoint on rank 0, unless it holds only a share of some table."""
        if gathering.sharded_modules(self.lightning_module):
            on_every_rank(partial(gathering.refuse_shares, self.is_global_zero and checkpoint))
        super().save_checkpoint(checkpoint, *args, **options)
