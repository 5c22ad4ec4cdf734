"""A sparse gradient that accepts the functions that a dense one would.

PyTorch's COO tensor lacks most functions. This subclass tries a function on the stored rows first.
Otherwise the function gets a dense `Mirror` of the rows that it can reach, whose views are true
views. For as long as a view or an alias is alive, `settle` carries edits over, before and after
anything else touches the gradient. So `.grad` is always the same COO tensor, and stores only the
rows that it had or that have become nonzero.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeGuard

import torch

from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.dense_compat.mirror import Mirror, Shared
from rowsparse.torch.diagnosis.causes import EDIT
from rowsparse.torch.diagnosis.warning import Line, users_line

NO_NORM = (
    "this gradient is one rank's part of a sharded table; for the norm over all ranks, "
    "use clip_grad_norm_ or get_total_norm of rowsparse.torch"
)

_Tensor: Any = torch.Tensor
_NORMS = torch.linalg.vector_norm, torch.linalg.norm, internals.norm_of_each
_ALIASES = _Tensor.data.__get__, _Tensor.detach, torch.detach
# These need no values, or would give away an address in a mirror that may then be freed.
_METADATA = {*hook.UNWATCHED_FUNCTIONS, _Tensor.data_ptr, _Tensor.sparse_dim, _Tensor.dense_dim}
_METADATA -= {torch.autograd.grad, torch.empty_like, torch.ones_like}
_METADATA -= {torch.rand_like, torch.randn_like, torch.zeros_like, _Tensor.nbytes.__get__}
_METADATA -= {_Tensor.new_empty, _Tensor.new_zeros, _Tensor.new_ones}
_SCALINGS = {
    **dict.fromkeys(["mul_", "multiply_", "__imul__", "_foreach_mul_"], _Tensor.mul_),
    **dict.fromkeys(["div_", "divide_", "true_divide_", "__idiv__", "_foreach_div_"], _Tensor.div_),
}
# These give views of a dense tensor, but copies of a COO tensor.
_VIEWS = ("__getitem__", "select", "narrow", "unbind", "unsqueeze", "permute", "transpose", "t")


class SparseGradient(torch.Tensor):
    """A COO tensor that is a table's `.grad`, or has been computed from one."""

    _table: "weakref.ref[Any] | None" = None  # the store, if this is its `.grad`
    _shared: Shared | None = None
    _line: Line | None = None  # the user's line that last needed a mirror, for the warning
    is_from_indexing = False  # whether PyTorch would have made it dense, as for `weight[ids]`

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _METADATA or internals.is_faking():
            return internals.call_without_subclass_hooks(function, args, options or {})
        if function in _ALIASES:
            return _alias(args[0])
        if any(issubclass(kind, hook.Watched) or hasattr(kind, "is_share") for kind in types):
            return NotImplemented  # A table has to see the call first.
        if any(kind not in (cls, torch.Tensor) for kind in types):  # So does another subclass.
            args, options = _replaced((args, options or {}), _plain)
            return function(*args, **options)
        return _call(function, args, options or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return _plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


internals.allow_foreach(SparseGradient)


def is_plain_rows(g: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    """Return whether `g` is a COO tensor of rows that autograd does not follow."""
    return g is not None and g.is_sparse and g.sparse_dim() == 1 and not g.requires_grad


def as_table_gradient(g: torch.Tensor, store: Any) -> torch.Tensor:
    """Make a COO tensor the `SparseGradient` of the table that has `store`, and return it."""
    g.__class__ = SparseGradient
    g._table = store.reference  # type: ignore[attr-defined]
    return g


@internals.without_subclass_hooks
def _plain(g: torch.Tensor) -> torch.Tensor:
    return settle(g).detach()


@uncompiled
@internals.without_subclass_hooks
def _alias(g: SparseGradient) -> torch.Tensor:
    """Return `g.detach()`, which follows `g` from now on."""
    alias = _plain(g)
    alias.__class__ = SparseGradient
    vars(alias).update(vars(g))
    _join(alias, g)
    return alias


def _join(new: Any, g: SparseGradient) -> None:
    new._shared = g._shared = g._shared or Shared(g)
    new._shared.add(new)


def _replaced(arguments: Any, replace: Callable[[SparseGradient], torch.Tensor]) -> Any:
    leaves, structure = tree.flatten(arguments)
    return tree.unflatten(
        structure, [replace(x) if type(x) is SparseGradient else x for x in leaves]
    )


@uncompiled
@internals.without_subclass_hooks
def _call(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a function on the stored rows of the gradients among its arguments, or on mirrors."""
    name = getattr(function, "__name__", "")
    if name.startswith("_foreach_") and name.endswith("_") and args and len(args[0]) > 1:
        return _call_for_each(function, args, options)
    given = tree.flatten((args, options))[0]
    gradients: list[Any] = list(
        {id(x): settle(x) for x in given if type(x) is SparseGradient}.values()
    )
    if function in _NORMS and any(
        getattr(vars(g).get(hook.ATTRIBUTE), "placement", None) for g in gradients
    ):
        raise NotImplementedError(NO_NORM)
    counts = [internals.coo_count(g) if g._table else 0 for g in gradients]
    coalesced = [g for g in gradients if is_plain_rows(g) and g.is_coalesced()]
    result = _on_stored_rows(function, name, args, options)
    for g in coalesced:
        if not g.is_coalesced():  # On CUDA, PyTorch adds sparse tensors by joining their rows.
            g.data = g.coalesce()
    if result is NotImplemented:
        is_method = len(gradients) == 1 and args and args[0] is gradients[0]
        rows = _rows_reached(name, args) if is_method else None
        result = _on_mirrors(function, args, options, gradients, rows)
    for g, count in zip(gradients, counts, strict=True):
        _report_growth(settle(g), count, None)
    for x in result if type(result) in (list, tuple) else [result]:
        if type(x) is torch.Tensor and x.is_sparse and not any(x is y for y in given):
            x.__class__ = SparseGradient
    return result


def _report_growth(g: Any, count: int, line: Line | None) -> None:
    """Report a dense step if a table's gradient had `count` rows, and has now gained most."""
    if g._table and 2 * (internals.coo_count(g) - count) > len(g) and (store := g._table()):
        store.reporter.shape = g.shape
        store.reporter.report(EDIT, line)


def _call_for_each(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call an in-place `_foreach_` function separately for each sparse gradient in its lists.

    A single call could fail halfway, and its retry on mirrors would change some tensors twice.
    """
    lists = [x for x in args if isinstance(x, list | tuple)]
    apart = [any(type(x) is SparseGradient for x in items) for items in zip(*lists, strict=True)]

    def only(places: list[int]) -> list[Any]:
        return [[x[k] for k in places] if isinstance(x, list | tuple) else x for x in args]

    if others := [k for k, is_apart in enumerate(apart) if not is_apart]:
        function(*only(others), **options)
    for k in (k for k, is_apart in enumerate(apart) if is_apart):
        _call(function, only([k]), options)
    return args[0]


def _on_stored_rows(
    function: Callable[..., Any], name: str, args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Return the result if no mirror is needed for it, and otherwise NotImplemented."""
    g, *rest = [
        x[0] if name.startswith("_foreach_") and isinstance(x, list | tuple) and len(x) == 1 else x
        for x in args
    ] or [None]
    is_edit = name in _SCALINGS or name in ("__setitem__", "fill_")
    if is_edit and type(g) is SparseGradient and is_plain_rows(g) and not options:
        ids, values = internals.coo_indices(g)[0], internals.coo_values(g)
        if name in _SCALINGS and len(rest) == 1 and _is_dense(factor := rest[0]):
            is_broadcast = isinstance(factor, torch.Tensor) and factor.ndim
            if is_broadcast and _SCALINGS[name](torch.zeros_like(factor).float(), factor).any():
                return NotImplemented  # Some zeros become NaN.
            _SCALINGS[name](values, factor.expand(g.shape)[ids] if is_broadcast else factor)
            return args[0]
        zeroes_rows = name == "__setitem__" and _is_zero(rest[1]) and not isinstance(rest[0], tuple)
        if zeroes_rows and (rows := _rows_reached(name, args)) is not None:
            values[rows[ids]] = 0
            return None
        if name == "fill_" and _is_zero(rest[0]):
            values.zero_()
            return g
    if function == _Tensor.data.__set__ and rest[0] is not g:
        return _assign(g, rest[0])
    if (name in _VIEWS and not getattr(g, "requires_grad", False)) or name == "__setitem__":
        return NotImplemented
    if "norm" in name and any(
        _is_negative(x) for x in (*rest[:1], *map(options.get, ("p", "ord")))
    ):
        return NotImplemented  # A norm of negative order depends on the absent rows too.
    try:
        return function(*args, **options)
    except (RuntimeError, TypeError, BufferError):  # The mirror raises again if the call is wrong.
        return NotImplemented


def _assign(g: SparseGradient, new: torch.Tensor) -> None:
    """Carry out `g.data = new`, after which earlier views and aliases no longer follow `g`."""
    if new.is_sparse:
        unshare(g).data = new
        if type(new) is SparseGradient:
            _join(g, new)
    else:
        unshare(g).data = g.clone()
        _call(_Tensor.copy_, (g, new), {})


def _is_negative(x: object) -> bool:
    return isinstance(x, int | float) and x < 0


def _is_dense(x: object) -> bool:
    return isinstance(x, int | float) or (isinstance(x, torch.Tensor) and x.layout is torch.strided)


def _is_zero(x: object) -> bool:
    return isinstance(x, int | float) and x == 0


def _rows_reached(name: str, args: Sequence[Any]) -> torch.Tensor | None:
    """Return a mask of the rows that a method reaches in `args[0]`, or None for all."""
    if name in ("__getitem__", "__setitem__"):
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    elif name.startswith(("select", "index_")) and len(args) > 2 and args[1] == 0:
        index = args[2]
    else:
        return None
    rows = torch.zeros(len(args[0]), dtype=torch.bool, device=args[0].device)
    try:
        rows[index] = True
    except IndexError:  # It is a mask of elements, or out of range, as the call will say.
        return None
    return rows


def _on_mirrors(
    function: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    gradients: Sequence[Any],
    rows: torch.Tensor | None,
) -> Any:
    # A mirror would cut autograd's graph, so a tensor in that graph gets a read-only dense copy.
    copies = {id(g): g.to_dense() for g in gradients if g.requires_grad or not g.ndim}
    dense = {id(g): mirror_of(g, rows) for g in gradients if id(g) not in copies} | copies
    args, options = _replaced((args, options), lambda g: dense[id(g)])
    result = function(*args, **options)
    if any(map(internals.was_written, copies.values())):
        raise RuntimeError("this sparse tensor cannot be changed in place; call to_dense() first")
    return next((g for g in gradients if dense[id(g)] is result), result)


def mirror_of(g: SparseGradient, rows: torch.Tensor | None = None) -> torch.Tensor:
    """Return a dense tensor with these rows of a settled gradient, or all. Hooks must be off."""
    if g.sparse_dim() != 1:  # It has been computed from a gradient, as by `torch.stack`.
        g.data = g.to_dense().to_sparse(1)
    g._shared, g._line = g._shared or Shared(g), users_line()
    mirror = g._shared.mirror or Mirror(g)
    mirror.rows |= True if rows is None else rows
    mirror.take_from(g)
    g._shared.mirror = mirror
    return mirror.dense.detach()


def settle(g: torch.Tensor) -> torch.Tensor:
    """Make a gradient agree with its aliases and views, and return it. Hooks must be off."""
    if type(g) is SparseGradient and g._shared:
        count = internals.coo_count(g)
        g._shared = g._shared if g._shared.settle() else None
        _report_growth(g, count, g._line)
    return g


def unshare(g: torch.Tensor) -> torch.Tensor:
    """Settle a gradient, and part it from its aliases and views before it gets new memory."""
    if type(settle(g)) is SparseGradient and (shared := vars(g).pop("_shared", None)):
        shared.remove(g)
    return g


def as_dense(g: SparseGradient) -> torch.Tensor:
    """Return the dense tensor that replaces a table's `.grad`, which `g` then goes on showing."""
    g._table = None
    settle(g)
    return mirror_of(g)


def replace_parts(g: torch.Tensor, other: torch.Tensor) -> None:
    """Give a settled gradient the ids and values of `other`, which has its shape and layout."""
    g.data = other
    settle(g)
