"""Data parallelism: every rank has the whole model."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import _find_tensors

from rowsparse.arrays.convert import zeros_of
from rowsparse.arrays.types import ROW_SPARSE, ArrayType
from rowsparse.backends import running_on
from rowsparse.tensors.accumulation import as_gradient
from rowsparse.tensors.memory import backend_for
from rowsparse.torch import arrears, shards
from rowsparse.torch.distributed.exchange import announce
from rowsparse.torch.distributed.reduction import reduce_rows
from rowsparse.torch.gradients import gradient_view

_NONE, _DENSE = -1, -2  # in the place of a gradient's number of rows
_IGNORED = "_ddp_params_and_buffers_to_ignore"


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
            others = [*(p for _, p in named if p not in sparse), *module.buffers()]
        self._tables = list(dict.fromkeys(p for _, p in named if p in sparse and not shards.of(p)))
        self._last_pass = -1
        copied = [*self._tables, *others]
        announce(
            [], f"the tables {[(tuple(x.shape), x.dtype) for x in copied]}", self.process_group
        )
        for x in copied if given.get("init_sync", True) else ():
            arrears.settle(x)
            values = x.detach().contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), group=self.process_group, group_src=0)
            x.detach().copy_(values)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        run: Any = super().forward if "reducer" in vars(self) else self.module
        result = run(*inputs, **options)
        if self._tables and self.require_backward_grad_sync and torch.is_grad_enabled():
            self._watch(result)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, result: Any) -> None:
        """Hooks on the tables would miss a rank that used none of them."""
        outputs = list(_find_tensors(result))  # type: ignore[no-untyped-call]
        if not outputs:
            raise TypeError(
                f"the model must return tensors, or lists or dicts of them, not {result!r}"
            )
        for y in outputs:
            for node in (y.grad_fn, getattr(y._base, "grad_fn", None)):
                if node:
                    node.register_prehook(self._backward_has_begun)

    def _backward_has_begun(self, _: Any) -> None:
        if self._last_pass != (current := torch._C._current_graph_task_id()):
            self._last_pass = current
            torch.autograd.Variable._execution_engine.queue_callback(self._average_tables)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _average_tables(self) -> None:
        """At the end of a backward pass, when PyTorch has started all of its own reductions."""
        group, sparse = self.process_group, {}
        for p in self._tables:
            if p.grad is not None and p.grad.layout != torch.strided:
                with running_on(backend_for(p, "a table")):
                    sparse[p] = gradient_view(p.grad)
        mine = [
            len(sparse[p]._data) if p in sparse else _NONE if p.grad is None else _DENSE
            for p in self._tables
        ]
        for p, *counts in zip(self._tables, *announce(mine, "gradients", group), strict=True):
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
                    p.grad = as_gradient(reduce_rows(g, [max(n, 0) for n in counts], group, True))

    def join_hook(self, **options: Any) -> Any:
        raise NotImplementedError("join does not cover the tables; give every rank as many steps")
