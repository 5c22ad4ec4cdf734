"""The weight of a dynamic table, whose copies and pickles have rows and keys of one moment.

A pickler reaches a module and its weight at different times, in either order, and `torch.save`
reads a tensor's values later still. Another thread may evict keys in between. So the weight copies
its rows and their keys together, and a module that is restored takes the keys from its weight.
"""

from collections import OrderedDict
from typing import Any, SupportsIndex
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.modules.dynamic_state_dict import saved_keys
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.memory import copy_of, folder_of
from rowsparse.torch.table.share import ShardParameter
from rowsparse.torch.table.store import Store, store_of

KEYS = "_rowsparse_keys"  # the attribute in which a copy of a weight has its keys

_in_use: WeakKeyDictionary[KeyIndex, WeakValueDictionary[str, torch.Tensor]] = WeakKeyDictionary()


def pickled_keys(index: KeyIndex) -> dict[str, torch.Tensor]:
    """Return `saved_keys(index)`, with the tensors of an earlier result where those are equal.

    A pickle then holds the keys only once, although both the module and its weight have them.
    """
    saved, earlier = saved_keys(index), _in_use.setdefault(index, WeakValueDictionary())
    for name, x in saved.items():
        if (old := earlier.get(name)) is not None and old.equal(x):
            saved[name] = old
    earlier.update(saved)
    return saved


class DynamicWeight(nn.Parameter):
    """A parameter whose copies are plain parameters that carry the keys of their rows."""

    grad, shows_gradient = hook.GRADIENT, True

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = self._snapshot(may_share=False)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        copied = self._snapshot(may_share=True)
        vars(copied).update({**vars(self), **vars(copied)})
        return copied.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    @internals.without_subclass_hooks
    def _snapshot(self, may_share: bool) -> nn.Parameter:
        """Return a copy. With `may_share`, rows in shared memory stay there for other processes."""
        store = store_of(self) or Store()
        with store.lock:
            store.flush()
            shares = may_share and self.is_cpu and self.untyped_storage().is_shared()
            rows = self.detach() if shares else copy_of(self, folder_of(self))
            copied = nn.Parameter(rows, self.requires_grad)
            vars(copied)[hook.ATTRIBUTE] = OrderedDict()  # which is how a store is pickled
            if isinstance(store.index, KeyIndex):
                vars(copied)[KEYS] = pickled_keys(store.index)
        return copied


class DynamicShard(DynamicWeight, ShardParameter):
    """The weight of one rank's share of a dynamic table."""

    grad = ShardParameter.grad


_CLASSES: dict[type, type[DynamicWeight]] = {
    nn.Parameter: DynamicWeight,
    ShardParameter: DynamicShard,
}


def make_dynamic(weight: torch.Tensor, store: Store) -> None:
    """Make `weight` a `DynamicWeight`, unless it has a class of the user's."""
    if kind := _CLASSES.get(getattr(weight, "unwatched_class", type(weight))):
        store.flush()
        store.keep_watching(weight, False)
        weight.__class__ = kind
