"""The lookup in served tables, whose rows lie in published files and never change.

It checks its input and divides its tables as a lookup in training does, but needs no lock, catch-up
or gradient. The ids are handled on the host. Tables of one width are described as if they shared a
parameter, so that one launch can read them.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from rowsparse.backends import CPU, backend, requested_backend, running_on
from rowsparse.backends.bags import BagLayout, Entries
from rowsparse.backends.cpu.index import kernels
from rowsparse.kernels.row_formats import RowFormat
from rowsparse.kernels.stored_rows import BoundRead, StoredRows, locate
from rowsparse.torch import internals
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import describe, parsed
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.plan import LookupPlan
from rowsparse.torch.lookup.read import PartRead
from rowsparse.torch.lookup.run import Results
from rowsparse.torch.views import backend_for, current_stream, tensor_of

_MOST_SHAPES = 64  # the number of input shapes that a plan remembers; a server's batches vary


class _PlacedPart(NamedTuple):
    """The tables of one part, on their device."""

    form: RowFormat
    headers: np.ndarray
    memory: list[Any]


class _ServedPlan(LookupPlan):
    """A plan with its bound lookups. They hold no address, so all versions can share them."""

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.bound: dict[object, Any] = {}
        self.can_bind = self.backend is CPU and not any(
            x.has_keys or x.max_norm is not None or (x.has_padding and x.pooling.is_padded)
            for x in self.parts
        )


@lru_cache(maxsize=1024)
def _plan_for(
    description: str,
    shapes: tuple[tuple[int | None, int, str], ...],
    device: torch.device,
    choices: Any,
) -> _ServedPlan:
    form, tables, _ = parsed(description)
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
    return _ServedPlan(describe(form, stacked), choices, *stacks)


class ServedTables:
    """One version of the tables of one module, on one device."""

    def __init__(self, tables: Sequence[StoredRows], device: torch.device):
        self.tables, self.device = tables, device
        self._plans: dict[object, tuple[_ServedPlan, list[_PlacedPart]]] = {}
        self._streams: set[object] = set()  # the CUDA streams that have read the rows

    def __reduce__(self) -> NoReturn:
        raise TypeError("a served model cannot be copied or pickled; call serve for each copy")

    def place(self) -> None:
        """Copy the rows to the GPU now, so that the first lookup does not have to."""
        with running_on(backend_for(torch.empty((1,), device=self.device), "a table")):
            for table in self.tables:
                table.placed()

    def _plan(self, description: str) -> tuple[_ServedPlan, list[_PlacedPart]]:
        """Return the plan, and each part's headers and memory."""
        key = description, backend(), requested_backend()
        if (known := self._plans.get(key)) is None:
            shapes = tuple((x.height, x.form.width, x.form.name) for x in self.tables)
            plan = _plan_for(description, shapes, self.device, key[1:])
            with running_on(plan.backend):
                placed = [[self.tables[k].placed() for k in places] for places in plan.places]
            parts = [
                _PlacedPart(
                    self.tables[places[0]].form,
                    np.array([x.header for x in some]),
                    [y for x in some for y in x.memory],
                )
                for places, some in zip(plan.places, placed, strict=True)
            ]
            known = self._plans[key] = plan, parts
        return known

    def _keep_for_stream(self) -> None:
        """Keep the rows' memory from being reused until this stream's kernels have read it."""
        if (stream := current_stream()) is not None and stream not in self._streams:
            for table in self.tables:
                for rows in table.placed().memory:
                    tensor_of(rows).record_stream(stream)
            self._streams.add(stream)

    def run(self, description: str, arguments: Any) -> Results:
        """Look up the input, offsets and weights in `arguments`, and return the parts' results."""
        plan, placed = self._plan(description)
        if (results := _repeat(plan, placed, *arguments)) is not None:
            return results, plan.places
        with running_on(plan.backend):
            batch = Batch(plan.description, plan.limits, plan.device, *arguments)
            if plan.backend is not CPU:
                batch.move_to_host()
                self._keep_for_stream()
            with running_on(CPU):
                found = [batch.collect(x.layout, len(x.places) > 1) for x in plan.parts]
                reads = [PartRead(x, y, (), ()) for x, y in zip(plan.parts, found, strict=True)]
            results = [*map(partial(_pool, batch), plan.parts, reads, placed)]
        _bind(plan, placed, found, results, *arguments)
        return results, plan.places


def _pool(batch: Batch, part: Part, read: PartRead, placed: _PlacedPart) -> torch.Tensor:
    form, headers, memory = placed
    is_plain = batch.weights is None and part.max_norm is None
    entries: Any = read.without_padding() if is_plain else read.entries
    addresses = locate(headers, entries.tables, entries.ids, part.has_keys)
    if is_plain:
        bags: Any = () if entries.length == 1 else (part.pooling.mode, entries.starts)
        out = form.read(addresses, memory, *bags)
        return tensor_of(out.reshape((*batch.shape, part.result_width)))
    read.take_fetched(tensor_of(form.read(addresses, memory)), np.arange(len(addresses)))
    return read.pool(read.lookup(batch.weights, False), batch.weights, batch.shape)


def _bind(
    plan: _ServedPlan,
    placed: list[_PlacedPart],
    found: list[Entries],
    results: list[torch.Tensor],
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
) -> None:
    """Prepare `_repeat` for a lookup that has just passed its checks, if its shape came before."""
    if not plan.can_bind or weights is not None or type(input) is not torch.Tensor:
        return
    if (key := input.shape) not in plan.bound:
        if len(plan.bound) >= _MOST_SHAPES:
            plan.bound.clear()
        plan.bound[key] = None
        return
    given, reads = [input] if offsets is None else [input, offsets], []
    for part, entries, (form, *_), out in zip(plan.parts, found, placed, results, strict=True):
        if not (regular := regular_bags(part.layout, entries, given)):
            return
        read = BoundRead(form, part.pooling.mode, part.layout, *regular[:2], offsets is not None)
        reads.append((read, tuple(out.shape), regular[2]))
    plan.bound[key] = internals.guard_for(given), reads


def _repeat(
    plan: _ServedPlan, placed: list[_PlacedPart], input: Any, offsets: Any, weights: Any
) -> list[torch.Tensor] | None:
    """Return the results of a lookup if one like it has been bound and its ids are good."""
    if weights is not None or type(input) is not torch.Tensor or input.is_nested:
        return None
    if not (bound := plan.bound.get(input.shape)):
        return None
    (are_alike, reads), results = bound, []
    if not (are_alike(input) if offsets is None else are_alike(input, offsets)):
        return None
    for (read, shape, regular), (_, headers, _) in zip(reads, placed):  # noqa: B905
        if regular and not is_regular(offsets.data_ptr(), *regular):
            return None
        if not (ids := input.data_ptr()) or (out := read(ids, headers, shape)) is None:
            return None
        results.append(torch.from_numpy(out))
    return results


def _is_plain(x: torch.Tensor) -> bool:
    return not x.is_neg() and x.is_contiguous() and not internals.has_own_dispatch(x)


def regular_bags(
    layout: BagLayout, entries: Entries, given: Sequence[torch.Tensor]
) -> tuple[int, int, tuple[int, ...]] | None:
    """Describe a checked input and its offsets, if kernels can read those as bags of one length.

    Returns the number of examples, that length, and the arguments of `is_regular` if it is needed.
    """
    (input, *offsets), length = given, entries.length
    examples = (len(entries.starts) - 1) // len(layout.tables)
    if not 0 < examples * layout.batch_tables * length == input.numel():
        return None
    if not all(x.dtype is torch.int64 and _is_plain(x) for x in given):
        return None
    sizes = examples * layout.batch_tables, input.numel(), layout.allows_unused, length
    return examples, length, (len(offsets[0]), *sizes) if offsets else ()


def is_regular(offsets: int, count: int, bags: int, n: int, unused: int, length: int) -> bool:
    """Return whether the offsets at an address give bags of `length` ids each."""
    return bool(offsets) and kernels.bag_length(offsets, count, bags, n, unused) == length
