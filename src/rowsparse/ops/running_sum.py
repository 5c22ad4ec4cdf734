"""Adds to a sparse `out` at a cost that follows what is added, however much `out` holds.

Merging each term into the total would copy the total every time. So the terms are kept, and merged
when they have outgrown the total, or when someone reads it.
"""

import threading

from rowsparse.arrays.base import Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, running_on
from rowsparse.dtypes import DType, promote
from rowsparse.engine.dispatch import apply
from rowsparse.engine.tensor_support import holds_tensors, loaded
from rowsparse.kernels.joining import sparse_sum
from rowsparse.kernels.rows import copy_of
from rowsparse.ops.storage import cast_to

_GROWTH = 3  # how many times the total's bytes the waiting terms may take
_LEAST_MERGED = 1 << 24  # bytes that the terms may take in any case
_BYTES_PER_TERM = 500  # in its Python objects


class RunningSum:
    """The terms of a sum on the CPU that has been put off, which nobody else holds.

    While it is the `_pending` of a sparse array, that array has no values or pattern of its own.
    """

    def __init__(self, out: SparseArray, view: SparseArray):
        """Take over from `out`, with a copy of the values in `view`, which is its operand."""
        self._terms = [view._of(copy_of(view._data), view._pattern, view._type)]
        self._dtype, self._lock = view._type.dtype, threading.RLock()
        self._room = _room_beside(view)
        starts = view._pattern.indptr
        self._bytes_per_term = _BYTES_PER_TERM + (0 if starts is None else starts.nbytes)
        out._pending = self
        del out._data, out._pattern

    def add(self, term: SparseArray) -> None:
        """Add a new array of the total's shape and storage."""
        self._terms.append(term)
        self._room -= term._data.nbytes + term._pattern.indices.nbytes + self._bytes_per_term
        if self._room < 0:
            self._terms = [total := self._total()]
            self._room = _room_beside(total)

    def _total(self) -> SparseArray:
        """Return the sum of the terms, which is rounded to the total's type only at the end."""
        terms = self._terms
        if len(terms) == 1:
            return terms[0]
        dtype = promote(*{x._type.dtype for x in terms})
        return _cast(sparse_sum([_cast(x, dtype) for x in terms]), self._dtype)

    def __call__(self, out: SparseArray) -> None:
        """Give `out` the values and the pattern of the sum."""
        with self._lock, running_on(CPU):
            if out._pending is not self:  # Another thread has read it first.
                return
            total = self._total()
            if holds_tensors(out):
                converter = loaded().converter()
                converter.return_rowsparse_arrays()
                total = converter.wrap_result(total)
            out._data, out._pattern, out._pending = total._data, total._pattern, None


def _cast(x: SparseArray, dtype: DType) -> Result:
    return x if x._type.dtype == dtype else apply(cast_to(dtype), x)


def _room_beside(total: SparseArray) -> int:
    return max(_GROWTH * total.nbytes, _LEAST_MERGED)
