"""Reads the gradients that PyTorch holds in `.grad`, whatever their layout."""

import torch

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ROW_SPARSE
from rowsparse.backends.dense import DenseArray
from rowsparse.engine.dispatch import operand
from rowsparse.ops.storage import asarray
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import as_gradient, rows_of
from rowsparse.torch.views import view_of


def gradient_view(g: torch.Tensor) -> DenseArray | RowSparseArray:
    """Return `g` as an array on the current backend, which is row-sparse if `g` is sparse."""
    if g.layout == torch.strided:
        return view_of(g)
    if g.is_sparse and g.sparse_dim() == 1:
        return rows_of(g)
    return operand(asarray(g.detach(), ROW_SPARSE), "a gradient")


def stored_values(g: torch.Tensor) -> torch.Tensor:
    """Return the stored values of `g`, which must be dense or have no repeated entries."""
    return (
        g if g.layout == torch.strided else internals.coo_values(g) if g.is_sparse else g.values()
    )


def coalesced(g: torch.Tensor) -> torch.Tensor:
    """Return `g` if it has no repeated entries and owns its values, or else such a copy of it.

    The gradients of PyTorch's own embeddings can share one buffer. They are not marked coalesced,
    except that a single row always is, so the mark is trusted only on more than one row.
    """
    if not g.is_sparse or (g.is_coalesced() and internals.coo_count(g) > 1):
        return g
    if g.sparse_dim() != 1:
        return g.coalesce().clone()
    rows = rows_of(g)
    return as_gradient(rows.copy() if len(rows.data) == internals.coo_count(g) else rows)
