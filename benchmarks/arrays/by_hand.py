"""What the cases' expressions can call: the libraries, and steps that take more than a line."""

import itertools
import os
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
import scipy.special  # noqa: F401
import torch
from harness import temporary_folder
from torch.nn import functional as nn  # noqa: F401

import rowsparse as rs
from arrays.operands import Rows


def new_file(name: str) -> str:
    return os.path.join(temporary_folder(), name)


def like(matrix: Any, data: Any) -> Any:
    """A CSR matrix with other values, which shares the indices."""
    if isinstance(matrix, torch.Tensor):
        indices = matrix.crow_indices(), matrix.col_indices()
        return torch.sparse_csr_tensor(*indices, data, matrix.shape)
    return type(matrix)((data, matrix.indices, matrix.indptr), matrix.shape)


def canonical(matrix: Any) -> Any:
    """Sort a SciPy matrix's columns and sum the repeats, as ours always are."""
    matrix.sum_duplicates()
    return matrix


def spread(data: Any, indices: Any, height: int) -> Any:
    """A dense array with the given rows."""
    shape = (height, *data.shape[1:])
    out = np.zeros(shape, data.dtype) if isinstance(data, np.ndarray) else data.new_zeros(shape)
    out[indices] = data
    return out


def find(x: Rows, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions in `x` of the ids that it stores, and their positions in `ids`."""
    places = x.indices.searchsorted(ids)
    (found,) = (x.indices.take(places, mode="clip") == ids).nonzero()
    return places[found], found


def picked(x: Rows, ids: np.ndarray) -> Rows:
    places, found = find(x, ids)
    return Rows(x.data.take(places, 0), found)


def one_row(x: Rows, row: int) -> np.ndarray:
    place = x.indices.searchsorted(row)
    if place < len(x.indices) and x.indices[place] == row:
        return x.data[place].copy()
    return np.zeros(x.data.shape[1:], x.data.dtype)


def between(x: Rows, start: int, stop: int) -> Rows:
    first, last = x.indices.searchsorted((start, stop))
    return Rows(x.data[first:last].copy(), x.indices[first:last] - start)


def on_both(function: Any, x: Rows, y: Rows) -> Rows:
    """Apply a function to the rows that both arrays store."""
    places, found = find(x, y.indices)
    return Rows(function(x.data.take(places, 0), y.data.take(found, 0)), y.indices[found])


def on_either(function: Any, x: Rows, y: Rows) -> Rows:
    """Apply a function to the rows that either array stores."""
    ids = distinct(np.concatenate([x.indices, y.indices]))
    return Rows(function(*(spread(a, ids.searchsorted(i), len(ids)) for a, i in (x, y))), ids)


def distinct(ids: np.ndarray) -> np.ndarray:
    """Sort ids and drop repeats. This is faster than `np.unique`, which hashes them."""
    ids = np.sort(ids)
    return ids[np.concatenate([[True], ids[1:] != ids[:-1]])]


def nonzero_rows(x: np.ndarray) -> Rows:
    (ids,) = x.any(1).nonzero()
    return Rows(x[ids], ids)


def coalesced(data: torch.Tensor, ids: torch.Tensor, height: int) -> torch.Tensor:
    return torch.sparse_coo_tensor(ids[None], data, (height, *data.shape[1:])).coalesce()


def accumulated(arrays: list[Any]) -> Any:
    total = rs.zeros(arrays[0].shape, arrays[0].dtype)
    for x in arrays:
        rs.identity(x, out=total, accumulate=True)
    return total if len(total.indices) else None  # reading it completes any deferred work


def autograd(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The gradient of `sum(y ** 2)`. A sparse one has its repeats summed, as ours has."""
    y = y if isinstance(y, torch.Tensor) else y.data  # a sparse array of ours
    (gradient,) = torch.autograd.grad(y, x, 2 * y.detach())
    if gradient.layout == torch.sparse_coo:
        return gradient.coalesce()
    is_view = type(gradient) is torch.Tensor and 0 in gradient.stride()  # as that of a sum is
    return gradient.contiguous() if is_view else gradient


def bag_batches(ids: np.ndarray, offsets: np.ndarray) -> Any:
    """An endless series of batches, in which a number of ids takes long to come again."""
    return itertools.cycle(
        [(ids[:n], np.minimum(offsets, n)) for n in range(len(ids), len(ids) // 2, -1)]
    )


def bag_loss(table: Any, ids: Any, offsets: Any) -> Any:
    return rs.square_sum(rs.tanh(rs.embedding_bag(table, ids, offsets)))


def solve(operator: Any, b: np.ndarray) -> np.ndarray:
    return sp.linalg.lsqr(operator, b, iter_lim=3)[0].astype(b.dtype)


def flushed(path: str) -> None:
    """Wait until a file is on disk, as `rs.save` does."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def used_columns(matrix: Any) -> tuple[np.ndarray, Any]:
    """The columns that hold entries, and the matrix without the others."""
    columns, places = np.unique(matrix.indices, return_inverse=True)
    shape = (matrix.shape[0], len(columns))
    return columns, sp.csr_array((matrix.data, places, matrix.indptr), shape)
