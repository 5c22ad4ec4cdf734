"""Lookups in a table. The table's gradient is row-sparse."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import ROW_SPARSE, ArrayType, array_type
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import HALVES, DType, promote
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.rowwise import Gather, Segmented, SegmentReduction
from rowsparse.kernels.pooling import Bags, pooled
from rowsparse.kernels.rows import dot_rows
from rowsparse.kernels.segments import mean_weights, segment_sum
from rowsparse.kernels.tables import copied_rows, table_rows
from rowsparse.ops.retain import dense_operand, table_head, table_operand
from rowsparse.ops.shape import dense_head
from rowsparse.program.expr import Expr

MODES = ("sum", "mean", "max")


@dataclass(frozen=True)
class Embedding(Gather):
    """The operator that gathers the rows of a table at an array of ids."""

    name = "embedding"

    def infer(self, *types: ArrayType) -> ArrayType:
        table, ids = types
        return array_type(ids.shape + table.shape[1:], table.dtype)

    def run(self, table: DenseArray | RowSparseArray, ids: DenseArray) -> DenseArray:
        checked = as_ids(ids, table.shape[0], "ids")
        if checked.ndim == 1:
            return copied_rows(table, checked)
        return copied_rows(table, checked.ravel()).reshape(ids.shape + table.shape[1:])

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        table, ids = call.args
        return None if i else apply(EmbeddingGradient(table.shape[0]), dense_head(g, call), ids)


@dataclass(frozen=True)
class EmbeddingGradient(SegmentReduction):
    """The row-sparse gradient of the table of `Embedding`, which has `height` rows.

    Its arguments are the head gradient and the ids.
    """

    height: int
    name = "embedding_gradient"
    source, stored_rows_from = 0, 1

    def row_axes(self, *types: ArrayType) -> int:
        return types[1].ndim

    def segments(self, height: int, *others: Any) -> Segmented:
        ids = as_ids(others[0], self.height, "ids").ravel()
        rows, starts, order = backend().sort_into_segments(ids, self.height)
        return Segmented(order, starts, None, Pattern(rows))

    def infer(self, *types: ArrayType) -> ArrayType:
        g, ids = types
        return array_type((self.height, *g.shape[ids.ndim :]), g.dtype, ROW_SPARSE)

    def run(self, g: DenseArray, ids: DenseArray) -> RowSparseArray:
        order, starts, _, pattern = self.segments(ids.size, ids)
        assert pattern
        rows = table_rows(g.reshape((ids.size, *g.shape[ids.ndim :])), order)
        return row_sparse(segment_sum(rows, starts, g.dtype), pattern, self.height)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        return None if i else embedding(table_head(g, call.out, call.args[1]), call.args[1])


@implements()
def embedding(table: ArrayLike, ids: ArrayLike) -> Result:
    """Return the rows `table[ids]` as a dense array.

    The gradient of `table` is row-sparse.

    Args:
        table: A dense or row-sparse array with at least one dimension. A CSR matrix is converted to
            row-sparse.
        ids: Row ids, in a dense array of any shape. They may be floats if they are whole.

    Returns:
        A dense array in the shape of `ids`, followed by that of a row.

    Raises:
        IndexError: If an id is negative, or not below the number of rows.
        ValueError: If `table` has no dimensions, or an id is not a whole number.
        TypeError: If `ids` is sparse or bool.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> table = np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
        >>> rs.embedding(table, [2, 0])
        array([[4., 5.],
               [0., 1.]])
    """
    return apply(Embedding(), table_operand(table, "table", ids), dense_operand(ids, "ids"))


@dataclass(frozen=True)
class EmbeddingBag(SegmentReduction):
    """The operator that pools the rows of each bag by `mode`.

    Its arguments are the table, the ids, the offsets and, optionally, the weights.
    """

    mode: str
    name = "embedding_bag"
    source = 0

    def rows_read(self) -> dict[int, int]:
        return {0: 1}

    def weights_type(self, *types: ArrayType) -> DType | None:
        return types[3].dtype if len(types) > 3 else None

    def reduced(self, x: Expr, result: ArrayType) -> Expr:
        return super().reduced(x, result) if self.mode == "sum" else pooled(x, self.mode)

    def needs_stored_rows(self, *types: ArrayType) -> bool:
        # The gradient finds each maximum by comparing it with the stored, and so rounded, rows.
        return self.mode == "max" and types[0].dtype in HALVES

    def segments(self, height: int, *others: Any) -> Segmented:
        bags = Bags.checked(others[0], others[1], height)
        return Segmented(bags.ids, bags.starts, *others[2:])

    def infer(self, *types: ArrayType) -> ArrayType:
        table, ids, offsets, *weights = types
        for name, t in (("ids", ids), ("offsets", offsets)):
            if t.ndim != 1:
                raise ValueError(f"{name} must have one dimension, but has shape {t.shape}")
        if weights and weights[0].shape != ids.shape:
            raise ValueError(
                f"weights must have the shape of ids, {ids.shape}, not {weights[0].shape}"
            )
        dtype = promote(table.dtype, *(t.dtype for t in weights))
        return array_type(
            offsets.shape + table.shape[1:], quotient_type(table) if self.mode == "mean" else dtype
        )

    def bound(self, *types: ArrayType) -> Callable[..., Result]:
        return partial(self._pool, self.infer(*types).dtype)

    def run(self, *args: DenseArray | RowSparseArray) -> DenseArray:
        return self._pool(self.infer(*map(type_of, args)).dtype, *args)  # type: ignore[arg-type]

    def _pool(
        self,
        dtype: DType,
        table: DenseArray | RowSparseArray,
        ids: DenseArray,
        offsets: DenseArray,
        *weights: DenseArray,
    ) -> DenseArray:
        bags = Bags.checked(ids, offsets, table.shape[0])
        return bags.pool(table_rows(table, bags.ids), self.mode, dtype, *weights)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        table, ids, offsets, *weights = call.args
        if i in (1, 2):
            return None
        g = dense_head(g, call)
        if i == 3:
            return apply(BagWeightsGradient(), g, ids, offsets, table)
        extra = [table, call.out] if self.mode == "max" else weights
        return apply(BagGradient(self.mode, table.shape[0]), g, ids, offsets, *extra)


@dataclass(frozen=True)
class BagGradient(Operator):
    """The row-sparse gradient of the table of `EmbeddingBag`, which has `height` rows.

    Its arguments are the head gradient, the ids and the offsets. They are followed by the weights
    if there are any or, for "max", by the table and the pooled result.
    """

    mode: str
    height: int
    name = "embedding_bag_gradient"
    stored_rows_from = 1

    def rows_read(self) -> dict[int, int]:
        return {3: 1} if self.mode == "max" else {}

    def infer(self, *types: ArrayType) -> ArrayType:
        g = types[0]
        return array_type((self.height, *g.shape[1:]), quotient_type(g), ROW_SPARSE)

    def run(
        self, g: DenseArray, ids: DenseArray, offsets: DenseArray, *extra: Any
    ) -> RowSparseArray:
        bags, dtype = Bags.checked(ids, offsets, self.height), quotient_type(type_of(g))
        segments = bags.segments(with_order=bool(extra))
        if self.mode == "max":
            table, largest = extra
            argmax = bags.argmax(table_rows(table, bags.ids), largest)
            return segments.sum_at_argmax(table_rows(g, segments.bags), dtype, argmax)
        if self.mode == "mean":
            return segments.sum(g, dtype, mean_weights(bags.starts), segments.bags)
        return segments.sum(g, dtype, *extra, segments.order)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        head, ids, offsets, *weights = call.args
        if self.mode == "max":
            return super().gradient(i, g, call)
        if i in (1, 2):
            return None
        g = table_head(g, call.out, ids)
        if i == 3:
            return apply(BagWeightsGradient(), head, ids, offsets, g)
        return apply(EmbeddingBag(self.mode), g, ids, offsets, *weights)


@dataclass(frozen=True)
class BagWeightsGradient(Operator):
    """The gradient of the weights of `EmbeddingBag`, which is a dot product for each id.

    Its arguments are the head gradient, the ids, the offsets and the table.
    """

    name = "embedding_bag_gradient"

    def rows_read(self) -> dict[int, int]:
        return {3: 1}

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[1].shape, quotient_type(types[0], types[3]))

    def run(
        self,
        g: DenseArray,
        ids: DenseArray,
        offsets: DenseArray,
        table: DenseArray | RowSparseArray,
    ) -> DenseArray:
        dtype = self.infer(*map(type_of, (g, ids, offsets, table))).dtype
        bags = Bags.checked(ids, offsets, table.shape[0])
        return dot_rows(table_rows(g, bags.bag_numbers()), table_rows(table, bags.ids), dtype)


@implements()
def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike,
    mode: str = "sum",
    weights: ArrayLike | None = None,
) -> Result:
    """Return the sum, mean or maximum of each bag of a table's rows.

    Bag `b` is `table[ids[offsets[b]:offsets[b + 1]]]`, and the last bag runs to the end of `ids`.
    An empty bag gives zeros. The gradient of `table` is row-sparse.

    Args:
        table: A dense or row-sparse array with at least one dimension. A CSR matrix is converted to
            row-sparse.
        ids: A vector of the row ids of all the bags, one bag after another.
        offsets: A vector of the position in `ids` where each bag starts.
        mode: "sum", "mean" or "max".
        weights: A factor for each id, which only the mode "sum" takes.

    Returns:
        A dense array with one row for each bag.

    Raises:
        IndexError: If an id is negative, or not below the number of rows.
        ValueError: If `mode` is unknown or does not take weights, if an argument has the wrong
            shape, if an id or offset is not a whole number, or if `offsets` does not start at 0,
            decreases or passes the end of `ids`.
        TypeError: If `ids`, `offsets` or `weights` is sparse.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> table = np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
        >>> rs.embedding_bag(table, [0, 1, 2], [0, 2], mode="mean")
        array([[1., 2.],
               [4., 5.]])
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    if weights is not None and mode != "sum":
        raise ValueError(f'weights need mode="sum", not {mode!r}')
    args = (
        table_operand(table, "table", ids),
        dense_operand(ids, "ids"),
        dense_operand(offsets, "offsets"),
    )
    extra = [] if weights is None else [dense_operand(weights, "weights")]
    return apply(EmbeddingBag(mode), *args, *extra)
