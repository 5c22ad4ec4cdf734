"""A sparse gradient that takes whatever a dense one would.

PyTorch's COO tensor lacks most functions, and its views are copies. This subclass tries a function
on the stored rows first. Otherwise the function gets a *mirror*: a dense tensor whose memory is
allocated on demand, and into which only those rows are copied that the function can reach. Views of
the mirror are true views. For as long as one is alive, `settle` carries edits over in both
directions, before and after anything else touches the gradient. So `.grad` is always the same COO
tensor, and stores only the rows that it had or that have become nonzero.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch

from rowsparse.backends.cpu.mapping import zeros_on_demand
from rowsparse.dtypes import as_dtype
from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.table import hook
from rowsparse.torch.table.causes import EDIT
from rowsparse.torch.views import FLOAT_TYPES, tensor_of
from rowsparse.torch.warning import users_line

NO_NORM = (
    "this gradient is one rank's part of a sharded table; for the norm over all ranks, "
    "use clip_grad_norm_ or get_total_norm of rowsparse.torch"
)

_Tensor: Any = torch.Tensor
_NORMS = torch.linalg.vector_norm, torch.linalg.norm, internals.norm_of_each
_ALIASES = _Tensor.data.__get__, _Tensor.detach, torch.detach  # which give the gradient itself
# These need no values, or would give away an address in a mirror that may then be freed.
_METADATA = {*hook.UNWATCHED_FUNCTIONS, _Tensor.data_ptr, _Tensor.sparse_dim, _Tensor.dense_dim}
_METADATA -= {torch.autograd.grad, torch.empty_like, torch.ones_like}
_METADATA -= {torch.rand_like, torch.randn_like}
_SCALINGS = {
    **dict.fromkeys(["mul_", "multiply_", "__imul__", "_foreach_mul_"], _Tensor.mul_),
    **dict.fromkeys(["div_", "divide_", "true_divide_", "__idiv__", "_foreach_div_"], _Tensor.div_),
}
_VIEWS = ("__getitem__", "select", "narrow", "unbind")  # which give copies of a COO tensor's rows


class SparseGradient(torch.Tensor):
    """A COO tensor that is a table's `.grad`, or has been computed from one."""

    _table: "weakref.ref[Any] | None" = None  # the store, if this is its `.grad`
    _mirror: "_Mirror | None" = None

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _METADATA:
            return internals.call_without_subclass_hooks(function, args, options or {})
        if function in _ALIASES:
            return args[0]
        if any(issubclass(kind, hook.Watched) for kind in types):
            return NotImplemented  # A table has to see the call first.
        if any(kind not in (cls, torch.Tensor) for kind in types):  # So does another subclass.
            args, options = _replaced((args, options or {}), _plain)
            return function(*args, **options)
        return _call(function, args, options or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return _plain(self).clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return _plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


internals.allow_foreach(SparseGradient)


def as_table_gradient(g: torch.Tensor, store: Any) -> torch.Tensor:
    """Make a COO tensor the `SparseGradient` of the table that has `store`, and return it."""
    g.__class__ = SparseGradient
    g._table = store.reference  # type: ignore[attr-defined]
    return g


@internals.without_subclass_hooks
def _plain(g: torch.Tensor) -> torch.Tensor:
    return settle(g).detach()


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
    gradients = list({id(x): settle(x) for x in given if type(x) is SparseGradient}.values())
    if function in _NORMS and any(
        getattr(vars(g).get(hook.ATTRIBUTE), "placement", None) for g in gradients
    ):
        raise NotImplementedError(NO_NORM)
    result = _on_stored_rows(function, name, args, options)
    if result is NotImplemented:
        is_method = len(gradients) == 1 and args and args[0] is gradients[0]
        rows = _rows_reached(name, args) if is_method else None
        result = _on_mirrors(function, args, options, gradients, rows)
    for g in gradients:
        settle(g)
    for x in result if type(result) in (list, tuple) else [result]:
        is_new = type(x) is torch.Tensor and x.is_sparse and not any(x is y for y in given)
        if is_new and not x.requires_grad:
            x.__class__ = SparseGradient
    return result


def _call_for_each(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call a function of lists in place, with each gradient apart, since that may fail halfway."""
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
    if is_edit and type(g) is SparseGradient and g.sparse_dim() == 1 and not options:
        ids, values = internals.coo_indices(g)[0], internals.coo_values(g)
        if name in _SCALINGS and len(rest) == 1 and _is_dense(factor := rest[0]):
            is_broadcast = isinstance(factor, torch.Tensor) and factor.ndim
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
    if name in _VIEWS or name == "__setitem__":
        return NotImplemented
    try:
        return function(*args, **options)
    except (RuntimeError, TypeError, BufferError):  # The mirror raises again if the call is wrong.
        return NotImplemented


def _assign(g: SparseGradient, new: torch.Tensor) -> None:
    """Do `g.data = new`, after which earlier views no longer show the gradient."""
    drop_mirror(g)
    if new.is_sparse:
        g.data = new
    else:
        _call(_Tensor.copy_, (g, new), {})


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
    dense = {id(g): mirror_of(g, rows) for g in gradients}
    args, options = _replaced((args, options), lambda g: dense[id(g)])
    result = function(*args, **options)
    return next((g for g in gradients if dense[id(g)] is result), result)


class _Mirror:
    """The dense form of some rows of one gradient.

    Attributes:
        dense: The tensor, whose other rows are zero.
        rows: The mask of those rows.
        written: The stored ones among them, when the two last agreed.
        version: The gradient's at that moment.
        line: The user's line that last asked for the mirror.
    """

    def __init__(self, g: torch.Tensor):
        with torch.inference_mode(False):
            if g.is_cpu and g.dtype in FLOAT_TYPES:
                self.dense = tensor_of(zeros_on_demand(tuple(g.shape), as_dtype(g.dtype)))
            else:
                self.dense = torch.zeros(g.shape, dtype=g.dtype, device=g.device)
            self.rows = torch.zeros(len(g), dtype=torch.bool, device=g.device)
        self.written, self.version, self.line = self.rows.nonzero()[:, 0], -1, users_line()

    def take_from(self, g: torch.Tensor) -> None:
        """Make the mirror agree with the gradient."""
        if not g.is_coalesced():
            g.data = g.coalesce()
        ids = internals.coo_indices(g)[0]
        inside = self.rows[ids]
        self.dense[self.written] = 0
        self.written = ids[inside]
        self.dense[self.written] = internals.coo_values(g)[inside]
        self.version = internals.version(g)

    def give_to(self, g: SparseGradient) -> None:
        """Make the gradient agree with the mirror. It gains the rows that have become nonzero."""
        ids, values = internals.coo_indices(g)[0], internals.coo_values(g)
        values[self.rows[ids]] = self.dense[self.written]
        others = self.rows.index_fill(0, ids, False).nonzero()[:, 0]
        rows = self.dense if 2 * len(others) > len(g) else self.dense[others]
        is_nonzero = rows.unsqueeze(-1).flatten(1).any(1).bool()
        if len(added := others[is_nonzero[others] if rows is self.dense else is_nonzero]):
            joined, order = torch.cat([ids, added]).sort()
            values = torch.cat([values, self.dense[added]])[order]
            g.data = internals.coo_tensor(joined[None], values, g.shape)
            self.written = joined[self.rows[joined]]
        self.version = internals.version(g)
        if 2 * len(added) > len(g) and g._table and (store := g._table()):
            store.reporter.shape = g.shape
            store.reporter.report(EDIT, self.line)


def mirror_of(g: SparseGradient, rows: torch.Tensor | None = None) -> torch.Tensor:
    """Return a dense tensor with these rows of a settled gradient, or all. Hooks must be off."""
    if g.sparse_dim() != 1:  # It has been computed from a gradient, as by `torch.stack`.
        return g.to_dense()
    mirror = g._mirror or _Mirror(g)
    mirror.rows |= True if rows is None else rows
    mirror.take_from(g)
    g._mirror, mirror.line = mirror, users_line()
    return mirror.dense.detach()


def settle(g: torch.Tensor) -> torch.Tensor:
    """Carry edits over between a gradient and its mirror, and return it. Hooks must be off."""
    if type(g) is SparseGradient and (mirror := g._mirror):
        has_views = internals.other_holders(mirror.dense) > 0
        if internals.version(g) == mirror.version:
            mirror.give_to(g)
        elif has_views:
            mirror.take_from(g)
        g._mirror = mirror if has_views else None
    return g


def drop_mirror(g: torch.Tensor) -> torch.Tensor:
    """Settle a gradient for the last time before its shape or type changes, and return it."""
    if type(settle(g)) is SparseGradient:
        g._mirror = None  # type: ignore[attr-defined]
    return g


def replace_parts(g: torch.Tensor, other: torch.Tensor) -> None:
    """Give a settled gradient the values of `other`, of its shape and layout, by one assignment."""
    if type(g) is SparseGradient and g._mirror:
        g._mirror.version = -1  # From here on, the gradient is the one that is right.
    g.data = other
    settle(g)
