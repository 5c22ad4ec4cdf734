"""Tracks the parameters that hold one rank's rows of a table, for clipping and checkpoints."""

import weakref
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = dist.ProcessGroup | None  # None stands for the default group


class Shard(NamedTuple):
    """The way a table's rows are split over the ranks of `group`.

    Each rank holds a block of consecutive rows. As in a `DTensor`, the blocks have equal size,
    except that the last ones may be shorter or empty.
    """

    height: int  # the number of rows in the whole table
    group: Group

    def start(self, rank: int) -> int:
        """Return the first row that `rank` holds, or `height` if it lies past the last row."""
        return min(-(-self.height // dist.get_world_size(self.group)) * rank, self.height)

    @property
    def rows(self) -> range:
        """The rows that this rank holds."""
        rank = dist.get_rank(self.group)
        return range(self.start(rank), self.start(rank + 1))

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """Return a `DTensor` view of this rank's rows `x`.

        `torch.distributed.checkpoint` takes it for the whole table.
        """
        from torch.distributed import tensor  # imported late, since that takes a second

        group: Any = self.group or dist.group.WORLD
        mesh = DeviceMesh.from_group(group, x.device.type)
        like = torch.empty((self.height, *x.shape[1:]), device="meta")
        return tensor.DTensor.from_local(
            x.detach(), mesh, [tensor.Shard(0)], shape=like.shape, stride=like.stride()
        )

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


class ShardedModule(Protocol):
    """A module whose `weight` holds this rank's rows of a table."""

    _shard: Shard
    _parameters: dict[str, nn.Parameter | None]


modules: weakref.WeakSet[ShardedModule] = weakref.WeakSet()  # every live sharded module


def of(x: torch.Tensor) -> Shard | None:
    """Return the shard whose weight or weight's gradient is `x`, or None if there is none."""
    for module in modules:
        weight = module._parameters["weight"]
        if weight is not None and (x is weight or x is weight.grad):
            return module._shard
    return None
