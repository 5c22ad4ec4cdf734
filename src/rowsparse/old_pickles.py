"""Keeps the pickles of earlier releases loading, although the code that they name has moved.

A pickle names each class and function by its module, and each private attribute by its name. So
whatever a released pickle names must either stay where it is, or be listed here. The files in
tests/releases/ hold such pickles, and their tests fail if an entry is missing.
"""

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_RST, _OPTIM = "rowsparse.torch", "rowsparse.torch.optim"
_DISTRIBUTED, _PRIVATE = "rowsparse.torch.distributed", "rowsparse.exports"
_FIRST_OPTIMIZERS = "SGD Adagrad RowwiseAdagrad Adam AdamW"

# For each module that a release's pickles name and that no longer has those names: the modules that
# have them today. "Old=New" is for a name that has changed as well.
_MOVED: dict[str, dict[str, str]] = {
    "rowsparse.kernels.cpu_lookup": {__name__: "StackedTable=Fields"},
    "rowsparse.ops.extremes": {"rowsparse": "logsumexp softmax log_softmax"},
    "rowsparse.optim.optimizers": {"rowsparse.optim": f"{_FIRST_OPTIMIZERS} Ftrl"},
    "rowsparse.tensors": {},
    "rowsparse.tensors.sparse": {
        "rowsparse.torch.autograd.sparse_arrays": "TensorRows TensorCSR TensorTransposed"
    },
    "rowsparse.torch.checkpoint": {},
    "rowsparse.torch.checkpoint.loading": {_RST: "load_checkpoint"},
    "rowsparse.torch.checkpoint.saving": {_RST: "save_checkpoint"},
    "rowsparse.torch.clipping": {_RST: "clip_grad_norm_ clip_grad_value_ get_total_norm"},
    "rowsparse.torch.conversion": {_RST: "convert", _PRIVATE: "blank_module"},
    "rowsparse.torch.distributed.identity": {__name__: "TableIdentity=Attributes"},
    "rowsparse.torch.distributed.sharded": {_DISTRIBUTED: "ShardedEmbedding ShardedEmbeddingBag"},
    "rowsparse.torch.modules": {_RST: "Embedding EmbeddingBag"},
    "rowsparse.torch.nn": {},
    "rowsparse.torch.nn.collection": {
        _RST: "EmbeddingCollection",
        __name__: "_save_tables=hook _load_tables=hook _save_by_table=hook",
    },
    "rowsparse.torch.nn.collection_layout": {__name__: "Place=Fields"},
    "rowsparse.torch.nn.conversion": {_RST: "convert revert", _PRIVATE: "blank_module"},
    "rowsparse.torch.nn.dynamic": {
        _RST: "DynamicEmbedding DynamicEmbeddingBag",
        __name__: "_after_loading=hook",
    },
    "rowsparse.torch.nn.dynamic_rows": {__name__: "DynamicRows"},
    "rowsparse.torch.nn.dynamic_state": {__name__: "save=hook load=hook"},
    "rowsparse.torch.nn.embedding": {_RST: "Embedding EmbeddingBag"},
    "rowsparse.torch.nn.plain": {_PRIVATE: "PlainCollection"},
    "rowsparse.torch.nn.sampled_softmax": {_RST: "SampledSoftmaxLoss"},
    "rowsparse.torch.nn.stack": {__name__: "Stack StackedLookup=Attributes"},
    "rowsparse.torch.optim._classes": {_OPTIM: f"{_FIRST_OPTIMIZERS} SparseAdam RMSprop Lamb Lars"},
    "rowsparse.torch.optim.optimizers": {_OPTIM: f"{_FIRST_OPTIMIZERS} SparseAdam"},
    "rowsparse.torch.placement": {},  # These three are named by a subclass's own `__getstate__`.
    "rowsparse.torch.placement.identity": {"rowsparse.torch.ranks.identity": "TableIdentity"},
    "rowsparse.torch.placement.kinds": {"rowsparse.torch.ranks.placement": "BlockPlacement"},
    "rowsparse.torch.serving": {},
    "rowsparse.torch.serving.publishing": {_RST: "publish"},
    "rowsparse.torch.serving.serving": {_RST: "serve"},
    "rowsparse.torch.shards": {__name__: "Shard=Fields"},
    "rowsparse.torch.warning": {_RST: "DenseStepWarning"},
}
# Those that are modules today too, and call `look_up` themselves.
_TAKEN = {"rowsparse.ops.extremes", "rowsparse.torch.modules"}
# The public classes that releases have named by files that still define them.
_STILL_THERE = {
    "rowsparse.arrays.csr": {"rowsparse": "CSRArray"},
    "rowsparse.arrays.row_sparse": {"rowsparse": "RowSparseArray"},
    "rowsparse.arrays.types": {"rowsparse": "ArrayType"},
    "rowsparse.torch.distributed.parallel": {_DISTRIBUTED: "DistributedDataParallel"},
}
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


def _places(homes: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Return today's module and name for each old name in one entry of `_MOVED`."""
    return {
        entry.partition("=")[0]: (module, entry.rpartition("=")[2])
        for module, names in homes.items()
        for entry in names.split()
    }


def look_up(old_module: str, name: str) -> Any:
    """Return what a pickle means by a name in a module of an earlier release."""
    places = _places(_MOVED[old_module])
    if name not in places:  # tools that scan all modules must not make us import PyTorch
        raise AttributeError(name)
    module, new_name = places[name]
    return getattr(importlib.import_module(module), new_name)


class _AllowedUnderOldName(tuple[Any, str]):
    """An entry in PyTorch's allowlist that counts only while the user allows its class.

    It holds today's path and the old one. PyTorch unpacks it whenever it consults the list.
    """

    def __iter__(self) -> Iterator[Any]:
        (module, name), old_path = self[0], self[1]
        for x in sys.modules["torch.serialization"].get_safe_globals():
            if isinstance(x, type) and x.__qualname__ == name and x.__module__ == module:
                return iter((x, old_path))
        return iter((None, ""))


def allow_old_names() -> None:
    """Let `torch.load(weights_only=True)` take a class that the user allows under its old names.

    PyTorch's allowlist knows a class by its present module, so a user's entry for `rst.Embedding`
    would not cover an old pickle. This does nothing unless PyTorch has been imported.
    """
    if (serialization := sys.modules.get("torch.serialization")) is not None:
        serialization.add_safe_globals(
            [
                _AllowedUnderOldName((place, f"{old}.{name}"))
                for old, homes in (_MOVED | _STILL_THERE).items()
                for name, place in _places(homes).items()
                if name[0].isupper() and place[0] != __name__
            ]
        )


def install() -> None:
    """Make the old names importable. What they stand for is imported only when a pickle asks."""
    for old in _MOVED.keys() - _TAKEN:
        sys.modules[old] = stand_in = ModuleType(old)
        stand_in.__spec__ = ModuleSpec(old, loader=None)
        vars(stand_in)["__getattr__"] = partial(look_up, old)
    allow_old_names()
    for old, (module, new) in _RENAMED.items():
        setattr(sys.modules[module], old, getattr(sys.modules[module], new))
