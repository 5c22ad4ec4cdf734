"""Reads chosen rows of a table as a row-sparse array, and checks the operands of lookups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType, array_type
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import BOOL
from rowsparse.engine.calls import tensor_arguments
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, first_type
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.kernels.columns import used_columns
from rowsparse.kernels.entries import compressed, submatrix, take_columns, take_rows
from rowsparse.kernels.storage import to_dense
from rowsparse.ops.shape import expand
from rowsparse.ops.storage import asarray

# Takes the values of `x` at the entries that `like` stores. It is a row program, so it fuses with
# what comes before and after.
RESTRICT = Elementwise("retain", lambda x, like: x, first_type, pattern_of=1)


@dataclass(frozen=True)
class SelectRows(Operator):
    """Makes a row-sparse array that matters only for its pattern. Its values are left unset.

    It stores a row for each distinct id in a dense argument, or for each column that a CSR argument
    uses. The result has `height` rows and `ndim` dimensions, and size 1 on the other axes.
    """

    height: int
    ndim: int
    argument: str = "rows"  # what errors call the ids
    name = "select_rows"
    passes = 0  # it reads no values
    differentiable = False
    stored_rows_from = 0

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type((self.height, *[1] * (self.ndim - 1)), BOOL, ROW_SPARSE)

    def run(self, rows: DenseArray | CSRArray) -> RowSparseArray:
        if isinstance(rows, CSRArray):
            pattern = used_columns(rows._pattern, self.height)
        else:
            ids = as_ids(rows, self.height, self.argument).ravel()
            ids = (
                ids.copy()
                if (ids[1:] > ids[:-1]).all()
                else backend().sort_into_segments(ids, self.height)[0]
            )
            pattern = Pattern(ids)
        data = backend().empty((pattern.count, *[1] * (self.ndim - 1)), BOOL)
        return row_sparse(data, pattern, self.height)


@dataclass(frozen=True)
class ExpandRows(Operator):
    """Makes a row-sparse array of those rows of a CSR matrix that a `SelectRows` result stores."""

    keeps_empty: bool  # whether rows that have no entry must be stored as zeros
    name = "retain"
    takes_transposes = True

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]._replace(stype=ROW_SPARSE)

    def run(self, x: CSRArray, like: RowSparseArray) -> RowSparseArray:
        if isinstance(x, TransposedCSR):
            source, ids = x.source, like._pattern.indices
            if isinstance(source, CSRArray):
                columns = to_dense(submatrix(source, range(source.shape[0]), ids))
            else:
                assert isinstance(source, RowSparseArray)
                columns = to_dense(take_columns(source, ids))
            return row_sparse(columns.T.copy(), like._pattern, x.shape[0])
        pattern, (starts, _, _) = like._pattern, compressed(x)
        if not self.keeps_empty:
            pattern = Pattern(
                pattern.indices[starts[pattern.indices + 1] > starts[pattern.indices]]
            )
        return row_sparse(to_dense(take_rows(x, pattern.indices)), pattern, x.shape[0])

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        return None if i else apply(RESTRICT, g, call.args[1])

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return self.keeps_empty or local[0]


def _table(table: ArrayLike, name: str, ids: ArrayLike | None) -> Array:
    """Return the argument `name` as an operand that has rows, of which only `ids` may be read."""
    if ids is not None and holds_tensors(table):
        tensor_arguments().unwrap_rows(table, ids, name)
    array: Array = array_operand(table, name, transposed=True)
    if not array.shape:
        raise ValueError(f"{name} must have rows, but has shape ()")
    return array


def table_operand(table: ArrayLike, name: str, ids: ArrayLike | None = None) -> Array:
    """Return the argument `name` as a dense or row-sparse operand whose rows can be read.

    If the user's `ids` are given, the caller must read no other rows.
    """
    array = _table(table, name, ids)
    if type_of(array).stype in (DENSE, ROW_SPARSE):
        return array
    if ids is None:
        return asarray(array, ROW_SPARSE)
    rows = apply(SelectRows(array.shape[0], 2, "ids"), dense_operand(ids, "ids"))
    return apply(ExpandRows(False), array, rows)


def dense_operand(x: ArrayLike, name: str) -> Array:
    """Return the argument `name` as an operand, and raise `TypeError` unless it is dense."""
    array: Array = array_operand(x, name)
    if type_of(array).stype != DENSE:
        raise TypeError(f"{name} must be dense, not {array!r}")
    return array


@implements()
def retain(x: ArrayLike, rows: ArrayLike) -> Result:
    """Return a row-sparse array that stores exactly the given rows of `x`.

    The gradient of `x` is row-sparse too.

    Args:
        x: An array of any storage type, with at least one dimension.
        rows: The ids of the rows to keep, which may repeat and come in any order. Or a CSR matrix,
            to keep the rows that `rows @ x` reads. Unlike its `indices`, it can be passed to a
            fused function without compiling that again for each number of stored entries.

    Returns:
        A row-sparse array of the shape of `x`. A row that a sparse `x` lacks is stored as zeros.

    Raises:
        IndexError: If an id is negative, or not below the number of rows.
        ValueError: If `x` has no dimensions, an id is not a whole number, or a CSR matrix does not
            have a column for each row of `x`.
        TypeError: If `rows` is row-sparse or bool.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> table = np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
        >>> kept = rs.retain(table, [2, 0, 2])
        >>> kept.indices, kept.data.tolist()
        (array([0, 2]), [[0.0, 1.0], [4.0, 5.0]])
    """
    table = _table(x, "x", rows)
    ids = array_operand(rows, "rows")
    if type_of(ids).stype != CSR:
        ids = dense_operand(ids, "rows")
    elif ids.shape[1] != table.shape[0]:
        raise ValueError(f"rows has {ids.shape[1]} columns, but x has {table.shape[0]} rows")
    op = RESTRICT if type_of(table).stype in (DENSE, ROW_SPARSE) else ExpandRows(True)
    return apply(op, table, apply(SelectRows(table.shape[0], table.ndim), ids))


def table_head(g: Array, table: Array, ids: Array) -> Array:
    """Return the head gradient `g` of `table` in full shape, for a rule that reads it at `ids`.

    A broadcast head is written out only at those rows, so that nothing is the size of the table.
    """
    if g.shape == table.shape:
        return table_operand(g, "the head")
    rows = apply(SelectRows(table.shape[0], table.ndim), ids)
    return expand(apply(RESTRICT, g, rows), table.shape)
