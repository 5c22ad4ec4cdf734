"""Subclasses of PyTorch's `Embedding` and `EmbeddingBag` that have row-sparse gradients."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from rowsparse.backends import backend
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch.nn import operator, plain, planned_lookup
from rowsparse.torch.nn.arguments import (
    check_mode,
    checked_bags,
    checked_view,
    on_backend_of,
    unjagged,
)
from rowsparse.torch.nn.lookup import BagLookup, Lookup
from rowsparse.torch.nn.table_module import TableModule
from rowsparse.torch.table.state import state_of


class FixedTable(TableModule):
    """The base class of `Embedding` and `EmbeddingBag`, whose ids are the numbers of rows."""

    padding_idx: int | None
    scale_grad_by_freq: bool
    sparse: bool
    _was_sparse = False  # the value of `sparse` that `revert` restores

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._was_sparse = self.sparse
        self.sparse = True  # DistributedDataParallel expects a sparse gradient only if this is set
        self._register()
        given = (x for x in (*args, *options.values()) if type(x) is torch.Tensor)
        if state := state_of(self._table()):
            state.aliases.source = next(given, None)

    def _padding(self, table: torch.Tensor) -> int | None:
        """Return `padding_idx`, counted from the end if it was set to a negative number."""
        padding = self.padding_idx
        return padding if padding is None or padding >= 0 else padding + self._height(table)

    def _route(self, input: Any, offsets: Any = None, weights: Any = None) -> torch.Tensor:
        """Run a lookup in the way that suits whatever is following the call."""
        table = self._table()
        if not torch.compiler.is_dynamo_compiling():
            if self._is_traced_by_fx(input):
                return operator.lookup(self.weight, input, offsets, weights, self._description())
            if (out := self._run_planned(table, input, offsets, weights)) is not None:
                return out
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
        options = {  # The compiler may have made a number symbolic.
            name: guard_scalar(x) if isinstance(x, int | float) else x
            for name, x in self._options().items()
        }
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


class Embedding(FixedTable, nn.Embedding):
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
        sparse: Ignored, except by `revert`. The attribute is set to true.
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
            ids = checked_view(input, "input", table)
            lookup = Lookup(ids, self._height(table), self._padding(table))
            return self._look_up(table, lookup, None, self.scale_grad_by_freq)


class EmbeddingBag(FixedTable, nn.EmbeddingBag):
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
        sparse: Ignored, except by `revert`. The attribute is set to true.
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
        check_mode(self.mode, self.scale_grad_by_freq, input, weights)
        input, offsets, weights, has_end = unjagged(
            input, offsets, weights, self.include_last_offset
        )
        with on_backend_of(table), backend().deferred_checks():
            ids = checked_view(input, "input", table)
            bags = checked_bags(ids, offsets, has_end, table, self._height(table))
            factors = None
            if weights is not None:
                weights = weights.reshape(-1)
                factors = checked_view(weights, "per_sample_weights", table, integers=False)
            lookup = BagLookup(bags, self._padding(table), self.mode, factors)
            return self._look_up(table, lookup, weights, self.scale_grad_by_freq)


def _eager_lookup(kind: type[FixedTable], **options: Any) -> operator.EagerLookup:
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
