"""The sum of any number of arrays."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, ArrayType
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import sum_type
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import apply, operand_list, type_of
from rowsparse.engine.elementwise import Elementwise, common_type
from rowsparse.engine.operator import ForwardCall
from rowsparse.engine.rowwise import Storage
from rowsparse.kernels.rows import IndexedRows
from rowsparse.kernels.segments import segment_sum
from rowsparse.kernels.storage import write_stored
from rowsparse.ops.out import Output, apply_with_out
from rowsparse.ops.storage import with_type
from rowsparse.program.program import ADDRESS

_MAX_INPUTS = 16  # the most arrays that one row program reads side by side


@dataclass(frozen=True, eq=False)
class ElementwiseAddN(Elementwise):
    """The form of `add_n` that is one row program, which reads every array at every result row."""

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
class AddN(ElementwiseAddN):
    """The `add_n` operator, which has its own kernels for sums that do not suit one row program."""

    def fuses(self, *types: ArrayType) -> bool:
        return len(types) <= _MAX_INPUTS and all(t.stype != CSR for t in types)

    def runs_alone(self, *types: ArrayType) -> bool:
        many_sparse = sum(t.stype != DENSE for t in types) > 2
        return many_sparse or not self.fuses(*types)

    def run(self, *arrays: ConcreteArray) -> DenseArray | RowSparseArray:
        result = self.infer(*map(type_of, arrays))
        if result.stype == DENSE:
            return _add_dense(arrays, result)
        sparse: Sequence[RowSparseArray] = arrays  # type: ignore[assignment]  # as `storage` found
        first = sparse[0]._pattern
        if len(sparse) <= _MAX_INPUTS and all(first.equals(x._pattern) for x in sparse):
            return apply(_ELEMENTWISE_ADD_N, *arrays)
        data = [with_type(x, result.dtype)._data for x in sparse]
        indices = [x._pattern.indices for x in sparse]
        ids, starts, (source, addresses) = backend().merge_rows(indices, data, result.shape[0])
        rows = IndexedRows(source, addresses, ADDRESS, result.shape[1:], result.dtype)
        return row_sparse(segment_sum(rows, starts, result.dtype), Pattern(ids), result.shape[0])


def _add_dense(arrays: Sequence[ConcreteArray], result: ArrayType) -> DenseArray:
    """Return the dense sum of arrays of any storage, accumulated in 64 bits."""
    total = backend().zeros(result.shape, sum_type(result.dtype))
    dense = [x for x in arrays if not isinstance(x, SparseArray)]
    for k in range(0, len(dense), _MAX_INPUTS):
        apply_with_out(_ELEMENTWISE_ADD_N, total, *dense[k : k + _MAX_INPUTS], out=total)
    for x in arrays:
        if isinstance(x, SparseArray):
            write_stored(x, total, add=True)
    return with_type(total, result.dtype)


_ELEMENTWISE_ADD_N, ADD_N = (
    kind(
        "add_n",
        lambda *xs: reduce(operator.add, xs),
        common_type,
        sparse=(ROW_SPARSE,),
        additive=True,
    )
    for kind in (ElementwiseAddN, AddN)
)


@public
def add_n(
    arrays: Iterable[ArrayLike] | Mapping[str, ArrayLike],
    *,
    out: Output | None = None,
    accumulate: bool = False,
) -> Result:
    """Return the sum of several arrays of one shape.

    Args:
        arrays: A list or other iterable of arrays, or a dict whose values are arrays.
        out: An array to write the result to, with the rules and errors given for `add`.
        accumulate: Whether to add the result to `out` instead of overwriting it.

    Returns:
        The sum, which is row-sparse on the union of the arrays' rows if all of them are row-sparse,
        and dense otherwise. Integer types are kept. If `out` is given, it is returned.

    Raises:
        ValueError: If `arrays` is empty or its shapes differ.
        TypeError: If `arrays` is not a collection of numeric arrays.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.RowSparseArray([1.0, 2.0], [0, 2], (4,))
        >>> y = rs.RowSparseArray([10.0, 20.0], [2, 3], (4,))
        >>> total = rs.add_n([x, y, x])
        >>> total.indices, total.data
        (array([0, 2, 3]), array([ 2., 14., 20.]))
    """
    operands = operand_list(arrays, "arrays")
    if not operands:
        raise ValueError("arrays is empty, but add_n needs at least one")
    return apply_with_out(ADD_N, *operands, out=out, accumulate=accumulate)
