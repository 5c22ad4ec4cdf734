"""Makes sure that results can be changed in place without changing anything else."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from rowsparse.arrays.base import Operand
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.sparse import SparseArray
from rowsparse.ops.unary import identity

V = TypeVar("V", bound=Operand | None)


def memory_owner(x: Operand | None) -> int | None:
    """Return a number that all views of the same memory share, or None if `x` has no memory."""
    if not isinstance(x, np.ndarray):
        if isinstance(x, SparseArray):
            return memory_owner(x.source if isinstance(x, TransposedCSR) else x._data)
        return getattr(x, "owner", None) or None
    while (base := x.base) is not None and isinstance(base, np.ndarray):
        x = base
    return id(x)


def copy_of(x: Any) -> Any:
    """Return an operand with values in memory of their own. A number or a tracer stays as it is."""
    if memory_owner(x) is None:
        return x
    if isinstance(x, TransposedCSR):
        return TransposedCSR(copy_of(x.source), x._owns_source)
    if isinstance(x, SparseArray):
        return x._of(copy_of(x._data), x._pattern, x._type)
    return x.copy("K") if isinstance(x, np.ndarray) else x.copy()


def copy_if_aliased(results: Sequence[V], others: Iterable[Operand | None]) -> list[V]:
    """Return `results`, copying each that shares memory with an earlier one or with `others`."""
    taken = set(map(memory_owner, others))
    owned: list[V] = []
    for x in results:
        owner = memory_owner(x)
        owned.append(identity(x) if x is not None and owner is not None and owner in taken else x)
        taken.add(owner)
    return owned
