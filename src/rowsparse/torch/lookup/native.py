"""Runs a lookup in local tables of rows on the CPU as one native call.

Whatever that call cannot do is left to the stages of `run.py`, and so is any batch that it finds to
be bad, since the stages have the error messages.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.callable import WIDEST
from rowsparse.backends.cpu.memory import ALIGNED_FROM, empty
from rowsparse.dtypes import FLOATS
from rowsparse.kernels.native_lookup import MOST_ROWS, NativeLookup, PooledRows
from rowsparse.torch.lookup import node
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import BAGS, Description
from rowsparse.torch.lookup.parts import Part, Weight
from rowsparse.torch.lookup.read import Stores, Tables
from rowsparse.torch.views import tensor_of

_address = torch.Tensor.data_ptr


def _is_simple(part: Part) -> bool:
    """Return whether the call can read a part, which needs no stage but catch-up and pooling."""
    table, pooling = part.table, part.pooling
    return (
        (table.index_kind, table.placement, table.max_norm) == ("identity", "local", None)
        and not (part.turn or pooling.by_frequency)
        and 0 < pooling.width <= WIDEST
        and max(part.heights) < MOST_ROWS
    )


class NativePlan:
    """The native call for the parameters of a `LookupPlan`, all of which it reads in order."""

    def __init__(self, call: NativeLookup, weights: Sequence[Weight], has_max: bool):
        self._call, self._learns_max = call, has_max
        self._learning = [k for k, x in enumerate(weights) if x.requires_grad]
        self._signatures = [weights[k][:4] for k in self._learning]

    @classmethod
    def of(
        cls, description: Description, parts: Sequence[Part], weights: Sequence[Weight]
    ) -> "NativePlan | None":
        """Return the plan for parts on the CPU, or None if they need the stages."""
        dtype, sources = parts[0].pooling.dtype, sorted(k for x in parts for k in x.sources)
        if not (
            all(map(_is_simple, parts))
            and dtype in FLOATS
            and all(x.is_plain and x.dtype is weights[0].dtype for x in weights)
            and sources == [*range(len(weights))] == [x.number for x in weights]  # as without ties
        ):
            return None
        widths = sorted((place, x.pooling.width) for x in parts for place in x.places)
        columns = dict(
            zip(dict(widths), accumulate((n for _, n in widths), initial=0), strict=False)
        )
        parameters: dict[int, PooledRows] = {}
        for part in parts:
            layout, mode = part.layout.tables.tolist(), part.table.mode
            for (place, height, first_row), padding in zip(layout, part.padding, strict=True):
                weight = weights[source := description.tables[place].source]
                rows = PooledRows(weight.shape[0], weight.shape[1], mode, weight.requires_grad, [])
                table = records.Table(place, height, first_row, padding, columns[place])
                parameters.setdefault(source, rows).tables.append(table)
        ordered = [parameters[k] for k in sources]
        call = NativeLookup(ordered, dtype, len(description.tables), description.form == BAGS)
        return cls(call, weights, any(x.trains and x.mode == "max" for x in ordered))

    def look_up(self, batch: Batch, tables: Tables, stores: Stores) -> torch.Tensor | None:
        """Return the tables' results side by side, or None if the stages have to run."""
        call, trains = self._call, bool(self._learning) and torch.is_grad_enabled()
        if (words := batch.for_native_call()) is None or (trains and self._learns_max):
            return None
        histories = [store.native_history() if store else 0 for store in stores]
        if None in histories or not call.suits(words[1], words[4]):
            return None
        shape = *batch.shape, call.width
        is_small = words[4] * call.width * call.dtype.itemsize < ALIGNED_FROM
        out = tables[0].new_empty(shape) if is_small else tensor_of(empty(shape, call.dtype))
        read = call.run(words, out.data_ptr(), trains, map(_address, tables), histories)  # type: ignore[arg-type]
        if read is None or not trains:
            return read and out
        if len(self._learning) < len(tables):
            tables, stores = ([x[k] for k in self._learning] for x in (tables, stores))  # type: ignore[assignment]
        return node.attach((read, tables, stores, self._signatures, (), out), None, *tables)
