"""Moves a table piece by piece, so that no second copy of it is needed."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

RowNumbers: TypeAlias = range | np.ndarray  # the numbers of some rows of a table, in order
# A function that yields an array piece by piece, each with the number of its first row.
Pieces: TypeAlias = Callable[[], Iterable[tuple[int, np.ndarray]]]

_FEWEST_BYTES, _MOST_BYTES = 1 << 21, 1 << 26


def pieces_of(shape: Sequence[int], itemsize: int, most: int = _MOST_BYTES) -> list[slice]:
    """Divide an array into slices of rows, each a 64th of it but from 2 MB to `most` bytes."""
    row = max(math.prod(shape[1:]) * itemsize, 1)
    step = max(min(max(shape[0] * row // 64, _FEWEST_BYTES), most) // row, 1)
    return [slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step)]


def in_one_piece(x: np.ndarray) -> Pieces:
    """Return an array that is in memory as `Pieces`."""
    return lambda: [(0, x)]


def rows_at(x: torch.Tensor, rows: RowNumbers, first: int = 0) -> torch.Tensor:
    """Return some rows of a table, given the piece `x` of it that starts at row `first`."""
    if len(rows) and rows[-1] - rows[0] >= len(rows):
        return x[torch.from_numpy(np.asarray(rows) - first).to(x.device)]
    return x[rows[0] - first : rows[-1] + 1 - first] if len(rows) else x[:0]


def span_within(rows: Any, first: int, stop: int) -> slice:
    """Return the positions in `rows` of those that are from `first` up to `stop`."""
    return slice(bisect_left(rows, first), bisect_left(rows, stop))


def take_share(out: torch.Tensor, rows: RowNumbers, piece: torch.Tensor, first: int) -> None:
    """Copy from a piece that starts at row `first` into `out`, which holds only `rows`."""
    span = span_within(rows, first, first + len(piece))
    out[span] = rows_at(piece, rows[span], first)
