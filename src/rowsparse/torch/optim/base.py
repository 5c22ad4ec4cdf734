"""The base class of `rowsparse.torch.optim`, which runs an `Algorithm` by PyTorch's rules."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from inspect import Parameter
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch.optim.optimizer import ParamsT, StateDict

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import Shape
from rowsparse.backends import backend, running_on
from rowsparse.backends.gpu.conversions import torch_type
from rowsparse.backends.interrupts import complete
from rowsparse.dtypes import as_dtype, compute_type
from rowsparse.optim.algorithm import Algorithm, check_flag
from rowsparse.optim.constructor import keyword, set_constructor
from rowsparse.optim.transition import UNCHANGED, NoClosedForm, Transition, Unchanged, ZeroGradient
from rowsparse.torch import internals, shards
from rowsparse.torch.interop.gradients import gradient_view
from rowsparse.torch.table.state import Step, TableState, flush, state_of, warn
from rowsparse.torch.views import backend_for, tensor_of, view_of
from rowsparse.transforms.writable import WritableArray

# The arguments that an optimizer has beside its algorithm's options.
USUAL_ARGUMENTS = (
    keyword("foreach", None),
    keyword("differentiable", False),
    keyword("fused", None),
    keyword("lazy", False),
)

_ARGUMENT_DOCS = {
    "lazy": (
        "Whether to leave alone the rows that a sparse gradient lacks, so that no momentum or "
        "weight decay reaches them. The default, False, gives the result of dense gradients: a "
        "row's missed steps are caught up when it is next read. Where that cannot be done, every "
        "row takes each step at once, and a warning says why."
    ),
    "foreach": "Accepted as in PyTorch, and ignored, since each update is one fused pass.",
    "fused": "Accepted as in PyTorch, and ignored, since each update is one fused pass.",
    "capturable": "Must be False. A step cannot be captured in a CUDA graph.",
    "differentiable": "Must be False. Autograd cannot follow a step.",
    "decoupled_weight_decay": "Whether weight decay shrinks the weights directly, as in `AdamW`.",
}

_ParamGroup: TypeAlias = dict[str, Any]  # options by name, and the parameters under "params"


class Optimizer(torch.optim.Optimizer):
    """The base class of the PyTorch optimizers that take dense and sparse gradients together.

    A subclass names the `Algorithm` that it runs in its class statement. The state has PyTorch's
    names, so a `state_dict` loads into the namesake in `torch.optim`, and the other way round.
    """

    _algorithm_class: ClassVar[type[Algorithm]]
    _fixed_options: ClassVar[dict[str, bool]] = {}  # options that are set, and not arguments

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
            set_constructor(cls, Optimizer._start, algorithm, added, hidden, _ARGUMENT_DOCS)

    if TYPE_CHECKING:

        def __init__(self, params: ParamsT, *args: Any, **options: Any): ...

    def _start(self, params: ParamsT, **options: Any) -> None:
        """Do the constructor's work, given every option by keyword."""
        super().__init__(params, {**options, **self._fixed_options})

    def add_param_group(self, param_group: _ParamGroup) -> None:
        """Add a group of parameters, after checking its options.

        Args:
            param_group: The parameters under "params", and any options that differ for them.

        Raises:
            ValueError: If an option is out of its range, or a parameter is in another group.
            TypeError: If `param_group` is not a dict, or an option has the wrong type.
        """
        if isinstance(param_group, dict):
            self._algorithm(param_group)
        super().add_param_group(param_group)

    def _algorithm(self, group: _ParamGroup) -> Algorithm:
        """Return the algorithm for a parameter group's present options, after checking them."""
        options = {name: group.get(name, default) for name, default in self.defaults.items()}
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by rowsparse's optimizers")
        check_flag(options.get("lazy", False), "lazy")
        return self._algorithm_class.from_options(options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. All are checked before any changes.

        Args:
            closure: A function that computes the loss and its gradients, which is called first.

        Returns:
            What `closure` returned, or None without one.

        Raises:
            ValueError: If an option is out of its range, or a gradient or state has the wrong
                shape.
            TypeError: If a parameter is not a dense tensor of real floating-point numbers.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.Embedding.from_pretrained(torch.ones(3, 1), freeze=False)
            >>> optimizer = rst.optim.SGD(table.parameters(), lr=0.5)
            >>> table(torch.tensor(1)).backward()
            >>> optimizer.step()
            >>> table.weight.detach().ravel()
            tensor([1.0000, 0.5000, 1.0000])
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_all()
        return loss

    @internals.without_subclass_hooks
    def _update_all(self) -> None:
        """Check the step of every parameter that has a gradient, and then take them."""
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

    def _prepare(
        self, p: torch.Tensor, algorithm: Algorithm, lazy: bool | None, number: int
    ) -> Callable[[], None]:
        """Check one step of `p`, which is parameter `number`, and return a function that takes it.

        Pending steps are flushed first, unless this step can be added to their history.
        """
        if p.layout != torch.strided or not p.is_floating_point():
            raise TypeError(f"parameter {number} must be dense and real, not {p.layout} {p.dtype}")
        assert p.grad is not None
        g = gradient_view(p.grad)
        if g.shape != p.shape:
            raise ValueError(
                f"parameter {number} has shape {tuple(p.shape)}, but its gradient has {g.shape}"
            )
        old, layout = self.state.get(p, {}), algorithm.state_shapes(g.shape)
        step, table = int(old.get("step", 0)) + 1, state_of(p)
        others = _other_rows(algorithm) if isinstance(g, RowSparseArray) and not lazy else UNCHANGED
        if any(old.get(name) is None for name in algorithm.optional_state):
            algorithm = algorithm.for_new_state()
        given = [p, *(old.get(name) for name in layout)]
        if not (table and table.continues_with(others, step, given)):
            for x in [p, *old.values()]:
                flush(x)
        state = {
            name: _state_table(p, old.get(name), name, layout[name], algorithm) for name in layout
        }
        tensors = [p, *state.values()]
        reason = _why_every_row(others, table, tensors)
        if reason:
            flush(p)
            self._warn_once(number, reason)
        arrays = [
            WritableArray(view_of(x), name) for name, x in (("a parameter", p), *state.items())
        ]
        launch = algorithm.prepare(step, number, g, arrays, every_row=bool(reason))

        def update() -> None:
            launch()
            self.state[p].update(state, step=_step_tensor(step))
            torch.autograd.graph.increment_version(p)

        if reason or not isinstance(others, Transition):
            return partial(complete, update)
        assert table and isinstance(g, RowSparseArray)
        arguments, seed = algorithm.rule(step)[1], (algorithm.seed, number)
        deferred = Step(step, others, arguments, seed, g._pattern.indices, update)
        return partial(table.take, deferred, tensors)

    def _warn_once(self, number: int, reason: str) -> None:
        """Say why every row of parameter `number` moves at each step, unless that was said."""
        warned = vars(self).setdefault("_warned_about", set())  # which is not pickled
        if number not in warned:
            warned.add(number)
            warn(
                f"every row of parameter {number} takes each step at once, which costs about as "
                f"much as a dense step, because {reason}. Or pass lazy=True, which leaves alone "
                "the rows that a gradient lacks, and so gives another result"
            )

    @internals.without_subclass_hooks
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as PyTorch's optimizers do."""
        super().zero_grad(set_to_none)

    def sync(self) -> None:
        """Bring every row of every table, and of its state, up to date.

        Reads through PyTorch and rowsparse do that by themselves. This is for the few that cannot
        be seen, such as one of the array that a table was built from.

        Example:
            >>> import numpy as np, torch, rowsparse.torch as rst
            >>> array = np.ones((100_000, 1))
            >>> table = rst.Embedding.from_pretrained(torch.from_numpy(array), freeze=False)
            >>> optimizer = rst.optim.SGD(table.parameters(), lr=0.5, weight_decay=1.0)
            >>> table(torch.tensor(1)).backward()
            >>> optimizer.step()
            >>> optimizer.sync()
            >>> array[0]
            array([0.5])
        """
        for group in self.param_groups:
            for p in group["params"]:
                flush(p)

    def state_dict(self) -> StateDict:
        """Return the state and options in PyTorch's layout, with every row brought up to date.

        Returns:
            A dict with the keys "state" and "param_groups". The state of a sharded table is made
            of `DTensor`s, for `torch.distributed.checkpoint`.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.Embedding(3, 1)
            >>> optimizer = rst.optim.Adam(table.parameters())
            >>> table(torch.tensor(1)).backward()
            >>> optimizer.step()
            >>> sorted(optimizer.state_dict()["state"][0])
            ['exp_avg', 'exp_avg_sq', 'step']
        """
        self.sync()
        sharded = {
            p: s for group in self.param_groups for p in group["params"] if (s := shards.of(p))
        }
        if not shards.in_use():
            return super().state_dict()
        self._fill_state()  # a checkpoint is loaded only into the tensors that are there
        saved = super().state_dict()
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            for p, key in zip(ours["params"], theirs["params"], strict=True):
                if p in sharded and key in saved["state"]:
                    entry = saved["state"][key].items()
                    saved["state"][key] = {
                        k: x if k == "step" else sharded[p].whole(x) for k, x in entry
                    }
        return saved

    def _fill_state(self) -> None:
        """Give every trainable parameter that has no state yet its initial state, at step 0."""
        for group in self.param_groups:
            algorithm = self._algorithm(group)
            for p in group["params"]:
                if p.requires_grad and not self.state.get(p):
                    layout = algorithm.state_shapes(tuple(p.shape)).items()
                    tables = {
                        name: _state_table(p, None, name, shape, algorithm)
                        for name, shape in layout
                    }
                    self.state[p] = {**tables, "step": _step_tensor(0)}

    def __getstate__(self) -> dict[str, Any]:
        self.sync()
        return super().__getstate__()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a saved state. That of half-precision parameters stays float32.

        Args:
            state_dict: What `state_dict` returned, here or in the optimizer of the same name in
                `torch.optim`. Options that it lacks, such as `lazy`, keep their values.

        Raises:
            ValueError: If the groups do not match, or a table of state is missing, has the wrong
                shape, or holds another rank's rows.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.Embedding(3, 1)
            >>> optimizer = rst.optim.Adam(table.parameters())
            >>> optimizer.load_state_dict(torch.optim.Adam(table.parameters(), 0.5).state_dict())
            >>> optimizer.param_groups[0]["lr"]
            0.5
        """
        # PyTorch would cast the state to each parameter's type, and float32 state has to survive.
        # So it is taken out after the user's pre-hooks have run, and put back before post-hooks.
        loaded: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        before = [dict(group) for group in self.param_groups]
        self.sync()

        def take_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            groups = list(zip(before, saved["param_groups"], strict=False))
            for ours, theirs in groups:
                algorithm = self._algorithm({**ours, **theirs})
                for p, key in zip(ours["params"], theirs["params"], strict=False):
                    if entry := saved["state"].get(key):
                        loaded[p] = self._restored_state(p, entry, algorithm)
            known = set(chain.from_iterable(theirs["params"] for _, theirs in groups))
            return {**saved, "state": {k: v for k, v in saved["state"].items() if k not in known}}

        def put_back(_: torch.optim.Optimizer) -> None:
            self.state.update(loaded)
            for ours, group in zip(before, self.param_groups, strict=True):
                group.update({k: ours[k] for k in self.defaults if k in ours and k not in group})

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restored_state(
        self, p: torch.Tensor, entry: dict[str, torch.Tensor], algorithm: Algorithm
    ) -> dict[str, torch.Tensor]:
        """Return the state for `p` from its saved `entry`, whose tables are checked and copied."""
        shard = shards.of(p)
        state = entry = {name: shard.part(x) if shard else x for name, x in entry.items()}
        for name, shape in algorithm.state_shapes(tuple(p.shape)).items():
            if entry.get(name) is not None:
                state[name] = _state_table(p, entry[name], name, shape, algorithm, copy=True)
            elif name not in algorithm.optional_state:
                raise ValueError(f"the state lacks {name!r}: it is not {type(self).__name__}'s")
        state["step"] = _step_tensor(int(entry.get("step", 1)))
        return state


def _step_tensor(step: int) -> torch.Tensor:
    """Return a step count as the floating-point tensor that PyTorch's optimizers need.

    It is float64, because their float32 stops counting at 2**24.
    """
    return torch.scalar_tensor(step, dtype=torch.float64, device="cpu")


def _other_rows(algorithm: Algorithm) -> ZeroGradient:
    """Return what a step does to the rows that a sparse gradient lacks."""
    answer = algorithm.zero_gradient()
    if not isinstance(answer, Unchanged | Transition | NoClosedForm):
        raise TypeError(
            f"zero_gradient must return UNCHANGED, a Transition or NoClosedForm: {answer!r}"
        )
    return answer


def _why_every_row(
    others: ZeroGradient, table: TableState | None, tensors: Sequence[torch.Tensor]
) -> str | None:
    """Return why the rows without a gradient have to take the step now, or None if they need not.

    `others` is what the step does to those rows, and `tensors` are the weight and its state.
    """
    if isinstance(others, Unchanged):
        return None
    if isinstance(others, NoClosedForm):
        return f"missed steps could not be caught up: {others.reason}"
    if table is None or tensors[0].ndim != 2:
        return "it belongs to no rowsparse module; call rowsparse.torch.convert(model)"
    return table.why_not_defer(tensors)


def _state_table(
    p: torch.Tensor,
    x: torch.Tensor | None,
    name: str,
    shape: Shape,
    algorithm: Algorithm,
    copy: bool = False,
) -> torch.Tensor:
    """Return the table of state `name` for `p`, in the type and on the device that `p` needs.

    It is `x` itself if that fits and `copy` is false, and otherwise a converted copy. If `x` is
    None, it is a new table of the algorithm's initial value.
    """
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
