"""One lookup in a module's table, as a node of autograd.

`rs.embedding` and `rs.embedding_bag` would do, but they plan anew for each number of ids, and know
nothing of PyTorch's options. Here the ids are sorted into segments in the forward pass, so the
table's gradient reads neither them nor the table, and both may be changed before the backward pass.
"""

import copy
from collections.abc import Callable
from functools import cache, cached_property
from typing import Protocol, TypeAlias

import torch

from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOAT64, DType
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.pooling import Bags
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.kernels.segments import Segments, mean_weights
from rowsparse.ops.norms import Norm
from rowsparse.ops.storage import asarray
from rowsparse.program import expr
from rowsparse.program.program import INDEXED, Buffer, Program, build
from rowsparse.torch.interop.accumulation import accumulator_of
from rowsparse.torch.interop.function_context import FunctionContext
from rowsparse.torch.views import tensor_of, unhooked_view_of, view_of

NO_SECOND_DERIVATIVE = (
    "rowsparse.torch's modules have no second derivative (create_graph=True); "
    "call rs.embedding or rs.embedding_bag on the weight instead"
)
Padding: TypeAlias = int | DenseArray | None  # the id without a gradient, or one for each entry


def _unique_inverse(ids: DenseArray, height: int) -> tuple[DenseArray, DenseArray]:
    """Return the distinct ids in order, and the position of each id among them."""
    rows, starts, order = backend().sort_into_segments(ids, height)
    places = backend().empty(ids.shape, ids.dtype)
    places[order] = backend().segment_ids(starts, len(ids))
    return rows, places


class Lookup:
    """A lookup that reads one row for each id. It checks the ids, unless they are `checked`.

    Attributes:
        ids: The ids, flattened.
        shape: The shape in which the ids were given.
        height: The number of rows in the table.
        padding: The id that gets no gradient, if there is one.
        adjust: For a dynamic table, a function that fits the gradient to the rows that it has now.
    """

    adjust: Callable[[RowSparseArray], RowSparseArray] | None = None

    def __init__(self, ids: DenseArray, height: int, padding: Padding, checked: bool = False):
        self.shape = ids.shape
        self.ids = (ids if checked else as_ids(ids, height, "input")).reshape((-1,))
        self.height, self.padding = height, padding

    def segments(self) -> Segments:
        """Sort the entries that have a gradient, which are all but the padding, by their ids."""
        if self.padding is None:
            return Segments(self.height, *backend().sort_into_segments(self.ids, self.height))
        places, end = backend().compact(self.ids != self.padding)
        ids = self.ids[places.clip(0, len(self.ids) - 1)]
        return Segments(self.height, *backend().sort_into_segments(ids, self.height, places, end))

    def distinct_ids(self) -> DenseArray:
        """Return the distinct ids in order, padding included."""
        return backend().sort_into_segments(self.ids, self.height)[0]

    def compacted(self) -> tuple[DenseArray, "Lookup"]:
        """Return the distinct ids, and the same lookup in a table that holds only their rows.

        The padding row may get a gradient in that table. The lookup that fetches the rows from the
        real table has to leave it out.
        """
        rows, places = _unique_inverse(self.ids, self.height)
        return rows, Lookup(places.reshape(self.shape), len(rows), None)

    def forward(self, table: DenseArray) -> DenseArray:
        """Return the result of the lookup in `table`."""
        return gather(rows_at(table, self.ids)).reshape((*self.shape, *table.shape[1:]))

    def save_for_backward(self, table: torch.Tensor, out: DenseArray) -> None:
        """Keep what `backward` needs to know of the table and of the result `out`."""

    def backward(self, head: DenseArray, segments: Segments) -> RowSparseArray:
        """Return the table's gradient, given the head gradient and the result of `segments`."""
        return segments.sum(
            head.reshape((len(self.ids), *head.shape[len(self.shape) :])), head.dtype
        )


class BagLookup(Lookup):
    """A lookup that pools the rows of each bag. Padding counts for nothing, so it is removed first.

    Attributes:
        bags: The bags without their padding.
        mode: How the rows are pooled: "sum", "mean" or "max".
    """

    def __init__(self, bags: Bags, padding: Padding, mode: str, weights: DenseArray | None):
        self.height, self.padding, self.mode = bags.height, padding, mode
        self._given_bags, self._given_weights = bags, weights
        self._places: DenseArray | None
        self.bags, self._places = (bags, None) if padding is None else bags.without(padding)

    @property
    def ids(self) -> DenseArray:  # type: ignore[override]
        """The ids of all bags, padding included."""
        return self._given_bags.ids

    @cached_property
    def kept_positions(self) -> DenseArray:
        """The positions, among the given ids, of those that are not padding."""
        count = len(self.bags.ids)
        return backend().arange(count) if self._places is None else self._places[:count]

    @cached_property
    def weights(self) -> DenseArray | None:
        """A copy of the per-sample weights of the ids that are not padding, if any were given."""
        return None if self._given_weights is None else self._given_weights[self.kept_positions]

    def compacted(self) -> tuple[DenseArray, Lookup]:
        rows, places = _unique_inverse(self.ids, self.height)
        ids = places if self.padding is None else places[self.kept_positions]
        other = copy.copy(self)
        other.bags = Bags(ids, self.bags.starts, len(rows))
        return rows, other

    def segments(self) -> Segments:
        return self.bags.segments(with_order=self.mode == "max" or self._given_weights is not None)

    def forward(self, table: DenseArray) -> DenseArray:
        return self.bags.pool(table, self.mode, table.dtype, self.weights)

    def save_for_backward(self, table: torch.Tensor, out: DenseArray) -> None:
        if self.mode == "max":
            self.argmax = self.bags.argmax(unhooked_view_of(table), out)

    def backward(self, head: DenseArray, segments: Segments) -> RowSparseArray:
        if self.mode == "max":
            return segments.sum_at_argmax(head, head.dtype, self.argmax)
        if self.mode == "mean":
            return segments.sum(head, head.dtype, mean_weights(self.bags.starts), segments.bags)
        return segments.sum(head, head.dtype, self.weights, segments.order)

    def weights_gradient(self, head: DenseArray, table: DenseArray) -> DenseArray:
        """Return the gradient of the per-sample weights, which is zero at the padding."""
        assert self._given_weights is not None
        full = backend().zeros(self._given_weights.shape, self._given_weights.dtype)
        full[self.kept_positions] = self.bags.weights_gradient(head, table, full.dtype)
        return full


@cache
def _renorm_program(dtype: DType, max_norm: float, p: float) -> Program:
    """Build the program that scales rows down in place, with the epsilon that PyTorch uses."""
    w, norm = expr.load(0, dtype), Norm((1,), True, p)
    size = norm.finish(expr.reduce("row", norm.term(w.cast(FLOAT64)), norm.combine), 0)
    limit = expr.runtime_constant(max_norm, FLOAT64)
    factor = expr.where(size > limit, limit / (size + 1e-7), 1)
    return build([Buffer(dtype, INDEXED)], {0: w * factor.cast(w.dtype)})


def renorm(table: DenseArray, rows: DenseArray, max_norm: float, p: float) -> None:
    """Scale those of the distinct `rows` whose `p`-norm is above `max_norm` down to it."""
    if not p > 0:
        raise ValueError(f"norm_type must be positive, not {p}")
    program = _renorm_program(table.dtype, max_norm, p)
    backend().run(program, [(table, rows)], len(rows), table.shape[1])


class LookupState:
    """What autograd keeps of a lookup. Call `prepare`, and then `attach` with the lookup's result.

    Attributes:
        by_frequency: Whether a row's gradient is divided by the number of times that its id came.
        segments: The entries sorted by id, if the table needs a gradient.
        leaf: The table, if it needs a gradient and is a leaf.
    """

    def __init__(
        self, lookup: Lookup, table: torch.Tensor, weights: torch.Tensor | None, by_frequency: bool
    ):
        self.lookup, self.by_frequency, self.backend = lookup, by_frequency, backend()
        self._inputs = table, weights
        self.segments: Segments | None = None
        self.leaf: torch.Tensor | None = None

    def prepare(self) -> None:
        """Do the work that does not need the result, and so can overlap with the forward kernel."""
        table = self._inputs[0]
        if table.requires_grad and torch.is_grad_enabled():
            self.segments = self.lookup.segments()
            self.leaf = table if table.is_leaf else None

    def attach(self, out: DenseArray) -> torch.Tensor:
        """Return the result `out` as a tensor, in autograd's graph if an input needs a gradient."""
        table, weights = self._inputs
        del self._inputs
        if self.segments:
            self.lookup.save_for_backward(table, out)
        elif weights is None or not weights.requires_grad:
            return tensor_of(out)
        return _LookupFunction.apply((self, out), table, weights)  # type: ignore[no-untyped-call]


class _LookupContext(FunctionContext, Protocol):
    """What `_LookupFunction` keeps for its backward pass."""

    state: LookupState


class _LookupFunction(torch.autograd.Function):
    """The autograd node of a lookup, which is made after the forward pass has run.

    Its inputs are the table and the per-sample weights. The first argument is a tuple of the state
    and the result, which autograd does not look into.
    """

    @staticmethod
    def forward(
        ctx: _LookupContext,
        call: tuple[LookupState, DenseArray],
        table: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.state, out = call
        if ctx.state.leaf is not None:
            accumulator_of(table).add_use(ctx, table)
        if ctx.needs_input_grad[2]:
            assert isinstance(ctx.state.lookup, BagLookup)
            bags = ctx.state.lookup.bags
            # The weights' gradient reads the ids again, and they must still be in range then.
            bags.ids = bags.ids.copy()
            ctx.save_for_backward(table)
        return tensor_of(out)

    @staticmethod
    @uncompiled
    def backward(
        ctx: _LookupContext, given: torch.Tensor
    ) -> tuple[None, torch.Tensor | None, torch.Tensor | None]:
        if torch.is_grad_enabled() and (given.requires_grad or ctx.needs_input_grad[2]):
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        lookup, segments, leaf = ctx.state.lookup, ctx.state.segments, ctx.state.leaf
        table_grad = weights_grad = None
        with running_on(ctx.state.backend):
            head = view_of(given.to_dense().contiguous())
            if segments:
                g = lookup.backward(head, segments)
                if ctx.state.by_frequency:
                    scales = mean_weights(segments.starts).reshape((-1, 1))
                    g = (g * row_sparse(scales, g._pattern, g.shape[0])).astype(g.dtype)
                g = lookup.adjust(g) if lookup.adjust else g
                if leaf is not None:
                    table_grad = accumulator_of(leaf).gradient(ctx, leaf, [g])
                    if table_grad is not None and len(table_grad) != segments.height:
                        # The table has grown since, and this node leads to one of the old shape.
                        accumulator_of(leaf).store(leaf, table_grad)
                        table_grad = None
                else:
                    table_grad = tensor_of(asarray(g, "dense"))
            if ctx.needs_input_grad[2]:
                assert isinstance(lookup, BagLookup)
                table = unhooked_view_of(*ctx.saved_tensors)
                weights_grad = tensor_of(lookup.weights_gradient(head, table))
        return None, table_grad, weights_grad
