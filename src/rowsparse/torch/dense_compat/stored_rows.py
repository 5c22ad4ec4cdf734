"""The functions that can give a dense gradient's result from the stored rows of a sparse one.

`SHORTCUTS` lists them. Each shortcut checks that it is right for the arguments at hand, and
otherwise returns NotImplemented before it has changed anything. It is given coalesced gradients
that autograd does not follow, and needs subclass hooks to be off.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from rowsparse.torch import internals

Function: TypeAlias = Callable[..., Any]
_Options: TypeAlias = Mapping[str, Any]
_Shortcut: TypeAlias = Callable[[Function, Sequence[Any], _Options], Any]


def functions_named(names: str) -> list[Function]:
    """Return the methods of tensors, and the functions of `torch`, that have one of some names."""
    found = (getattr(home, name, None) for name in names.split() for home in (torch.Tensor, torch))
    return [x for x in found if callable(x)]


def _is_rows(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_sparse and x.sparse_dim() == 1


def _with_values(g: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the rows of `g` and these values."""
    ids = internals.coo_indices(g).to(values.device, copy=True)
    return internals.coo_tensor(ids, values, g.shape)


def _converted(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Copy a gradient, or give it another type or device."""
    if not args or any(map(_is_rows, (*args[1:], *options.values()))):
        return NotImplemented
    result = function(values := internals.coo_values(g := args[0]), *args[1:], **options)
    if not isinstance(result, torch.Tensor):  # It is the name of the type.
        return result
    return g if result is values else _with_values(g, result)


def _new(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Make a dense tensor of the gradient's type, or a COO tensor from ids and values."""
    if any(map(_is_rows, (*args[1:], *options.values()))):
        return NotImplemented
    has_parts = function is torch.Tensor.new and sum(map(torch.is_tensor, args)) == 3
    like = args[0] if has_parts else internals.coo_values(args[0])
    return function(like, *args[1:], **options)


def _without_rows(function: Function, args: Sequence[Any], options: _Options) -> Any:
    if len(args) != 1 or options.keys() - {"dtype", "device"}:
        return NotImplemented
    return function(*args, **options)


def _zeroed(function: Function, args: Sequence[Any], options: _Options) -> Any:
    return function(*args, **options)


def _elementwise(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Apply a function of one gradient and dense operands to its values, if zeros stay zero."""
    if not args or any(isinstance(x, torch.Tensor) for x in options.values()):
        return NotImplemented
    g = next(filter(_is_rows, args))
    shapes = [x.shape for x in args if isinstance(x, torch.Tensor) and x is not g and x.ndim]
    if function in _IN_PLACE and args[0] is not g:
        return NotImplemented
    if not all(x is g or _is_operand_for(g, x) for x in args):
        return NotImplemented
    values = internals.coo_values(g)
    zero = values.new_zeros(np.broadcast_shapes((1,) * g.ndim, *shapes) if shapes else 1)
    if function(*[zero if x is g else x for x in args], **options).any():
        return NotImplemented

    def stored_part(x: Any) -> Any:
        if x is g:
            return values
        is_broadcast = isinstance(x, torch.Tensor) and x.ndim
        return x.expand(g.shape)[internals.coo_indices(g)[0]] if is_broadcast else x

    result = function(*map(stored_part, args), **options)
    return g if result is values else _with_values(g, result)


def _is_operand_for(g: torch.Tensor, x: object) -> bool:
    """Return whether `x` is a number, None, or a dense tensor that broadcasts to `g`."""
    if not isinstance(x, torch.Tensor):
        return x is None or isinstance(x, int | float)
    if x.layout is not torch.strided or x.is_nested or x.ndim > g.ndim:
        return False
    return all(n in (1, m) for n, m in zip(reversed(x.shape), reversed(g.shape), strict=False))


def _are_alike(a: object, b: Any) -> bool:
    """Return whether `b` is a tensor of rows, and `a` is one too or is dense, and matches it."""
    if not (isinstance(a, torch.Tensor) and _is_rows(b) and b.is_floating_point()):
        return False
    is_plain = _is_rows(a) or (a.layout is torch.strided and not a.is_nested and a.is_contiguous())
    return is_plain and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _added(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Add a finite multiple of a gradient to a tensor, which PyTorch does by its stored rows."""
    if len(args) != 2 or options.keys() - {"alpha"} or not _are_alike(*args):
        return NotImplemented
    alpha = options.get("alpha", 1)
    is_finite = isinstance(alpha, int | float) and abs(alpha) <= torch.finfo(args[0].dtype).max
    if not is_finite or (args[0].is_sparse and args[0].is_cpu and args[0].itemsize < 4):
        return NotImplemented  # The CPU has no sum of two COO tensors of half precision.
    return function(*args, **options)


def _copied(function: Function, args: Sequence[Any], options: _Options) -> Any:
    is_sparse = len(args) == 2 and _is_rows(args[0]) and _are_alike(*args)
    return function(*args, **options) if is_sparse else NotImplemented


def _reduced(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Reduce all elements by a function for which one zero can stand for any number of them."""
    given = {k: x for k, x in options.items() if x is not None and x is not False and k != "dtype"}
    orders = [*args[1:], *(given.pop(k) for k in ("p", "ord") if k in given)]
    if given or not (args and _is_rows(g := args[0]) and g.numel()):
        return NotImplemented
    if orders and not (function in _NORMS and len(orders) == 1 and _is_order(orders[0])):
        return NotImplemented
    values = internals.coo_values(g).reshape(-1)
    if len(values) < g.numel() and not (function in _NORMS and len(values)):
        values = torch.cat([values, values.new_zeros(1)])
    return function(values, *args[1:], **options)


def _is_order(x: object) -> bool:
    """Return whether `x` is the order of a norm that does not depend on the elements of zero."""
    return 0 <= x <= math.inf if isinstance(x, int | float) else isinstance(x, str) and x == "fro"


def _plain_norm(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Reduce by `linalg.norm`, which is a norm of matrices if it is given an order."""
    has_order = len(args) > 1 or "ord" in options
    return NotImplemented if has_order else _reduced(function, args, options)


def _rows_zeroed(function: Function, args: Sequence[Any], options: _Options) -> Any:
    """Carry out `g[rows] = 0`."""
    g, index, value = args
    is_zero = isinstance(value, int | float) and value == 0
    if not (is_zero and _is_rows(g)) or isinstance(index, tuple) or _is_rows(index):
        return NotImplemented
    if (rows := rows_reached(function, args)) is None:
        return NotImplemented
    internals.coo_values(g)[rows[internals.coo_indices(g)[0]]] = 0
    return None


def ignores_zeros(function: Function, args: Sequence[Any], options: _Options) -> bool:
    """Return whether a call scales a list of tensors, or takes their norms, whatever their zeros.

    PyTorch's clipping makes these two calls, which can then take all stored values at once.
    """
    if options or len(args) != 2:
        return False
    if function is internals.norm_of_each:
        return _is_order(args[1])
    factor = args[1]
    if type(factor) is torch.Tensor and not (factor.ndim or factor.requires_grad):
        factor = factor.item()
    is_small = isinstance(factor, int | float) and abs(factor) <= _LARGEST_HALF
    return is_small and function is internals.multiply_all


def rows_reached(function: Function, args: Sequence[Any]) -> torch.Tensor | None:
    """Return a mask of the rows that a call reaches in `args[0]`, or None if it may reach all."""
    if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    elif function in _BY_INDEX and len(args) > 2 and type(args[1]) is int and args[1] == 0:
        index = args[2]
    else:
        return None
    rows = torch.zeros(len(args[0]), dtype=torch.bool, device=args[0].device)
    try:
        rows[index] = True
    except IndexError:  # It is a mask of elements, or out of range, as the call will say.
        return None
    return rows


_LARGEST_HALF = torch.finfo(torch.float16).max  # A factor up to this is finite in every type.
# These take a dimension and an index, and neither read nor write the rest of their first argument.
_BY_INDEX = set(functions_named("select index_select index_fill_ index_add_ index_copy_"))
_NORMS = {*functions_named("norm"), torch.linalg.vector_norm, torch.linalg.norm}
_ELEMENTWISE = (
    "mul multiply div divide true_divide neg negative abs absolute sign sgn pow square sqrt clamp "
    "clip clamp_min clamp_max nan_to_num round floor ceil trunc tanh log1p expm1 relu masked_fill"
)
_IN_PLACE = {
    *functions_named(" ".join(f"{name}_" for name in _ELEMENTWISE.split())),
    *functions_named("fill_ __imul__ __idiv__ __itruediv__ __ipow__"),
}
_OPERATORS = "__mul__ __rmul__ __div__ __truediv__ __neg__ __abs__ __pow__"
_CONVERSIONS = "clone to type type_as cpu cuda float double half bfloat16"
_SUMS = "add add_ sub sub_ subtract subtract_ __add__ __iadd__ __sub__ __isub__"

SHORTCUTS: dict[Function, _Shortcut] = {
    **dict.fromkeys(_IN_PLACE, _elementwise),
    **dict.fromkeys(functions_named(f"{_ELEMENTWISE} {_OPERATORS} isnan isinf"), _elementwise),
    **dict.fromkeys(functions_named(_CONVERSIONS), _converted),
    **dict.fromkeys(functions_named(_SUMS), _added),
    **dict.fromkeys([*_NORMS, *functions_named("sum any all max min count_nonzero")], _reduced),
    **dict.fromkeys(functions_named("zero_"), _zeroed),
    **dict.fromkeys(functions_named("new new_empty new_zeros new_ones new_full new_tensor"), _new),
    torch.linalg.norm: _plain_norm,
    torch.zeros_like: _without_rows,
    torch.empty_like: _without_rows,
    torch.Tensor.copy_: _copied,
    torch.Tensor.__setitem__: _rows_zeroed,
}

# The function of one tensor that each function of lists applies to their items.
FOR_EACH: dict[Function, Function] = {
    internals.for_each(name): getattr(torch.Tensor, name)
    for stem in ("mul", "div", "add", "sub", "neg", "abs", "sqrt", "clamp_min", "clamp_max")
    for name in (stem, f"{stem}_")
} | {
    internals.for_each("zero_"): torch.Tensor.zero_,
    internals.for_each("copy_"): torch.Tensor.copy_,
    internals.for_each("norm"): torch.linalg.vector_norm,
}
