"""Turns the embedding modules of an existing model into ours, in place, and back."""

from collections import Counter
from functools import cache
from itertools import chain
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn

from rowsparse.torch import internals
from rowsparse.torch.interop.accumulation import GradientAccumulator
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag, FixedTable
from rowsparse.torch.nn.table_module import TableModule, VersionedModule
from rowsparse.torch.table import hook
from rowsparse.torch.table.store import flush, own_store, store_of
from rowsparse.torch.warning import warn

M = TypeVar("M", bound=nn.Module)

_OUR_CLASSES: dict[type[nn.Module], type[TableModule]] = {
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
}


@cache
def _converted_class(kind: type) -> type[TableModule]:
    """Return our class for one of PyTorch's, or for a user's subclass one that inherits both."""
    if kind in _OUR_CLASSES:
        return _OUR_CLASSES[kind]

    # A pickle cannot import the new class by name, so it names the user's and has it made again.
    def reduce(self: TableModule, protocol: SupportsIndex) -> tuple[object, ...]:
        return blank_module, (kind,), self.__getstate__()

    ours = Embedding if issubclass(kind, nn.Embedding) else EmbeddingBag
    return type(kind.__name__, (kind, ours), {"__reduce_ex__": reduce})


def blank_module(kind: type) -> TableModule:
    """Return an instance of the converted class of `kind` with no state, for a pickle to fill.

    Saved models name this function, so it has to stay here.
    """
    return object.__new__(_converted_class(kind))


def convert(model: M) -> M:
    """Turn a model's `nn.Embedding` and `nn.EmbeddingBag` modules into ours, in place.

    The modules stay the same objects, so their parameters, ties and hooks are kept. Those with a
    `forward` of their own, or with a computed weight such as a parametrized one, are left alone
    with a warning. `revert` undoes the conversion.

    Args:
        model: The module to convert, with all its submodules. It may itself be a table.

    Returns:
        The same `model`.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 4), torch.nn.Linear(4, 1))
        >>> isinstance(rst.convert(model)[0], rst.Embedding)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    addresses = Counter(map(_storage_address, chain(model.parameters(), model.buffers())))
    others = (m for m in model.modules() if not isinstance(m, tuple(_OUR_CLASSES)))
    tied, left_alone = {p for m in others for p in m.parameters(recurse=False)}, []
    for name, module in model.named_modules():
        forward = getattr(module.forward, "__func__", None)
        plain = any(isinstance(module, kind) and forward is kind.forward for kind in _OUR_CLASSES)
        if plain and (weight := internals.own_weight(module)) is not None:
            is_new = store_of(weight) is None
            original: type = type(module)
            module.__class__ = _converted_class(original)
            assert isinstance(module, FixedTable)
            # PyTorch's `DistributedDataParallel` expects the layout that `sparse` names.
            module._was_sparse, module.sparse = module.sparse, weight not in tied
            module._register()
            # A weight that was not initialized in place comes from `from_pretrained`.
            pretrained = is_new and not internals.was_written(weight)
            if pretrained and addresses[_storage_address(weight)] == 1 and store_of(weight):
                own_store(weight).built_from_unknown(weight)
        elif isinstance(module, tuple(_OUR_CLASSES)) and not isinstance(module, TableModule):
            cause = "a computed weight" if plain else "a forward of its own"
            left_alone.append(f"{name or 'the model'} ({type(module).__name__} has {cause})")
    if left_alone:
        warn(
            f"convert left these tables as they are: {', '.join(left_alone)}. To give one sparse "
            "gradients, keep a plain table inside a module that does the rest"
        )
    return model


def revert(model: M) -> M:
    """Turn our tables back into PyTorch's own, in place, for serving or quantization.

    Every row is brought up to date, and `sparse` is as it was before `convert`. The modules and
    their parameters stay the same objects. An `EmbeddingCollection` keeps its call and the keys of
    its `state_dict`, and each of its stacked tables gets a new parameter.

    Args:
        model: The module to revert, with all its submodules. It may itself be a table.

    Returns:
        The same `model`.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`, or has a table for which PyTorch has no
            class, such as a sharded or dynamic one, or your own subclass of ours. Nothing has
            changed by then.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.convert(torch.nn.Embedding(100, 4))
        >>> type(rst.revert(table)) is torch.nn.Embedding, table.sparse
        (True, False)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    ours = [m for m in model.modules() if isinstance(m, VersionedModule)]
    collections: list[Any] = [m for m in ours if "_revert" in vars(type(m))]
    stacked = {table for m in collections for table in m._stacked.values()}
    for module in ours:
        if module not in collections and module not in stacked:
            _original_class(type(module))
    for module in collections:
        module._revert()
    for module in [m for m in model.modules() if isinstance(m, TableModule)]:
        if (weight := internals.own_weight(module)) is not None:
            flush(weight)
            vars(weight).pop(hook.ATTRIBUTE, None)
            internals.remove_hooks_after_accumulation(weight, GradientAccumulator)
        vars(module).pop("_description", None)
        module.__class__ = _original_class(type(module))
        module.sparse = vars(module).pop("_was_sparse", False)
    return model


def _original_class(kind: type) -> type:
    """Return the class that `revert` gives a table of class `kind`, or raise if there is none."""
    for base in kind.__bases__:
        is_plain = issubclass(base, tuple(_OUR_CLASSES)) and not issubclass(base, TableModule)
        if is_plain and _converted_class(base) is kind:
            return base
    raise TypeError(f"PyTorch has no class to revert a {kind.__name__} to")


@internals.without_subclass_hooks
def _storage_address(x: torch.Tensor) -> int | None:
    """Return where the memory of a plain dense tensor starts, or None for any other tensor."""
    plain = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided
    return x.untyped_storage().data_ptr() if plain else None
