"""Grouping, merging and searching of ids. Index arrays are contiguous int64, never negative."""

import ctypes
import importlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from rowsparse.backends.cpu import native
from rowsparse.backends.cpu.memory import Array, address

# A bitmap of all ids beats sorting while it is not much longer than the ids, and stays in cache.
_WORDS_PER_ID = 2
_MOST_WORDS = 1 << 18


@cache
def _index_kernel(name: str, arguments: int) -> Any:
    def generate() -> tuple[str, str]:
        index_kernels = importlib.import_module(f"{__package__}.index_kernels")
        return index_kernels.to_llvm(getattr(index_kernels, name))

    source = name + files(__package__).joinpath("index_kernels.py").read_text("utf-8")
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (arguments + 1))
    return signature(native.function_address(source, generate))


def _call(name: str, *args: Array | int) -> int:
    return _index_kernel(name, len(args))(*[a if isinstance(a, int) else address(a) for a in args])


def _ints(n: int) -> Array:
    return np.empty(n, np.int64)


def _first(array: Array, n: int) -> Array:
    """The first `n` of an array that we own, with the memory of the rest given back."""
    array.resize(n, refcheck=False)
    return array


def _segments(keys: Array, shift: int) -> tuple[Array, Array, Array]:
    distinct, starts = _ints(len(keys) + 1), _ints(len(keys) + 1)
    count = _call("unpack", keys, len(keys), shift, distinct, starts)
    return _first(distinct, count), starts[: count + 1], keys


def compact(mask: Array) -> tuple[Array, int]:
    """The places where `mask` is set, and their number. A GPU pads them with `len(mask)`."""
    places = np.flatnonzero(mask)
    return places, len(places)


def sort_into_segments(
    ids: Array, limit: int, labels: Array | None = None, end: int | None = None
) -> tuple[Array, Array, Array]:
    """Sort `ids`, all below `limit`, into runs of equal ones, which keep their order.

    Returns the distinct ids, where each run starts, and the label of each entry in sorted order.
    Labels are the positions unless given. The entries from `end` on, a `promise`, are left out.
    """
    ids = ids[:end]
    n, words = len(ids), -(-limit // 64)
    if words <= min(_WORDS_PER_ID * n, _MOST_WORDS):
        marks, distinct, starts, out = (
            np.zeros(2 * words, np.int64),
            _ints(n),
            _ints(n + 2),
            _ints(n),
        )
        given = (0, False) if labels is None else (labels, True)
        count = _call("bucket", ids, *given, n, marks, words, _ints(n), distinct, starts, out)
        return _first(distinct, count), starts[: count + 1], out
    shift = n.bit_length()
    if limit.bit_length() + shift > 63:  # id and position do not fit a word for the vectorized sort
        order = ids.argsort(kind="stable")
        distinct, starts, _ = _segments(ids[order], 0)
    else:
        keys = ids << shift
        keys |= np.arange(n)
        keys.sort()
        distinct, starts, order = _segments(keys, shift)
    return distinct, starts, order if labels is None else labels[order]


def merge_rows(
    indices: Sequence[Array], data: Sequence[Array], limit: int
) -> tuple[Array, Array, Any]:
    """Merge the sorted `indices` of several arrays with rows of one size.

    Returns the distinct ids, where each one's run starts, and the operand of an `ADDRESS` buffer
    that reads the rows of `data` in that order.
    """
    data = [np.ascontiguousarray(rows) for rows in data]
    size = max(1, *(rows[:1].nbytes for rows in data))
    places = [np.arange(address(rows), address(rows) + len(rows) * size, size) for rows in data]
    distinct, starts, labels = sort_into_segments(
        np.concatenate(indices), limit, np.concatenate(places)
    )
    return distinct, starts, (data, labels)


def stamp(stamps: Array, ids: Array, now: int) -> tuple[Array, Array]:
    """Set the int32 `stamps` of `ids` to `now`. Returns distinct ids, and the stamps they had.

    Those that had `now` already may be left out.
    """
    rows, before = _ints(len(ids)), _ints(len(ids))
    count = _call("stamp", stamps, ids, len(ids), now, rows, before)
    return rows[:count], before[:count]


def arange(count: int) -> Array:
    return np.arange(count, dtype=np.int64)


def segment_ids(starts: Array, count: int) -> Array:
    """For each of the `count` entries, the number of its group."""
    out = _ints(count)
    out[starts[-1] :] = 0
    _call("segment_ids", starts, len(starts) - 1, out)
    return out


def _one_group(ids: Array, starts: Array | None) -> Array:
    return np.array([0, len(ids)]) if starts is None else starts


def merge(
    a: Array, a_starts: Array | None, b: Array, b_starts: Array | None, union: bool
) -> tuple[Array, Array, Array, Array]:
    """The union or intersection of two sorted id arrays, group by group if they have starts.

    Returns the ids, their groups' starts, and each id's position in `a` and in `b`, or -1.
    """
    a_starts, b_starts = _one_group(a, a_starts), _one_group(b, b_starts)
    most = len(a) + len(b) if union else min(len(a), len(b)) + 1
    out, starts, in_a, in_b = _ints(most), _ints(len(a_starts)), _ints(most), _ints(most)
    n = _call("merge", a, a_starts, b, b_starts, len(starts) - 1, union, out, starts, in_a, in_b)
    return _first(out, n), starts, in_a[:n], in_b[:n]


def find(ids: Array, id_starts: Array | None, among: Array, starts: Array | None) -> Array:
    """The position of each of `ids` in the sorted `among`, or -1; group by group, given starts."""
    id_starts, starts, out = _one_group(ids, id_starts), _one_group(among, starts), _ints(len(ids))
    _call("find", ids, id_starts, among, starts, len(starts) - 1, out)
    return out
