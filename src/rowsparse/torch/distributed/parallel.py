"""Data parallelism: every rank has the whole model."""

import inspect
import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import _find_tensors

from rowsparse.arrays.base import Array
from rowsparse.arrays.construction import zeros_of
from rowsparse.arrays.types import ROW_SPARSE, ArrayType
from rowsparse.backends import running_on
from rowsparse.torch import pending_steps, shards
from rowsparse.torch.distributed.exchange import all_gather_counts
from rowsparse.torch.distributed.reduction import reduce_rows
from rowsparse.torch.interop.accumulation import as_gradient
from rowsparse.torch.interop.gradients import gradient_view
from rowsparse.torch.interop.views import backend_for, tensor_of

_NONE, _DENSE = -1, -2  # in the place of a gradient's number of rows
_IGNORED = "_ddp_params_and_buffers_to_ignore"


def _on_gradient(wrapper: Any, _: torch.Tensor) -> None:
    if (model := wrapper()) is not None and model._reduction_due:
        model._queue()


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """PyTorch's, with its arguments, for the dense parameters. Tables are averaged by their rows.

    A table may be unused on some or all ranks. Sharded tables are left to themselves.
    """

    def __init__(self, module: nn.Module, *args: Any, **options: Any):
        given = inspect.signature(super().__init__).bind(module, *args, **options).arguments
        ignored = set(getattr(module, _IGNORED, ()))
        sparse = {
            m._parameters.get("weight")
            for m in module.modules()
            if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        named = [
            (n, p) for n, p in module.named_parameters(remove_duplicate=False) if n not in ignored
        ]
        if any(p.requires_grad and p not in sparse for _, p in named):
            names = [name for name, p in named if p in sparse]
            setattr(module, _IGNORED, {*ignored, *names, *(f".{name}" for name in names)})
            try:
                super().__init__(module, *args, **options)
            finally:
                setattr(module, _IGNORED, ignored)
            others = []
        else:  # PyTorch refuses a model that leaves it nothing to do
            nn.Module.__init__(self)
            mesh: Any = given.get("device_mesh")
            world: Any = dist.group.WORLD
            self.process_group = mesh.get_group() if mesh else given.get("process_group") or world
            self.module, self.require_backward_grad_sync = module, True
            self.device_ids = self.output_device = None
            others = [*(p for _, p in named if p not in sparse), *module.buffers()]
        self._tables = list(dict.fromkeys(p for _, p in named if p in sparse and not shards.of(p)))
        self._limited = [
            m
            for m in module.modules()
            if getattr(m, "sparse", False) and getattr(m, "max_norm", None) is not None
        ]
        self._watched: dict[torch.Tensor, Any] = {}
        self._reduction_due = self._queued = (
            False  # whether a reduction is due, and has been arranged
        )
        self._give_shards_their_own_group()
        copied = [*self._tables, *others]
        all_gather_counts(
            [], f"the tables {[(tuple(x.shape), x.dtype) for x in copied]}", self.process_group
        )
        for x in copied if given.get("init_sync", True) else ():
            pending_steps.flush(x)
            values = x.detach().contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), group=self.process_group, group_src=0)
            x.detach().copy_(values)

    def _give_shards_their_own_group(self) -> None:
        """Ranks that use other parameters start PyTorch's reductions and ours in other orders."""
        sharded: list[Any] = [m for m in self.module.modules() if m in shards.modules]
        ranks = dist.get_process_group_ranks(self.process_group)
        for module in sharded:
            if dist.get_process_group_ranks(module._shard.group or dist.group.WORLD) != ranks:
                raise ValueError("a sharded table must be spread over the ranks of process_group")
        if sharded and "reducer" in vars(self):
            options = self.process_group._get_backend(sharded[0]._table().device).options
            channel = dist.new_group(
                ranks,
                options._timeout,
                dist.get_backend(self.process_group),
                use_local_synchronization=len(ranks) < dist.get_world_size(),
            )
            for module in sharded:
                module._lookup_group = channel

    def __getstate__(self) -> Any:
        if "reducer" in vars(self):
            return {**super().__getstate__(), "_watched": {}}  # type: ignore[no-untyped-call]
        return {**vars(self), "_watched": {}, "process_group": None}

    def __setstate__(self, state: Any) -> None:
        parent: Any = nn.Module if "process_group" in state else nn.parallel.DistributedDataParallel
        parent.__setstate__(self, state)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        run: Any = super().forward if "reducer" in vars(self) else self.module
        result = run(*inputs, **options)
        if self._tables and torch.is_grad_enabled():
            self._watch(result)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, result: Any) -> None:
        """A loss may go around the results, and a rank may reach none of the parameters."""
        self._reduction_due, self._queued = self.require_backward_grad_sync, False
        if not self._reduction_due:
            return
        for p in self.module.parameters():
            if p.requires_grad and p not in self._watched:
                hook = partial(_on_gradient, weakref.ref(self))
                self._watched[p] = p.register_post_accumulate_grad_hook(hook)
        for y in _find_tensors(result):  # type: ignore[no-untyped-call]
            for node in (y.grad_fn, getattr(y._base, "grad_fn", None)):
                if node:
                    node.register_prehook(self._on_result)

    def _on_result(self, _: Any) -> None:
        if torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
            self._queue()  # this is `backward`, and not `autograd.grad`

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average_tables)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _average_tables(self) -> None:
        """At the end of a backward pass, when PyTorch has started all of its own reductions."""
        self._reduction_due = self._queued = False
        group, sparse = self.process_group, {}
        for p in self._tables:
            if p.grad is not None and p.grad.layout != torch.strided:
                with running_on(backend_for(p, "a table")):
                    sparse[p] = gradient_view(p.grad)
        mine = [
            len(sparse[p]._data) if p in sparse else _NONE if p.grad is None else _DENSE
            for p in self._tables
        ]
        for p, *counts in zip(
            self._tables, *all_gather_counts(mine, "gradients", group), strict=True
        ):
            if _DENSE in counts:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                dist.all_reduce(p.grad.div_(len(counts)), group=group)
            elif max(counts) != _NONE:
                with running_on(backend_for(p, "a table")):
                    g = (
                        sparse[p]
                        if p in sparse
                        else zeros_of(ArrayType(p.shape, p.dtype, ROW_SPARSE))
                    )
                    g = reduce_rows(g, [max(n, 0) for n in counts], group, True)
                    p.grad = as_gradient(g)
                    self._renorm(p, g._pattern.indices)

    def _renorm(self, table: torch.Tensor, rows: Array) -> None:
        """`max_norm` changes the rows that are read, so it has to see those of the other ranks."""
        for module in self._limited:
            if module._parameters["weight"] is table:
                ids = tensor_of(rows)
                module(ids if isinstance(module, nn.Embedding) else ids[:, None])

    def join_hook(self, **options: Any) -> Any:
        raise NotImplementedError("join does not cover the tables; give every rank as many steps")
