"""The exact search for the rows that have the largest inner products with some queries.

For a few queries, one kernel scores every row. For many, BLAS estimates the scores of a tile of
rows, and the same code then scores only those rows that could be among the best, given a bound on
BLAS's rounding. So the result depends neither on BLAS, nor on how the work is divided.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rowsparse.backends.cpu import blas, index, scoring, threads
from rowsparse.backends.cpu.batch import tasks_for
from rowsparse.backends.cpu.memory import address
from rowsparse.backends.cpu.scoring import RowLayout, SearchRecord, SpanRecord
from rowsparse.dtypes import FLOAT32, FLOAT64, INT64, DType
from rowsparse.kernels.row_formats import RowFormat

ENTRY = np.dtype([("score", FLOAT64), ("key", INT64)])

_MOST_QUERIES = 512  # in one pass over the table
_MOST_SCANNED = 8  # queries, beyond which BLAS is quicker
_LEAST_FOR_BLAS = 1 << 20  # multiplications
_IN_SMALL_PRODUCT = 1 << 18  # multiplications, up to which OpenBLAS stays on the calling thread
_WORK_PER_THREAD = 1 << 23  # multiplications
_ROWS_PER_ENTRY = 4096  # of a heap, below which keeping the best is much of the work
_IN_CACHE = 3 << 16  # a tile's values and estimates
_WIDE_TILE = 512  # rows
_SCANNED_AT_ONCE = 1024  # rows
_TINY, _HUGE = 2.0**-126, 2.0**127  # of float32
_kernels = index.Kernels("heap_kernels")


class Span(NamedTuple):
    """A matrix of rows with any strides, and which key each has."""

    rows: np.ndarray
    keys: np.ndarray | int = 0  # int64, or the first of consecutive ids
    times: np.ndarray | None = None  # int64, negative for a row that is unused
    unused: np.ndarray | None = None  # contiguous words with a bit for each row, the lowest first

    def record(self) -> SpanRecord:
        """Return the span as the kernels read it."""
        rows, keys, times, unused = self
        labels = (keys, 0, 0) if isinstance(keys, int) else (0, address(keys), keys.strides[0])
        uses = (0, 0) if times is None else (address(times), times.strides[0])
        marks = 0 if unused is None else address(unused)
        return SpanRecord(address(rows), rows.strides[0], *labels, *uses, marks)


class Candidates:
    """The rows that a search goes through.

    Args:
        spans: At least one. Their rows are aligned, and alike in type, width and column stride.
        form: How the rows are stored, if they are published ones.
    """

    def __init__(self, spans: Sequence[Span], form: RowFormat | None = None):
        rows = spans[0].rows
        width, scale_at = (form.width, form.scale_at) if form else (rows.shape[1], None)
        self.column_step = rows.strides[1] // rows.itemsize if width > 1 and not form else 1
        self.layout = RowLayout(rows.dtype, width, scale_at, self.column_step != 1)
        self.spans, self.records = spans, np.array([x.record() for x in spans], INT64)
        self.starts = np.array([0, *accumulate(len(x.rows) for x in spans)], INT64)
        self.count = int(self.starts[-1])


class Request(NamedTuple):
    """The checked arguments of a search."""

    queries: np.ndarray  # a matrix
    k: int
    excluded: np.ndarray  # each query's keys to leave out, sorted, as contiguous int64
    bounds: np.ndarray  # where those of each query start, and then where the last end
    dtype: DType  # the type to which scores are rounded


@lru_cache(maxsize=16)
def scattered(count: int) -> np.ndarray:
    """Return the numbers below `count` in an order whose every beginning is spread evenly.

    Tiles are visited so, since in a table that is sorted by score each row would displace another.
    """
    return np.argsort(np.arange(count) * ((5**0.5 - 1) / 2) % 1)


def _empty_entries(*shape: int) -> np.ndarray:
    entries = np.empty(shape, ENTRY)
    entries["score"], entries["key"] = -np.inf, -(2**63)  # No row that ties has a smaller key.
    return entries


class Search:
    """The best rows so far for some queries.

    Attributes:
        queries: Those, as float64, with columns of zeros after them.
    """

    def __init__(self, request: Request, size: int, padding: int | None):
        count, self._width = request.queries.shape
        self.queries = np.zeros((count, scoring.padded_width(self._width)))
        self.queries[:, : self._width] = request.queries
        self._request, self._padding = request, padding
        self._heaps = _empty_entries(1, count, size)

    def least_scores(self) -> np.ndarray:
        """Return for each query a score below which no row can be among the best."""
        return self._heaps["score"][:, :, 0].max(0)

    def _error_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Return bounds on the queries' 1-norms, NaN if huge, and on what underflow can lose."""
        with np.errstate(over="ignore"):
            norms = np.abs(self.queries).sum(1) + _TINY * 2**23
        norms[norms > _HUGE / 256] = np.nan
        return norms, (norms + self._width + 8) * _TINY

    def error_bounds(self) -> Callable[[float], np.ndarray]:
        """Return a function from the largest magnitude in some rows to a bound for each query.

        That holds for the difference between a score and a float32 product, summed in any order.
        It is infinite or NaN if the product could overflow.
        """
        norms, floors = self._error_terms()
        slopes = norms * scoring.relative_error(self._width)
        safe, unbounded = _HUGE / np.fmax.reduce(norms, initial=1.0), np.full(len(norms), np.inf)
        return lambda largest: slopes * largest + floors if largest < safe else unbounded

    def _for_int8(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the last two arguments of `scoring.scanning`."""
        norms, floors = self._error_terms()
        with np.errstate(all="ignore"):
            terms = np.array([self.queries.sum(1), 2 * norms, floors], FLOAT32)
            return self.queries.astype(FLOAT32), terms.T.copy()

    def add(self, rows: Candidates) -> None:
        """Go through more rows, whose keys must differ from all earlier ones."""
        count, width = self.queries.shape
        work = rows.count * count * max(width, 16)
        if count > _MOST_SCANNED and work >= _LEAST_FOR_BLAS and width:
            self._sift(rows, work)
        elif rows.count:
            firsts = _SCANNED_AT_ONCE * scattered(-(-rows.count // _SCANNED_AT_ONCE))
            tasks = min(tasks_for(work // 4), threads.get_num_threads(), len(firsts))
            more = self._for_int8() if rows.layout.scale_at else (0, 0)
            scoring.scanning(rows.layout, self._request.dtype).launch(
                work, tasks, self._record(rows, tasks), firsts, len(firsts), _SCANNED_AT_ONCE, *more
            )

    def _sift(self, rows: Candidates, work: int) -> None:
        """Estimate the scores of one tile after another, and score the rows that may be kept.

        Each thread has tiles of its own, and asks BLAS for a stack of products that are too small
        for BLAS's threads, so the estimates stay in one core's cache. Wide rows are left to those.
        """
        count, width = self.queries.shape
        lanes = min(1 << (count - 1).bit_length(), 64)
        queries = np.zeros((-(-count // lanes) * lanes, width), FLOAT32)
        with np.errstate(over="ignore"):
            queries[:count] = self.queries
        blocks = queries.reshape(-1, 1, lanes, width).transpose(0, 1, 3, 2).copy()
        step = min(_IN_SMALL_PRODUCT // (lanes * width) // 16 * 16, 64)  # rows in a product
        tasks = min(threads.get_num_threads(), work // _WORK_PER_THREAD + 1) if step else 1
        # Where heaps take most of the time, threads divide the queries, and so fill each only once.
        by_queries = tasks <= len(blocks) and rows.count < _ROWS_PER_ENTRY * self._heaps.shape[2]
        most = _IN_CACHE // (len(queries) + width) if step else _WIDE_TILE
        height = -(-min(most, rows.count) // 16) * 16
        height = -(-height // step) * step if step else height
        firsts = (height * scattered(-(-rows.count // height))).tolist()
        search, errors = self._record(rows, 1 if by_queries else tasks), self.error_bounds()
        unpack = scoring.unpacking(rows.layout).launch
        sift = scoring.sifting(rows.layout, self._request.dtype, lanes).launch
        unclaimed = iter(firsts)

        def run(task: int) -> None:
            start, stop = 0, len(blocks)
            if by_queries:
                start, stop = stop * task // tasks, stop * (task + 1) // tasks
            own = search, 0 if by_queries else task, start * lanes, min(stop * lanes, count)
            tile = np.zeros((height // (step or height), step or height, width), FLOAT32)
            addresses, largest = np.empty(height, INT64), np.empty(1, FLOAT32)
            for first in firsts if by_queries else unclaimed:
                unpack(0, 1, search, first, height, tile, addresses, largest)
                estimates = blas.matmul(tile, blocks[start:stop])
                place = first, min(height, rows.count - first), height
                sift(0, 1, *own, *place, addresses, estimates, errors(largest.item()))

        threads.in_python_threads(run, tasks)

    def _record(self, rows: Candidates, sets: int) -> np.ndarray:
        """Provide that many sets of heaps, and return the search as the kernels read it."""
        if (lacking := sets - len(self._heaps)) > 0:
            more = _empty_entries(lacking, *self._heaps.shape[1:])
            self._heaps = np.concatenate([self._heaps, more])
        record = SearchRecord(
            offer=index.kernel_address("offer", "heap_kernels"),
            spans=address(rows.records),
            starts=address(rows.starts),
            span_count=len(rows.records),
            column_step=rows.column_step,
            queries=address(self.queries),
            query_count=len(self.queries),
            heaps=address(self._heaps),
            size=self._heaps.shape[2],
            excluded=address(self._request.excluded),
            bounds=address(self._request.bounds),
            has_padding=self._padding is not None,
            padding=self._padding or 0,
        )
        return np.array(record, INT64)

    def finish(self) -> np.ndarray:
        """End the search, and return each query's entries, best first."""
        return _merged(self._heaps)


def _merged(heaps: np.ndarray) -> np.ndarray:
    _kernels.in_parts("merge_and_sort", heaps.shape[1], 32 * heaps.size, heaps, *heaps.shape)
    return heaps[0]


def best_entries(
    request: Request, height: int, padding: int | None, scan: Callable[[Search], None]
) -> np.ndarray:
    """Return a matrix with each query's `k` best entries, which `as_results` takes apart.

    Args:
        request: What is searched for.
        height: An upper bound on the number of rows.
        padding: A key to leave out for all queries, if any.
        scan: A function that adds all rows to a search. It is called for each batch of queries.
    """
    count, size = len(request.queries), min(request.k, height)
    out = _empty_entries(count, request.k)
    for first in range(0, count if size else 0, _MOST_QUERIES):
        own = slice(first, first + _MOST_QUERIES)
        some = request._replace(queries=request.queries[own], bounds=request.bounds[first:])
        scan(search := Search(some, size, padding))
        out[own, :size] = search.finish()
    return out


def best_of(parts: np.ndarray) -> np.ndarray:
    """Merge the stacked results of `best_entries` for different rows."""
    return _merged(parts[:, :, ::-1].copy()) if parts.size else parts[0]  # Worst first is a heap.


def as_results(entries: np.ndarray, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the keys of entries. An empty one gets the key -1."""
    scores = entries["score"].astype(dtype)
    return scores, np.where(scores == -np.inf, -1, entries["key"])
