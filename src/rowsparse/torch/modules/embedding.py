"""Subclasses of PyTorch's `Embedding` and `EmbeddingBag` that have row-sparse gradients."""

import inspect
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import torch
from torch import nn

from rowsparse.exports import exported_from
from rowsparse.torch import internals
from rowsparse.torch.lookup.description import BAGS
from rowsparse.torch.modules.stack import class_in_stack
from rowsparse.torch.modules.table_module import Folder, TableModule, checked_folder
from rowsparse.torch.ranks.collectives import Group
from rowsparse.torch.ranks.draws import fill_in_blocks
from rowsparse.torch.ranks.placement import BlockPlacement
from rowsparse.torch.table.memory import new_rows
from rowsparse.torch.table.share import refuse_share
from rowsparse.torch.table.share_uses import plain
from rowsparse.torch.table.store import Store, store_of


class FixedTable(TableModule):
    """The base class of `Embedding` and `EmbeddingBag`, whose ids are the numbers of rows."""

    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    scale_grad_by_freq: bool
    sparse: bool
    _torch_class: ClassVar[Any]  # PyTorch's class with the same arguments
    _was_sparse = False  # the value of `sparse` that `revert` restores
    _sections: Sequence[int] = ()  # if the weight is a stack, the bounds of the tables in it

    def __init__(self, *args: Any, folder: Folder = None, **options: Any):
        for x in (*args, *options.values()):
            refuse_share(x, "a new table")
        if folder is not None:
            self._build_in_place(args, options, folder)
            return
        super().__init__(*args, **options)
        self._was_sparse = self.sparse
        self.sparse = True  # DistributedDataParallel expects a sparse gradient only if this is set
        self._register()
        given = (x for x in (*args, *options.values()) if type(x) is torch.Tensor)
        if store := store_of(self._table()):
            store.source = next(given, None)

    def _build_in_place(self, args: Any, options: Any, folder: Folder, *group: Group) -> None:
        """Construct the table in a folder or as a shard, without first building it in memory."""
        given = inspect.signature(self._torch_class).bind(*args, **options).arguments
        whole, device = given.pop("_weight", None), given.pop("device", None)
        FixedTable.__init__(self, **given, device="meta")
        template, self._folder = self._table(), checked_folder(folder)
        if whole is not None and whole.shape != template.shape:
            raise ValueError(f"the weight must have shape {template.shape}, not {whole.shape}")
        if group:
            self._placement = self._new_placement(*group)
        like = torch.empty(0, dtype=template.dtype, device=device) if whole is None else whole
        shape = len(self._placement.block(self.num_embeddings)[0]), self.embedding_dim
        values = new_rows(shape, like.dtype, like.device, self._folder)
        if whole is not None:
            values.copy_(self._placement.part(whole).detach())
        self.weight = nn.Parameter(values, template.requires_grad)
        self._register()
        if whole is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, *args: Any, folder: Folder = None, **options: Any) -> Self:
        """Build a table from given rows, as PyTorch does. With `folder`, they are copied there.

        A table that defers its first step moves to a copy, and leaves the given rows untouched.
        """
        make = cls if folder is None else partial(cls, folder=folder)
        return cls._torch_class.from_pretrained.__func__(make, *args, **options)

    def reset_parameters(self) -> None:
        """Fill the rows with standard normal values, and the padding row with zeros.

        For one seed, a sharded table is the same under any number of ranks.
        """
        if not isinstance(self._placement, BlockPlacement):
            super().reset_parameters()  # type: ignore[misc]
        elif not self.weight.is_meta:
            self._fill_share(
                self.local_weight, self._placement, int(torch.randint(2**31, (), device="cpu"))
            )

    @torch.no_grad()
    def _fill_share(self, weight: torch.Tensor, placement: BlockPlacement, seed: int) -> None:
        """Draw this rank's initial rows in seeded blocks that are the same for any rank count."""
        fill_in_blocks(weight, placement.rows, seed, torch.Tensor.normal_)
        if (padding := placement.local_row(self.padding_idx)) is not None:
            weight[padding] = 0

    @cached_property  # which, unlike a property, lets a subclass use the name for something else
    def local_rows(self) -> range:
        """The rows that `weight` holds on this rank. Only a sharded table has this attribute."""
        return self._placement.rows  # type: ignore[attr-defined]

    @property
    def local_weight(self) -> torch.Tensor:
        """The rows `local_rows`, as a plain tensor on the memory of a sharded table's `weight`.

        It is detached, so it can be written to at any time. An assignment copies into it.
        """
        if not self._placement.groups and "local_weight" in vars(self):  # a subclass's own
            return vars(self)["local_weight"]
        if not self._placement.groups:
            raise AttributeError("only a sharded table has a local_weight")
        return plain(self.weight.detach())

    @local_weight.setter
    def local_weight(self, rows: torch.Tensor) -> None:
        if self._placement.groups:
            self.local_weight.copy_(rows.detach())
        else:
            vars(self)["local_weight"] = rows

    def _new_placement(self, group: Group) -> BlockPlacement:
        if self.scale_grad_by_freq:
            raise ValueError("a sharded table does not take scale_grad_by_freq")
        return BlockPlacement((self.num_embeddings, self.embedding_dim), group)

    def _equip(self, weight: torch.Tensor, store: Store) -> None:
        super()._equip(weight, store)
        store.sections = self._sections or store.sections

    def _check_share(self, weight: torch.Tensor) -> None:
        """Raise unless the weight of a sharded table can be this rank's share of it."""
        if len(weight) != len(self.local_rows):
            raise ValueError(
                f"this rank holds {len(self.local_rows)} rows of the sharded table, but its weight "
                f"has {len(weight)}; move it between numbers of ranks with save_checkpoint"
            )

    def _check_plain(self, weight: torch.Tensor) -> None:
        if self._placement.groups and not self._table().is_meta and self._placement.share[1] > 1:
            raise NotImplementedError(
                "a sharded table cannot be exported, traced or transformed, since other ranks have "
                "some of its rows; load its checkpoint into a table that is not sharded"
            )

    # Checkpoints and pickles

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        weight = state.get(f"{prefix}weight")
        if weight is not None and not isinstance(weight, nn.Parameter):
            state[f"{prefix}weight"] = self._placement.whole(weight)

    def _before_loading(self, loading: internals.ModuleLoading) -> None:
        if (key := f"{loading.prefix}weight") in loading.state:
            loading.state[key] = self._placement.part(loading.state[key])

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_stack_module" in state:
            self.__class__ = class_in_stack(type(self))  # type: ignore[assignment,arg-type]
        return state


@exported_from("rowsparse.torch")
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
        folder: A folder in whose files the rows and their optimizer state live, in place of memory.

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

    _torch_class = nn.Embedding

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


@exported_from("rowsparse.torch")
class EmbeddingBag(FixedTable, nn.EmbeddingBag):
    """A `torch.nn.EmbeddingBag` whose gradient is a COO tensor of distinct sorted rows.

    It has PyTorch's arguments, input forms and `state_dict` keys. See `Embedding` for the limits
    of the gradient, and for the arguments that are not listed here.

    Args:
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` has one more entry, where the last bag ends.
        padding_idx: An id that is left out of every bag, and so gets no gradient.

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

    _torch_class, _input_form = nn.EmbeddingBag, BAGS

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
