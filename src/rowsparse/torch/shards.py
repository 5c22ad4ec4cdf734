"""Parameters that are one rank's share of a table. Clipping and checkpoints have to know them."""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


class Shard(NamedTuple):
    """The rows are dealt out in equal runs, as `DTensor` does it."""

    height: int  # of the whole table
    group: Any

    def start(self, rank: int) -> int:
        return min(-(-self.height // dist.get_world_size(self.group)) * rank, self.height)

    @property
    def rows(self) -> range:
        rank = dist.get_rank(self.group)
        return range(self.start(rank), self.start(rank + 1))

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """A view of this rank's rows that `torch.distributed.checkpoint` takes for the table."""
        from torch.distributed import tensor  # which takes a second to import

        group: Any = self.group or dist.group.WORLD
        mesh = DeviceMesh.from_group(group, x.device.type)
        like = torch.empty((self.height, *x.shape[1:]), device="meta")
        return tensor.DTensor.from_local(
            x.detach(), mesh, [tensor.Shard(0)], shape=like.shape, stride=like.stride()
        )

    def part(self, x: Any) -> Any:
        """This rank's rows, from what `whole` gave or from a plain tensor of all rows."""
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


modules: weakref.WeakSet[Any] = weakref.WeakSet()  # that have a `_shard`


def of(x: torch.Tensor) -> Shard | None:
    """The shard whose weight, or weight's gradient, is `x`."""
    for module in modules:
        weight = module._parameters["weight"]
        if x is weight or x is weight.grad:
            return module._shard
    return None
