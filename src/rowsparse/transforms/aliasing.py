"""Makes sure that results can be changed in place without changing anything else."""

from collections.abc import Iterable, Sequence

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.sparse import SparseArray
from rowsparse.ops.unary import identity


def memory_owner(x: Array) -> int | None:
    """What arrays that are views of the same memory have in common."""
    x = x.source if isinstance(x, TransposedCSR) else x
    x = x._data if isinstance(x, SparseArray) else x
    if not isinstance(x, np.ndarray):
        return getattr(x, "owner", None) or None
    while isinstance(x.base, np.ndarray):
        x = x.base
    return id(x)


def copy_if_aliased(results: Sequence[Array], others: Iterable[Array]) -> list[Array]:
    """`results`, with a copy for each that shares memory with an earlier one or with `others`."""
    taken = set(map(memory_owner, others))
    owned = []
    for x in results:
        owner = memory_owner(x)
        owned.append(identity(x) if owner is not None and owner in taken else x)
        taken.add(owner)
    return owned
