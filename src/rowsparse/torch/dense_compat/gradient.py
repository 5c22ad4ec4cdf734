"""A sparse gradient that accepts the functions that a dense one would.

PyTorch's COO tensor lacks most functions, and many of the others ignore its absent rows. So this
subclass gives a function a dense `Mirror`, whose views are true views, unless `stored_rows.py` has
a shortcut for it. For as long as a view or an alias is alive, `settle` carries edits over, before
and after anything else touches the gradient. So `.grad` is always the same COO tensor, and stores
only the rows that it had or that have become nonzero.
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
from rowsparse.torch.dense_compat.stored_rows import (
    FOR_EACH,
    SHORTCUTS,
    functions_named,
    ignores_zeros,
    rows_reached,
)
from rowsparse.torch.diagnosis.causes import EDIT
from rowsparse.torch.diagnosis.warning import Line, users_line

NO_NORM = (
    "this gradient is one rank's part of a sharded table; for the norm over all ranks, "
    "use clip_grad_norm_ or get_total_norm of rowsparse.torch"
)
_NO_MEMORY = (
    "a table's gradient is stored by rows, so it {}; first make it dense, "
    "as by weight.grad = weight.grad.to_dense()"
)
_NO_ADDRESS = _NO_MEMORY.format("has no address")
_NO_NEW_FORM = _NO_MEMORY.format("cannot change its shape, strides or memory in place")

_Tensor: Any = torch.Tensor
_NORMS = torch.linalg.vector_norm, torch.linalg.norm, internals.norm_of_each
_ALIASES = _Tensor.data.__get__, _Tensor.detach, torch.detach
# The functions that need no values, and whose results do not depend on the layout or describe it.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "requires_grad", "grad", "grad_fn"),
    *("is_leaf", "retains_grad", "output_nr", "grad_dtype", "is_cpu", "is_cuda", "is_meta"),
    *("is_xpu", "is_mps", "is_xla", "is_sparse", "is_sparse_csr", "is_nested", "is_quantized"),
    "is_mkldnn",
)
_METADATA = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES if hasattr(_Tensor, name)),
    *(_Tensor.grad.__set__, _Tensor.requires_grad.__set__, internals.is_view),
    *functions_named("size dim ndimension numel nelement element_size __len__ get_device"),
    *functions_named("is_floating_point is_complex is_inference is_neg is_conj"),
    *functions_named("requires_grad_ detach_ retain_grad sparse_dim dense_dim"),
    *functions_named("register_hook register_post_accumulate_grad_hook"),
}
# The functions by which PyTorch's optimizers apply a sparse gradient to a parameter or its state.
_ADD = {_Tensor.add_, _Tensor.sub_, _Tensor.sparse_mask, internals.for_each("add_")}
# The functions that are meant for the COO tensor itself.
_AS_COO = {
    *internals.COO_FUNCTIONS,
    *functions_named("indices values coalesce is_coalesced __format__"),
    *functions_named("sparse_resize_ sparse_resize_and_clear_"),
    *(torch.autograd.grad, torch.autograd.backward),
}


class SparseGradient(torch.Tensor):
    """A COO tensor that is a table's `.grad`, or has been computed from one."""

    _table: "weakref.ref[Any] | None" = None  # the store, if this is its `.grad`
    _shared: Shared | None = None
    _line: Line | None = None  # the user's line that last needed a mirror, for the warning
    _successor: torch.Tensor | None = None  # the dense `.grad` that it has become
    is_from_indexing = False  # whether PyTorch would have made it dense, as for `weight[ids]`

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        is_live = args and type(args[0]) is cls and args[0]._successor is None
        if (is_live and function in _METADATA) or internals.is_faking():
            return internals.call_without_subclass_hooks(function, args, options or {})
        if is_live and function in _ALIASES:
            return _alias(args[0])
        if any(issubclass(kind, hook.Watched) or hasattr(kind, "is_share") for kind in types):
            return NotImplemented  # A table has to see the call first.
        if any(kind not in (cls, torch.Tensor) for kind in types):  # So does another subclass.
            return _call_with_another_class(function, args, options or {})
        return _call(function, args, options or {})

    def set_(self, *args: Any, **options: Any) -> Any:
        """Refuse new memory. PyTorch's method does not reach `__torch_function__`."""
        if self._successor is None:
            raise RuntimeError(_NO_NEW_FORM)
        self._successor.set_(*args, **options)
        return self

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
    return settle(current(g)).detach()


def current(g: torch.Tensor) -> torch.Tensor:
    """Return the dense tensor that a gradient has become, or else the gradient itself."""
    return g._successor if type(g) is SparseGradient and g._successor is not None else g


@uncompiled
@internals.without_subclass_hooks
def _alias(g: SparseGradient) -> torch.Tensor:
    """Return `g.detach()`, which follows `g` from now on."""
    alias = _plain(g)
    alias.__class__ = SparseGradient
    vars(alias).update(vars(g))
    _join(alias, g)
    return alias


@uncompiled
def _call_with_another_class(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call a function with plain tensors in the place of gradients, and leave subclass hooks on."""
    is_first = args and any(type(x) is SparseGradient for x in tree.flatten(args[0])[0])
    takes_coo = function in _METADATA or function in _AS_COO or (function in _ADD and not is_first)
    new_args, new_options = _replaced((args, options), _plain if takes_coo else _as_view)
    result = function(*new_args, **new_options)
    return args[0] if args and result is new_args[0] else result


@internals.without_subclass_hooks
def _as_view(g: SparseGradient) -> torch.Tensor:
    if g._successor is not None:
        return g._successor
    return g.to_dense() if settle(g).requires_grad else mirror_of(g)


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
    if function is _Tensor.add_ and len(args) == 2 and _is_simple_step(*args):
        if (result := SHORTCUTS[function](function, args, options)) is not NotImplemented:
            return result
    elif function in FOR_EACH and _are_parallel_lists(args):
        return _call_for_each(function, args, options)
    given = _tensors_in((*args, *options.values()))
    gradients: list[Any] = list({id(x): x for x in given if type(x) is SparseGradient}.values())
    if any(g._successor is not None for g in gradients):
        new_args, new_options = _replaced((args, options), current)
        result = _call(function, new_args, new_options)
        return next((g for g in gradients if g._successor is result is not None), result)
    if not gradients or function in _METADATA:
        return function(*args, **options)
    if function in _NORMS and any(
        getattr(vars(g).get(hook.ATTRIBUTE), "placement", None) for g in gradients
    ):
        raise NotImplementedError(NO_NORM)
    counts = [internals.coo_count(settle(g)) for g in gradients]
    result = _without_mirrors(function, args, options, given, gradients)
    if result is NotImplemented and _scale_to_nan(function, args, options):
        return args[0]
    if result is NotImplemented:
        is_only_first = args and sum(type(x) is SparseGradient for x in given) == 1
        rows = rows_reached(function, args) if is_only_first and args[0] is gradients[0] else None
        result = _on_mirrors(function, args, options, gradients, rows)
    elif type(result) is torch.Tensor and result.is_sparse and not any(result is x for x in given):
        result.__class__ = SparseGradient if result.sparse_dim() == 1 else torch.Tensor
    for g, count in zip(gradients, counts, strict=True):
        report_growth(settle(g), count, g._table and g._table())
    return result


def _tensors_in(items: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for x in items:
        if isinstance(x, torch.Tensor):
            found.append(x)
        elif isinstance(x, (list, tuple, dict)):
            found += _tensors_in(x.values() if isinstance(x, dict) else x)
    return found


def report_growth(g: torch.Tensor, count: int, store: Any, line: Line | None = None) -> None:
    """Report a dense step if a table's gradient had `count` rows, and has now gained most."""
    if store and (gained := internals.coo_count(g) - count) and 2 * gained > len(g):
        store.reporter.shape = g.shape
        store.reporter.report(EDIT, line)


def _are_parallel_lists(args: Sequence[Any]) -> bool:
    lengths = {len(x) for x in args if isinstance(x, list | tuple)}
    return len(lengths) == 1 and isinstance(args[0], list | tuple)


def _is_simple(g: Any) -> bool:
    """Return whether `g` is no gradient, or one that is just its values, with zeros between."""
    if type(g) is not SparseGradient:
        return True
    is_alone = g._shared is None and g._successor is None and hook.ATTRIBUTE not in vars(g)
    return is_alone and is_plain_rows(g) and g.is_coalesced() and internals.coo_count(g) > 0


def _is_simple_step(x: Any, g: Any) -> bool:
    """Return whether `x.add_(g)` is an optimizer's update, around which nothing needs settling."""
    return not (torch.is_grad_enabled() or x.is_sparse) and _is_simple(g)


def _call_for_each(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call a function of lists once for their dense tensors, and its method for each gradient."""
    if all(map(_is_simple, args[0])) and ignores_zeros(function, args, options):
        values = [internals.coo_values(x) if type(x) is SparseGradient else x for x in args[0]]
        result = function(values, args[1])
        return result if function in _NORMS else args[0]
    lists = [x for x in args if isinstance(x, list | tuple)]
    apart = [any(type(x) is SparseGradient for x in items) for items in zip(*lists, strict=True)]
    results: dict[int, Any] = {}
    if others := [k for k, is_apart in enumerate(apart) if not is_apart]:
        dense = [[x[k] for k in others] if isinstance(x, list | tuple) else x for x in args]
        results.update(zip(others, function(*dense, **options) or (), strict=False))
    for k in (k for k, is_apart in enumerate(apart) if is_apart):
        items = [x[k] if isinstance(x, list | tuple) else x for x in args]
        results[k] = _call(FOR_EACH[function], items, options)
    is_in_place = all(results.get(k, x) is x for k, x in enumerate(args[0]))
    return args[0] if is_in_place else tuple(results[k] for k in range(len(apart)))


def _without_mirrors(
    function: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    given: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor],
) -> Any:
    """Return the result if the stored rows are known to give it, and otherwise NotImplemented."""
    if shortcut := SHORTCUTS.get(function):
        if torch.is_grad_enabled() and any(x.requires_grad for x in given):
            return NotImplemented
        if not all(g.sparse_dim() == 1 for g in gradients):
            return NotImplemented
        _sum_repeated_rows(gradients)
        result = shortcut(function, args, options)
        _sum_repeated_rows(gradients)  # On CUDA, PyTorch adds sparse tensors by joining their rows.
        return result
    if function in _AS_COO:
        return function(*args, **options)
    if function is _Tensor.to_dense:  # Only the dense form takes a type.
        masked = {k: x for k, x in options.items() if k == "masked_grad"}
        return args[0].to_dense(**masked).to_dense(*args[1:], **options)
    if function is _Tensor.sparse_mask and len(args) == 2 and type(args[0]) is not SparseGradient:
        return function(*args, **options)
    if function == _Tensor.data.__set__ and type(args[0]) is SparseGradient:
        return _assign(*args)
    if function in (_Tensor.data_ptr, getattr(_Tensor, "const_data_ptr", None)):
        raise RuntimeError(_NO_ADDRESS)  # A mirror could be freed while its address is in use.
    return NotImplemented


def _scale_to_nan(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> bool:
    """Carry out a scaling that makes zeros NaN, and return whether the call is one.

    PyTorch's clipping does that after an overflow, and `GradScaler` then drops the gradient unread.
    So the absent rows are filled in only when the gradient is next settled.
    """
    if function not in (_Tensor.mul_, _Tensor.div_) or len(args) != 2 or options:
        return False
    g: Any = args[0]
    factor = args[1]
    is_number = isinstance(factor, int | float) or (
        type(factor) is torch.Tensor and not (factor.ndim or factor.requires_grad)
    )
    if not (is_number and type(g) is SparseGradient and is_plain_rows(args[0])) or g._shared:
        return False
    if not function((values := internals.coo_values(g)).new_zeros(1), factor).isnan():
        return False
    function(values, factor)
    g._shared, g._line = Shared(g), users_line()
    g._shared.has_nan_rows = True
    return True


def _sum_repeated_rows(gradients: Iterable[torch.Tensor]) -> None:
    for g in gradients:
        if not g.is_coalesced():
            g.data = g.detach().coalesce()


def _assign(g: SparseGradient, new: torch.Tensor) -> None:
    """Carry out `g.data = new`, after which earlier views and aliases no longer follow `g`."""
    if new is g:
        return
    if not isinstance(new, torch.Tensor) or new.is_sparse:
        unshare(g).data = new
        if type(new) is SparseGradient:
            _join(g, new)
        return
    if new.shape != g.shape or new.layout is not torch.strided:
        raise RuntimeError(_NO_NEW_FORM)
    unshare(g).data = g.detach().to(new.device, new.dtype, copy=True).coalesce()
    g._shared, g._line = Shared(g), users_line()
    can_share = new.is_contiguous() and not new.is_inference()
    g._shared.mirror = Mirror.over(g, new.data if can_share else None)
    if not can_share:
        g._shared.mirror.dense.copy_(new.detach())


def _on_mirrors(
    function: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    gradients: Sequence[Any],
    rows: torch.Tensor | None,
) -> Any:
    # A mirror would cut autograd's graph, so a tensor in that graph gets a read-only dense copy.
    copies = {
        id(g): g.to_dense(masked_grad=not g.is_leaf)
        for g in gradients
        if (g.requires_grad and torch.is_grad_enabled()) or not g.ndim
    }
    dense = {id(g): mirror_of(g, rows) for g in gradients if id(g) not in copies} | copies
    forms = [*map(_form_of, dense.values())]
    args, options = _replaced((args, options), lambda g: dense[id(g)])
    try:
        result = function(*args, **options)
    except RuntimeError as error:
        if "not resizable" in str(error):
            raise RuntimeError(_NO_NEW_FORM) from error
        raise
    if any(map(internals.was_written, copies.values())):
        raise RuntimeError("this sparse tensor cannot be changed in place; call to_dense() first")
    if forms != [*map(_form_of, dense.values())]:
        for g in gradients:
            if id(g) not in copies:  # The function may have written to it as well.
                g._shared.mirror.dense.zero_()
                g._shared.mirror.take_from(g)
        raise RuntimeError(_NO_NEW_FORM)
    return next((g for g in gradients if dense[id(g)] is result), result)


def _form_of(x: torch.Tensor) -> object:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def mirror_of(g: SparseGradient, rows: torch.Tensor | None = None) -> torch.Tensor:
    """Return a dense tensor with these rows of a settled gradient, or all. Hooks must be off."""
    if g.sparse_dim() != 1:  # It has been computed from a gradient, as by `torch.stack`.
        g.data = g.to_dense().to_sparse(1)
    g._shared, g._line = g._shared or Shared(g), users_line()
    mirror = g._shared.mirror or Mirror(g)
    mirror.rows |= True if rows is None else rows
    mirror.take_from(g)
    g._shared.mirror = mirror
    return mirror.dense.data  # Autograd must not take the copying of edits for a change to it.


def settle(g: torch.Tensor) -> torch.Tensor:
    """Make a gradient agree with its aliases and views, and return it. Hooks must be off."""
    if type(g) is SparseGradient and g._shared:
        count = internals.coo_count(g)
        g._shared = g._shared if g._shared.settle() else None
        report_growth(g, count, g._table and g._table(), g._line)
    return g


def unshare(g: torch.Tensor) -> torch.Tensor:
    """Settle a gradient, and part it from its aliases and views before it gets new memory."""
    if type(settle(g)) is SparseGradient and (shared := vars(g).pop("_shared", None)):
        shared.remove(g)
    return g


def as_dense(g: SparseGradient) -> torch.Tensor:
    """Return the dense tensor that replaces a table's `.grad`, and that `g` then stands for."""
    if g._successor is None:
        g._table = None
        settle(g)
        g._successor = mirror_of(g)
    return g._successor


def replace_parts(g: torch.Tensor, other: torch.Tensor) -> None:
    """Give a settled gradient the ids and values of `other`, which has its shape and layout."""
    g.data = other
    settle(g)
