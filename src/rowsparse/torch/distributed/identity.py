"""Identifies sharded tables and their lookups, so that ranks can check that they mean the same one.

Until its first lookup, a table differs from others of its shape only in when it was made.
"""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rowsparse.arrays.types import Shape
from rowsparse.torch.shards import Group

_made: Counter[Shape] = Counter()  # the tables that this process has built, copied or unpickled
_made_since_lookup: Counter[Shape] = Counter()
_lookups: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # their number in each group


class TableIdentity:
    """Tells one sharded table from the others of its shape, in the same way on every rank."""

    def __init__(self, shape: Shape):
        _made[shape] += 1
        _made_since_lookup[shape] += 1
        self._shape, self._number = shape, _made[shape]
        self._place = sum(_lookups.values()) << 24 | _made_since_lookup[shape]
        self._first_lookup = 0

    def fingerprint(self) -> list[int]:
        """Return two numbers, of which one at least is equal on ranks that mean the same table.

        Before the first lookup they count the tables made before this one, and those made after it.
        So a rank may make extra ones on one side, as it does when it alone copies a model.
        """
        if self._first_lookup:
            return [-self._first_lookup] * 2
        return [self._place, _made[self._shape] - self._number]

    def agree(self, fingerprints: Sequence[Sequence[int]], group: Group) -> int:
        """Check all ranks' fingerprints before a lookup, and return its number within `group`.

        Raises:
            ValueError: If the ranks mean different tables.
        """
        _made_since_lookup.clear()
        if all(len(set(numbers)) > 1 for numbers in zip(*fingerprints, strict=True)):
            raise ValueError(
                f"the ranks are calling different sharded tables of shape {self._shape}; all must "
                "make their tables in the same order, and call them in the same order"
            )
        key = group or dist.group.WORLD
        number = _lookups[key] = _lookups.get(key, 0) + 1
        self._first_lookup = self._first_lookup or number
        return number
