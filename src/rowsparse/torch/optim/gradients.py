"""Views a sparse gradient in the form that the update kernels take, once its ids are checked."""

from typing import Any

import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.types import ROW_SPARSE, array_type
from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.backends.cpu.callable import WIDEST
from rowsparse.backends.cpu.index import kernels
from rowsparse.backends.cpu.memory import address
from rowsparse.kernels.unsummed import Unsummed, of_rows
from rowsparse.torch import internals
from rowsparse.torch.dense_compat.gradient import SparseGradient, is_plain_rows, settle
from rowsparse.torch.dense_compat.hook import stored_gradient
from rowsparse.torch.table.coo import known_pattern
from rowsparse.torch.table.pending_gradient import Summed
from rowsparse.torch.table.store import Store
from rowsparse.torch.views import FLOAT_TYPES, backend_for


def gradient_of(p: torch.Tensor, store: Store | None) -> Any:
    """Return the pending gradient of a parameter, or else its `.grad`. Hooks must be off."""
    if store and (part := store.pending_gradient(p)):
        return part
    g = stored_gradient(p) if store and not store.gradient_parts else p.grad
    return settle(g) if type(g) is SparseGradient else g


def _parts_of(g: Any, p: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the ids and values of a COO gradient of `p`, if they are contiguous and plain."""
    if type(g) not in (torch.Tensor, SparseGradient) or not is_plain_rows(g):
        return None
    ids, values = internals.coo_indices(g), internals.coo_values(g)
    is_plain = ids.is_contiguous() and values.is_contiguous() and not values.is_neg()
    return (ids, values) if is_plain and g.dtype in FLOAT_TYPES and g.shape == p.shape else None


def as_unsummed(g: Any, p: torch.Tensor) -> Unsummed | None:
    """Return a gradient of distinct sorted rows as `Unsummed`, if the CPU's kernel can take that.

    Then all of an optimizer's matrices share one native call, whoever has read their gradients.
    """
    if type(g) is Unsummed:
        return g
    if type(g) is Summed:
        if g.backend is not CPU:
            return None
        kind, values, ids = g.type, g.values, address(g.pattern.indices)  # type: ignore[arg-type]
    else:
        is_on_cpu = backend() is CPU and requested_backend() != "triton" and p.is_cpu
        if not (is_on_cpu and (parts := _parts_of(g, p)) and g.is_cpu):
            return None
        kind = array_type(tuple(g.shape), FLOAT_TYPES[g.dtype], ROW_SPARSE)
        ids, values = parts[0].data_ptr(), parts[1]
    if len(kind.shape) != 2 or not 0 < kind.shape[1] <= WIDEST:
        return None
    start, first, count = values.data_ptr(), p.data_ptr(), values.shape[0]
    if count and (not (start and ids) or first - values.nbytes < start < first + p.nbytes):
        return None  # The values have been freed, or lie in the parameter.
    return of_rows(kind, ids, count, start, values)


def as_summed(
    g: torch.Tensor, p: torch.Tensor, to_assert: list[tuple[torch.Tensor, Pattern]]
) -> Summed | None:
    """View a COO gradient whose ids are sure to be distinct sorted rows, or return None.

    On a GPU they must be those that we made, and go to `to_assert` for `assert_unchanged`.
    """
    if (parts := _parts_of(g, p)) is None:
        return None
    (ids, values), shape = parts, tuple(g.shape)
    if (device := backend_for(g, "a gradient")) is CPU:
        rows = ids.numpy()[0]
        if not kernels.are_rows(rows, len(rows), shape[0]):
            return None
        pattern = Pattern(rows)
    elif known := known_pattern(ids, shape[0]):
        to_assert.append((ids, pattern := known))
    else:
        return None
    return Summed(array_type(shape, FLOAT_TYPES[g.dtype], ROW_SPARSE), device, pattern, values)
