"""Intercepts every PyTorch function on a table's weight, and on state that has pending steps.

Such a tensor is *watched*: its class is changed in place to a subclass with a `__torch_function__`.
So every reference to it is covered, however old. There is one subclass for the time when steps are
pending, whose rows are brought up to date before they are read. With the other, the hook only gives
indexing a sparse gradient, and notes the line of any other use.

Some functions skip `__torch_function__`, such as `torch.tensor`, transforms and TorchScript. So a
tensor with pending steps is also trapped in PyTorch's dispatcher, where any operator flushes it.
"""

import copy
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from types import FrameType
from typing import Any, ClassVar, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.diagnosis.causes import DATA, WHOLE_READ, Cause

T = TypeVar("T")

ATTRIBUTE = "_rowsparse"  # the name of the attribute by which a tensor refers to its table's store


# Sees a call that needs the values of a watched tensor, which is its first argument. It may raise,
# return the call's result, or return NotImplemented to let the call go on.
Rule: TypeAlias = Callable[[Any, Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]


class Owner(Protocol):
    """What the hook needs of the object that a watched tensor refers to."""

    lock: AbstractContextManager[bool]
    gradient_parts: list[Any]  # what backward passes have left, and `.grad` does not hold yet

    rules: dict[str, Rule]  # what its kind of table has to say about a use, by any name

    def show_gradient(self, weight: torch.Tensor) -> None:
        """Add the `gradient_parts` to the gradient that PyTorch holds."""

    def catch_up_any(self, ids: torch.Tensor) -> None:
        """Bring the rows `ids` up to date, and ignore ids that are out of range."""

    def flush_for_user(self, cause: Cause = ...) -> None:
        """Bring every row up to date, since the user's code needs that."""

    def set_gradient(self, weight: torch.Tensor, g: torch.Tensor) -> None:
        """Carry out the user's assignment `weight.grad = g`."""

    def suit_other_optimizers(self, weight: torch.Tensor) -> None:
        """Make a gradient from indexing dense if another library's optimizer has the weight."""

    def keep_watching(self, weight: Any, stays: bool) -> None:
        """Set whether the weight goes through the hook even while no step is pending."""

    def note_new_memory(self, weight: torch.Tensor) -> None:
        """Take note that the weight may have been given other memory."""

    def note_use(self, weight: torch.Tensor, node: Any) -> None:
        """Record a use of the weight by a function whose result has this autograd node."""


# Given one of `_ROW_ACCESS` with its arguments and options, this reads the rows with a sparse
# gradient, or returns None if it cannot. `optim/base.py` sets it, since only our optimizers can
# take a sparse gradient where PyTorch gives a dense one.
read_sparsely: Callable[..., torch.Tensor | None] | None = None

_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad"),
    *("grad", "grad_fn", "is_leaf", "retains_grad", "output_nr", "is_cpu", "is_cuda", "is_meta"),
    *("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn", "grad_dtype"),
)
_METHODS = (
    *("size", "dim", "numel", "nelement", "stride", "storage_offset", "element_size", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_shared", "is_neg"),
    *("get_device", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
    *("new_empty", "new_zeros", "new_ones", "is_conj"),
)
# The functions that never read or write a tensor's values, or that catch rows up by themselves.
UNWATCHED_FUNCTIONS: set[Callable[..., object]] = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES if hasattr(torch.Tensor, name)),
    *(getattr(torch.Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in _METHODS),
    internals.is_view,
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch.autograd.grad),
    *(torch.empty_like, torch.zeros_like, torch.ones_like, torch.rand_like, torch.randn_like),
}

# The functions that reach only some rows, with the names of their arguments. The table is "table",
# and its rows are "index", along "dim" if there is one.
_ROW_ACCESS: dict[Callable[..., object], tuple[str, ...]] = {
    F.embedding: ("index", "table"),
    F.embedding_bag: ("index", "table"),
    torch.embedding: ("table", "index", "padding_idx", "scale_grad_by_freq", "sparse"),
    torch.index_select: ("table", "dim", "index"),
    torch.Tensor.index_select: ("table", "dim", "index"),
    torch.Tensor.__getitem__: ("table", "index"),
    torch.Tensor.__setitem__: ("table", "index"),
}
# These read no values, but give rows that must be right for a share of a table.
_ROWS_WITHOUT_VALUES = {torch.rand_like, torch.randn_like, torch.autograd.grad}
_DATA: Any = torch.Tensor.data  # the descriptor
_NEW_MEMORY = {_DATA.__set__, torch.Tensor.set_}
_GRAD: Any = torch.Tensor.grad
_GRADIENT_ACCESS = {_GRAD.__get__, _GRAD.__set__}
# Get and set the gradient that PyTorch holds, without the pending parts. Hooks must be off.
stored_gradient, store_gradient = _GRAD.__get__, _GRAD.__set__
_without_the_hook: Callable[..., Any] = internals.without_subclass_hooks(operator.call)


def _show_pending_gradient(x: torch.Tensor) -> None:
    if getattr(owner := x.__dict__.get(ATTRIBUTE), "gradient_parts", None):
        owner.show_gradient(x)  # type: ignore[union-attr]


@uncompiled
def _get_gradient(x: torch.Tensor) -> torch.Tensor | None:
    _show_pending_gradient(x)
    g = _without_the_hook(stored_gradient, x)
    if getattr(g, "is_from_indexing", False) and (owner := _owner(x)):
        owner.suit_other_optimizers(x)
        return _without_the_hook(stored_gradient, x)
    return g


@uncompiled
def _set_gradient(x: torch.Tensor, g: torch.Tensor | None = None) -> None:
    if (owner := _owner(x)) is None:
        return store_gradient(x, g)
    with owner.lock:
        if g is None:
            _without_the_hook(store_gradient, x, None)
        else:
            _show_pending_gradient(x)  # so that an interrupt cannot leave the old parts beside it
            store_gradient(x, g)
        owner.gradient_parts.clear()


# The `.grad` of the classes that may have a pending gradient. They say so in `shows_gradient`.
GRADIENT = property(_get_gradient, _set_gradient, _set_gradient)


class Watched:
    """The first base class of a watched tensor, whose other base is the class that it had."""

    unwatched_class: ClassVar[type[torch.Tensor]]
    is_behind: ClassVar[bool]  # whether any steps are pending

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            is_behind = any([getattr(kind, "is_behind", False) for kind in types])
            is_share = any([getattr(kind, "is_share", False) for kind in types])
            if function in UNWATCHED_FUNCTIONS or not (is_behind or is_share):
                return internals.call_without_subclass_hooks(function, args, options or {})
        elif function in _ROW_ACCESS:
            trains = torch.is_grad_enabled() and internals.is_eager()
            rows = (
                read_sparsely(function, args, options or {}) if trains and read_sparsely else None
            )
            if rows is not None:
                return rows
        elif function in _GRADIENT_ACCESS:
            return _access_gradient(*args)
        elif function in _ROWS_WITHOUT_VALUES and hasattr(cls, "is_share"):
            result = cls.answer(function, args, options or {})  # type: ignore[attr-defined]
            if result is not NotImplemented:
                return result
        elif function is torch.autograd.grad:  # It needs no values, but a rule may refuse it.
            for x in args[1]:
                for rule in (
                    owner.rules.values() if isinstance(x, Watched) and (owner := _owner(x)) else ()
                ):
                    rule(x, function, args, options or {})
        elif len(types) == 1 and function in UNWATCHED_FUNCTIONS:
            return _call_directly(function, args, options or {})
        return cls._intercept(function, types, args, options or {}, internals.is_eager())

    @staticmethod
    @uncompiled
    def _intercept(
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any],
        options: Mapping[str, Any],
        is_eager: bool,
    ) -> Any:
        """Bring the rows that `function` may reach up to date, and call it."""
        only_ours = all(kind is torch.Tensor or issubclass(kind, Watched) for kind in types)
        # The compiler looks at the storage of its inputs, and a flush would make it compile again.
        is_probe = function is torch.Tensor.untyped_storage and _is_compiling_for_training()
        if is_probe or (only_ours and function in UNWATCHED_FUNCTIONS):
            return _call_directly(function, args, options)
        watched = [x for x in tree.flatten((args, options))[0] if isinstance(x, Watched)]
        if not is_eager and internals.is_making_fx():
            for x in watched:
                if owner := _owner(flush(x)):  # Optimizer state has no owner once flushed.
                    owner.keep_watching(x, False)  # Its next gradient turns watching on again.
        for x in watched:
            for rule in owner.rules.values() if (owner := _owner(x)) else ():
                if (result := rule(x, function, args, options)) is not NotImplemented:
                    return result
        if only_ours and len(watched) == 1 and function in _ROW_ACCESS:
            result = _on_some_rows(function, watched[0], args, options)
        else:
            result = NotImplemented
        if result is NotImplemented:
            for x in watched:
                flush(x, DATA if function == _DATA.__get__ else WHOLE_READ)
            if function == _DATA.__set__ and isinstance(args[0], nn.Parameter):
                _show_pending_gradient(args[0])  # while the weight still has its type and shape
            if only_ours:
                result = _call_directly(function, args, options)
            elif watched:  # Another subclass has to see the call too.
                result = _unwatched(watched, partial(function, *args, **options))
            if function in _NEW_MEMORY and (owner := _owner(args[0])):
                owner.note_new_memory(args[0])
        if is_eager and torch.is_grad_enabled():
            _note_use(watched, result)
        return result

    # PyTorch's versions of these methods bypass the hook, or inspect the class before reaching it.

    def as_subclass(self, cls: type[T]) -> T:
        return _unwatched([self], lambda: self.as_subclass(cls))

    def detach(self) -> torch.Tensor:
        return detach_for(sys._getframe(1), flush(self))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        copied = _unwatched([self], lambda: self.__deepcopy__(memo))
        if isinstance(copied, nn.Parameter) and ATTRIBUTE in vars(self):
            vars(copied).setdefault(ATTRIBUTE, copy.copy(vars(self)[ATTRIBUTE]))  # as in a pickle
        return copied

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return _unwatched([self], lambda: self.__reduce_ex__(protocol))


@internals.without_subclass_hooks
def _access_gradient(x: torch.Tensor, *new: Any) -> torch.Tensor | None:
    """Get or set the gradient of `x` for a caller who goes through `torch.Tensor.grad` itself."""
    _show_pending_gradient(x)
    if not new:
        return stored_gradient(x)
    if isinstance(new[0], torch.Tensor) and (owner := _owner(x)):
        owner.set_gradient(x, new[0])
    else:
        store_gradient(x, new[0])
    return None


@internals.without_subclass_hooks
def _on_some_rows(
    function: Callable[..., Any], x: Any, args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call one of `_ROW_ACCESS` if it reaches only some rows of `x`, or return NotImplemented."""
    given = {**dict(zip(_ROW_ACCESS[function], args, strict=False)), **options}
    table: Any = given.get("table", given.get("input"))
    if (owner := _owner(x)) is None or table is not x:
        return NotImplemented
    dim = given.get("dim", given.get("axis", 0))
    if dim != 0 or (ids := row_ids(x, given.get("index"))) is None:
        return NotImplemented
    with owner.lock:
        owner.catch_up_any(ids)
        result = function(*args, **options)
    if internals.CAN_TRAP and function is torch.Tensor.__getitem__:
        internals.set_trap(result, False)  # A view has inherited it, but its rows are current.
    return result


@internals.without_subclass_hooks
def _note_use(watched: Sequence[Any], result: object) -> None:
    first = result[0] if isinstance(result, tuple) and result else result
    if isinstance(first, torch.Tensor) and (node := first.grad_fn) is not None:
        for x in watched:
            if x.requires_grad and (owner := _owner(x)):
                owner.note_use(x, node)


def _unwatched(tensors: Sequence[Any], work: Callable[[], T]) -> T:
    """Call `work` with the tensors flushed, locked and back in their original classes."""
    if not tensors:
        return work()
    x, *others = tensors
    with owner.lock if (owner := _owner(x)) else nullcontext():
        kind = type(flush(x))
        try:
            unwatch(x)
            return _unwatched(others, work)
        finally:
            x.__class__ = kind


def _call_directly(
    function: Callable[..., T], args: Sequence[object], options: Mapping[str, object]
) -> T:
    """Call `function` without the hook. Traps stay on, as for a vector of `autograd.grad`."""
    hooks = internals.subclass_hooks_off()
    try:
        with hooks:
            return function(*args, **options)
    except KeyboardInterrupt:  # as in `without_subclass_hooks`
        hooks.__exit__(None, None, None)
        raise


@uncompiled
def _flush_trapped(arguments: object) -> None:
    for x in tree.flatten(arguments)[0]:
        if isinstance(x, torch.Tensor):
            flush(torch.func.debug_unwrap(x))  # The wrapper of `functionalize` inherits the trap.


internals.on_trap = _flush_trapped

_to_dlpack: Any = vars(torch)["to_dlpack"]


@wraps(_to_dlpack)
def _to_dlpack_when_current(x: torch.Tensor, /, *args: Any, **options: Any) -> Any:
    return _to_dlpack(x.detach() if isinstance(x, Watched) else x, *args, **options)


_to_dlpack_when_current.__module__ = "torch.utils.dlpack"  # where pickle will find it
_to_dlpack_when_current.__qualname__ = "to_dlpack"

# This function takes a tensor's address without the hook or the dispatcher, so it is replaced.
vars(torch)["to_dlpack"] = vars(torch.utils.dlpack)["to_dlpack"] = _to_dlpack_when_current


def _is_compiling_for_training() -> bool:
    return internals.is_compiler_at_work() and not torch.compiler.is_exporting()


def detach_for(caller: FrameType | None, x: torch.Tensor) -> torch.Tensor:
    """Return `x.detach()`, in the class of `x` if the caller is `nn.Parameter(x)`.

    That constructor raises unless `detach` keeps the class, and only its frame identifies it.
    """
    detached = torch.Tensor.detach(x)
    is_constructor = caller is not None and caller.f_code is nn.Parameter.__new__.__code__
    if not (is_constructor and isinstance(x, nn.Parameter)):
        return detached
    parameter = nn.Parameter(detached)
    parameter.__class__ = type(x)
    return parameter


def row_ids(table: torch.Tensor, index: object) -> torch.Tensor | None:
    """Return the ids of the rows that `table[index]` reaches, or None if it may reach all."""
    first = index[0] if isinstance(index, tuple) and index else index
    if internals.in_func_transform() or internals.is_jit_tracing():
        return None
    if isinstance(first, slice):
        if any(type(n) not in (int, type(None)) for n in (first.start, first.stop, first.step)):
            return None
        rows = range(len(table))[first]
        whole = len(rows) == len(table)
        return None if whole else torch.arange(len(rows), device="cpu") * rows.step + rows.start
    if isinstance(first, int | np.integer | np.ndarray) or _is_list_of_integers(first):
        if (array := np.array(first)).dtype.kind != "i":
            return None
        first = torch.from_numpy(array).long()
    if type(first) is not torch.Tensor or first.layout != torch.strided or first.is_nested:
        return None
    return first if first.dtype in (torch.int64, torch.int32) and not first.is_meta else None


def _is_list_of_integers(x: object) -> bool:
    return isinstance(x, list) and all(type(n) is int for n in x)


def _owner(x: object) -> Owner | None:
    owner = vars(x).get(ATTRIBUTE)
    return owner if hasattr(owner, "lock") else None


def flush(x: Any, cause: Cause = WHOLE_READ) -> torch.Tensor:
    """Apply all pending steps of a tensor that a user's code is about to see, and return it."""
    if isinstance(x, Watched) and (owner := _owner(x)):
        owner.flush_for_user(cause)
    elif isinstance(x, Watched):  # made by calling the class of a watched tensor
        unwatch(x)
    return x


# The classes whose tensors are known to have no pending steps.
CURRENT_CLASSES: set[type] = {torch.Tensor, nn.Parameter}


@cache
def _watched_class(kind: type[torch.Tensor], is_behind: bool) -> type:
    attributes: dict[str, Any] = {"unwatched_class": kind, "is_behind": is_behind}
    if issubclass(kind, nn.Parameter) and kind.grad is _GRAD:
        attributes |= {"grad": GRADIENT, "_grad": GRADIENT, "shows_gradient": True}
    watched = type(f"Watched{kind.__name__}", (Watched, kind), attributes)
    if kind in (torch.Tensor, nn.Parameter):
        internals.allow_foreach(watched)
    if not is_behind:
        CURRENT_CLASSES.add(watched)
    return watched


def watch(x: torch.Tensor, is_behind: bool) -> None:
    """Send every function of `x` through the hook from now on."""
    kind = x.unwatched_class if isinstance(x, Watched) else type(x)
    x.__class__ = _watched_class(kind, is_behind)


def unwatch(x: object) -> None:
    """Give `x` its own class back."""
    if isinstance(x, Watched):
        if "grad" in vars(type(x)):  # Its own class would not show a pending gradient.
            _show_pending_gradient(x)  # type: ignore[arg-type]
        x.__class__ = x.unwatched_class  # type: ignore[assignment]
