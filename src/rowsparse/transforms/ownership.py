"""Makes sure that results can be changed in place without changing anything else."""

from collections.abc import Iterable, Sequence

import numpy as np

from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import Array
from rowsparse.ops.unary import identity


def owner_of(x: Array) -> int | None:
    """What arrays that are views of the same memory have in common."""
    x = x.source if isinstance(x, TransposedCSR) else x
    x = x._data if isinstance(x, SparseArray) else x
    if not isinstance(x, np.ndarray):
        return getattr(x, "owner", None) or None
    while isinstance(x.base, np.ndarray):
        x = x.base
    return id(x)


def unshared(results: Sequence[Array], others: Iterable[Array]) -> list[Array]:
    """`results`, with a copy for each that shares memory with an earlier one or with `others`."""
    taken = set(map(owner_of, others))
    owned = []
    for x in results:
        owner = owner_of(x)
        owned.append(identity(x) if owner is not None and owner in taken else x)
        taken.add(owner)
    return owned
