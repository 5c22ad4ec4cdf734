"""Turns the embedding modules of an existing model into ours, in place, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import nn

from rowsparse.exports import exported_from, named_in_pickles
from rowsparse.torch import internals
from rowsparse.torch.autograd.accumulation import GradientAccumulator, accumulator_of_table
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.diagnosis.warning import warn
from rowsparse.torch.modules.embedding import Embedding, EmbeddingBag
from rowsparse.torch.modules.moving import move_to_folder
from rowsparse.torch.modules.table_module import (
    Folder,
    TableModule,
    VersionedModule,
    check_model,
    checked_folder,
)
from rowsparse.torch.optim.conversion import convert_optimizer
from rowsparse.torch.table.memory import folder_of, use_huge_pages
from rowsparse.torch.table.store import store_for, store_of, stores_of

M = TypeVar("M", bound=nn.Module)
C = TypeVar("C", bound=nn.Module | nn.Parameter | torch.optim.Optimizer)

_TORCH_CLASSES = nn.Embedding, nn.EmbeddingBag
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


@named_in_pickles
def blank_module(kind: type) -> TableModule:
    """Return an instance of the converted class of `kind` with no state, for a pickle to fill."""
    return object.__new__(_converted_class(kind))


@exported_from("rowsparse.torch")
def convert(model: C, *, folder: Folder = None) -> C:
    """Give a model's tables or one parameter sparse gradients, or make an optimizer ours.

    In a model, `nn.Embedding` and `nn.EmbeddingBag` modules become ours in place, so their
    parameters, ties and hooks are kept. A subclass with a `forward` of its own keeps its class,
    and its weight is treated as a bare parameter. A module with a computed weight, such as a
    parametrized one, is left alone with a warning. `revert` undoes all that.

    A parameter becomes a table along its first dimension. Under an optimizer of
    `rowsparse.torch.optim`, `p[ids]`, `F.embedding`, `F.embedding_bag` and `index_select` then give
    it a sparse gradient.

    An optimizer of `torch.optim` becomes ours of the same name, and keeps its groups, state, hooks
    and schedulers. Convert the model first.

    Args:
        model: A module, which may itself be a table; a parameter; or an optimizer.
        folder: A folder into whose files the tables move, a piece at a time, as if they had been
            built with `folder`. Their state in an optimizer of `rowsparse.torch.optim` follows
            them. A module on the meta device gets its file when it gets its rows. A bare parameter
            leaves its file if it is given new memory, so cast and load it first.

    Returns:
        The same object.

    Raises:
        TypeError: If `model` is none of those, or an optimizer that we have no class for, or an
            optimizer with a `folder`.
        ValueError: If a parameter has no dimensions, or an optimizer has an option that ours lacks.
            With `folder`, also if a table is on a GPU, is a bare parameter on the meta device, or
            shares only part of its memory with another tensor of the model.
        OSError: If the folder lacks the room. No table has moved, unless only state did not fit.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 4), torch.nn.Linear(4, 1))
        >>> isinstance(rst.convert(model)[0], rst.Embedding)
        True
        >>> type(rst.convert(torch.optim.Adam(model.parameters()))) is rst.optim.Adam
        True
    """
    path = checked_folder(folder)
    if isinstance(model, torch.optim.Optimizer):
        if path:
            raise TypeError("an optimizer's state follows its tables; convert those with folder")
        convert_optimizer(model)
    elif isinstance(model, nn.Parameter):
        _check_parameter(model)
        if path:
            _move_tables({model: "the parameter"}, [], path)
        _convert_parameter(model)
    elif isinstance(model, nn.Module):
        if path:
            _move_modules(model, path)
            _remember_folder(model, path)
        _convert_modules(model)
    else:
        raise TypeError(
            f"model must be a torch.nn.Module, Parameter or Optimizer, not {type(model).__name__}"
        )
    return model


def _move_tables(tables: dict[torch.Tensor, str], others: list[torch.Tensor], folder: str) -> None:
    for p, title in tables.items():
        if p.is_meta:
            raise ValueError(
                f"{title} is a bare parameter on the meta device, and so cannot remember a folder; "
                "call to_empty(device='cpu') first, whose tensors take no memory until written"
            )
    move_to_folder(tables, others, folder)


def _move_modules(model: nn.Module, folder: str) -> None:
    """Move the rows of what are or will become the tables of a model."""
    tables = {p for p in model.parameters() if store_of(p)}
    later = set()  # the meta weights of modules that will see to it themselves
    for module in model.modules():
        is_table = isinstance(module, (*_TORCH_CLASSES, TableModule))
        if is_table and (weight := internals.own_weight(module)) is not None:
            if weight.is_meta and _is_or_becomes_ours(module):
                later.add(weight)
            elif weight.is_floating_point():
                tables.add(weight)
    titles = {
        p: f"table {name!r}" if name else "the table"
        for p, name in parameter_names(model).items()
        if p in tables and p not in later
    }
    _move_tables(titles, [*model.parameters(), *model.buffers()], folder)


def _remember_folder(model: nn.Module, folder: str) -> None:
    """Have our modules keep their rows in the folder when they are cast, loaded or sharded."""
    for module in model.modules():
        if _is_or_becomes_ours(module):
            vars(module)["_folder"] = folder
        if isinstance(module, VersionedModule):
            for table in vars(module).get("_stacked", {}).values():
                table._folder = folder


def _is_or_becomes_ours(module: nn.Module) -> bool:
    """Return whether a module has a weight of its own, and after `convert` has a class of ours."""
    is_plain = isinstance(module, _TORCH_CLASSES) and _has_torchs_forward(module)
    is_table = is_plain or isinstance(module, TableModule)
    return is_table and internals.own_weight(module) is not None


def _has_torchs_forward(module: nn.Module) -> bool:
    return any(getattr(module.forward, "__func__", None) is kind.forward for kind in _OUR_CLASSES)


def _check_parameter(p: nn.Parameter) -> None:
    if not p.ndim:
        raise ValueError("a table needs at least one dimension, but the parameter has none")
    if p.layout is not torch.strided or not p.is_floating_point():
        raise TypeError(f"a table must be dense and floating-point, not {p.layout} {p.dtype}")


def _convert_parameter(p: nn.Parameter) -> None:
    if store_of(p) is None and (store := store_for(p)):
        store.is_indexed_only = True
        accumulator_of_table(p)
        use_huge_pages(p)
        store.watch_uses(p)


def _convert_modules(model: nn.Module) -> None:
    others = (m for m in model.modules() if not isinstance(m, _TORCH_CLASSES))
    tied, left_alone = {p for m in others for p in m.parameters(recurse=False)}, []
    for name, module in model.named_modules():
        if not isinstance(module, _TORCH_CLASSES) or isinstance(module, TableModule):
            continue
        if (weight := internals.own_weight(module)) is None:
            left_alone.append(f"{name or 'the model'} ({type(module).__name__})")
            continue
        if _has_torchs_forward(module):
            _change_class(module, sparse=weight not in tied)
        elif weight.is_meta:
            warn(
                f"convert left {name or 'the model'} ({type(module).__name__}) as it is, since it "
                "has its own forward and is on the meta device. Convert it again once it has "
                "memory, unless shard or serve is to give it that"
            )
        elif weight.is_floating_point():
            _check_parameter(weight)
            _convert_parameter(weight)
    for p, name in parameter_names(model).items():
        if name and (store := store_of(p)):
            store.reporter.name = name
    has_modules = any(isinstance(m, (*_TORCH_CLASSES, TableModule)) for m in model.modules())
    if left_alone:
        warn(
            f"convert left these tables as they are, since they have a computed weight: "
            f"{', '.join(left_alone)}. To give one sparse gradients, look its rows up first and "
            "compute on those"
        )
    elif not (has_modules or stores_of(model.parameters())):
        warn(
            f"convert found no nn.Embedding or nn.EmbeddingBag in this {type(model).__name__}. "
            "If a table is a bare parameter, pass that to convert"
        )


def _change_class(module: Any, sparse: bool) -> None:
    kind: type = type(module)
    module.__class__ = _converted_class(kind)
    # PyTorch's `DistributedDataParallel` expects the layout that `sparse` names.
    module._was_sparse, module.sparse = module.sparse, sparse
    module._register()


@contextmanager
def as_table_module(module: nn.Module) -> Iterator[None]:
    """Put our class below a converted subclass that has its own `forward`, unless the block raises.

    Its `super().forward` is then our lookup. One on the meta device counts as converted. Any other
    module is left as it is.
    """
    is_subclass = isinstance(module, _TORCH_CLASSES) and not isinstance(module, TableModule)
    weight = internals.own_weight(module) if is_subclass else None
    if weight is None or not ((store := store_of(weight)) or weight.is_meta):
        yield
        return
    kind, attributes = type(module), dict(vars(module))
    was_indexed_only = bool(store and store.is_indexed_only)
    try:
        if store and (folder := folder_of(weight)):
            vars(module)["_folder"] = folder
        _change_class(module, sparse=True)
        yield
    except BaseException:
        if "_placement" not in vars(module):  # Otherwise it has been sharded before an interrupt.
            module.__class__, module.__dict__ = kind, attributes
            if store:
                store.is_indexed_only = was_indexed_only
        raise


def parameter_names(model: nn.Module) -> dict[torch.Tensor, str]:
    """Return what messages call each parameter. A stack has the names of the tables in it."""
    names: dict[torch.Tensor, str] = {}
    for prefix, module in model.named_modules():
        stacked: dict[torch.Tensor, list[str]] = {}
        members = vars(module).get("_stacked", {}) if isinstance(module, VersionedModule) else {}
        for name, table in members.items():
            full_name = f"{prefix}.{name}".lstrip(".")
            stacked.setdefault(table._stack_module.weight, []).append(full_name)
        names |= {p: ", ".join(tables) for p, tables in stacked.items()}
    for name, p in model.named_parameters():
        names.setdefault(p, "" if name == "weight" else name)
    return names


@exported_from("rowsparse.torch")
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
    check_model(model)
    ours = [m for m in model.modules() if isinstance(m, VersionedModule)]
    collections: list[Any] = [m for m in ours if "_revert" in vars(type(m))]
    stacked = {table for m in collections for table in m._stacked.values()}
    for module in ours:
        if module not in collections and module not in stacked:
            _original_class(type(module))
            if "_placement" in vars(module):
                raise TypeError("PyTorch has no class to revert a sharded table to")
    for module in collections:
        module._revert()
    for p in model.parameters():
        if store := store_of(p):
            store.flush()
            store.keep_watching(p, False)
            store.note_accumulator(None)
            internals.remove_hooks_after_accumulation(p, GradientAccumulator)
        vars(p).pop(hook.ATTRIBUTE, None)
    for module in [m for m in model.modules() if isinstance(m, TableModule)]:
        vars(module).pop("_lookup_description", None)
        vars(module).pop("_folder", None)
        module.__class__ = _original_class(type(module))
        module.sparse = vars(module).pop("_was_sparse", False)
    return model


def _original_class(kind: type) -> type:
    """Return the class that `revert` gives a table of class `kind`, or raise if there is none."""
    for base in kind.__bases__:
        is_plain = issubclass(base, _TORCH_CLASSES) and not issubclass(base, TableModule)
        if is_plain and _converted_class(base) is kind:
            return base
    raise TypeError(f"PyTorch has no class to revert a {kind.__name__} to")
