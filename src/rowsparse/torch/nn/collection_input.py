"""Checks the input of an `EmbeddingCollection`, and picks out the bags of some of its tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

import torch
import torch.nn.functional as F

from rowsparse.arrays.validation import as_starts
from rowsparse.backends import backend, running_on
from rowsparse.kernels.cpu_lookup import StackedTable
from rowsparse.torch.nn.arguments import check_argument
from rowsparse.torch.views import backend_for, view_of


class SomeTables(Protocol):
    """Tables of a collection that are looked up together."""

    @property
    def mode(self) -> str | None:
        """How their bags are pooled, or None if they are `Embedding`s."""

    @property
    def tables(self) -> Sequence[StackedTable]:
        """The tables, in their order in the collection."""


class Selection(NamedTuple):
    """The bags of some tables of one stack."""

    ids: torch.Tensor  # as rows of the stack
    starts: torch.Tensor
    padding: torch.Tensor | None  # the padding row of each id's table, or -1
    weights: torch.Tensor | None


class Batch:
    """The arguments of one call of a collection. Making it checks their shapes, but no values.

    Attributes:
        examples: The size of the batch.
        names: The names of the collection's tables.
    """

    def __init__(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None,
        weights: torch.Tensor | None,
        names: Sequence[str],
        groups: Sequence[SomeTables],
    ):
        self.input, self.offsets, self.weights = input, offsets, weights
        self.names, self._groups, self._checked = names, groups, False
        for name, x in (("input", input), ("offsets", offsets), ("per_sample_weights", weights)):
            if not isinstance(x, torch.Tensor) and (x is not None or name == "input"):
                raise TypeError(f"{name} must be a dense tensor, not {x!r}")
        shape, count = input.shape, len(names)
        if offsets is None:
            if len(shape) not in (2, 3) or shape[1] != count:
                raise ValueError(
                    f"without offsets, input must have shape (batch, {count}) or "
                    f"(batch, {count}, length), not {tuple(shape)}"
                )
            self.examples = shape[0]
        elif len(shape) != 1:
            raise ValueError(
                f"with offsets, input must have one dimension, not shape {tuple(shape)}"
            )
        else:
            self.examples, rest = divmod(offsets.numel() - 1, count)
            if offsets.ndim != 1 or rest or self.examples < 0:
                raise ValueError(
                    f"offsets must be a vector of {count} * batch + 1 positions, but has shape "
                    f"{tuple(offsets.shape)}"
                )
        if weights is not None and weights.shape != shape:
            raise ValueError(
                f"per_sample_weights must have the shape of input, {tuple(shape)}, "
                f"not {tuple(weights.shape)}"
            )

    def check(self, device: torch.device) -> None:
        """Raise unless the arguments are right for every table. A GPU is waited for only once."""
        if self._checked:
            return
        check_argument(self.input, "input", device)
        if self.weights is not None:
            check_argument(self.weights, "per_sample_weights", device, integers=False)
        by_place = sorted((t, group.mode) for group in self._groups for t in group.tables)
        for table, mode in by_place if self.weights is not None else ():
            if mode not in (None, "sum"):  # PyTorch raises this type
                raise NotImplementedError(
                    f'per_sample_weights need mode="sum", but table '
                    f"{self.names[table.place]!r} has {mode!r}"
                )
        self._ids, count = self.input.long().reshape(-1), len(self.names)
        heights = torch.tensor([table.height for table, _ in by_place], device=device)
        takes_one = torch.tensor([mode is None for _, mode in by_place], device=device)
        with running_on(backend_for(self.input, "input")), backend().deferred_checks():
            # `_starts` and `_lengths` have a row for each example, and a column for each table.
            if self.offsets is None:
                length = self.input.shape[2] if self.input.ndim == 3 else 1
                bags = torch.arange(self.examples * count, device=device).view(-1, count)
                self._starts, self._lengths = bags * length, torch.full_like(bags, length)
                places = (bags % count).view(-1).repeat_interleave(length)
            else:
                check_argument(self.offsets, "offsets", device)
                as_starts(view_of(self.offsets), len(self._ids), "offsets")
                offsets = self.offsets.long()
                self._refuse_if(offsets[-1:] != len(self._ids), self._refuse_end)
                self._starts, self._lengths = (
                    x.view(count, self.examples).T for x in (offsets[:-1], offsets.diff())
                )
                ends = offsets[torch.arange(1, count, device=device) * self.examples]
                positions = torch.arange(len(self._ids), device=device)
                places = torch.searchsorted(ends, positions, right=True)
            outside = (self._ids < 0) | (self._ids >= heights[places])
            self._refuse_if(outside, lambda k: self._refuse_id(k, int(places[k]), heights))
            self._refuse_if(((self._lengths != 1) & takes_one).any(0), self._refuse_length)
        self._checked = True

    @staticmethod
    def _refuse_if(wrong: torch.Tensor, refuse: Callable[[int], None]) -> None:
        """Call `refuse` with the first position at which `wrong` is set, if there is one."""
        backend().refuse_if(view_of(wrong.sum()), lambda: refuse(int(wrong.nonzero()[0])))

    def _refuse_end(self, _: int) -> NoReturn:
        assert self.offsets is not None
        raise ValueError(f"offsets must end at the {len(self._ids)} ids, not at {self.offsets[-1]}")

    def _refuse_id(self, position: int, place: int, heights: torch.Tensor) -> NoReturn:
        raise IndexError(
            f"input holds {self.input.reshape(-1)[position].item()}, which is out of range for "
            f"table {self.names[place]!r} of {heights[place]} rows"
        )

    def _refuse_length(self, place: int) -> NoReturn:
        raise ValueError(
            f"table {self.names[place]!r} is an Embedding, and so takes one id for each example"
        )

    def select(self, tables: Sequence[StackedTable]) -> Selection:
        """Return the bags of `tables`, example after example. The batch must have been checked."""
        places, _, first_rows, padding = torch.tensor(tables, device=self._ids.device).T
        lengths = self._lengths[:, places].reshape(-1)
        starts = F.pad(lengths.cumsum(0), (1, 0))
        known = len(self._ids) * len(tables) // len(self.names)
        exact = self.offsets is None or len(tables) == len(self.names)
        bags = torch.repeat_interleave(lengths, output_size=known if exact else None)
        shifts = self._starts[:, places].reshape(-1) - starts[:-1]
        positions, table_of = (
            torch.arange(len(bags), device=bags.device) + shifts[bags],
            bags % len(tables),
        )
        has_padding = any(table.padding >= 0 for table in tables)
        return Selection(
            self._ids[positions] + first_rows[table_of],
            starts,
            torch.where(padding < 0, -1, padding + first_rows)[table_of] if has_padding else None,
            None if self.weights is None else self.weights.reshape(-1)[positions],
        )
