"""`top_k` for arrays and published tables, and the checks that it shares with PyTorch's."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rowsparse.arrays.keys import as_key_array, checked_integer
from rowsparse.arrays.reads import note_reads
from rowsparse.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, is_bfloat16
from rowsparse.kernels.top_k import Candidates, Request, Search, Span, as_results, best_entries

_CONVERTED_AT_ONCE = 1 << 18  # values


def _is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def checked_request(queries: Any, k: Any, exclude: Any, width: int, dtype: DType) -> Request:
    """Check the arguments of a search among rows of that width and type. `queries` is an array."""
    k = checked_integer(k, "k", 0, sys.maxsize)
    if not (_is_float(queries.dtype) or queries.dtype.kind in "iu"):
        raise TypeError(f"queries must hold real numbers, not {queries.dtype}")
    if queries.shape[-1:] != (width,):
        raise ValueError(
            f"queries must have the shape (..., {width}), as the table's rows have that width, "
            f"not {queries.shape}"
        )
    is_double = any(x.kind == "f" and x.itemsize >= 8 for x in (queries.dtype, dtype))
    matrix = queries.reshape(math.prod(shape := queries.shape[:-1]), width)
    return Request(matrix, k, *_exclusions(exclude, shape), FLOAT64 if is_double else FLOAT32)


def _exclusions(exclude: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's sorted keys, joined, and the bounds between them."""
    count = math.prod(shape)
    if exclude is None:
        return np.zeros(1, INT64), np.zeros(count + 1, INT64)
    if not isinstance(exclude, np.ndarray | Sequence) or isinstance(exclude, str | bytes):
        raise TypeError(
            f"exclude must be a matrix or a list of arrays, not {type(exclude).__name__}"
        )
    is_ragged = not isinstance(exclude, np.ndarray) or (exclude.dtype, exclude.ndim) == (object, 1)
    if is_ragged and len(shape) == 1:
        lists = [_excluded_keys(x) for x in exclude]
        if len(lists) != count or any(x.ndim != 1 for x in lists):
            raise ValueError(f"exclude must have a vector of keys for each of the {count} queries")
        for keys in lists:
            keys.sort()
        bounds = np.cumsum([0, *map(len, lists)], dtype=INT64)
        return np.concatenate([*lists, np.zeros(1, INT64)]), bounds
    keys = _excluded_keys(exclude)
    if not keys.ndim or keys.shape[:-1] != shape:
        raise ValueError(
            f"exclude must have a vector of keys for each query, so the shape "
            f"({''.join(f'{n}, ' for n in shape)}n), not {keys.shape}"
        )
    keys.sort()
    return keys, keys.shape[-1] * np.arange(count + 1, dtype=INT64)


def _excluded_keys(keys: Any) -> np.ndarray:
    try:
        return as_key_array(keys)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in exclude, {error}") from None


def _add_array(table: np.ndarray, search: Search) -> None:
    """Add an array's rows where they lie, or a piece at a time if kernels cannot read its type."""
    if table.flags.aligned and (table.dtype in FLOATS or is_bfloat16(table.dtype)):
        return search.add(Candidates([Span(table)]))
    step = -(-_CONVERTED_AT_ONCE // max(table.shape[1], 1))
    for first in range(0, len(table), step):
        search.add(Candidates([Span(table[first : first + step].astype(FLOAT64), first)]))


def top_k(
    queries: Any, table: Any, k: int, *, exclude: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` rows of a table that have the largest inner products with each query.

    The search is exact, and reads the rows where they lie. It needs no PyTorch, and memory for
    neither all scores nor a copy of the table. Each score is summed in float64 and then rounded,
    so the result does not depend on the number of threads, or on the other queries.

    Args:
        queries: An array of the shape `(..., width)`.
        table: A NumPy matrix of floats, or a table from `load_tables`.
        k: The number of rows to find for each query.
        exclude: Each query's keys to leave out, as an integer array of the shape `(..., n)`, or for
            a matrix of queries, as a list of arrays. Keys that the table lacks are ignored.

    Returns:
        The scores and the int64 keys, both of the shape `(..., k)`. The best come first, and among
        equal scores the smaller key. The keys of an array or a fixed table are row numbers. Scores
        are float64 if the queries or the rows are, and otherwise float32.

        A published table's padding row never appears, nor does a row whose score is NaN or `-inf`.
        If too few rows remain, the last places have the score `-inf` and the key -1.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the shapes do not fit, or `k` is negative.

    Example:
        >>> import numpy as np
        >>> import rowsparse as rs
        >>> items = np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 1.0]])
        >>> rs.top_k([[1.0, 1.0]], items, 2)
        (array([[4., 2.]]), array([[2, 1]]))
        >>> rs.top_k([[1.0, 1.0]], items, 3, exclude=[[2]])
        (array([[  2.,   1., -inf]]), array([[ 1,  0, -1]]))
    """
    if hasattr(table, "_candidates"):
        rows, padding = table._candidates()
        height, width, dtype = rows.count, rows.layout.width, FLOAT32
        scan = partial(Search.add, rows=rows)
    elif not isinstance(table, np.ndarray) or isinstance(table, np.ma.MaskedArray):
        raise TypeError(
            f"table must be a NumPy array or a table from load_tables, not {type(table).__name__}; "
            "rowsparse.torch.top_k takes modules and tensors"
        )
    elif not _is_float(table.dtype):
        raise TypeError(f"table must hold floats, not {table.dtype}")
    elif table.ndim != 2:
        raise ValueError(f"table must be a matrix, but has the shape {table.shape}")
    else:
        (height, width), dtype, padding = table.shape, table.dtype, None
        scan = partial(_add_array, np.asarray(table))
    request = checked_request(queries := np.asarray(queries), k, exclude, width, dtype)
    entries = best_entries(request, height, padding, scan)
    note_reads((queries, table, exclude), (entries,))
    return as_results(entries.reshape(*queries.shape[:-1], request.k), request.dtype)
