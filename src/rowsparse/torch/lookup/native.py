"""Runs a lookup in local tables of rows, or in served tables, as one native call on the CPU.

Whatever that call cannot do is left to the stages of `run.py` or `published.py`, and so is any
batch that it finds to be bad, since the stages have the error messages.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.backends.bags import ANY_KEY
from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.callable import WIDEST
from rowsparse.backends.cpu.memory import empty
from rowsparse.dtypes import FLOAT32, FLOATS, HALVES, DType
from rowsparse.kernels.native_lookup import MOST_ROWS, NativeLookup, NativeRead, PooledRows, Sizes
from rowsparse.kernels.stored_rows import StoredRows
from rowsparse.torch import internals
from rowsparse.torch.lookup import node
from rowsparse.torch.lookup.batch import Batch, as_factors, as_ids
from rowsparse.torch.lookup.description import BAGS
from rowsparse.torch.lookup.native_features import FeatureCall
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.plan import LookupPlan
from rowsparse.torch.lookup.read import Stores, Tables
from rowsparse.torch.lookup.targets import Targets
from rowsparse.torch.table.store import Store, references_to, with_locks
from rowsparse.torch.views import tensor_of

_MOST_SHAPES = 256  # of input, whose sizes one call remembers
_ALIGNED_FROM = 1 << 19  # bytes; aligning a smaller result takes longer than it saves

_address = torch.Tensor.data_ptr


def _is_simple(part: Part) -> bool:
    """Return whether a part needs no stage but finding its rows, catch-up and pooling."""
    return (
        (part.table.placement, part.table.max_norm) == ("local", None)
        and not (part.turn or part.pooling.by_frequency)
        and 0 < part.pooling.width <= WIDEST
    )


def _tables_of(plan: LookupPlan) -> dict[int, records.Table]:
    """Return the record of each chosen table under its place, in the order of the places."""
    tables, column = {}, 0
    for k, row in sorted(y for x in plan.parts for y in zip(x.places, x.padding, strict=True)):
        table, height = plan.description.tables[k], plan.limits[k]
        first, key = table.first_row, table.padding_idx if height == ANY_KEY else None
        padding = key if row < 0 else row - first
        tables[k] = records.Table(k, height, first, padding is not None, padding or 0, column)
        column += plan.weights[table.source].shape[1]
    return tables


class Call:
    """A `NativeLookup` that takes and returns tensors. Any number of threads may use it at once."""

    def __init__(self, plan: LookupPlan, parameters: Sequence[PooledRows], dtype: DType):
        form, tables, *_ = plan.description
        self._plan, self._call = plan, NativeLookup(parameters, dtype, len(tables), form == BAGS)
        self._sizes: dict[object, tuple[Sizes | None, tuple[int, ...], bool]] = {}

    def _measure(self, key: object, *arguments: Any) -> Any:
        """Check the shapes of a batch, and remember its sizes and those of its result."""
        plan, call = self._plan, self._call
        shape = *Batch(plan.description, plan.limits, plan.device, *arguments).shape, call.width
        size = math.prod(shape)
        is_small = size * call.dtype.itemsize < _ALIGNED_FROM and call.dtype not in HALVES
        if len(self._sizes) >= _MOST_SHAPES:
            self._sizes.clear()
        sizes = call.sizes(arguments[0].numel(), size // call.width)
        return self._sizes.setdefault(key, (sizes, shape, is_small))

    def run(
        self, parameters: Sequence[int], trains: bool, input: Any, offsets: Any, weights: Any
    ) -> tuple[torch.Tensor, NativeRead] | None:
        """Return the tables' results side by side and the finished call, or None for the stages.

        `parameters` and `trains` are as for `NativeLookup.run`.
        """
        if (ids := as_ids(input)) is None:
            return None
        key: object = ids.shape
        batch = ids.data_ptr(), 0, 0, 0, 0
        if offsets is not None:
            if (starts := as_ids(offsets)) is None or not (address := starts.data_ptr()):
                return None
            key, batch = (key, starts.shape), (batch[0], address, starts.numel(), 0, 0)
        if weights is not None:
            if (factors := as_factors(weights)) is None:
                return None
            key = key, factors.shape, None
            batch = *batch[:3], factors.data_ptr(), factors.itemsize
        sizes, shape, is_small = self._sizes.get(key) or self._measure(key, input, offsets, weights)
        if sizes is None or not batch[0]:
            return None
        call = self._call
        if not (pieces := call.pieces(sizes, trains, parameters) if sizes.is_large else 1):
            return None
        if is_small:
            out = torch.from_numpy(np.empty(shape, call.dtype))
        else:
            out = tensor_of(empty(shape, call.dtype))
        read = call.run(sizes, pieces, batch, out.data_ptr(), trains, parameters)
        return None if read is None else (out, read)


def _call(plan: LookupPlan, parameters: Sequence[PooledRows], dtype: DType) -> Call | FeatureCall:
    return (FeatureCall if plan.description.features else Call)(plan, parameters, dtype)


def _call_for(plan: LookupPlan) -> Call | FeatureCall | None:
    """Return the call that reads all parameters of a plan in order, or None if there is none."""
    description, parts, weights = plan.description, plan.parts, plan.weights
    dtype, sources = parts[0].pooling.dtype, sorted(k for x in parts for k in x.sources)
    if not (
        plan.backend is CPU
        and dtype in FLOATS
        and all(_is_simple(x) and not x.has_keys and max(x.heights) < MOST_ROWS for x in parts)
        and all(x.is_plain and x.dtype is weights[0].dtype for x in weights)
        and sources == [*range(len(weights))] == [x.number for x in weights]  # as without ties
    ):
        return None
    parameters: dict[int, PooledRows] = {}
    for place, record in _tables_of(plan).items():
        weight = weights[(table := description.tables[place]).source]
        rows = PooledRows(weight.shape[0], weight.shape[1], table.mode, weight.requires_grad, [])
        parameters.setdefault(table.source, rows).tables.append(record)
    return _call(plan, [parameters[k] for k in sources], dtype)


def served_call(plan: LookupPlan, stored: Sequence[StoredRows]) -> Call | FeatureCall | None:
    """Return the call that reads served tables with a parameter for each part, if there is one."""
    if plan.backend is not CPU or not all(map(_is_simple, plan.parts)):
        return None
    tables, parameters = _tables_of(plan), []
    for part in plan.parts:
        form, own = stored[part.places[0]].form, [tables[k] for k in part.places]
        placed = [stored[k].placed() for k in part.places]
        parameters.append(PooledRows(1, form.width, part.table.mode, False, own, form, placed))
    return _call(plan, parameters, FLOAT32)


class Binding:
    """A plan for certain parameters, which the first one's store keeps while they stay as they are.

    It holds no tensor, store or address, so it cannot keep a model alive.
    """

    def __init__(self, plan: LookupPlan, tables: Tables, stores: Sequence[Store]):
        self.plan, self._references = plan, references_to(stores)
        self._backend, self._requested = backend(), requested_backend()
        self._are_alike, self._call = internals.guard_for(tables), _call_for(plan)
        self._learning = [k for k, x in enumerate(plan.weights) if x.requires_grad]
        self._learns_max = any(
            x.table.mode == "max" and plan.weights[x.sources[0]].requires_grad for x in plan.parts
        ) or any(
            mode == "max" and plan.weights[plan.description.tables[place].source].requires_grad
            for _, place, mode in plan.description.features
        )
        self._targets: Targets | None = None

    def holds(self, tables: Tables, stores: Stores) -> bool:
        """Return whether the plan is right for these parameters, unless one has lost its memory."""
        return (
            self._are_alike(*tables)
            and self._backend is backend()
            and self._requested is requested_backend()
            and (len(stores) == 1 or references_to(stores) == self._references)
        )

    def repeat(
        self, tables: Tables, stores: Sequence[Store], input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        """Return the tables' results side by side, or None if the stages have to run.

        This takes the locks and turns subclass hooks off by itself, since every call counts here.
        """
        if self._call is None:
            return None
        hooks, traps = internals.subclass_hooks_off(), internals.traps_off()
        try:
            with hooks, traps:
                if len(stores) > 1:
                    return with_locks(
                        stores, self._look_up, tables, stores, input, offsets, weights
                    )
                with stores[0].lock:
                    return self._look_up(tables, stores, input, offsets, weights)
        except KeyboardInterrupt:  # as in `without_subclass_hooks`
            traps.__exit__(None, None, None)
            hooks.__exit__(None, None, None)
            raise

    def _look_up(
        self, tables: Tables, stores: Sequence[Store], input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        is_recorded = torch.is_grad_enabled()
        if not self.holds(tables, stores) or (is_recorded and self._learns_max):
            return None
        parameters: list[Any]
        if len(tables) == 1:
            parameters = [_address(tables[0]), stores[0].native_history()]
        else:
            parameters = [*map(_address, tables), *map(Store.native_history, stores)]
        if None in parameters:
            return None
        call: Any = self._call
        trains = is_recorded and self._learning != []
        if (found := call.run(parameters, trains, input, offsets, weights)) is None:
            return None
        out, read = found
        if not trains:
            return out
        if len(self._learning) < len(tables):
            tables, stores = ([x[k] for k in self._learning] for x in (tables, stores))  # type: ignore[assignment]
        if self._targets is None or self._targets.is_stale:
            self._targets = Targets.of(tables, stores)
        return node.attach((read, tables, self._targets, (), out), None, *tables)
