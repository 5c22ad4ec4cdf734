"""What the optimizers share: PyTorch's conventions around the methods of `rs.optim`."""

from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend, running_on
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.dtypes import as_dtype, compute_type
from rowsparse.optim.algorithm import Algorithm, check_flag
from rowsparse.optim.constructor import keyword, set_constructor
from rowsparse.optim.step_history import StepHistory
from rowsparse.optim.transition import NoClosedForm, Transition, Unchanged, ZeroGradient
from rowsparse.torch import pending_steps, shards
from rowsparse.torch.interop.gradients import gradient_view
from rowsparse.torch.interop.views import backend_for, tensor_of, view_of
from rowsparse.transforms.update import PreparedUpdate
from rowsparse.transforms.writable import WritableArray

# The arguments that an optimizer has beside its algorithm's options.
USUAL_ARGUMENTS = (
    keyword("foreach", None),
    keyword("differentiable", False),
    keyword("fused", None),
    keyword("lazy", False),
)


class Optimizer(torch.optim.Optimizer):
    """State has PyTorch's names, so that either's `state_dict` loads into the other."""

    _algorithm_class: ClassVar[type[Algorithm]]
    _fixed_options: ClassVar[dict[str, bool]] = {}  # that are not arguments

    def __init_subclass__(
        cls,
        algorithm: type[Algorithm] | None = None,
        added: Sequence[Parameter] = USUAL_ARGUMENTS,
        hidden: Collection[str] = (),
        **others: Any,
    ):
        """Make a subclass run `algorithm`, with the constructor that `set_constructor` gives it."""
        super().__init_subclass__(**others)
        if algorithm is not None:
            cls._algorithm_class = algorithm
            set_constructor(cls, Optimizer._start, algorithm, added, hidden)

    if TYPE_CHECKING:

        def __init__(self, params: Any, *args: Any, **options: Any): ...

    def _start(self, params: Any, **options: Any) -> None:
        """Do the constructor's work, given every option by keyword."""
        super().__init__(params, {**options, **self._fixed_options})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._algorithm(param_group)
        super().add_param_group(param_group)

    def _algorithm(self, group: dict[str, Any]) -> Algorithm:
        """Return the algorithm for a parameter group's present options, after checking them."""
        options = {name: group.get(name, default) for name, default in self.defaults.items()}
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by rowsparse's optimizers")
        check_flag(options.get("lazy", False), "lazy")
        return self._algorithm_class.from_options(options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Nothing changes unless all are in order."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        updates, number = [], 0
        for group in self.param_groups:
            algorithm, lazy = self._algorithm(group), group.get("lazy", self.defaults.get("lazy"))
            for p in group["params"]:
                if p.grad is not None:
                    with running_on(backend_for(p, "a parameter")):
                        updates.append((backend(), self._prepare(p, algorithm, lazy, number)))
                number += 1
        for device, update in updates:
            with running_on(device):
                update()
        return loss

    def _prepare(
        self, p: torch.Tensor, algorithm: Algorithm, lazy: bool, number: int
    ) -> PreparedUpdate:
        if p.layout != torch.strided or not p.is_floating_point():
            raise TypeError(f"parameter {number} must be dense and real, not {p.layout} {p.dtype}")
        assert p.grad is not None
        g = gradient_view(p.grad)
        if g.shape != p.shape:
            raise ValueError(
                f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
            )
        old, layout = self.state.get(p, {}), algorithm.state_shapes(g.shape)
        step, transition = int(old.get("step", 0)) + 1, None
        if p.grad.layout != torch.strided and not lazy:
            g, transition = _for_dense_result(p, g, algorithm.zero_gradient(), number)
        if any(old.get(name) is None for name in algorithm.optional_state):
            algorithm = algorithm.for_new_state()
        pending = pending_steps.on_this_backend(p)
        if pending and not pending.continues_with(
            transition, step, [old.get(name) for name in layout]
        ):
            pending_steps.flush(p)
        state = {name: _fitted(p, old.get(name), name, layout[name], algorithm) for name in layout}
        tables = [
            WritableArray(view_of(x), name) for name, x in (("a parameter", p), *state.items())
        ]
        update = algorithm.prepare(step, number, g, tables)

        def commit() -> None:
            if transition:
                weight, rows = tables[0].array, g._pattern.indices
                if (pending := pending_steps.of(p)) is None:
                    history = StepHistory(transition, len(p), step - 1, (algorithm.seed, number))
                    pending = pending_steps.PendingSteps(p, history, list(state.values()))
                pending.advance(weight, rows, algorithm.rule(step)[1], update)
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
                pending_steps.sync(p)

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
            algorithm = self._algorithm(group)
            for p in group["params"]:
                if p.requires_grad and not self.state.get(p):
                    layout = algorithm.state_shapes(tuple(p.shape)).items()
                    tables = {
                        name: _fitted(p, None, name, shape, algorithm) for name, shape in layout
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
                algorithm = self._algorithm({**ours, **theirs})
                for p, key in zip(ours["params"], theirs["params"], strict=False):
                    if entry := saved["state"].get(key):
                        loaded[p] = self._loaded(p, entry, algorithm)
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

    def _loaded(
        self, p: torch.Tensor, entry: dict[str, Any], algorithm: Algorithm
    ) -> dict[str, Any]:
        shard = shards.of(p)
        state = entry = {name: shard.part(x) if shard else x for name, x in entry.items()}
        for name, shape in algorithm.state_shapes(tuple(p.shape)).items():
            if entry.get(name) is not None:
                state[name] = _fitted(p, entry[name], name, shape, algorithm, copy=True)
            elif name not in algorithm.optional_state:
                raise ValueError(f"the state lacks {name!r}: it is not {type(self).__name__}'s")
        state["step"] = _count(int(entry.get("step", 1)))
        return state


def _count(step: int) -> torch.Tensor:
    """PyTorch's optimizers need a floating-point tensor. Their float32 stops counting at 2**24."""
    return torch.scalar_tensor(step, dtype=torch.float64, device="cpu")


def _for_dense_result(
    p: torch.Tensor, g: Array, zero_gradient: ZeroGradient, number: int
) -> tuple[Array, Transition | None]:
    """Return the gradient to step with, and the transition for the rows that it lacks, if any."""
    if isinstance(zero_gradient, Unchanged):
        return g, None
    if not isinstance(zero_gradient, Transition | NoClosedForm):
        raise TypeError(
            f"zero_gradient must return UNCHANGED, a Transition or NoClosedForm: {zero_gradient!r}"
        )
    readers = pending_steps.readers_of(p)
    if readers == pending_steps.SHARED:
        return g.todense(), None
    if readers == pending_steps.NO_MODULE_OF_OURS:
        zero_gradient = NoClosedForm(
            "no rowsparse module sees when it is read; call rowsparse.torch.convert(model)"
        )
    if isinstance(zero_gradient, NoClosedForm):
        raise ValueError(
            f"parameter {number} has a sparse gradient, and the steps that its other rows miss "
            f"cannot be caught up: {zero_gradient.reason}. "
            "Or pass lazy=True, which leaves those rows alone"
        )
    return g, zero_gradient


def _fitted(
    p: torch.Tensor, x: Any, name: str, shape: Shape, algorithm: Algorithm, copy: bool = False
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
        start = algorithm.initial_state
        return table.fill_(start) if start else table
