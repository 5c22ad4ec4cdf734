"""The weight of a dynamic table, whose copies and pickles have rows and keys of one moment.

A pickler reaches a module and its weight at different times, in either order, and `torch.save`
reads a tensor's values later still. Another thread may evict keys in between. So the weight copies
its rows and their keys together, and a module that is restored takes the keys from its weight.
"""

from collections import OrderedDict
from functools import cache
from typing import Any, NoReturn, SupportsIndex
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rowsparse.engine import tree
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.modules import dynamic_uses
from rowsparse.torch.modules.dynamic_state_dict import saved_keys
from rowsparse.torch.table.index import KeyIndex
from rowsparse.torch.table.memory import copy_of, folder_of
from rowsparse.torch.table.share import ShardParameter
from rowsparse.torch.table.store import Store, store_of

KEYS = "_rowsparse_keys"  # the attribute in which a copy of a weight has its keys

_LAYERS_WITH_ROWS = nn.Linear, nn.Embedding, nn.EmbeddingBag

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

    grad, _grad, shows_gradient = hook.GRADIENT, hook.GRADIENT, True

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(nn.Parameter(dynamic_uses.plain(self.detach()), self.requires_grad))

    def set_(self, *_: Any, **__: Any) -> NoReturn:  # which PyTorch keeps from the hook
        raise ValueError(dynamic_uses.NO_RESHAPING)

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
    """Guard the uses of `weight`, and make it a `DynamicWeight` unless its class is the user's."""
    if kind := _CLASSES.get(getattr(weight, "unwatched_class", type(weight))):
        store.flush()
        store.keep_watching(weight, False)
        weight.__class__ = kind
    store.rules["keys"] = dynamic_uses.rule
    store.watch_uses(weight)
    _register_global_hooks()


@cache
def _register_global_hooks() -> None:
    internals.before_other_optimizers(_refuse_foreign_state)
    register_module_parameter_registration_hook(_refuse_tie)


def _refuse_tie(module: nn.Module, name: str, p: nn.Parameter | None) -> None:
    """Raise if a layer that would take row numbers for keys is given a dynamic table's weight."""
    if isinstance(p, DynamicWeight) and isinstance(module, _LAYERS_WITH_ROWS):
        raise ValueError(
            f"the weight of a dynamic table cannot be tied to a {type(module).__name__}, since its "
            "rows are not in the order of their keys; call the table to get the rows of keys, or "
            "use SampledSoftmaxLoss for an output layer"
        )


def _refuse_foreign_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Raise before the step of an optimizer whose state would not follow a dynamic table's keys."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            if issubclass(type(p), hook.Watched):
                _check_state(optimizer, p)


@uncompiled
@internals.without_subclass_hooks
def _check_state(optimizer: Any, p: torch.Tensor) -> None:
    if not (store := store_of(p)) or not store.index or not p.requires_grad:
        return
    state = optimizer.state.get(p)
    if any(x is optimizer or (state and x._row_state(p)[0] is state) for x in store.followers):
        return  # It is ours, or wraps one of ours.
    has_rows = any(getattr(x, "ndim", 0) for x in tree.flatten(state)[0])
    if has_rows or isinstance(optimizer, torch.optim.LBFGS):  # which keeps all state in one vector
        raise ValueError(
            f"this {type(optimizer).__name__} keeps state for the rows of a dynamic table, which "
            "would not follow them as the table grows and evicts keys; train the table with an "
            "optimizer of rowsparse.torch.optim"
        )
