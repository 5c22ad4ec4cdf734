"""The sum of any number of arrays."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from rowsparse.arrays.base import Array, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import row_sparse
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType
from rowsparse.backends import backend
from rowsparse.dtypes import sum_type
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import apply, operand_list, type_of
from rowsparse.engine.elementwise import Elementwise, common_type
from rowsparse.engine.operator import ForwardCall
from rowsparse.engine.rowwise import Storage
from rowsparse.kernels.rows import IndexedRows
from rowsparse.kernels.segments import segment_sum
from rowsparse.kernels.storage import write_stored
from rowsparse.ops.out import call
from rowsparse.ops.storage import with_type
from rowsparse.program.program import ADDRESS

_MOST_STREAMS = 16  # arrays that one row program reads side by side


@dataclass(frozen=True, eq=False)
class AddInStep(Elementwise):
    """`add_n` as a row program, which reads every array at every row of the result."""

    def infer(self, *types: ArrayType) -> ArrayType:
        for k, t in enumerate(types):
            if t.shape != types[0].shape:
                raise ValueError(
                    f"arrays[{k}] has shape {t.shape}, but arrays[0] has {types[0].shape}"
                )
        return super().infer(*types)

    def storage(self, *types: ArrayType) -> Storage:
        if any(t.stype != ROW_SPARSE for t in types):
            return Storage(DENSE)
        return Storage(ROW_SPARSE, tuple(range(len(types))), union=True)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return g

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return all(local.values())


@dataclass(frozen=True, eq=False)
class AddN(AddInStep):
    def fuses(self, *types: ArrayType) -> bool:
        return len(types) <= _MOST_STREAMS and all(t.stype != CSR for t in types)

    def runs_alone(self, *types: ArrayType) -> bool:
        many_sparse = sum(t.stype != DENSE for t in types) > 2
        return many_sparse or not self.fuses(*types)

    def run(self, *arrays: Array) -> Array:
        result = self.infer(*map(type_of, arrays))
        if result.stype == DENSE:
            return _add_dense(arrays, result)
        first = arrays[0]._pattern
        if len(arrays) <= _MOST_STREAMS and all(first.equals(x._pattern) for x in arrays):
            return apply(_IN_STEP, *arrays)
        data = [with_type(x, result.dtype)._data for x in arrays]
        indices = [x._pattern.indices for x in arrays]
        ids, starts, (source, addresses) = backend().merge_rows(indices, data, result.shape[0])
        rows = IndexedRows(source, addresses, ADDRESS, result.shape[1:], result.dtype)
        return row_sparse(segment_sum(rows, starts, result.dtype), Pattern(ids), result.shape[0])


def _add_dense(arrays: Sequence[Array], result: ArrayType) -> Array:
    total = backend().zeros(result.shape, sum_type(result.dtype))
    dense = [x for x in arrays if not isinstance(x, SparseArray)]
    for k in range(0, len(dense), _MOST_STREAMS):
        call(_IN_STEP, total, *dense[k : k + _MOST_STREAMS], out=total)
    for x in arrays:
        if isinstance(x, SparseArray):
            write_stored(x, total, add=True)
    return with_type(total, result.dtype)


_IN_STEP, ADD_N = (
    kind(
        "add_n",
        lambda *xs: reduce(operator.add, xs),
        common_type,
        sparse=(ROW_SPARSE,),
        additive=True,
    )
    for kind in (AddInStep, AddN)
)


@public
def add_n(arrays: Any, *, out: Any = None, accumulate: bool = False) -> Result:
    """The sum of arrays of one shape: row-sparse, on the union of their rows, if all are."""
    arrays = operand_list(arrays, "arrays")
    if not arrays:
        raise ValueError("arrays is empty, but add_n needs at least one")
    return call(ADD_N, *arrays, out=out, accumulate=accumulate)
