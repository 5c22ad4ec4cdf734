"""The index functions of `Backend` on the CPU, which sort, merge and search ids.

They allocate the outputs of the loops in `index_kernels.py`. Index arrays are contiguous int64, and
ids are never negative.
"""

import importlib
import math
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib.resources import files
from itertools import pairwise
from typing import NoReturn

import numpy as np

from rowsparse.backends.bags import BagLayout, Entries
from rowsparse.backends.cpu import builtin, native
from rowsparse.backends.cpu.batch import PER_THREAD, single_task, tasks_for, together
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.dtypes import INT64

# On runs of sorted ids, a bitmap of all ids beats a radix sort while it is not much longer than the
# ids, and stays in cache.
_WORDS_PER_ID = 2
_MOST_WORDS = 1 << 18
_MOST_MARKED = 8  # A search for one id takes longer than marking this many in a bitmap.
_LEAST_SHARED = 4 * PER_THREAD  # the work that pays for dividing a kernel's range in Python
_LONGEST_DIGIT = 11  # bits in a radix sort; the counters of a longer one do not fit the L1 cache


@cache
def _source(module: str) -> str:
    return files(__package__).joinpath(f"{module}.py").read_text("utf-8")


def _with_imports(module: str) -> set[str]:
    """Return a module of kernels, and all modules of this package on which its code depends."""
    imported = re.findall(rf"^from {__package__}(?:\.| import )(\w+)", _source(module), re.M)
    return {module}.union(*map(_with_imports, imported))


@cache
def kernel_address(name: str, module: str = "index_kernels") -> int:
    """Return where the named kernel is, importing Numba only if it is not cached on disk."""

    def generate() -> tuple[str, str]:
        kernel = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return importlib.import_module(f"{__package__}.index_kernels").to_llvm(kernel)

    source = name + "".join(map(_source, sorted(_with_imports(module))))
    return native.function_address(source, generate)


class Kernels:
    """Exposes the kernels of one module as attributes, each compiled or loaded on first use.

    A kernel is called with integers, and with NumPy arrays for its pointer arguments.
    """

    def __init__(self, module: str):
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("_"):
            raise AttributeError(name)
        kernel = vars(self)[name] = builtin.wrap(kernel_address(name, self._module), False)
        return kernel

    def in_parts(self, name: str, count: int, work: int, *args: np.ndarray | int) -> Sequence[int]:
        """Call `kernel(first, stop, *args)` on ranges that cover `count`, and return their bounds.

        The calls run on several threads if that pays for `work`, which is about the number of
        elements that the kernel goes through in all.
        """
        if work < _LEAST_SHARED or (tasks := min(tasks_for(work), count)) < 2:
            getattr(self, name)(0, count, *args)
            return 0, count
        function = kernel_address(name, self._module)
        words = [address(x) if isinstance(x, np.ndarray) else x for x in args]
        bounds, share = [count * k // tasks for k in range(tasks + 1)], work // tasks
        together([single_task(function, (*part, *words), share) for part in pairwise(bounds)])()
        return bounds


kernels, _merging = Kernels("index_kernels"), Kernels("merge_kernels")


def _empty(n: int) -> np.ndarray:
    return np.empty(n, INT64)


def _truncate(array: np.ndarray, n: int) -> np.ndarray:
    """Shrink an array that nothing else refers to down to `n` entries, and free the rest."""
    array.resize(n, refcheck=False)
    return array


def _unpack(keys: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split sorted keys, each `id << shift | label`, into distinct ids, starts and labels."""
    distinct, starts = _empty(len(keys) + 1), _empty(len(keys) + 1)
    count = kernels.unpack(keys, len(keys), shift, distinct, starts)
    return _truncate(distinct, count), starts[: count + 1], keys


def fits_bitmap(limit: int, count: int) -> bool:
    """Return whether a bitmap of the ids below `limit` pays for work on `count` ids."""
    return limit >> 6 <= min(_WORDS_PER_ID * count, _MOST_WORDS)


def marks_of(ids: np.ndarray, limit: int) -> np.ndarray:
    """Return the bitmap that the kernel `mark_ids` makes of ids that are below `limit`."""
    words = -(-limit // 64)
    kernels.mark_ids(ids, len(ids), marks := np.zeros(2 * words, INT64), words)
    return marks


def compact(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Find where `mask` is set. The positions have no padding."""
    places = np.flatnonzero(mask)
    return places, len(places)


def collect_bags(
    given: np.ndarray | int,
    n: int,
    offsets: np.ndarray | None,
    examples: int,
    layout: BagLayout,
    with_origins: bool,
    refuse: Callable[[], NoReturn],
) -> Entries:
    """Check each id while it is copied. Bags of one length take a faster loop than ragged ones."""
    count, bags = len(layout.tables), examples * layout.batch_tables
    if offsets is None or not len(offsets):
        offsets, length = None, n // bags if bags else 0
        example_step, table_step = layout.batch_tables * length, length
    else:
        length = kernels.bag_length(offsets, len(offsets), bags, n, layout.allows_unused)
        example_step, table_step = length, examples * length
    size = examples * count * length if offsets is None or length > 0 else n
    ids, starts = np.empty(size, INT64), np.empty(examples * count + 1, INT64)
    tables = positions = None
    outputs: tuple[np.ndarray | int, ...] = ids, starts, False, 0, 0
    if with_origins and layout.batch_tables > 1:
        outputs = ids, starts, True, (tables := _empty(size)), (positions := _empty(size))
    if offsets is None or length > 0:
        batch = given, length, examples, example_step, table_step
        bad = kernels.collect_regular_bags(*batch, layout.tables, count, *outputs)
        if bad or (length != 1 and bags and not layout.pools):
            refuse()
        return Entries(ids, starts, length, None, tables, positions)
    ragged = given, n, offsets, len(offsets), examples
    if length or kernels.collect_ragged_bags(*ragged, layout.tables, count, layout.pools, *outputs):
        refuse()
    used = starts.item(-1)
    if tables is not None and positions is not None:
        tables, positions = tables[:used], positions[:used]
    return Entries(ids[:used], starts, int(not layout.pools), None, tables, positions)


def radix_digits(n: int, limit: int) -> tuple[int, int]:
    """Return the bits in an id below `limit`, and those in a digit for a radix sort of `n` ids."""
    bits = (limit - 1).bit_length() or 1
    passes = -(-bits // min(n.bit_length() + 1, _LONGEST_DIGIT))
    return bits, -(-bits // passes)


def queue_sort(
    ids: np.ndarray, limit: int, labels: np.ndarray | int, end: int | None
) -> Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return a function that does the sort. On the CPU, nothing is gained by starting earlier."""
    return partial(sort_into_segments, ids, limit, labels, end)


def sort_into_segments(
    ids: np.ndarray, limit: int, labels: np.ndarray | int = 1, end: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort by radix, or with NumPy if the ids or their number do not fit 31 bits."""
    ids = ids if end is None else ids[:end]
    n = len(ids)
    given, run = (None, labels) if isinstance(labels, int) else (labels, 1)
    if n < 1 << 31 and limit < 1 << 31:
        bits, digit = radix_digits(n, limit)
        # One block, since a large one is recycled and so costs no page faults.
        block = empty((4 * n + 2 + (2 << digit),), INT64)
        out, starts, distinct = block[:n], block[n : 2 * n + 1], block[2 * n + 1 :]
        count = kernels.radix_sort(
            ids, n, run, bits, digit, distinct[n + 1 :], distinct, starts, out
        )
        return distinct[:count].copy(), starts[: count + 1], out if given is None else given[out]
    shift = n.bit_length()
    if limit.bit_length() + shift > 63:  # id and position do not fit a word for the vectorized sort
        order = ids.argsort(kind="stable")
        distinct, starts, _ = _unpack(ids[order], 0)
    else:
        keys = ids << shift
        keys |= np.arange(n)
        keys.sort()
        distinct, starts, order = _unpack(keys, shift)
    return distinct, starts, order // run if given is None else given[order]


def merge_rows(
    indices: Sequence[np.ndarray], data: Sequence[np.ndarray], limit: int
) -> tuple[np.ndarray, np.ndarray, tuple[Sequence[np.ndarray], np.ndarray]]:
    """Merge by the ids' ranks in a bitmap, or if they are too far apart by sorting them."""
    data = [np.ascontiguousarray(rows) for rows in data]
    size, counts = math.prod(data[0].shape[1:]) * data[0].itemsize, list(map(len, indices))
    arrays = np.array([[*map(address, indices)], counts, [*map(address, data)]]).T.copy()
    n, words = sum(counts), -(-limit // 64)
    if not fits_bitmap(limit, n):
        firsts = arrays[:, 2] - (arrays[:, 1].cumsum() - arrays[:, 1]) * size
        labels = firsts.repeat(counts) + np.arange(n) * size
        distinct, starts, out = sort_into_segments(np.concatenate(indices), limit, labels)
        return distinct, starts, (data, out)
    marks = np.zeros(2 * words + 2, INT64)
    # Each part searches every array, which would outweigh its work if they were many and short.
    given, work = (arrays, len(data), marks), 4 * n if n > 256 * len(data) else 0
    _merging.in_parts("mark_arrays", words, work, *given)
    count = kernels.mark_ids(0, 0, marks, words + 1)
    distinct, starts, out = empty((count,), INT64), empty((count + 1,), INT64), empty((n,), INT64)
    _merging.in_parts("merge_marked", words, work, *given, size, distinct, starts, out)
    starts[count] = n
    return distinct, starts, (data, out)


def outdated(stamps: np.ndarray, ids: np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `ids` whose stamp is not `now`, and their stamps. `ids` may repeat."""
    rows, found = _empty(len(ids)), _empty(len(ids))
    count = kernels.outdated(stamps, ids, len(ids), now, rows, found)
    return rows[:count], found[:count]


def places_of_rows(ids: np.ndarray | int, count: int, height: int) -> np.ndarray:
    """Return the position of each of `height` rows among the distinct `ids`, or -1 if absent."""
    kernels.places_of_rows(ids, count, height, places := empty((height,), INT64))
    return places


def arange(count: int) -> np.ndarray:
    """Count from 0 to `count - 1` with NumPy."""
    return np.arange(count, dtype=np.int64)


def segment_ids(starts: np.ndarray, count: int) -> np.ndarray:
    """Number the entries by their segment. Those after the last segment get 0."""
    out = _empty(count)
    out[starts[-1] :] = 0
    kernels.segment_ids(starts, len(starts) - 1, out)
    return out


def _starts_or_whole(ids: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
    """Return `starts`, or if it is None the starts of one segment that holds all of `ids`."""
    return _whole(len(ids)) if starts is None else starts


@lru_cache(maxsize=1024)
def _whole(count: int) -> np.ndarray:
    starts = np.array([0, count], INT64)
    starts.setflags(write=False)
    return starts


def merge(
    a: np.ndarray,
    a_starts: np.ndarray | None,
    b: np.ndarray,
    b_starts: np.ndarray | None,
    union: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Merge in one linear pass. The result has starts even if none were given."""
    if a_starts is not None and b_starts is not None and 4 * (len(a) + len(b)) >= _LEAST_SHARED:
        return _merge_in_parts(a, a_starts, b, b_starts, union)
    a_starts, b_starts = _starts_or_whole(a, a_starts), _starts_or_whole(b, b_starts)
    most = len(a) + len(b) if union else min(len(a), len(b)) + 1
    out, starts, in_a, in_b = _empty(most), _empty(len(a_starts)), _empty(most), _empty(most)
    n = kernels.merge(a, a_starts, b, b_starts, len(starts) - 1, union, out, starts, in_a, in_b)
    return _truncate(out, n), starts, in_a[:n], in_b[:n]


def _merge_in_parts(
    a: np.ndarray, a_starts: np.ndarray, b: np.ndarray, b_starts: np.ndarray, union: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Merge ranges of segments on several threads, and then close the gaps between them."""
    count, most = len(a_starts) - 1, len(a) + union * len(b)
    out, in_a, in_b = results = [empty((most,), INT64) for _ in range(3)]
    spare, starts = empty((2 * count,), INT64), empty((count + 1,), INT64)
    given, work = (a, a_starts, b, b_starts, union), 4 * (len(a) + len(b))
    bounds = _merging.in_parts("merge_part", count, work, *given, *results, spare, starts)
    starts[0] = 0
    n = starts.cumsum(out=starts).item(-1)
    for first, stop in pairwise(bounds):
        source = a_starts.item(first) + union * b_starts.item(first)
        begin, end = starts.item(first), starts.item(stop)
        for x in results if source > begin else ():
            x[begin:end] = x[source : source + end - begin]
    return out[:n] if 4 * n > 3 * most else out[:n].copy(), starts, in_a[:n], in_b[:n]


def find(
    ids: np.ndarray, id_starts: np.ndarray | None, among: np.ndarray, starts: np.ndarray | None
) -> np.ndarray:
    """Look many ids up in a bitmap. Otherwise gallop from the previous id, as suits sorted ones."""
    count = len(ids)
    out = empty((count,), INT64)
    if starts is None and count > 256 and 0 < len(among) < _MOST_MARKED * count:
        beyond = among.item(-1) + 1
        if fits_bitmap(beyond, 4 * count):
            marks = marks_of(among, beyond + 1)
            kernels.in_parts("find_marked", count, 4 * count, ids, marks, beyond, out)
            return out
    id_starts, starts = _starts_or_whole(ids, id_starts), _starts_or_whole(among, starts)
    kernels.in_parts("find", len(starts) - 1, 8 * count, ids, id_starts, among, starts, out)
    return out
