"""A loss that estimates the cross-entropy over all rows of a table from a sample of them."""

import math
from collections import deque
from collections.abc import Iterable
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
from rowsparse.torch import internals
from rowsparse.torch.lookup.batch import check_tensor
from rowsparse.torch.lookup.keys import without_occurrences
from rowsparse.torch.modules.collection import EmbeddingCollection, has_usual_forward
from rowsparse.torch.modules.dynamic import DynamicEmbeddingBag, DynamicTable
from rowsparse.torch.modules.key_arguments import as_keys
from rowsparse.torch.ranks.placement import UNSHARDED

_CLASSES_AT_ONCE, _QUERIES_AT_ONCE = 8192, 512  # in the full loss
_NO_SINGLE_ROWS = nn.EmbeddingBag, DynamicEmbeddingBag, EmbeddingCollection, nn.Linear
_REDUCTIONS = "mean", "sum", "none"
_USUAL_IGNORE_INDEX = -100

# Hashes of the latest calls that took keys from a dynamic table, and of the keys that they took.
_noted_classes: deque[tuple[int, int]] = deque(maxlen=1024)


@exported_from("rowsparse.torch")
class SampledSoftmaxLoss(nn.Module):
    """Estimates `cross_entropy(queries @ table.weight.T, targets)` at the cost of `samples` rows.

    The batch shares one draw of classes, with replacement, from PyTorch's generator for the CPU.
    The probabilities are `q = (1 - uniform) * counts / counts.sum() + uniform / len(counts)`.
    With scores `s`, target `y`, and the draws `n` that are not `y`, the loss is the mean of
    `log(exp(s[y]) + sum(exp(s[n]) / (samples * q[n]))) - s[y]`. It tends to the full loss as
    `samples` grows. In eval mode it is that loss, computed in pieces.

    With `counts=None` the classes are the table's rows, or the keys that it has once the targets
    have been looked up, apart from `padding_idx`. They are drawn uniformly, and the targets are ids
    or keys. A target that has no row is one more class for its own query, with a score of zero.

    In a dynamic table, only the lookup of the targets counts as a use of their keys. A key that
    is merely drawn gets no row, comes no closer to `min_count`, and is not saved from eviction.

    Args:
        counts: The frequency of each class, or None to take the classes from the table.
        samples: The number of draws.
        keys: The id or key in the table for each of `counts`. By default class `i` is row `i`.
        uniform: The share of the probability that is spread evenly over the classes.
        ignore_index: A target that has no loss and is left out of the mean, or None for no such.
        reduction: "mean" or "sum" of the targets' losses, or "none" for each of them.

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
        >>> table, loss = rst.DynamicEmbedding(8), rst.SampledSoftmaxLoss(None, reduction="none")
        >>> loss(torch.randn(3, 8), table, torch.tensor([-7, 2**62, -100])).shape
        torch.Size([3])
        >>> table.keys().tolist() == [-7, 2**62]
        True
    """

    reduction = "mean"  # as in a pickle from before there was a choice

    def __init__(
        self,
        counts: Any,
        samples: int = 1024,
        *,
        keys: Any = None,
        uniform: float = 0.5,
        ignore_index: int | None = _USUAL_IGNORE_INDEX,
        reduction: str = "mean",
    ):
        super().__init__()
        self.samples = checked_integer(samples, "samples", 1, 2**31)
        if ignore_index is not None:
            ignore_index = checked_integer(ignore_index, "ignore_index", -(2**63), 2**63 - 1)
        self.ignore_index, self.reduction = ignore_index, reduction
        if not hasattr(uniform, "__float__"):
            raise TypeError(f"uniform must be a number, not {uniform!r}")
        if not 0 <= uniform <= 1:
            raise ValueError(f"uniform must be from 0 to 1, not {uniform}")
        self._bounds: torch.Tensor | None = None
        self._keys: torch.Tensor | None = None
        if counts is None:
            if keys is not None:
                raise ValueError("keys needs counts; with counts=None the table has the classes")
            return
        shares = _shares(counts)
        q = (1 - float(uniform)) * shares + float(uniform) / len(shares)
        # These are not buffers, since `half` would round those and DDP broadcast them at each call.
        # Class `i` is drawn for the integers from `_bounds[i]` up to the next bound.
        self._bounds = torch.from_numpy(np.append(0, np.ceil(q * 2**62).astype(np.int64).cumsum()))
        self._keys = None if keys is None else torch.from_numpy(as_keys(keys))
        if (ids := self._keys) is not None and not len(ids) == len(torch.unique(ids)) == len(q):
            raise ValueError(f"keys must have a distinct key for each of the {len(q)} counts")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reduction" and value not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {value!r}")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """Return the numbers of classes and of draws."""
        return f"{None if self._bounds is None else len(self._bounds) - 1}, samples={self.samples}"

    @uncompiled
    def forward(
        self, queries: torch.Tensor, table: nn.Module, targets: torch.Tensor
    ) -> torch.Tensor:
        """Return the loss. For a sharded table this is a collective.

        Args:
            queries: A tensor of shape `(..., width)`.
            table: A module of any kind that looks up single rows, such as `collection[name]`.
            targets: Each query's class, in shape `(...)`. With `counts` that is its place among
                those, also if there are `keys`. Without, it is its id or key.

        Returns:
            What `cross_entropy` does. With `reduction="none"` that has the shape of `targets`, and
            zeros for the ignored ones. Otherwise it is a scalar, and the mean of nothing is NaN.

        Raises:
            IndexError: If a target is out of range, or is padding. Nothing has changed then.
            TypeError: If an argument has the wrong type, or the table pools its rows.
            ValueError: If the shapes do not fit, or the table has another number of rows. Also if
                a target is the default `ignore_index`, and at the same time a key of the table.
            NotImplementedError: If there are no `counts`, and the table is dynamic and sharded.
        """
        try:
            queries, classes, kept = self._checked(queries, table, targets)
        except Exception:
            # The other ranks are waiting in a lookup. One that fails here makes them raise too.
            if getattr(table, "_placement", UNSHARDED).groups:
                with suppress(Exception):
                    table(None)
            raise
        if self.training:
            losses = self._sampled_losses(queries, table, classes)
        else:
            with without_occurrences():
                losses = self._full_losses(queries, table, classes)
        if self.reduction == "none":
            return losses.new_zeros(kept.shape).masked_scatter(kept.to(losses.device), losses)
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def _checked(self, queries: Any, table: Any, targets: Any) -> tuple[torch.Tensor, ...]:
        """Return the queries and targets that are not ignored, and a mask of which those are.

        The last two are on the CPU.
        """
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
        queries, classes = queries.reshape(targets.numel(), shape[-1]), targets.long().cpu().ravel()
        kept = _differ(classes, self.ignore_index)
        if ignores_any := not kept.all():
            queries, classes = queries[kept.to(queries.device)], classes[kept]
        if (count := self._class_count(table)) is None:
            if ignores_any and self.ignore_index == _USUAL_IGNORE_INDEX != self._padding(table):
                _check_is_no_key(_USUAL_IGNORE_INDEX, table)
        elif len(wrong := classes[(classes < 0) | (classes >= count)]):
            hint = "" if self._keys is None else "; a target is a position in keys, and not a key"
            raise IndexError(f"the target {wrong[0]} is out of range for {count} classes{hint}")
        if (padding := self._padding(table)) is not None and (classes == padding).any():
            raise IndexError(
                f"the target {padding} is the table's padding_idx, which is no class; to leave "
                f"such targets out, pass ignore_index={padding}"
            )
        return queries, classes, kept.view(targets.shape)

    def _class_count(self, table: nn.Module) -> int | None:
        """Return how many classes there are, with padding, or None if they are the table's keys."""
        height: int | None = getattr(table, "num_embeddings", None)
        if self._bounds is not None:
            count = len(self._bounds) - 1
            if self._keys is None and height not in (None, count):
                raise ValueError(
                    f"there are {count} counts, but the table has {height} rows; if only some rows "
                    "are classes, name them in keys"
                )
            return count
        if height is None and not isinstance(table, DynamicTable):
            raise TypeError(
                f"with counts=None the table must be dynamic or have num_embeddings, which a "
                f"{type(table).__name__} has not"
            )
        if height is None and getattr(table, "_placement", UNSHARDED).groups:
            raise NotImplementedError(
                "a sharded dynamic table needs counts and keys, since no rank has all its keys"
            )
        return height

    def _padding(self, table: nn.Module) -> int | None:
        """Return the id or key that is no class. Where there are `counts`, those alone decide."""
        return getattr(table, "padding_idx", None) if self._bounds is None else None

    def _rows(self, table: nn.Module, classes: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ids = classes if self._keys is None else self._keys[classes]
        return table(ids.to(like.device)).to(like.dtype)

    def _draw(self, table: Any, classes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the drawn classes, and how often each was expected to be drawn."""
        if (bounds := self._bounds) is not None:
            points = torch.randint(total := int(bounds[-1]), (self.samples,), device="cpu")
            draws = torch.searchsorted(bounds, points, right=True) - 1
            return draws, (bounds[draws + 1] - bounds[draws]).double() * (self.samples / total)
        expected = torch.ones(1, dtype=torch.float64, device="cpu")

        def places(count: int) -> np.ndarray:
            expected.fill_(self.samples / max(count, 1))
            # Below 2**32 PyTorch takes the remainder of 32 random bits, which favours low numbers.
            return torch.randint(2**62, (count and self.samples,), device="cpu").numpy() % count

        if (count := self._class_count(table)) is not None:
            return torch.from_numpy(places(count)), expected
        return _repeatable(table._chosen_keys(places), table, classes), expected

    def _sampled_losses(
        self, queries: torch.Tensor, table: nn.Module, classes: torch.Tensor
    ) -> torch.Tensor:
        if any(isinstance(x, DynamicTable) for x in table.modules()):
            own = self._rows(table, classes, queries)  # first, since it may admit and evict keys
            draws, expected = self._draw(table, classes)
            with without_occurrences():
                drawn = self._rows(table, draws, queries)
        else:
            draws, expected = self._draw(table, classes)
            rows = self._rows(table, torch.cat([classes, draws]), queries)
            own, drawn = torch.split(rows, [len(classes), len(draws)])
        if (padding := self._padding(table)) is not None:
            expected = expected.where(draws != padding, math.inf)  # which gives it no weight
        first, device = _paired_scores(queries, own), queries.device
        scores = (queries @ drawn.T).to(first.dtype) - expected.log().to(device, first.dtype)
        scores.masked_fill_(classes.to(device)[:, None] == draws.to(device), -math.inf)
        return -F.log_softmax(torch.cat([first[:, None], scores], 1), 1)[:, 0]

    def _all_classes(self, table: Any, classes: torch.Tensor) -> Iterable[torch.Tensor]:
        """Return all classes in rising order, in pieces that are not empty."""
        pieces: Iterable[torch.Tensor]
        if (count := self._class_count(table)) is None:
            keys = _repeatable(np.sort(table.keys().numpy(force=True)), table, classes)
            pieces = torch.split(keys, _CLASSES_AT_ONCE)
        else:
            firsts = range(0, count, _CLASSES_AT_ONCE)
            pieces = (
                torch.arange(x, min(x + _CLASSES_AT_ONCE, count), device="cpu") for x in firsts
            )
        return filter(len, (x[_differ(x, self._padding(table))] for x in pieces))

    def _full_losses(
        self, queries: torch.Tensor, table: nn.Module, classes: torch.Tensor
    ) -> torch.Tensor:
        batches, device = torch.split(queries, _QUERIES_AT_ONCE), queries.device
        own = _at_least_float32(queries[:, :0]).sum(1)  # zeros, in the graph even without classes
        totals, lack_rows = (
            torch.full_like(own, -math.inf),
            torch.ones_like(classes, dtype=torch.bool),
        )
        for piece in self._all_classes(table, classes):
            rows = self._rows(table, piece, queries)
            places = torch.searchsorted(piece, classes).clamp(max=len(piece) - 1)
            lack_rows &= (are_elsewhere := piece[places] != classes)
            places = places.masked_fill(are_elsewhere, -1).to(device)
            parts = [
                checkpoint(_scored, x, rows, y, use_reentrant=False, preserve_rng_state=False)
                for x, y in zip(batches, torch.split(places, _QUERIES_AT_ONCE), strict=True)
            ]
            sums, scores = torch.cat(parts, 1)
            own, totals = own + scores, totals.logaddexp(sums)
        if lack_rows.any():
            scores = _paired_scores(queries, self._rows(table, classes, queries))
            return (totals.logaddexp(scores) - scores).where(lack_rows.to(device), totals - own)
        return totals - own


def _differ(classes: torch.Tensor, other: int | None) -> torch.Tensor:
    return torch.ones_like(classes, dtype=torch.bool) if other is None else classes != other


def _check_is_no_key(ignored: int, table: Any) -> None:
    if table._has_key(ignored):
        raise ValueError(
            f"the target {ignored} is both ignore_index and a key of the table; pass "
            f"ignore_index=None if it is a class, or give the table padding_idx={ignored} if not"
        )


def _repeatable(keys: np.ndarray, table: nn.Module, targets: torch.Tensor) -> torch.Tensor:
    """Return the keys that a call takes from a table, or raise if its recomputation takes others.

    An activation checkpoint restores the generator but not the table. So a recomputed call is
    recognized by its table, its targets and the generator's state.
    """
    call = hash((id(table), targets.numpy().tobytes(), torch.get_rng_state().numpy().tobytes()))
    taken = hash(keys.tobytes())
    if internals.current_backward_pass() < 0:
        _noted_classes.append((call, taken))
    elif dict(_noted_classes.copy()).get(call, taken) != taken:
        raise RuntimeError(
            "the table has gained or lost keys since the loss that is being recomputed; move the "
            "loss out of the activation checkpoint"
        )
    return torch.from_numpy(keys)


def _paired_scores(queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return (_at_least_float32(queries) * _at_least_float32(rows)).sum(1)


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
