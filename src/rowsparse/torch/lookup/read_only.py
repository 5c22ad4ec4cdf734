"""The lookup in served tables, whose rows lie in published files and never change.

It has the checks and the parts of any other, and needs no lock, catch-up or gradient. The ids are
handled on the host. Tables of one width are described as if they were in one stack.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import torch

from rowsparse.backends import CPU, backend, requested_backend, running_on
from rowsparse.backends.bags import Entries
from rowsparse.kernels.stored_rows import StoredRows, locate
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import describe, parsed
from rowsparse.torch.lookup.group import Group, Results
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.read import Read
from rowsparse.torch.views import backend_for, tensor_of


@lru_cache(maxsize=1024)
def _group_for(
    description: str, shapes: tuple[tuple[int | None, int], ...], device: torch.device, choices: Any
) -> Group:
    form, tables, _ = parsed(description)
    widths, most = list({width for _, width in shapes}), max(n or 1 for n, _ in shapes)
    stacked = [
        x._replace(
            source=widths.index(width),
            height=1 if n is None else n,
            first_row=0,
            scale_grad_by_freq=False,
        )
        for x, (n, width) in zip(tables, shapes, strict=True)
    ]
    stacks = [((most, width), torch.float32, device, False) for width in widths]
    return Group(describe(form, stacked), choices, *stacks)


class ServedTables:
    """One version of the tables of one module, on one device."""

    def __init__(self, tables: Sequence[StoredRows], device: torch.device):
        self.tables, self.device = tables, device
        self._plans: dict[object, tuple[Group, list[tuple[np.ndarray, list[Any]]]]] = {}

    def __reduce__(self) -> NoReturn:
        raise TypeError("a served model cannot be copied or pickled; call serve for each copy")

    def place(self) -> None:
        """Give a GPU the rows that it lacks, which would otherwise wait for the first lookup."""
        with running_on(backend_for(torch.empty((1,), device=self.device), "a table")):
            for table in self.tables:
                table.placed()

    def _plan(self, description: str) -> tuple[Group, list[tuple[np.ndarray, list[Any]]]]:
        """Return the group, and each part's headers and memory."""
        key = description, backend(), requested_backend()
        if (plan := self._plans.get(key)) is None:
            shapes = tuple((x.height, x.form.width) for x in self.tables)
            group = _group_for(description, shapes, self.device, key[1:])
            with running_on(group.backend):
                placed = [[self.tables[k].placed() for k in places] for places in group.places]
            parts = [
                (np.array([x.header for x in some]), [y for x in some for y in x.memory])
                for some in placed
            ]
            plan = self._plans[key] = group, parts
        return plan

    def run(self, description: str, arguments: Any) -> Results:
        """Do what `group.run` does."""
        group, parts = self._plan(description)
        with running_on(group.backend):
            batch = Batch(group.description, group.limits, group.device, *arguments)
            if group.backend is not CPU:
                batch.move_to_host()
            with running_on(CPU):
                found = [batch.collect(x.layout, len(x.places) > 1) for x in group.parts]
            results = [
                self._pool(part, entries, batch, *placed)
                for part, entries, placed in zip(group.parts, found, parts, strict=True)
            ]
        return results, group.places

    def _pool(
        self, part: Part, entries: Entries, batch: Batch, headers: np.ndarray, memory: list[Any]
    ) -> torch.Tensor:
        form, read = self.tables[part.places[0]].form, Read(part, entries, (), ())
        is_plain = batch.weights is None and part.max_norm is None
        ids, starts, length, _, owners, _ = read.without_padding() if is_plain else read.entries
        addresses = locate(headers, owners, ids, part.has_keys)  # type: ignore[arg-type]
        if is_plain:
            bags: Any = () if length == 1 else (part.pooling.mode, starts)
            return tensor_of(
                form.read(addresses, memory, *bags).reshape((*batch.shape, part.result_width))
            )
        read.take_fetched(tensor_of(form.read(addresses, memory)), np.arange(len(addresses)))
        return read.pool(read.lookup(batch.weights, False), batch.weights, batch.shape)
