"""The placements, which say which rank holds each row of a fixed table or key of a dynamic one."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rowsparse.arrays.types import Shape
from rowsparse.backends import running_on
from rowsparse.kernels.admission import ranks_of
from rowsparse.torch import internals
from rowsparse.torch.ranks import identity
from rowsparse.torch.ranks.collectives import Group, collective, on_every_rank
from rowsparse.torch.ranks.exchange import all_to_all_parts, announce
from rowsparse.torch.views import backend_for

T = TypeVar("T")


class Placement:
    """Says which ranks hold a table's rows. In this base class each rank has a whole table.

    Attributes:
        groups: The process group over which the table is spread, if there is one.
    """

    groups: tuple[Group, ...] = ()

    @property
    def share(self) -> tuple[int, int]:
        """Which share of the table this process has, and the number of shares."""
        return 0, 1

    def described(self) -> dict[str, Any]:
        """Return the fields that the table's description gets from its placement."""
        return {}

    def writers(self, ranks: int) -> range:
        """Return which ranks, out of `ranks`, write rows when the table is saved or published."""
        return range(1)

    def block(self, height: int) -> tuple[range, int]:
        """Return this rank's row numbers and the table's full height, given the local height."""
        return range(height), height

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """Return what a `state_dict` holds for this rank's rows `x`."""
        return x

    def part(self, x: Any) -> Any:
        """Return this rank's rows of a value from a `state_dict`, or other values unchanged."""
        return x

    def on_every_rank(self, work: Callable[[], T], table: torch.Tensor | None = None) -> T:
        """Return `work()`. If it raises on any rank that has a share of the table, all raise.

        The ranks communicate through the device of `table`, or without it through the current one.
        """
        if not self.groups:
            return work()
        with torch.cuda.device_of(table) if table is not None else nullcontext():  # type: ignore[no-untyped-call]
            return on_every_rank(work, *self.groups)

    def agree(self, call: str, device: torch.device, counts: Sequence[int] = ()) -> list[list[int]]:
        """Raise unless all ranks make this call on this table, and return each one's `counts`."""
        return [list(counts)]

    def send_to_owners(
        self, call: str, keys: np.ndarray, rows: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
        """Send keys and their rows to the ranks that hold them.

        Returns:
            The keys that arrive, their rising positions among the keys of all ranks, and the rows.
        """
        return keys, np.arange(len(keys)), rows


UNSHARDED = Placement()


class ShardedPlacement(Placement, ABC):
    """Spreads a table over the ranks of a process group.

    Attributes:
        group: The ranks.
        lookup_group: A group of the same ranks that is only for lookups in backward passes, if any.
        identity: What tells the table from others of its shape.
        wrapper: PyTorch's own `DistributedDataParallel`, if one has been built around the table.
    """

    def __init__(self, shape: Shape, group: Group):
        self.group, self.identity = group, identity.TableIdentity(shape, group)
        self.lookup_group: Group = None
        self.wrapper: weakref.ref[nn.Module] | None = None
        _watch_for_wrappers()

    @property
    def groups(self) -> tuple[Group, ...]:  # type: ignore[override]
        return (self.group,)

    @property
    def share(self) -> tuple[int, int]:
        return dist.get_rank(self.group), dist.get_world_size(self.group)

    def described(self) -> dict[str, Any]:
        return {"group": self.group.group_name if self.group else ""}

    def writers(self, ranks: int) -> range:
        return range(ranks)

    @classmethod
    @abstractmethod
    def locate(
        cls, placements: Sequence[Self], ids: np.ndarray, tables: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rank that holds each id of `placements[tables]`, and its id on that rank."""

    def group_for_lookup(self) -> Group:
        """Return the table's group, unless a backward pass repeats a lookup and has its own."""
        is_repeated = self.lookup_group and internals.current_backward_pass() >= 0
        return self.lookup_group if is_repeated else self.group

    def sum(self, values: list[float], device: torch.device) -> list[float]:
        """Return the sum of each value over the ranks. This is a collective."""
        total = torch.tensor(values, dtype=torch.float64, device=device)
        collective(dist.all_reduce, total, dist.ReduceOp.SUM, self.group)
        return total.tolist()

    def check_wrapper(self) -> None:
        """Raise if the table is inside PyTorch's own `DistributedDataParallel`."""
        if _overwrites_shards(internals.running_ddp() or (self.wrapper and self.wrapper())):
            raise TypeError(
                "PyTorch's DistributedDataParallel overwrites every shard with rank 0's; "
                "use the one in rowsparse.torch.distributed"
            )


_DDP = nn.parallel.distributed.DistributedDataParallel


def _overwrites_shards(wrapper: object) -> bool:
    return isinstance(wrapper, _DDP) and not hasattr(wrapper, "_knows_shards")


@cache
def _watch_for_wrappers() -> None:
    """Record in each placement when PyTorch's `DistributedDataParallel` wraps its table.

    A lookup cannot always find that out itself: with its reducer in Python, the wrapper does not
    mark itself as running.
    """

    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        for module in child.modules() if child is not None and _overwrites_shards(parent) else ():
            if isinstance(placement := vars(module).get("_placement"), ShardedPlacement):
                placement.wrapper = weakref.ref(parent)

    nn.modules.module.register_module_module_registration_hook(note)


class HashPlacement(ShardedPlacement):
    """Gives each key of a dynamic table to a rank by its hash. The ranks number their own rows."""

    def described(self) -> dict[str, Any]:
        return {**super().described(), "placement": "hash"}

    @classmethod
    def locate(
        cls, placements: Sequence[Self], ids: np.ndarray, tables: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return ranks_of(ids, placements[0].share[1]), ids

    def agree(self, call: str, device: torch.device, counts: Sequence[int] = ()) -> list[list[int]]:
        size, tables = self.share[1], [self.identity]
        numbers = [*(counts or [0] * size), *identity.fingerprint(tables)]
        everyone = announce(f"a call of {call}", self.group, device, numbers)
        identity.agree(tables, [row[size:] for row in everyone], self.group)
        return everyone

    def send_to_owners(
        self, call: str, keys: np.ndarray, rows: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
        (me, size), ranks = self.share, ranks_of(keys, self.share[1])
        order, sent = ranks.argsort(kind="stable"), np.bincount(ranks, minlength=size).tolist()
        subject = f"{call} for {rows.dtype} rows of {rows.shape[1]}"
        everyone = self.agree(subject, rows.device, sent)
        received, first = [row[me] for row in everyone], sum(sum(x[:size]) for x in everyone[:me])
        pairs = np.stack([keys[order], first + order], 1)
        parts = [torch.from_numpy(pairs).to(rows.device), rows[torch.from_numpy(order)]]
        with running_on(backend_for(rows, "rows")):
            own, rows = all_to_all_parts(parts, [sent] * 2, [received] * 2, self.group)
        keys, places = own.numpy(force=True).T.copy()
        return keys, places, rows


def block_of(height: int, rank: int, size: int) -> range:
    """Return the rows of one of `size` ranks, if `height` rows are cut as a `DTensor`'s are."""
    block = -(-height // size)
    return range(min(block * rank, height), min(block * (rank + 1), height))


class BlockPlacement(ShardedPlacement):
    """Splits a table of `height` rows into blocks of consecutive ones, one for each rank.

    As in a `DTensor`, the blocks have equal size, except that the last may be shorter or empty.
    """

    def __init__(self, shape: Shape, group: Group):
        super().__init__(shape, group)
        self.height = shape[0]

    def described(self) -> dict[str, Any]:
        return {**super().described(), "placement": "block", "height": self.height}

    @property
    def rows(self) -> range:
        """The rows that this rank holds."""
        return block_of(self.height, *self.share)

    def block(self, height: int) -> tuple[range, int]:
        return self.rows, self.height

    @classmethod
    def locate(
        cls, placements: Sequence[Self], ids: np.ndarray, tables: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        blocks = -(-np.array([x.height for x in placements]) // placements[0].share[1])
        sizes = blocks[tables] if blocks.min() < blocks.max() else max(blocks[0], 1)
        ranks = ids // sizes
        return ranks, ids - ranks * sizes

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """Return a `DTensor` view of this rank's rows `x`.

        `torch.distributed.checkpoint` takes it for the whole table. Libraries that would write
        it to a single file raise `ValueError`.
        """
        from torch.distributed import tensor  # imported late, since that takes a second

        from rowsparse.torch.ranks import saved_share

        group: Any = self.group or dist.group.WORLD
        mesh = DeviceMesh.from_group(group, x.device.type)
        like = torch.empty((self.height, *x.shape[1:]), device="meta")
        own = internals.without_subclass_hooks(torch.Tensor.detach)(x)
        result = tensor.DTensor.from_local(
            own, mesh, [tensor.Shard(0)], shape=like.shape, stride=like.stride()
        )
        if self.share[1] > 1:
            saved_share.refuse_lightning_checkpoint()
            result.__class__ = saved_share.dtensor_share()
        return result

    def part(self, x: Any) -> Any:
        """Return this rank's rows of a `DTensor` from `whole`, or of a plain tensor of all rows.

        Any other value, such as a step count, is returned as it is.

        Raises:
            ValueError: If `x` is a `DTensor` of another rank, or of another number of ranks.
        """
        if hasattr(x, "to_local"):
            place = dist.get_world_size(self.group), [dist.get_rank(self.group)]
            if (x.device_mesh.size(), list(x.device_mesh.get_coordinate() or ())) != place:
                raise ValueError(
                    "the state holds another rank's share of a sharded table; save and load it "
                    "with torch.distributed.checkpoint"
                )
            return x.to_local()
        is_whole = isinstance(x, torch.Tensor) and x.shape[:1] == (self.height,)
        return x[self.rows.start : self.rows.stop] if is_whole else x

    def local_row(self, row: int | None) -> int | None:
        """Return the position of a row in this rank's block, or None if it is not there."""
        if row is None or (row := row + self.height * (row < 0)) not in self.rows:
            return None
        return row - self.rows.start
