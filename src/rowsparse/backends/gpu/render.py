"""Renders a row program as a Triton kernel over tiles of rows by columns.

Every value has two dimensions and broadcasts to a tile. Offsets are 64-bit, no atomics are
used, and every sum has a fixed order. The kernel's arguments are `HEADER`, a scratch array for each
sum of a `CHUNKS` or `SEGMENTS` kernel, and for each buffer its array and index, or its number's bits.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rowsparse.backends.gpu import spelling
from rowsparse.backends.gpu.tiling import CHUNKS, ROWS, SEGMENTS, VECTOR, Tiling, splits_columns
from rowsparse.backends.rendering import Renderer
from rowsparse.dtypes import FLOATS
from rowsparse.program.program import (
    ADDRESS,
    EACH,
    GROUP_SUMS,
    OPTIONAL,
    PIECE,
    SAME,
    SCALAR,
    WITH_INDEX,
    Program,
)

HEADER = ("rows", "groups", "size", "width", "starts")


class Scope(NamedTuple):
    """A place in the kernel, with the names of the values and rows that are known there."""

    names: dict[object, str]
    row: str = ""
    live: str = ""

    def inner(self, row: str = "", live: str = "") -> "Scope":
        return Scope(dict(self.names), row or self.row, live or self.live)


def render(program: Program, tiling: Tiling) -> str:
    return _TritonRenderer(program, tiling).render()


class _TritonRenderer(Renderer):
    skips_rows = False  # the rows of a tile run together, so skipping some would gain nothing

    def __init__(self, program: Program, tiling: Tiling):
        super().__init__(program)
        self.tiling = tiling
        self.lines: list[str] = []
        self.depth = 1
        self.one_tile = tiling.width is not None or splits_columns(program)
        self.wide: list[bool] = []
        for op, _, args, attr in self.code:
            reads_row = op in ("load", "position") and self.buffers[attr].wide
            passes = op not in (*GROUP_SUMS, "row") and any(self.wide[a] for a in args)
            self.wide.append(reads_row or passes or op == "column")

    # Text

    def do(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def let(self, value: str) -> str:
        name = f"v{len(self.lines)}"
        self.do(f"{name} = {value}")
        return name

    @contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        """With `while`: Triton 3.6 cannot interpret `range` over values under NumPy 2.4."""
        counter = self.let(f"zero + {start}")
        self.do(f"while {counter} < {stop}:")
        self.depth += 1
        yield counter
        self.do(f"{counter} += {step}")
        self.depth -= 1

    # The loop nest

    def render(self) -> str:
        mode, height, columns, width, *_ = self.tiling
        self.do("zero = tl.full((), 0, tl.int64)")
        for length in ("rows", "size") if width else ("width",):
            if (
                self.tiling.aligned
            ):  # this changes nothing, but lets Triton prove that wide loads fit
                self.do(f"{length} = {length} // {VECTOR} * {VECTOR}")
        self.do("origin = tl.zeros((1, 1), tl.int64)")
        self.do("task = zero + tl.program_id(0)")
        self.do(f"down = zero + tl.arange(0, {height})[:, None]")
        self.do(f"along = zero + tl.arange(0, {columns})[None, :]")
        self.width = "width" if width is None else str(width)
        if self.one_tile and width is None:
            self.do(f"tiles = (zero + width + {columns - 1}) // {columns}")
            self.do(f"along += task % tiles * {columns}")
            self.do("task = task // tiles")
        if mode == ROWS:
            row = self.let(f"task * {height} + down")
            self._rows(Scope({}, row, self.let(f"{row} < rows")))
        else:
            self._groups()
        return "\n".join([f"def kernel({', '.join(self._arguments())}):", *self.lines, ""])

    def _arguments(self) -> Iterator[str]:
        yield from (f"{name}: tl.int64" for name in HEADER[:-1])
        yield HEADER[-1]
        yield from (f"scratch{i}" for i in self.sums if self.tiling.mode in (CHUNKS, SEGMENTS))
        for slot, buffer in enumerate(self.buffers):
            if buffer.rows == SCALAR:
                yield f"number{slot}: tl.int64"
            elif buffer.rows not in (ADDRESS, PIECE):
                yield f"array{slot}"
            if buffer.rows in WITH_INDEX:
                yield f"index{slot}"

    @contextmanager
    def _columns(self, outer: Scope) -> Iterator[Scope]:
        """Runs at least once, since narrow values exist at a width of zero too."""
        if self.one_tile:
            outer.names.setdefault("column", "along")
            yield outer
            return
        with self.loop("0", "tl.maximum(zero + width, 1)", self.tiling.columns) as first:
            scope = outer.inner()
            for key in [k for k in scope.names if isinstance(k, int) and self.wide[k]]:
                del scope.names[key]  # it belongs to the columns of an outer loop
            scope.names["column"] = self.let(f"{first} + along")
            yield scope

    def _rows(self, scope: Scope) -> None:
        self._narrow_values([i for _, i in self.row_stores], scope)
        with self._columns(scope) as inner:
            self._store([(s, i) for s, i in self.row_stores if self.buffers[s].wide], inner)
        self._store([(s, i) for s, i in self.row_stores if not self.buffers[s].wide], scope)

    def _narrow_values(self, wanted: list[int], scope: Scope) -> None:
        """Evaluate all that is narrow, with a pass over the columns for each row reduction."""
        for i in self.missing(wanted, scope.names):
            if self.code[i].op == "row":
                total = self._start(i)
                with self._columns(scope) as inner:
                    self._add(i, total, self._value(self.code[i].args[0], inner), self._mask(inner))
                scope.names[i] = self._fold(i, total, 1)
            elif not self.wide[i]:
                self._value(i, scope)

    def _groups(self) -> None:
        mode = self.tiling.mode
        top = self._bounds()
        totals = {i: self._start(i) for i in self.sums if not self.wide[i]}
        with self._columns(top) as scope:
            sums = {i: totals.get(i) or self._start(i) for i in self.sums}
            if mode == SEGMENTS:
                self._segments(scope, sums)
            else:
                with self.loop("first", "stop", self.tiling.height) as base:
                    row = self.let(f"{base} + down")
                    self._current_call(scope.inner(row, self.let(f"{row} < stop")), sums)
            for i in self.sums:
                if self.wide[i]:
                    scope.names[i] = sums[i] if mode == SEGMENTS else self._fold(i, sums[i], 0)
                elif self.one_tile:
                    scope.names[i] = self._whole(i, sums[i])
            self._finish([i for i in self.sums if self.wide[i]], scope, wide=True)
        top.names.update({i: self._whole(i, x) for i, x in totals.items() if i not in top.names})
        self._finish(list(totals), top, wide=False)

    def _bounds(self) -> Scope:
        """Sets `first` and `stop`, and returns the scope of the group's own row."""
        mode, height, *_ = self.tiling
        if mode == SEGMENTS:
            group = self.let(f"task * {height} + down")
            live = self.let(f"{group} < groups")
            self.do(f"first = tl.load(starts + {group}, mask={live}, other=0)")
            self.do(f"stop = tl.load(starts + {group} + 1, mask={live}, other=0)")
            return Scope({}, group, live)
        if any(buffer.rows == PIECE for buffer in self.buffers):
            self.do("first, stop = tl.load(starts + task), tl.load(starts + task + 1)")
        else:
            self.do("first = task * size")
            self.do("stop = tl.minimum(first + size, rows)")
        group = self.let("task + origin")
        if mode == CHUNKS:
            bounds = f"{group} * size + 1, {group} * 0, {group} * 0 + groups, {group} >= 0"
            end = self.let(f"tl.max(tl.load(starts + lower_bound(starts, {bounds})))")
            self.do(f"stop = tl.where({end} < first + size, first, stop)")
        return Scope({}, group, self.let(f"{group} >= 0"))

    def _segments(self, scope: Scope, sums: dict[int, str]) -> None:
        """A group's rows before and after its whole chunks, and then those chunks' sums."""
        chunk = self.let("(first + size - 1) // size")
        chunks = self.let(f"tl.maximum(stop // size - {chunk}, 0)")
        loose = self.let(f"stop - first - {chunks} * size")
        with self._steps(loose) as steps:
            rows = []
            for k in steps:
                skipped = f"tl.where(first + {k} < {chunk} * size, 0, {chunks} * size)"
                row, live = self.let(f"first + {k} + {skipped}"), self.let(f"{k} < {loose}")
                rows.append(scope.inner(row, live))
            for inner in rows:
                self._current_call(inner, sums)
        with self._steps(chunks) as steps:
            for k in steps:
                inner = scope.inner(self.let(f"{chunk} + {k}"), self.let(f"{k} < {chunks}"))
                for i, total in sums.items():
                    place, mask = self._scratch(i, inner)
                    partial = self.let(f"tl.load({place}, mask={mask})")
                    self._add(i, total, partial, mask if self.wide[i] else self._once(i, inner))

    @contextmanager
    def _steps(self, counts: str) -> Iterator[list[str]]:
        """Loop up to the largest of `counts`, and yield the steps of one unrolled iteration."""
        with self.loop("0", self.let(f"tl.max({counts})"), self.tiling.unroll) as first:
            yield [self.let(f"{first} + {k}") for k in range(self.tiling.unroll)]

    def _current_call(self, scope: Scope, sums: dict[int, str]) -> None:
        """One tile of rows: its stores, and its terms of the group's sums."""
        terms = {i: self.code[i].args[0] for i in sums}
        self._narrow_values([*terms.values(), *(i for _, i in self.row_stores)], scope)
        self._store(self.row_stores, scope)
        for i, total in sums.items():
            mask = self._once(i, scope) if self.code[i].op == "down" else self._mask(scope)
            self._add(i, total, self._value(terms[i], scope), mask)

    def _once(self, i: int, scope: Scope) -> str:
        """A mask under which a narrow value is added once, however many columns there are."""
        if self.one_tile and self.code[i].op == "down":
            return scope.live
        return f"{scope.live} & ({scope.names['column']} == 0)"

    def _finish(self, sums: list[int], scope: Scope, wide: bool) -> None:
        if self.tiling.mode != CHUNKS:
            self._store(
                [(s, i) for s, i in self.group_stores if self._by_column(s, i) == wide], scope
            )
        for i in sums if self.tiling.mode == CHUNKS else ():
            place, mask = self._scratch(i, scope)
            self.do(f"tl.store({place}, {scope.names[i]}, mask={mask})")

    def _by_column(self, slot: int, i: int) -> bool:
        return self.wide[i] or (self.buffers[slot].wide and self.one_tile)

    def _scratch(self, i: int, scope: Scope) -> tuple[str, str]:
        if not self.wide[i]:
            return f"scratch{i} + {scope.row}", scope.live
        return f"scratch{i} + {scope.row} * {self.width} + {scope.names['column']}", self._mask(
            scope
        )

    # Memory

    def _mask(self, scope: Scope, live: str = "") -> str:
        return f"{live or scope.live} & ({scope.names['column']} < {self.width})"

    def _place(self, slot: int, scope: Scope) -> tuple[str, str]:
        """The elements before the buffer's row, and whether it has that row."""
        key, (_, kind, wide) = (slot, scope.row), self.buffers[slot]
        if key not in scope.names:
            row, live = scope.row, scope.live
            if kind == SAME:
                row, live = "origin", "(origin == 0)"
            elif kind == PIECE:
                row = f"({row} - first)"
            elif kind != EACH:
                row = self.let(f"tl.load(index{slot} + {row}, mask={live}, other=0)")
            scope.names[key] = (
                row if kind == ADDRESS or not wide else self.let(f"{row} * {self.width}")
            )
            scope.names[key, "live"] = (
                self.let(f"{live} & ({row} >= 0)") if kind == OPTIONAL else live
            )
        return scope.names[key], scope.names[key, "live"]

    def _pointer(self, slot: int, scope: Scope) -> tuple[str, str]:
        dtype, kind, wide = self.buffers[slot]
        offset, live = self._place(slot, scope)
        base = {ADDRESS: offset, PIECE: f"tl.load(index{slot} + task)"}.get(kind, f"array{slot}")
        pointer = f"{base}.to(tl.pointer_type({spelling.in_memory(dtype)}))"
        pointer += f" + {offset}" * (kind != ADDRESS)
        if not wide:
            return pointer, live
        return f"{pointer} + {scope.names['column']}", self._mask(scope, live)

    def _store(self, stores: list[tuple[int, int]], scope: Scope) -> None:
        values = [self._value(i, scope) for _, i in stores]
        if stores and self.tiling.mode == ROWS:  # others may have yet to load what a thread stores
            self.do("tl.debug_barrier()")
        for (slot, _), value in zip(stores, values, strict=True):
            pointer, mask = self._pointer(slot, scope)
            stored = spelling.narrow(value, self.buffers[slot].dtype)
            self.do(f"tl.store({pointer}, {stored}, mask={mask})")

    # Values

    def _value(self, wanted: int, scope: Scope) -> str:
        for i in self.missing([wanted], scope.names):
            scope.names[i] = self.let(self._instruction(i, scope))
        return scope.names[wanted]

    def _instruction(self, i: int, scope: Scope) -> str:
        op, dtype, positions, attr = self.code[i]
        args = [scope.names[a] for a in positions]
        if op == "const":
            return spelling.constant(attr, dtype)
        if op == "present":
            optional = self.buffers[attr].rows == OPTIONAL
            return self._place(attr, scope)[1] if optional else "origin == 0"
        if op == "position":
            return self._place(attr, scope)[0] + (
                f" + {scope.names['column']}" if self.wide[i] else ""
            )
        if op == "load" and self.buffers[attr].rows == SCALAR:
            return spelling.view(f"(origin + number{attr})", dtype)
        if op == "load":
            pointer, mask = self._pointer(attr, scope)
            return spelling.widen(
                f"tl.load({pointer}, mask={mask}, other=0)", self.buffers[attr].dtype
            )
        if op == "cast":
            return spelling.cast(args[0], self.code[positions[0]].dtype, dtype)
        if op == "view":
            return spelling.view(args[0], dtype)
        if op == "round":
            return spelling.widen(spelling.narrow(args[0], attr), attr)
        return spelling.primitive(op, dtype, *args)

    # Reductions

    def _start(self, i: int) -> str:
        op, dtype, _, combine = self.code[i]
        lowest = -math.inf if dtype in FLOATS else np.iinfo(dtype).min
        columns = 1 if op == "down" and self.one_tile else self.tiling.columns
        shape = f"({self.tiling.height}, {columns})"
        return self.let(spelling.constant(lowest if combine == "max" else 0, dtype, shape))

    def _add(self, i: int, total: str, term: str, mask: str) -> None:
        new = spelling.primitive(self.code[i].attr, self.code[i].dtype, total, term)
        self.do(f"{total} = tl.where({mask}, {new}, {total})")

    def _fold(self, i: int, x: str, axis: int) -> str:
        adds = self.code[i].attr == "add"
        return self.let(f"tl.sum({x}, {axis}, keep_dims=True)" if adds else f"largest({x}, {axis})")

    def _whole(self, i: int, total: str) -> str:
        """A narrow sum's value for each group of the tile."""
        total = self._fold(i, total, 1)
        return total if self.tiling.mode == SEGMENTS else self._fold(i, total, 0)
