"""The parts of a table's gradient that backward passes have left, before anyone has read `.grad`.

A COO tensor, and its way through autograd, cost more than a short lookup and its update. So each
lookup adds a part to a list in the table's store, from which our optimizers and clipping take it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import ArrayType
from rowsparse.backends import CPU, CurrentBackend, backend, running_on
from rowsparse.kernels.unsummed import Unsummed, joined, stored_rows
from rowsparse.ops.add_n import add_n
from rowsparse.torch import internals
from rowsparse.torch.table.coo import coo_of
from rowsparse.torch.views import current_stream, tensor_of, view_of

_FEWEST_TO_MERGE = 8  # While there are fewer parts, they wait for the step.


class Summed(NamedTuple):
    """A gradient of distinct sorted rows, whose values are a contiguous tensor."""

    type: ArrayType
    backend: CurrentBackend
    pattern: Pattern
    values: torch.Tensor
    stream: Any = None  # the CUDA stream that computes it

    @classmethod
    def of(cls, g: RowSparseArray) -> "Summed":
        """Take over an array of the current backend."""
        return cls(g._type, backend(), g._pattern, tensor_of(g._data), current_stream())

    @property
    def size(self) -> int:
        """The number of stored rows."""
        return self.pattern.count

    def array(self) -> RowSparseArray:
        """Return a view for the current backend."""
        return row_sparse(view_of(self.values), self.pattern, self.type.shape[0])


GradientPart: TypeAlias = Unsummed | Summed


def summed(parts: Sequence[GradientPart]) -> list[Summed]:
    """Return each part with the entries of its rows added up."""
    sums, found = iter(stored_rows([x for x in parts if type(x) is Unsummed])), []
    for x in parts:
        if type(x) is Unsummed:
            rows, values = next(sums)
            x = Summed(x.type, CPU, Pattern(rows), tensor_of(values))
        found.append(x)
    return found  # type: ignore[return-value]


def as_coo(part: GradientPart) -> torch.Tensor:
    """Return a part as a coalesced COO tensor, which may take over its values."""
    if type(part) is Summed:
        with running_on(part.backend):
            return coo_of(part.pattern, part.values, part.type.shape[0])
    ((rows, values),) = stored_rows([part])  # type: ignore[list-item]
    return internals.coo_tensor(torch.from_numpy(rows[None]), tensor_of(values), part.type.shape)


def total_of(parts: Sequence[GradientPart]) -> GradientPart:
    """Return the sum of some parts, ready for use on the current CUDA stream."""
    if len(parts) == 1 and type(parts[0]) is Unsummed:
        return parts[0]
    if all(type(x) is Unsummed and x.factor == 1 for x in parts):
        return joined(parts)  # type: ignore[arg-type]
    sums = summed(parts)
    with running_on(sums[0].backend):
        if stream := current_stream():
            _wait_for(sums, stream)
        return sums[0] if len(sums) == 1 else Summed.of(add_n([x.array() for x in sums]))


def _wait_for(parts: Sequence[Summed], stream: Any) -> None:
    """Order a stream after those that compute the parts, as autograd does for what it returns."""
    for part in parts:
        if part.stream != stream:
            stream.wait_stream(part.stream)
            for x in (part.values, tensor_of(part.pattern.indices)):
                x.record_stream(stream)


def merge_if_due(parts: list[GradientPart]) -> None:
    """Replace the parts by their sum, if the later ones have outgrown the first.

    The first is the sum of an earlier merge, and this is called whenever their number has doubled.
    So the parts take a bounded multiple of the memory of their sum, and all merges together take
    time in proportion to the parts' size.
    """
    if len(parts) >= _FEWEST_TO_MERGE and sum(x.size for x in parts[1:]) >= parts[0].size:
        unsummed = [x for x in parts if type(x) is Unsummed and x.factor == 1]
        others = [x for x in parts if type(x) is not Unsummed or x.factor != 1]
        parts[:] = summed([total_of([*others, joined(unsummed)] if unsummed else others)])
