"""Reading a table at chosen rows, as a row-sparse array."""

from dataclasses import dataclass
from typing import Any

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType, array_type
from rowsparse.arrays.validation import as_ids
from rowsparse.backends import backend
from rowsparse.dtypes import BOOL
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import apply, array_operand, type_of
from rowsparse.engine.elementwise import Elementwise, first_type
from rowsparse.engine.operator import Operator
from rowsparse.ops.shape import expand
from rowsparse.ops.storage import asarray

# `x` where `like` stores. As a row program, it fuses with what comes before and after.
RESTRICT = Elementwise("retain", lambda x, like: x, first_type, pattern_of=1)


@dataclass(frozen=True)
class SelectRows(Operator):
    """A row-sparse array that matters only for its rows: the distinct ids, or a CSR's columns."""

    height: int
    ndim: int
    name = "select_rows"
    passes = 0  # it reads no values
    differentiable = False

    def infer(self, *types: ArrayType) -> ArrayType:
        return array_type((self.height, *[1] * (self.ndim - 1)), BOOL, ROW_SPARSE)

    def run(self, rows: Array) -> Array:
        if isinstance(rows, SparseArray):
            ids = rows._pattern.column_segments(self.height)[0]
        else:
            ids = as_ids(rows, self.height, "rows").ravel()
            ids = (
                ids.copy()
                if (ids[1:] > ids[:-1]).all()
                else backend().sort_into_segments(ids, self.height)[0]
            )
        data = backend().empty((len(ids), *[1] * (self.ndim - 1)), BOOL)
        return row_sparse(data, Pattern(ids), self.height)


def table_operand(table: Any, name: str) -> Array:
    """A dense or row-sparse array whose rows are to be read."""
    table = array_operand(table, name)
    if not table.shape:
        raise ValueError(f"{name} must have rows, but has shape ()")
    return asarray(table, ROW_SPARSE) if type_of(table).stype == CSR else table


def dense_operand(x: Any, name: str) -> Array:
    x = array_operand(x, name)
    if type_of(x).stype != DENSE:
        raise TypeError(f"{name} must be dense, not {x!r}")
    return x


@public
def retain(x: Any, rows: Any) -> Result:
    """A row-sparse array that stores exactly `rows` of `x`, which may repeat and come in any order.

    The gradient of `x` is row-sparse too.
    """
    x = table_operand(x, "x")
    return apply(RESTRICT, x, apply(SelectRows(x.shape[0], x.ndim), dense_operand(rows, "rows")))


def table_head(g: Array, table: Array, ids: Array) -> Array:
    """The head of a table-shaped value, in that shape, for a rule that reads it only at `ids`."""
    if g.shape == table.shape:
        return table_operand(g, "the head")
    rows = apply(SelectRows(table.shape[0], table.ndim), ids)
    return expand(apply(RESTRICT, g, rows), table.shape)
