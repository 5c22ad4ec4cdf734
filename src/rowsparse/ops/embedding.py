"""Lookups in a table. The table's gradient is row-sparse."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from rowsparse.arrays.inputs import as_id_vector, as_ids, as_starts
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.rows import Rows, dot_rows, gather, rows_at, sum_repeats, sum_runs
from rowsparse.arrays.types import ROW_SPARSE, Array, ArrayType, array_type
from rowsparse.backends import backend
from rowsparse.dtypes import FLOAT64, INT64, DType, promote
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.elementwise import quotient_type
from rowsparse.engine.operator import Call, Operator
from rowsparse.ops.retain import dense_operand, table_head, table_operand
from rowsparse.ops.shape import dense_head
from rowsparse.program.expr import const, load, reduce, where
from rowsparse.program.program import EACH, INDEXED, Buffer, Program, build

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

    def gradient(self, i: int, g: Array, call: Call) -> Array:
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
        data, rows = sum_repeats(g.reshape((len(flat), *g.shape[ids.ndim :])), flat, self.height)
        return row_sparse(data, Pattern(rows), self.height)

    def gradient(self, i: int, g: Array, call: Call) -> Array:
        return None if i else embedding(table_head(g, call.out, call.args[1]), call.args[1])


def embedding(table: Any, ids: Any) -> Array:
    """The dense array `table[ids]`, for `ids` of any shape and a dense or row-sparse table."""
    return apply(Embedding(), table_operand(table, "table"), dense_operand(ids, "ids"))


def _bags(ids: Array, offsets: Array, height: int) -> tuple[Array, Array]:
    """The checked ids, and where each bag starts, followed by the number of ids."""
    ids = as_id_vector(ids, height, "ids")
    starts = np.append(as_starts(offsets, len(ids), "offsets"), len(ids))
    if starts[0]:
        raise ValueError(f"offsets is empty, so the {len(ids)} ids are in no bag")
    return ids, starts


@cache
def _pool(rows: Buffer, dtype: DType, mode: str) -> Program:
    x = load(0, rows.dtype)
    count = reduce("down", const(1, FLOAT64))
    pooled = (
        reduce("column", x.cast(FLOAT64)) / count if mode == "mean" else reduce("column", x, "max")
    )
    return build([rows, Buffer(dtype)], {1: where(count > 0, pooled, 0)})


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
        shape, dtype, _ = self.infer(*map(type_of, args))
        ids, starts = _bags(ids, offsets, table.shape[0])
        rows = rows_at(table, ids)
        if self.mode == "sum":
            return sum_runs(rows, starts, dtype, *weights)
        out = backend().empty(shape, dtype)
        backend().run(
            _pool(rows.buffer, dtype, self.mode), [rows.operand, out], len(ids), rows.width, starts
        )
        return out

    def gradient(self, i: int, g: Array, call: Call) -> Array:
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
        ids, starts = _bags(ids, offsets, self.height)
        bags, dtype = backend().owners(starts), quotient_type(type_of(g))
        if not extra:
            rows, runs, bags = backend().group(ids, self.height, bags)
            shares = [1 / np.diff(starts).clip(1), bags] if self.mode == "mean" else []
            data = sum_runs(rows_at(g, bags), runs, dtype, *shares)
        else:
            rows, runs, order = backend().group(ids, self.height)
            heads = rows_at(g, bags[order])
            if self.mode == "sum":
                data = sum_runs(heads, runs, dtype, extra[0], order)
            else:
                winners = _first_largest(rows_at(extra[0], ids), rows_at(extra[1], bags), starts)
                data = backend().empty((len(rows), *heads.shape), dtype)
                operands = [heads.operand, (winners, heads.index), order, data]
                backend().run(_to_winners(g.dtype, dtype), operands, len(ids), heads.width, runs)
        return row_sparse(data, Pattern(rows), self.height)

    def gradient(self, i: int, g: Array, call: Call) -> Array:
        head, ids, offsets, *weights = call.args
        if self.mode == "max":
            return super().gradient(i, g, call)
        if i in (1, 2):
            return None
        g = table_head(g, call.out, ids)
        if i == 3:
            return apply(BagWeightsGradient(), head, ids, offsets, g)
        return apply(EmbeddingBag(self.mode), g, ids, offsets, *weights)


@cache
def _find_winners(rows: Buffer, pooled: Buffer) -> Program:
    x, largest = load(0, rows.dtype), load(1, pooled.dtype)
    wins = where(x.equals(x), x.equals(largest), const(1, x.equals(x).dtype))  # NaN is the largest
    first = -reduce("column", where(wins, -load(2, INT64), -(2**62)), "max")
    return build([rows, pooled, Buffer(INT64, EACH, wide=False), Buffer(INT64)], {3: first})


def _first_largest(rows: Rows, pooled: Rows, starts: Array) -> Array:
    """For each bag and column, the first entry that holds the largest value."""
    count = len(rows.index)
    winners = backend().empty((len(starts) - 1, *rows.shape), INT64)
    operands = [rows.operand, pooled.operand, np.arange(count), winners]
    backend().run(_find_winners(rows.buffer, pooled.buffer), operands, count, rows.width, starts)
    return winners


@cache
def _to_winners(head: DType, dtype: DType) -> Program:
    share = where(load(1, INT64).equals(load(2, INT64)), load(0, head), 0)
    inputs = [Buffer(head, INDEXED), Buffer(INT64, INDEXED), Buffer(INT64, EACH, wide=False)]
    return build([*inputs, Buffer(dtype)], {3: reduce("column", share)})


@dataclass(frozen=True)
class BagWeightsGradient(Operator):
    """Of the head, the ids, the offsets and the table."""

    name = "embedding_bag_gradient"

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type(types[1].shape, quotient_type(types[0], types[3]))

    def run(self, *args: Array) -> Array:
        g, ids, offsets, table = args
        ids, starts = _bags(ids, offsets, table.shape[0])
        dtype = self.infer(*map(type_of, args)).dtype
        return dot_rows(rows_at(g, backend().owners(starts)), rows_at(table, ids), dtype)


def embedding_bag(
    table: Any, ids: Any, offsets: Any, mode: str = "sum", weights: Any = None
) -> Array:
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
