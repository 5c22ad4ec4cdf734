"""The gradients that PyTorch holds, as our arrays."""

import torch

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import ROW_SPARSE
from rowsparse.engine.dispatch import operand
from rowsparse.ops.storage import asarray
from rowsparse.torch.interop.accumulation import as_gradient, rows_of
from rowsparse.torch.interop.views import view_of


def gradient_view(g: torch.Tensor) -> Array:
    """A dense or row-sparse array on the current backend."""
    if g.layout == torch.strided:
        return view_of(g)
    if g.is_sparse and g.sparse_dim() == 1:
        return rows_of(g)
    return operand(asarray(g.detach(), ROW_SPARSE), "a gradient")


def stored_values(g: torch.Tensor) -> torch.Tensor:
    """Those of a gradient that is dense or has no repeats."""
    return g if g.layout == torch.strided else g._values() if g.is_sparse else g.values()


def coalesced(g: torch.Tensor) -> torch.Tensor:
    """`g`, or else an equal tensor that has no repeats and owns its values.

    The gradients of PyTorch's own embeddings can share one buffer. They are not marked coalesced,
    except that a single row always is.
    """
    if not g.is_sparse or (g.is_coalesced() and g._nnz() > 1):
        return g
    if g.sparse_dim() != 1:
        return g.coalesce().clone()
    rows = rows_of(g)
    return as_gradient(rows.copy() if len(rows.data) == g._nnz() else rows)
