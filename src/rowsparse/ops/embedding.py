"""Lookups in a table. The table's gradient is row-sparse."""

from dataclasses import dataclass
from typing import Any

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.types import ROW_SPARSE, ArrayType, array_type
from rowsparse.arrays.validation import as_ids
from rowsparse.dtypes import promote
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.elementwise import quotient_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.kernels.pooling import Bags
from rowsparse.kernels.rows import gather, rows_at
from rowsparse.kernels.segments import mean_weights, sum_duplicates
from rowsparse.ops.retain import dense_operand, table_head, table_operand
from rowsparse.ops.shape import dense_head

MODES = ("sum", "mean", "max")


@dataclass(frozen=True)
class Embedding(Operator):
    name = "embedding"

    def infer(self, *types: ArrayType) -> ArrayType:
        table, ids = types
        return array_type(ids.shape + table.shape[1:], table.dtype)

    def run(self, table: Array, ids: Array) -> Array:
        rows = rows_at(table, as_ids(ids, table.shape[0], "ids").ravel())
        return gather(rows).reshape(ids.shape + rows.shape)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        table, ids = call.args
        return None if i else apply(EmbeddingGradient(table.shape[0]), dense_head(g, call), ids)


@dataclass(frozen=True)
class EmbeddingGradient(Operator):
    height: int
    name = "embedding_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        g, ids = types
        return array_type((self.height, *g.shape[ids.ndim :]), g.dtype, ROW_SPARSE)

    def run(self, g: Array, ids: Array) -> Array:
        flat = as_ids(ids, self.height, "ids").ravel()
        data, rows = sum_duplicates(g.reshape((len(flat), *g.shape[ids.ndim :])), flat, self.height)
        return row_sparse(data, Pattern(rows), self.height)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return None if i else embedding(table_head(g, call.out, call.args[1]), call.args[1])


@public
def embedding(table: Any, ids: Any) -> Result:
    """The dense array `table[ids]`, for `ids` of any shape and a dense or row-sparse table."""
    return apply(Embedding(), table_operand(table, "table"), dense_operand(ids, "ids"))


@dataclass(frozen=True)
class EmbeddingBag(Operator):
    """Of the table, the ids, the offsets and perhaps the weights."""

    mode: str
    name = "embedding_bag"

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

    def run(self, *args: Array) -> Array:
        table, ids, offsets, *weights = args
        dtype = self.infer(*map(type_of, args)).dtype
        return Bags.checked(ids, offsets, table.shape[0]).pool(table, self.mode, dtype, *weights)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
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
    """Of the head, ids, offsets, and the weights or, for "max", the table and the result."""

    mode: str
    height: int
    name = "embedding_bag_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        g = types[0]
        return array_type((self.height, *g.shape[1:]), quotient_type(g), ROW_SPARSE)

    def run(self, g: Array, ids: Array, offsets: Array, *extra: Array) -> Array:
        bags, dtype = Bags.checked(ids, offsets, self.height), quotient_type(type_of(g))
        segments = bags.segments(with_order=bool(extra))
        if self.mode == "max":
            return segments.to_winners(g, dtype, bags.winners(*extra))
        if self.mode == "mean":
            return segments.sum(g, dtype, mean_weights(bags.starts), segments.bags)
        return segments.sum(g, dtype, *extra, segments.order)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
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
    """Of the head, the ids, the offsets and the table."""

    name = "embedding_bag_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[1].shape, quotient_type(types[0], types[3]))

    def run(self, *args: Array) -> Array:
        g, ids, offsets, table = args
        dtype = self.infer(*map(type_of, args)).dtype
        return Bags.checked(ids, offsets, table.shape[0]).weights_gradient(g, table, dtype)


@public
def embedding_bag(
    table: Any, ids: Any, offsets: Any, mode: str = "sum", weights: Any = None
) -> Result:
    """The "sum", "mean" or "max" of each bag of rows, as a dense array. An empty bag gives zeros.

    Bag `b` is `table[ids[offsets[b]:offsets[b + 1]]]`, and the last runs to the end of `ids`.
    For "sum", `weights` may give a factor for each id.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    if weights is not None and mode != "sum":
        raise ValueError(f'weights need mode="sum", not {mode!r}')
    args = (
        table_operand(table, "table"),
        dense_operand(ids, "ids"),
        dense_operand(offsets, "offsets"),
    )
    extra = [] if weights is None else [dense_operand(weights, "weights")]
    return apply(EmbeddingBag(mode), *args, *extra)
