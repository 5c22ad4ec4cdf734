"""Intercepts every PyTorch function on a tensor that has pending steps.

While steps are pending, the weight and its optimizer state are *watched*: their class is changed in
place to a subclass with a `__torch_function__`. So every reference to them is covered, however old.
When all rows are current they get their own class back, and the hook costs nothing.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import FrameType
from typing import Any, ClassVar, Protocol, SupportsIndex, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals

T = TypeVar("T")

ATTRIBUTE = "_rowsparse"  # under which a tensor refers to its table's store


class _Owner(Protocol):
    """What the hook needs of the object that a watched tensor refers to."""

    lock: AbstractContextManager[bool]

    def catch_up_any(self, ids: torch.Tensor) -> None:
        """Bring the rows `ids` up to date, and ignore ids that are out of range."""

    def flush_for_user(self) -> None:
        """Bring every row up to date, and stop watching the tensors."""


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

# The functions that reach only some rows, with the first of their arguments. The table is "table",
# and its rows are "index", along "dim" if there is one.
_ROW_ACCESS: dict[Callable[..., object], tuple[str, ...]] = {
    F.embedding: ("index", "table"),
    F.embedding_bag: ("index", "table"),
    torch.embedding: ("table", "index"),
    torch.index_select: ("table", "dim", "index"),
    torch.Tensor.index_select: ("table", "dim", "index"),
    torch.Tensor.__getitem__: ("table", "index"),
    torch.Tensor.__setitem__: ("table", "index"),
}


class Watched:
    """The first base class of a watched tensor, whose other base is the class that it had."""

    unwatched_class: ClassVar[type[torch.Tensor]]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() and function in UNWATCHED_FUNCTIONS:
            return internals.call_without_subclass_hooks(function, args, options or {})
        return cls._intercept(function, types, args, options or {})

    @staticmethod
    @uncompiled
    def _intercept(
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Any:
        """Bring the rows that `function` may reach up to date, and call it."""
        only_ours = all(kind is torch.Tensor or issubclass(kind, Watched) for kind in types)
        if only_ours and function in UNWATCHED_FUNCTIONS:
            return _call_directly(function, args, options)
        # The compiler looks at the storage of its inputs, and a flush would make it compile again.
        if function is torch.Tensor.untyped_storage and _is_compiling_for_training():
            return _call_directly(function, args, options)
        watched = [x for x in tree.flatten((args, options))[0] if isinstance(x, Watched)]
        if not watched:  # another thread has just flushed
            return _call_directly(function, args, options) if only_ours else NotImplemented
        if only_ours and len(watched) == 1 and function in _ROW_ACCESS:
            given = {**dict(zip(_ROW_ACCESS[function], args, strict=False)), **options}
            table: Any = given.get("table", given.get("input"))
            pending = _pending_steps(watched[0])
            along_rows = pending and table is watched[0] and given.get("dim", 0) == 0
            if pending and along_rows and (ids := row_ids(table, given.get("index"))) is not None:
                with pending.lock:
                    pending.catch_up_any(ids)
                    return _call_directly(function, args, options)
        for x in watched:
            flush(x)
        return function(*args, **options)

    # These skip the hook, or look at the class before they call a function that is intercepted.

    def as_subclass(self, cls: type[T]) -> T:
        return flush(self).as_subclass(cls)  # type: ignore[type-var]

    def detach(self) -> torch.Tensor:
        return detach_for(sys._getframe(1), flush(self))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        with _lock_of(self):  # Another thread's step would change the class again halfway.
            return flush(self).__deepcopy__(memo)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        with _lock_of(self):
            return flush(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@internals.without_subclass_hooks
def _call_directly(
    function: Callable[..., T], args: Sequence[object], options: Mapping[str, object]
) -> T:
    return function(*args, **options)


def _is_compiling_for_training() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def detach_for(caller: FrameType | None, x: torch.Tensor) -> torch.Tensor:
    """Return `x.detach()`, in the class of `x` if the caller is `nn.Parameter(x)`."""
    detached = torch.Tensor.detach(x)
    if not internals.is_parameter_constructor(caller) or not isinstance(x, nn.Parameter):
        return detached
    parameter = nn.Parameter(detached)
    parameter.__class__ = type(x)
    return parameter


def row_ids(table: torch.Tensor, index: object) -> torch.Tensor | None:
    """Return the ids of the rows that `table[index]` reaches, or None if it may reach all."""
    first = index[0] if isinstance(index, tuple) and index else index
    if internals.in_func_transform():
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


def _pending_steps(x: Watched) -> _Owner | None:
    return vars(x).get(ATTRIBUTE)


def _lock_of(x: Watched) -> AbstractContextManager[object]:
    return pending.lock if (pending := _pending_steps(x)) else nullcontext()


def flush(x: Any) -> torch.Tensor:
    """Apply all pending steps of a tensor that a user's code is about to see, and return it."""
    if isinstance(x, Watched) and (pending := _pending_steps(x)):
        pending.flush_for_user()
    elif isinstance(x, Watched):  # made by calling the class of a watched tensor
        unwatch(x)
    return x


@cache
def _watched_class(kind: type[torch.Tensor]) -> type:
    return type(f"Watched{kind.__name__}", (Watched, kind), {"unwatched_class": kind})


def watch(x: torch.Tensor) -> None:
    """Send every function of `x` through the hook from now on."""
    if not isinstance(x, Watched):
        x.__class__ = _watched_class(type(x))


def unwatch(x: object) -> None:
    """Give `x` its own class back."""
    if isinstance(x, Watched):
        x.__class__ = x.unwatched_class  # type: ignore[assignment]
