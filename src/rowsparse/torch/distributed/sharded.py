"""Embedding modules that are built with their rows split over the ranks."""

from typing import Any

from rowsparse.torch.collectives import Group
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag, FixedTable
from rowsparse.torch.nn.table_module import Folder


class _Sharded(FixedTable):
    """A table that has its placement from the start, and so never holds other ranks' rows."""

    def __init__(self, *args: Any, group: Group = None, folder: Folder = None, **options: Any):
        self._build_in_place(args, options, folder, group)

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        saved = state["_placement"]  # which a subclass's own `__getstate__` may have left as it was
        return {**state, "_placement": saved if isinstance(saved, dict) else {"group": saved.group}}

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
        folder: A folder in whose files this rank's rows and their optimizer state live.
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


class ShardedEmbeddingBag(_Sharded, EmbeddingBag):
    """An `EmbeddingBag` whose rows are split over the ranks of a process group.

    `weight` holds only this rank's rows, `local_rows`. A lookup is a collective: all ranks must
    build and call the tables in the same order and use each result in their loss, if need be with
    no ids. Gradients are averaged over the ranks. In a `state_dict`, the weight is a `DTensor`.

    Args:
        *args: The arguments of `torch.nn.EmbeddingBag`, which describe the whole table.
        group: The process group, or None for the default one.
        folder: A folder in whose files this rank's rows and their optimizer state live.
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
