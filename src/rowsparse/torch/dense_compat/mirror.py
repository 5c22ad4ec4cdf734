"""Gives a COO tensor of rows what it lacks: aliases that follow it, and dense views.

PyTorch's in-place functions give a COO tensor new ids and values, which its aliases do not get, and
its views are copies. Everything here needs subclass hooks to be off.
"""

import weakref

import torch

from rowsparse.backends.cpu.mapping import zeros_on_demand
from rowsparse.dtypes import as_dtype
from rowsparse.torch import internals
from rowsparse.torch.views import FLOAT_TYPES, tensor_of


def _parts(g: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return internals.coo_indices(g), internals.coo_values(g)


def _differs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a != b) & ((a == a) | (b == b))  # Two NaNs do not differ.


def _fill_absent_rows(g: torch.Tensor, value: float) -> None:
    (ids,), values = _parts(g)
    with torch.inference_mode(g.is_inference()):
        every_row = torch.arange(len(g), device=g.device)[None]
        filled = values.new_full(g.shape, value).index_copy_(0, ids, values)
        g.data = internals.coo_tensor(every_row, filled, g.shape)


class Mirror:
    """The dense form of some rows of a COO tensor, in memory that is allocated on demand.

    Either side can be written without a trace, as through NumPy or by `GradScaler`. So the mirror
    keeps the values on which the two last agreed, and compares both with those.

    Attributes:
        dense: The tensor, whose other rows are zero.
        rows: The mask of the rows that it shows.
    """

    def __init__(self, g: torch.Tensor, dense: torch.Tensor | None = None):
        with torch.inference_mode(False):
            if dense is not None:
                self.dense = dense
            elif g.is_cpu and g.dtype in FLOAT_TYPES:
                self.dense = tensor_of(zeros_on_demand(tuple(g.shape), as_dtype(g.dtype)))
            else:
                self.dense = torch.zeros(g.shape, dtype=g.dtype, device=g.device)
            self.rows = torch.zeros(len(g), dtype=torch.bool, device=g.device)
        self._ids = self._shown = self.rows.nonzero()[:, 0]  # the stored rows, and those in `rows`
        self._agreed = self.dense[self._shown]

    @classmethod
    def over(cls, g: torch.Tensor, dense: torch.Tensor | None) -> "Mirror":
        """Return a mirror of all rows, in `dense` or in zeros, whose values `g` is to take."""
        mirror = cls(g, dense)
        mirror.rows.fill_(True)
        mirror._remember(g)
        return mirror

    def take_from(self, g: torch.Tensor) -> None:
        """Make the mirror agree with `g`."""
        if not g.is_coalesced():
            g.data = g.coalesce()
        self.dense[self._shown] = 0
        self._remember(g)
        self.dense[self._shown] = self._agreed

    def _remember(self, g: torch.Tensor) -> None:
        (ids,), values = _parts(g)
        inside = self.rows[ids]
        self._ids, self._shown, self._agreed = ids.clone(), ids[inside], values[inside]

    def reconcile(self, g: torch.Tensor) -> None:
        """Carry edits over in both directions. `g` gains the rows that have become nonzero."""
        (ids,), values = _parts(g)
        if not torch.equal(ids, self._ids):  # A function has changed `g` since the two agreed.
            return self.take_from(g)
        inside = self.rows[ids]
        stored, shown = values[inside], self.dense[self._shown]
        in_stored, in_shown = _differs(stored, self._agreed), _differs(shown, self._agreed)
        if (in_stored & in_shown & _differs(stored, shown)).any():
            self.take_from(g)
            raise RuntimeError(
                "a gradient was changed both through its values() and through a dense view, in an "
                "order that is not known; use only one of the two"
            )
        self.dense[self._shown] = merged = torch.where(in_stored, stored, shown)
        if in_shown.any():
            values[inside] = merged
        others = self.rows.index_fill(0, ids, False).nonzero()[:, 0]
        rows = self.dense if 2 * len(others) > len(g) else self.dense[others]
        is_nonzero = rows.unsqueeze(-1).flatten(1).any(1).bool()
        if len(added := others[is_nonzero[others] if rows is self.dense else is_nonzero]):
            with torch.inference_mode(g.is_inference()):
                joined, order = torch.cat([ids, added]).sort()
                values = torch.cat([values, self.dense[added]])[order]
                g.data = internals.coo_tensor(joined[None], values, g.shape)
        self._remember(g)


class Shared:
    """A COO tensor and its aliases, such as `.data`, which are kept equal, and their mirror.

    Attributes:
        has_nan_rows: Whether the absent rows stand for NaN, until `settle` stores them.
    """

    def __init__(self, g: torch.Tensor):
        self._members, self._parts = [weakref.ref(g)], _parts(g)
        self.mirror: Mirror | None = None
        self.has_nan_rows = False

    def add(self, g: torch.Tensor) -> None:
        """Add a tensor that has the same parts as the others."""
        self._members.append(weakref.ref(g))

    def remove(self, g: torch.Tensor) -> None:
        """Stop keeping `g` equal to the others."""
        self._members = [member for member in self._members if member() is not g]

    def settle(self) -> bool:
        """Make all members and the mirror agree, and return whether any alias or view remains."""
        members = [g for member in self._members if (g := member()) is not None]
        changed = (
            g for g in members if not all(map(torch.Tensor.is_set_to, _parts(g), self._parts))
        )
        source = next(changed, members[0])
        if self.has_nan_rows:
            _fill_absent_rows(source, torch.nan)
            self.has_nan_rows = False
        if mirror := self.mirror:
            has_views = not internals.COUNTS_HOLDERS or internals.other_holders(mirror.dense) > 0
            mirror.reconcile(source)
            self.mirror = mirror if has_views else None
        for g in members:
            if g is not source:
                g.data = source
        self._members, self._parts = [*map(weakref.ref, members)], _parts(source)
        return self.mirror is not None or len(members) > 1
