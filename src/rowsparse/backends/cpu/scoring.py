"""The kernels that score a table's rows where they lie, for `kernels/top_k.py`.

A table is a list of *spans*, whose rows are numbered through. A row's score is a float64 sum in an
order that depends only on the width, so equal rows tie wherever they are, and whoever scores them.
A row that reaches a query's worst kept score goes to `offer` in `heap_kernels.py`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple

from rowsparse.backends.cpu.assembler import Value, Word, constant
from rowsparse.backends.cpu.handwritten import Writer, WrittenKernel
from rowsparse.backends.cpu.memory import CACHE_LINE
from rowsparse.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

_LANES = 16
_HELD_COLUMNS = 128  # those of a row that stay in registers for all queries
_BYTES_AHEAD = 4096


class SpanRecord(NamedTuple):
    """Rows at equal distances in memory. Steps are in bytes, and a missing array's address is 0."""

    rows: int
    row_step: int
    first_id: int  # the key of the first row, if there are no `keys`
    keys: int
    key_step: int
    times: int  # int64 for each row, negative if that is unused
    time_step: int
    unused: int  # a bit for each row


class SearchRecord(NamedTuple):
    """What all kernels of a search read."""

    offer: int  # the address of that kernel
    spans: int
    starts: int  # the number of each span's first row, and then the number of all rows
    span_count: int
    column_step: int  # in elements
    queries: int  # float64, with zeros up to `padded_width`
    query_count: int
    heaps: int  # one for each query, in one or more sets
    size: int  # of a heap
    excluded: int  # each query's sorted keys, which `bounds` divides
    bounds: int
    has_padding: int
    padding: int


class RowLayout(NamedTuple):
    """What the kernels that read a table are compiled for."""

    dtype: DType
    width: int
    scale_at: int | None = None  # as in `RowFormat`
    is_strided: bool = False  # whether a row's elements lie apart


def padded_width(width: int) -> int:
    """Return the width of the queries and tiles that the kernels take."""
    return -(-width // _lanes(width)) * _lanes(width)


def relative_error(width: int) -> float:
    """Return twice the most that a float32 product is off, as a part of its terms' magnitudes."""
    return (width + 8) * 2.0**-23 if width < 1 << 22 else math.inf


def _lanes(width: int) -> int:
    return min(1 << max(width - 1, 1).bit_length(), _LANES)


class _Scorer(Writer):
    """A writer of a kernel whose first argument is a `SearchRecord`."""

    def __init__(self, layout: RowLayout, *names: str):
        super().__init__("search", *names)
        search = self.pointer("search")
        registers: list[Any] = [self.word(search, k) for k in range(len(SearchRecord._fields))]
        self.search = SearchRecord(*registers)
        self.layout, self.lanes = layout, _lanes(layout.width)

    def at(self, address: Word) -> str:
        """Return a word as a pointer."""
        return self.let(f"inttoptr i64 {address} to ptr")

    def op(self, instruction: str, a: Word, b: Word) -> str:
        """Return the result of an instruction on two words."""
        return self.let(f"{instruction} i64 {a}, {b}")

    def rarely(self, condition: Value) -> AbstractContextManager[None]:
        """Return `when` for a condition that is seldom true."""
        return self.when(self.intrinsic("expect.i1", "i1", condition, "i1 false"))

    def fold(self, op: str, x: Value) -> Value:
        """Combine a vector's lanes in pairs."""
        while (half := x.lanes // 2) > 0:
            x = self.apply(op, *(self.shuffle(x, range(n, n + half)) for n in (0, half)))
        return x

    @contextmanager
    def rows(self, first: str, count: str) -> Iterator[tuple[str, str]]:
        """Loop over up to `count` rows from number `first`, and yield each number and pointer."""
        starts, spans = self.at(self.search.starts), str(self.search.span_count)
        stop = self.op("add", first, count)
        after, end = (
            self.lower_bound(spans, lambda k: self.word(starts, k), x)
            for x in (self.op("add", first, 1), stop)
        )
        with self.loop(self.op("sub", after, 1), end, is_short=True) as number:
            span = self.offset(self.at(self.search.spans), number, 8 * len(SpanRecord._fields))
            base, step, start = self.word(span, 0), self.word(span, 1), self.word(starts, number)
            top = self.intrinsic("smax.i64", "i64", f"i64 {first}", f"i64 {start}")
            bottom = self.smaller(stop, self.word(starts, self.op("add", number, 1)))
            with self.loop(top, bottom, is_short=True) as row:
                at = self.op("add", base, self.op("mul", self.op("sub", row, start), step))
                pointer = self.at(at)
                size = self.layout.width * self.layout.dtype.itemsize
                if size <= _BYTES_AHEAD and not self.layout.is_strided:
                    for byte in range(0, size + 8 * bool(self.layout.scale_at), CACHE_LINE):
                        self.prefetch(self.offset(pointer, _BYTES_AHEAD + byte, 1), 1)
                yield row, pointer

    def vector(self, row: str, column: Word, count: int) -> Value:
        """Load `count` of a row's values as a lookup gives them, and zeros after those."""
        (dtype, _, scale_at, is_strided), lanes = self.layout, self.lanes
        mask = None
        if count < lanes:
            mask = Value(
                f"<{', '.join(f'i1 {int(k < count)}' for k in range(lanes))}>", BOOL, lanes
            )
        if is_strided:
            order = Value(f"<{', '.join(f'i64 {k}' for k in range(lanes))}>", INT64, lanes)
            first, step = (
                self.splat(Value(str(x), INT64), lanes) for x in (column, self.search.column_step)
            )
            return self.gather(
                row, dtype, self.apply("mul", self.apply("add", order, first), step), mask
            )
        x = self.load(self.offset(row, column, dtype.itemsize), dtype, lanes, mask)
        if scale_at is None:
            return x
        scale, offset = (
            self.splat(self.load(self.offset(row, scale_at + k, 1), FLOAT32, 1), lanes)
            for k in (0, 4)
        )
        x = self.apply("add", self.apply("mul", self.cast(x, FLOAT32), scale), offset)
        return x if mask is None else self.apply("where", mask, x, 0)

    def for_vectors(self, row: str, first: int, use: Callable[[Word, Value], None]) -> None:
        """Call `use` with each column and vector of a row, from the column `first` on."""
        rest = self.layout.width % self.lanes
        if first < (stop := self.layout.width - rest):
            with self.loop(first, stop, self.lanes) as column:
                use(column, self.vector(row, column, self.lanes))
        if rest and first <= stop:
            use(stop, self.vector(row, stop, rest))

    def held(self, row: str) -> dict[int, Value]:
        """Load the first vectors of a row, by their columns."""
        width = self.layout.width
        return {
            k: self.cast(self.vector(row, k, width - k), FLOAT64)
            for k in range(0, min(width, _HELD_COLUMNS), self.lanes)
        }

    def heap(self, number: Word) -> str:
        """Return a pointer to a heap, and so to its worst score."""
        return self.offset(self.at(self.search.heaps), self.op("mul", number, self.search.size), 16)

    def score(
        self, number: str, row: str, held: dict[int, Value], query: str, heap: str, dtype: DType
    ) -> None:
        """Work out a row's score for a query, round it to `dtype`, and offer it to the heap."""
        own = self.offset(self.at(self.search.queries), query, 8 * padded_width(self.layout.width))
        zeros = constant(0, FLOAT64, self.lanes)
        total, place = self.variable(zeros.type), self.variable("double")

        def add(column: Word, x: Value) -> None:
            factors = (
                self.load(self.offset(own, column, 8), FLOAT64, x.lanes),
                self.cast(x, FLOAT64),
            )
            self.store(
                total, FLOAT64, self.apply("fma", *factors, self.load(total, FLOAT64, x.lanes))
            )

        self.store(total, FLOAT64, zeros)
        for column, x in held.items():
            add(column, x)
        self.for_vectors(row, _HELD_COLUMNS, add)
        score = self.cast(self.fold("add", self.load(total, FLOAT64, self.lanes)), dtype)
        score = self.cast(score, FLOAT64)
        reaches = self.apply("le", self.load(heap, FLOAT64, 1), score)
        with self.rarely(reaches):
            self.store(place, FLOAT64, score)
            arguments = f"ptr {heap}, i64 {query}, i64 {number}, ptr {place}"
            self.let(
                f"call i64 {self.at(self.search.offer)}(ptr {self.pointer('search')}, {arguments})"
            )


@cache
def scanning(layout: RowLayout, dtype: DType) -> WrittenKernel:
    """Return the kernel that scores every row for every query. Each task has a set of heaps.

    Its arguments are the search, each tile's first row, the number of tiles, their height, and for
    int8 rows, which are estimated first, the float32 queries and three float32 for each: its sum,
    twice its 1-norm, and the most that underflow can add to an error.
    """
    asm = _Scorer(layout, "firsts", "tiles", "height", "singles", "terms")
    words = asm.words
    with asm.tasks() as task:
        start, stop = asm.share(words["tiles"], task, words["tasks"])
        before = asm.op("mul", task, asm.search.query_count)
        with (
            asm.loop(start, stop) as tile,
            asm.rows(asm.word(asm.pointer("firsts"), tile), words["height"]) as (number, row),
        ):
            held = None if layout.scale_at else asm.held(row)
            with asm.loop(0, asm.search.query_count, is_short=True) as query:
                heap = asm.heap(asm.op("add", before, query))
                if held is not None:
                    asm.score(number, row, held, query, heap, dtype)
                else:
                    most = asm.cast(_upper_bound(asm, row, query), FLOAT64)
                    too_low = asm.apply("lt", most, asm.load(heap, FLOAT64, 1))
                    with asm.rarely(asm.apply("eq", too_low, 0)):
                        asm.score(number, row, asm.held(row), query, heap, dtype)
    return WrittenKernel(asm)


def _upper_bound(asm: _Scorer, row: str, query: str) -> Value:
    """Return a bound on an int8 row's score, from a float32 product with its bytes as they are."""
    (dtype, width, scale_at, _), lanes, apply = asm.layout, asm.lanes, asm.apply
    assert scale_at
    own = asm.offset(asm.pointer("singles"), query, 4 * padded_width(width))
    zeros = constant(0, FLOAT32, lanes)
    asm.store(total := asm.variable(zeros.type), FLOAT32, zeros)
    # This may read on into the scale and offset, where the query has zeros, but not past them.
    with asm.loop(0, width, lanes) as column:
        codes = asm.cast(asm.load(asm.offset(row, column, 1), dtype, lanes), FLOAT32)
        factors = asm.load(asm.offset(own, column, 4), FLOAT32, lanes)
        asm.store(total, FLOAT32, apply("fma", codes, factors, asm.load(total, FLOAT32, lanes)))
    product = asm.fold("add", asm.load(total, FLOAT32, lanes))
    scale, offset = (asm.load(asm.offset(row, scale_at + k, 1), FLOAT32, 1) for k in (0, 4))
    terms = asm.offset(asm.pointer("terms"), query, 12)
    summed, norm, floor = (asm.load(asm.offset(terms, k, 4), FLOAT32, 1) for k in range(3))
    # This becomes infinite before any other term can overflow.
    size = apply("mul", apply("fma", apply("abs", scale), 255, apply("abs", offset)), norm)
    error = apply("fma", size, relative_error(width) / 2, floor)
    return apply("fma", scale, product, apply("fma", offset, summed, error))


@cache
def unpacking(layout: RowLayout) -> WrittenKernel:
    """Return the kernel that copies a tile as float32, and notes its rows' addresses.

    Its arguments are the search, the first row, the height, the copy, the addresses, and a float32
    for the largest magnitude, which becomes NaN if any value is. It runs as one task.
    """
    asm = _Scorer(layout, "first", "height", "tile", "addresses", "largest")
    zeros = constant(0, INT32, asm.lanes)
    asm.store(largest := asm.variable(zeros.type), INT32, zeros)
    with asm.rows(asm.words["first"], asm.words["height"]) as (number, row):
        place = asm.op("sub", number, asm.words["first"])
        asm.do(f"store ptr {row}, ptr {asm.offset(asm.pointer('addresses'), place, 8)}")
        out = asm.offset(asm.pointer("tile"), place, 4 * padded_width(layout.width))

        def copy(column: Word, x: Value) -> None:
            asm.store(asm.offset(out, column, 4), FLOAT32, x := asm.cast(x, FLOAT32))
            bits = asm.view(asm.apply("abs", x), INT32)
            asm.store(largest, INT32, asm.apply("max", asm.load(largest, INT32, x.lanes), bits))

        asm.for_vectors(row, 0, copy)
    asm.store(asm.pointer("largest"), INT32, asm.fold("max", asm.load(largest, INT32, asm.lanes)))
    return WrittenKernel(asm)


@cache
def sifting(layout: RowLayout, dtype: DType, lanes: int) -> WrittenKernel:
    """Return the kernel that scores those rows of a tile whose estimates may be high enough.

    Its arguments are the search, the set of heaps, the range of queries, the tile's first row, its
    number of rows, its height, the rows' addresses, the float32 estimates, and a bound on each
    query's errors. The estimates are a matrix of `height` by `lanes` for every `lanes` queries.
    It runs as one task.
    """
    names = "set", "start", "stop", "first", "count", "height", "addresses", "estimates", "errors"
    asm = _Scorer(layout, *names)
    words, flags, limits = asm.words, asm.variable("i64"), asm.variable(f"[{lanes} x float]")
    before = asm.op("mul", words["set"], asm.search.query_count)

    def set_limit(query: str, lane: str) -> None:
        worst = asm.load(asm.heap(asm.op("add", before, query)), FLOAT64, 1)
        error = asm.load(asm.offset(asm.pointer("errors"), query, 8), FLOAT64, 1)
        asm.store(asm.offset(limits, lane, 4), FLOAT32, asm.apply("sub", worst, error))

    with asm.loop(words["start"], words["stop"], lanes, is_short=True) as start:
        used = asm.smaller(asm.op("sub", words["stop"], start), lanes)
        wanted = asm.op("lshr", -1, asm.op("sub", 64, used))
        with asm.loop(0, used, is_short=True) as lane:
            set_limit(asm.op("add", start, lane), lane)
        done = asm.op("mul", asm.op("sub", start, words["start"]), words["height"])
        own = asm.offset(asm.pointer("estimates"), done, 4)
        with asm.loop(0, words["count"], is_short=True) as place:
            sides = (
                asm.load(x, FLOAT32, lanes) for x in (asm.offset(own, place, 4 * lanes), limits)
            )
            bits = asm.let(f"bitcast {asm.apply('lt', *sides)} to i{lanes}")
            too_low = bits if lanes == 64 else asm.let(f"zext i{lanes} {bits} to i64")
            asm.do(f"store i64 {asm.op('and', asm.op('xor', too_low, -1), wanted)}, ptr {flags}")
            with asm.forever(is_short=True) as label:
                asm.leave_unless(label, asm.op("icmp ne", left := asm.word(flags, 0), 0))
                asm.do(f"store i64 {asm.op('and', left, asm.op('sub', left, 1))}, ptr {flags}")
                lane = asm.intrinsic("cttz.i64", "i64", f"i64 {left}", "i1 true")
                row, query = (
                    asm.at(asm.word(asm.pointer("addresses"), place)),
                    asm.op("add", start, lane),
                )
                number, heap = (
                    asm.op("add", words["first"], place),
                    asm.heap(asm.op("add", before, query)),
                )
                asm.score(number, row, asm.held(row), query, heap, dtype)
                set_limit(query, lane)
    return WrittenKernel(asm)
