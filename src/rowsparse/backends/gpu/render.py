"""Renders a row program as a Triton kernel over tiles of rows by columns.

Every value has two dimensions and broadcasts to a tile. Offsets are 64-bit, no atomics are used,
and every sum has a fixed order.

All arguments are int64, and an array is passed as its address. They are `HEADER`, a scratch array
for each sum of a `CHUNKS` or `SEGMENTS` kernel, and for each buffer its array and index, or the
bits of its number. In those two kinds of kernel, `size` is the base-2 logarithm of a chunk's rows.

A batched kernel can also make several calls. `groups` is then their number, and `starts` a matrix
with a row for each, which holds `CALL_HEADER` and then the arguments for the buffers.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rowsparse.backends.gpu import spelling
from rowsparse.backends.gpu.tiling import (
    ALIGNMENT,
    CHUNKS,
    ROWS,
    SEGMENTS,
    VECTOR,
    Tiling,
    splits_columns,
)
from rowsparse.backends.rendering import Renderer
from rowsparse.dtypes import INT64, DType
from rowsparse.program.program import (
    ADDRESS,
    EACH,
    GROUP_SUMS,
    OPTIONAL,
    PER_STEP,
    PIECE,
    SAME,
    SCALAR,
    WITH_INDEX,
    Buffer,
    Program,
)

HEADER = ("rows", "groups", "size", "width", "starts")
CALL_HEADER = ("first_task", "rows")


class Scope(NamedTuple):
    """A place in the kernel, with the names of the variables that are known there.

    Attributes:
        names: The variable for an instruction's position, for "column", and for the offset and
            mask of a buffer's row.
        row: The variable that holds the numbers of the tile's rows.
        live: The variable that holds the mask of the rows that exist.
    """

    names: dict[Hashable, str]
    row: str = ""
    live: str = ""

    def inner(self, row: str = "", live: str = "") -> "Scope":
        """Return a nested scope, for other rows if given. What it learns is not known here."""
        return Scope(dict(self.names), row or self.row, live or self.live)


def operand_words(buffers: Sequence[Buffer]) -> Iterator[tuple[str, int]]:
    """Yield "number", "array" or "index" for each word of the operands, with its buffer's slot."""
    for slot, buffer in enumerate(buffers):
        if buffer.rows not in (ADDRESS, PIECE):
            yield "number" if buffer.rows == SCALAR else "array", slot
        if buffer.rows in WITH_INDEX:
            yield "index", slot


def _as_pointer(address: str, dtype: DType) -> str:
    return f"{address}.to(tl.pointer_type({spelling.in_memory(dtype)}))"


def render(program: Program, tiling: Tiling) -> str:
    """Return the Triton source for `program`, as a function called `kernel`."""
    return _TritonRenderer(program, tiling).render()


class _TritonRenderer(Renderer):
    """The state of one rendering.

    Attributes:
        one_tile: Whether a thread block has a single tile of columns, and so no loop over them.
        wide: For each instruction, whether its value varies from column to column.
    """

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
        """Append a statement at the current indentation."""
        self.lines.append("    " * self.depth + line)

    def let(self, value: str) -> str:
        """Assign the expression `value` to a new variable, and return its name."""
        name = f"v{len(self.lines)}"
        self.do(f"{name} = {value}")
        return name

    @contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        """Wrap the `with` block in a loop over `range(start, stop, step)`; yield the counter.

        It is a `while` loop, as Triton 3.6 cannot interpret `range` over values under NumPy 2.4.
        """
        counter = self.let(f"zero + {start}")
        self.do(f"while {counter} < {stop}:")
        self.depth += 1
        yield counter
        self.do(f"{counter} += {step}")
        self.depth -= 1

    # The loop nest

    def render(self) -> str:
        """Write the kernel, and return its source."""
        mode, height, columns, width, *_ = self.tiling
        self.do("zero = tl.full((), 0, tl.int64)")
        self.do("task = zero + tl.program_id(0)")
        self._take_arguments()
        if self.tiling.aligned:  # this changes nothing, but lets Triton prove that wide loads fit
            for length in ("rows", "size") if width else ("width",):
                self.do(f"{length} = {length} // {VECTOR} * {VECTOR}")
        self.do("origin = tl.zeros((1, 1), tl.int64)")
        self.do(f"down = zero + tl.arange(0, {height})[:, None]")
        self.do(f"along = zero + tl.arange(0, {columns})[None, :]")
        self.width = "width" if width is None else str(width)
        if self.one_tile and width is None:
            self.do(f"tiles = (zero + width + {columns - 1}) // {columns}")
            self.do(f"along += task % tiles * {columns}")
            self.do("task = task // tiles")
        if mode == ROWS:
            row = self.let(f"task * {height} + down")
            scope = Scope({}, row, self.let(f"{row} < rows"))
            self._rows(scope) if self.repeats is None else self._repeated_rows(scope, self.repeats)
        else:
            self._groups()
        operands = (f"{name}{slot}" for name, slot in operand_words(self.buffers))
        names = *HEADER, *(f"scratch{i}" for i in self._chunk_sums()), *operands
        signature = ", ".join(f"{name}: tl.int64" for name in names)
        return "\n".join([f"def kernel({signature}):", *self.lines, ""])

    def _chunk_sums(self) -> list[int]:
        """Return the positions of the sums that have a scratch array."""
        return self.sums if self.tiling.mode in (CHUNKS, SEGMENTS) else []

    def _take_arguments(self) -> None:
        """Turn the addresses among the arguments into pointers."""
        self.do(f"starts = {_as_pointer('(zero + starts)', INT64)}")
        if self.tiling.batched:
            self._read_call()
        for i in self._chunk_sums():
            self.do(f"scratch{i} = {_as_pointer(f'(zero + scratch{i})', self.code[i].dtype)}")
        for name, slot in operand_words(self.buffers):
            address = f"(zero + {name}{slot})"
            if name == "index":
                self.do(f"index{slot} = {_as_pointer(address, INT64)}")
            elif name == "array":
                self.do(f"array{slot} = {self._to_rows(slot, address, ALIGNMENT)}")

    def _to_rows(self, slot: int, address: str, alignment: object) -> str:
        """Spell an address in a buffer as a pointer, with the alignment if the tiling has it."""
        dtype, _, wide = self.buffers[slot]
        pointer = _as_pointer(address, dtype)
        is_aligned = wide and self.tiling.aligned_arrays
        return f"tl.multiple_of({pointer}, {alignment})" if is_aligned else pointer

    def _read_call(self) -> None:
        """If there are several calls, load the arguments of the one that this block belongs to."""
        words = list(operand_words(self.buffers))
        size = len(CALL_HEADER) + len(words)
        self.do("if groups > 0:")
        self.depth += 1
        self.do(f"call = starts + last_not_above(starts, {size}, zero + groups, task) * {size}")
        self.do("task -= tl.load(call)")
        self.do("rows = tl.load(call + 1)")
        self.do("size = rows")
        for k, (name, slot) in enumerate(words, len(CALL_HEADER)):
            self.do(f"{name}{slot} = tl.load(call + {k})")
        self.depth -= 1

    @contextmanager
    def _columns(self, outer: Scope) -> Iterator[Scope]:
        """Wrap the `with` block in a loop over the tiles of columns, and yield its scope.

        The loop runs at least once, since narrow values exist at a width of zero too.
        """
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
        """Write the body of a kernel that has no group sums."""
        self._narrow_values([i for _, i in self.row_stores], scope)
        with self._columns(scope) as inner:
            self._store([(s, i) for s, i in self.row_stores if self.buffers[s].wide], inner)
        self._store([(s, i) for s, i in self.row_stores if not self.buffers[s].wide], scope)

    def _repeated_rows(self, scope: Scope, slot: int) -> None:
        """Write the body of a kernel that runs on each row as often as the buffer `slot` says."""
        counts = self.let(f"tl.load(array{slot} + {scope.row}, mask={scope.live}, other=0)")
        most = self.let(f"tl.max({counts})")
        with self.loop("0", most, 1) as done:
            self.do(f"left = origin + {most} - 1 - {done}")
            self._rows(scope.inner(live=self.let(f"{counts} > left")))
            self.do("tl.debug_barrier()")  # Another thread may load what this one has stored.

    def _narrow_values(self, wanted: list[int], scope: Scope) -> None:
        """Evaluate all that is narrow, with a pass over the columns for each row reduction."""
        for i in self.missing(wanted, scope.names):
            if self.code[i].op == "row":
                total = self._new_accumulator(i)
                with self._columns(scope) as inner:
                    self._accumulate(
                        i, total, self._value(self.code[i].args[0], inner), self._mask(inner)
                    )
                scope.names[i] = self._fold(i, total, 1)
            elif not self.wide[i]:
                self._value(i, scope)

    def _groups(self) -> None:
        """Write the body of a kernel that has group sums."""
        mode = self.tiling.mode
        top = self._bounds()
        totals = {i: self._new_accumulator(i) for i in self.sums if not self.wide[i]}
        with self._columns(top) as scope:
            sums = {i: totals.get(i) or self._new_accumulator(i) for i in self.sums}
            if mode == SEGMENTS:
                self._segments(scope, sums)
            else:
                with self.loop("first", "stop", self.tiling.height) as base:
                    row = self.let(f"{base} + down")
                    self._group_tile(scope.inner(row, self.let(f"{row} < stop")), sums)
            for i in self.sums:
                if self.wide[i]:
                    scope.names[i] = sums[i] if mode == SEGMENTS else self._fold(i, sums[i], 0)
                elif self.one_tile:
                    scope.names[i] = self._fold_group(i, sums[i])
            self._finish([i for i in self.sums if self.wide[i]], scope, wide=True)
        top.names.update(
            {i: self._fold_group(i, x) for i, x in totals.items() if i not in top.names}
        )
        self._finish(list(totals), top, wide=False)

    def _bounds(self) -> Scope:
        """Set the kernel's `first` and `stop` rows, and return the scope of the group's own row."""
        mode, height, *_ = self.tiling
        if mode == SEGMENTS:
            group = self.let(f"task * {height} + down")
            live = self.let(f"{group} < groups")
            self.do(f"first = tl.load(starts + {group}, mask={live}, other=0)")
            self.do(f"stop = tl.load(starts + {group} + 1, mask={live}, other=0)")
            return Scope({}, group, live)
        if any(buffer.rows == PIECE for buffer in self.buffers):
            self.do("first, stop = tl.load(starts + task), tl.load(starts + task + 1)")
        elif mode == CHUNKS:
            self.do("first, stop = task << size, (task + 1) << size")
            self.do("end = tl.load(starts + last_not_above(starts, 1, zero + groups, first) + 1)")
            self.do("stop = tl.where(end < stop, first, stop)")
        else:
            self.do("first = task * size")
            self.do("stop = tl.minimum(first + size, rows)")
        group = self.let("task + origin")
        return Scope({}, group, self.let(f"{group} >= 0"))

    def _segments(self, scope: Scope, sums: dict[int, str]) -> None:
        """Add up each group's rows before and after its whole chunks, then those chunks' sums."""
        chunk = self.let("((first - 1) >> size) + 1")
        chunks = self.let(f"tl.maximum((stop >> size) - {chunk}, 0)")
        gap, skipped = self.let(f"{chunk} << size"), self.let(f"{chunks} << size")
        loose = self.let(f"stop - first - {skipped}")
        for steps in self._steps(loose):
            rows = []
            for k in steps:
                row = self.let(f"first + {k} + tl.where(first + {k} < {gap}, 0, {skipped})")
                rows.append(scope.inner(row, self.let(f"{k} < {loose}")))
            for inner in rows:
                self._group_tile(inner, sums)
        for steps in self._steps(chunks):
            for k in steps:
                inner = scope.inner(self.let(f"{chunk} + {k}"), self.let(f"{k} < {chunks}"))
                for i, total in sums.items():
                    place, mask = self._scratch(i, inner)
                    partial = self.let(f"tl.load({place}, mask={mask})")
                    self._accumulate(
                        i, total, partial, mask if self.wide[i] else self._once_mask(i, inner)
                    )

    def _steps(self, counts: str) -> Iterator[list[str]]:
        """Count up to the largest of `counts`, and yield the steps in the body of each loop.

        There is a loop for each of the tiling's `unrolls`. It leaves to the next one a remainder
        for which most of its steps would be idle.
        """
        most, done, unrolls = self.let(f"tl.max({counts})"), "0", self.tiling.unrolls
        for unroll in unrolls:
            remainder = 0 if unroll == unrolls[-1] else unroll // 2
            with self.loop(done, f"{most} - {remainder}", unroll) as done:
                yield [self.let(f"{done} + {k}") for k in range(unroll)]

    def _group_tile(self, scope: Scope, sums: dict[int, str]) -> None:
        """Make the stores of one tile of a group's rows, and add its terms to the group's sums."""
        terms = {i: self.code[i].args[0] for i in sums}
        self._narrow_values([*terms.values(), *(i for _, i in self.row_stores)], scope)
        self._store(self.row_stores, scope)
        for i, total in sums.items():
            mask = self._once_mask(i, scope) if self.code[i].op == "down" else self._mask(scope)
            self._accumulate(i, total, self._value(terms[i], scope), mask)

    def _once_mask(self, i: int, scope: Scope) -> str:
        """Return a mask under which a narrow value is added once, whatever the width."""
        if self.one_tile and self.code[i].op == "down":
            return scope.live
        return f"{scope.live} & ({scope.names['column']} == 0)"

    def _finish(self, sums: list[int], scope: Scope, wide: bool) -> None:
        """Make a group's wide or narrow stores, or in a `CHUNKS` kernel save `sums` to scratch."""
        if self.tiling.mode != CHUNKS:
            self._store(
                [(s, i) for s, i in self.group_stores if self._by_column(s, i) == wide], scope
            )
        for i in sums if self.tiling.mode == CHUNKS else ():
            place, mask = self._scratch(i, scope)
            self.do(f"tl.store({place}, {scope.names[i]}, mask={mask})")

    def _by_column(self, slot: int, i: int) -> bool:
        """Return whether the store of value `i` to `slot` belongs in the loop over columns."""
        return self.wide[i] or (self.buffers[slot].wide and self.one_tile)

    def _scratch(self, i: int, scope: Scope) -> tuple[str, str]:
        """Return the pointers and the mask for the current chunk's partial results of sum `i`."""
        if not self.wide[i]:
            return f"scratch{i} + {scope.row}", scope.live
        pointer = f"scratch{i} + {scope.row} * {self.width} + {scope.names['column']}"
        return pointer, self._mask(scope)

    # Memory

    def _mask(self, scope: Scope, live: str = "") -> str:
        """Return the mask of the tile's elements that exist, within the rows `live` if given."""
        return f"{live or scope.live} & ({scope.names['column']} < {self.width})"

    def _row_offset(self, slot: int, scope: Scope) -> tuple[str, str]:
        """Return the number of elements before the buffer's row, and whether it has that row.

        For an `ADDRESS` buffer, the row's address takes the place of the number.
        """
        key, (_, kind, wide) = (slot, scope.row), self.buffers[slot]
        if key not in scope.names:
            row, live = scope.row, scope.live
            if kind == SAME:
                row, live = "origin", "(origin == 0)"
            elif kind == PER_STEP:
                row, live = "left", "(origin == 0)"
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
        """Return the pointers to the buffer's elements in the current tile, and their mask."""
        dtype, kind, wide = self.buffers[slot]
        offset, live = self._row_offset(slot, scope)
        if kind == ADDRESS:
            pointer = self._to_rows(slot, offset, (ALIGNMENT, ALIGNMENT))
        elif kind == PIECE:
            pointer = f"{_as_pointer(f'tl.load(index{slot} + task)', dtype)} + {offset}"
        else:
            pointer = f"array{slot} + {offset}"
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
        """Return the variable for the instruction at `wanted`, evaluating it if need be."""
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
            return self._row_offset(attr, scope)[1] if optional else "origin == 0"
        if op == "position":
            return self._row_offset(attr, scope)[0] + (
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

    def _new_accumulator(self, i: int) -> str:
        """Return a new variable that holds a tile of the neutral value of reduction `i`."""
        op, dtype, _, _ = self.code[i]
        columns = 1 if op == "down" and self.one_tile else self.tiling.columns
        shape = f"({self.tiling.height}, {columns})"
        return self.let(spelling.constant(self.neutral(i), dtype, shape))

    def _accumulate(self, i: int, total: str, term: str, mask: str) -> None:
        """Combine `term` into `total`, the accumulator of reduction `i`, where `mask` is set."""
        new = spelling.primitive(self.code[i].attr, self.code[i].dtype, total, term)
        self.do(f"{total} = tl.where({mask}, {new}, {total})")

    def _fold(self, i: int, x: str, axis: int) -> str:
        """Reduce `x`, the accumulator of reduction `i`, along `axis`, which is kept."""
        adds = self.code[i].attr == "add"
        return self.let(f"tl.sum({x}, {axis}, keep_dims=True)" if adds else f"largest({x}, {axis})")

    def _fold_group(self, i: int, total: str) -> str:
        """Reduce the accumulator of a narrow sum to one value for each group of the tile."""
        total = self._fold(i, total, 1)
        return total if self.tiling.mode == SEGMENTS else self._fold(i, total, 0)
