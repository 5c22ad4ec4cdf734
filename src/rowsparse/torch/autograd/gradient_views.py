"""Reads the gradients that PyTorch holds in `.grad`, whatever their layout."""

import torch

from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ROW_SPARSE
from rowsparse.backends.dense import DenseArray
from rowsparse.engine.dispatch import operand
from rowsparse.ops.storage import asarray
from rowsparse.torch.table.coo import rows_of
from rowsparse.torch.views import view_of


def gradient_view(g: torch.Tensor) -> DenseArray | RowSparseArray:
    """Return `g` as an array on the current backend, which is row-sparse if `g` is sparse."""
    if g.layout == torch.strided:
        return view_of(g)
    if g.is_sparse and g.sparse_dim() == 1:
        return rows_of(g)
    return operand(asarray(g.detach(), ROW_SPARSE), "a gradient")
