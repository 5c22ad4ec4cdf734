"""Lets the ranks check that they are looking up the same sharded table.

From its first lookup on, a table is known by that lookup's number. Before that, it differs from
others of its shape only in when it was made. Ranks that have made equally many such tables must
therefore call the same one of them. If one has made more, nothing can be told, and nothing is
checked.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rowsparse.arrays.types import Shape
from rowsparse.torch.shards import Group

# For each shape, an entry for each table that was built, copied or unpickled since the last lookup.
_recent: dict[Shape, list[None]] = {}
_lookups: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # their number so far, by group


class TableIdentity:
    """Tells one sharded table from the others of its shape."""

    def __init__(self, shape: Shape):
        self._shape, self._siblings = shape, _recent.setdefault(shape, [])
        self._position, self._first_lookup = len(self._siblings), 0
        self._siblings.append(None)

    def fingerprint(self) -> list[int]:
        """Return what `agree` compares: the first lookup or 0, the siblings, and the position."""
        return [self._first_lookup, len(self._siblings), self._position]

    def agree(self, fingerprints: Sequence[Sequence[int]], group: Group) -> int:
        """Check all ranks' fingerprints before a lookup, and return its number within `group`.

        Raises:
            ValueError: If the ranks mean different tables.
        """
        _recent.clear()
        firsts, siblings, positions = (set(numbers) for numbers in zip(*fingerprints, strict=True))
        if len(firsts) > 1 or (firsts == {0} and len(siblings) == 1 and len(positions) > 1):
            raise ValueError(
                f"the ranks are calling different sharded tables of shape {self._shape}; all must "
                "make their tables in the same order, and call them in the same order"
            )
        key = group or dist.group.WORLD
        number = _lookups[key] = _lookups.get(key, 0) + 1
        self._first_lookup = self._first_lookup or number
        return number
