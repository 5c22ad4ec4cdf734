"""Tells a collection, in a few microseconds, whether its tables are as at its last call."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

from torch import nn

from rowsparse.torch import internals

_watched_in = itemgetter("_lookup_description", *internals.CALL_HOOKS)
_FORWARD = repeat("forward")


def needs_its_call(table: nn.Module) -> bool:
    """Return whether calling a table does more than a lookup, by a hook or a replaced `forward`.

    Our own hooks do not count. They are those of `profile`, which times the collection as a whole.
    """
    modules = [getattr(hook, "__module__", None) or "" for hook in internals.call_hooks(table)]
    is_hooked = any([name != "rowsparse.torch.profiling" for name in modules])
    return is_hooked or "forward" in table.__dict__


class Members:
    """The arguments of a collection's lookup, and what those were worked out from.

    Attributes:
        description: The description of all tables.
        sources: The modules that hold the parameters.
    """

    def __init__(
        self,
        children: Mapping[str, Any],
        tables: list[Any],
        description: str,
        sources: Sequence[Any],
    ):
        self.description, self.sources = description, sources
        self._children, self._tables = dict(children), tables
        self._types, self._attributes = [*map(type, tables)], [*map(vars, tables)]
        self._watched = [*map(_watched_in, self._attributes)]
        self._hooks = [hooks for _, *each in self._watched for hooks in each]

    def are_unchanged(self, children: Mapping[str, Any]) -> bool:
        """Return whether no table has been replaced, or has another class, option or any hook."""
        attributes = self._attributes
        return (  # Every loop here runs in C.
            children == self._children
            and [*map(type, self._tables)] == self._types
            and [*map(_watched_in, attributes)] == self._watched
            and not any(self._hooks)
            and not any(map(contains, attributes, _FORWARD))
        )
