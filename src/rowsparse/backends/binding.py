"""Binds a row program once, so that a launch only fills in what has changed since.

Every change in place goes through here, on both backends: updates, catch-up and their bookkeeping.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowsparse.backends import backend
from rowsparse.backends.dense import DENSE_ARRAYS, DenseArray, run_on_copies
from rowsparse.backends.interrupts import Launch, once
from rowsparse.program.program import Program


class Placeholder(NamedTuple):
    """Stands for the argument at this position among those that each launch is given."""

    position: int


_Word: TypeAlias = Placeholder | DenseArray | float
BoundOperand: TypeAlias = _Word | tuple[_Word, _Word]  # a pair is an array with its index


def placeholders(count: int) -> list[Placeholder]:
    """Return a placeholder for each of the first `count` arguments."""
    return [Placeholder(k) for k in range(count)]


def flattened(operands: Sequence[Any]) -> Iterator[Any]:
    """Yield the operands, with each pair of an array and its index as two items."""
    for x in operands:
        yield from x if type(x) is tuple else (x,)


def _is_strided(x: object) -> bool:
    return isinstance(x, DENSE_ARRAYS) and not x.flags.c_contiguous


class BoundProgram:
    """A program that has no group sums, compiled for the current backend, with its operands.

    A launch reads no operand before it is called, and runs every row exactly once.

    Args:
        program: What to run.
        width: The length of a row.
        operands: As for `Backend.run`, but a `Placeholder` may stand for any array or number. The
            arrays that are given here are kept alive, and their memory must stay where it is.
    """

    def __init__(self, program: Program, width: int, operands: Sequence[BoundOperand]):
        self._backend, self._program, self._width = backend(), program, width
        self._kernel, self._operands = self._backend.compiled(program, width), operands
        words = list(flattened(operands))
        fixed = [x for x in words if type(x) is not Placeholder]
        self._has_strided, self._fixed = any(map(_is_strided, fixed)), self._words(fixed)
        # A launch picks its words from its arguments, which are followed by the fixed words.
        places = iter(range(-len(fixed), 0))
        picks = self._picks = [
            x.position if type(x) is Placeholder else next(places) for x in words
        ]
        self._pick = itemgetter(*picks) if len(picks) > 1 else lambda x: [x[k] for k in picks]

    def _words(self, values: Sequence[Any]) -> list[float]:
        return [self._backend.address(x) if isinstance(x, DENSE_ARRAYS) else x for x in values]

    def at_addresses(self, rows: int, words: Sequence[float], memory: object) -> Launch:
        """Return a launch whose arguments are numbers, and the addresses of contiguous arrays.

        It keeps `memory` alive. The fixed arrays must be contiguous too.
        """
        return self._kernel.prepare(rows, self._pick((*words, *self._fixed)), memory)

    def repeated(
        self, rows: int, columns: Sequence[Sequence[int]], numbers: Sequence[float], memory: object
    ) -> Launch:
        """Return one launch that runs the program several times, with different leading arguments.

        The leading arguments are integers, such as addresses, and `columns[k][i]` is argument `k`
        of run `i`. The remaining arguments, `numbers`, are the same for all runs. The runs must not
        depend on each other, and their arrays must be contiguous.
        """
        places = [k for k, pick in enumerate(self._picks) if 0 <= pick < len(columns)]
        changes = np.array([columns[self._picks[k]] for k in places], np.int64).T
        words = self._pick((*[column[0] for column in columns], *numbers, *self._fixed))
        return self._kernel.repeated(rows, words, places, changes, memory)

    def prepare(
        self, rows: int, arrays: Sequence[DenseArray] = (), numbers: Sequence[float] = ()
    ) -> Launch:
        """Return a launch over `rows` rows, whose arguments are `arrays` and then `numbers`."""
        is_contiguous = not self._has_strided
        for x in arrays:
            is_contiguous &= x.flags.c_contiguous
        if is_contiguous:
            words = self._pick((*map(self._backend.address, arrays), *numbers, *self._fixed))
            return self._kernel.prepare(rows, words, (arrays, self._operands))
        arguments = [*arrays, *numbers]

        def filled(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(filled, x))
            return arguments[x.position] if type(x) is Placeholder else x

        def run(copies: Sequence[Any]) -> None:
            self._kernel.prepare(rows, self._words(list(flattened(copies))), copies)()

        operands, arange = list(map(filled, self._operands)), self._backend.arange
        return once(partial(run_on_copies, run, arange, self._program, operands, self._width))
