"""The sum of any number of arrays."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, SPARSE, ArrayType
from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import sum_type
from rowsparse.engine.dispatch import apply, operand_list
from rowsparse.engine.eager import implements
from rowsparse.engine.elementwise import Elementwise, common_type
from rowsparse.engine.operator import ForwardCall
from rowsparse.engine.rowwise import Storage
from rowsparse.kernels.joining import have_one_pattern, sparse_sum
from rowsparse.kernels.storage import write_stored
from rowsparse.ops.joining import in_one_storage
from rowsparse.ops.out import Output, apply_with_out
from rowsparse.ops.storage import with_type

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
        stype = types[0].stype
        if stype not in SPARSE or any(t.stype != stype for t in types):
            return Storage(DENSE)
        return Storage(stype, tuple(range(len(types))), union=True)

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array:
        return g

    def is_local(self, types: Sequence[ArrayType], local: Mapping[int, bool]) -> bool:
        return all(local.values())


@dataclass(frozen=True, eq=False)
class AddN(ElementwiseAddN):
    """The `add_n` operator, which has its own kernels for sums that do not suit one row program."""

    def fuses(self, *types: ArrayType) -> bool:
        if any(t.stype == CSR for t in types):
            return len(types) <= 2 and all(t.stype == CSR for t in types)
        return len(types) <= _MAX_INPUTS

    def runs_alone(self, *types: ArrayType) -> bool:
        many_sparse = sum(t.stype != DENSE for t in types) > 2
        return many_sparse or not self.fuses(*types)

    def bound(self, *types: ArrayType) -> Callable[..., ConcreteArray]:
        result = self.infer(*types)
        return lambda *arrays: (_add_dense if result.stype == DENSE else _add_sparse)(
            arrays, result
        )


def _add_sparse(arrays: Sequence[Any], result: ArrayType) -> ConcreteArray:
    """Return the sum of sparse arrays of one storage."""
    if len(arrays) <= _MAX_INPUTS and have_one_pattern(arrays):
        return apply(_ELEMENTWISE_ADD_N, *arrays)
    return sparse_sum([with_type(x, result.dtype) for x in arrays])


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
        additive=True,
    )
    for kind in (ElementwiseAddN, AddN)
)


@implements()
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
        The sum, which is dense if any of the arrays is. Otherwise it stores the union of what they
        store, and is row-sparse if all are, or else CSR. Integer types are kept. If `out` is given,
        it is returned.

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
    operands = in_one_storage(operand_list(arrays, "arrays", transposed=True))
    if not operands:
        raise ValueError("arrays is empty, but add_n needs at least one")
    return apply_with_out(ADD_N, *operands, out=out, accumulate=accumulate)
