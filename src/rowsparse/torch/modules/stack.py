"""A table in a *stack*, which is a parameter that holds several tables, one below the other."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn, Self, SupportsIndex

import torch
from torch import nn

from rowsparse.backends.interrupts import complete_in_turn
from rowsparse.engine import tree
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import GradientAccumulator
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.lookup import router
from rowsparse.torch.modules.members import needs_its_call
from rowsparse.torch.modules.table_module import TableModule
from rowsparse.torch.table.store import is_special, store_of


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"this table shares a parameter with others of its collection, so it cannot {what} alone; "
        "do that to the whole collection, or build it with stack=False"
    )


def _refusal(what: str) -> Callable[..., Any]:
    """Return a method that says that a stacked table cannot do `what`."""
    return lambda *_, **__: _refuse(what)


def _unless_idle(name: str) -> Callable[..., Any]:
    """Return the module's method `name`, such as `half`, which raises if it has anything to do."""

    def method(self: "InStack", *args: Any, **options: Any) -> Any:
        whole, probe = self._stack_module.weight, nn.Module()
        probe.register_buffer("rows", torch.empty(0, dtype=whole.dtype, device=whole.device))
        rows = getattr(probe, name)(*args, **options).rows
        if (rows.dtype, rows.device) != (whole.dtype, whole.device):
            _refuse("get another type or device")
        return self

    return method


def _refuse_retired(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "an EmbeddingCollection with stack=True has taken over this parameter's rows; reach the "
        "table through the collection and build the optimizer afterwards, or use stack=False, "
        "which keeps parameters and their ties"
    )


class _Retired(nn.Parameter):
    """A parameter whose rows a stack has taken. It raises, so that nothing uses the stale ones."""

    __torch_function__: Any = classmethod(_refuse_retired)
    grad: Any = property(_refuse_retired, _refuse_retired)  # also where subclass hooks are off

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "Parameter whose rows are in a stack"


def retire(weight: torch.Tensor) -> None:
    """Make every later use of a parameter raise, as by an earlier optimizer or a tied layer."""
    if store := store_of(weight):
        store.keep_watching(weight, False)
    vars(weight).pop(hook.ATTRIBUTE, None)
    if not internals.has_own_dispatch(weight):
        weight.__class__ = _Retired


@internals.without_subclass_hooks
def check_stackable(name: str, table: Any, classes: Collection[type]) -> None:
    """Raise `ValueError` if a table has anything that a copy of its rows and options would lack."""
    hooks = internals.hooks_after_accumulation(weight := table.weight)
    extras = {
        "hooks": needs_its_call(table),
        "hooks on its weight": internals.gradient_hooks(weight)
        or any(type(x) is not GradientAccumulator for x in hooks),
        "a class of its own": type(table) not in classes,
        "state beside its weight": len([*table.parameters(), *table.buffers()]) > 1,
    }
    for what, is_there in extras.items():
        if is_there:
            raise ValueError(f"table {name!r} has {what}, which only stack=False can keep")


_RESHAPING = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "detach_"),
}


class _LikeTensor(type(torch.Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, x: object) -> bool:
        # `torch.testing` compares two tensors only if one is an instance of the other's class.
        return isinstance(x, torch.Tensor)


class _StackView(torch.Tensor, metaclass=_LikeTensor):
    """A view of one table's rows in a stack. It refuses what only a parameter can do."""

    grad: Any = property(_refusal("have a gradient"))
    set_: Any = _refusal("get new memory")
    register_hook = register_post_accumulate_grad_hook = _refusal("have hooks on its gradient")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        """Give plain results, and refuse what would change the view but not the table."""
        options = options or {}
        if getattr(function, "__name__", "") in _RESHAPING and type(args[0]) is cls:
            _refuse("be reshaped or detached")
        if type(out := options.get("out")) is cls:  # A larger result would spill into other tables.
            result = function(*args, **{**options, "out": out.new_empty(0)})
            if result.shape != out.shape:
                _refuse("get another shape")
            return out.copy_(result)
        if all(kind is cls or kind is torch.Tensor for kind in types):
            return internals.call_without_subclass_hooks(function, args, options)
        views = [x for x in tree.flatten((args, options))[0] if type(x) is cls]
        try:  # Another subclass has to see the call too.
            for x in views:
                object.__setattr__(x, "__class__", torch.Tensor)
            return function(*args, **options) if views else NotImplemented
        finally:
            for x in views:
                x.__class__ = cls

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode != self.requires_grad:
            _refuse("be frozen or unfrozen")
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "grad":
            _refuse("have a gradient")
        elif name == "data":  # which would change this view, and not the table
            _refuse("get new memory")
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class InStack(TableModule):
    """The mixin that a stacked table's class puts before `Embedding` or `EmbeddingBag`."""

    _stack_module: TableModule  # which is not registered as a child
    _first_row: int
    num_embeddings: int

    # PyTorch's own methods would find no parameter here, and do nothing. No parent calls them.
    to, type, cpu, cuda = map(_unless_idle, ("to", "type", "cpu", "cuda"))
    half, bfloat16, float, double = map(_unless_idle, ("half", "bfloat16", "float", "double"))
    to_empty = share_memory = _refusal("get new memory")
    register_parameter = register_buffer = _refusal("get further state")
    register_state_dict_pre_hook = register_state_dict_post_hook = _refusal("have hooks on saving")
    register_load_state_dict_pre_hook = _refusal("have hooks on loading")
    register_load_state_dict_post_hook = register_load_state_dict_pre_hook

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if recurse:  # Code that walks through all of a model's modules asks without that.
            _refuse("be frozen, clipped or optimized")
        return iter(())

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A view of this table's rows."""
        rows = self._stack_module.weight[self._first_row : self._first_row + self.num_embeddings]
        if not torch.compiler.is_compiling() and type(rows) is torch.Tensor:
            rows.__class__ = _StackView
        return rows

    def _table_kind(self) -> dict[str, Any]:
        return {"first_row": self._first_row, "height": self.num_embeddings}

    def _parameter_and_rows(self, name: str) -> tuple[torch.Tensor, slice]:
        whole, first, stop = _place(self)
        return whole._table(), slice(first, stop)

    def _device_when_served(self) -> torch.device:
        return self._stack_module._device_when_served()

    def _look_up(self, input: Any, offsets: Any = None, weights: Any = None) -> torch.Tensor:
        description = self._lookup_description or self._describe()
        return router.look_up(description, (self._stack_module,), input, offsets, weights)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and internals.may_be_traced_by_fx():
            return self.forward(*args, **options)  # fx refuses a module that is not a child.
        return super().__call__(*args, **options)

    def _alone(self) -> nn.Module:
        """Return a module whose only state is this table's weight."""
        module = nn.Module()
        module.register_buffer("weight", self.weight.detach())
        return module

    def state_dict(self, *args: Any, **options: Any) -> Any:
        # As a model's child it adds nothing, since its collection saves the rows.
        is_child = args or options.get("destination") is not None
        return nn.Module.state_dict(self if is_child else self._alone(), *args, **options)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if assign:
            _refuse("get another weight")
        return self._alone().load_state_dict(state_dict, strict)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad != self._stack_module.weight.requires_grad:
            _refuse("be frozen or unfrozen")
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and type(value) is _StackView and value.is_set_to(self.weight):
            return  # as at the end of `table.weight *= 2`
        if name in ("weight", "max_norm", "norm_type", "num_embeddings"):
            _refuse(f"get another {name}")
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # A pickle names the public class, whose `__setstate__` comes back to this one.
        return type(self).__bases__[1], (0, 0), self.__getstate__()


@cache
def class_in_stack(kind: type[TableModule]) -> type[InStack]:
    """Return the class for a stacked table of class `kind`."""
    return type(f"Stacked{kind.__name__}", (InStack, kind), {})


def unstack(tables: Sequence[InStack], copies: bool) -> None:
    """Give tables copies or views of their rows as parameters. Tied tables stay tied."""
    weights: dict[tuple[nn.Module, int, int], nn.Parameter] = {}
    for table in tables:
        if (rows := _place(table)) not in weights:
            whole = table._stack_module.weight
            view = whole.detach()[rows[1] : rows[2]]
            weights[rows] = nn.Parameter(view.clone() if copies else view, whole.requires_grad)
        del table._stack_module, table._first_row
        table.__class__ = type(table).__bases__[1]
        table.weight = weights[rows]  # type: ignore[misc]
        table._remember_description()


def _place(table: InStack) -> tuple[TableModule, int, int]:
    return table._stack_module, table._first_row, table._first_row + table.num_embeddings


def saved_tables(
    tables: Mapping[str, InStack], saved: Mapping[nn.Module, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return a view of each table's rows, given what a `state_dict` holds for each stack."""
    views = {
        place: _rows_alone(saved[place[0]], *place[1:]) for place in map(_place, tables.values())
    }
    return {name: views[_place(table)] for name, table in tables.items()}


def _rows_alone(whole: torch.Tensor, first: int, stop: int) -> torch.Tensor:
    """Return a view that has a storage of its own size, without which safetensors refuses it."""
    rows = whole[first:stop]
    is_variable = isinstance(whole, nn.Parameter)  # as under `keep_vars`
    if is_variable or is_special(rows) or not (rows.numel() and rows.is_contiguous()):
        return rows
    start = rows.storage_offset() * rows.itemsize
    return rows.new_empty(0).set_(
        rows.untyped_storage()[start : start + rows.nbytes], 0, rows.shape
    )  # type: ignore[call-overload]


@torch.no_grad()
def load_tables(
    tables: Mapping[str, InStack], loading: internals.ModuleLoading
) -> dict[nn.Module, Any]:
    """Take the tables out of a `state_dict`, and return each stack's weight with their rows."""
    weights: dict[nn.Module, Any] = {
        table._stack_module: table._stack_module.weight for table in tables.values()
    }
    copies, replaced = [], set()
    for name, table in tables.items():
        (whole, first, stop), key = _place(table), f"{loading.prefix}{name}.weight"
        shape = stop - first, weights[whole].shape[1]
        if (values := loading.state.pop(key, None)) is None:
            loading.missing.append(key)
        elif getattr(values, "shape", None) != shape:
            found = tuple(values.shape) if hasattr(values, "shape") else type(values).__name__
            loading.errors.append(
                f"size mismatch for {key}: the checkpoint has {found}, not {shape}"
            )
        else:
            if loading.assigns and whole not in replaced:
                old, new = weights[whole], values.new_zeros(weights[whole].shape)
                weights[whole] = new if old.is_meta else new.copy_(old)
                replaced.add(whole)
            copies.append(partial(weights[whole].__setitem__, slice(first, stop), values))
    complete_in_turn(copies)
    return weights
