"""One lookup in a module's table, as a node of autograd.

`rs.embedding` and `rs.embedding_bag` would do, but they plan anew for each number of ids, and know
nothing of PyTorch's options. Here the ids are grouped on the way forward, so the table's gradient
reads neither them nor the table, and both may be changed in between.
"""

import copy
from functools import cache, cached_property
from typing import Any

import torch

from rowsparse.arrays.base import Array
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend, running_on
from rowsparse.dtypes import FLOAT64, DType
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.pooling import Bags
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.kernels.segments import Segments, mean_weights
from rowsparse.ops.norms import Norm
from rowsparse.ops.storage import asarray
from rowsparse.program import expr
from rowsparse.program.program import INDEXED, Buffer, Program, build
from rowsparse.torch.interop.accumulation import GradientAccumulator, accumulator_of
from rowsparse.torch.interop.views import tensor_of, view_of


def _ranked(ids: Array, height: int) -> tuple[Array, Array]:
    """The distinct ids, and each id's place among them."""
    rows, starts, order = backend().sort_into_segments(ids, height)
    places = backend().empty(ids.shape, ids.dtype)
    places[order] = backend().segment_ids(starts, len(ids))
    return rows, places


class Lookup:
    """Of single rows. It checks the ids when it is made."""

    def __init__(self, ids: Array, height: int, padding: int | None):
        self.ids, self.shape = as_ids(ids, height, "input").reshape((-1,)), ids.shape
        self.height, self.padding = height, padding

    def segments(self) -> Segments:
        """The entries that have a gradient."""
        if self.padding is None:
            return Segments(self.height, *backend().sort_into_segments(self.ids, self.height))
        places, end = backend().compact(self.ids != self.padding)
        ids = self.ids[places.clip(0, len(self.ids) - 1)]
        return Segments(self.height, *backend().sort_into_segments(ids, self.height, places, end))

    def distinct(self) -> Array:
        """The ids, padding included."""
        return backend().sort_into_segments(self.ids, self.height)[0]

    def compacted(self) -> tuple[Array, "Lookup"]:
        """The distinct ids, and this lookup in a table of only those. Their owner skips padding."""
        rows, places = _ranked(self.ids, self.height)
        return rows, Lookup(places.reshape(self.shape), len(rows), None)

    def forward(self, table: Array) -> Array:
        return gather(rows_at(table, self.ids)).reshape((*self.shape, *table.shape[1:]))

    def remember(self, table: torch.Tensor, out: Array) -> None:
        """Keep what `backward` needs of the forward pass."""

    def backward(self, head: Array, segments: Segments) -> Array:
        return segments.sum(
            head.reshape((len(self.ids), *head.shape[len(self.shape) :])), head.dtype
        )


class BagLookup(Lookup):
    """Of bags. Padding counts for nothing, so it is taken out first."""

    def __init__(self, bags: Bags, padding: int | None, mode: str, weights: Array):
        self.height, self.padding, self.mode = bags.height, padding, mode
        self._given, self._weights = bags, weights
        self._places: Array
        self.bags, self._places = (bags, None) if padding is None else bags.without(padding)

    @property
    def ids(self) -> Array:
        return self._given.ids

    @cached_property
    def kept(self) -> Array:
        """Where the ids that count were given."""
        count = len(self.bags.ids)
        return backend().arange(count) if self._places is None else self._places[:count]

    @cached_property
    def weights(self) -> Array:
        """A copy of theirs."""
        return None if self._weights is None else self._weights[self.kept]

    def compacted(self) -> tuple[Array, "Lookup"]:
        rows, places = _ranked(self.ids, self.height)
        other = copy.copy(self)
        other.bags = Bags(
            places if self.padding is None else places[self.kept], self.bags.starts, len(rows)
        )
        return rows, other

    def segments(self) -> Segments:
        return self.bags.segments(with_order=self.mode == "max" or self._weights is not None)

    def forward(self, table: Array) -> Array:
        return self.bags.pool(table, self.mode, table.dtype, self.weights)

    def remember(self, table: torch.Tensor, out: Array) -> None:
        if self.mode == "max":
            self.winners = self.bags.winners(view_of(table), out)

    def backward(self, head: Array, segments: Segments) -> Array:
        if self.mode == "max":
            return segments.to_winners(head, head.dtype, self.winners)
        if self.mode == "mean":
            return segments.sum(head, head.dtype, mean_weights(self.bags.starts), segments.bags)
        return segments.sum(head, head.dtype, self.weights, segments.order)

    def weights_gradient(self, head: Array, table: Array) -> Array:
        full = backend().zeros(self._weights.shape, self.weights.dtype)
        full[self.kept] = self.bags.weights_gradient(head, table, full.dtype)
        return full


@cache
def _renorm(dtype: DType, most: float, p: float) -> Program:
    w, norm = expr.load(0, dtype), Norm((1,), True, p)
    size = norm.finish(expr.reduce("row", norm.term(w.cast(FLOAT64)), norm.combine), 0)
    limit = expr.runtime_constant(most, FLOAT64)
    factor = expr.where(size > limit, limit / (size + 1e-7), 1)
    return build([Buffer(dtype, INDEXED)], {0: w * factor.cast(w.dtype)})


def renorm(table: Array, rows: Array, most: float, p: float) -> None:
    """Scale those of the distinct `rows` whose `p`-norm is above `most` down to it."""
    if not p > 0:
        raise ValueError(f"norm_type must be positive, not {p}")
    backend().run(_renorm(table.dtype, most, p), [(table, rows)], len(rows), table.shape[1])


class LookupState:
    """What autograd keeps of a lookup."""

    def __init__(self, lookup: Lookup, table: torch.Tensor, weights: Any, by_frequency: bool):
        self.lookup, self.by_frequency, self.backend = lookup, by_frequency, backend()
        self._inputs = table, weights
        self.segments: Segments | None = None  # if the table needs a gradient
        self.accumulator: GradientAccumulator | None = None

    def prepare(self) -> None:
        """The part that does not need the result."""
        table = self._inputs[0]
        if table.requires_grad and torch.is_grad_enabled():
            self.segments, self.accumulator = (
                self.lookup.segments(),
                accumulator_of(table) if table.is_leaf else None,
            )

    def attach(self, out: Array) -> torch.Tensor:
        table, weights = self._inputs
        del self._inputs
        if self.segments:
            self.lookup.remember(table, out)
        elif weights is None or not weights.requires_grad:
            return tensor_of(out)
        source = self.accumulator.token if self.accumulator else table
        return _Function.apply((self, out, table), source, weights)  # type: ignore[no-untyped-call]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], _: Any, weights: Any) -> torch.Tensor:
        ctx.state, out, table = call
        if ctx.needs_input_grad[2]:
            bags = ctx.state.lookup.bags
            bags.ids = bags.ids.copy()  # they are read again, and must stay in range
            ctx.save_for_backward(table)
        return tensor_of(out)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, given: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and (given.requires_grad or ctx.needs_input_grad[2]):
            raise RuntimeError(
                "rowsparse.torch's modules have no second derivative (create_graph=True); "
                "call rs.embedding or rs.embedding_bag on the weight instead"
            )
        lookup, segments, accumulator = ctx.state.lookup, ctx.state.segments, ctx.state.accumulator
        by_table = by_weights = None
        with running_on(ctx.state.backend):
            head = view_of(given.to_dense().contiguous())
            if segments:
                g = lookup.backward(head, segments)
                if ctx.state.by_frequency:
                    shares = mean_weights(segments.starts).reshape((-1, 1))
                    g = (g * row_sparse(shares, g._pattern, g.shape[0])).astype(g.dtype)
                by_table = accumulator.add(g) if accumulator else tensor_of(asarray(g, "dense"))
            if ctx.needs_input_grad[2]:
                by_weights = tensor_of(lookup.weights_gradient(head, view_of(*ctx.saved_tensors)))
        return None, by_table, by_weights
