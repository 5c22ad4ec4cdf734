"""What the backends' dense arrays have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowsparse.program.program import ADDRESS, PIECE, SCALAR, WITH_INDEX, Program


class DeviceArray:
    """A backend's array that is not NumPy's, but does what the layers above ask of one."""

    __slots__ = ()


DENSE_ARRAYS: Any = (np.ndarray, DeviceArray)


def cut(addresses: Sequence[int], counts: Sequence[int], itemsize: int, most: int) -> Any:
    """Cut arrays into pieces of at most `most` elements, in NumPy.

    Returns each piece's address, the elements before each piece, and the pieces before each array.
    """
    places, sizes = np.array(addresses), np.array([0, *counts])
    starts = sizes.cumsum()
    if sizes.max() <= most:
        return places, starts, np.arange(len(sizes))
    pieces = -(-sizes // most)
    firsts = pieces.cumsum()
    owner = np.repeat(np.arange(len(places)), pieces[1:])
    within = (np.arange(len(owner)) - firsts[owner]) * most
    return places[owner] + within * itemsize, np.append(starts[owner] + within, starts[-1]), firsts


def run_on_copies(
    run: Callable[..., None],
    arange: Callable[[int], Any],
    program: Program,
    operands: Sequence[Any],
    rows: int,
    width: int,
    groups: Any,
) -> None:
    """`run` with contiguous copies of strided operands. Of a table it copies only the rows met."""
    copies, results = list(operands), []
    for slot, (buffer, operand) in enumerate(zip(program.buffers, operands, strict=False)):
        if buffer.rows in (SCALAR, ADDRESS, PIECE):
            continue
        array, index = operand if buffer.rows in WITH_INDEX else (operand, None)
        if array.flags.c_contiguous:
            continue
        where: Any = ...
        if index is None:
            copy = copies[slot] = array.copy()
        else:
            where = index.clip(0)
            if not (buffer.wide and width > 1):
                where = np.unravel_index(where, array.shape)
            copy = array[where]
            copy = copy if copy.flags.c_contiguous else copy.copy()
            copies[slot] = copy, np.where(index < 0, -1, arange(len(index)))
        if slot in dict(program.stores):
            results.append((array, where, copy))
    run(program, copies, rows, width, groups)
    for array, where, copy in results:
        array[where] = copy
