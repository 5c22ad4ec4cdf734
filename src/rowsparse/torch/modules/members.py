"""Tells a collection, in about a microsecond, whether its tables are as at its last call."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from rowsparse.torch import internals

# The attributes that decide what a call of a table does, apart from its options.
CALL_ATTRIBUTES = frozenset(["__class__", "forward", *internals.CALL_HOOKS])


def needs_its_call(table: nn.Module) -> bool:
    """Return whether calling a table does more than a lookup, by a hook or a replaced `forward`.

    Our own hooks do not count. They are those of `profile`, which times the collection as a whole.
    """
    modules = [getattr(hook, "__module__", None) or "" for hook in internals.call_hooks(table)]
    is_hooked = any([name != "rowsparse.torch.profiling" for name in modules])
    return is_hooked or "forward" in table.__dict__


def may_change_ids(table: nn.Module) -> bool:
    """Return whether a table may look up other ids than those that it is called with."""
    pre_hooks = [getattr(table, name) for name in internals.CALL_HOOKS if "forward_pre" in name]
    return needs_its_call(table) and (any(pre_hooks) or "forward" in table.__dict__)


class Members:
    """The arguments of a collection's lookup, and what those were worked out from.

    Attributes:
        description: The description of all tables.
        sources: The modules that hold the parameters.
    """

    epoch = object()  # a new one whenever any table gets another option or one of `CALL_ATTRIBUTES`

    def __init__(
        self,
        epoch: object,
        children: Mapping[str, Any],
        tables: list[Any],
        description: str,
        sources: Sequence[Any],
    ):
        """`epoch` is the one from before the description was worked out."""
        self.description, self.sources = description, sources
        self._epoch, self._children = epoch, dict(children)
        self._hooks = [getattr(x, name) for x in tables for name in internals.CALL_HOOKS]

    def are_unchanged(self, children: Mapping[str, Any]) -> bool:
        """Return whether no table has been replaced, or has another class, option or any hook."""
        return self._epoch is Members.epoch and children == self._children and not any(self._hooks)
