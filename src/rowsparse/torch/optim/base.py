"""The base class of `rowsparse.torch.optim`, which runs an `Algorithm` by PyTorch's rules."""

from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch.optim.optimizer import ParamsT, StateDict

from rowsparse.engine.tensor_support import uncompiled
from rowsparse.optim.algorithm import Algorithm, check_flag
from rowsparse.optim.constructor import keyword, set_constructor
from rowsparse.torch import internals, shards
from rowsparse.torch.optim.state import state_table, step_tensor
from rowsparse.torch.optim.step import OptimizerStep
from rowsparse.torch.table.dynamic import digest_of
from rowsparse.torch.table.resizing import with_height
from rowsparse.torch.table.state import flush, own_state, state_of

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

_DIGEST = "keys_digest"  # in the saved state of a dynamic table

_ParamGroup: TypeAlias = dict[str, Any]  # options by name, and the parameters under "params"


class Optimizer(torch.optim.Optimizer):
    """The base class of the PyTorch optimizers that take dense and sparse gradients together.

    A subclass names the `Algorithm` that it runs in its class statement. The state has PyTorch's
    names, so a `state_dict` loads into the namesake in `torch.optim`, and the other way round.
    """

    _algorithm_class: ClassVar[type[Algorithm]]
    _fixed_options: ClassVar[dict[str, bool]] = {}  # options that are set, and not arguments
    _dynamic: tuple[torch.Tensor, ...] = ()  # the parameters that are dynamic tables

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
        self._follow([p for p in param_group["params"] if _is_dynamic(p)])

    def _follow(self, tables: list[torch.Tensor]) -> None:
        """Have these dynamic tables call `_fit_state` whenever their rows change."""
        self._dynamic = (*self._dynamic, *tables)
        for p in tables:
            own_state(p).make_dynamic().optimizers.add(self)

    def _fit_state(self, p: torch.Tensor, new_rows: torch.Tensor | None = None) -> None:
        """Give a dynamic table's state the table's height, and reset it in `new_rows`."""
        state = self.state.get(p, {})
        for name, x in state.items():
            if name != "step" and x is not None and (len(x) != len(p) or new_rows is not None):
                groups = (g for g in self.param_groups if any(q is p for q in g["params"]))
                start = self._algorithm(next(groups, {})).initial_state
                if len(x) != len(p):
                    flush(x)
                    x = state[name] = with_height(x, len(p), start)
                if new_rows is not None:
                    x.data[new_rows] = start

    def _algorithm(self, group: _ParamGroup) -> Algorithm:
        """Return the algorithm for a parameter group's present options, after checking them."""
        options = {name: group.get(name, default) for name, default in self.defaults.items()}
        if isinstance(rate := options.get("lr"), torch.Tensor) and rate.numel() == 1:
            options["lr"] = rate.item()
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by rowsparse's optimizers")
        check_flag(options.get("lazy", False), "lazy")
        return self._algorithm_class.from_options(options)

    @internals.with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. All are checked before any changes.

        Args:
            closure: A function that computes the loss and its gradients, which is called first.

        Returns:
            What `closure` returned, or None without one.

        Raises:
            ValueError: If an option is out of its range, or a gradient or state has the wrong
                shape.
            TypeError: If a parameter is not a dense tensor of floating-point or complex numbers.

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
        for p in self._dynamic:
            own_state(p).make_dynamic().confirm()
        step, number = OptimizerStep(self.state, vars(self).setdefault("_warned_about", set())), 0
        for group in self.param_groups:
            algorithm, lazy = self._algorithm(group), group.get("lazy", self.defaults.get("lazy"))
            step.add_group(group["params"], number, algorithm, bool(lazy))
            number += len(group["params"])
        step.take()
        for p in self._dynamic:
            own_state(p).make_dynamic().is_applied = True

    @uncompiled
    @internals.without_subclass_hooks
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as PyTorch's optimizers do."""
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = None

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
        if shards.in_use():
            self._fill_state()  # a checkpoint is loaded only into the tensors that are there
        saved = super().state_dict()
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            for p, key in zip(ours["params"], theirs["params"], strict=True):
                entry = saved["state"].get(key)
                if entry and shards.in_use() and (shard := shards.of(p)):
                    saved["state"][key] = {
                        k: x if k == "step" else shard.whole(x) for k, x in entry.items()
                    }
                elif entry and _is_dynamic(p):
                    link = own_state(p).make_dynamic()
                    digest = torch.tensor(link.awaited or digest_of(link.keys), device="cpu")
                    saved["state"][key] = {**entry, _DIGEST: digest}
        return saved

    def _fill_state(self) -> None:
        """Give every trainable parameter that has no state yet its initial state, at step 0."""
        for group in self.param_groups:
            algorithm = self._algorithm(group)
            for p in group["params"]:
                if p.requires_grad and not self.state.get(p):
                    layout = algorithm.state_shapes(tuple(p.shape)).items()
                    tables = {
                        name: state_table(p, None, name, shape, algorithm) for name, shape in layout
                    }
                    self.state[p] = {**tables, "step": step_tensor(0)}

    def __getstate__(self) -> dict[str, Any]:
        self.sync()
        return {**super().__getstate__(), **({"_dynamic": self._dynamic} if self._dynamic else {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: x for key, x in state.items() if key != "_dynamic"})
        self._follow(list(state.get("_dynamic", ())))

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
            for p in self._dynamic:
                digest = loaded.get(p, {}).pop(_DIGEST, None)
                own_state(p).make_dynamic().awaited = None if digest is None else digest.tolist()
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
        size = tuple(p.shape)
        if _is_dynamic(p):  # The table may be loaded, and so get its height, after this.
            if getattr(entry.get(_DIGEST), "shape", None) != (2,):
                raise ValueError(f"the state lacks {_DIGEST!r}: it is not a dynamic table's")
            size = int(entry[_DIGEST][0]), *size[1:]
        for name, shape in algorithm.state_shapes(size).items():
            if entry.get(name) is not None:
                state[name] = state_table(p, entry[name], name, shape, algorithm, copy=True)
            elif name not in algorithm.optional_state:
                raise ValueError(f"the state lacks {name!r}: it is not {type(self).__name__}'s")
        state["step"] = step_tensor(int(entry.get("step", 1)))
        return state


def _is_dynamic(p: torch.Tensor) -> bool:
    state = state_of(p)
    return state is not None and state.dynamic is not None
