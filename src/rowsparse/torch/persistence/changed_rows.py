"""Finds what has changed in a table, by comparing it with the published rows piece by piece.

A list of the rows that had gradients would not do: under Adam or weight decay the others move too.
"""

from collections.abc import Iterator

import numpy as np
import torch

from rowsparse.backends import CPU, running_on
from rowsparse.io.manifest import TableShape
from rowsparse.io.published import Version
from rowsparse.io.tensors import Streamed
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.torch.modules.inventory import NamedTable
from rowsparse.torch.table.pieces import RowNumbers, pieces_of, rows_at

_MOST_VALUES = 1 << 20  # in a piece, of which a comparison holds several copies


def shape_of(table: NamedTable) -> TableShape:
    """Return a table's names, width and height, as the manifest of a folder records them."""
    return TableShape(tuple(table.names), table.shape[1], table.directory().height)


class PublishedPart:
    """The rows of a table that this rank publishes. The table's lock must be held."""

    def __init__(self, table: NamedTable, dtype: str):
        self._table, self._form = table, RowFormat(dtype, table.shape[1])
        self._directory = table.directory()
        self._used = self._directory.rows()

    def _pieces(self, rows: RowNumbers) -> list[RowNumbers]:
        spans = pieces_of((len(rows), self._form.width), 4, 4 * _MOST_VALUES)
        return [rows[span] for span in spans]

    def _ids(self, rows: RowNumbers) -> np.ndarray:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return self._directory.ids(numbers)

    def _encoded(self, rows: RowNumbers, refuses_nan: bool = True) -> np.ndarray:
        tensor = rows_at(self._table.values(), rows).cpu()
        values = (tensor if tensor.dtype is torch.float64 else tensor.float()).numpy()
        try:
            encoded = self._form.encode(values)
        except OverflowError as error:
            self._refuse_nan(rows, values)
            raise ValueError(f"{self._table.title} cannot be published: {error}") from None
        if refuses_nan and self._form.name != "int8":  # whose encoding has raised already
            self._refuse_nan(rows, values)
        return encoded

    def _refuse_nan(self, rows: RowNumbers, values: np.ndarray) -> None:
        if np.isnan(values.max(initial=0)):
            problem = f"the row of {self._ids(rows)[np.isnan(values).any(1).argmax()]} has a NaN"
            raise ValueError(f"{self._table.title} cannot be published: {problem}") from None

    def _tensors(self, rows: RowNumbers, with_ids: bool) -> dict[str, Streamed]:
        name, form, pieces = self._table.name, self._form, self._pieces(rows)
        found = {
            f"rows/{name}": Streamed(
                form.dtype, (len(rows), form.columns), map(self._encoded, pieces)
            )
        }
        if with_ids:
            found[f"keys/{name}"] = Streamed(
                np.dtype(np.int64), (len(rows),), map(self._ids, pieces)
            )
        return found if len(rows) else {}

    def whole(self) -> dict[str, Streamed]:
        """Return the tensors of a whole version. Ids are included only if they are keys."""
        return self._tensors(self._used, with_ids=self._directory.height is None)

    def changes(self, last: Version, tolerance: float) -> dict[str, Streamed]:
        """Return the tensors of a version that has only what has changed since the `last`."""
        changed = np.concatenate([np.zeros(0, np.int64), *self._changed_rows(last, tolerance)])
        tensors = self._tensors(changed, True)
        if len(lost := self._directory.lost_ids(last.tables[self._table.name])):
            tensors[f"removed/{self._table.name}"] = Streamed(lost.dtype, lost.shape, [lost])
        return tensors

    def _changed_rows(self, last: Version, tolerance: float) -> Iterator[np.ndarray]:
        for rows in self._pieces(self._used):
            old, is_known = last.tables[self._table.name].read(self._ids(rows))
            last.note_read(old.nbytes)
            with running_on(CPU):
                new = self._form.decode(self._encoded(rows, refuses_nan=False))
            differs = new != old  # A NaN always does, and is refused when its row is written.
            places = np.flatnonzero(differs.any(1) if differs.any() else False)
            a, b = new[places], old[places]
            with np.errstate(invalid="ignore"):
                is_close = (abs(a.astype(np.float64) - b) <= tolerance) | (a == b)
            is_known[places] &= is_close.all(1)
            stale = np.flatnonzero(~is_known)
            yield stale + rows.start if isinstance(rows, range) else rows[stale]
