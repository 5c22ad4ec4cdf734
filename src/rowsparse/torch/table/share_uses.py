"""Keeps a program from taking one rank's rows of a fixed table for the whole table.

Each function of a sharded weight, of an alias of it or of its gradient comes to `call`. That lets
through what needs no values or is elementwise, draws random values as for the whole table, and
refuses everything else. An elementwise function gives a plain tensor of this rank's rows.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn, SupportsIndex
from weakref import WeakValueDictionary

import torch
from torch import nn

from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.ranks import draws
from rowsparse.torch.ranks.placement import BlockPlacement

RULE = "share"  # the name of our entry in a store's rules
PLACEMENT = "_rowsparse_placement"  # the attribute in which a `Share` has its table's placement

# The result of each of these stands for the table as much as its argument does.
_SAME_TABLE = {
    *("data", "detach", "to", "type", "type_as", "cpu", "cuda", "half", "bfloat16", "float"),
    *("double", "contiguous", "pin_memory"),
}
# These do not depend on which rows a tensor has. Those with stored rows serve sparse optimizers.
_NEUTRAL = {
    *internals.BOOKKEEPING,
    *("backward", "grad", "retain_grad", "detach_", "share_memory_", "record_stream", "data_ptr"),
    *("storage", "untyped_storage", "is_pinned", "is_set_to", "is_signed", "is_xla", "is_mps"),
    *("is_xpu", "ndimension", "dim_order", "name", "names", "new", "new_full", "new_tensor"),
    *("full_like", "result_type", "sparse_dim", "dense_dim", "is_coalesced", "coalesce", "values"),
    *("to_dense", "__repr__", "__format__", "__hash__", "__dir__", "__deepcopy__"),
    *("__reduce_ex__", "__setstate__"),
}
# These are elementwise, although PyTorch does not tag an operator of their name as pointwise.
_ELEMENTWISE = {
    *("copy", "fill", "zero", "constant_", "absolute", "arccos", "arccosh", "arcsin", "arcsinh"),
    *("arctan", "arctan2", "arctanh", "clip", "fix", "divide", "multiply", "subtract", "negative"),
    *("true_divide", "floor_divide", "greater", "greater_equal", "less", "less_equal"),
    *("not_equal", "isclose", "isreal", "where", "masked_fill", "heaviside", "to_sparse"),
    *("sparse_mask", "bool", "int", "long", "truediv", "floordiv", "mod", "and", "or", "xor"),
    *("invert", "pos"),
}
_RANDOM = {
    *("normal_", "uniform_", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_"),
    *("random_",),
}
_RANDOM_LIKE = {"rand_like": "uniform_", "randn_like": "normal_"}


class _Checking(threading.local):
    is_done = False  # whether this thread is inside a call that has been checked


_checking = _Checking()
_guards: WeakValueDictionary[int, "Share"] = WeakValueDictionary()  # by the id of their gradient


class Share(torch.Tensor):
    """An alias of a sharded weight, or what user code gets in place of its gradient."""

    is_share = True  # which makes a sparse gradient leave a call to this class
    gradient: torch.Tensor | None = None  # which takes this tensor's place in every call

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        return call(function, args, options or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return plain(self).detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return plain(self).detach().__reduce_ex__(protocol)

    def set_(self, *args: Any, **options: Any) -> Any:
        """Refuse other memory. PyTorch's method does not reach the hook."""
        return call(torch.Tensor.set_, (self, *args), options)


internals.allow_foreach(Share)


def _as_share(x: Any, placement: BlockPlacement) -> Any:
    x.__class__, vars(x)[PLACEMENT] = Share, placement
    return x


@internals.without_subclass_hooks
def guarded(g: torch.Tensor, placement: BlockPlacement) -> Share:
    """Return the `Share` that stands for the gradient `g`, which keeps its own class."""
    if (guard := _guards.get(id(g))) is None:
        guard = _guards[id(g)] = _as_share(g.detach(), placement)
        guard.gradient = g
    else:
        guard.data = g.detach()  # for code that reads it below the hook
    return guard


def unguarded(x: Any) -> Any:
    """Return the gradient that `x` stands for, or else `x`."""
    return x.gradient if isinstance(x, Share) and x.gradient is not None else x


@internals.without_subclass_hooks
def plain(x: Any) -> Any:
    """Return what `x` stands for, or a plain alias of it, if it is a `Share`, and otherwise `x`."""
    return x.as_subclass(torch.Tensor) if isinstance(x := unguarded(x), Share) else x


def _placement_of(x: object) -> BlockPlacement | None:
    if isinstance(x, Share):
        return vars(x).get(PLACEMENT)
    store: Any = vars(x).get(hook.ATTRIBUTE) if isinstance(x, nn.Parameter) else None
    return store.placement if RULE in getattr(store, "rules", ()) else None


def answer(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Answer a use of a sharded weight, or return NotImplemented if it has been checked."""
    return NotImplemented if _checking.is_done else call(function, args, options)


@cache
def _is_elementwise(name: str) -> bool:
    """Return whether a function of this name treats each element apart from the others."""
    stems = [name, name.removesuffix("_"), name.removeprefix("special_")]
    if name.startswith("__"):
        stems = [name[2:-2], *([name[3:-2]] if name[2] in "ir" else [])]
    elif name.startswith("_foreach_"):
        stems = [name.removeprefix("_foreach_").removesuffix("_")]
    return name.startswith(internals.FUSED_STEPS) or any(
        x in _ELEMENTWISE or _is_tagged_pointwise(x) for x in stems
    )


def _is_tagged_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if name in ("max", "min", "equal") or not hasattr(packet, "overloads"):  # These also reduce.
        return False
    tags = {tag for x in packet.overloads() for tag in getattr(packet, x).tags}  # type: ignore[union-attr]
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _name_of(function: Any) -> str:
    """Return the name of a function, or of the property that it gets or sets."""
    if (name := getattr(function, "__name__", "")) in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        return getattr(owner, "fget", owner).__name__
    return name.partition(".")[0]


def refuse(name: str, placement: BlockPlacement) -> NoReturn:
    """Raise the error for a use of a share that would need the whole table."""
    raise NotImplementedError(
        f"{name} would take one rank's rows of a sharded table for all {placement.height}. The "
        "table's local_weight is a plain tensor of this rank's rows, whose numbers are its "
        "local_rows, and weight.grad.clone() is a copy of their gradient. Read any row by calling "
        "the table, and take norms with get_total_norm or clip_grad_norm_ of rowsparse.torch"
    )


@uncompiled
def call(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a function that has a share among its arguments, or raise before anything changes."""
    leaves, structure = tree.flatten((tuple(args), dict(options)))
    shares = [x for x in leaves if _placement_of(x)]
    placement, name = shares and _placement_of(shares[0]), _name_of(function)
    if not placement or _checking.is_done or internals.is_compiler_at_work():
        return _run(function, leaves, structure)
    first = args[0] if args else options.get("tensor", options.get("input"))
    run = partial(_run, function, leaves, structure)
    # Transformers replaces the functions of `nn.init` by its own, so their module does not tell.
    if "tensor" in options and hasattr(nn.init, name) and name != "constant_":
        return _initialize(function, name, options, placement)
    if name in _RANDOM or name in _RANDOM_LIKE:
        return _draw(name, first, args[1:], options, placement)
    if function == torch.autograd.grad:
        found = zip(run(), args[1], strict=True)
        return tuple(
            guarded(g, p) if g is not None and (p := _placement_of(x)) else g for g, x in found
        )
    is_setter = getattr(function, "__name__", "") == "__set__"
    if name in _SAME_TABLE and not is_setter:
        return _guard_result(run(), _placement_of(first))
    if name in ("__getitem__", "__setitem__"):
        if not (first is shares[0] and _takes_every_row(args[1])):
            refuse("indexing", placement)
        if name == "__getitem__":
            return _guard_result(run(), placement)
    elif name in ("view_as", "expand_as") and all(x is first for x in args):
        return _guard_result(run(), placement)
    elif function in hook.UNWATCHED_FUNCTIONS or name in _NEUTRAL:
        return run()
    elif not (is_setter or _is_elementwise(name)) or (name == "where" and len(leaves) == 1):
        refuse(name, placement)
    if not name.startswith(("_foreach_", *internals.FUSED_STEPS)):
        leaves = _own_rows(name, leaves, shares, placement, options.get("out", first))
    else:
        lists = [x for x in args if isinstance(x, list | tuple) and len(x) == len(first)]
        for items in zip(*lists, strict=True):
            some = [x for x in items if _placement_of(x)]
            if some and (p := _placement_of(some[0])) and any(_is_whole(x, some, p) for x in items):
                refuse(name, p)
    return _run(function, leaves, structure)


def _run(function: Callable[..., Any], leaves: Sequence[Any], structure: Any) -> Any:
    """Call a function as if no argument were a share. Other hooks still see the call."""
    given = [*map(unguarded, leaves)]
    needs_hooks = any(
        isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, Share) for x in given
    )
    if needs_hooks:
        given = [*map(plain, given)]
    args, options = tree.unflatten(structure, given)
    before = _checking.is_done
    try:
        _checking.is_done = True
        if needs_hooks:
            result = function(*args, **options)
        else:
            result = internals.call_without_subclass_hooks(function, args, options)
    finally:
        _checking.is_done = before
    pairs = zip(leaves, given, strict=True)
    return next((x for x, y in pairs if y is result and isinstance(x, Share)), result)


def _guard_result(x: Any, placement: BlockPlacement | None) -> Any:
    if not placement or not isinstance(x, torch.Tensor) or _placement_of(x):
        return x
    is_plain = type(x) is torch.Tensor and x.layout is torch.strided
    return _as_share(x, placement) if is_plain else guarded(x, placement)


def _takes_every_row(index: object) -> bool:
    """Return whether an index is `[:]` or `[...]`, or follows that with a slice of the columns."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_whole = first is ... or (isinstance(first, slice) and first == slice(None))
    return is_whole and len(rest) < 2 and all(isinstance(x, slice) for x in rest)


@internals.without_subclass_hooks
def _is_whole(x: Any, shares: Sequence[Any], placement: BlockPlacement) -> bool:
    """Return whether an operand has a row for each row of the whole table."""
    is_matrix = isinstance(x, torch.Tensor) and x.ndim > 1 and not any(x is y for y in shares)
    return is_matrix and x.shape[-2] == placement.height != 1


def _own_rows(
    name: str, leaves: list[Any], shares: list[Any], placement: BlockPlacement, target: object
) -> list[Any]:
    """Return the operands of an elementwise call, with those of the whole height cut to ours."""
    if any(getattr(_placement_of(x), "height", None) != placement.height for x in shares):
        refuse(name, placement)
    own = []
    for x in leaves:
        if _is_whole(x, shares, placement):
            # Other ranks' rows would be missing from what it is given, or from its gradient.
            if x is target or (x.requires_grad and torch.is_grad_enabled()) or x.is_sparse:
                refuse(name, placement)
            x = x.narrow(-2, placement.rows.start, len(placement.rows))
            x = x.clone() if name == "data" else x
        own.append(x)
    return own


def _initialize(
    function: Callable[..., Any], name: str, options: Mapping[str, Any], placement: BlockPlacement
) -> Any:
    """Carry out one of the functions of `nn.init` that can be overridden."""
    given = dict(options)
    x, generator = given.pop("tensor"), given.pop("generator", None)
    if name not in ("normal_", "uniform_") and given.get("mode", "").lower() != "fan_in":
        refuse(name, placement)
    with torch.no_grad():
        _fill(x, placement, partial(function, **given), generator)
    return x


def _draw(
    name: str, x: Any, args: Sequence[Any], options: Mapping[str, Any], placement: BlockPlacement
) -> Any:
    """Carry out a random method of the share `x`, or a function that draws values in its shape."""
    given = {k: value for k, value in options.items() if k not in ("generator", "input")}
    if not _placement_of(x) or any(map(torch.is_tensor, (*args, *given.values()))):
        refuse(name, placement)
    out, method = x, _RANDOM_LIKE.get(name, name)
    if method != name:
        out, given = torch.empty(x.shape, **{"dtype": x.dtype, "device": x.device, **given}), {}
    if (draw := draws.draw_of(method, args, given, x.shape, placement.height)) is None:
        refuse("this function of torch.nn.init", placement)
    _fill(out.detach() if method != name else x, placement, draw, options.get("generator"))
    return out


def _fill(x: torch.Tensor, *args: Any) -> None:
    if not x.is_meta:
        _run(draws.fill, *tree.flatten(((x, *args), {})))
