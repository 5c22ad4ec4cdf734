"""Fills one rank's rows with random values that are independent of the other ranks' rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn

from rowsparse.torch.ranks.callers import callers
from rowsparse.torch.ranks.placement import BlockPlacement

Draw: TypeAlias = Callable[..., torch.Tensor]  # fills its argument, and takes a `generator`

_BLOCK = 1 << 18  # the number of values that are drawn from one seed


def fill_in_blocks(out: torch.Tensor, rows: range, seed: int, draw: Draw) -> None:
    """Draw a table's `rows` into `out`, in seeded blocks that are the same for any rank count."""
    step = max(_BLOCK // max(math.prod(out.shape[1:]), 1), 1)
    generator = torch.Generator(out.device)
    for first in range(rows.start - rows.start % step, rows.stop, step):
        generator.manual_seed(seed + first // step * 0x9E3779B1)
        block = draw(_new_rows(out, step), generator=generator)
        start, stop = max(first, rows.start), min(first + step, rows.stop)
        out[start - rows.start : stop - rows.start] = block[start - first : stop - first]


def fill(
    out: torch.Tensor, placement: BlockPlacement, draw: Draw, generator: torch.Generator | None
) -> None:
    """Draw this rank's rows into `out`. A table of one block gets the values of one process."""
    rows = placement.rows
    if placement.height * math.prod(out.shape[1:]) <= _BLOCK:
        whole = draw(_new_rows(out, placement.height), generator=generator)
        out.copy_(whole[rows.start : rows.stop])
    else:
        device = generator.device if generator else "cpu"
        seed = torch.randint(2**31, (), generator=generator, device=device)
        fill_in_blocks(out, rows, int(seed), draw)


def _new_rows(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.empty((count, *like.shape[1:]), dtype=like.dtype, device=like.device)


def draw_of(
    name: str, args: Sequence[Any], options: Mapping[str, Any], shape: Sequence[int], height: int
) -> Draw | None:
    """Return what draws a whole table's values for a random method of a share, or else None.

    Most functions of `nn.init` cannot be overridden. They reach the share as a `normal_` or
    `uniform_` whose scale they may have derived from its `shape`, and only their frame tells that.
    """
    frames = [x for x in callers() if x.f_globals is vars(nn.init)]
    initializer = frames[-1].f_code.co_name if frames else name
    if initializer == "trunc_normal_" and name == "normal_":  # It then finds nothing to redraw.
        given = {k: frames[-1].f_locals[k] for k in ("mean", "std", "a", "b")}
        return partial(nn.init.trunc_normal_, **given)
    if initializer in ("xavier_normal_", "xavier_uniform_"):
        args = [x * math.sqrt(sum(shape) / (height + shape[1])) for x in args]
    elif initializer in ("kaiming_normal_", "kaiming_uniform_"):
        if frames[-1].f_locals["mode"].lower() == "fan_out":
            args = [x * math.sqrt(shape[0] / height) for x in args]
    # Earlier releases of PyTorch make a truncated normal from uniform values, element by element.
    elif initializer != name and (initializer, name) != ("trunc_normal_", "uniform_"):
        return None
    return lambda x, generator: getattr(x, name)(*args, **options, generator=generator)
