"""Lets the ranks check that they are looking up the same sharded tables.

At its first lookup, a table gets a number that is the same on all ranks. Until then, it is known by
its shape, by the lookups that came before its creation, and by its position among the tables that
the same lines of the program have created since. So a rank may create a table of its own elsewhere.
If the ranks have come by different lines, the position counts among all new tables of the shape.
Positions can be compared only among equally many tables, so different numbers are an error.
"""

import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rowsparse.arrays.types import Shape
from rowsparse.torch.ranks.callers import callers
from rowsparse.torch.ranks.collectives import Group


class _History:
    """The number of a group's lookups, and the tables that were created since the last one."""

    def __init__(self) -> None:
        self.lookups = 0
        self.recent: dict[object, list[None]] = {}


_histories: WeakKeyDictionary[object, _History] = WeakKeyDictionary()


def _history_of(group: Group) -> _History:
    key = group or dist.group.WORLD
    if not isinstance(key, dist.ProcessGroup):  # A table may be unpickled before there is a group.
        return _History()
    return _histories.get(key) or _histories.setdefault(key, _History())


class TableIdentity:
    """Tells one sharded table from the others of its shape."""

    def __init__(self, shape: Shape, group: Group):
        history = _history_of(group)
        self.lines = _checksum([(x.f_code.co_name, x.f_lineno) for x in callers()])
        self._lookups_before = history.lookups
        self._siblings = [history.recent.setdefault(x, []) for x in ((shape, self.lines), shape)]
        self._positions = [len(x) for x in self._siblings]
        for siblings in self._siblings:
            siblings.append(None)
        self.first_lookup: tuple[int, int] | None = None  # its number, and the table's place in it

    def position(self, among_all: bool) -> tuple[int, int, int]:
        """Return when the table was created, its position among its siblings, and their number."""
        return self._lookups_before, self._positions[among_all], len(self._siblings[among_all])


def _checksum(values: object) -> int:
    return zlib.crc32(repr(values).encode())


def fingerprint(tables: Sequence[TableIdentity]) -> list[int]:
    """Return checksums of the tables' first lookups, and of new tables' lines and positions."""
    first = _checksum([x.first_lookup for x in tables])
    if not (new := [x for x in tables if not x.first_lookup]):
        return [first, 0, 0, 0]
    positions = ([x.position(among_all) for x in new] for among_all in (False, True))
    return [first, _checksum([x.lines for x in new]), *map(_checksum, positions)]


def agree(
    tables: Sequence[TableIdentity], fingerprints: Sequence[Sequence[int]], group: Group
) -> int:
    """Check all ranks' fingerprints before a lookup, and return its number within `group`.

    Raises:
        ValueError: If the ranks may mean different tables.
    """
    history = _history_of(group)
    history.lookups += 1
    history.recent.clear()
    firsts, lines, by_lines, overall = (len(set(x)) for x in zip(*fingerprints, strict=True))
    if firsts > 1 or (by_lines if lines == 1 else overall) > 1:
        raise ValueError(
            "the ranks may be calling different sharded tables of one shape; all must make equally "
            "many of them in the same order, and call them in the same order"
        )
    for place, table in enumerate(tables):
        table.first_lookup = table.first_lookup or (history.lookups, place)
    return history.lookups
