"""Names sharded tables and their lookups, so that ranks can check that they mean the same one.

Tables of one shape differ only in when they were built, so their names count that.
"""

from collections import Counter
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rowsparse.arrays.types import Shape
from rowsparse.torch.shards import Group


class TableName:
    """The name of a sharded table. Each deep copy of the table gets another."""

    def __init__(self, text: str):
        self.text, self._copies = text, 0

    def __deepcopy__(self, memo: object) -> "TableName":
        self._copies += 1  # Copies are counted apart, since one rank alone may copy a model.
        return TableName(f"copy {self._copies} of {self.text}")


class Names:
    """The source of names for the tables and lookups of one process group."""

    def __init__(self) -> None:
        self._lookups = 0
        self._tables: Counter[Shape] = Counter()  # those that were built since the last lookup

    def next_table(self, shape: Shape) -> TableName:
        """Return the name of a table that is being built."""
        self._tables[shape] += 1
        when = f" built after lookup {self._lookups}" if self._lookups else ""
        return TableName(f"table {self._tables[shape]} of shape {shape}{when}")

    def next_lookup(self) -> str:
        """Return the name of a lookup that all ranks have agreed on.

        Tables are counted afresh from here, so one that a single rank has built does no harm later.
        """
        self._tables.clear()
        self._lookups += 1
        return f"lookup {self._lookups}"


_names: WeakKeyDictionary[object, Names] = WeakKeyDictionary()


def names_of(group: Group) -> Names:
    """Return the source of names for `group`."""
    return _names.setdefault(group or dist.group.WORLD, Names())
