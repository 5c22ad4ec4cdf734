"""Lets the ranks check that they are looking up the same sharded tables.

At its first lookup, a table gets a number that is the same on all ranks. Until then, only the order
of creation tells it from other tables of its shape. If the ranks have created equally many of
those, they must all call the one at the same position. If one rank has created more, such as a copy
of its own, positions cannot be compared and that check is skipped.
"""

import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rowsparse.arrays.types import Shape
from rowsparse.torch.ranks.collectives import Group

# For each shape, an entry for each table that was built, copied or unpickled since the last lookup.
_recent: dict[Shape, list[None]] = {}
_lookups: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # how many each group has made


class TableIdentity:
    """Tells one sharded table from the others of its shape."""

    def __init__(self, shape: Shape):
        self.siblings = _recent.setdefault(shape, [])
        self.position = len(self.siblings)
        self.siblings.append(None)
        self.first_lookup: tuple[int, int] | None = None  # its number, and the table's place in it


def fingerprint(tables: Sequence[TableIdentity]) -> list[int]:
    """Return checksums of the tables' first lookups, and of new tables' counts and positions."""
    new = [x for x in tables if not x.first_lookup]
    lists = (
        [x.first_lookup for x in tables],
        [len(x.siblings) for x in new],
        [x.position for x in new],
    )
    return [zlib.crc32(repr(x).encode()) for x in lists]


def agree(
    tables: Sequence[TableIdentity], fingerprints: Sequence[Sequence[int]], group: Group
) -> int:
    """Check all ranks' fingerprints before a lookup, and return its number within `group`.

    Raises:
        ValueError: If the ranks mean different tables.
    """
    _recent.clear()
    firsts, siblings, positions = (set(numbers) for numbers in zip(*fingerprints, strict=True))
    if len(firsts) > 1 or (len(siblings) == 1 and len(positions) > 1):
        raise ValueError(
            "the ranks are calling different sharded tables of one shape; all must make their "
            "tables in the same order, and call them in the same order"
        )
    key = group or dist.group.WORLD
    number = _lookups[key] = _lookups.get(key, 0) + 1
    for place, table in enumerate(tables):
        table.first_lookup = table.first_lookup or (number, place)
    return number
