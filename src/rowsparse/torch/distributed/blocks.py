"""The placement that gives each rank a block of a table's rows, and fetches the others' rows."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rowsparse.backends import backend
from rowsparse.backends.dense import DenseArray
from rowsparse.torch import internals
from rowsparse.torch.collectives import collective
from rowsparse.torch.distributed.exchange import all_to_all_rows
from rowsparse.torch.distributed.identity import TableIdentity
from rowsparse.torch.distributed.parallel import DistributedDataParallel
from rowsparse.torch.distributed.routing import Route, announce, send_rows
from rowsparse.torch.lookup import group as lookup
from rowsparse.torch.lookup.description import ROWS, Table, describe
from rowsparse.torch.shards import Group
from rowsparse.torch.views import tensor_of


class BlockPlacement:
    """Splits a table into blocks of consecutive rows, one for each rank of `group`.

    As in a `DTensor`, the blocks have equal size, except that the last may be shorter or empty.

    Attributes:
        height: The number of rows in the whole table.
        group: The ranks.
        lookup_group: A group of the same ranks that is used only for lookups, if there is one.
    """

    def __init__(self, height: int, width: int, group: Group):
        self.height, self.group = height, group
        self.lookup_group: Group = None
        self._identity = TableIdentity((height, width))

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

    def local_row(self, row: int | None) -> int | None:
        """Return the position of a row in this rank's block, or None if it is not there."""
        if row is None or (row := row + self.height * (row < 0)) not in self.rows:
            return None
        return row - self.rows.start

    def sum(self, values: list[float], device: torch.device) -> list[float]:
        """Return the sum of each value over the ranks. This is a collective."""
        total = torch.tensor(values, dtype=torch.float64, device=device)
        collective(dist.all_reduce, total, dist.ReduceOp.SUM, self.group)
        return total.tolist()

    def check_wrapper(self) -> None:
        """Raise if the lookup is inside PyTorch's own `DistributedDataParallel`."""
        wrapper = internals.running_ddp()
        if wrapper is not None and not isinstance(wrapper, DistributedDataParallel):
            raise TypeError(
                "PyTorch's DistributedDataParallel overwrites every shard with rank 0's; "
                "use the one in rowsparse.torch.distributed"
            )

    def announce_failure(self, device: torch.device) -> None:
        """Take the place of `fetch` on a rank that was given bad input, so that all raise."""
        announce(None, self.lookup_group or self.group, device)

    def fetch(
        self, table: Table, weight: torch.Tensor, ids: DenseArray
    ) -> tuple[torch.Tensor, DenseArray]:
        """Get the distinct rows `ids` from their ranks. This is a collective.

        Returns the rows, through which gradients flow back, and each id's position among them.
        """
        group = self.lookup_group or self.group
        size, me = dist.get_world_size(group), dist.get_rank(group)
        distinct, places = _unique_inverse(ids, self.height)
        starts = torch.tensor([self.start(k) for k in range(size + 1)], device=weight.device)
        bounds = torch.searchsorted(tensor_of(distinct), starts).tolist()
        wanted = [b - a for a, b in pairwise(bounds)]
        trains = weight.requires_grad and torch.is_grad_enabled()
        subject = f"a {weight.dtype} table of {self.height} x {weight.shape[1]}, gradient {trains}"
        everyone = announce(subject, group, weight.device, [*wanted, *self._identity.fingerprint()])
        number = self._identity.agree([row[size:] for row in everyone], self.group)
        asked = [row[me] for row in everyone]
        own_ids = tensor_of(all_to_all_rows(distinct, wanted, asked, group) - self.start(me))
        block = Table(None, self.local_row(table.padding_idx), table.max_norm, table.norm_type)
        (own_rows,), _ = lookup.run(describe(ROWS, [block]), (), [weight], (own_ids, None, None))
        return send_rows(own_rows, Route(asked, wanted, group, number)), places


def _unique_inverse(ids: DenseArray, height: int) -> tuple[DenseArray, DenseArray]:
    """Return the distinct ids in order, and the position of each id among them."""
    rows, starts, order = backend().sort_into_segments(ids, height)
    places = backend().empty(ids.shape, ids.dtype)
    places[order] = backend().segment_ids(starts, len(ids))
    return rows, places
