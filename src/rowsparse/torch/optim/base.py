"""What the optimizers share: PyTorch's conventions around the methods of `rs.optim`."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from rowsparse.arrays.types import Shape
from rowsparse.backends import backend, running_on
from rowsparse.dtypes import as_dtype, compute_type
from rowsparse.optim.methods import Method, Options
from rowsparse.tensors.memory import backend_for, tensor_of, torch_type, view_of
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
        if (
            p.grad.layout != torch.strided
            and not options["lazy"]
            and method.moves_all_rows(options)
        ):
            raise ValueError("pass lazy=True")
        old, layout = self.state.get(p, {}), method.state(options, g.shape)
        step = int(old.get("step", 0)) + 1
        state = {name: _fitted(p, old.get(name), name, layout[name], options) for name in layout}
        tables = [Table(view_of(x), name) for name, x in (("a parameter", p), *state.items())]
        fresh = not all(old.get(name) is not None for name in layout)
        update = method.prepare(options, step, number, g, tables, fresh)

        def commit() -> None:
            update()
            self.state[p].update(
                state, step=torch.scalar_tensor(step, dtype=torch.float64, device="cpu")
            )
            torch.autograd.graph.increment_version(p)

        return commit

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the optimizer in `torch.optim` that has the same name.

        PyTorch would cast the state to each parameter's type, and float32 state has to survive. So
        it is taken out after the user's first hooks have run, and put back before the last ones.
        """
        loaded: dict[torch.Tensor, dict[str, Any]] = {}
        before = [dict(group) for group in self.param_groups]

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
        state = dict(entry)
        for name, shape in self._method.state(options, tuple(p.shape)).items():
            if entry.get(name) is not None:
                state[name] = _fitted(p, entry[name], name, shape, options, copy=True)
            elif name != "momentum_buffer":  # which SGD makes at its first step with momentum
                raise ValueError(f"the state lacks {name!r}: it is not {type(self).__name__}'s")
        state["step"] = torch.scalar_tensor(
            int(entry.get("step", 1)), dtype=torch.float64, device="cpu"
        )
        return state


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
