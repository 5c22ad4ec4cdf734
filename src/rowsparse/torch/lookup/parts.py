"""Divides the tables of a lookup into parts, each of which one launch can serve."""

import copy
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rowsparse.backends import backend
from rowsparse.backends.bags import ANY_KEY, BagLayout, Entries
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import as_dtype
from rowsparse.kernels.lookup import Pooling, constant
from rowsparse.ops.embedding import MODES
from rowsparse.torch.lookup.batch import title_of
from rowsparse.torch.lookup.description import BAGS, Description, Table


class Weight(NamedTuple):
    """The properties of one parameter that decide which tables can share a launch."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_plain: bool = False  # whether kernels can read its rows by their addresses
    number: int = 0  # equal for tied parameters, which are the same tensor

    @property
    def kind(self) -> Hashable:
        """A value that is equal for parameters that one launch can read together."""
        return self.shape[1:], self.dtype, self.requires_grad, self.is_plain or (self.number,)


def check_options(table: Table) -> None:
    """Raise unless a table's options go together."""
    if table.mode is not None and table.mode not in MODES:
        raise ValueError(
            f"the mode of {title_of(table)} must be one of {MODES}, not {table.mode!r}"
        )
    if table.mode == "max" and table.scale_grad_by_freq:
        raise ValueError(f'{title_of(table)}: mode="max" does not go with scale_grad_by_freq')
    if table.max_norm is not None and not table.norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {table.norm_type}")


def height_of(table: Table, weight: Weight) -> int:
    """Return the limit of a table's ids, or raise if the table does not fit its parameter."""
    if len(weight.shape) != 2:
        raise ValueError(f"weight must have two dimensions, but has shape {tuple(weight.shape)}")
    if weight.dtype.is_complex:
        raise TypeError(f"weight must hold real numbers, not {weight.dtype}")
    if table.index_kind == "hashed":
        return ANY_KEY
    if table.height is None:
        return weight.shape[0]
    if table.placement == "local" and table.first_row + table.height > weight.shape[0]:
        raise ValueError(f"a parameter of the collection has changed its shape to {weight.shape}")
    return table.height


def divide(
    description: Description, kinds: Sequence[Hashable], numbers: Sequence[int]
) -> list[tuple[int, list[int]]]:
    """Return the turn of each part and the places of its tables, in the order of the turns.

    The tables of a part are pooled alike. They lie either all in one parameter, or each in its own
    of one kind. Tied tables that would count or admit ids in the same rows get successive *turns*,
    so that the result is as if they were looked up one after another.

    Args:
        description: The tables.
        kinds: The `Weight.kind` of each parameter.
        numbers: The `Weight.number` of each parameter.
    """
    parts: dict[tuple[int, Hashable], list[int]] = {}
    uses: Counter[tuple[int, int]] = Counter()
    for place in description.chosen:
        table, turn = description.tables[place], 0
        has_own_parameter = table.height is None or table.placement != "local"
        rows = numbers[table.source], table.first_row
        if has_own_parameter or table.scale_grad_by_freq:
            turn, uses[rows] = uses[rows], uses[rows] + 1
        storage = kinds[table.source], None if has_own_parameter else table.source
        options = (
            (table.index_kind, table.placement, table.group),
            table.mode,
            table.scale_grad_by_freq,
            table.max_norm,
            table.norm_type,
        )
        parts.setdefault((turn, (storage, options)), []).append(place)
    return sorted((turn, places) for (turn, _), places in parts.items())


class Part:
    """Tables of one lookup that are read in one launch, and get their gradients from another.

    Attributes:
        turn: Parts of a later turn see the keys that those of an earlier one have admitted.
        places: The positions of the tables in the lookup's description.
        table: The first table. The others are pooled with the same options.
        sources: The numbers of their parameters.
        heights: The heights of those parameters.
        pooling: How their bags are pooled.
        max_norm: The limit on the rows' norms. It is None if `on_owner` applies the limit.
        layout: Which bags of a batch are theirs.
        padding: For each table, its padding as a row of its parameter, or -1.
        padding_rows: For each parameter, its rows that are the padding of a table.
        features: For each feature of these tables, its number and that of its table among them.
        titles: If there are features, what a message calls those of each table.
        layouts: If there are features, the layout of one for each table.
        needs_origins: Whether the lookup has to know the table of each id.
        has_keys: Whether the tables are dynamic.
        on_owner: For sharded tables, the part that reads their rows on the ranks that hold them.
        subject: For sharded tables, a summary that the ranks compare to detect a mismatch.
    """

    def __init__(
        self,
        description: Description,
        turn: int,
        places: Sequence[int],
        limits: Sequence[int],
        weights: Sequence[Weight],
    ):
        tables = [description.tables[place] for place in places]
        self.turn, self.places, self.table = turn, tuple(places), tables[0]
        self.sources = list(dict.fromkeys(table.source for table in tables))
        self.heights = [weights[source].shape[0] for source in self.sources]
        (_, width), dtype, *_ = weights[self.table.source]
        self.result_width = len(places) * width
        is_local, self.has_keys = self.table.placement == "local", self.table.index_kind == "hashed"
        self.pooling = Pooling(
            as_dtype(dtype),
            width,
            is_local and len(self.sources) > 1,
            self.table.mode or "sum",
            self.table.scale_grad_by_freq,
            is_padded=self.table.mode is not None and not self.has_keys,
        )
        self.max_norm = self.table.max_norm if is_local else None
        self.layout = BagLayout(
            [(k, limits[k], table.first_row) for k, table in zip(places, tables, strict=True)],
            len(description.tables),
            pools=self.table.mode is not None,
            allows_unused=description.form == BAGS,
        )
        numbers = {place: t for t, place in enumerate(places)}
        self.features = [
            (f, numbers[x.table]) for f, x in enumerate(description.features) if x.table in numbers
        ]
        names: list[list[str]] = [[] for _ in places]
        for f, t in self.features:
            names[t].append(f"feature {description.features[f].name!r}")
        self.titles = [" and ".join(x) for x in names if x]
        self.layouts = [
            BagLayout([(0, limits[k], table.first_row)], 1, True, True)
            for k, table in zip(places, tables, strict=True)
            if self.features
        ]
        self._by_mode: dict[str | None, Part] = {}
        padding = [_padding_row(x, limits[k]) for k, x in zip(places, tables, strict=True)]
        self.padding, self.has_padding = tuple(padding), max(padding) >= 0
        rows: dict[int, set[int]] = {source: set() for source in self.sources}
        for row, table in zip(padding, tables, strict=True):
            rows[table.source].add(row)
        self.padding_rows = [tuple(sorted(x - {-1})) for x in rows.values()]
        self.needs_origins = len(self.sources) > 1 or self.has_padding
        self._padding_keys = [x.padding_idx for x in tables] if self.has_keys else []
        if not is_local:
            sizes = [x.height or "keys" for x in tables]
            trains = weights[self.table.source].requires_grad
            self.subject = f"{dtype} tables of {sizes} x {width}, trainable {trains}"
            self.on_owner = owner = copy.copy(self)
            owner.pooling = Pooling(as_dtype(dtype), width, len(tables) > 1, "sum", False, False)
            owner.result_width, owner.has_padding = width, False
            owner.max_norm = self.table.max_norm

    def with_mode(self, mode: str | None) -> "Part":
        """Return the part that pools some of the features, each bag into a row of its own."""
        if mode not in self._by_mode:
            part, old = copy.copy(self), self.pooling
            part.table, part.result_width = self.table._replace(mode=mode), old.width
            options = mode or "sum", old.by_frequency, mode is not None and not self.has_keys
            part.pooling = Pooling(old.dtype, old.width, old.by_address, *options)
            self._by_mode[mode] = part
        return self._by_mode[mode]

    def without_padding_keys(self, entries: Entries) -> Entries:
        """Return entries on the host without the padding of dynamic tables, which has no row."""
        keys = self._padding_keys
        if keys.count(None) == len(keys):
            return entries
        tables: Any = 0 if len(keys) == 1 else entries.tables
        kept = entries.ids != np.array([key or 0 for key in keys])[tables]
        kept |= np.array([key is None for key in keys])[tables]
        return entries if kept.all() else entries.only(kept)

    def not_padding(self, entries: Entries) -> DenseArray:
        """Return whether each id is other than its table's padding."""
        if entries.tables is None:
            return entries.ids != self.padding[0]
        return entries.ids != constant(self.padding, backend())[entries.tables]


def _padding_row(table: Table, height: int) -> int:
    """Return the padding as a row of the table's parameter, or -1. It may count from the end."""
    if table.padding_idx is None or not -height <= table.padding_idx < height:
        return -1
    return table.first_row + table.padding_idx % height
