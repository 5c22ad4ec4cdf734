"""Trains with Transformers on several ranks. Importing this module imports Transformers."""

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import nn
from transformers import Trainer

from rowsparse.torch.distributed import gathering
from rowsparse.torch.distributed.parallel import DistributedDataParallel
from rowsparse.torch.optim.clipping import clip_grad_norm_
from rowsparse.torch.table import share

__all__ = ["SparseTrainer"]


class _SparseAccelerator(Accelerator):
    """An `Accelerator` that wraps models in our `DistributedDataParallel`, and clips shards."""

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if (
            evaluation_mode
            or not (self.multi_device or self.distributed_type == DistributedType.MULTI_CPU)
            or getattr(self.parallelism_config, "tp_enabled", False)
            or not any(p.requires_grad for p in model.parameters())
        ):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        was_prepared = getattr(model, "_is_accelerate_prepared", False)
        model = super().prepare_model(model, device_placement, evaluation_mode=True)  # no wrapper
        if not was_prepared:  # A later `Trainer` would not wrap a model that has this mark.
            model._is_accelerate_prepared = False
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        on_one_gpu = self.multi_device and len({p.device for p in model.parameters()}) == 1
        wrapper = DistributedDataParallel(model, [self.device] if on_one_gpu else None, **options)
        if self.ddp_handler:
            self.ddp_handler.register_comm_hook(wrapper)
        return wrapper

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        parameters = list(parameters)
        if not any(map(share.of, parameters)):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)


class SparseTrainer(Trainer):
    """Transformers' `Trainer`, with rowsparse's `DistributedDataParallel` as the wrapper.

    It takes the arguments of `Trainer`, and the `ddp_` options of `TrainingArguments` reach the
    wrapper. In one process it is the same as `Trainer`. For a subclass of `Trainer`, such as
    `Seq2SeqTrainer` or `SentenceTransformerTrainer`, derive a class from both, with this one first.

    Clipping covers sharded tables. Checkpoints have all their rows and optimizer state, which the
    rank that writes gathers in its memory, and they load under any number of ranks.

    Example:
        >>> import transformers
        >>> from rowsparse.torch.transformers import SparseTrainer
        >>> class SparseSeq2SeqTrainer(SparseTrainer, transformers.Seq2SeqTrainer): ...
        >>> SparseSeq2SeqTrainer(model, arguments, train_dataset=data).train()  # doctest: +SKIP
    """

    def create_accelerator_and_postprocess(self) -> None:
        """Build the accelerator as `Trainer` does, and make it use rowsparse's wrapper."""
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _SparseAccelerator

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model as `Trainer` does, with whole tables. All ranks must call this."""
        with gathering.whole_tables(self.model, self.args.should_save):
            # The trainer of sentence-transformers would write on the other ranks too.
            if self.args.should_save or not gathering.sharded_modules(self.model):
                super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not gathering.sharded_modules(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        optimizer: Any = self.optimizer  # type: ignore[has-type]
        state = optimizer.state_dict()
        whole = gathering.whole_state(self.model, optimizer, state, self.args.should_save)
        try:
            self.optimizer = SimpleNamespace(state_dict=lambda: whole)
            super()._save_optimizer_and_scheduler(output_dir)
        finally:
            self.optimizer = optimizer

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not gathering.sharded_modules(self.model):
            return super()._load_optimizer_and_scheduler(checkpoint)
        hook = partial(gathering.own_state, self.model)
        with _unwrapped(self.optimizer).register_load_state_dict_pre_hook(hook, prepend=True):
            super()._load_optimizer_and_scheduler(checkpoint)


def _unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """Return the optimizer inside Accelerate's wrappers, which run no hooks of their own."""
    return _unwrapped(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer
