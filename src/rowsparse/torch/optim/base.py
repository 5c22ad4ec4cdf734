"""The base class of `rowsparse.torch.optim`, which runs an `Algorithm` by PyTorch's rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import Parameter
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch.optim.optimizer import ParamsT, StateDict

from rowsparse.backends.interrupts import without_ctrl_c
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.optim.algorithm import Algorithm, check_flag, is_immutable
from rowsparse.optim.constructor import keyword, set_constructor
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import accumulator_of_table
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.dense_compat.gradient import settle
from rowsparse.torch.lookup import indexed_weight
from rowsparse.torch.optim.local_parts import LocalParts, any_state_table
from rowsparse.torch.optim.stacked_state import unstacked, with_layout
from rowsparse.torch.optim.state import (
    STATE_DTYPE_DOC,
    loaded_options,
    step_tensor,
    with_state_dtype,
)
from rowsparse.torch.optim.step import KeptGroup, OptimizerStep
from rowsparse.torch.optim.update import GroupRule
from rowsparse.torch.ranks import dtensors
from rowsparse.torch.table import share
from rowsparse.torch.table.memory import copy_of, folder_of
from rowsparse.torch.table.store import (
    State,
    Store,
    flush,
    own_store,
    store_of,
    stores_of,
    unwatched_state,
    was_a_table,
    with_locks,
)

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
    "state_dtype": STATE_DTYPE_DOC,
    "foreach": "Accepted as in PyTorch, and ignored, since each update is one fused pass.",
    "fused": "Accepted as in PyTorch, and ignored, since each update is one fused pass.",
    "capturable": "Must be False. A step cannot be captured in a CUDA graph.",
    "differentiable": "Must be False. Autograd cannot follow a step.",
    "decoupled_weight_decay": "Whether weight decay shrinks the weights directly, as in `AdamW`.",
}

hook.read_sparsely = indexed_weight.read_sparsely

_ParamGroup: TypeAlias = dict[str, Any]  # options by name, and the parameters under "params"

_Repeats = list[tuple[int, torch.Tensor, GroupRule]]  # parameters that need a further step

_parameters_of = itemgetter("params")
_shares_state = ContextVar("shares_state", default=False)


@contextmanager
def sharing_state() -> Iterator[None]:
    """Let `state_dict` and `load_state_dict` pass this rank's tensors as they are, with no copy.

    The caller then answers for which rank and which keys their rows belong to.
    """
    token = _shares_state.set(True)
    try:
        yield
    finally:
        _shares_state.reset(token)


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
            added = [*added, keyword("state_dtype", None)]
            set_constructor(cls, Optimizer._start, algorithm, added, hidden, _ARGUMENT_DOCS)

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """Return no class, which hides ours from libraries that list every optimizer by its name.

        PyKEEN does that on import, and fails if it meets a second `Adam`.
        """
        return []

    if TYPE_CHECKING:

        def __init__(self, params: ParamsT, *args: Any, **options: Any): ...

    def _start(self, params: ParamsT, **options: Any) -> None:
        """Initialize the optimizer. The generated constructor calls this with every option."""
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
        self._follow(param_group["params"])

    def _follow(self, parameters: Iterable[torch.Tensor]) -> None:
        """Register with the stores of those parameters that are tables, or copies of tables."""
        for p in parameters:
            if store_of(p) or was_a_table(p):
                own_store(p).add_follower(p, self)
                accumulator_of_table(p)

    def _all_parameters(self) -> list[torch.Tensor]:
        return [*chain.from_iterable(map(_parameters_of, self.param_groups))]

    def _stores(self) -> list[Store]:
        """Return the stores of those parameters that are tables."""
        return stores_of(self._all_parameters())

    def _row_state(self, p: torch.Tensor) -> tuple[State, float]:
        """Return the state of `p` and its initial value, for a store whose rows change."""
        return (state, self._initial_state(p)) if (state := self.state.get(p)) else ({}, 0.0)

    def _initial_state(self, p: torch.Tensor) -> float:
        """Return the value at which the tables in the state of `p` start."""
        groups = (g for g in self.param_groups if any(q is p for q in g["params"]))
        return self._algorithm(next(groups, {})).initial_state

    def _algorithm(self, group: _ParamGroup) -> Algorithm:
        """Return the algorithm for a parameter group's present options, after checking them."""
        options = {name: group.get(name, default) for name, default in self.defaults.items()}
        if isinstance(rate := options.get("lr"), torch.Tensor) and rate.numel() == 1:
            options["lr"] = rate.item()
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by rowsparse's optimizers")
        check_flag(options.get("lazy", False), "lazy")
        algorithm = self._algorithm_class.from_options(options)
        return with_state_dtype(algorithm, options.get("state_dtype"))

    def _rule(self, number: int, group: _ParamGroup) -> GroupRule:
        """Return a parameter group's rule, which is cached while its options stay the same."""
        options = [*map(group.get, self.defaults, self.defaults.values())]
        rules = vars(self).setdefault("_rules", {})
        if number in rules and all(map(is_, options, rules[number][0])):
            return rules[number][1]
        rule = GroupRule.of(
            self._algorithm(group), group.get("lazy", self.defaults.get("lazy", False))
        )
        if all(is_immutable(x) or type(x) is torch.dtype for x in options):
            rules[number] = options, rule
        return rule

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
        stores = stores_of(parameters := self._all_parameters())
        is_spread = len(stores) < len(parameters) and dtensors.has_any(parameters)
        with_locks(stores, self._update_parts if is_spread else self._update_all, stores)
        return loss

    def _update_parts(self, stores: list[Store]) -> None:
        """Take the step, with this rank's part standing in for each `DTensor`."""
        parts = LocalParts(self.state, vars(self).setdefault("_stand_ins", {}))
        try:
            self._update_all(stores, parts)
        finally:
            without_ctrl_c(parts.finish)

    @internals.without_subclass_hooks
    def _update_all(self, stores: list[Store], parts: LocalParts | None = None) -> None:
        """Check the step of every parameter that has a gradient, and then take them."""
        if len(stores) != vars(self).get("_stores_followed"):  # as after a later `convert`
            share.refuse_replicas(self._all_parameters())
            self._follow(self._all_parameters())
            vars(self)["_stores_followed"] = len(stores)
        for store in stores:
            if store.loaded_digest:
                store.confirm_state()
        step, repeats = self._checked_step(parts)
        if put_off := step.overlapping():
            del step  # whose views would count as aliases of the tables
            step, repeats = self._checked_step(parts, put_off)
        if repeats:
            return self._step_repeatedly(step, repeats, stores, parts)
        step.take(stores)

    def _checked_step(
        self, parts: LocalParts | None, put_off: Container[int] = ()
    ) -> tuple[OptimizerStep, _Repeats]:
        if (found := self.__dict__.get("_found")) is None:
            found = vars(self)["_found"] = {}, defaultdict[int, KeptGroup](KeptGroup)
        (reporters, kept), number = found, 0
        if len(kept) > len(self.param_groups):  # which would keep a removed group's tensors alive
            kept.clear()
        states, sums = (parts.states, parts.sums) if parts else (self.state, None)
        step = OptimizerStep(states, reporters, put_off, sums)
        repeats: _Repeats = []
        for k, group in enumerate(self.param_groups):
            rule, parameters = self._rule(k, group), group["params"]
            own = parts.of(parameters, rule) if parts else parameters
            repeats += step.add_group(own, number, rule, kept[k])
            number += len(parameters)
        return step, repeats

    def _step_repeatedly(
        self, step: OptimizerStep, repeats: _Repeats, stores: list[Store], parts: LocalParts | None
    ) -> None:
        """Take `step`, and then a separate one for each parameter that could not be part of it.

        Such a parameter is listed twice, or shares memory with another. As in PyTorch, a momentum
        buffer that was missing before `step` starts anew in each of these steps.
        """
        states, sums = (parts.states, parts.sums) if parts else (self.state, None)
        present = {p: {k for k, x in states[p].items() if x is not None} for _, p, _ in repeats}
        step.take(stores)
        for number, p, rule in repeats:
            if missing := set(rule.algorithm.optional_state) - present[p]:
                flush(p)
                states[p].update(dict.fromkeys(missing))
            step = OptimizerStep(states, vars(self)["_found"][0], (), sums)
            step.add_group([p], number, rule, KeptGroup())
            step.take(stores)

    @uncompiled
    @internals.without_subclass_hooks
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as PyTorch's optimizers do."""
        if not set_to_none:
            for p in self._all_parameters():
                if (g := p.grad) is not None:
                    g = g.requires_grad_(False) if settle(g).grad_fn is None else g.detach_()
                    settle(g.zero_())
            return
        for group in self.param_groups:
            for p in group["params"]:
                store = p.__dict__.get(hook.ATTRIBUTE)
                if type(store) is Store and store.gradient_parts:  # as the property would, sooner
                    with store.lock:
                        hook.store_gradient(p, None)
                        store.gradient_parts.clear()
                else:
                    p.grad = None

    def sync(self) -> None:
        """Bring every row of every table, and of its state, up to date.

        Reads through PyTorch and rowsparse do that by themselves. Call this to choose when the time
        is spent, or before native code reads a table through its address.

        Example:
            >>> import ctypes, torch, rowsparse.torch as rst
            >>> table = rst.Embedding.from_pretrained(torch.ones(200_000, 1), freeze=False)
            >>> optimizer = rst.optim.SGD(table.parameters(), lr=0.5, weight_decay=1.0)
            >>> table(torch.tensor(1)).backward()
            >>> optimizer.step()
            >>> optimizer.sync()
            >>> ctypes.c_float.from_address(table.weight.data_ptr()).value
            0.5
        """
        for p in self._all_parameters():
            flush(p)

    def state_dict(self) -> StateDict:
        """Return the state and options in PyTorch's layout, with every row brought up to date.

        Returns:
            A dict with the keys "state" and "param_groups". The state of a sharded table is made
            of `DTensor` objects, for `torch.distributed.checkpoint`.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.Embedding(3, 1)
            >>> optimizer = rst.optim.Adam(table.parameters())
            >>> table(torch.tensor(1)).backward()
            >>> optimizer.step()
            >>> sorted(optimizer.state_dict()["state"][0])
            ['exp_avg', 'exp_avg_sq', 'step']
        """
        return with_locks(self._stores(), self._saved)

    def _saved(self) -> StateDict:
        self.sync()
        if _shares_state.get():
            return super().state_dict()
        if share.in_use():
            self._fill_state()  # A distributed checkpoint is loaded only into what is there.
        saved = super().state_dict()
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            for p, key in zip(ours["params"], theirs["params"], strict=True):
                if (entry := saved["state"].get(key)) and (store := store_of(p)):
                    saved["state"][key] = store.saved_state(entry)
        return with_layout(saved, self.param_groups)

    def _fill_state(self) -> None:
        """Give every trainable parameter that has no state yet its initial state, at step 0."""
        for group in self.param_groups:
            algorithm = self._algorithm(group)
            for p in group["params"]:
                if p.requires_grad and not self.state.get(p):
                    layout = algorithm.state_shapes(tuple(p.shape)).items()
                    tables = {
                        name: any_state_table(p, None, name, shape, algorithm)
                        for name, shape in layout
                    }
                    self.state[p] = {**tables, "step": step_tensor(0)}

    def __getstate__(self) -> dict[str, Any]:
        return with_locks(self._stores(), self._pickled)

    def _pickled(self) -> dict[str, Any]:
        """Return the attributes. The state of a dynamic table is a copy, with its keys' digest.

        If another thread evicts keys between the pickling of table and optimizer, the digest makes
        the restored pair raise, where it would give keys the state of others.
        """
        self.sync()
        state = super().__getstate__()
        if tables := [p for p in self._all_parameters() if store_of(p)]:
            views = {p: unwatched_state(self.state[p]) for p in tables if p in self.state}
            digests = []
            for p, own in views.items():
                if index := own_store(p).index:
                    own.update(
                        {
                            k: copy_of(x, folder_of(x))
                            for k, x in own.items()
                            if getattr(x, "ndim", 0)
                        }
                    )
                    digests.append((p, own_store(p).loaded_digest or index.digest()))
            state |= {
                "state": defaultdict(dict, {**self.state, **views}),
                "_rowsparse_tables": tables,
                "_rowsparse_digests": digests,
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # The modules may be restored after this. Release 0.2.0 listed only dynamic tables.
        tables = [*state.pop("_rowsparse_tables", ()), *state.pop("_dynamic", ())]
        digests = state.pop("_rowsparse_digests", ())
        super().__setstate__(state)
        for p in tables:
            own_store(p)
        for p, digest in digests:
            own_store(p).loaded_digest = digest
        self._follow(self._all_parameters())

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a saved state, which is not cast to the parameters' types.

        Args:
            state_dict: What `state_dict` returned, here or in the optimizer of the same name in
                `torch.optim`. Options that it lacks, such as `lazy`, keep their values. So does a
                `state_dtype` other than None, to which the state is converted. The state of a
                collection with `stack=True` also loads for the same tables unstacked.

        Raises:
            ValueError: If the groups do not match, or a table of state is missing, has the wrong
                shape, or holds another rank's rows. Also if it is not clear which tables the
                state of a stack is for. Nothing has changed by then.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.Embedding(3, 1)
            >>> optimizer = rst.optim.Adam(table.parameters())
            >>> optimizer.load_state_dict(torch.optim.Adam(table.parameters(), 0.5).state_dict())
            >>> optimizer.param_groups[0]["lr"]
            0.5
        """
        with_locks(self._stores(), self._load_or_keep, state_dict)

    def _load_or_keep(self, state_dict: StateDict) -> None:
        """Load a state, or keep the present one whole if anything interrupts that."""
        self.sync()
        before = {"state": self.state, "param_groups": self.param_groups}
        digests = {store: store.loaded_digest for store in self._stores()}
        try:
            self._load(state_dict)
        except BaseException:
            vars(self).update(before)
            for store, digest in digests.items():
                store.loaded_digest = digest
            raise

    def _load(self, state_dict: StateDict) -> None:
        # PyTorch would cast the state to each parameter's type, and float32 state has to survive.
        # So it is taken out after the user's pre-hooks have run, and put back before post-hooks.
        loaded: dict[torch.Tensor, State] = {}
        digests: dict[Store | None, list[int] | None] = {}
        before = [dict(group) for group in self.param_groups]

        def take_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            if not _shares_state.get():  # A checkpoint has matched the tables by their names.
                saved = unstacked(saved, before, self._algorithm)
            kept = map(loaded_options, chain(before, repeat({})), saved["param_groups"])
            saved = {**saved, "param_groups": [*kept]}
            groups = list(zip(before, saved["param_groups"], strict=False))
            for ours, theirs in groups:
                algorithm = self._algorithm({**ours, **theirs})
                for p, key in zip(ours["params"], theirs["params"], strict=False):
                    if entry := saved["state"].get(key):
                        loaded[p], digests[store_of(p)] = self._restored_state(p, entry, algorithm)
            known = set(chain.from_iterable(theirs["params"] for _, theirs in groups))
            return {**saved, "state": {k: v for k, v in saved["state"].items() if k not in known}}

        def put_back(_: torch.optim.Optimizer) -> None:
            for store in self._stores():
                store.loaded_digest = digests.get(store)
            self.state.update(loaded)
            for ours, group in zip(before, self.param_groups, strict=True):
                group.update({k: ours[k] for k in self.defaults if k in ours and k not in group})

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restored_state(
        self, p: torch.Tensor, saved: State, algorithm: Algorithm
    ) -> tuple[State, list[int] | None]:
        """Return a checked copy of the saved state of `p`, and a dynamic table's digest of keys."""
        store, copies = store_of(p), not _shares_state.get()
        state, digest = store.loaded_state(saved) if store and copies else (dict(saved), None)
        size = tuple(p.shape)
        if store and store.index:  # whose height changes only when the table itself is loaded
            heights = digest or [len(x) for x in state.values() if getattr(x, "ndim", 0)]
            size = (*heights, len(p))[0], *size[1:]
        for name, shape in algorithm.state_shapes(size).items():
            if state.get(name) is not None:
                state[name] = any_state_table(p, state[name], name, shape, algorithm, copies)
            elif name not in algorithm.optional_state:
                raise ValueError(f"the state lacks {name!r}: it is not {type(self).__name__}'s")
        state["step"] = step_tensor(int(state.get("step", 1)))
        return state, digest
