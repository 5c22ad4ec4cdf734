"""Refuses the uses of a dynamic table's weight that would not mean what they say.

An initializer would miss the keys that are still to come, and a moving average would mix rows that
belong to different keys. Either may work on a view such as `weight.data`, or on a result such as
`0.9 * weight`. So those are `KeyedRows`, which know where they come from.
"""

import copy
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch
from torch import nn

from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.lookup import keys
from rowsparse.torch.table.index import KeyIndex, Pin
from rowsparse.torch.table.store import store_of

_ORIGIN = "_rowsparse_origin"  # the attribute in which `KeyedRows` have their `_Origin`
_DATA: Any = torch.Tensor.data  # the descriptor

_WRITES = re.compile(
    r"(?!requires_grad_|share_memory_|detach_).*[^_]_"
    r"|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow))__"
)
_FILLS = re.compile(
    r"(_foreach_)?(zero|fill|fill_diagonal|constant|(log_)?normal|(kaiming_)?uniform|random"
    r"|bernoulli|cauchy|exponential|geometric)_"
)
_RESHAPES = re.compile(r"(t|transpose|swapaxes|swapdims|(un)?squeeze|as_strided|resize(_as)?)_")
_SAME_VIEW = _DATA.__get__, torch.Tensor.detach, torch.detach, torch.Tensor.__getitem__

NO_INITIALIZER = (
    "an initializer on the weight of a dynamic table would not reach new keys, whose rows are "
    "drawn when they arrive; build the table with std= (std=0 gives zeros) and leave it out of "
    "the initialization, or give some keys their rows with insert(keys, rows)"
)
_NO_MIXING = (
    "these tensors hold the rows of dynamic tables for different keys, so combining them, as a "
    "moving average does, would mix up the keys; read rows by key with table.eval()(keys), and "
    "write them with insert(keys, rows)"
)
NO_RESHAPING = "the weight of a dynamic table has a row for each key; reshape a copy of it"

_is_checked = ContextVar("is_checked", default=False)  # whether the running call has been checked
_conversion: ContextVar[weakref.ref[torch.Tensor] | None] = ContextVar("conversion", default=None)


class _Origin(NamedTuple):
    """What a tensor has to do with the weight of a dynamic table."""

    shape: torch.Size  # the weight's
    weight: Callable[[], torch.Tensor | None] | None  # a weak reference, if they share memory
    layout: object = None  # otherwise, `KeyIndex.layout` when the values were read
    is_reshaped: bool = False

    def own_index(self) -> KeyIndex | None:
        """Return the keys of the table whose memory this is, if it is a table's."""
        weight = self.weight and self.weight()
        index = weight is not None and (store := store_of(weight)) and store.index
        return index if isinstance(index, KeyIndex) else None

    def keys(self) -> object:
        """Return a value that tells which key each row belongs to."""
        return index.layout() if (index := self.own_index()) else self.layout


class _LikeAnyTensor(type(torch.Tensor)):  # type: ignore[misc]
    """Lets `torch.testing`, which wants related classes, compare `KeyedRows` with a parameter."""

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, torch.Tensor)


class KeyedRows(internals.PlainAsParameter, torch.Tensor, metaclass=_LikeAnyTensor):
    """A view of a dynamic table's weight, or a result of its shape. Pickles of it are plain."""

    @classmethod
    @uncompiled
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        return _call(function, args, options or {})

    def detach(self) -> torch.Tensor:
        detached = torch.Tensor.detach(self)
        detached.__class__ = KeyedRows  # `nn.Parameter` insists on that, even with hooks off.
        return detached

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return copy.deepcopy(plain(self).detach().requires_grad_(self.requires_grad), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@internals.without_subclass_hooks
def plain(x: torch.Tensor) -> torch.Tensor:
    """Return an ordinary tensor on the memory of `x`."""
    return x.as_subclass(torch.Tensor)


def rule(
    weight: Any, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Check and carry out a use of a dynamic table's weight. This is a `hook.Rule`."""
    if function in (torch.autograd.backward, torch.autograd.grad):
        if (origin := _origin_of(weight)) and (index := origin.own_index()):
            index.check_heights(lambda: _pins_behind(args[0]))
        return NotImplemented
    if _is_checked.get():
        return NotImplemented
    result = _call(function, args, options)
    _pin_height(weight, result)
    return result


@internals.without_subclass_hooks
def _pin_height(weight: torch.Tensor, result: object) -> None:
    """Let `check_heights` know of a dense use until its backward pass, as it does of a lookup."""
    node: Any = next((x.grad_fn for x in _tensors_in(result)), None)
    if node and (origin := _origin_of(weight)) and (index := origin.own_index()):
        pin = Pin([index], np.zeros(0, np.int64), None)
        node.metadata.setdefault(Pin, []).append(pin)
        node.register_prehook(partial(_reach, pin, weakref.ref(weight)))


def _reach(pin: Pin, weight: Callable[[], torch.Tensor | None], _: object) -> None:
    """Do for a dense use what the backward pass does for a lookup."""
    if (x := weight()) is not None:
        keys.check_hooks(pin, [x])
    if not internals.keeps_graph():
        pin.release()


def _pins_behind(outputs: object) -> set[Pin]:
    """Return the pins of all nodes in the graph of some tensors or gradient edges."""
    roots: Any = [outputs] if hasattr(outputs, "node") or torch.is_tensor(outputs) else outputs
    waiting, seen = [x.grad_fn if torch.is_tensor(x) else x.node for x in roots], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (other for other, _ in node.next_functions)
    return {pin for x in seen for pin in (*getattr(x, "pins", ()), *x.metadata.get(Pin, ()))}


def converted(convert: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Return `convert(x)` for `Module.to` and its like, which may then assign that to `.data`."""
    result = _unchecked(convert, (x,), {})
    _conversion.set(weakref.ref(result))
    return result


def _unchecked(function: Callable[..., Any], args: Sequence[Any], options: Any) -> Any:
    before = _is_checked.get()
    try:
        _is_checked.set(True)
        return function(*args, **options)
    finally:
        _is_checked.set(before)


def _origin_of(x: object) -> _Origin | None:
    if type(x) is KeyedRows:
        return vars(x).get(_ORIGIN)
    if isinstance(x, hook.Watched) and isinstance(x, nn.Parameter):
        store = store_of(x)
        return _Origin(x.shape, weakref.ref(x)) if store and store.index else None
    return None


def _call(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Check a call, make it with `KeyedRows` as plain tensors, and mark its results."""
    tensors = _tensors_in((args, options))
    writes = _check_call(function, args, options)
    marked: list[Any] = [x for x in tensors if type(x) is KeyedRows]
    try:
        for x in marked:
            x.__class__ = torch.Tensor
        if any(isinstance(x, hook.Watched) for x in tensors):
            result = _unchecked(function, args, options)
        else:
            result = function(*args, **options)
    finally:
        for x in marked:
            x.__class__ = KeyedRows
    if internals.is_eager():
        _mark_results(function, args, result, tensors, writes)
    return result


def _tensors_in(x: object) -> list[torch.Tensor]:
    return [y for y in tree.flatten(x)[0] if isinstance(y, torch.Tensor)]


class _Write(NamedTuple):
    """A tensor that a call writes to, and the other tensors whose values go into it."""

    target: torch.Tensor
    sources: list[torch.Tensor]
    replaces: bool  # whether none of the target's old values remain


@internals.without_subclass_hooks
def _check_call(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> list[_Write]:
    """Return the writes of a call, or raise if one of them is refused."""
    name = "copy_" if function == _DATA.__set__ else getattr(function, "__name__", "")
    given = [*args, *(x for key, x in options.items() if key != "out")]
    if options.get("out") is not None:
        name, sources = "out", _tensors_in(given)
        writes = [_Write(x, sources, True) for x in _tensors_in(options["out"])]
    elif not (given and (_WRITES.fullmatch(name) or options.get("inplace"))):
        return []
    else:
        replaces = name in ("copy_", "_foreach_copy_") or bool(_FILLS.fullmatch(name))
        calls = [_at(given, k) for k in range(len(given[0]))] if _is_list(given[0]) else [given]
        writes = [_Write(x, _tensors_in(rest), replaces) for x, *rest in calls]
    if name == "__setitem__":  # Its index gives no values, and may cover all rows.
        sources = _tensors_in(args[2])
        if _spans_all_keys(args[1]) and (origin := _origin_of(args[0])) and origin.own_index():
            part = args[0][args[1]]
            part.__class__, vars(part)[_ORIGIN] = KeyedRows, origin
            _check_write("copy_", _Write(part, sources, True))
        writes = [_Write(args[0], sources, False)]
    for write in writes:
        _check_write(name, write)
    return writes


def _is_list(x: object) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(map(torch.is_tensor, x))


def _at(args: Sequence[Any], k: int) -> list[Any]:
    """Return the arguments for the tensor at position `k`, in a call that takes lists of them."""
    return [x[k] if _is_list(x) and k < len(x) else x for x in args]


def _spans_all_keys(index: object) -> bool:
    """Return whether an index into a weight would take more rows if the table had more."""
    first = index[0] if isinstance(index, tuple) and index else index
    if isinstance(first, slice):
        return first.stop is None and (first.start is None or first.start in (0, 1))
    return first is None or first is ... or first is True or (type(first) is tuple and not first)


def _is_same(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.layout == torch.strided and x.device == y.device and x.is_set_to(y)


def _check_write(name: str, write: _Write) -> None:
    target, sources, replaces = write
    if (origin := _origin_of(target)) is None:
        return
    index, last = origin.own_index(), _conversion.get()
    if name == "copy_" and any(_is_same(x, target) or (last and x is last()) for x in sources):
        return  # as in `load_state_dict` and `to`
    others = [*filter(None, map(_origin_of, sources))]
    if others and (index or not replaces) and len({x.keys() for x in (origin, *others)}) > 1:
        raise ValueError(_NO_MIXING)
    if not index:
        return
    if _RESHAPES.fullmatch(name):
        if isinstance(target, nn.Parameter):
            raise ValueError(NO_RESHAPING)
        return
    weight: Any = origin.weight and origin.weight()
    is_unused = index.is_unused() and weight.grad is None
    # A copy with values for each row edits the present keys. `orthogonal_` copies to a reshaping.
    has_rows = any(x.shape[:1] == target.shape[:1] and x.ndim == target.ndim for x in sources)
    is_edit = others or (has_rows and name != "out" and not origin.is_reshaped)
    if is_unused or (replaces and not is_edit) or _FILLS.fullmatch(name):
        raise ValueError(NO_INITIALIZER)


@internals.without_subclass_hooks
def _mark_results(
    function: Callable[..., Any],
    args: Sequence[Any],
    result: Any,
    tensors: list[torch.Tensor],
    writes: list[_Write],
) -> None:
    """Give the tensors that a call has made or written the origin of their values."""
    for target, sources, replaces in writes:
        if not ((origin := _origin_of(target)) and origin.weight):
            _mark_copy(target, sources if replaces else [target, *sources])
    if writes or (function is torch.Tensor.__getitem__ and not _spans_all_keys(args[1])):
        return
    is_by_position = _is_list(result) and _is_list(args and args[0])  # as for `_foreach_mul`
    for k, x in enumerate(_tensors_in(result)):
        if type(x) is not torch.Tensor or x.layout != torch.strided or any(x is y for y in tensors):
            continue
        for source in tensors:
            origin = _origin_of(source)
            if origin and origin.weight and x.untyped_storage() is source.untyped_storage():
                if (
                    x.shape != origin.shape[1:] or x.numel() == source.numel()
                ):  # It is no single row.
                    is_reshaped = origin.is_reshaped or function not in _SAME_VIEW
                    x.__class__, vars(x)[_ORIGIN] = (
                        KeyedRows,
                        origin._replace(is_reshaped=is_reshaped),
                    )
                break
        else:
            _mark_copy(x, _tensors_in(_at(args, k)) if is_by_position else tensors)


def _mark_copy(x: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    """Record whose keys the rows of `x` have, given the tensors that it was computed from."""
    if type(x) not in (torch.Tensor, KeyedRows) or x.is_nested or not x.is_floating_point():
        return
    origins = [(y, origin) for y in sources if (origin := _origin_of(y))]
    layouts = {origin.keys() for y, origin in origins if x.shape == y.shape == origin.shape}
    if layouts and x.layout == torch.strided:
        layout = layouts.pop() if len(layouts) == 1 else "mixed"
        x.__class__, vars(x)[_ORIGIN] = KeyedRows, _Origin(x.shape, None, layout)
    else:
        x.__class__ = torch.Tensor
        vars(x).pop(_ORIGIN, None)
