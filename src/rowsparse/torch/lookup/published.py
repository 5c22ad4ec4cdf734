"""The lookup in served tables, whose rows lie in published files and never change.

It checks its input and divides its tables as a lookup in training does, but needs no lock, catch-up
or gradient. Tables of one width are described as if they shared a parameter, so that one launch can
read them. On the CPU most batches take the native call. The stages here, which handle the ids on
the host, take the rest.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from rowsparse.backends import CPU, backend, requested_backend, running_on
from rowsparse.backends.cpu.records import PUBLISHED
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.kernels.stored_rows import StoredRows, locate
from rowsparse.torch.lookup.description import describe, parsed
from rowsparse.torch.lookup.features import FeatureBatch
from rowsparse.torch.lookup.native import Call, served_call
from rowsparse.torch.lookup.native_features import FeatureCall
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.plan import LookupPlan
from rowsparse.torch.lookup.read import PartRead
from rowsparse.torch.lookup.run import Results, checked_batch
from rowsparse.torch.views import backend_for, current_stream, tensor_of


class _PlacedPart(NamedTuple):
    """The tables of one part, on their device."""

    form: RowFormat
    headers: np.ndarray
    memory: list[Any]


class _Reader(NamedTuple):
    """What it takes to read one version of some tables as one description says."""

    call: Call | FeatureCall | None
    parameters: tuple[int, ...]  # the argument of `Call.run`
    plan: LookupPlan
    parts: list[_PlacedPart]


@lru_cache(maxsize=1024)
def _plan_for(
    description: str,
    shapes: tuple[tuple[int | None, int, str], ...],
    device: torch.device,
    choices: Any,
) -> LookupPlan:
    form, tables, _, features = parsed(description)
    widths, most = list({x[1] for x in shapes}), max(x[0] or 1 for x in shapes)
    stacked = [
        x._replace(
            source=widths.index(width),
            group=dtype,  # which keeps rows of different types in different parts
            height=1 if n is None else n,
            first_row=0,
            scale_grad_by_freq=False,
        )
        for x, (n, width, dtype) in zip(tables, shapes, strict=True)
    ]
    stacks = [((most, width), torch.float32, device, False) for width in widths]
    return LookupPlan(describe(form, stacked, None, features), choices, *stacks)


class ServedTables:
    """One version of the tables of one module, on one device."""

    def __init__(self, tables: Sequence[StoredRows], device: torch.device):
        self.tables, self.device = tables, device
        self._readers: dict[object, _Reader] = {}
        self._streams: set[object] = set()  # the CUDA streams that have read the rows

    def __reduce__(self) -> NoReturn:
        raise TypeError("a served model cannot be copied or pickled; call serve for each copy")

    def place(self) -> None:
        """Copy the rows to the GPU now, so that the first lookup does not have to."""
        with running_on(backend_for(torch.empty((1,), device=self.device), "a table")):
            for table in self.tables:
                table.placed()

    def _reader(self, description: str, chosen: Any, *choices: Any) -> _Reader:
        tables = [self.tables[k] for k in chosen] if chosen else self.tables
        shapes = tuple((x.height, x.form.width, x.form.name) for x in tables)
        plan = _plan_for(description, shapes, self.device, choices)
        with running_on(plan.backend):
            placed = [[tables[k].placed() for k in places] for places in plan.places]
            call = served_call(plan, tables)
        parts = [
            _PlacedPart(
                tables[places[0]].form,
                np.array([x.header for x in some]),
                [y for x in some for y in x.memory],
            )
            for places, some in zip(plan.places, placed, strict=True)
        ]
        reader = _Reader(call, (PUBLISHED,) * len(parts) + (0,) * len(parts), plan, parts)
        return self._readers.setdefault((description, chosen, *choices), reader)

    def _keep_for_stream(self) -> None:
        """Keep the rows' memory from being reused until this stream's kernels have read it."""
        if (stream := current_stream()) is not None and stream not in self._streams:
            for table in self.tables:
                for rows in table.placed().memory:
                    tensor_of(rows).record_stream(stream)
            self._streams.add(stream)

    def run(self, description: str, arguments: Any, chosen: tuple[int, ...] = ()) -> Results:
        """Look up the input, offsets and weights in `arguments`, and return the parts' results.

        If the description has only some of the tables, `chosen` has their positions.
        """
        key = description, chosen, backend(), requested_backend()
        call, parameters, plan, placed = self._readers.get(key) or self._reader(*key)
        if call and (done := call.run(parameters, False, *arguments)):
            return [done[0]], ()
        with running_on(plan.backend):
            batch = checked_batch(plan, arguments)
            if plan.backend is not CPU:
                self._keep_for_stream()
            with running_on(CPU):
                reads = [PartRead(x, _entries(batch, x), (), ()) for x in plan.parts]
            if not isinstance(batch, FeatureBatch):
                pool = partial(_pool, batch.weights, batch.shape)
                return [*map(pool, plan.parts, reads, placed)], plan.places
            groups, where = batch.groups(reads), dict(zip(plan.places, placed, strict=True))
            results = [
                _pool(x.weights, x.shape, x.part, x.read, where[x.part.places]) for x in groups
            ]
            return results, tuple(x.features for x in groups)


def _entries(batch: Any, part: Part) -> Any:
    """Return a part's bags, which have each id's table although those seem to share a parameter."""
    return (
        batch.entries(part) if part.features else batch.collect(part.layout, len(part.places) > 1)
    )


def _pool(
    weights: Any, shape: tuple[int, ...], part: Part, read: PartRead, placed: _PlacedPart
) -> torch.Tensor:
    form, headers, memory = placed
    is_plain = weights is None and part.max_norm is None
    entries: Any = read.without_padding() if is_plain else read.entries
    addresses = locate(headers, entries.tables, entries.ids, part.has_keys)
    if is_plain:
        bags: Any = () if entries.length == 1 else (part.pooling.mode, entries.starts)
        out = form.read(addresses, memory, *bags)
        return tensor_of(out.reshape((*shape, part.result_width)))
    read.take_fetched(tensor_of(form.read(addresses, memory)), np.arange(len(addresses)))
    return read.pool(read.lookup(weights, False), weights, shape)
