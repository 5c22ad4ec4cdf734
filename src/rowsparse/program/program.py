"""A row program in the hashable form that backends compile."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from rowsparse.dtypes import DType, sum_type
from rowsparse.program.expr import Expr, in_order
from rowsparse.program.primitives import find_primitive

# The access modes, which say what row of a buffer is read or written at iteration `i` of the loop
# over rows. A group is a range of iterations that a reduction combines, and for a store at its end,
# `i` is the group's number. The last four modes take an int64 index, passed as `(array, index)`.
SCALAR = "scalar"  # no array: a Python number
SAME = "same"  # row 0
EACH = "each"  # row i
PER_STEP = "per step"  # in a program that repeats, row k when k repetitions are still to come
INDEXED = "indexed"  # row index[i]
OPTIONAL = "optional"  # row index[i], or zeros where that is negative
ADDRESS = "address"  # the row at byte address index[i]; there is no array
PIECE = "piece"  # the rows of group g lie together from byte address index[g]; there is no array
WITH_INDEX = (INDEXED, OPTIONAL, ADDRESS, PIECE)
# Row i is the sum of segment i of some other rows, rounded to the buffer's type. It is only read,
# and only on the CPU; `backends/cpu/records.py` describes the operand.
SUMMED = "summed"

GROUP_SUMS = ("column", "total", "down")  # the reductions that are known only at a group's end
REDUCTIONS = ("row", *GROUP_SUMS)


class Buffer(NamedTuple):
    """A description of how a program reads or writes one of its operands.

    Attributes:
        dtype: The element type in memory.
        rows: The access mode, such as `EACH` or `INDEXED`, which picks the row for each iteration.
        wide: Whether a row has a value for each column, as opposed to a single value.
    """

    dtype: DType
    rows: str = EACH
    wide: bool = True


class Instruction(NamedTuple):
    """A flattened `Expr`, whose arguments are the positions of earlier instructions."""

    op: str
    dtype: DType
    args: tuple[int, ...]
    attr: Any


@dataclass(frozen=True, eq=False)
class Program:
    """Arithmetic on one row, with the buffers that it loads and the values that it stores.

    Programs compare by identity, which is quick; `key` is what two equal ones share. Within a
    row, every load comes before any store to the same place, so a buffer can be updated in place.

    A program without group sums may *repeat*: it then runs several times on each row, as often as
    the narrow int64 buffer in the slot `repeats` says for that row.
    """

    buffers: tuple[Buffer, ...]
    code: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # (slot, position of the value)
    runtime_constants: tuple[float, ...]  # the last buffers' operands; the backend appends them
    repeats: int | None = None
    may_flush_subnormals: bool = False  # whether a CPU may treat subnormals as zero, for speed

    @property
    def key(self) -> Hashable:
        """The program's structure as a cache key, without the values of its runtime constants."""
        return self.buffers, self.code, self.stores, self.repeats, self.may_flush_subnormals

    def with_buffers(self, buffers: Sequence[Buffer]) -> Program:
        """Return the same arithmetic with `buffers` in place of the first buffers."""
        return replace(self, buffers=(*buffers, *self.buffers[len(buffers) :]))

    @cached_property
    def group_sums(self) -> list[int]:
        """The positions of the reductions whose result is known only at a group's end."""
        return [i for i, step in enumerate(self.code) if step.op in GROUP_SUMS]

    @cached_property
    def ignores_rows(self) -> bool:
        """Whether a loop over `n` rows of width `w` may run as `n * w` rows of width 1."""
        totals = {slot for slot, i in self.stores if self.code[i].op == "total"}
        return all(step.op not in ("row", "column", "down") for step in self.code) and all(
            buffer.rows == EACH if buffer.wide else buffer.rows in (SAME, SCALAR) or slot in totals
            for slot, buffer in enumerate(self.buffers)
        )


def build(buffers: Sequence[Buffer], stores: Mapping[int, Expr]) -> Program:
    """Flatten expressions into a program, sharing common subexpressions.

    `stores` maps the slot of each buffer that is written to its value. Primitives that have an
    expansion are replaced by it, and each runtime constant gets a scalar buffer after `buffers`.
    """
    buffers = list(buffers)
    values = {slot: x.cast(buffers[slot].dtype) for slot, x in stores.items()}
    runtime_constants: list[float] = []
    code: dict[Instruction, int] = {}
    position: dict[Expr, int] = {}

    def intern(instruction: Instruction) -> int:
        return code.setdefault(instruction, len(code))

    def emit(roots: Iterable[Expr]) -> None:
        for x in in_order(roots):
            if x in position:
                continue
            if x.args and x.op not in REDUCTIONS and (expansion := find_primitive(x.op).expansion):
                expanded = expansion(*x.args)
                emit([expanded])
                position[x] = position[expanded]
            elif x.op == "runtime_constant":
                loaded = intern(Instruction("load", sum_type(x.dtype), (), len(buffers)))
                buffers.append(Buffer(sum_type(x.dtype), SCALAR, wide=False))
                runtime_constants.append(x.attr)
                position[x] = intern(Instruction("cast", x.dtype, (loaded,), None))
            else:
                args = tuple(position[arg] for arg in x.args)
                position[x] = intern(Instruction(x.op, x.dtype, args, x.attr))

    emit(values.values())
    placed = tuple((slot, position[x]) for slot, x in values.items())
    return Program(tuple(buffers), tuple(code), placed, tuple(runtime_constants))
