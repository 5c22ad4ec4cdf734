"""Tables that are keyed by any int64, and that grow as new keys arrive."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rowsparse.backends import backend
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.admission import first_rows
from rowsparse.kernels.key_map import MOST_ROWS
from rowsparse.kernels.pooling import Bags
from rowsparse.torch import internals
from rowsparse.torch.nn import dynamic_state, plain
from rowsparse.torch.nn.arguments import (
    check_argument,
    check_mode,
    checked_bags,
    on_backend_of,
    unjagged,
)
from rowsparse.torch.nn.dynamic_rows import DynamicRows, PendingLookup
from rowsparse.torch.nn.lookup import BagLookup, Lookup
from rowsparse.torch.nn.table_module import TableModule
from rowsparse.torch.table.state import TableState, own_state
from rowsparse.torch.views import FLOAT_TYPES, view_of


def _checked_integer(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def _on_host(keys: torch.Tensor) -> np.ndarray:
    """Return integer keys as a contiguous vector of int64. Those of uint64 keep their bits."""
    return np.ascontiguousarray(keys.numpy(force=True).ravel().astype(np.int64, copy=False))


class DynamicTable(TableModule):
    """The base class of both dynamic modules. Row 0 of the weight is for the keys without a row."""

    max_norm = None

    def __init__(
        self,
        embedding_dim: int,
        *,
        capacity: int | None = None,
        min_count: int = 1,
        std: float = 1.0,
        seed: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        self.embedding_dim = _checked_integer(embedding_dim, "embedding_dim", 1, 2**31)
        self.capacity = (
            None if capacity is None else _checked_integer(capacity, "capacity", 1, MOST_ROWS - 1)
        )
        self.min_count = _checked_integer(min_count, "min_count", 1, 2**62)
        self.std, self.seed = float(std), _checked_integer(seed, "seed", 0, 2**63 - 1)
        if not 0 <= self.std < np.inf:
            raise ValueError(f"std must be finite and not negative, but is {std}")
        if dtype is not None and dtype not in FLOAT_TYPES:
            raise TypeError(f"dtype must be a floating-point type, not {dtype}")
        self.weight = nn.Parameter(torch.zeros(1, embedding_dim, device=device, dtype=dtype))
        self._rows = DynamicRows()
        self._register()
        self.register_state_dict_post_hook(dynamic_state.save)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(dynamic_state.load)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    def _state(self, table: torch.Tensor) -> TableState | None:
        if state := super()._state(table):
            state.make_dynamic().keys = self._rows.map
        return state

    def to_empty(self, *args: Any, **options: Any) -> Any:
        """Move the module as PyTorch does. Since its values are lost, so are its keys."""
        super().to_empty(*args, **options)
        self._register()
        self.remove(self.keys())
        return self

    def keys(self) -> torch.Tensor:
        """Return the keys that have rows, as an int64 vector on the weight's device.

        Their order is that of their rows, which is not that of their values.
        """
        known = self._rows.map
        return torch.from_numpy(known.keys[known.times >= 0]).to(self.weight.device)

    @uncompiled
    @internals.without_subclass_hooks
    def remove(self, keys: torch.Tensor | np.ndarray | Sequence[int]) -> None:
        """Drop the rows, counts and gradients of `keys`. Unknown keys are ignored.

        Args:
            keys: The integer keys, in any shape.

        Raises:
            TypeError: If `keys` does not hold integers.
        """
        if not isinstance(given := keys, torch.Tensor):
            listed = np.array(keys)
            if listed.size and listed.dtype.kind not in "iu":
                raise TypeError(f"keys must hold integers, not {listed.dtype}")
            given = torch.from_numpy(listed.astype(np.int64))
        check_argument(given, "keys", given.device)
        weight = self._checked_weight()
        own_state(weight).make_dynamic().confirm()
        with own_state(weight).lock, torch.inference_mode(False):
            self._rows.remove(weight, _on_host(given))

    def extra_repr(self) -> str:
        """Return the width, the number of keys and the limits."""
        limits = f"capacity={self.capacity}, min_count={self.min_count}"
        return f"{self.embedding_dim}, keys={self._rows.map.count}, {limits}"

    def _checked_weight(self) -> torch.Tensor:
        """Return the weight, or raise if it is used in a way that a dynamic table cannot be."""
        weight, name = self._table(), type(self).__name__
        if torch.compiler.is_exporting() or self._is_traced_by_fx(None) or plain.is_needed(weight):
            raise NotImplementedError(
                f"a {name} cannot be exported, traced or run on the meta device, since its keys "
                "are not tensors; copy the rows of table.eval()(table.keys()) to a fixed table"
            )
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_ranks and (self.training or internals.running_ddp()):
            raise NotImplementedError(
                f"a {name} cannot be trained on several ranks, which would number its rows "
                "differently"
            )
        if self.training and weight.is_cpu and weight.untyped_storage().is_shared():
            raise NotImplementedError(
                f"a {name} cannot be trained in shared memory, since each process has its own keys"
            )
        if not isinstance(weight, nn.Parameter) or weight.shape != (
            self._rows.map.height,
            self.embedding_dim,
        ):
            raise ValueError(f"the weight of a {name} must not be replaced, resized or tied")
        self._state(weight)
        return weight

    def _first_rows(self, keys: np.ndarray) -> torch.Tensor:
        values = torch.from_numpy(first_rows(keys, self.seed, self.embedding_dim))
        return (values if self.std == 1 else values * self.std).to(
            self.weight.device, self.weight.dtype
        )

    def _look_up_keys(
        self,
        weight: torch.Tensor,
        keys: np.ndarray,
        lookup_of: Callable[[Any, int], Lookup],
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Run `lookup_of(rows, height)` on the rows of `keys`, admitting them if that is due."""
        state, known = own_state(weight), self._rows
        with state.lock:
            if not self.training:
                rows = known.map.find(keys)[0]
            elif internals.current_backward_pass() >= 0:
                rows = self._rows_as_before(keys)
            else:
                state.make_dynamic().confirm()
                with torch.inference_mode(False):
                    rows = known.use(weight, keys, self.capacity, self.min_count, self._first_rows)
            missing = keys[:0] if rows.all() else keys[rows == 0]
            if len(missing):  # An initializer may have written to row 0.
                state.catch_up_any(torch.zeros(1, dtype=torch.int64, device=weight.device))
                weight.data[0] = 0
            lookup = lookup_of(view_of(torch.from_numpy(rows).to(weight.device)), len(weight))
            lookup.adjust = pending = PendingLookup(known, weight, rows, missing)
            pending.reads_rows_again = weights is not None and weights.requires_grad
            known.pending.add(pending)
            return self._look_up(weight, lookup, weights, False)

    def _rows_as_before(self, keys: np.ndarray) -> np.ndarray:
        """Return the rows for a lookup that an activation checkpoint repeats, counting nothing."""
        rows, missing = self._rows.map.find(keys)
        admitted = (np.isin(lookup.missing, keys[rows > 0]).any() for lookup in self._rows.pending)
        if any(admitted) or (missing and self.min_count == 1):
            raise RuntimeError(
                "keys have gained or lost their rows since the lookup that is being recomputed; "
                "move the table out of the activation checkpoint"
            )
        return rows


def _after_loading(module: DynamicTable, _: object) -> None:
    """Mark the weight as dynamic, since `assign=True` puts a new one in place."""
    module._register()


class DynamicEmbedding(DynamicTable):
    """A table that is keyed by any int64, with no collisions and no vocabulary.

    In training mode a key gets a row at its `min_count`-th occurrence. A key without a row reads as
    zeros and has no gradient. In eval mode nothing is added, counted or evicted. Train it with an
    optimizer of `rowsparse.torch.optim`, whose state follows the rows.

    Args:
        embedding_dim: The length of each row.
        capacity: The most keys that may have rows, or None for no limit. At that number, the least
            recently used key leaves for each new one.
        min_count: The occurrence, in training mode, at which a key gets its row.
        std: The standard deviation of a new row's normal values.
        seed: The number on which, with its key, a new row's values depend.
        device: The device of the weight. The keys stay on the host.
        dtype: The floating-point type of the weight.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of its range.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.DynamicEmbedding(4, min_count=2)
        >>> table(torch.tensor([-7, 2**62, -7])).any(1)
        tensor([ True, False,  True])
        >>> table.keys()
        tensor([-7])
    """

    @uncompiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Look up a row for each key.

        Args:
            input: A tensor of integer keys on the weight's device, dense or with the jagged layout.

        Returns:
            The rows, in a tensor of shape `(*input.shape, embedding_dim)`.

        Raises:
            TypeError: If `input` is not a tensor of integers.
            RuntimeError: If `capacity` leaves no room for the new keys. Nothing has changed then.
            NotImplementedError: If the table is exported, or trained on several ranks.
        """
        given: Any = input
        if isinstance(input, torch.Tensor) and input.layout == torch.jagged:
            values = DynamicEmbedding.forward(self, given.values())
            return torch.nested.nested_tensor_from_jagged(values, given.offsets(), given.lengths())
        return self._run(input)

    @internals.without_subclass_hooks
    def _run(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._checked_weight()
        check_argument(input, "input", weight.device)

        def lookup_of(rows: Any, height: int) -> Lookup:
            return Lookup(rows.reshape(tuple(input.shape)), height, None, checked=True)

        with on_backend_of(weight):
            return self._look_up_keys(weight, _on_host(input), lookup_of)


class DynamicEmbeddingBag(DynamicTable):
    """A `DynamicEmbedding` that pools the rows of each bag of keys, as `EmbeddingBag` does.

    A key without a row counts as a row of zeros, also in a mean or a maximum.

    Args:
        embedding_dim: The length of each row.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` has one more entry, where the last bag ends.
        capacity: The most keys that may have rows, or None for no limit. At that number, the least
            recently used key leaves for each new one.
        min_count: The occurrence, in training mode, at which a key gets its row.
        std: The standard deviation of a new row's normal values.
        seed: The number on which, with its key, a new row's values depend.
        device: The device of the weight. The keys stay on the host.
        dtype: The floating-point type of the weight.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of its range.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.DynamicEmbeddingBag(4, mode="sum")
        >>> table(torch.tensor([-7, 2**62, -7]), offsets=torch.tensor([0, 2])).shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        capacity: int | None = None,
        min_count: int = 1,
        std: float = 1.0,
        seed: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ):
        check_mode(mode, False, None, None)
        super().__init__(
            embedding_dim,
            capacity=capacity,
            min_count=min_count,
            std=std,
            seed=seed,
            device=device,
            dtype=dtype,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @uncompiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up the rows of each bag of keys, and pool them.

        Args:
            input: The integer keys: a vector that `offsets` divides into bags, or a dense or jagged
                matrix with a bag in each row.
            offsets: The position where each bag starts, if `input` is a vector.
            per_sample_weights: A floating-point factor for each key, in the shape of `input`.

        Returns:
            A matrix with a row for each bag. That of an empty bag is zero.

        Raises:
            TypeError: If an argument has the wrong layout or element type.
            ValueError: If the shapes, devices or offsets do not fit. Nothing has changed then.
            RuntimeError: If `capacity` leaves no room for the new keys. Nothing has changed then.
            NotImplementedError: If there are `per_sample_weights` and `mode` is not "sum", or if
                the table is exported or trained on several ranks.
        """
        return self._run(*unjagged(input, offsets, per_sample_weights, self.include_last_offset))

    @internals.without_subclass_hooks
    def _run(self, input: torch.Tensor, offsets: Any, weights: Any, has_end: bool) -> torch.Tensor:
        weight = self._checked_weight()
        check_argument(input, "input", weight.device)
        check_mode(self.mode, False, input, weights)
        with on_backend_of(weight):
            zeros = backend().zeros(tuple(input.shape), np.dtype(np.int64))
            bags, factors = checked_bags(zeros, offsets, has_end, weight, 1), None
            count = len(bags.ids)  # Keys after the last offset are in no bag.
            if weights is not None:
                check_argument(weights, "per_sample_weights", weight.device, integers=False)
                factors = view_of(weights := weights.reshape(-1)[:count])

            def lookup_of(rows: Any, height: int) -> Lookup:
                return BagLookup(Bags(rows, bags.starts, height), None, self.mode, factors)

            return self._look_up_keys(weight, _on_host(input)[:count], lookup_of, weights)
