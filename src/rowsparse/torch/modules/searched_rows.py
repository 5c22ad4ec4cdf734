"""Hands the rows of a tensor to the search in `kernels/top_k.py`, from the CPU or from a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rowsparse.backends.gpu.conversions import to_numpy
from rowsparse.dtypes import DType
from rowsparse.kernels.top_k import Candidates, Search, Span, scattered
from rowsparse.torch.table.store import is_special
from rowsparse.torch.views import FLOAT_TYPES

_FIRST_TILE = 1024  # rows
_MOST_IN_TILE = 1 << 24  # values, or estimates


class SearchedRows(NamedTuple):
    """One version of this rank's rows of a table."""

    height: int  # an upper bound on their number
    width: int
    dtype: DType
    padding: int | None  # a key to leave out
    scan: Callable[[Search], None]  # adds them all to a search


def check_searchable(weight: torch.Tensor) -> None:
    """Raise unless a table's weight is a dense matrix of floats that has its values here."""
    if is_special(weight) or (weight.numel() and not weight.data_ptr()):
        raise ValueError(
            "the table has no values here to search, as on the meta device, or when FSDP has "
            "divided it; rowsparse.torch.distributed.shard divides a table that top_k can search"
        )
    if weight.dtype not in FLOAT_TYPES or weight.ndim != 2:
        raise TypeError(f"the table must be a matrix of floats, but holds {weight.dtype}")


def rows_of_tensor(
    values: torch.Tensor, keys: np.ndarray | int, times: np.ndarray | None, padding: int | None
) -> SearchedRows:
    """Return the rows of a plain tensor. `keys` and `times` are as in a `Span`."""
    scan: Any = partial(sift_on_device, values, keys, times)
    if values.is_cpu:
        scan = partial(Search.add, rows=Candidates([Span(to_numpy(values), keys, times)]))
    return SearchedRows(len(values), values.shape[1], FLOAT_TYPES[values.dtype], padding, scan)


def sift_on_device(
    values: torch.Tensor, keys: np.ndarray | int, times: np.ndarray | None, search: Search
) -> None:
    """Add those rows to a search that a product on their device cannot rule out.

    The product is in float64, whose precision no setting of PyTorch lowers. Tiles grow, so that the
    least scores have risen by the time that most rows are compared with them.
    """
    (height, width), errors = values.shape, search.error_bounds()
    queries = torch.from_numpy(search.queries[:, :width]).to(values.device)
    most = max(_MOST_IN_TILE // max(len(queries), width), 1)
    size = min(_FIRST_TILE, most)
    for first in (most * scattered(-(-height // most))).tolist():
        stop = min(first + most, height)
        while first < stop:
            tile = values[first : min(first + size, stop)]
            largest = float(tile.abs().max()) if width else 0.0
            with np.errstate(invalid="ignore"):
                least = torch.from_numpy(search.least_scores() - errors(largest))
            too_low = tile.double() @ queries.T < least.to(values.device)
            kept = too_low.all(1).logical_not().nonzero()[:, 0]
            rows = first + to_numpy(kept)
            own_keys = keys + rows if isinstance(keys, int) else keys[rows]
            span = Span(to_numpy(tile[kept]), own_keys, None if times is None else times[rows])
            search.add(Candidates([span]))
            first, size = first + len(tile), min(2 * size, most)
