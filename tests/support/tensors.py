"""Copies dense and sparse arrays between NumPy and PyTorch."""

import numpy as np
import torch

import rowsparse as rs
from tests.support.arrays import stype


def to_torch(x, device="cpu"):
    """Return a copy of a dense or sparse array that holds tensors on `device`."""
    if stype(x) == "dense":
        x = np.array(x)
        return (
            torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name)).to(device)
        )
    kind = rs.CSRArray if x.stype == "csr" else rs.RowSparseArray
    parts = (x.data, x.indices, x.indptr) if x.stype == "csr" else (x.data, x.indices)
    return kind(*(to_torch(part, device) for part in parts), x.shape)


def to_numpy(x):
    """Return a NumPy copy of a tensor, or of a sparse array that holds tensors."""
    if stype(x) == "dense":
        assert isinstance(x, torch.Tensor)
        x, dtype = x.detach().to_dense().cpu(), np.dtype(str(x.dtype).removeprefix("torch."))
        return x.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype).copy()
    kind = rs.CSRArray if x.stype == "csr" else rs.RowSparseArray
    parts = (x.data, x.indices, x.indptr) if x.stype == "csr" else (x.data, x.indices)
    return kind(*map(to_numpy, parts), x.shape)
