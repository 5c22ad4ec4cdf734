"""Subclasses of PyTorch's `Embedding` and `EmbeddingBag` that have row-sparse gradients."""

from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from rowsparse.arrays.validation import as_id_vector
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.dense import DenseArray
from rowsparse.dtypes import FLOATS, as_dtype
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.pooling import Bags
from rowsparse.ops.embedding import MODES
from rowsparse.torch import internals
from rowsparse.torch.interop.accumulation import accumulator_of
from rowsparse.torch.nn import operator, plain, planned_lookup
from rowsparse.torch.nn.lookup import BagLookup, Lookup, LookupState, renorm
from rowsparse.torch.table.state import TableState, flush, own_state, state_of
from rowsparse.torch.views import backend_for, unhooked_view_of, use_huge_pages, view_of


class TableModule(nn.Module):
    """The base class of `Embedding` and `EmbeddingBag`, whose weight is a table's parameter.

    It needs no state but that of PyTorch's own modules, so `convert` need only change their class.
    """

    weight: torch.Tensor
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool
    _was_sparse = False  # the value of `sparse` that `revert` restores

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._was_sparse = self.sparse
        self._register()
        given = (x for x in (*args, *options.values()) if type(x) is torch.Tensor)
        if state := state_of(self._table()):
            state.aliases.source = next(given, None)

    def _register(self) -> None:
        """Set up a module that has just been built, converted or unpickled."""
        self.sparse = True  # DistributedDataParallel expects a sparse gradient only if this is set
        if self._state(table := self._table()):
            use_huge_pages(table)

    def _table(self) -> torch.Tensor:
        """Return the weight, which under a parametrization is computed."""
        table = internals.own_weight(self)
        return self.weight if table is None else table

    def _state(self, table: torch.Tensor) -> TableState | None:
        """Return the state of `table`, which gets one if it is a parameter that has values."""
        state = state_of(table)
        if state is None and isinstance(table, nn.Parameter) and not plain.is_special(table):
            state = own_state(table)
        if state and table.requires_grad and not state.has_accumulator:
            state.has_accumulator = accumulator_of(table).warns_if_dense = True
        return state

    def _height(self, table: torch.Tensor) -> int:
        """Return the number of rows that ids may refer to."""
        return len(table)

    def _padding(self, table: torch.Tensor) -> int | None:
        """Return `padding_idx`, counted from the end if it was set to a negative number."""
        padding = self.padding_idx
        return padding if padding is None or padding >= 0 else padding + self._height(table)

    def _route(self, input: Any, offsets: Any = None, weights: Any = None) -> torch.Tensor:
        """Run a lookup in the way that suits whatever is following the call."""
        table = self._table()
        if not torch.compiler.is_dynamo_compiling():
            if (out := self._run_planned(table, input, offsets, weights)) is not None:
                return out
            if isinstance(input, torch.fx.Proxy):
                return operator.lookup(self.weight, input, offsets, weights, self._description())
        if plain.is_needed(table):
            return plain.look_up(table, self._options(), input, offsets, weights)
        if torch.compiler.is_dynamo_compiling() and not input.is_nested:
            if not isinstance(table, nn.Parameter):  # Its gradient has to be dense.
                return plain.look_up(table, self._options(), input, offsets, weights)
            return operator.lookup(table, input, offsets, weights, self._description())
        return self._run(table, input, offsets, weights)

    def _options(self) -> dict[str, Any]:
        """Return the options of a lookup, by PyTorch's names."""
        return {
            "padding_idx": self.padding_idx,
            "max_norm": self.max_norm,
            "norm_type": self.norm_type,
            "scale_grad_by_freq": self.scale_grad_by_freq,
        }

    def _description(self) -> str:
        """Return the description by which `operator.lookup` does this module's lookup."""
        options = self._options()
        return operator.describe("EmbeddingBag" if "mode" in options else "Embedding", **options)

    def _run_planned(
        self, table: torch.Tensor, input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        """Do the lookup by a plan, or return None as the functions of `planned_lookup` do."""
        raise NotImplementedError

    def _run(self, table: torch.Tensor, input: Any, offsets: Any, weights: Any) -> torch.Tensor:
        """Check the arguments, and do the lookup in the general way."""
        raise NotImplementedError

    def _is_usual(self) -> bool:
        """Return whether the module's options allow a planned lookup."""
        return self.max_norm is None and not self.scale_grad_by_freq

    def _look_up(
        self, table: torch.Tensor, lookup: Lookup, weights: torch.Tensor | None, by_frequency: bool
    ) -> torch.Tensor:
        """Run `lookup`, after applying pending steps and `max_norm` to the rows that it reads."""
        owner = self._state(table)
        with owner.lock if owner else nullcontext():
            history, values = owner and owner.pending(), unhooked_view_of(table)
            state = LookupState(lookup, table, weights, by_frequency)
            if self.max_norm is None and not history:
                out = backend().overlap(lambda: lookup.forward(values), state.prepare)
                return state.attach(out)
            if owner and history:
                _catch_up(owner, lookup, state, len(values))
                if state.segments:
                    history.remember(state.segments.rows)
            else:
                state.prepare()
            if self.max_norm is not None:
                reuse = state.segments if lookup.padding is None else None
                rows = reuse.rows if reuse else lookup.distinct_ids()
                renorm(values, rows, self.max_norm, self.norm_type)
                torch.autograd.graph.increment_version(table)
            return state.attach(lookup.forward(values))

    def train(self, mode: bool = True) -> Self:
        """Set the training mode as PyTorch does. Leaving it brings every row up to date."""
        if not mode:
            flush(internals.own_weight(self))
        return super().train(mode)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()


def _catch_up(table: TableState, lookup: Lookup, state: LookupState, height: int) -> None:
    """Call `state.prepare`, and bring the rows that the lookup reads up to date."""
    if backend() is CPU:
        backend().overlap(lambda: table.catch_up(lookup.ids), state.prepare)
    else:  # A GPU needs distinct ids, which `prepare` finds.
        state.prepare()
        table.catch_up(state.segments.rows if state.segments else lookup.distinct_ids())
        if isinstance(lookup.padding, int):  # Its row is read, though it is in no segment.
            table.catch_up(backend().arange(1) + lookup.padding % height)
        elif lookup.padding is not None:
            table.catch_up(lookup.distinct_ids())


def on_backend_of(table: torch.Tensor) -> running_on:
    """Check that `table` is a matrix, and return a context that makes its backend current."""
    if table.ndim != 2:
        raise ValueError(f"weight must have two dimensions, but has shape {tuple(table.shape)}")
    if table.is_complex():
        raise TypeError(f"weight must hold real numbers, not {table.dtype}")
    return running_on(backend_for(table, "weight"))


def check_argument(x: torch.Tensor, name: str, device: torch.device, integers: bool = True) -> None:
    """Raise unless an argument is a dense tensor on the table's `device`."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {x!r}")
    if x.dtype is torch.bool or x.is_complex() or (as_dtype(x.dtype) in FLOATS) == integers:
        kind = "integers" if integers else "floating-point numbers"
        raise TypeError(f"{name} must hold {kind}, not {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but weight is on {device}; move it there")


def _checked_view(
    x: torch.Tensor, name: str, table: torch.Tensor, integers: bool = True
) -> DenseArray:
    """Return a view of an argument, after `check_argument`."""
    check_argument(x, name, table.device, integers)
    return view_of(x)


class Embedding(TableModule, nn.Embedding):
    """A `torch.nn.Embedding` whose gradient is a COO tensor of distinct sorted rows.

    It has PyTorch's arguments, input forms and `state_dict` keys. The gradient is dense only if
    the weight also has a dense use, such as a tied output layer. There is no second derivative.

    Args:
        num_embeddings: The number of rows in the table.
        embedding_dim: The length of each row.
        padding_idx: The id of a row that starts as zeros and gets no gradient.
        max_norm: If given, a row with a larger norm is scaled down to it, in place, when looked up.
        norm_type: The `p` of the p-norm for `max_norm`, which must be positive.
        scale_grad_by_freq: Whether to divide a row's gradient by the count of its id in the input.
        sparse: Ignored. The attribute is always true.
        device: The device of the weight, which must be the CPU or CUDA at a lookup.
        dtype: The element type of the weight.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.Embedding(1000, 2)
        >>> table(torch.tensor([7, 3, 7])).sum().backward()
        >>> table.weight.grad.indices()
        tensor([[3, 7]])
        >>> table.weight.grad.values()
        tensor([[1., 1.],
                [2., 2.]])
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Look up a row for each id.

        Args:
            input: A tensor of integer ids on the weight's device, dense or with the jagged layout.

        Returns:
            The rows, in a tensor of shape `(*input.shape, embedding_dim)`.

        Raises:
            IndexError: If an id is out of range. Nothing has changed by then.
            TypeError: If `input` is not a dense or jagged tensor of integers, or the weight is
                complex.
            ValueError: If `input` is on another device than the weight.
        """
        return self._route(input)

    @uncompiled
    def _run_planned(
        self, table: torch.Tensor, input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        return (
            planned_lookup.look_up(table, input, self._padding(table)) if self._is_usual() else None
        )

    @uncompiled
    def _run(self, table: torch.Tensor, input: Any, offsets: Any, weights: Any) -> torch.Tensor:
        if isinstance(input, torch.Tensor) and input.layout == torch.jagged:
            values, offsets = self._route(input.values()), input.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(values, offsets, input.lengths())  # type: ignore[attr-defined]
        with on_backend_of(table), backend().deferred_checks():
            ids = _checked_view(input, "input", table)
            lookup = Lookup(ids, self._height(table), self._padding(table))
            return self._look_up(table, lookup, None, self.scale_grad_by_freq)


class EmbeddingBag(TableModule, nn.EmbeddingBag):
    """A `torch.nn.EmbeddingBag` whose gradient is a COO tensor of distinct sorted rows.

    It has PyTorch's arguments, input forms and `state_dict` keys. The gradient is dense only if
    the weight also has a dense use, such as a tied output layer. There is no second derivative.

    Args:
        num_embeddings: The number of rows in the table.
        embedding_dim: The length of each row.
        max_norm: If given, a row with a larger norm is scaled down to it, in place, when looked up.
        norm_type: The `p` of the p-norm for `max_norm`, which must be positive.
        scale_grad_by_freq: Whether to divide a row's gradient by the count of its id in the input.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        sparse: Ignored. The attribute is always true.
        include_last_offset: Whether `offsets` has one more entry, where the last bag ends.
        padding_idx: An id that is left out of every bag, and so gets no gradient.
        device: The device of the weight, which must be the CPU or CUDA at a lookup.
        dtype: The element type of the weight.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.EmbeddingBag(1000, 2, mode="sum")
        >>> pooled = table(torch.tensor([7, 3, 7]), offsets=torch.tensor([0, 2]))
        >>> pooled.shape
        torch.Size([2, 2])
        >>> pooled.sum().backward()
        >>> table.weight.grad.indices()
        tensor([[3, 7]])
    """

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up the rows of each bag of ids, and pool them.

        Args:
            input: The integer ids: a vector that `offsets` divides into bags, or a dense or jagged
                matrix with a bag in each row.
            offsets: The position where each bag starts, if `input` is a vector.
            per_sample_weights: A floating-point factor for each id, in the shape of `input`.

        Returns:
            A matrix with a row for each bag. That of an empty bag is zero.

        Raises:
            IndexError: If an id is out of range. Nothing has changed by then.
            NotImplementedError: If there are `per_sample_weights` and `mode` is not "sum".
            TypeError: If an argument has the wrong layout or element type.
            ValueError: If the shapes or devices do not fit, if `offsets` does not start at 0, falls
                or exceeds `len(input)`, or if `mode` is unknown or "max" with `scale_grad_by_freq`.
        """
        return self._route(input, offsets, per_sample_weights)

    def _options(self) -> dict[str, Any]:
        pooling = {"mode": self.mode, "include_last_offset": self.include_last_offset}
        return {**super()._options(), **pooling}

    @uncompiled
    def _run_planned(
        self, table: torch.Tensor, input: Any, offsets: Any, weights: Any
    ) -> torch.Tensor | None:
        mode, has_end = self.mode, self.include_last_offset
        if weights is not None or mode not in ("sum", "mean") or not self._is_usual():
            return None
        return planned_lookup.look_up(table, input, self._padding(table), mode, offsets, has_end)

    @uncompiled
    def _run(self, table: torch.Tensor, input: Any, offsets: Any, weights: Any) -> torch.Tensor:
        has_end = self.include_last_offset
        self._check_mode(input, weights)
        if getattr(input, "layout", None) == torch.jagged and input.ndim == 2:
            input, offsets, has_end = input.values(), input.offsets(), True
            weights = None if weights is None else weights.values()
        with on_backend_of(table), backend().deferred_checks():
            ids = _checked_view(input, "input", table)
            bags = _checked_bags(ids, offsets, has_end, table, self._height(table))
            factors = None
            if weights is not None:
                weights = weights.reshape(-1)
                factors = _checked_view(weights, "per_sample_weights", table, integers=False)
            lookup = BagLookup(bags, self._padding(table), self.mode, factors)
            return self._look_up(table, lookup, weights, self.scale_grad_by_freq)

    def _check_mode(self, input: torch.Tensor, weights: torch.Tensor | None) -> None:
        """Raise unless the mode, the other options and the per-sample weights go together."""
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


def _checked_bags(
    ids: DenseArray, offsets: torch.Tensor | None, has_end: bool, table: torch.Tensor, height: int
) -> Bags:
    """Check `ids` and divide them into bags. With `has_end`, the last offset ends the last bag."""
    if ids.ndim == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input has two dimensions")
        starts = backend().arange(len(ids) + 1) * ids.shape[1]
        return Bags(as_id_vector(ids.reshape((-1,)), height, "input"), starts, height)
    if ids.ndim != 1:
        raise ValueError(f"input must have one or two dimensions, but has shape {ids.shape}")
    if offsets is None:
        raise ValueError("offsets is needed when input has one dimension")
    bags = Bags.checked(ids, _checked_view(offsets, "offsets", table), height)
    if not has_end:
        return bags
    if len(bags.starts) < 2:
        raise ValueError("with include_last_offset, offsets needs at least one entry")
    return bags.without_last()


def _eager_lookup(kind: type[TableModule], **options: Any) -> operator.EagerLookup:
    """Return the lookup of a module of class `kind` with these options, in any table."""
    module = kind(1, 1, device="meta")
    vars(module).update(options)

    def run(*arguments: Any) -> torch.Tensor:
        out = module._run_planned(*arguments)
        return module._run(*arguments) if out is None else out

    return run


operator.BUILDERS.update(
    Embedding=partial(_eager_lookup, Embedding), EmbeddingBag=partial(_eager_lookup, EmbeddingBag)
)
