"""Embedding modules whose rows are split over the ranks."""

import inspect
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from rowsparse.torch import internals, shards
from rowsparse.torch.distributed.blocks import BlockPlacement
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag, FixedTable
from rowsparse.torch.table.store import Store

_RANDOM_BLOCK = 1 << 18  # the initial values are drawn in blocks of this many, each with a seed


class _Sharded(FixedTable):
    """The part of both sharded modules that holds one rank's rows and fetches the others'."""

    _torch_class: ClassVar[type[nn.Module]]  # PyTorch's class with the same arguments
    weight: torch.Tensor
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    scale_grad_by_freq: bool

    def __init__(self, *args: Any, group: shards.Group = None, **options: Any):
        given = inspect.signature(self._torch_class).bind(*args, **options).arguments
        whole, device = given.pop("_weight", None), given.pop("device", None)
        super().__init__(**given, device="meta")
        if self.scale_grad_by_freq:
            raise ValueError("a sharded table does not take scale_grad_by_freq")
        if whole is not None and whole.shape != self._table().shape:
            raise ValueError(f"the weight must have shape {self._table().shape}, not {whole.shape}")
        self._placement = BlockPlacement(self.num_embeddings, self.embedding_dim, group)
        shape, template = (len(self.local_rows), self.embedding_dim), self._table()
        if whole is None:
            values = torch.empty(shape, dtype=template.dtype, device=device)
        else:
            values = self._placement.part(whole).detach().clone()
        self.weight = nn.Parameter(values, template.requires_grad)
        self._register()
        if whole is None:
            self.reset_parameters()

    @property
    def local_rows(self) -> range:
        """The rows of the table that `weight` holds on this rank."""
        return self._placement.rows

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Fill this rank's rows with standard normal values, and the padding row with zeros.

        For one seed, the table is the same under any number of ranks.
        """
        if (weight := self.weight).is_meta:
            return
        rows, step = self.local_rows, max(_RANDOM_BLOCK // max(self.embedding_dim, 1), 1)
        seed = int(torch.randint(2**31, (), device="cpu"))
        generator = torch.Generator(weight.device)
        for first in range(rows.start - rows.start % step, rows.stop, step):
            generator.manual_seed(seed + first // step * 0x9E3779B1)
            block = weight.new_empty((step, self.embedding_dim)).normal_(generator=generator)
            start, stop = max(first, rows.start), min(first + step, rows.stop)
            weight[start - rows.start : stop - rows.start] = block[start - first : stop - first]
        if (padding := self._placement.local_row(self.padding_idx)) is not None:
            weight[padding] = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **options: Any) -> torch.Tensor:
        """Look up this rank's ids in the whole table. All ranks must call this together.

        The arguments and the result are those of the module that is not sharded.

        Raises:
            IndexError: If one of this rank's ids is out of range.
            RuntimeError: If another rank was given bad input.
            ValueError: If the ranks are calling different tables, or differ in the table's shape,
                type or need for a gradient.
            TypeError: If the module is inside PyTorch's own `DistributedDataParallel`.
            NotImplementedError: If the call is exported, traced or transformed.
        """
        return super().forward(*args, **options)

    def _table_kind(self) -> dict[str, Any]:
        return {"placement": "block", "height": self.num_embeddings}

    def _equip(self, weight: torch.Tensor, store: Store) -> None:
        shards.mark(weight, self._placement)

    def _check_plain(self, weight: torch.Tensor) -> None:
        if not self._table().is_meta and dist.get_world_size(self._placement.group) > 1:
            raise NotImplementedError(
                f"a {type(self).__name__} cannot be exported, traced or transformed, since other "
                "ranks have some of its rows; load its checkpoint into a table that is not sharded"
            )

    # Checkpoints and pickles

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        state[f"{prefix}weight"] = self._placement.whole(state[f"{prefix}weight"])

    def _before_loading(self, loading: internals.Loading) -> None:
        if (key := f"{loading.prefix}weight") in loading.state:
            loading.state[key] = self._placement.part(loading.state[key])

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {**super()._pickled(attributes), "_placement": {"group": self._placement.group}}

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        shape = state["num_embeddings"], state["embedding_dim"]
        saved = state["_placement"]
        group = saved["group"] if isinstance(saved, dict) else saved.group
        return {**state, "_placement": BlockPlacement(*shape, group)}

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        for name in ("_lookup_group", "_identity", "_counts_were_sent"):
            state.pop(name, None)
        if "_shard" in state:
            state["_placement"] = {"group": state.pop("_shard")[1]}
        return state


class ShardedEmbedding(_Sharded, Embedding):
    """An `Embedding` whose rows are split over the ranks of a process group.

    `weight` holds only this rank's rows, `local_rows`. A lookup is a collective: all ranks must
    build and call the tables in the same order and use each result in their loss, if need be with
    no ids. Gradients are averaged over the ranks. In a `state_dict`, the weight is a `DTensor`.

    Args:
        *args: The arguments of `torch.nn.Embedding`, which describe the whole table.
        group: The process group, or None for the default one.
        **options: The keyword arguments of `torch.nn.Embedding`.

    Raises:
        ValueError: If `scale_grad_by_freq` is set, or a given weight is not of the table's shape.

    Example:
        On each of two ranks:

        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> table = rst.distributed.ShardedEmbedding(1000, 4)  # doctest: +SKIP
        >>> table.weight.shape, table(torch.tensor([3, 700])).shape  # doctest: +SKIP
        (torch.Size([500, 4]), torch.Size([2, 4]))
    """

    _torch_class = nn.Embedding


class ShardedEmbeddingBag(_Sharded, EmbeddingBag):
    """An `EmbeddingBag` whose rows are split over the ranks of a process group.

    `weight` holds only this rank's rows, `local_rows`. A lookup is a collective: all ranks must
    build and call the tables in the same order and use each result in their loss, if need be with
    no ids. Gradients are averaged over the ranks. In a `state_dict`, the weight is a `DTensor`.

    Args:
        *args: The arguments of `torch.nn.EmbeddingBag`, which describe the whole table.
        group: The process group, or None for the default one.
        **options: The keyword arguments of `torch.nn.EmbeddingBag`.

    Raises:
        ValueError: If `scale_grad_by_freq` is set, or a given weight is not of the table's shape.

    Example:
        On each of two ranks:

        >>> import torch, rowsparse.torch as rst
        >>> torch.distributed.init_process_group("gloo")  # doctest: +SKIP
        >>> table = rst.distributed.ShardedEmbeddingBag(1000, 4)  # doctest: +SKIP
        >>> table.weight.shape, table(torch.tensor([[3, 700]])).shape  # doctest: +SKIP
        (torch.Size([500, 4]), torch.Size([1, 4]))
    """

    _torch_class = nn.EmbeddingBag
