"""`top_k` for tables of every kind, on any device and on several ranks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rowsparse.backends.gpu.conversions import to_numpy
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.exports import exported_from
from rowsparse.kernels.top_k import ENTRY, Request, as_results, best_entries, best_of
from rowsparse.ops.retrieval import checked_request
from rowsparse.torch import internals
from rowsparse.torch.modules.directory import Directory
from rowsparse.torch.modules.searched_rows import SearchedRows
from rowsparse.torch.modules.table_module import TableModule
from rowsparse.torch.ranks import identity
from rowsparse.torch.ranks.collectives import collective, device_of, from_every_rank


@exported_from("rowsparse.torch")
@uncompiled
def top_k(
    queries: torch.Tensor, table: nn.Module, k: int, *, exclude: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find the `k` rows of a table that have the largest inner products with each query.

    The search is exact, and reads one version of the rows, with all optimizer steps applied. It
    admits no key, counts no use, applies no `max_norm`, and records nothing for autograd. It needs
    memory for neither all scores nor a copy of the table. Each score is summed in float64 and then
    rounded, so the result does not depend on the device, or on the number of threads or ranks.

    On a sharded table every rank must call it. Each gets the answer to its own arguments.

    Args:
        queries: A tensor of the shape `(..., width)`.
        table: An `nn.Embedding`, an `nn.EmbeddingBag`, or any table of rowsparse, such as a
            dynamic, sharded or served one, or `collection[name]`.
        k: The number of rows to find for each query.
        exclude: Each query's keys to leave out, as an integer tensor of the shape `(..., n)`, or
            for a matrix of queries, as a list of tensors or a jagged tensor. Keys that the table
            lacks are ignored.

    Returns:
        The scores and the int64 keys, both of the shape `(..., k)` and on the device of `queries`.
        The best come first, and among equal scores the smaller key. The keys of a fixed table are
        its ids. Scores are float64 if the queries or the rows are, and otherwise float32.

        The padding row never appears, nor does a row whose score is NaN or `-inf`. If too few rows
        remain, the last places have the score `-inf` and the key -1.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not fit, `k` is negative, or the table has no values.

    Example:
        >>> import torch
        >>> import rowsparse.torch as rst
        >>> items = rst.DynamicEmbedding(2)
        >>> items.insert([70, -5, 12], torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 1.0]]))
        >>> rst.top_k(torch.ones(1, 2), items, 2)
        (tensor([[4., 2.]]), tensor([[12, -5]]))
    """
    if not isinstance(table, TableModule | nn.Embedding | nn.EmbeddingBag):
        raise TypeError(
            f"table must be an embedding module, such as collection[name], not "
            f"{type(table).__name__}; nn.Embedding.from_pretrained makes one of a tensor"
        )
    directory = table._directory(0) if isinstance(table, TableModule) else Directory(table)

    def checked(rows: SearchedRows) -> Request:
        if (
            not isinstance(queries, torch.Tensor)
            or queries.is_nested
            or internals.has_own_dispatch(queries)
        ):
            raise TypeError(f"queries must be a dense tensor, not {type(queries).__name__}")
        return checked_request(to_numpy(queries), k, _on_host(exclude), rows.width, rows.dtype)

    def search(rows: SearchedRows) -> tuple[Request, np.ndarray]:
        request = checked(rows)
        return request, best_entries(request, rows.height, rows.padding, rows.scan)

    with torch.no_grad():
        if directory.placement.groups:
            with device_of(table):
                request, entries = _on_all_ranks(directory, checked)
        else:
            request, entries = directory.with_rows(search)
    scores, keys = as_results(entries.reshape(*queries.shape[:-1], request.k), request.dtype)
    return torch.from_numpy(scores).to(queries.device), torch.from_numpy(keys).to(queries.device)


def _on_host(keys: Any) -> Any:
    """Return `exclude` with arrays in place of its tensors."""
    if isinstance(keys, torch.Tensor):
        return _on_host(keys.cpu().unbind()) if keys.is_nested else to_numpy(keys)
    if isinstance(keys, list | tuple):
        return [to_numpy(x) if isinstance(x, torch.Tensor) else x for x in keys]
    return keys


def _entries(requests: list[Request], rows: SearchedRows) -> list[np.ndarray]:
    """Answer requests. Those with the same `k` and type share their passes over the rows."""
    answers: dict[int, np.ndarray] = {}
    for kind in {(x.k, x.dtype) for x in requests}:
        alike = {n: x for n, x in enumerate(requests) if (x.k, x.dtype) == kind}
        counts = np.concatenate([[0], *(np.diff(x.bounds) for x in alike.values())])
        queries = np.concatenate([x.queries.astype(np.float64) for x in alike.values()])
        excluded = np.concatenate([x.excluded.ravel()[: x.bounds[-1]] for x in alike.values()])
        joined = Request(queries, kind[0], excluded, counts.cumsum(), kind[1])
        entries = best_entries(joined, rows.height, rows.padding, rows.scan)
        for n, x in alike.items():
            answers[n], entries = entries[: len(x.queries)], entries[len(x.queries) :]
    return [answers[n] for n in range(len(requests))]


def _on_all_ranks(
    directory: Directory, checked: Callable[[SearchedRows], Request]
) -> tuple[Request, np.ndarray]:
    """Answer every rank's request from this rank's rows, and merge the answers to our own."""
    placement: Any = directory.placement
    group, tables = placement.group, [placement.identity]
    own = placement.on_every_rank(partial(directory.with_rows, checked))
    everyone = from_every_rank((own, identity.fingerprint(tables)), group)
    identity.agree(tables, [x for _, x in everyone], group)
    answer = partial(_entries, [x for x, _ in everyone])
    answers = placement.on_every_rank(partial(directory.with_rows, answer))
    shape = len(everyone), len(own.queries), own.k
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
    sent = torch.from_numpy(np.concatenate([x.ravel() for x in answers]).view(np.int64))
    received = torch.empty(2 * math.prod(shape), dtype=torch.int64, device=device)
    sizes = [len(received) // shape[0]] * shape[0], [2 * x.size for x in answers]
    collective(dist.all_to_all_single, received, sent.to(device), *sizes, group)
    return own, best_of(received.cpu().numpy().view(ENTRY).reshape(shape))
