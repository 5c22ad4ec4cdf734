"""Defines `Store`, the bookkeeping that is attached to each table's parameter."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from rowsparse.arrays.types import ROW_SPARSE, array_type
from rowsparse.backends.interrupts import Launch, complete
from rowsparse.dtypes import as_dtype
from rowsparse.kernels.unsummed import Unsummed
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.dense_compat.gradient import (
    SparseGradient,
    as_dense,
    as_table_gradient,
    current,
    is_plain_rows,
    replace_parts,
    settle,
    unshare,
)
from rowsparse.torch.dense_compat.other_optimizers import is_in_another_optimizer
from rowsparse.torch.diagnosis.causes import EDIT, LINE
from rowsparse.torch.diagnosis.warning import users_line
from rowsparse.torch.ranks.placement import ShardedPlacement
from rowsparse.torch.table.coo import sum_of
from rowsparse.torch.table.memory import fill_file, folder_of, zeros_beside
from rowsparse.torch.table.pending import PendingSteps
from rowsparse.torch.table.pending_gradient import (
    GradientPart,
    Summed,
    as_coo,
    merge_if_due,
    total_of,
)
from rowsparse.torch.views import tensor_of

T = TypeVar("T")
State = MutableMapping[str, Any]  # an optimizer's for one parameter: "step", and tables by name

_reference = attrgetter("reference")

DIGEST = "keys_digest"  # the entry of a saved optimizer state that identifies the table's keys


class Follower(Protocol):
    """An optimizer, whose state must be resized and reset along with the table's rows."""

    def _row_state(self, p: torch.Tensor) -> tuple[State, float]:
        """Return the state of `p`, and the value that its tables start from."""


class Digestible(Protocol):
    """What a store needs of `KeyIndex`, whose module imports this one."""

    def digest(self) -> list[int]:
        """Return the height, and a checksum of each row's key."""


class Store(PendingSteps):
    """Keeps a table's rows, their gradient and their optimizer state consistent with each other.

    It is an attribute of the parameter, so modules with tied weights share it. Methods that take
    the weight need subclass hooks to be off, and the lock to be held.

    Attributes:
        sections: The bounds of the tables whose rows the parameter holds, if there are several.
        index: The map from keys to rows of a dynamic table, or None for any other table.
        placement: How the table is split over ranks, or None if this process has all of it.
        followers: The optimizers that have the parameter.
        loaded_digest: The digest of the keys in a loaded optimizer state, until `confirm_state`.
        is_indexed_only: Whether no module of ours looks the rows up, as for a bare parameter.
        gradient_parts: The pending gradient, which `.grad` shows once it is read.
        has_indexed_parts: Whether indexing has made any of those parts, while there are some.
        rules: What the kind of table has to say about other code's use of the weight or its state.
        targets: The `Targets` of the last lookup whose first parameter this is.
        bindings: The `Binding` of each recent lookup whose first parameter this is, by description.
        is_replicated: Whether our `DistributedDataParallel` averages the gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sections: Sequence[int] = ()
        self.index: Digestible | None = None
        self.placement: ShardedPlacement | None = None
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self.loaded_digest: list[int] | None = None
        self.is_indexed_only, self.is_replicated = False, False
        self.gradient_parts: list[GradientPart] = []
        self.has_indexed_parts = False
        self.rules: dict[str, hook.Rule] = {}
        self.targets: Any = None
        self._accumulator: Any = None
        self.bindings: dict[str, Any] = {}
        self.reference = weakref.ref(self)
        self._version_at_gradient: int | None = None
        self._gradient: torch.Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leave a placeholder in a copy or a pickle, which loads without rowsparse."""
        return OrderedDict, ()

    def add_follower(self, weight: torch.Tensor, optimizer: Follower) -> None:
        """Register one of our optimizers, under which indexing the weight has a sparse gradient."""
        self.followers.add(optimizer)
        self.watch_uses(weight)
        self.move_state_beside(weight, optimizer)

    @internals.without_subclass_hooks
    def move_state_beside(self, weight: torch.Tensor, optimizer: Follower) -> None:
        """Move an optimizer's state into the weight's folder, if any. This takes the lock."""
        if not (folder := folder_of(weight)):
            return
        with self.lock:
            state = optimizer._row_state(weight)[0]
            for name in [k for k, x in state.items() if torch.is_tensor(x) and x.ndim]:
                if (x := state[name]).numel() and not x.is_sparse and folder_of(x) != folder:
                    self.flush()
                    fill_file(new := zeros_beside(weight, x.shape, as_dtype(x.dtype)), x)
                    state[name] = new

    @property
    def ids_are_rows(self) -> bool:
        """Whether ids are the parameter's row numbers, as they are without keys or shards."""
        return self.index is None and self.placement is None

    def watch_uses(self, weight: torch.Tensor) -> None:
        """Have the hook intercept every use of the weight, unless it is a shard with no rules."""
        self.keep_watching(weight, self.placement is None or bool(self.rules))

    def keep_watching(self, weight: torch.Tensor, stays: bool = True) -> None:
        """Set `stays_watched`, which a share of a fixed table always is."""
        super().keep_watching(weight, stays or hasattr(weight, "is_share"))

    # The gradient

    def note_accumulator(self, accumulator: object) -> None:
        """Record which accumulator autograd now calls, and alert the lookups that had another."""
        if self._accumulator not in (None, accumulator):
            self._accumulator.uses.note_observer()
        self._accumulator = accumulator

    def add_to_gradient(self, weight: torch.Tensor, parts: list[GradientPart]) -> bool:
        """Add parts to the pending gradient and return True, unless `.grad` has to hold them."""
        if hook.stored_gradient(weight) is not None or not hasattr(weight, "shows_gradient"):
            return False
        if self.index and not all([self.admits_part(weight, x) for x in parts]):
            return False
        before = len(self.gradient_parts)
        self.gradient_parts += parts
        if before and (before + len(parts)).bit_length() > before.bit_length():
            merge_if_due(self.gradient_parts)
        return True

    def admits_part(self, weight: torch.Tensor, part: GradientPart) -> bool:
        """Note that a dynamic table gets a gradient, and return whether `part` has its height."""
        self.has_stepped, self._version_at_gradient = False, internals.version(weight)
        return part.type.shape == weight.shape

    def pending_gradient(self, weight: torch.Tensor) -> GradientPart | None:
        """Return the whole gradient as one part, or None unless all of it is pending."""
        if not (parts := self.gradient_parts) or hook.stored_gradient(weight) is not None:
            return None
        if len(parts) > 1 or type(parts[0]) is Summed:
            parts[:] = [total_of(parts)]
        return parts[0]

    @internals.without_subclass_hooks
    def show_gradient(self, weight: torch.Tensor) -> None:
        """Add the pending gradient to the one that PyTorch holds. This takes the lock."""
        with self.lock, internals.on_plain_tensors():
            if not (parts := self.gradient_parts):
                return
            total = as_coo(total_of(parts))
            if is_plain_rows(old := hook.stored_gradient(weight)):
                total = sum_of(old, total)
            elif old is not None:  # from a dense use in a later pass
                total = old + total
            if is_plain_rows(total):
                as_table_gradient(total, self)

            def show() -> None:
                if type(old) is SparseGradient:  # which someone may hold
                    replace_parts(old, total)
                else:
                    hook.store_gradient(weight, total)
                if (
                    self.has_indexed_parts
                    and type(g := hook.stored_gradient(weight)) is SparseGradient
                ):
                    g.is_from_indexing = True
                parts.clear()

            complete(show)
            self.hold_gradient(weight)

    def note_use(self, weight: torch.Tensor, node: Any) -> None:
        """Record the user's line for a warning, and tell the accumulator to expect a gradient."""
        node.metadata.setdefault(LINE, users_line())
        if weight.is_leaf:
            for accumulator in internals.hooks_after_accumulation(weight):
                getattr(accumulator, "expect_any", lambda _: None)(weight)

    def set_gradient(self, weight: torch.Tensor, g: torch.Tensor) -> None:
        """Carry out the user's `weight.grad = g`, and report it if that makes the step dense."""
        was_sparse = (old := hook.stored_gradient(weight)) is not None and old.is_sparse
        weight.grad = g = current(g)
        if type(g) in (torch.Tensor, SparseGradient) and is_plain_rows(g):
            as_table_gradient(g, self)
        elif was_sparse and not g.is_sparse and self.followers:
            self.reporter.shape = weight.shape
            self.reporter.report(EDIT)

    @internals.without_subclass_hooks
    def suit_other_optimizers(self, weight: torch.Tensor) -> None:
        """Make a gradient from indexing dense if another library's optimizer has the weight."""
        if is_in_another_optimizer(weight, self.followers):
            with self.lock, internals.on_plain_tensors():
                g: Any = hook.stored_gradient(weight)
                if getattr(g, "is_from_indexing", False):
                    hook.store_gradient(weight, as_dense(g))

    def receive(self, weight: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        """Note that a dynamic table is about to get `g`, and return that at the present height."""
        self.has_stepped, self._version_at_gradient = False, internals.version(weight)
        if (old := weight.grad) is not None and old.shape != weight.shape:
            weight.grad = self.at_present_height(weight, old)
        return self.at_present_height(weight, g)

    def at_present_height(self, weight: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        """Return `g` resized to the weight, in case a dynamic table has since changed its height.

        Even `.grad` can be behind, if PyTorch was scaling it while another thread admitted keys.
        """
        if g.shape == weight.shape or not (self.index and g.is_sparse):
            return g
        return _rows_where(g, internals.coo_indices(g)[0] < len(weight), weight.shape)

    def hold_gradient(self, weight: torch.Tensor) -> None:
        """Keep a dynamic table's new `.grad` alive, since a lookup in any thread may read that.

        PyTorch crashes if `.grad` is read while `zero_grad` is freeing it in another thread.
        """
        self._gradient = weight.grad if self.index else None

    def unapplied_rows(self, weight: torch.Tensor) -> list[np.ndarray]:
        """Return arrays of the rows that have a gradient, unless an optimizer has used that.

        PyTorch's optimizers do not report their steps, so any write to the weight counts as one.
        """
        was_written = self._version_at_gradient not in (None, internals.version(weight))
        if self.has_stepped if self.followers else was_written:
            return []
        found = self._pending_rows()
        if (g := hook.stored_gradient(weight)) is not None:
            settle(g)
            rows = internals.coo_indices(g)[0] if g.is_sparse else g.any(1).nonzero()[:, 0]
            found.append(rows.cpu().numpy())
        return found

    def _pending_rows(self) -> list[np.ndarray]:
        """Return the sorted rows of each part of the pending gradient, which stays pending."""
        return [
            x.rows() if isinstance(x, Unsummed) else _rows_on_host(x) for x in self.gradient_parts
        ]

    def prepare_forgetting(self, weight: torch.Tensor, rows: np.ndarray) -> list[Launch]:
        """Return the steps that take `rows` out of the gradient.

        They work in place, since another thread may be clipping that tensor, or dropping it.
        """
        if not len(rows):
            return []
        for some in self._pending_rows():
            if len(some) and (some.take(some.searchsorted(rows), mode="clip") == rows).any():
                self.show_gradient(weight)
        if (g := hook.stored_gradient(weight)) is None:
            return []
        rest = without_rows(settle(g), rows)
        return [] if rest is g else [partial(replace_parts, g, rest)]

    # The rows

    def prepare_reset(
        self, weight: torch.Tensor, height: int, rows: np.ndarray, values: torch.Tensor | float
    ) -> list[Launch]:
        """Allocate all that it takes to give the table `height` rows, and then to reset `rows`.

        The distinct `rows` get `values` and the optimizers' initial state, and have no pending
        steps. If the table shrinks, it must have no gradient by then.

        Returns:
            The steps for `complete_in_turn`. Nothing has changed before those are taken. They free
            each old array before they fill the next new one, which until then takes no memory.
        """
        tables = [
            (state, name, start)
            for state, start in (optimizer._row_state(weight) for optimizer in self.followers)
            for name, x in state.items()
            if name != "step" and x is not None
        ]
        steps: list[Launch] = []
        if height != weight.shape[0]:
            self.flush()
            steps += _prepare_resizing(weight, height, self.gradient_parts)
        for state, name, start in tables:
            if (x := state[name]).shape[0] != height:
                self.flush()
                new = zeros_beside(weight, (height, *x.shape[1:]), as_dtype(x.dtype))
                steps.append(partial(_move_state, state, name, new, start))

        ids = torch.from_numpy(rows).to(weight.device)
        self.catch_up_any(ids)

        def reset() -> None:
            if isinstance(values, torch.Tensor):
                weight.data.index_copy_(0, ids, values)
            else:
                weight.data.index_fill_(0, ids, values)
            for state, name, start in tables:
                state[name].data.index_fill_(0, ids, start)

        return [*steps, reset]

    # The optimizers' state

    def confirm_state(self) -> None:
        """Raise if an optimizer has loaded a state for other keys than the table has now."""
        if self.index and self.loaded_digest and self.loaded_digest != self.index.digest():
            raise ValueError(
                "the optimizer has loaded the state of a dynamic table with other keys than this "
                "one has; load the table and the optimizer from one checkpoint"
            )
        self.loaded_digest = None

    def saved_state(self, state: State) -> State:
        """Return what an optimizer's `state_dict` holds for this parameter's `state`."""
        saved = unwatched_state(state)
        if self.placement:
            saved = {k: x if k == "step" else self.placement.whole(x) for k, x in saved.items()}
        if self.index:
            saved[DIGEST] = torch.tensor(self.loaded_digest or self.index.digest(), device="cpu")
        return saved

    def loaded_state(self, saved: State) -> tuple[State, list[int] | None]:
        """Return this rank's state from a result of `saved_state`, and a dynamic table's digest.

        The digest starts with the height of the saved state. That may differ from the table's
        height, since the table can be loaded after its optimizer.
        """
        state = {k: self.placement.part(x) if self.placement else x for k, x in saved.items()}
        if not self.index:
            return state, None
        if getattr(digest := state.pop(DIGEST, None), "shape", None) != (2,):
            raise ValueError(f"the state lacks {DIGEST!r}: it is not a dynamic table's")
        return state, digest.tolist()


def unwatched_state(state: State) -> State:
    """Return `state` with plain views of its tables, which the hook will never intercept."""
    return {k: x if k == "step" or not torch.is_tensor(x) else x.detach() for k, x in state.items()}


def without_rows(g: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Return the gradient `g` with nothing for `rows`, which may be `g` itself."""
    ids = torch.from_numpy(rows).to(g.device)
    if not g.is_sparse:
        return g.index_fill(0, ids, 0)
    kept = ~torch.isin(internals.coo_indices(g)[0], ids)
    return g if kept.all() else _rows_where(g, kept, g.shape)


def _rows_on_host(part: Summed) -> np.ndarray:
    total: Any = total_of([part])  # which orders the CUDA streams
    return tensor_of(total.pattern.indices[: total.size]).cpu().numpy()


def _rows_where(g: torch.Tensor, kept: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a COO tensor of `shape` with those entries of `g` where `kept` is set."""
    ids, values = internals.coo_indices(g)[:, kept], internals.coo_values(g)[kept]
    return internals.coo_tensor(ids, values, shape, g.is_coalesced())


def _copy_rows(old: torch.Tensor, new: torch.Tensor) -> None:
    new[: len(old)] = old.detach()[: len(new)]


def _move_state(state: State, name: str, new: torch.Tensor, start: float) -> None:
    _copy_rows(state[name], new)
    if start:
        new[len(state[name]) :] = start
    state[name] = new


def _prepare_resizing(weight: torch.Tensor, height: int, parts: list[GradientPart]) -> list[Launch]:
    """Return the steps that give the parameter and its gradient `height` rows."""
    shape, g = (height, *weight.shape[1:]), hook.stored_gradient(weight)
    new = zeros_beside(weight, shape, as_dtype(weight.dtype))
    dense = None if g is None or g.is_sparse else zeros_beside(weight, shape, as_dtype(g.dtype))
    # Autograd's node for `.grad` remembers the old shape. A change of dtype discards that node.
    other_type = torch.float64 if new.dtype is torch.float32 else torch.float32
    placeholder = new.new_zeros((), dtype=other_type).expand(shape)

    def swap() -> None:
        weight.data = placeholder
        weight.data = new
        parts[:] = [x._replace(type=array_type(shape, x.type.dtype, ROW_SPARSE)) for x in parts]
        if (g := hook.stored_gradient(weight)) is not None and dense is not None:
            _copy_rows(g, dense)
            hook.store_gradient(weight, dense)
        elif g is not None:
            unshare(g).sparse_resize_(shape, g.sparse_dim(), g.dense_dim())

    return [partial(_copy_rows, weight, new), swap]


def store_of(x: torch.Tensor) -> Store | None:
    """Return the store of a table's parameter or of a watched tensor, or None for any other."""
    store = x.__dict__.get(hook.ATTRIBUTE)
    return store if type(store) is Store else None


def references_to(stores: Iterable[Any]) -> list[weakref.ref[Store]]:
    """Return a list that identifies some stores, and keeps none alive."""
    return [*map(_reference, stores)]


def stores_of(tensors: Iterable[torch.Tensor]) -> list[Store]:
    """Return the stores of those of `tensors` that have one."""
    return [x for p in tensors if type(x := p.__dict__.get(hook.ATTRIBUTE)) is Store]


def own_store(weight: torch.Tensor) -> Store:
    """Return the store of `weight`, and attach a new one first if it has none."""
    if (store := store_of(weight)) is None:
        store = vars(weight)[hook.ATTRIBUTE] = Store()
        store.note_new_memory(weight)
    return store


def store_for(weight: torch.Tensor) -> Store | None:
    """Return the store of a weight. An ordinary parameter that has none is given one."""
    store = store_of(weight)
    if store is None and isinstance(weight, torch.nn.Parameter) and not is_special(weight):
        return own_store(weight)
    return store


def was_a_table(p: torch.Tensor) -> bool:
    """Return whether `p` is a copy of a table's parameter, or has been unpickled from one."""
    return type(vars(p).get(hook.ATTRIBUTE)) is OrderedDict and not is_special(p)


def is_special(weight: torch.Tensor) -> bool:
    """Return whether `weight` has no values, or has a class with kernels of its own."""
    return weight.is_meta or internals.has_own_dispatch(weight)


def flush(x: object) -> None:
    """Bring `x` up to date if it is a tensor with pending steps, and give no warning."""
    if isinstance(x, torch.Tensor) and (store := store_of(x)):
        store.flush()


_Lock = type(threading.RLock())
_lock, _acquire, _release = attrgetter("lock"), _Lock.acquire, _Lock.release


def with_locks(stores: Iterable[Store | None], work: Callable[..., T], *args: Any) -> T:
    """Call `work(*args)` while holding the locks of all `stores`, and return its result."""
    locks = [*map(_lock, filter(None, stores))]
    if len(locks) == 1:
        with locks[0]:
            return work(*args)
    locks.sort(key=id)  # so that two threads cannot wait for each other
    # Each loop is a single call into C, so that no Ctrl-C can leave a lock held.
    held: list[bool] = []
    releasing = map(_release, compress(locks, held))
    try:
        held.extend(map(_acquire, locks))
        return work(*args)
    finally:
        list(releasing)
