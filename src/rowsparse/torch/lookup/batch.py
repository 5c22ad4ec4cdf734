"""Every form of input to a lookup, and every error about it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from rowsparse.arrays.validation import as_starts
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.bags import ANY_KEY, BagLayout, Entries
from rowsparse.backends.dense import DenseArray
from rowsparse.torch.lookup.description import BAGS, ROWS, Description, Table
from rowsparse.torch.views import FLOAT_TYPES, view_of

_INTEGER_TYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


def check_tensor(x: Any, name: str, device: torch.device, integers: bool = True) -> None:
    """Raise unless an argument is a dense tensor of integers, or else of floats, on `device`."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {x!r}")
    if x.dtype not in (_INTEGER_TYPES if integers else FLOAT_TYPES):
        kind = "integers" if integers else "floating-point numbers"
        raise TypeError(f"{name} must hold {kind}, not {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but weight is on {device}; move it there")


def int64_vector(x: torch.Tensor) -> DenseArray:
    """Return integers as a contiguous vector of int64. Those of uint64 keep their bits."""
    return view_of(x if x.dtype is torch.int64 else x.long()).ravel()


class Batch:
    """The arguments of one lookup. Making it checks their types and shapes, and `collect` the rest.

    Args:
        description: The tables that the arguments are for.
        heights: The height of each of those, or `ANY_KEY` if its ids are not to be checked.
        device: Where the tables are.

    Attributes:
        weights: The per-sample weights, if there are any.
        shape: That of the result, without its last dimension.
    """

    __slots__ = (
        "_examples",
        "_heights",
        "_ids",
        "_input",
        "_offsets",
        "_tables",
        "shape",
        "weights",
    )

    def __init__(
        self,
        description: Description,
        heights: Sequence[int],
        device: torch.device,
        input: Any,
        offsets: Any,
        weights: Any,
    ):
        form, self._tables, _ = description
        has_end = self._tables[0].include_last_offset
        if form == BAGS and getattr(input, "is_nested", False) and _is_jagged_matrix(input):
            weights = None if weights is None else _jagged_values(weights, input)
            input, offsets, has_end = input.values(), input.offsets(), True
        check_tensor(input, "input", device)
        if offsets is not None:
            check_tensor(offsets, "offsets", device)
        if weights is not None:
            self._check_weights(weights, input, device)
        if form == ROWS:
            self._examples, self.shape = input.numel(), tuple(input.shape)
        else:
            if form == BAGS:
                self._examples = _count_bags(input, offsets, has_end)
            else:
                self._examples = _count_examples(input, offsets, len(heights))
            self.shape = (self._examples,)
        self._heights, self._input, self.weights = heights, input, weights
        self._ids = int64_vector(input)
        self._offsets = None if offsets is None else int64_vector(offsets)

    def _check_weights(self, weights: Any, input: torch.Tensor, device: torch.device) -> None:
        check_tensor(weights, "per_sample_weights", device, integers=False)
        if weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights must have the shape of input, {tuple(input.shape)}, "
                f"not {tuple(weights.shape)}"
            )
        for table in self._tables:
            if table.mode not in (None, "sum"):  # PyTorch raises this type
                raise NotImplementedError(
                    f'per_sample_weights need mode="sum", but {title_of(table)} has {table.mode!r}'
                )

    def collect(self, layout: BagLayout, with_origins: bool) -> Entries:
        """Check the ids and offsets of some tables, and return their bags."""
        with_origins = with_origins or self.weights is not None
        return backend().collect_bags(
            self._ids, self._offsets, self._examples, layout, with_origins, self._refuse
        )

    def _refuse(self) -> NoReturn:
        """Raise the error for a batch that a kernel has found to be bad."""
        self.check_on_host()
        raise RuntimeError("input or offsets were changed while they were being looked up")

    def check_on_host(self) -> None:
        """Raise if the offsets or ids are bad for any table. This is slow, and names the cause."""
        ids, count, examples = np.asarray(self._ids), len(self._tables), self._examples
        if self._offsets is None:
            starts = np.arange(examples * count + 1) * (len(ids) // max(examples * count, 1))
            places = np.tile(np.arange(count), examples)
        else:
            with running_on(CPU):
                given = as_starts(np.asarray(self._offsets), len(ids), "offsets")
            starts = np.append(given, len(ids))[: examples * count + 1]
            places = np.repeat(np.arange(count), examples)
        lengths = np.diff(starts)
        heights = np.repeat(np.array(self._heights)[places], lengths)
        used = ids[: len(heights)]
        for k in np.flatnonzero((heights != ANY_KEY) & ((used < 0) | (used >= heights)))[:1]:
            table = self._tables[np.repeat(places, lengths)[k]]
            raise IndexError(
                f"input holds {self._input.reshape(-1)[k].item()}, which is out of range for "
                f"{title_of(table)} of {heights[k]} rows"
            )
        takes_one = np.array([table.mode is None for table in self._tables])
        for place in places[takes_one[places] & (lengths != 1)][:1]:
            title = title_of(self._tables[place])
            raise ValueError(f"{title} is an Embedding, and so takes one id for each example")
        if starts[-1] != len(ids):
            raise ValueError(f"offsets must end at the {len(ids)} ids, not at {starts[-1]}")


def title_of(table: Table) -> str:
    """Return what a message calls a table."""
    return f"table {table.name!r}" if table.name else "the table"


def _is_jagged_matrix(x: torch.Tensor) -> bool:
    return x.layout is torch.jagged and x.ndim == 2


def _jagged_values(weights: Any, input: torch.Tensor) -> torch.Tensor:
    """Return the values of the per-sample weights that go with a jagged `input`."""
    if getattr(weights, "shape", None) != input.shape:
        raise ValueError("per_sample_weights must be jagged, and have the offsets of input")
    return weights.values()


def _count_bags(input: torch.Tensor, offsets: torch.Tensor | None, has_end: bool) -> int:
    """Return the number of bags for one table, or raise if the shapes do not go together."""
    shape = input.shape
    if len(shape) == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input has two dimensions")
        return shape[0]
    if len(shape) != 1:
        raise ValueError(f"input must have one or two dimensions, but has shape {tuple(shape)}")
    if offsets is None:
        raise ValueError("offsets is needed when input has one dimension")
    if offsets.ndim != 1:
        raise ValueError(f"offsets must have one dimension, but has shape {tuple(offsets.shape)}")
    if not (count := offsets.numel()):
        if shape[0]:
            raise ValueError(f"offsets is empty, so the {shape[0]} ids are in no bag")
        if has_end:
            raise ValueError("with include_last_offset, offsets needs at least one entry")
    return count - 1 if has_end else count


def _count_examples(input: torch.Tensor, offsets: torch.Tensor | None, tables: int) -> int:
    """Return the size of a collection's batch, or raise if the shapes do not go together."""
    shape = input.shape
    if offsets is None:
        if len(shape) not in (2, 3) or shape[1] != tables:
            raise ValueError(
                f"without offsets, input must have shape (batch, {tables}) or "
                f"(batch, {tables}, length), not {tuple(shape)}"
            )
        return shape[0]
    if len(shape) != 1:
        raise ValueError(f"with offsets, input must have one dimension, not shape {tuple(shape)}")
    examples, rest = divmod(offsets.numel() - 1, tables)
    if offsets.ndim != 1 or rest or examples < 0:
        raise ValueError(
            f"offsets must be a vector of {tables} * batch + 1 positions, but has shape "
            f"{tuple(offsets.shape)}"
        )
    return examples
