"""A loss that estimates the cross-entropy over all rows of a table from a sample of them."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from rowsparse.arrays.keys import checked_integer
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.exports import exported_from
from rowsparse.torch.lookup.batch import check_tensor
from rowsparse.torch.lookup.keys import without_occurrences
from rowsparse.torch.modules.collection import EmbeddingCollection, has_usual_forward
from rowsparse.torch.modules.dynamic import DynamicEmbeddingBag, DynamicTable
from rowsparse.torch.modules.key_arguments import as_keys
from rowsparse.torch.ranks.placement import UNSHARDED

_CLASSES_AT_ONCE, _QUERIES_AT_ONCE = 8192, 512  # in the full loss
_NO_SINGLE_ROWS = nn.EmbeddingBag, DynamicEmbeddingBag, EmbeddingCollection, nn.Linear


@exported_from("rowsparse.torch")
class SampledSoftmaxLoss(nn.Module):
    """Estimates `cross_entropy(queries @ table.weight.T, targets)` at the cost of `samples` rows.

    The batch shares one draw of classes, with replacement, from PyTorch's generator for the CPU.
    The probabilities are `q = (1 - uniform) * counts / counts.sum() + uniform / len(counts)`.
    With scores `s`, target `y`, and the draws `n` that are not `y`, the loss is the mean of
    `log(exp(s[y]) + sum(exp(s[n]) / (samples * q[n]))) - s[y]`. It tends to the full loss as
    `samples` grows. In eval mode it is that loss, computed in pieces.

    In a dynamic table, only the lookup of the targets counts as a use of their keys. A key that
    is merely drawn gets no row, comes no closer to `min_count`, and is not saved from eviction.

    Args:
        counts: The frequency of each class.
        samples: The number of draws.
        keys: The id or key of each class in the table. By default class `i` is row `i`.
        uniform: The share of the probability that is spread evenly over the classes.
        ignore_index: A target that is left out of the mean.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `counts` is not a vector, or is negative, infinite or all zero; if `keys`
            does not have a distinct key for each class; or if an option is out of its range.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table, loss = rst.Embedding(100_000, 8), rst.SampledSoftmaxLoss(torch.ones(100_000), 64)
        >>> loss(torch.randn(2, 8), table, torch.tensor([7, 99_999])).backward()
        >>> len(table.weight.grad.values()) <= 66
        True
    """

    def __init__(
        self,
        counts: Any,
        samples: int = 1024,
        *,
        keys: Any = None,
        uniform: float = 0.5,
        ignore_index: int = -100,
    ):
        super().__init__()
        self.samples = checked_integer(samples, "samples", 1, 2**31)
        self.ignore_index = checked_integer(ignore_index, "ignore_index", -(2**63), 2**63 - 1)
        if not hasattr(uniform, "__float__"):
            raise TypeError(f"uniform must be a number, not {uniform!r}")
        if not 0 <= uniform <= 1:
            raise ValueError(f"uniform must be from 0 to 1, not {uniform}")
        shares = _shares(counts)
        q = (1 - float(uniform)) * shares + float(uniform) / len(shares)
        # These are not buffers, since `half` would round those and DDP broadcast them at each call.
        # Class `i` is drawn for the integers from `_bounds[i]` up to the next bound.
        self._bounds = torch.from_numpy(np.append(0, np.ceil(q * 2**62).astype(np.int64).cumsum()))
        self._keys = None if keys is None else torch.from_numpy(as_keys(keys))
        if (ids := self._keys) is not None and not len(ids) == len(torch.unique(ids)) == len(q):
            raise ValueError(f"keys must have a distinct key for each of the {len(q)} counts")

    def extra_repr(self) -> str:
        """Return the numbers of classes and of draws."""
        return f"{len(self._bounds) - 1}, samples={self.samples}"

    @uncompiled
    def forward(
        self, queries: torch.Tensor, table: nn.Module, targets: torch.Tensor
    ) -> torch.Tensor:
        """Return the mean loss. For a sharded table this is a collective.

        Args:
            queries: A tensor of shape `(..., width)`.
            table: A module of any kind that looks up single rows, such as `collection[name]`.
            targets: The number of each query's class, also if there are `keys`, in shape `(...)`.

        Returns:
            A scalar, which is NaN if all targets are ignored, as for `cross_entropy`.

        Raises:
            IndexError: If a target is out of range. Nothing has changed then.
            TypeError: If an argument has the wrong type, or the table pools its rows.
            ValueError: If the shapes do not fit, or the table has another number of rows.
        """
        try:
            queries, classes = self._checked(queries, table, targets)
        except Exception:
            # The other ranks are waiting in a lookup. One that fails here makes them raise too.
            if getattr(table, "_placement", UNSHARDED).groups:
                with suppress(Exception):
                    table(None)
            raise
        if not self.training:
            with without_occurrences():
                return self._full_loss(queries, table, classes)
        bounds, device = self._bounds, queries.device
        points = torch.randint(total := int(bounds[-1]), (self.samples,), device="cpu")
        draws = torch.searchsorted(bounds, points, right=True) - 1
        expected = (bounds[draws + 1] - bounds[draws]).double() * (self.samples / total)
        if any(isinstance(x, DynamicTable) for x in table.modules()):
            own = self._rows(table, classes, queries)
            with without_occurrences():
                drawn = self._rows(table, draws, queries)
        else:
            rows = self._rows(table, torch.cat([classes, draws]), queries)
            own, drawn = torch.split(rows, [len(classes), self.samples])
        first = (_at_least_float32(queries) * _at_least_float32(own)).sum(1)
        scores = (queries @ drawn.T).to(first.dtype) - expected.log().to(device, first.dtype)
        scores.masked_fill_(classes.to(device)[:, None] == draws.to(device), -math.inf)
        return -F.log_softmax(torch.cat([first[:, None], scores], 1), 1)[:, 0].mean()

    def _checked(self, queries: Any, table: Any, targets: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the queries whose targets are not ignored, and those targets on the CPU."""
        if isinstance(table, _NO_SINGLE_ROWS) or not isinstance(table, nn.Module):
            raise TypeError(
                f"table must be a module that looks up single rows, not {type(table).__name__}"
            )
        check_tensor(queries, "queries", None, integers=False)
        check_tensor(targets, "targets", None)
        width = [table.embedding_dim] if has_usual_forward(table) else queries.shape[-1:]
        shape = (*targets.shape, *width)
        if queries.shape != shape or not queries.ndim:
            raise ValueError(f"queries must have the shape {shape}, not {tuple(queries.shape)}")
        count = len(self._bounds) - 1
        if self._keys is None and (height := getattr(table, "num_embeddings", count)) != count:
            raise ValueError(
                f"there are {count} counts, but the table has {height} rows; if only some rows are "
                "classes, name them in keys"
            )
        queries, classes = queries.reshape(targets.numel(), shape[-1]), targets.long().cpu().ravel()
        if not (kept := classes != self.ignore_index).all():
            queries, classes = queries[kept.to(queries.device)], classes[kept]
        if len(wrong := classes[(classes < 0) | (classes >= count)]):
            hint = "" if self._keys is None else "; a target is a position in keys, and not a key"
            raise IndexError(f"the target {wrong[0]} is out of range for {count} classes{hint}")
        return queries, classes

    def _rows(self, table: nn.Module, classes: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ids = classes if self._keys is None else self._keys[classes]
        return table(ids.to(like.device)).to(like.dtype)

    def _full_loss(
        self, queries: torch.Tensor, table: nn.Module, classes: torch.Tensor
    ) -> torch.Tensor:
        count, targets = len(self._bounds) - 1, classes.to(queries.device)
        batches = [
            *zip(*(torch.split(x, _QUERIES_AT_ONCE) for x in (queries, targets)), strict=True)
        ]
        own = _at_least_float32(queries.new_zeros(len(queries)))
        totals = torch.full_like(own, -math.inf)
        for first in range(0, count, _CLASSES_AT_ONCE):
            piece = torch.arange(first, min(first + _CLASSES_AT_ONCE, count), device="cpu")
            rows = self._rows(table, piece, queries)
            parts = [
                checkpoint(
                    _scored, x, rows, y - first, use_reentrant=False, preserve_rng_state=False
                )
                for x, y in batches
            ]
            sums, scores = torch.cat(parts, 1)
            own, totals = own + scores, totals.logaddexp(sums)
        return (totals - own).mean()


def _at_least_float32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scored(queries: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each query's log-sum-exp over `rows`, and its target's score if that is among them."""
    scores, places = _at_least_float32(queries @ rows.T), targets.clamp(0, len(rows) - 1)
    own = scores.gather(1, places[:, None])[:, 0].where(places == targets, 0)
    return torch.stack([scores.logsumexp(1), own])


def _shares(counts: Any) -> np.ndarray:
    """Return the counts divided by their sum, or raise if they are not valid frequencies."""
    given = np.asarray(counts.double().numpy(force=True) if torch.is_tensor(counts) else counts)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"counts must hold real numbers, not {given.dtype}")
    if given.ndim != 1 or not len(given):
        raise ValueError(f"counts must be a vector with a value for each class, not {given.shape}")
    if not (np.isfinite(given).all() and given.min() >= 0 and given.any()):
        raise ValueError("counts must be finite and not negative, and must not all be zero")
    scaled = given.astype(np.float64) / given.max()
    return scaled / scaled.sum()
