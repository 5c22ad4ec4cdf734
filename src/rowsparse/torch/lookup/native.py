"""Runs a lookup in local tables of rows on the CPU as one native call.

Whatever that call cannot do is left to the stages of `run.py`, and so is any batch that it finds to
be bad, since the stages have the error messages.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.callable import WIDEST
from rowsparse.backends.cpu.memory import ALIGNED_FROM, empty
from rowsparse.dtypes import FLOATS, HALVES
from rowsparse.kernels.native_lookup import MOST_ROWS, NativeLookup, PooledRows, Sizes
from rowsparse.torch import internals
from rowsparse.torch.lookup import node
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import BAGS
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.plan import LookupPlan
from rowsparse.torch.lookup.read import Stores, Tables
from rowsparse.torch.lookup.targets import Targets
from rowsparse.torch.table.store import Store, references_to, with_locks
from rowsparse.torch.views import tensor_of

_MOST_SHAPES = 256  # of input, whose sizes one binding remembers

_address = torch.Tensor.data_ptr


def _is_simple(part: Part) -> bool:
    """Return whether the call can read a part, which needs no stage but catch-up and pooling."""
    table, pooling = part.table, part.pooling
    return (
        (table.index_kind, table.placement, table.max_norm) == ("identity", "local", None)
        and not (part.turn or pooling.by_frequency)
        and 0 < pooling.width <= WIDEST
        and max(part.heights) < MOST_ROWS
    )


def _call_for(plan: LookupPlan) -> NativeLookup | None:
    """Return the call that reads all parameters of a plan in order, or None if there is none."""
    description, parts, weights = plan.description, plan.parts, plan.weights
    dtype, sources = parts[0].pooling.dtype, sorted(k for x in parts for k in x.sources)
    if not (
        plan.backend is CPU
        and dtype in FLOATS
        and all(map(_is_simple, parts))
        and all(x.is_plain and x.dtype is weights[0].dtype for x in weights)
        and sources == [*range(len(weights))] == [x.number for x in weights]  # as without ties
    ):
        return None
    widths = dict(sorted((place, x.pooling.width) for x in parts for place in x.places))
    columns = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
    parameters: dict[int, PooledRows] = {}
    for part in parts:
        layout, mode = part.layout.tables.tolist(), part.table.mode
        for (place, height, first_row), padding in zip(layout, part.padding, strict=True):
            weight = weights[source := description.tables[place].source]
            rows = PooledRows(weight.shape[0], weight.shape[1], mode, weight.requires_grad, [])
            table = records.Table(place, height, first_row, padding, columns[place])
            parameters.setdefault(source, rows).tables.append(table)
    ordered = [parameters[k] for k in sources]
    return NativeLookup(ordered, dtype, len(description.tables), description.form == BAGS)


def _as_ids(x: torch.Tensor) -> torch.Tensor | None:
    """Return a dense tensor of the usual integers on the CPU as contiguous int64, or else None."""
    if type(x) is not torch.Tensor or not x.is_cpu or x.layout is not torch.strided or x.is_nested:
        return None
    if x.dtype is torch.int64:
        return None if x.is_neg() else x.contiguous()
    return x.long().contiguous() if x.dtype is torch.int32 else None


class Binding:
    """A plan for certain parameters, which the first one's store keeps while they stay as they are.

    It holds no tensor, store or address, so it cannot go stale or keep a model alive.
    """

    def __init__(self, plan: LookupPlan, tables: Tables, stores: Sequence[Store]):
        self.plan, self._references = plan, references_to(stores)
        self._backend, self._requested = backend(), requested_backend()
        self._are_alike, self._call = internals.guard_for(tables), _call_for(plan)
        self._learning = [k for k, x in enumerate(plan.weights) if x.requires_grad]
        self._learns_max = any(
            x.table.mode == "max" and plan.weights[x.sources[0]].requires_grad for x in plan.parts
        )
        self._targets: Targets | None = None
        self._sizes: dict[object, tuple[Sizes | None, tuple[int, ...], bool]] = {}

    def holds(self, tables: Tables, stores: Stores) -> bool:
        """Return whether the plan is right for these parameters, unless one has lost its memory."""
        return (
            self._are_alike(*tables)
            and self._backend is backend()
            and self._requested is requested_backend()
            and (len(stores) == 1 or references_to(stores) == self._references)
        )

    def _measure(self, key: object, call: NativeLookup, *arguments: Any) -> Any:
        """Check the shapes of a batch, and remember its sizes and those of its result."""
        plan = self.plan
        shape = *Batch(plan.description, plan.limits, plan.device, *arguments).shape, call.width
        size = math.prod(shape)
        is_small = size * call.dtype.itemsize < ALIGNED_FROM and call.dtype not in HALVES
        if len(self._sizes) >= _MOST_SHAPES:
            self._sizes.clear()
        sizes = call.sizes(arguments[0].numel(), size // call.width)
        return self._sizes.setdefault(key, (sizes, shape, is_small))

    def repeat(
        self, tables: Tables, stores: Sequence[Store], input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        """Return the tables' results side by side, or None if the stages have to run.

        This takes the locks and turns subclass hooks off by itself, since every call counts here.
        """
        if self._call is None:
            return None
        guard = internals.subclass_hooks_off()
        try:
            with guard:
                if len(stores) > 1:
                    return with_locks(
                        stores, self._look_up, tables, stores, input, offsets, weights
                    )
                with stores[0].lock:
                    return self._look_up(tables, stores, input, offsets, weights)
        except KeyboardInterrupt:  # as in `without_subclass_hooks`
            guard.__exit__(None, None, None)
            raise

    def _look_up(
        self, tables: Tables, stores: Sequence[Store], input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        call: Any = self._call
        if not self.holds(tables, stores) or (ids := _as_ids(input)) is None:
            return None
        if (is_recorded := torch.is_grad_enabled()) and self._learns_max:
            return None
        key: object = ids.shape
        batch = ids.data_ptr(), 0, 0, 0, 0
        if offsets is not None:
            if (starts := _as_ids(offsets)) is None or not (address := starts.data_ptr()):
                return None
            key, batch = (key, starts.shape), (batch[0], address, starts.numel(), 0, 0)
        if weights is not None:
            if (factors := _as_factors(weights, is_recorded)) is None:
                return None
            key = key, factors.shape, None
            batch = *batch[:3], factors.data_ptr(), factors.itemsize
        known = self._sizes.get(key) or self._measure(key, call, input, offsets, weights)
        sizes, shape, is_small = known
        if len(tables) == 1:
            parameters = [_address(tables[0]), stores[0].native_history()]
        else:
            parameters = [*map(_address, tables), *map(Store.native_history, stores)]
        if sizes is None or not batch[0] or None in parameters:
            return None
        if is_small:
            out = torch.from_numpy(np.empty(shape, call.dtype))
        else:
            out = tensor_of(empty(shape, call.dtype))
        trains = is_recorded and self._learning != []
        if (read := call.run(sizes, batch, out.data_ptr(), trains, parameters)) is None:
            return None
        if not trains:
            return out
        if len(self._learning) < len(tables):
            tables, stores = ([x[k] for k in self._learning] for x in (tables, stores))  # type: ignore[assignment]
        if self._targets is None:
            self._targets = Targets.of(tables, stores)
        return node.attach((read, tables, self._targets, (), out), None, *tables)


def _as_factors(weights: Any, is_recorded: bool) -> torch.Tensor | None:
    """Return per-sample weights as contiguous float32 or float64, or None if that will not do."""
    if type(weights) is not torch.Tensor or (is_recorded and weights.requires_grad):
        return None
    if not weights.is_cpu or weights.layout is not torch.strided or weights.is_nested:
        return None
    if weights.dtype in (torch.float16, torch.bfloat16):
        weights = weights.float()
    is_usable = weights.dtype in (torch.float32, torch.float64) and not weights.is_neg()
    return weights.contiguous() if is_usable and weights.data_ptr() else None
