"""Looks features up by calling their tables, for a collection that has hooks or was reverted."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from rowsparse.torch.lookup.features import Input, naming


def call_for_features(
    tables: Sequence[Any],
    own_modes: Sequence[str | None],
    features: Sequence[tuple[int, str | None]],
    keyed: Collection[int],
    names: Sequence[str],
    inputs: Sequence[Input],
) -> list[torch.Tensor]:
    """Return the result of each feature, given as its table's position and its mode.

    A table is called for each of its features, and gives single rows where their modes differ.
    The tables `keyed` are dynamic, so each gives the rows of all its features in one call.
    """
    rows: dict[int, torch.Tensor] = {}
    for place in keyed:
        if len(own := [f for f, (k, _) in enumerate(features) if k == place]) > 1:
            each = [_used_ids(inputs[f]).reshape(-1).long() for f in own]
            joined = _rows(tables[place], own_modes[place], torch.cat(each))
            rows.update(zip(own, joined.split_with_sizes([*map(len, each)]), strict=True))
    results: list[Any] = [None] * len(features)
    # The gradient of weights reads rows, which a later call would change under `max_norm`.
    weighted = [f for f, x in enumerate(inputs) if x[2] is not None]
    for f in [f for f, x in enumerate(inputs) if x[2] is None] + weighted:
        (place, mode), given = features[f], _without_empty_rows(inputs[f], features[f][1])
        with naming(names[f]):
            if f not in rows and mode == own_modes[place]:
                results[f] = _call(tables[place], given) if mode else tables[place](given[0])
                continue
            ids = _used_ids(given)
            found = (
                rows[f] if f in rows else _rows(tables[place], own_modes[place], ids.reshape(-1))
            )
            padding = getattr(tables[place], "padding_idx", None)
            if mode is None and own_modes[place] and padding is not None and place not in keyed:
                is_padding = ids.reshape(-1, 1) == padding  # A bag has left that row out.
                found = torch.where(is_padding, tables[place].weight[padding].detach(), found)
            results[f] = _pooled(found, (ids, *given[1:]), mode, padding) if mode else found.clone()
    return results


def _without_empty_rows(given: Input, mode: str | None) -> Input:
    """Give a matrix of empty bags offsets, without which PyTorch refuses it."""
    ids, offsets, weights, _ = given
    if mode is None or offsets is not None or ids.ndim != 2 or ids.shape[1]:
        return given
    return (
        ids.flatten(),
        ids.new_zeros(len(ids)),
        None if weights is None else weights.flatten(),
        False,
    )


def _pooled(rows: torch.Tensor, given: Input, mode: str, padding: int | None) -> torch.Tensor:
    """Pool the bags of an input, given the row of each of its ids."""
    ids, offsets, weights, has_end = given
    numbers = torch.arange(1, ids.numel() + 1, device=ids.device).view(ids.shape)
    return F.embedding_bag(
        numbers if padding is None else numbers * (ids.long() != padding),
        F.pad(rows, (0, 0, 1, 0)),
        None if offsets is None else (offsets[:-1] if has_end else offsets).long(),
        mode=mode,
        per_sample_weights=None if weights is None else weights[: len(ids)].to(rows),
        padding_idx=0,
    )


def _used_ids(given: Input) -> torch.Tensor:
    ids, offsets, _, has_end = given
    if offsets is None or not has_end or torch.compiler.is_compiling():
        return ids
    return ids[: offsets[-1]]


def _call(table: Any, given: Input) -> torch.Tensor:
    """Call a table of bags, with offsets that end as it expects."""
    ids, offsets, weights, has_end = given
    needs_end = getattr(table, "include_last_offset", False)
    if offsets is not None and has_end and not needs_end:
        ids, offsets = _used_ids(given), offsets[:-1]
        weights = None if weights is None else weights[: len(ids)]
    elif offsets is not None and needs_end and not has_end:
        offsets = F.pad(offsets, (0, 1), value=len(ids))
    return table(ids, offsets, weights)


def _rows(table: Any, mode: str | None, ids: torch.Tensor) -> torch.Tensor:
    return table(ids[:, None]) if mode else table(ids)
