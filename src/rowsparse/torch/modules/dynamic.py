"""Tables that are keyed by any int64, and that grow as new keys arrive."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import nn

from rowsparse.arrays.keys import as_key, checked_integer
from rowsparse.backends.interrupts import Launch, complete_in_turn
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.exports import exported_from
from rowsparse.kernels.key_map import MOST_ROWS, UNUSED, number_distinct
from rowsparse.torch import internals
from rowsparse.torch.lookup.description import BAGS, Table
from rowsparse.torch.lookup.parts import check_options
from rowsparse.torch.modules import dynamic_state_dict, dynamic_uses
from rowsparse.torch.modules.dynamic_state_dict import MOST_SEED
from rowsparse.torch.modules.dynamic_weight import KEYS, make_dynamic, pickled_keys
from rowsparse.torch.modules.key_arguments import as_keys, as_rows
from rowsparse.torch.modules.key_directory import KeyDirectory
from rowsparse.torch.modules.table_module import Folder, TableModule, checked_folder
from rowsparse.torch.ranks.collectives import Group, rank_and_size
from rowsparse.torch.ranks.placement import HashPlacement
from rowsparse.torch.table.index import Admission, KeyIndex
from rowsparse.torch.table.memory import new_rows
from rowsparse.torch.table.saved_keys import from_arrays
from rowsparse.torch.table.shared_capacity import room_for_insertion
from rowsparse.torch.table.store import Store, own_store, store_of, with_locks
from rowsparse.torch.views import FLOAT_TYPES

T = TypeVar("T")
Keys: TypeAlias = torch.Tensor | np.ndarray | Sequence[int]

_EVICTIONS = "lru", "lfu"


class DynamicTable(TableModule):
    """The base class of both dynamic modules. Row 0 of the weight is for the keys without a row."""

    max_norm: float | None = None
    padding_idx: int | None = None
    eviction = "lru"
    seed: int
    _seed_is_given = True  # as in a pickle from before seeds were drawn

    def __init__(
        self,
        embedding_dim: int,
        *,
        capacity: int | None = None,
        min_count: int = 1,
        std: float = 1.0,
        seed: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        padding_idx: int | None = None,
        eviction: str = "lru",
        folder: Folder = None,
    ):
        super().__init__()
        self.embedding_dim = checked_integer(embedding_dim, "embedding_dim", 1, 2**31)
        self.capacity = (
            None if capacity is None else checked_integer(capacity, "capacity", 1, MOST_ROWS - 1)
        )
        self.min_count = checked_integer(min_count, "min_count", 1, 2**62)
        self.std, self.seed = float(std), seed  # type: ignore[assignment]
        if not 0 <= self.std < np.inf:
            raise ValueError(f"std must be finite and not negative, but is {std}")
        if dtype is not None and dtype not in FLOAT_TYPES:
            raise TypeError(f"dtype must be a floating-point type, not {dtype}")
        self.padding_idx, self.eviction = padding_idx, eviction
        self._folder = checked_folder(folder)
        like = torch.empty(0, device=device, dtype=dtype)
        self.weight = nn.Parameter(
            new_rows((1, embedding_dim), like.dtype, like.device, self._folder)
        )
        self.max_norm, self._key_index = None, KeyIndex()
        self._register()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding_idx" and value is not None:
            value = as_key(value, name)
        elif name == "seed" and not isinstance(value, nn.Parameter):
            is_given = value is not None
            drawn = value if is_given else int(torch.randint(MOST_SEED, (), device="cpu"))
            value, self._seed_is_given = checked_integer(drawn, name, 0, MOST_SEED), is_given
        elif name == "eviction" and value not in _EVICTIONS:
            raise ValueError(f"eviction must be one of {_EVICTIONS}, not {value!r}")
        elif name in dynamic_state_dict.ENTRIES and isinstance(value, nn.Parameter):
            raise ValueError(
                f"a {type(self).__name__} cannot be loaded tensor by tensor, as Transformers' "
                "from_pretrained does; build the model, and call its load_state_dict or "
                "rowsparse.torch.load_checkpoint"
            )
        elif name == "weight" and type(value) is nn.Parameter and not value.is_meta:
            store = store_of(old) if (old := internals.own_weight(self)) is not None else None
            if store and store.index is self._key_index and self._key_index.is_unused():
                raise ValueError(dynamic_uses.NO_INITIALIZER)
        super().__setattr__(name, value)

    def _take_seed(self, seed: int) -> None:
        """Continue with the seed of a loaded state, unless the user has given this table one."""
        if not self._seed_is_given:
            vars(self)["seed"] = seed

    def to_empty(self, *args: Any, **options: Any) -> Any:
        """Move the module as PyTorch does. Since its values are lost, so are its keys."""
        super().to_empty(*args, **options)
        if not self.weight.is_meta:
            self._change(lambda index, weight: index.remove(weight, self.keys().numpy(force=True)))
        return self

    def keys(self) -> torch.Tensor:
        """Return the keys that have rows, as an int64 vector on the weight's device.

        Their order is that of their rows, which is not that of their values. A sharded table
        returns this rank's.
        """

        def in_use() -> np.ndarray:
            return self._key_index.map.keys[self._key_index.map.times != UNUSED]

        return torch.from_numpy(with_locks([store_of(self.weight)], in_use)).to(self.weight.device)

    def _chosen_keys(self, choose: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return `keys()[choose(len(keys()))]` on the host, without listing all keys."""

        def chosen() -> np.ndarray:
            return self._key_index.map.keys_at(choose(self._key_index.map.count))

        return with_locks([store_of(self.weight)], chosen)

    def _has_key(self, key: int) -> bool:
        """Return whether `key` has a row on this rank."""
        keys = np.array([key], np.int64)
        return bool(with_locks([store_of(self.weight)], lambda: self._key_index.map.find(keys)[0]))

    def insert(self, keys: Keys, rows: torch.Tensor | np.ndarray) -> None:
        """Give these keys these rows, with fresh optimizer state and no pending steps.

        The keys need not reach `min_count`, and become the most recently used. If a key is given
        twice, its last row counts. At `capacity`, other keys are evicted. For a sharded table this
        is a collective, in which any rank may name any key, and the highest rank's row counts.

        Args:
            keys: The integer keys, in any shape.
            rows: A row for each key, in the shape `(*keys.shape, embedding_dim)`.

        Raises:
            TypeError: If `keys` does not hold integers, or `rows` real numbers.
            ValueError: If the shapes do not fit, or a key is `padding_idx` or does not fit 64 bits.
            RuntimeError: If `capacity` leaves no room. Nothing has changed then.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.DynamicEmbedding(2, min_count=10)
            >>> table.insert([-7], torch.tensor([[1.0, 2.0]]))
            >>> table(torch.tensor(-7)).tolist()
            [1.0, 2.0]
        """

        def checked() -> tuple[np.ndarray, torch.Tensor]:
            if self.padding_idx in (given := as_keys(keys)):
                raise ValueError(f"the key {self.padding_idx} is padding_idx, which has no row")
            return given, as_rows(rows, keys, self._table()).clone()

        def change(index: KeyIndex, weight: torch.Tensor) -> None:
            lasts, options = number_distinct(own, None)[0].copy(), self._admission()
            distinct, start, evicted = own[lasts], index.map.time, None
            for group in self._placement.groups:
                start, evicted = room_for_insertion(index, weight, distinct, options, group)

            def plan() -> list[Launch]:
                chosen = values[torch.from_numpy(lasts).to(values.device)]
                times = start + places[lasts]
                return index.prepare_insertion(weight, distinct, chosen, times, options, evicted)

            complete_in_turn(self._placement.on_every_rank(plan, weight))

        own, places, values = self._on_owners("insert", checked)
        self._change(change)

    def remove(self, keys: Keys) -> None:
        """Drop the rows, counts and gradients of `keys`. Unknown keys are ignored.

        For a sharded table this is a collective, in which any rank may name any key.

        Args:
            keys: The integer keys, in any shape.

        Raises:
            TypeError: If `keys` does not hold integers.
            ValueError: If a key does not fit 64 bits.
        """

        def checked() -> tuple[np.ndarray, torch.Tensor]:
            return (given := as_keys(keys)), self._table().new_empty((len(given), 0))

        own = self._on_owners("remove", checked)[0]
        self._change(lambda index, weight: index.remove(weight, own))

    def expire(self, unused_for: int) -> torch.Tensor:
        """Remove the keys that were in none of this table's last `unused_for` training lookups.

        Keys that await admission lose their counts by the same rule. An inserted key counts as
        used in the lookup before it. For a sharded table this is a collective.

        Args:
            unused_for: The number of lookups.

        Returns:
            The keys that have lost their rows, on this rank, as in `keys`.

        Raises:
            TypeError: If `unused_for` is not an integer.
            ValueError: If it is negative, or differs between the ranks.

        Example:
            >>> import torch, rowsparse.torch as rst
            >>> table = rst.DynamicEmbedding(2)
            >>> results = [table(torch.tensor(keys)) for keys in ([5, 6], [6], [7])]
            >>> table.expire(2)
            tensor([5])
        """
        count = self._placement.on_every_rank(
            lambda: checked_integer(unused_for, "unused_for", 0, 2**63 - 1), self._table()
        )
        self._placement.agree(f"expire({count})", self._table().device)
        keys = self._change(lambda index, weight: index.expire(weight, count))
        return torch.from_numpy(keys).to(self._table().device)

    @uncompiled
    def _on_owners(
        self, call: str, checked: Callable[[], tuple[np.ndarray, torch.Tensor]]
    ) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
        """Return what `Placement.send_to_owners` does for the keys and rows from `checked`."""
        keys, rows = self._placement.on_every_rank(checked, self._table())
        return self._placement.send_to_owners(call, keys, rows)

    @uncompiled
    @internals.without_subclass_hooks
    def _change(self, change: Callable[[KeyIndex, torch.Tensor], T]) -> T:
        """Return `change(index, weight)` for this rank's table, called under the table's lock."""
        weight = self._table()
        if self._store_of_weight(weight) is None and weight.is_meta:
            self._check_plain(weight)
        with own_store(weight).lock, torch.inference_mode(False):
            index = self._checked_index(weight)
            own_store(weight).confirm_state()
            return change(index, weight)

    def extra_repr(self) -> str:
        """Return the width, the number of keys and the limits."""
        limits = f"capacity={self.capacity}, min_count={self.min_count}"
        return f"{self.embedding_dim}, keys={self._key_index.map.count}, {limits}"

    def _table_kind(self) -> dict[str, Any]:
        return {**super()._table_kind(), "index_kind": "hashed"}

    def _new_placement(self, group: Group) -> HashPlacement:
        return HashPlacement((self.embedding_dim,), group)

    def _equip(self, weight: torch.Tensor, store: Store) -> None:
        store.index = store.index or self._key_index
        super()._equip(weight, store)
        make_dynamic(weight, store)

    def _converter(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return partial(dynamic_uses.converted, super()._converter(convert))

    def _directory(self, own_height: int) -> KeyDirectory:
        return KeyDirectory(self, self._placement, self._key_index)

    def _admission(self) -> Admission:
        ranks = self._key_index.share[1]
        return Admission(self.capacity, self.min_count, self.std, self.seed, self.eviction, ranks)

    def _check_share(self, weight: torch.Tensor) -> None:
        """Raise unless a sharded table can be looked up on this rank."""
        if (share := self._checked_index(weight).share) != self._placement.share:
            raise ValueError(
                f"this sharded table has the keys of rank {share[0]} of {share[1]}; move it "
                "between ranks with save_checkpoint and load_checkpoint"
            )

    def _check_plain(self, weight: torch.Tensor) -> None:
        raise NotImplementedError(
            f"a {type(self).__name__} cannot be exported, traced or run on the meta device, since "
            "its keys are not tensors; copy the rows of table.eval()(table.keys()) to a fixed table"
        )

    def _checked_index(self, weight: torch.Tensor) -> KeyIndex:
        """Return the index, or raise if the weight is replicated, shared, replaced or tied."""
        return self._checked_indexes([self], [weight], [store_of(weight)])[0]

    @staticmethod
    def _checked_indexes(
        modules: Sequence["DynamicTable"],
        weights: Sequence[torch.Tensor],
        stores: Sequence[Store | None],
    ) -> list[KeyIndex]:
        """Return the `_checked_index` of each of several tables."""
        indexes, has_ranks = [], rank_and_size()[1] > 1
        for table, weight, store in zip(modules, weights, stores, strict=True):
            index, training = table._key_index, table.training and weight.requires_grad
            if has_ranks and not table._placement.groups and (training or internals.running_ddp()):
                raise NotImplementedError(
                    f"on several ranks a {type(table).__name__} must be sharded, since each would "
                    "number its rows differently; call rowsparse.torch.distributed.shard(model)"
                )
            if training and weight.untyped_storage().is_shared() and weight.is_cpu:
                raise NotImplementedError(
                    f"a {type(table).__name__} cannot be trained in shared memory, since each "
                    "process has its own keys"
                )
            shape = index.map.height, table.embedding_dim
            if store is None or store.index is not index or weight.shape != shape:
                raise ValueError(
                    f"the weight of a {type(table).__name__} must not be replaced, resized or "
                    "tied; load it with load_state_dict or rowsparse.torch.load_checkpoint"
                )
            if training and store.loaded_digest:
                store.confirm_state()
            if table.eviction == "lfu" and index.map.uses is None:
                index.map.count_uses()
            indexes.append(index)
        return indexes

    # Checkpoints and pickles

    _after_saving = dynamic_state_dict.save
    _before_loading = dynamic_state_dict.load

    def __getattr__(self, name: str) -> Any:
        # Tools such as `torch.distributed.checkpoint` follow the keys of a `state_dict` this way.
        if name in dynamic_state_dict.ENTRIES and name != "seed":
            return dynamic_state_dict.saved_entries(self._key_index, self.seed)[name]
        if name == dynamic_state_dict.EXCEEDED and self.capacity:
            return torch.tensor(self.capacity, device="cpu")
        if name == "_key_index" and "_saved_keys" in vars(self):  # after unpickling
            vars(self)[name] = dynamic_state_dict.loaded_keys(vars(self).pop("_saved_keys"))
            return vars(self)[name]
        return super().__getattr__(name)

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        saved = with_locks([store_of(self._table())], pickled_keys, self._key_index)
        attributes.pop("_key_index", None)
        return {**super()._pickled(attributes), "_saved_keys": saved}

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        weight = state["_parameters"].get("weight")
        if weight is not None and (store := store_of(weight)) and store.index:  # in a shallow copy
            state.pop("_saved_keys", None)
            state["_key_index"] = store.index
        elif weight is not None and KEYS in vars(weight):
            state["_saved_keys"] = vars(weight).pop(KEYS)
        return state

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_rows" in state:
            state["_saved_keys"] = dynamic_state_dict.saved_keys(from_arrays(state.pop("_rows")))
        return {"max_norm": None, **state}


@exported_from("rowsparse.torch")
class DynamicEmbedding(DynamicTable):
    """A table that is keyed by any int64, with no collisions and no vocabulary.

    In training mode a key gets a row at its `min_count`-th occurrence. A key without a row reads as
    zeros and has no gradient. In eval mode, or while the weight needs no gradient, nothing is
    added, counted or evicted. The state of an optimizer of `rowsparse.torch.optim` follows the
    rows. Any other optimizer that keeps state for them raises, and so does an initializer.

    Args:
        embedding_dim: The length of each row.
        capacity: The most keys that may have rows, or None for no limit. At that number, each new
            key evicts another. For a sharded table it counts the keys of all ranks.
        min_count: The occurrence, in training mode, at which a key gets its row.
        std: The standard deviation of a new row's normal values.
        seed: The seed for new rows, whose values depend on it and on their keys. With None it is
            drawn from PyTorch's generator, and a state that is loaded brings its own.
        device: The device of the weight. The keys stay on the host.
        dtype: The floating-point type of the weight.
        padding_idx: A key that never gets a row, reads as zeros, and is left out of every bag.
        eviction: Which key is evicted: with "lru" the least recently used, and with "lfu" the one
            with the fewest occurrences, and among equals the least recent.
        folder: A folder in whose files the rows and their optimizer state live, in place of memory.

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
            OSError: If the table has to grow, and its folder's disk is full.
            NotImplementedError: If the table is exported, or is on several ranks and not sharded.
        """
        return self._look_up(input)


@exported_from("rowsparse.torch")
class DynamicEmbeddingBag(DynamicTable):
    """A `DynamicEmbedding` that pools the rows of each bag of keys, as `EmbeddingBag` does.

    It takes the arguments of `DynamicEmbedding`, with the same errors, and the two below. A key
    without a row counts as a row of zeros, also in a mean or a maximum.

    Args:
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` has one more entry, where the last bag ends.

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
        seed: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        padding_idx: int | None = None,
        eviction: str = "lru",
        folder: Folder = None,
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
            padding_idx=padding_idx,
            eviction=eviction,
            folder=folder,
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

        The arguments, result and errors are those of `EmbeddingBag.forward`, except that no key is
        out of range. It also raises what `DynamicEmbedding.forward` does. If the shapes, devices or
        offsets do not fit, nothing has changed.
        """
        return self._look_up(input, offsets, per_sample_weights)
