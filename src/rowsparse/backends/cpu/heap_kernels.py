"""The heaps in which a search keeps each query's best rows, under the rules of `index_kernels.py`.

A heap has `size` entries of two words, a float64 score and a key, and its worst entry is first.
An empty entry has a score of minus infinity. `scoring.py` describes a search and its spans.
"""

from rowsparse.backends.cpu.index_kernels import Int64Pointer, advanced, inlined, lower_bound
from rowsparse.backends.cpu.kernel_parts import address_of, float64_at
from rowsparse.backends.cpu.map_kernels import words_at
from rowsparse.backends.cpu.records import places
from rowsparse.backends.cpu.scoring import SearchRecord, SpanRecord

SEARCH, SPAN = places(SearchRecord), places(SpanRecord)


@inlined
def _is_worse(score: float, key: int, other_score: float, other_key: int) -> bool:
    return (score < other_score) | ((score == other_score) & (key > other_key))


@inlined
def _replace_worst(heap: Int64Pointer, size: int, score: float, key: int) -> None:
    scores, place = float64_at(address_of(heap)), 0
    while 2 * place + 1 < size:
        left, right = 4 * place + 2, 2 * min(2 * place + 2, size - 1)
        child = left + 2 * _is_worse(scores[right], heap[right + 1], scores[left], heap[left + 1])
        if not _is_worse(scores[child], heap[child + 1], score, key):
            break
        scores[2 * place], heap[2 * place + 1] = scores[child], heap[child + 1]
        place = child >> 1
    scores[2 * place], heap[2 * place + 1] = score, key


def offer(search: Int64Pointer, heap: Int64Pointer, query: int, row: int, score_at: int) -> int:
    """Put a row into a query's heap, unless it is unused, left out, or no better than the worst."""
    starts = words_at(search[SEARCH.starts])
    number = lower_bound(starts, 0, search[SEARCH.span_count], row + 1) - 1
    span, row = advanced(words_at(search[SEARCH.spans]), len(SPAN) * number), row - starts[number]
    if span[SPAN.unused] and words_at(span[SPAN.unused])[row >> 6] >> (row & 63) & 1:
        return 0
    if span[SPAN.times] and words_at(span[SPAN.times] + row * span[SPAN.time_step])[0] < 0:
        return 0
    key = span[SPAN.first_id] + row
    if span[SPAN.keys]:
        key = words_at(span[SPAN.keys] + row * span[SPAN.key_step])[0]
    score = float64_at(score_at)[0]
    if not _is_worse(float64_at(address_of(heap))[0], heap[1], score, key):
        return 0
    if search[SEARCH.has_padding] and key == search[SEARCH.padding]:
        return 0
    bounds, excluded = words_at(search[SEARCH.bounds]), words_at(search[SEARCH.excluded])
    place = lower_bound(excluded, bounds[query], bounds[query + 1], key)
    if place == bounds[query + 1] or excluded[place] != key:
        _replace_worst(heap, search[SEARCH.size], score, key)
    return 0


def merge_and_sort(
    first: int, stop: int, heaps: Int64Pointer, sets: int, queries: int, size: int
) -> int:
    """Give the first set of heaps the best entries of all sets, and then sort those, best first."""
    for query in range(first, stop):
        heap = advanced(heaps, 2 * size * query)
        scores = float64_at(address_of(heap))
        for other in range(1, sets):
            for k in range(size * queries * other, size * queries * other + size):
                if _is_worse(scores[0], heap[1], scores[2 * k], heap[2 * k + 1]):
                    _replace_worst(heap, size, scores[2 * k], heap[2 * k + 1])
        for done in range(1, size):
            last, score, key = size - done, scores[0], heap[1]
            _replace_worst(heap, last, scores[2 * last], heap[2 * last + 1])
            scores[2 * last], heap[2 * last + 1] = score, key
    return 0
