"""Subclasses of PyTorch's `Embedding` and `EmbeddingBag` that have row-sparse gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rowsparse.torch.lookup.description import BAGS
from rowsparse.torch.nn.stacked import class_in_stack
from rowsparse.torch.nn.table_module import TableModule
from rowsparse.torch.table.store import Store, store_of


class FixedTable(TableModule):
    """The base class of `Embedding` and `EmbeddingBag`, whose ids are the numbers of rows."""

    sparse: bool
    _was_sparse = False  # the value of `sparse` that `revert` restores
    _sections: Sequence[int] = ()  # if the weight is a stack, the bounds of the tables in it

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._was_sparse = self.sparse
        self.sparse = True  # DistributedDataParallel expects a sparse gradient only if this is set
        self._register()
        given = (x for x in (*args, *options.values()) if type(x) is torch.Tensor)
        if store := store_of(self._table()):
            store.aliases.source = next(given, None)

    def _equip(self, weight: torch.Tensor, store: Store) -> None:
        store.sections = self._sections or store.sections

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_stack_module" in state:
            self.__class__ = class_in_stack(type(self))  # type: ignore[assignment,arg-type]
        return state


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
        return self._look_up(input)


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

    _input_form = BAGS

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
        return self._look_up(input, offsets, per_sample_weights)
