"""Marks the parameters that hold one rank's rows of a table, for clipping and checkpoints."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rowsparse.engine.tensor_support import uncompiled
from rowsparse.torch import internals
from rowsparse.torch.table import hook
from rowsparse.torch.table.state import own_state, state_of

Group: TypeAlias = dist.ProcessGroup | None  # None stands for the default group

_GRAD: Any = torch.Tensor.grad  # the descriptor
_NO_NORM = (
    "this gradient is one rank's part of a sharded table; for the norm over all ranks, "
    "use clip_grad_norm_ or get_total_norm of rowsparse.torch"
)
_any_was_marked = False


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


class ShardGradient(torch.Tensor):
    """The sparse gradient of one rank's rows, which refuses PyTorch's norms and nothing else.

    Clipping by one of them would scale each rank's rows by another factor.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in (torch.linalg.vector_norm, torch.linalg.norm, internals.norm_of_each):
            raise NotImplementedError(_NO_NORM)
        if any(issubclass(kind, hook.Watched) for kind in types):
            return NotImplemented  # A table with pending steps has to see the call first.
        return internals.call_without_subclass_hooks(function, args, options or {})

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@uncompiled
def _marked_gradient(weight: nn.Parameter) -> torch.Tensor | None:
    """Return the gradient of a shard, from which `of` then finds that shard."""
    g = _GRAD.__get__(weight)
    if g is not None:
        vars(g)[hook.ATTRIBUTE] = state_of(weight)
        if g.is_sparse:
            g.__class__ = ShardGradient
    return g


class ShardParameter(nn.Parameter):
    """A parameter that holds one rank's rows. It marks its gradient as sharded when that is read.

    `get_total_norm` is given gradients without their parameters, and has to tell which are sharded.
    """

    @property
    def grad(self) -> torch.Tensor | None:
        # A dense gradient stays a plain tensor, so PyTorch's clipping is stopped here.
        if (
            not torch.compiler.is_dynamo_compiling()
            and internals.is_norm_clipping(sys._getframe(1))
            and _GRAD.__get__(self) is not None
        ):
            raise NotImplementedError(_NO_NORM)
        return _marked_gradient(self)

    @grad.setter
    def grad(self, g: torch.Tensor | None) -> None:
        _GRAD.__set__(self, g)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def detach(self) -> torch.Tensor:
        return hook.detach_for(sys._getframe(1), self)


def mark(weight: nn.Parameter, shard: Shard) -> None:
    """Record that `weight` holds this rank's rows of a table that is split as `shard` says."""
    global _any_was_marked
    _any_was_marked, own_state(weight).shard = True, shard
    if type(weight) is nn.Parameter:
        weight.__class__ = ShardParameter


def in_use() -> bool:
    """Return whether this process trains sharded tables, and so saves distributed checkpoints."""
    return _any_was_marked and dist.is_initialized()


def of(x: torch.Tensor) -> Shard | None:
    """Return the shard whose weight or weight's gradient is `x`, or None if there is none."""
    state = state_of(x)
    return state.shard if state and isinstance(state.shard, Shard) else None
