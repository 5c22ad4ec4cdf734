"""Renders a row program as an LLVM function with explicit vectors.

The kernel is the loop nest `task > group > row > columns`. Each nesting depth of row reductions
adds a pass over the row, which is in cache by then. When rows have width 1 and lie together, the
vectors run across the rows instead.

Its argument is a block of 64-bit words: `HEADER`, and a word per buffer followed by a word for its
index if it has one. The tasks get equal shares of the work.

The row of a `SUMMED` buffer is added up on the stack before the program reads it, so a segment sum
can feed any program without passing through memory.
"""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from rowsparse.backends.cpu import native, records
from rowsparse.backends.cpu.assembler import Assembler, Value, Word, constant, type_name
from rowsparse.backends.cpu.batch import BLOCK_HEADER
from rowsparse.backends.cpu.memory import CACHE_LINE
from rowsparse.backends.rendering import Renderer
from rowsparse.dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, compute_type
from rowsparse.program.program import (
    ADDRESS,
    EACH,
    GROUP_SUMS,
    INDEXED,
    OPTIONAL,
    PER_STEP,
    PIECE,
    REDUCTIONS,
    SAME,
    SCALAR,
    SUMMED,
    WITH_INDEX,
    Buffer,
    Program,
)

HEADER = (*BLOCK_HEADER, "tasks", "rows", "width", "group_size", "groups", "starts", "scratch")
LANES = 16  # a cache line of float32; LLVM splits vectors that are wider than the registers

_UNROLL = 8  # vectors per row up to which the column loop is written out
_STACK_COLUMNS = 512  # Shorter rows of scratch would share cache lines between threads.
# How far ahead scattered rows are prefetched. Rows that are only read pass sooner; at the shorter
# distance, a sum over bags of width 64 takes a fifth longer.
_READ_ROWS_AHEAD, _UPDATED_ROWS_AHEAD = 96, 32
_BLOCK_COLUMNS, _BLOCK_ROWS_AHEAD = 128, 16  # for sums of rows that are too long for the registers
_TERMS_AHEAD = 16  # that distance for the rows that a `SUMMED` buffer adds up
_LINES_AHEAD = 8  # cache lines that are prefetched of each; the hardware follows on from there
_STREAM_AHEAD = 4096  # how many bytes ahead consecutive rows are prefetched

# How a value varies: not at all, from row to row, or from one vector lane to the next.
_UNIFORM, _NARROW, _WIDE = range(3)


class Scope(NamedTuple):
    """A place in the loop nest, with the values that are known there, by their positions."""

    values: dict[int, Value]
    rows: dict[int, str]  # pointers to the current row of each buffer
    column: str = "0"
    lanes: int = 1
    mask: Value | None = None


def lanes_for(width: int | None) -> int:
    """Return the length of a row's vectors. Half vectors are used if they leave no masked tail."""
    if width is None:
        return LANES
    is_halved = width % LANES == LANES // 2 and width < _UNROLL * LANES // 2
    return LANES // 2 if is_halved else min(LANES, 1 << max(width - 1, 0).bit_length())


def render(program: Program, width: int | None, ragged: bool, streams: tuple[int, ...]) -> str:
    """Return the LLVM IR for `program`, as a function called `kernel`.

    A `width` of None is read at run time. With `ragged`, the groups are given by their `starts` and
    not by a size. The buffers in `streams` are written past the cache, and their vectors must be
    aligned. A program that has a `SUMMED` buffer needs a `width`.
    """
    return _LLVMRenderer(program, width, ragged, streams).render()


def _gathered_slots(program: Program) -> set[int]:
    """Return the buffer to read by vector gathers, if a program of width 1 gains by that.

    It does if it reads one buffer through an index and others in order, as a CSR matrix times a
    vector does. Segments that are read through an index alone tend to be too short.
    """
    buffers = program.buffers
    indexed = {k for k, buffer in enumerate(buffers) if buffer.rows not in (EACH, SCALAR)}
    loaded = {step.attr for step in program.code if step.op == "load"}
    is_suited = (
        len(indexed) == 1
        and all(buffers[k].rows == INDEXED and buffers[k].dtype.itemsize >= 4 for k in indexed)
        and any(buffers[k].rows == EACH for k in loaded)
        and indexed.isdisjoint(dict(program.stores))
        and all(step.op != "position" for step in program.code)
    )
    return indexed if is_suited and "+avx512f" in native.host()[2] else set()


def _keeps_columns_apart(program: Program) -> bool:
    """Return whether a program computes each column from that column alone, and updates none."""
    loaded = {step.attr for step in program.code if step.op == "load"}
    return (
        all(buffer.rows in (EACH, INDEXED, OPTIONAL, SCALAR) for buffer in program.buffers)
        and all(step.op not in ("row", "position") for step in program.code)
        and loaded.isdisjoint(dict(program.stores))
        and program.repeats is None
    )


class _LLVMRenderer(Renderer):
    """The state of one rendering. With `across_rows`, a vector's lanes are rows of width 1."""

    skips_rows = True

    def __init__(self, program: Program, width: int | None, ragged: bool, streams: tuple[int, ...]):
        super().__init__(program)
        self.asm = Assembler()
        self.stores, self.flushes = program.stores, program.may_flush_subnormals
        self.width, self.ragged, self.streams = width, ragged, streams
        self.across_rows = width == 1 and not any(
            buffer.rows in (INDEXED, OPTIONAL, ADDRESS, SUMMED) for buffer in self.buffers
        )
        self.lanes = lanes_for(width)
        if self.across_rows:
            self.lanes = 2 * LANES  # two chains of additions hide each other's latency
        self.gathered = _gathered_slots(program) if width == 1 and ragged else set()
        if self.gathered:
            self.across_rows, self.lanes = True, LANES // 2
        self.has_columns_apart = not self.row_stores and _keeps_columns_apart(program)
        self.variation: list[int] = []
        for step in program.code:
            self.variation.append(self._variation(step.op, step.args, step.attr))
        self.uniform = [i for i, how in enumerate(self.variation) if how == _UNIFORM]
        self.index: dict[int, str] = {}  # by slot, the pointer to the index array
        self.base: dict[int, str] = {}  # by slot, the pointer to the array
        self.accumulator: dict[int, str] = {}  # by position, the pointer to a reduction's state
        self.terms: dict[int, list[str]] = {}  # by slot, the words of a `SUMMED` buffer's operand
        self.found: dict[int, str] = {}  # by slot, whether an `OPTIONAL` buffer has the row

    def _variation(self, op: str, args: tuple[int, ...], slot: int) -> int:
        """Return whether an instruction's value is `_UNIFORM`, `_NARROW` or `_WIDE`."""
        if op in ("load", "present", "position"):
            buffer = self.buffers[slot]
            if op == "present":
                return _NARROW if buffer.rows == OPTIONAL else _UNIFORM
            if buffer.rows in (SAME, SCALAR, PER_STEP) and (self.width == 1 or not buffer.wide):
                return _UNIFORM
            return _WIDE if buffer.wide or self.across_rows else _NARROW
        if op in GROUP_SUMS or (op == "row" and not self.across_rows):
            return _WIDE if op == "column" and not self.across_rows else _NARROW
        return max((self.variation[a] for a in args), default=_UNIFORM)

    # The loop nest

    def render(self) -> str:
        """Write the kernel, which claims tasks until none is left, and return its text."""
        asm = self.asm
        self.header = {name: self._word("%block", k) for k, name in enumerate(HEADER)}
        if self.width is not None:
            self.header["width"] = str(self.width)
        top = Scope({}, {})
        self._read_operands(top)
        if self.repeats is None:
            self._evaluate(self.uniform, top)
        with asm.flushing_subnormals(self.flushes), asm.forever() as label:
            task = asm.let("atomicrmw add ptr %block, i64 1 monotonic")
            asm.leave_unless(label, asm.let(f"icmp slt i64 {task}, {self.header['tasks']}"))
            self._place_accumulators(task)
            bounds = [self._first_group(k) for k in (task, asm.let(f"add i64 {task}, 1"))]
            with asm.loop(bounds[0], bounds[1]) as group:
                if self.width is None and self.ragged and self.has_columns_apart:
                    self._group_by_blocks(task, group, top)
                else:
                    self._group(group, top)
        if self.streams:
            asm.do("fence seq_cst")
        return asm.finish()

    def _word(self, pointer: str, k: Word) -> str:
        """Load word `k` of the int64 array at `pointer`."""
        return self.asm.let(f"load i64, ptr {self.asm.offset(pointer, k, 8)}")

    def _pointer(self, word: str) -> str:
        return self.asm.let(f"inttoptr i64 {word} to ptr")

    def _range(self, starts: str, k: str) -> tuple[str, str]:
        """Load the start and the stop of segment `k`."""
        return self._word(starts, k), self._word(starts, self.asm.let(f"add i64 {k}, 1"))

    def _first_group(self, task: str) -> str:
        """Return the first group of `task`. Ragged groups are shared out by rows plus groups."""
        asm, groups = self.asm, self.header["groups"]

        def share_of(total: str) -> str:
            return asm.let(
                f"udiv i64 {asm.let(f'mul i64 {total}, {task}')}, {self.header['tasks']}"
            )

        if not self.ragged:
            return share_of(groups)
        starts = self._pointer(self.header["starts"])

        def work_before(group: str) -> str:
            return asm.let(f"add i64 {self._word(starts, group)}, {group}")

        return asm.lower_bound(groups, work_before, share_of(work_before(groups)))

    def _read_operands(self, top: Scope) -> None:
        """Read the buffers' words from the block."""
        k = len(HEADER)
        for slot, buffer in enumerate(self.buffers):
            if buffer.rows == SCALAR:
                top.rows[slot] = self.asm.offset("%block", k, 8)
            elif buffer.rows == SAME:
                top.rows[slot] = self._pointer(self._word("%block", k))
            else:
                self.base[slot] = self._pointer(self._word("%block", k))
            if buffer.rows == SUMMED:
                fields = range(len(records.Terms._fields))
                self.terms[slot] = [self._word(self.base[slot], field) for field in fields]
            if buffer.rows in WITH_INDEX:
                k += 1
                self.index[slot] = self._pointer(self._word("%block", k))
            k += 1

    def _place_accumulators(self, task: str) -> None:
        """Give each group sum its memory: on the stack, or in scratch if it may be large."""
        asm = self.asm
        columns = [i for i in self.sums if self.variation[i] == _WIDE]
        for i in self.sums:
            if i not in columns:
                self.accumulator[i] = asm.variable(type_name(self.code[i].dtype, self.lanes))
            elif self.width is not None:
                self.accumulator[i] = asm.variable(f"[{self.width + self.lanes} x i64]")
            else:
                row = asm.let(
                    f"add i64 {asm.let(f'mul i64 {task}, {len(columns)}')}, {columns.index(i)}"
                )
                padded = asm.let(f"add i64 {self.header['width']}, {LANES}")
                start = asm.let(f"mul i64 {row}, {padded}")
                scratch = asm.offset(self._pointer(self.header["scratch"]), start, 8)
                fits = asm.let(f"icmp sle i64 {padded}, {_STACK_COLUMNS}")
                stack = asm.variable(f"[{_STACK_COLUMNS} x i64]")
                self.accumulator[i] = asm.let(f"select i1 {fits}, ptr {stack}, ptr {scratch}")

    def _group(self, group: str, top: Scope, ahead: int = _READ_ROWS_AHEAD) -> None:
        """Write the code for one group: its rows, and then the stores that need its sums."""
        asm, header = self.asm, self.header
        if self.ragged:
            first, stop = self._range(self._pointer(header["starts"]), group)
        else:
            first = asm.let(f"mul i64 {group}, {header['group_size']}")
            stop = asm.smaller(asm.let(f"add i64 {first}, {header['group_size']}"), header["rows"])
        for i in self.sums:
            if self.variation[i] == _WIDE:
                self._columns(top, lambda scope, i=i: self._clear(i, scope.column))  # type: ignore[misc]
            else:
                self._clear(i, "0")
        slots = [slot for slot in self.base if slot not in dict(self.group_stores)]
        if self.across_rows:
            scope = self._enter(top, slots, first, group)
            self._pass(scope, self.row_stores, self.sums, asm.let(f"sub i64 {stop}, {first}"))
        elif self.repeats is not None:
            self._repeated_rows(top, slots, first, stop, self.base[self.repeats])
        elif self._gains_by_blocks():
            self._blocks_of_rows(top, slots, first, stop)
        else:
            updates = any(self.buffers[slot].rows != EACH for slot, _ in self.row_stores)
            with asm.loop(first, stop) as row:
                self._prefetch(slots, row, _UPDATED_ROWS_AHEAD if updates else ahead)
                self._row(self._enter(top, slots, row, group), self.row_stores, self.sums)
        if self.group_stores:
            scope = self._enter(top, dict(self.group_stores), group, group)
            for i in self.sums:
                if self.variation[i] != _WIDE:
                    scope.values[i] = self._fold(i)
            self._row(scope, self.group_stores, [])

    def _group_by_blocks(self, task: str, group: str, top: Scope) -> None:
        """Write `_group` so that it sums long rows a block of columns at a time, in registers."""
        asm, width = self.asm, self.header["width"]
        with asm.when(asm.let(f"icmp slt i64 {width}, {2 * _BLOCK_COLUMNS}")):
            self._group(group, top)
        bases, self.width = self.base, _BLOCK_COLUMNS
        self._place_accumulators(task)
        is_long = asm.let(f"icmp sge i64 {width}, {2 * _BLOCK_COLUMNS}")
        with asm.when(is_long), asm.loop(0, width, _BLOCK_COLUMNS) as column:
            # The last block overlaps the one before it, so that it is whole.
            column = asm.smaller(column, asm.let(f"sub i64 {width}, {_BLOCK_COLUMNS}"))
            self.base = {
                k: asm.offset(base, column, self.buffers[k].dtype.itemsize * self.buffers[k].wide)
                for k, base in bases.items()
            }
            self._group(group, top, _BLOCK_ROWS_AHEAD)

    def _repeated_rows(
        self, top: Scope, slots: list[int], first: str, stop: str, counts: str
    ) -> None:
        """Write the code for one group of a repeating program, with the loop over rows innermost.

        Each repetition on a row depends on the previous one. Going through all the rows before the
        next repetition lets the processor overlap their latencies.
        """
        asm, longest = self.asm, self.asm.variable("i64")
        per_step = [slot for slot in slots if self.buffers[slot].rows == PER_STEP]
        slots = [slot for slot in slots if slot not in per_step]
        asm.store(longest, INT64, constant(0, INT64))
        with asm.loop(first, stop) as row:
            self._prefetch(slots, row, self.header["group_size"])
            count = Value(self._word(counts, row), INT64)
            asm.store(longest, INT64, asm.apply("max", asm.load(longest, INT64, 1), count))
        most = asm.load(longest, INT64, 1).text
        with asm.loop(1, asm.let(f"add i64 {most}, 1")) as done:
            left, step = asm.let(f"sub i64 {most}, {done}"), Scope({}, dict(top.rows))
            step.rows.update({slot: asm.offset(self.base[slot], left, 8) for slot in per_step})
            self._evaluate(self.uniform, step)
            with asm.loop(first, stop) as row:
                due = asm.let(f"icmp sgt i64 {self._word(counts, row)}, {left}")
                with asm.when(due):
                    self._row(self._enter(step, slots, row, ""), self.row_stores, [])

    def _gains_by_blocks(self) -> bool:
        """Return whether rows are short and in order, and one reduction waits for another."""
        depth: list[int] = []
        for step in self.code:
            depth.append(max((depth[a] for a in step.args), default=0) + (step.op == "row"))
        return (
            self.width is not None
            and max(depth, default=0) > 1
            and all(buffer.rows in (EACH, SAME, SCALAR) for buffer in self.buffers)
        )

    def _blocks_of_rows(self, top: Scope, slots: list[int], first: str, stop: str) -> None:
        """Write the code for one group, taking `LANES` rows at a time through each pass.

        The passes over one row wait for each other, but those over different rows overlap. Between
        passes, whatever follows from the rows' reductions alone is computed as a vector.
        """
        asm, kept = self.asm, dict[int, str]()  # by position, a value for each row of the block
        wanted = [i for _, i in self.row_stores] + [self.code[i].args[0] for i in self.sums]

        def place(i: int, lane: str) -> str:
            return asm.offset(kept[i], lane, self.code[i].dtype.itemsize)

        def loaded(lane: str, lanes: int) -> dict[int, Value]:
            return {i: asm.load(place(i, lane), self.code[i].dtype, lanes) for i in kept}

        def keep(i: int, value: Value) -> None:
            kept[i] = asm.variable(f"[{LANES} x i64]")
            asm.store(kept[i], value.dtype, value)

        with asm.loop(first, stop, LANES) as block:
            count = asm.smaller(asm.let(f"sub i64 {stop}, {block}"), LANES)

            def enter(lane: str) -> Scope:
                scope = self._enter(top, slots, asm.let(f"add i64 {block}, {lane}"), "")
                return scope._replace(values=scope.values | loaded(lane, 1))

            while ready := self._ready_reductions(wanted, kept):
                for i in ready:
                    keep(i, constant(0, self.code[i].dtype, LANES))
                with asm.loop(0, count, is_short=True) as lane:
                    self._reduce_row(ready, scope := enter(lane))
                    for i in ready:
                        asm.store(place(i, lane), self.code[i].dtype, scope.values[i])
                vectors = Scope(top.values | loaded("0", LANES), {}, lanes=LANES)
                for i in self.missing(wanted, vectors.values):
                    op, _, args, _ = self.code[i]
                    if args and op not in REDUCTIONS and all(a in vectors.values for a in args):
                        vectors.values[i] = self._instruction(i, vectors)
                        keep(i, vectors.values[i])
            with asm.loop(0, count, is_short=True) as lane:
                self._row(enter(lane), self.row_stores, self.sums)

    def _ready_reductions(self, wanted: list[int], known: Container[int]) -> list[int]:
        """Return the row reductions that `wanted` still needs, and that wait for no other."""
        pending = [i for i in self.missing(wanted, known) if self.code[i].op == "row"]
        return [
            i for i in pending if set(self.missing(self.code[i].args, known)).isdisjoint(pending)
        ]

    def _reduce_row(self, ready: list[int], scope: Scope) -> None:
        """Add the values of the row reductions `ready` to `scope`, in one pass for each guard."""
        for i in ready:
            self.accumulator[i] = self.asm.variable(type_name(self.code[i].dtype, self.lanes))
            self._clear(i, "0")
        for guard in dict.fromkeys(self.code[i].args[1:] for i in ready):
            self._evaluate(guard, scope)
            with self.asm.when(scope.values[guard[0]].text if guard else "true"):
                inside = scope._replace(values=dict(scope.values))
                self._pass(inside, [], [i for i in ready if self.code[i].args[1:] == guard])
        scope.values.update({i: self._fold(i) for i in ready})

    def _row(self, scope: Scope, stores: list[tuple[int, int]], sums: list[int]) -> None:
        """Evaluate and store one row: row reductions first, then one pass for everything wide."""
        wanted = [i for _, i in stores] + [self.code[i].args[0] for i in sums]
        while ready := self._ready_reductions(wanted, scope.values):
            self._reduce_row(ready, scope)
        wide = [(s, i) for s, i in stores if self.buffers[s].wide and not self.across_rows]
        narrow = [store for store in stores if store not in wide]
        down = [i for i in sums if self.code[i].op == "down"]
        self._evaluate([i for _, i in narrow] + [self.code[i].args[0] for i in down], scope)
        if wide or sums != down:
            self._pass(scope, wide, [i for i in sums if i not in down])
        for i in down:
            self._accumulate(i, scope)
        for slot, i in narrow:
            self.asm.store(scope.rows[slot], self.buffers[slot].dtype, scope.values[i])

    def _pass(
        self, row: Scope, stores: list[tuple[int, int]], sums: list[int], length: str | None = None
    ) -> None:
        """Write one loop over the columns that makes `stores` and accumulates `sums`."""
        wanted = [i for _, i in stores] + [self.code[i].args[0] for i in sums]
        self._evaluate(
            (i for i in self.missing(wanted, row.values) if self.variation[i] != _WIDE), row
        )

        def body(scope: Scope) -> None:
            self._evaluate(wanted, scope)
            for slot, i in stores:
                value = self.asm.splat(scope.values[i], scope.lanes)
                place, dtype = self._element(slot, scope), self.buffers[slot].dtype
                if slot in self.streams and not scope.mask:
                    self.asm.stream(place, dtype, value)
                else:
                    self.asm.store(place, dtype, value, scope.mask)
            for i in sums:
                self._accumulate(i, scope)

        self._columns(row, body, length)

    def _columns(
        self, row: Scope, body: Callable[[Scope], None], length: str | None = None
    ) -> None:
        """Write `body` for each vector of a row, or of `length` elements, with a masked tail."""
        asm, lanes = self.asm, self.lanes

        def vector_at(column: Word, left: Word | None = None) -> None:
            mask = None
            if left is not None:
                count = asm.splat(asm.cast(Value(str(left), INT64), INT32), lanes)
                mask = asm.apply("lt", self._lane_numbers(), count)
            body(Scope(dict(row.values), row.rows, str(column), lanes, mask))

        if length is None and self.width is not None:
            whole = self.width - self.width % lanes
            if whole <= _UNROLL * lanes:
                for column in range(0, whole, lanes):
                    vector_at(column)
            else:
                with asm.loop(0, whole, lanes) as counter:
                    vector_at(counter)
            if whole < self.width:
                vector_at(whole, self.width - whole)
            return
        length = length or self.header["width"]
        end = asm.let(f"and i64 {length}, {-lanes}")
        with asm.loop(0, end, lanes) as counter:
            vector_at(counter)
        with asm.when(asm.let(f"icmp slt i64 {end}, {length}")):
            vector_at(end, asm.let(f"sub i64 {length}, {end}"))

    def _lane_numbers(self) -> Value:
        return Value(f"<{', '.join(f'i32 {k}' for k in range(self.lanes))}>", INT32, self.lanes)

    # Addresses

    def _row_pointer(self, slot: int, row: str, group: str = "") -> tuple[str, str]:
        """Return the pointer to the buffer's row at step `row` of the loop, and its number."""
        buffer = self.buffers[slot]
        if buffer.rows != EACH:
            row = self._word(self.index[slot], group if buffer.rows == PIECE else row)
        if buffer.rows in (ADDRESS, PIECE):
            return self._pointer(row), row
        start = self.asm.let(f"mul i64 {row}, {self.header['width']}") if buffer.wide else row
        return self.asm.offset(self.base[slot], start, buffer.dtype.itemsize), row

    def _enter(self, top: Scope, slots: Iterable[int], row: str, group: str) -> Scope:
        """Return a new scope in which the buffers in `slots` point to their rows at step `row`."""
        scope = Scope(dict(top.values), dict(top.rows))
        for slot in slots:
            if self.buffers[slot].rows == SUMMED:
                scope.rows[slot] = self._summed_row(slot, row)
                continue
            if slot in self.gathered:
                scope.rows[slot] = self.asm.offset(self.index[slot], row, 8)
                continue
            scope.rows[slot], number = self._row_pointer(slot, row, group)
            if self.buffers[slot].rows == OPTIONAL:
                self.found[slot] = self.asm.let(f"icmp sge i64 {number}, 0")
        return scope

    def _summed_row(self, slot: int, segment: str) -> str:
        """Add up one segment of a `SUMMED` buffer, and return the pointer to the rounded sum."""
        assert self.width is not None
        asm, dtype, top = self.asm, self.buffers[slot].dtype, Scope({}, {})
        words = records.Terms(*self.terms[slot])
        source, labels, scales, starts = map(
            self._pointer, (words.source, words.labels, words.scales, words.starts)
        )
        total, out = (asm.variable(f"[{self.width + self.lanes} x i64]") for _ in range(2))
        first, stop = self._range(starts, segment)
        last = asm.let(f"sub i64 {words.end}, 1")

        def term_at(k: str) -> str:
            return asm.offset(source, asm.let(f"mul i64 {self._word(labels, k)}, {words.unit}"), 1)

        def each_vector(body: Callable[[Scope, str, str], None]) -> None:
            def at(scope: Scope) -> None:
                column = scope.column
                body(scope, asm.offset(total, column, 8), asm.offset(out, column, dtype.itemsize))

            self._columns(top, at)

        def load_term(term: str, scope: Scope) -> Value:
            place = asm.offset(term, scope.column, dtype.itemsize)
            return asm.load(place, dtype, scope.lanes, scope.mask)

        def begin_term(k: str) -> str:
            ahead = asm.smaller(asm.let(f"add i64 {k}, {_TERMS_AHEAD}"), last)
            self._prefetch_row(term_at(ahead), self.buffers[slot], 1, False)
            return term_at(k)

        def add_terms(is_scaled: bool) -> None:
            with asm.loop(first, stop, is_short=True) as k:
                term = begin_term(k)
                scale = asm.load(asm.offset(scales, k, 8), FLOAT64, 1) if is_scaled else None

                def add(scope: Scope, sums: str, _: str) -> None:
                    x = asm.cast(load_term(term, scope), FLOAT64)
                    old = asm.load(sums, FLOAT64, scope.lanes)
                    factors = (x,) if scale is None else (x, asm.splat(scale, x.lanes))
                    asm.store(sums, FLOAT64, asm.apply("fma" if scale else "add", *factors, old))

                each_vector(add)

        def finish(x: Value, rounded: str) -> None:
            factor = asm.cast(asm.view(Value(words.factor, INT64), FLOAT64), x.dtype)
            asm.store(rounded, dtype, asm.apply("mul", x, asm.splat(factor, x.lanes)))

        def round_sum(scope: Scope, sums: str, rounded: str) -> None:
            x = asm.cast(asm.load(sums, FLOAT64, scope.lanes), compute_type(dtype))
            finish(asm.widen(asm.narrow(x, dtype), dtype), rounded)

        is_plain = asm.let(f"icmp eq ptr {scales}, null")
        is_single = asm.let(f"icmp eq i64 {asm.let(f'sub i64 {stop}, {first}')}, 1")
        is_copy = asm.let(f"and i1 {is_plain}, {is_single}")  # as for most rows
        with asm.when(is_copy):
            only = begin_term(first)
            each_vector(lambda scope, _, rounded: finish(load_term(only, scope), rounded))
        with asm.when(asm.let(f"xor i1 {is_copy}, true")):
            zero = constant(0, FLOAT64, self.lanes)
            each_vector(lambda _, sums, __: asm.store(sums, FLOAT64, zero))
            for is_scaled in (False, True):
                with asm.when(asm.let(f"xor i1 {is_plain}, {int(is_scaled)}")):
                    add_terms(is_scaled)
            each_vector(round_sum)
        return out

    def _element(self, slot: int, scope: Scope) -> str:
        """Return the pointer to the buffer's current column, or to zeros if it lacks the row."""
        asm, buffer = self.asm, self.buffers[slot]
        pointer = asm.offset(scope.rows[slot], scope.column, buffer.dtype.itemsize)
        if buffer.rows == OPTIONAL:
            asm.declare(f"@zeros = private global [{LANES} x i64] zeroinitializer, align 64")
            return asm.let(f"select i1 {self.found[slot]}, ptr {pointer}, ptr @zeros")
        return pointer

    def _prefetch(self, slots: list[int], row: str, distance: Word) -> None:
        """Prefetch the scattered rows that will be needed `distance` steps after `row`."""
        asm = self.asm
        last = asm.let(f"sub i64 {self.header['rows']}, 1")
        ahead = asm.smaller(asm.let(f"add i64 {row}, {distance}"), last)
        touched = {step.attr for step in self.code if step.op == "load"} | dict(self.stores).keys()
        for slot in slots:
            buffer = self.buffers[slot]
            if buffer.rows in (EACH, SUMMED) or slot not in touched:
                continue
            pointer, number = self._row_pointer(slot, ahead)
            if buffer.rows == OPTIONAL:  # a stray address would cost a page-table walk
                found = asm.let(f"icmp sge i64 {number}, 0")
                pointer = asm.let(f"select i1 {found}, ptr {pointer}, ptr {self.base[slot]}")
            self._prefetch_row(pointer, buffer, 2, slot in dict(self.stores))

    def _prefetch_row(self, pointer: str, buffer: Buffer, level: int, to_write: bool) -> None:
        columns = (self.width or 1 << 20) if buffer.wide else 1
        size = min(columns * buffer.dtype.itemsize, _LINES_AHEAD * CACHE_LINE)
        # A row that does not start on a cache line ends in one more.
        for byte in sorted({*range(0, size, CACHE_LINE), size - buffer.dtype.itemsize}):
            self.asm.prefetch(self.asm.offset(pointer, byte, 1), level, to_write)

    # Values

    def _evaluate(self, wanted: Iterable[int], scope: Scope) -> None:
        """Add the values at the positions `wanted` to `scope`, with all that they need."""
        for i in self.missing(wanted, scope.values):
            scope.values[i] = self._instruction(i, scope)

    def _instruction(self, i: int, scope: Scope) -> Value:
        asm = self.asm
        op, dtype, positions, attr = self.code[i]
        if op == "const":
            return constant(attr, dtype)
        if op == "present":
            return Value(self.found.get(attr, "true"), BOOL)
        if op == "position":
            here, base = (
                asm.let(f"ptrtoint ptr {pointer} to i64")
                for pointer in (self._element(attr, scope), self.base[attr])
            )
            distance = asm.apply("sub", Value(here, INT64), Value(base, INT64))
            first = asm.apply("shr", distance, self.buffers[attr].dtype.itemsize.bit_length() - 1)
            if scope.lanes == 1:
                return first
            lane = asm.cast(self._lane_numbers(), INT64)
            return asm.apply("add", asm.splat(first, scope.lanes), lane)
        if op == "load" and attr in self.gathered:
            place = asm.offset(scope.rows[attr], scope.column, 8)
            ids = asm.load(place, INT64, scope.lanes, scope.mask)
            return asm.gather(self.base[attr], self.buffers[attr].dtype, ids, scope.mask)
        if op == "load":
            buffer, pointer = self.buffers[attr], self._element(attr, scope)
            line = CACHE_LINE // buffer.dtype.itemsize
            if self.variation[i] == _WIDE and buffer.rows in (EACH, PIECE) and scope.lanes > 1:
                for k in range(0, scope.lanes, line):
                    ahead = _STREAM_AHEAD + k * buffer.dtype.itemsize
                    asm.prefetch(asm.offset(pointer, ahead, 1), level=1)
            return asm.load(pointer, buffer.dtype, scope.lanes, scope.mask)
        if op == "column":
            return asm.load(asm.offset(self.accumulator[i], scope.column, 8), dtype, scope.lanes)
        args = [asm.splat(scope.values[a], scope.lanes) for a in positions]
        if op == "row":  # only across rows of width 1
            return args[0]
        if op == "round":
            return asm.widen(asm.narrow(args[0], attr), attr)
        if op in ("cast", "view"):
            return getattr(asm, op)(args[0], dtype)
        return asm.apply(op, *args)

    # Reductions

    def _clear(self, i: int, column: str) -> None:
        """Reset the vector at `column` of the accumulator of reduction `i`."""
        pointer = self.asm.offset(self.accumulator[i], column, 8)
        dtype = self.code[i].dtype
        self.asm.store(pointer, dtype, constant(self.neutral(i), dtype, self.lanes))

    def _accumulate(self, i: int, scope: Scope) -> None:
        """Combine the current term of reduction `i` into its accumulator."""
        asm = self.asm
        _, dtype, (term, *_), combine = self.code[i]
        pointer = self.accumulator[i]
        if self.variation[i] == _WIDE:  # padded to whole vectors, so it needs no mask
            pointer = asm.offset(pointer, scope.column, 8)
        old = asm.load(pointer, dtype, scope.lanes)
        if combine == "add" and dtype in FLOATS and self.code[term].op == "mul":
            factors = [asm.splat(scope.values[a], scope.lanes) for a in self.code[term].args]
            new = asm.apply("fma", *factors, old)
        else:
            new = asm.apply(combine, old, asm.splat(scope.values[term], scope.lanes))
        if scope.mask and self.variation[i] != _WIDE:
            new = asm.apply("where", scope.mask, new, old)
        asm.store(pointer, dtype, new)

    def _fold(self, i: int) -> Value:
        """Combine the lanes of an accumulator, pairwise."""
        asm = self.asm
        x = asm.load(self.accumulator[i], self.code[i].dtype, self.lanes)
        while x.lanes > 1:
            half = x.lanes // 2
            low, high = asm.shuffle(x, range(half)), asm.shuffle(x, range(half, x.lanes))
            x = asm.apply(self.code[i].attr, low, high)
        return x
