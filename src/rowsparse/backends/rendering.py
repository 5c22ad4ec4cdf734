"""The bookkeeping that the LLVM and Triton renderers share."""

import math
from collections.abc import Container, Hashable, Iterable

import numpy as np

from rowsparse.dtypes import FLOATS
from rowsparse.program.program import Program


class Renderer:
    """A base class that knows when each instruction can be evaluated. Subclasses write the text.

    Attributes:
        sums: The positions of the reductions down the rows of a group.
        row_stores: The `(slot, position)` of each store that is made at every row.
        group_stores: The `(slot, position)` of each store that needs `sums`, and so is made at
            a group's end.
        repeats: The slot that says how often the program runs on each row, if it repeats.
    """

    skips_rows: bool  # whether the guard of a row reduction is evaluated; see `skip_unless`

    def __init__(self, program: Program):
        self.code, self.buffers, self.sums = program.code, program.buffers, program.group_sums
        self.repeats = program.repeats
        needs_sums = set(self.sums)
        for i, step in enumerate(self.code):
            if not needs_sums.isdisjoint(step.args):
                needs_sums.add(i)
        self.row_stores = [(slot, i) for slot, i in program.stores if i not in needs_sums]
        self.group_stores = [(slot, i) for slot, i in program.stores if i in needs_sums]

    def missing(self, wanted: Iterable[int], known: Container[Hashable]) -> list[int]:
        """Return the instructions that `wanted` needs and that are not yet `known`, in order."""
        missing, stack = set(), list(wanted)
        while stack:
            i = stack.pop()
            if i not in missing and i not in known:
                missing.add(i)
                op, _, args, _ = self.code[i]
                if i not in self.sums:  # a group sum's terms were already added up, row by row
                    stack.extend(args[:1] if op == "row" and not self.skips_rows else args)
        return sorted(missing)

    def neutral(self, i: int) -> float:
        """Return the value that the reduction at position `i` starts from."""
        _, dtype, _, combine = self.code[i]
        if combine != "max":
            return 0
        return -math.inf if dtype in FLOATS else np.iinfo(dtype.name).min
