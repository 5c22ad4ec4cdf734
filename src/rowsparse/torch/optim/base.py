"""What the optimizers share: PyTorch's conventions around the methods of `rs.optim`."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from rowsparse.arrays.types import Array, Shape
from rowsparse.backends import backend, running_on
from rowsparse.backends.torch_views import torch_type
from rowsparse.dtypes import as_dtype, compute_type
from rowsparse.optim.ledger import Ledger
from rowsparse.optim.methods import Method, Options
from rowsparse.optim.motions import Motion, motion_of
from rowsparse.tensors.memory import backend_for, tensor_of, view_of
from rowsparse.torch import arrears, shards
from rowsparse.torch.gradients import gradient_view
from rowsparse.transforms.tables import Table
from rowsparse.transforms.update import Pending


class Optimizer(torch.optim.Optimizer):
    """State has PyTorch's names, so that either's `state_dict` loads into the other."""

    _method: Method

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._options(param_group)
        super().add_param_group(param_group)

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        options = {name: group.get(name, default) for name, default in self.defaults.items()}
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by rowsparse's optimizers")
        return self._method.checked(options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Nothing changes unless all are in order."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        pending, number = [], 0
        for group in self.param_groups:
            options = self._options(group)
            for p in group["params"]:
                if p.grad is not None:
                    with running_on(backend_for(p, "a parameter")):
                        pending.append((backend(), self._prepare(p, options, number)))
                number += 1
        for device, update in pending:
            with running_on(device):
                update()
        return loss

    def _prepare(self, p: torch.Tensor, options: Options, number: int) -> Pending:
        if p.layout != torch.strided or not p.is_floating_point():
            raise TypeError(f"parameter {number} must be dense and real, not {p.layout} {p.dtype}")
        assert p.grad is not None
        g, method = gradient_view(p.grad), self._method
        if g.shape != p.shape:
            raise ValueError(
                f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
            )
        old, layout = self.state.get(p, {}), method.state(options, g.shape)
        step, motion = int(old.get("step", 0)) + 1, None
        if p.grad.layout != torch.strided and not options["lazy"]:
            g, motion = _for_dense_result(p, g, motion_of(method, options), number)
        if old.get("momentum_buffer") is None:  # PyTorch starts it with the whole gradient
            options = {**options, "dampening": 0}
        owed = arrears.arrears_here(p)
        if owed and not owed.goes_on(motion, step, [old.get(name) for name in layout]):
            arrears.settle(p)
        state = {name: _fitted(p, old.get(name), name, layout[name], options) for name in layout}
        tables = [Table(view_of(x), name) for name, x in (("a parameter", p), *state.items())]
        update = method.prepare(options, step, number, g, tables)

        def commit() -> None:
            if motion:
                weight, rows = tables[0].array, g._pattern.indices
                if (owed := arrears.arrears_of(p)) is None:
                    ledger = Ledger(motion, len(p), step - 1, (options["seed"], number))
                    owed = arrears.Arrears(p, ledger, list(state.values()))
                owed.advance(weight, rows, method.rule(options, step)[1], update)
            else:
                update()
            self.state[p].update(state, step=_count(step))
            torch.autograd.graph.increment_version(p)

        return commit

    def sync(self) -> None:
        """Bring every row of every table, and of its state, up to date.

        Only a tensor that is read around its module needs this: one from `parameters()`, or one
        that was taken before the last step.
        """
        for group in self.param_groups:
            for p in group["params"]:
                arrears.sync(p)

    def state_dict(self) -> dict[str, Any]:
        """The state of a sharded table is a `DTensor`, for `torch.distributed.checkpoint`."""
        self.sync()
        spread = {
            p: s for group in self.param_groups for p in group["params"] if (s := shards.of(p))
        }
        if not shards.modules:
            return super().state_dict()
        self._fill_state()  # a checkpoint is loaded only into the tensors that are there
        saved = super().state_dict()
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            for p, key in zip(ours["params"], theirs["params"], strict=True):
                if p in spread and key in saved["state"]:
                    entry = saved["state"][key].items()
                    saved["state"][key] = {
                        k: x if k == "step" else spread[p].whole(x) for k, x in entry
                    }
        return saved

    def _fill_state(self) -> None:
        for group in self.param_groups:
            options = self._options(group)
            for p in group["params"]:
                if p.requires_grad and not self.state.get(p):
                    layout = self._method.state(options, tuple(p.shape)).items()
                    tables = {
                        name: _fitted(p, None, name, shape, options) for name, shape in layout
                    }
                    self.state[p] = {**tables, "step": _count(0)}

    def __getstate__(self) -> dict[str, Any]:
        self.sync()
        return super().__getstate__()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the optimizer in `torch.optim` that has the same name.

        PyTorch would cast the state to each parameter's type, and float32 state has to survive. So
        it is taken out after the user's first hooks have run, and put back before the last ones.
        """
        loaded: dict[torch.Tensor, dict[str, Any]] = {}
        before = [dict(group) for group in self.param_groups]
        self.sync()

        def take_out(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = list(zip(before, saved["param_groups"], strict=False))
            for ours, theirs in groups:
                options = self._options({**ours, **theirs})
                for p, key in zip(ours["params"], theirs["params"], strict=False):
                    if entry := saved["state"].get(key):
                        loaded[p] = self._loaded(p, entry, options)
            known = set(chain.from_iterable(theirs["params"] for _, theirs in groups))
            return {**saved, "state": {k: v for k, v in saved["state"].items() if k not in known}}

        def put_back(_: Any) -> None:
            self.state.update(loaded)
            for ours, group in zip(before, self.param_groups, strict=True):
                group.update({k: ours[k] for k in self.defaults if k in ours and k not in group})

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded(self, p: torch.Tensor, entry: dict[str, Any], options: Options) -> dict[str, Any]:
        shard = shards.of(p)
        state = entry = {name: shard.part(x) if shard else x for name, x in entry.items()}
        for name, shape in self._method.state(options, tuple(p.shape)).items():
            if entry.get(name) is not None:
                state[name] = _fitted(p, entry[name], name, shape, options, copy=True)
            elif name != "momentum_buffer":  # which SGD makes at its first step with momentum
                raise ValueError(f"the state lacks {name!r}: it is not {type(self).__name__}'s")
        state["step"] = _count(int(entry.get("step", 1)))
        return state


def _count(step: int) -> torch.Tensor:
    """PyTorch's optimizers need a floating-point tensor. Their float32 stops counting at 2**24."""
    return torch.scalar_tensor(step, dtype=torch.float64, device="cpu")


def _for_dense_result(
    p: torch.Tensor, g: Array, motion: Motion | str | None, number: int
) -> tuple[Array, Motion | None]:
    """The gradient to step with, and how the rows that it lacks move."""
    if motion is None:
        return g, None
    readers = arrears.readers_of(p)
    if readers == arrears.SHARED:
        return g.todense(), None
    if readers == arrears.UNWATCHED:
        motion = "no rowsparse module sees when it is read; call rowsparse.torch.convert(model)"
    if isinstance(motion, str):
        raise ValueError(
            f"parameter {number} has a sparse gradient, and the steps that its other rows miss "
            f"cannot be caught up: {motion}. Or pass lazy=True, which leaves those rows alone"
        )
    return g, motion


def _fitted(
    p: torch.Tensor, x: Any, name: str, shape: Shape, options: Options, copy: bool = False
) -> torch.Tensor:
    """A table of state for `p`: `x`, a copy of it in the right type and place, or a new one."""
    dtype = compute_type(as_dtype(p.dtype))
    if x is not None and x.shape != shape:
        raise ValueError(f"the state's {name!r} must have shape {shape}, not {tuple(x.shape)}")
    if x is not None and not copy and (x.dtype, x.device) == (torch_type(dtype), p.device):
        return x
    with running_on(backend_for(p, "a parameter")), torch.inference_mode(False):
        table = tensor_of(backend().zeros(shape, dtype))
        if x is not None:
            return table.copy_(x.detach().to_dense())
        start = options.get("initial_accumulator_value")
        return table.fill_(start) if start else table
