"""Grows a dynamic table's parameter, and resets its rows, with its gradient and optimizer state.

These functions need subclass hooks to be off, and the table's lock to be held.
"""

import torch

from rowsparse.backends import backend, running_on
from rowsparse.dtypes import as_dtype
from rowsparse.torch import internals
from rowsparse.torch.table.state import own_state
from rowsparse.torch.views import backend_for, tensor_of


def with_height(x: torch.Tensor, height: int, fill: float = 0) -> torch.Tensor:
    """Return a copy of `x` that has been cut or padded to `height` rows."""
    with running_on(backend_for(x, "a table")), torch.inference_mode(False):
        out = tensor_of(backend().zeros((height, *x.shape[1:]), as_dtype(x.dtype)))
        out[: len(x)] = x.detach()[:height]
        if fill:
            out[len(x) :] = fill
    return out


def resize(weight: torch.Tensor, height: int) -> None:
    """Give the parameter `height` rows. Its gradient must store no row beyond them."""
    state, g = own_state(weight), weight.grad
    state.flush()
    values = with_height(weight, height)
    if g is not None and g.is_sparse:
        g = _coo(internals.coo_indices(g), internals.coo_values(g), values.shape, g.is_coalesced())
    elif g is not None:
        g = with_height(g, height)
    # Autograd keeps the shape in the node that stores `.grad`, and drops that if the type changes.
    other_type = torch.float64 if values.dtype is torch.float32 else torch.float32
    weight.grad = None
    weight.data = values.new_empty(0, dtype=other_type)
    weight.data = values
    weight.grad = g
    for optimizer in state.make_dynamic().optimizers:
        optimizer._fit_state(weight)


def reset_rows(weight: torch.Tensor, rows: torch.Tensor, values: torch.Tensor | float) -> None:
    """Set the distinct `rows` to `values`, with no pending steps and with the initial state."""
    state = own_state(weight)
    state.catch_up_any(rows)
    weight.data[rows] = values
    for optimizer in state.make_dynamic().optimizers:
        optimizer._fit_state(weight, rows)


def rows_with_gradient(g: torch.Tensor) -> torch.Tensor:
    """Return the ids of the rows that a sparse gradient stores, or where a dense one is not 0."""
    return internals.coo_indices(g)[0] if g.is_sparse else g.any(1).nonzero()[:, 0]


def without_rows(g: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return the gradient `g` with nothing for `rows`."""
    if not g.is_sparse:
        return g.index_fill(0, rows, 0)
    ids = internals.coo_indices(g)
    if (kept := ~torch.isin(ids[0], rows)).all():
        return g
    return _coo(ids[:, kept], internals.coo_values(g)[kept], g.shape, g.is_coalesced())


def _coo(
    ids: torch.Tensor, values: torch.Tensor, shape: torch.Size, coalesced: bool
) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        ids, values, shape, is_coalesced=coalesced, check_invariants=False
    )
