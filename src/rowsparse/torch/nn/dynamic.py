"""Tables that are keyed by any int64, and that grow as new keys arrive."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rowsparse import old_pickles
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.key_map import MOST_ROWS, UNUSED
from rowsparse.torch import internals
from rowsparse.torch.lookup.batch import check_tensor
from rowsparse.torch.lookup.description import BAGS, Table
from rowsparse.torch.lookup.parts import check_options
from rowsparse.torch.nn import dynamic_checkpoint
from rowsparse.torch.nn.table_module import TableModule
from rowsparse.torch.table.index import ARRAYS, Admission, KeyIndex
from rowsparse.torch.table.store import Store, own_store, store_of, with_locks
from rowsparse.torch.views import FLOAT_TYPES

_after_loading = old_pickles.hook  # which pickles of version 1 name


def _checked_integer(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def _as_keys(keys: Any) -> np.ndarray:
    """Return integers as a vector of int64 on the host. Those from 2**63 on keep their bits."""
    if isinstance(keys, torch.Tensor):
        check_tensor(keys, "keys", keys.device)
        keys = keys.numpy(force=True)
    elif not isinstance(keys, np.ndarray):  # NumPy would take a list of both signs for floats.
        keys = np.array(keys, object)
    if keys.dtype == object:
        numbers = [x.item() if hasattr(x, "item") else x for x in keys.flat]
        keys = np.array(
            [_checked_integer(x, "a key", -(2**63), 2**64 - 1) % 2**64 for x in numbers], np.uint64
        )
    if keys.size and keys.dtype.kind not in "iu":
        raise TypeError(f"keys must hold integers, not {keys.dtype}")
    return keys.ravel().astype(np.int64)


class DynamicTable(TableModule):
    """The base class of both dynamic modules. Row 0 of the weight is for the keys without a row."""

    max_norm: float | None = None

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
        self.max_norm, self._key_index = None, KeyIndex()
        self._register()

    def to_empty(self, *args: Any, **options: Any) -> Any:
        """Move the module as PyTorch does. Since its values are lost, so are its keys."""
        super().to_empty(*args, **options)
        self.remove(self.keys())
        return self

    def keys(self) -> torch.Tensor:
        """Return the keys that have rows, as an int64 vector on the weight's device.

        Their order is that of their rows, which is not that of their values.
        """

        def in_use() -> np.ndarray:
            return self._key_index.map.keys[self._key_index.map.times != UNUSED]

        return torch.from_numpy(with_locks([store_of(self.weight)], in_use)).to(self.weight.device)

    @uncompiled
    @internals.without_subclass_hooks
    def remove(self, keys: torch.Tensor | np.ndarray | Sequence[int]) -> None:
        """Drop the rows, counts and gradients of `keys`. Unknown keys are ignored.

        Args:
            keys: The integer keys, in any shape.

        Raises:
            TypeError: If `keys` does not hold integers.
            ValueError: If a key does not fit 64 bits.
        """
        given, weight = _as_keys(keys), self._table()
        if self._store_of_weight(weight) is None and weight.is_meta:
            self._check_plain(weight)
        with own_store(weight).lock, torch.inference_mode(False):
            index = self._checked_index(weight)
            own_store(weight).confirm_state()
            index.remove(weight, given)

    def extra_repr(self) -> str:
        """Return the width, the number of keys and the limits."""
        limits = f"capacity={self.capacity}, min_count={self.min_count}"
        return f"{self.embedding_dim}, keys={self._key_index.map.count}, {limits}"

    def _table_kind(self) -> dict[str, Any]:
        return {"index_kind": "hashed"}

    def _equip(self, weight: torch.Tensor, store: Store) -> None:
        store.index = store.index or self._key_index

    def _admission(self) -> Admission:
        return Admission(self.capacity, self.min_count, self.std, self.seed)

    def _check_plain(self, weight: torch.Tensor) -> None:
        raise NotImplementedError(
            f"a {type(self).__name__} cannot be exported, traced or run on the meta device, since "
            "its keys are not tensors; copy the rows of table.eval()(table.keys()) to a fixed table"
        )

    def _checked_index(self, weight: torch.Tensor) -> KeyIndex:
        """Return the index, or raise if the weight is used in a way that it cannot be."""
        index, store, training = self._key_index, store_of(weight), self.training
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_ranks and (training or internals.running_ddp()):
            raise NotImplementedError(
                f"a {type(self).__name__} cannot be trained on several ranks, which would number "
                "its rows differently"
            )
        if training and weight.is_cpu and weight.untyped_storage().is_shared():
            raise NotImplementedError(
                f"a {type(self).__name__} cannot be trained in shared memory, since each process "
                "has its own keys"
            )
        shape = index.map.height, self.embedding_dim
        if store is None or store.index is not index or weight.shape != shape:
            raise ValueError(
                f"the weight of a {type(self).__name__} must not be replaced, resized or tied"
            )
        if training and store.loaded_digest:
            store.confirm_state()
        return index

    # Checkpoints and pickles

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        dynamic_checkpoint.save(self, state, prefix)

    def _before_loading(self, loading: internals.Loading) -> None:
        dynamic_checkpoint.load(self, loading)

    def __getattr__(self, name: str) -> Any:
        # Tools such as `torch.distributed.checkpoint` follow the keys of a `state_dict` this way.
        if name == "version" or name in ARRAYS:
            return dynamic_checkpoint.saved_keys(self._key_index)[name]
        if name == "_key_index" and "_saved_keys" in vars(self):  # after unpickling
            vars(self)[name] = dynamic_checkpoint.loaded_keys(vars(self).pop("_saved_keys"))
            return vars(self)[name]
        return super().__getattr__(name)

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        saved = with_locks(
            [store_of(self._table())], dynamic_checkpoint.saved_keys, self._key_index
        )
        attributes.pop("_key_index", None)
        return {**super()._pickled(attributes), "_saved_keys": saved}

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        weight = state["_parameters"].get("weight")
        if weight is not None and (store := store_of(weight)) and store.index:  # in a shallow copy
            state.pop("_saved_keys", None)
            state["_key_index"] = store.index
        return state

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_rows" in state:
            state["_saved_keys"] = dynamic_checkpoint.saved_keys(KeyIndex(state.pop("_rows")))
        return {"max_norm": None, **state}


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
        return self._look_up(input)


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

    _input_form = BAGS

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
        check_options(Table(str(mode)))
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
        return self._look_up(input, offsets, per_sample_weights)
