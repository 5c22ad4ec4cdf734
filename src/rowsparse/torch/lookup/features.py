"""The inputs of a lookup by features, their way through the stages, and their results.

The stages that find keys and ask other ranks see all features of a table as one batch. Only the
pooling tells them apart.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from rowsparse.backends.bags import Entries
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.lookup import node
from rowsparse.torch.lookup.batch import Batch, move_to_host
from rowsparse.torch.lookup.description import BAGS, ROWS, Description
from rowsparse.torch.lookup.parts import Part
from rowsparse.torch.lookup.plan import LookupPlan
from rowsparse.torch.lookup.read import PartRead

# A feature's ids, offsets and weights, and whether the offsets say where the last bag ends.
Input: TypeAlias = tuple[Any, Any, Any, bool]


@contextmanager
def naming(feature: str) -> Iterator[None]:
    """Put a feature's name before the message of an error about its input."""
    try:
        yield
    except (IndexError, NotImplementedError, TypeError, ValueError) as error:
        error.args = (f"feature {feature!r}: {error}",)
        raise


class Packed(Sequence[Input]):
    """The inputs of features that lie one after another, as in a `KeyedJaggedTensor`.

    They become tensors of their own only when those are needed.

    Args:
        ids: A vector with those of all features.
        offsets: Where each bag starts, followed by the end of the last.
        weights: A factor for each id, or None.
        firsts: The number of bags before each feature, and that of all.
        bounds: The offsets at `firsts`. They must rise from 0 to at most the number of ids.
        modes: The mode of each feature.
    """

    def __init__(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None,
        firsts: Sequence[int],
        bounds: Sequence[int],
        modes: Sequence[str | None],
    ):
        self.ids, self.offsets, self.weights = ids, offsets, weights
        self.firsts, self.bounds, self._modes = firsts, bounds, modes

    def own_offsets(self, f: int) -> torch.Tensor:
        """Return the offsets of one feature, with their end, as if it were alone."""
        return self.offsets[self.firsts[f] : self.firsts[f + 1] + 1] - self.bounds[f]

    @cached_property
    def _apart(self) -> list[Input]:
        sizes, end = [stop - first for first, stop in pairwise(self.bounds)], self.bounds[-1]
        ids, weights = (
            [None] * len(sizes) if x is None else x[:end].split_with_sizes(sizes)
            for x in (self.ids, self.weights)
        )
        return [
            (ids[f], self.own_offsets(f) if mode else None, weights[f], True)
            for f, mode in enumerate(self._modes)
        ]

    def __len__(self) -> int:
        return len(self._modes)

    def __getitem__(self, f: Any) -> Any:
        return self._apart[f]

    def __iter__(self) -> Iterator[Input]:
        return iter(self._apart)


class Group(NamedTuple):
    """Features of one part that are pooled in one launch."""

    features: tuple[int, ...]
    part: Part
    read: PartRead
    weights: torch.Tensor | None
    shape: tuple[int]


class FeatureBatch:
    """The input of a lookup whose description has features.

    Attributes:
        inputs: That of each feature.
        counts: The number of rows in each one's result, once the inputs have been checked.
        widths: That of each one's result, if the native call has put them all in one vector.
        frozen: The features that the native call has read from tables that need no gradient.
    """

    counts: list[int]
    widths: Sequence[int]
    frozen: Sequence[int] = ()

    def __init__(self, inputs: Sequence[Input]):
        self.inputs = inputs

    def check(self, plan: LookupPlan) -> "FeatureBatch":
        """Raise unless the types and shapes are right, as `Batch` does."""
        self._plan = plan
        self._batches = self._apart(plan.description, plan.limits, plan.device)
        self.counts = [x.examples for x in self._batches]
        return self

    def _apart(
        self, description: Description, limits: Sequence[int], device: torch.device
    ) -> list[Batch]:
        batches = []
        for (name, place, mode), given in zip(description.features, self.inputs, strict=True):
            table = description.tables[place]._replace(mode=mode, include_last_offset=given[3])
            alone = Description(BAGS if mode else ROWS, (table,), (0,))
            with naming(name):
                batches.append(Batch(alone, [limits[place]], device, *given[:3]))
        return batches

    def check_on_host(
        self, description: Description, limits: Sequence[int], device: torch.device
    ) -> None:
        """Raise if anything about the inputs is bad, for tables of those heights. This is slow."""
        batches = self._apart(description, limits, device)
        for feature, batch in zip(description.features, batches, strict=True):
            with naming(feature.name):
                batch.check_on_host()

    def move_to_host(self) -> None:
        """Copy all ids and offsets to the host together."""
        move_to_host(self._batches)

    def _groups(self, part: Part) -> list[list[int]]:
        """Return the features of each launch. `max_norm` needs those with weights to come last."""
        groups: dict[tuple[bool, str, int], list[int]] = {}
        for f, _ in part.features:
            mode, apart = self._plan.description.features[f].mode, part.table.scale_grad_by_freq
            groups.setdefault((self.inputs[f][2] is not None, mode or "", f * apart), []).append(f)
        return [groups[key] for key in sorted(groups)]

    def entries(self, part: Part) -> Entries:
        """Check the ids and offsets of a part's features, and return their bags in that order."""
        found: dict[int, Any] = {}
        for f, t in part.features:
            with naming(self._plan.description.features[f].name):
                found[f] = self._batches[f].collect(part.layouts[t], False)
        sizes = [len(x.ids) for x in found.values()]
        firsts = [0, *accumulate(sizes)]
        starts = [x.starts[:-1] + first for x, first in zip(found.values(), firsts, strict=False)]
        tables = positions = None
        if len(part.places) > 1:
            tables = np.repeat([t for _, t in part.features], sizes)
        if any(self.inputs[f][2] is not None for f in found):
            shifts: dict[int, int] = {}  # where a feature's weights start among those of its group
            for group in self._groups(part):
                lengths = [self.inputs[f][0].numel() for f in group]
                shifts.update(zip(group, accumulate(lengths, initial=0), strict=False))
            positions = np.concatenate([np.arange(len(found[f].ids)) + shifts[f] for f in found])
        ids = np.concatenate([x.ids for x in found.values()])
        return Entries(ids, np.concatenate([*starts, firsts[-1:]]), 0, None, tables, positions)

    def groups(self, reads: Sequence[PartRead]) -> list[Group]:
        """Divide the read of each part, whose entries came from `entries`, for pooling."""
        found = []
        for part, read in zip(self._plan.parts, reads, strict=True):
            own = [f for f, _ in part.features]
            ends = dict(zip(own, accumulate(self.counts[f] for f in own), strict=True))
            for group in self._groups(part):
                pooled = part.with_mode(self._plan.description.features[group[0]].mode)
                some = read.of_bags(pooled, [(ends[f] - self.counts[f], ends[f]) for f in group])
                weights = None
                if self.inputs[group[0]][2] is not None:
                    weights = torch.cat([hook.flush(self.inputs[f][2]).reshape(-1) for f in group])
                shape = (sum(self.counts[f] for f in group),)
                found.append(Group(tuple(group), pooled, some, weights, shape))
        return found

    def with_ids(self, ids: np.ndarray) -> "FeatureBatch | None":
        """Return these inputs with others in place of all their ids, or None if there are fewer."""
        bounds = [0, *accumulate(x[0].numel() for x in self.inputs)]
        if bounds[-1] != len(ids):
            return None
        return FeatureBatch(
            [
                (torch.from_numpy(ids[first:stop].reshape(x[0].shape)), *x[1:])
                for x, first, stop in zip(self.inputs, bounds, bounds[1:], strict=False)
            ]
        )

    def results(
        self,
        joined: Sequence[torch.Tensor],
        places: Sequence[Sequence[int]],
        tables: Sequence[torch.Tensor] = (),
    ) -> Sequence[torch.Tensor]:
        """Return a matrix for each feature, given the `Results` of a lookup.

        If the features have several parameters, `tables` has that of each.
        """
        if places:
            found: list[Any] = [None] * len(self.inputs)
            for out, features in zip(joined, places, strict=True):
                owners = tables and [*(tables[f] for f in features), *tables]
                pieces = _split(out, [self.counts[f] for f in features], owners)
                for f, x in zip(features, pieces, strict=True):
                    found[f] = x
            return found
        if joined[0].ndim == 2:
            found = _split(joined[0], self.counts, tables)
        else:
            shapes = [*zip(self.counts, self.widths, strict=True)]
            pieces = _split(joined[0], [n * width for n, width in shapes], tables)
            found = [*map(torch.Tensor.view, pieces, shapes)]
        for f in self.frozen:
            found[f] = found[f].detach()
        return found


def _split(out: torch.Tensor, sizes: list[int], tables: Sequence[Any]) -> list[torch.Tensor]:
    """Divide a result into pieces that may be changed in place, as no one else has the whole."""
    pieces = [*out.unsafe_split_with_sizes(sizes)]
    if (own_node := out.grad_fn) is not None:
        own_node.owns_gradient = True  # type: ignore[attr-defined]
        if tables:
            pieces[0].grad_fn.register_prehook(partial(node.note_unused, own_node, tables))  # type: ignore
    return pieces
