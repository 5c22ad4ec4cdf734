"""Lookups on PyTorch's own operators, for export, for `torch.func` and for reverted models."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from rowsparse.torch import internals
from rowsparse.torch.lookup.description import COLLECTION, Table
from rowsparse.torch.ranks.fsdp import GATHERED
from rowsparse.torch.table.store import flush, is_special


def is_needed(*tables: torch.Tensor) -> bool:
    """Return whether a lookup cannot run our kernels, as when it is exported or has no values.

    Under a transformation or an export outside Dynamo, it also applies the tables' pending steps.
    """
    if torch.compiler.is_dynamo_compiling():
        if internals.is_exporting() or internals.in_func_transform():
            return True
    elif internals.is_transformed() or torch.compiler.is_exporting():
        with internals.outside_transforms():
            for table in tables:  # What is traced now may later run where reads are not seen.
                flush(torch.func.debug_unwrap(table))
        return True
    return any([is_special(table) or hasattr(table, GATHERED) for table in tables])


def look_up(
    form: str,
    tables: Sequence[Table],
    parameters: Sequence[torch.Tensor],
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """Look up a batch with `F.embedding` and `F.embedding_bag`, whose gradients are dense."""
    if form != COLLECTION:
        has_end = tables[0].include_last_offset
        return _look_up_one(tables[0], parameters[0], has_end, input, offsets, weights)
    calls = [partial(_look_up_one, table, parameters[table.source], False) for table in tables]
    return look_up_separately(calls, [x.mode is not None for x in tables], input, offsets, weights)


def _look_up_one(
    table: Table,
    weight: torch.Tensor,
    has_end: bool,
    ids: torch.Tensor,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    if table.height is not None and table.placement == "local":
        weight = weight[table.first_row : table.first_row + table.height]
    options = table.max_norm, table.norm_type, table.scale_grad_by_freq
    if table.mode is None:
        return F.embedding(ids, weight, table.padding_idx, *options)
    return F.embedding_bag(
        ids, weight, offsets, *options, table.mode, False, weights, has_end, table.padding_idx
    )


def look_up_separately(
    tables: Sequence[Callable[..., torch.Tensor]],
    pools: Sequence[bool],
    input: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """Split a collection's batch and call each table. `pools` says which tables take bags."""
    count, results = len(tables), []
    if offsets is None:
        if input.ndim not in (2, 3) or input.shape[1] != count:
            raise ValueError(f"input must have {count} columns, but has shape {tuple(input.shape)}")
        if input.ndim == 2:
            input, weights = input[:, :, None], None if weights is None else weights[:, :, None]
    else:
        starts, ends = offsets[:-1].reshape(count, -1), offsets[1:].reshape(count, -1)
    for k, table in enumerate(tables):
        if offsets is None:
            places, bags = (slice(None), k), None
        else:
            first = starts[k, :1].sum()  # which is 0 for an empty batch
            length = (ends[k] - starts[k]).sum().item()
            if not pools[k]:
                one_each = ((ends[k] - starts[k]) == 1).all()
                internals.assert_on_device(one_each, "an Embedding takes one id for each example")
                length = starts.shape[1]
            places, bags = first + torch.arange(length, device=input.device), starts[k] - first  # type: ignore[assignment]
        ids, factors = input[places].contiguous(), None if weights is None else weights[places]
        if pools[k]:
            results.append(table(ids, bags, factors))
        else:
            rows = table(ids if offsets is not None else ids.reshape(input.shape[0]))
            results.append(
                rows if factors is None else rows * factors.reshape(-1, 1).to(rows.dtype)
            )
    return torch.cat(results, 1)
