"""A table that `serve` has made read-only. It keeps its class's call, and has no parameter."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from rowsparse.dtypes import FLOAT32
from rowsparse.kernels.top_k import Search
from rowsparse.torch import internals
from rowsparse.torch.lookup import router
from rowsparse.torch.lookup.published import ServedTables
from rowsparse.torch.modules.directory import Directory, T
from rowsparse.torch.modules.dynamic_state_dict import saved_entries
from rowsparse.torch.modules.searched_rows import SearchedRows
from rowsparse.torch.modules.table_module import TableModule
from rowsparse.torch.table.saved_keys import Records, from_records


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a served table is read-only; change the model that is trained, and publish it"
    )


class _ReadOnly(torch.Tensor):
    """A copy of a served table's rows. It refuses edits, which no lookup would see."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        is_edit = name in ("__setitem__", "__set__") or (name.endswith("_") and name[-2] != "_")
        if type(options.get("out")) is cls or (
            is_edit and type([*args, *options.values()][0]) is cls
        ):
            _refuse()
        return _read_only_if_alias(function, args, options)


@internals.without_subclass_hooks
def _read_only_if_alias(function: Any, args: Any, options: Any) -> Any:
    result, x = function(*args, **options), args[0] if args else None
    if type(x) is _ReadOnly and isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    if type(x) is _ReadOnly and type(result) is torch.Tensor and result.layout is torch.strided:
        is_alias = result.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
        return result.as_subclass(_ReadOnly) if is_alias else result
    return result


class _ServedDirectory(Directory):
    """Gives a search the rows in the published files, of which every rank has all."""

    def with_rows(self, work: Callable[[SearchedRows], T]) -> T:
        (table,), padding = self.module._served.tables, self.module.padding_idx
        if padding is not None and padding < 0:
            padding += table.height or 0
        rows = table.candidates()
        scan = partial(Search.add, rows=rows)
        return work(SearchedRows(rows.count, table.form.width, FLOAT32, padding, scan))


class Served(TableModule):
    """The mixin that a served table's class puts before the class that the table had."""

    _served: ServedTables
    _copied_weight: tuple[object, torch.Tensor | None] = None, None  # a version, and its `weight`

    def _look_up(self, input: Any, offsets: Any = None, weights: Any = None) -> torch.Tensor:
        return router.look_up_served(self._description, self._served, input, offsets, weights)

    def _parameter_and_rows(self, name: str) -> NoReturn:
        raise ValueError(f"table {name!r} is served; only serve takes it again, in the same model")

    def _directory(self, own_height: int) -> Directory:
        return _ServedDirectory(self)

    def _device_when_served(self) -> torch.device:
        return self._served.device

    def _description(self) -> str:
        return self._lookup_description or self._describe()

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A read-only float32 copy of the rows, which is made once for each version."""
        served = self._served
        version, copy = self._copied_weight
        if version is not served:
            with torch.inference_mode(False):
                copy = self._rows(served).to(served.device).as_subclass(_ReadOnly)
            vars(self)["_copied_weight"] = served, copy
        return copy

    def _rows(self, served: ServedTables) -> torch.Tensor:
        (rows,) = served.tables
        values = torch.from_numpy(rows.read(rows.keys())[0])
        return nn.functional.pad(values, (0, 0, 1, 0)) if rows.height is None else values

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse() if name == "weight" else super().__setattr__(name, value)

    def _converter(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        device = convert(torch.empty(0, device=self._served.device)).device
        self._served = ServedTables(self._served.tables, device)
        return convert

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        state[f"{prefix}weight"] = self._rows(self._served)

    def _before_loading(self, loading: internals.ModuleLoading) -> None:
        if f"{loading.prefix}weight" in loading.state:
            _refuse()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._served.__reduce__()

    reset_parameters = _refuse


class _ServedDynamic(Served):
    """A served table that has keys."""

    embedding_dim: int
    seed: int
    _listed_keys: tuple[object, np.ndarray] = None, np.zeros(0, np.int64)  # a version, and its keys
    insert = remove = expire = _refuse

    def keys(self) -> torch.Tensor:
        """Return the keys that have rows, in rising order."""
        served = self._served
        return torch.from_numpy(served.tables[0].keys()).to(served.device)

    def _chosen_keys(self, choose: Callable[[int], np.ndarray]) -> np.ndarray:
        served, (version, keys) = self._served, self._listed_keys
        if version is not served:
            vars(self)["_listed_keys"] = served, (keys := served.tables[0].keys())
        return keys[choose(len(keys))]

    def _has_key(self, key: int) -> bool:
        return bool(self._served.tables[0].read(np.array([key], np.int64))[1][0])

    def extra_repr(self) -> str:
        """Return the width."""
        return str(self.embedding_dim)

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        served = self._served
        lines = np.ones((len(keys := served.tables[0].keys()), 4), np.int64)
        lines[:, 0], lines[:, 1] = keys, 0
        entries = saved_entries(
            from_records(Records(lines, lines[:0], 0), (0, 1), False), self.seed
        )
        entries["weight"] = self._rows(served)
        state.update({prefix + name: x for name, x in entries.items()})


@cache
def _served_class(kind: type[TableModule], is_dynamic: bool) -> type[Served]:
    return type(f"Served{kind.__name__}", (_ServedDynamic if is_dynamic else Served, kind), {})


def make_served(module: Any, served: ServedTables) -> None:
    """Have a table look up `served` from now on, in place of its own rows or an earlier version."""
    vars(module).update(_served=served, _copied_weight=(None, None))
    vars(module).pop("_listed_keys", None)
    if not isinstance(module, Served):
        kind: Any = type(module)
        module.__class__ = _served_class(kind, served.tables[0].height is None)
        nn.Module.__delattr__(module, "weight")
        for name in ("_key_index", "_saved_keys", "_folder"):
            vars(module).pop(name, None)
