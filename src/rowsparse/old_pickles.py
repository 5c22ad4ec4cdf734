"""Keeps the pickles of earlier releases loading, although the code that they name has moved.

A pickle names each class and function by its module, and each private attribute by its name. So
whatever a released pickle names must either stay where it is, or be listed here. The files in
tests/releases/ hold such pickles, and their tests fail if an entry is missing.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module that no longer exists: where its pickled names are today, and those names.
# "Old=New" is for a name that has changed as well.
_MOVED = {
    "rowsparse.kernels.cpu_lookup": (__name__, "StackedTable=Fields"),
    "rowsparse.torch.nn.collection_layout": (__name__, "Place=Fields"),
    "rowsparse.torch.nn.dynamic_rows": (__name__, "DynamicRows"),
    "rowsparse.torch.nn.dynamic_state": (__name__, "save=hook load=hook"),
    "rowsparse.torch.nn.stack": (__name__, "Stack StackedLookup=Attributes"),
    "rowsparse.optim.optimizers": ("rowsparse.optim", "SGD Adagrad RowwiseAdagrad Adam AdamW Ftrl"),
    "rowsparse.tensors": ("", ""),  # the package of the next one
    "rowsparse.tensors.sparse": (
        "rowsparse.torch.interop.sparse",
        "TensorRows TensorCSR TensorTransposed",
    ),
    "rowsparse.torch.conversion": ("rowsparse.torch.nn.conversion", "blank_module convert"),
    "rowsparse.torch.distributed.identity": (__name__, "TableIdentity=Attributes"),
    "rowsparse.torch.modules": ("rowsparse.torch.nn.embedding", "Embedding EmbeddingBag"),
    "rowsparse.torch.optim.optimizers": (
        "rowsparse.torch.optim",
        "SGD Adagrad RowwiseAdagrad Adam AdamW SparseAdam",
    ),
}
# The old modules whose classes are public.
_PUBLIC = (
    "rowsparse.optim.optimizers",
    "rowsparse.torch.modules",
    "rowsparse.torch.optim.optimizers",
)
# For each name that changed within its module, that module and the new name.
_RENAMED = {"_Kernel": ("rowsparse.transforms.update", "_UpdateKernel")}


# What stands in for the private objects that 0.2.0 has pickled. Modules upgrade their own state.


class Fields(tuple[Any, ...]):
    """Stands in for a named tuple."""

    def __new__(cls, *fields: Any) -> "Fields":
        return super().__new__(cls, fields)


class Attributes:
    """Stands in for an object that is only read."""


class DynamicRows:
    """Stands in for the keys of a dynamic table, which were pickled as a dict of arrays."""

    from_arrays = dict


class Stack:
    """Stands in for a subclass of `Embedding` that added nothing to its state but `sections`."""

    def __new__(cls) -> Any:
        return object.__new__(importlib.import_module("rowsparse.torch").Embedding)


def hook(*args: object) -> None:
    """Stand in for a hook on a module's `state_dict`, which the upgrade then removes."""


def _look_up(module: str, names: list[str], name: str) -> Any:
    today = {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in names}
    if name not in today:  # tools that scan all modules must not make us import PyTorch
        raise AttributeError(name)
    found = getattr(importlib.import_module(module), today[name])
    allow_old_names()
    return found


def allow_old_names() -> None:
    """Let `torch.load(weights_only=True)` accept the old names of the public classes that moved.

    PyTorch's allowlist knows a class by its present module, so a user's entry for `rst.Embedding`
    does not cover an old pickle. This imports nothing: it covers the classes that are loaded, if
    PyTorch is. Functions are never allowed, since a pickle could call them with any arguments.
    """
    if (serialization := sys.modules.get("torch.serialization")) is None:
        return
    for old in _PUBLIC:
        new, names = _MOVED[old]
        for name in names.split():
            if isinstance(cls := getattr(sys.modules.get(new), name, None), type):
                serialization.add_safe_globals([(cls, f"{old}.{name}")])


def install() -> None:
    """Make the old names importable. What they stand for is imported only when a pickle asks."""
    for old, (new, names) in _MOVED.items():
        sys.modules[old] = stand_in = ModuleType(old)
        stand_in.__spec__ = ModuleSpec(old, loader=None)
        vars(stand_in)["__getattr__"] = partial(_look_up, new, names.split())
    for old, (module, new) in _RENAMED.items():
        setattr(sys.modules[module], old, getattr(sys.modules[module], new))
