"""Checks the ids, offsets and weights of a lookup, in every form that the modules accept."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from rowsparse.arrays.validation import as_starts
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.bags import ANY_KEY, BagLayout, Entries
from rowsparse.backends.gpu import host
from rowsparse.torch.lookup.description import BAGS, ROWS, Description, Table
from rowsparse.torch.views import FLOAT_TYPES, source_of, view_of

_INTEGER_TYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


def check_tensor(x: Any, name: str, device: torch.device | None, integers: bool = True) -> None:
    """Raise unless `x` is a dense tensor of integers, or else of floats, on `device` if given."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {x!r}")
    if x.dtype not in (_INTEGER_TYPES if integers else FLOAT_TYPES):
        kind = "integers" if integers else "floating-point numbers"
        raise TypeError(f"{name} must hold {kind}, not {x.dtype}")
    if device and x.device != device:
        raise ValueError(f"{name} is on {x.device}, but weight is on {device}; move it there")


def as_int64(x: Any, name: str, device: torch.device) -> torch.Tensor:
    """Check a tensor of integers, and make it contiguous int64. Those of uint64 keep their bits."""
    is_usual = type(x) is torch.Tensor and x.dtype is torch.int64 and x.layout is torch.strided
    if not is_usual or x.is_nested or x.device != device:
        check_tensor(x, name, device)
        x = x.long()
    return x.contiguous()


def as_ids(x: torch.Tensor) -> torch.Tensor | None:
    """Return a dense tensor of the usual integers on the CPU as contiguous int64, or else None."""
    if type(x) is not torch.Tensor or not x.is_cpu or x.layout is not torch.strided or x.is_nested:
        return None
    if x.dtype is torch.int64:
        return None if x.is_neg() else x.contiguous()
    return x.long().contiguous() if x.dtype is torch.int32 else None


def as_factors(weights: Any) -> torch.Tensor | None:
    """Return per-sample weights as contiguous float32 or float64, or None if that will not do."""
    if type(weights) is not torch.Tensor or (weights.requires_grad and torch.is_grad_enabled()):
        return None
    if not weights.is_cpu or weights.layout is not torch.strided or weights.is_nested:
        return None
    if weights.dtype in (torch.float16, torch.bfloat16):
        weights = weights.float()
    is_usable = weights.dtype in (torch.float32, torch.float64) and not weights.is_neg()
    return weights.contiguous() if is_usable and weights.data_ptr() else None


class Batch:
    """The arguments of one lookup. Types and shapes are checked at once, and values by `collect`.

    Args:
        description: The tables that the arguments are for.
        heights: The height of each table, or `ANY_KEY` if its ids are not to be checked.
        device: Where the tables are.

    Attributes:
        weights: The per-sample weights, if there are any.
        examples: The number of rows in the result.
        shape: The shape of the result, without its last dimension.
    """

    def __init__(
        self,
        description: Description,
        heights: Sequence[int],
        device: torch.device,
        input: Any,
        offsets: Any,
        weights: Any,
    ):
        form, self._tables, *_ = description
        self._allows_unused = form == BAGS
        self.shape: tuple[int, ...]
        has_end = form == BAGS and self._tables[0].include_last_offset
        if form == BAGS and type(input) is not torch.Tensor and _is_jagged_matrix(input):
            weights = None if weights is None else jagged_values(weights, input)
            input, offsets, has_end = input.values(), input.offsets(), True
        self._ids = as_int64(input, "input", device)
        self._offsets = None if offsets is None else as_int64(offsets, "offsets", device)
        self._heights, self._input, self.weights = heights, input, weights
        if weights is not None:
            self._check_weights(weights, input, device)
        if form == ROWS:
            self.examples, self.shape = input.numel(), input.shape
        elif form == BAGS:
            self.shape = (self.examples,) = (_count_bags(input, offsets, has_end),)
        else:
            self.shape = (self.examples,) = (_count_examples(input, offsets, len(heights)),)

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
                    f'per_sample_weights need mode="sum", but {title_of(table)} is read with '
                    f"{table.mode!r}"
                )

    def move_to_host(self) -> None:
        """Copy the ids and offsets to the host together, so that the device is waited for once."""
        move_to_host([self])

    def entries(self, part: Any) -> Entries:
        """Check the ids and offsets of a `Part`, and return its bags."""
        return self.collect(part.layout, part.needs_origins)

    def collect(self, layout: BagLayout, with_origins: bool) -> Entries:
        """Check the ids and offsets of some tables, and return their bags."""
        ids, with_origins = self._ids, with_origins or self.weights is not None
        return backend().collect_bags(
            source_of(ids),
            ids.numel(),
            None if self._offsets is None else view_of(self._offsets),
            self.examples,
            layout,
            with_origins,
            self._refuse,
        )

    def _refuse(self) -> NoReturn:
        """Raise the error for a batch that a kernel has found to be bad."""
        self.check_on_host()
        raise RuntimeError("input or offsets were changed while they were being looked up")

    def check_on_host(self) -> None:
        """Raise if the offsets or ids are bad for any table. This is slow, and names the cause."""
        ids, count, examples = (
            self._ids.numpy(force=True).ravel(),
            len(self._tables),
            self.examples,
        )
        if self._offsets is None:
            starts = np.arange(examples * count + 1) * (len(ids) // max(examples * count, 1))
            places = np.tile(np.arange(count), examples)
        else:
            with running_on(CPU):
                given = as_starts(self._offsets.numpy(force=True), len(ids), "offsets")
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
        if starts[-1] != len(ids) and not self._allows_unused:
            raise ValueError(f"offsets must end at the {len(ids)} ids, not at {starts[-1]}")


def move_to_host(batches: Sequence[Batch]) -> None:
    """Do `Batch.move_to_host` for several batches, with one wait for all."""
    given = [x.view(-1) for y in batches for x in (y._ids, y._offsets) if x is not None]
    bounds = np.cumsum([len(x) for x in given[:-1]], dtype=np.int64)
    copies = map(torch.from_numpy, np.split(host.download(torch.cat(given)), bounds))
    for batch in batches:
        batch._ids = next(copies)
        batch._offsets = None if batch._offsets is None else next(copies)


def title_of(table: Table) -> str:
    """Return what a message calls a table."""
    return f"table {table.name!r}" if table.name else "the table"


def _is_jagged_matrix(x: Any) -> bool:
    return getattr(x, "layout", None) is torch.jagged and x.ndim == 2


def jagged_values(weights: Any, input: torch.Tensor) -> torch.Tensor:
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
