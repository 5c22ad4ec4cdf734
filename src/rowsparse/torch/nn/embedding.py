"""`Embedding` and `EmbeddingBag`."""

from typing import Any, Self

import torch
from torch import nn

from rowsparse.arrays.base import Array
from rowsparse.arrays.validation import as_id_vector
from rowsparse.backends import CPU, backend, running_on
from rowsparse.dtypes import FLOATS, as_dtype
from rowsparse.kernels.pooling import Bags
from rowsparse.ops.embedding import MODES
from rowsparse.torch import pending_steps
from rowsparse.torch.interop.views import backend_for, use_huge_pages, view_of
from rowsparse.torch.nn.lookup import BagLookup, Lookup, LookupState, renorm


class TableModule(nn.Module):
    """What the two modules share. They have no state but that of PyTorch's own."""

    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._register()

    def _register(self) -> None:
        self.sparse = True  # DistributedDataParallel goes by it
        use_huge_pages(self._table())
        pending_steps.table_modules.add(self)

    def _table(self) -> Any:
        """The weight. Under a parametrization it is computed, and not among the parameters."""
        table = self._parameters.get("weight")
        return self.weight if table is None else table

    def _height(self) -> int:
        return len(self._table())

    def _look_up(self, table: torch.Tensor, lookup: Lookup, weights: Any = None) -> torch.Tensor:
        values, pending = view_of(table), pending_steps.on_this_backend(table)
        state = LookupState(lookup, table, weights, self.scale_grad_by_freq)
        behind = pending and pending.history.behind
        if self.max_norm is None and not behind:
            return state.attach(backend().overlap(lambda: lookup.forward(values), state.prepare))
        if pending and behind:
            _catch_up(pending, values, lookup, state)
        else:
            state.prepare()
        if self.max_norm is not None:
            rows = (
                state.segments.rows
                if state.segments and lookup.padding is None
                else lookup.distinct()
            )
            renorm(values, rows, self.max_norm, self.norm_type)
            torch.autograd.graph.increment_version(table)
        return state.attach(lookup.forward(values))

    # Every other way in which a module hands out or replaces its rows brings them up to date.

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if name == "weight":
            pending_steps.read_whole(value)
        return value

    def train(self, mode: bool = True) -> Self:
        if not mode:
            pending_steps.sync(self._parameters.get("weight"))
        return super().train(mode)

    def _save_to_state_dict(self, *args: Any, **options: Any) -> None:
        pending_steps.sync(self._parameters.get("weight"))
        super()._save_to_state_dict(*args, **options)

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        pending_steps.release(self._parameters.get("weight"))
        super()._load_from_state_dict(*args, **options)

    def _apply(self, *args: Any, **options: Any) -> Any:
        pending_steps.release(self._parameters.get("weight"))
        return super()._apply(*args, **options)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> Any:
        pending_steps.sync(self._parameters.get("weight"))
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()


def _catch_up(
    pending: pending_steps.PendingSteps, table: Array, lookup: Lookup, state: LookupState
) -> None:
    """Prepare the node, and bring the rows that the lookup reads up to date."""
    if backend() is CPU:
        backend().overlap(lambda: pending.catch_up(table, lookup.ids), state.prepare)
    else:
        state.prepare()
        pending.catch_up(table, state.segments.rows if state.segments else lookup.distinct())
        if lookup.padding is not None:  # it is read, though it has no gradient
            pending.catch_up(table, backend().arange(1) + lookup.padding % len(table))
    if state.segments:
        pending.history.remember(state.segments.rows)


def _device(table: torch.Tensor) -> running_on:
    if table.ndim != 2:
        raise ValueError(f"weight must have two dimensions, but has shape {tuple(table.shape)}")
    return running_on(backend_for(table, "weight"))


def _view(x: Any, name: str, table: torch.Tensor, integers: bool = True) -> Array:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {x!r}")
    if (as_dtype(x.dtype) in FLOATS) == integers:
        kind = "integers" if integers else "floating-point numbers"
        raise TypeError(f"{name} must hold {kind}, not {x.dtype}")
    if x.device != table.device:
        raise ValueError(f"{name} is on {x.device}, but weight is on {table.device}; move it there")
    return view_of(x)


class Embedding(TableModule, nn.Embedding):
    """`torch.nn.Embedding`, whose gradient is always a COO tensor of distinct sorted rows."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, torch.Tensor) and input.layout == torch.jagged:
            values, offsets = Embedding.forward(self, input.values()), input.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(values, offsets, input.lengths())  # type: ignore[attr-defined]
        table = self._table()
        with _device(table), backend().deferred_checks():
            lookup = Lookup(_view(input, "input", table), self._height(), self.padding_idx)
            return self._look_up(table, lookup)


class EmbeddingBag(TableModule, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, whose gradient is always a COO tensor of distinct sorted rows."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> torch.Tensor:
        table, weights = self._table(), per_sample_weights
        self._check_mode(input, weights)
        closed = self.include_last_offset
        if getattr(input, "layout", None) == torch.jagged and input.ndim == 2:
            input, offsets, closed = input.values(), input.offsets(), True
            weights = None if weights is None else weights.values()
        with _device(table), backend().deferred_checks():
            bags = _bags(_view(input, "input", table), offsets, closed, table, self._height())
            factors = None
            if weights is not None:
                weights = weights.reshape(-1)
                factors = _view(weights, "per_sample_weights", table, integers=False)
            lookup = BagLookup(bags, self.padding_idx, self.mode, factors)
            return self._look_up(table, lookup, weights)

    def _check_mode(self, input: Any, weights: Any) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}, not {self.mode!r}")
        if self.mode == "max" and self.scale_grad_by_freq:
            raise ValueError('mode="max" does not go with scale_grad_by_freq')
        if weights is not None and weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights must have the shape of input, {tuple(input.shape)}, "
                f"not {tuple(weights.shape)}"
            )
        if weights is not None and self.mode != "sum":  # PyTorch raises this type
            raise NotImplementedError(f'per_sample_weights need mode="sum", not {self.mode!r}')


def _bags(ids: Array, offsets: Any, closed: bool, table: torch.Tensor, height: int) -> Bags:
    """With `closed`, the last offset is where the last bag ends."""
    if ids.ndim == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input has two dimensions")
        starts = backend().arange(len(ids) + 1) * ids.shape[1]
        return Bags(as_id_vector(ids.reshape((-1,)), height, "input"), starts, height)
    if ids.ndim != 1:
        raise ValueError(f"input must have one or two dimensions, but has shape {ids.shape}")
    if offsets is None:
        raise ValueError("offsets is needed when input has one dimension")
    bags = Bags.checked(ids, _view(offsets, "offsets", table), height)
    if not closed:
        return bags
    if len(bags.starts) < 2:
        raise ValueError("with include_last_offset, offsets needs at least one entry")
    return bags.without_last()
