"""Prepares row programs for the kernels that call them with no Python in between."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowsparse.backends.binding import BoundOperand, Placeholder, flattened
from rowsparse.backends.cpu.index import Kernels
from rowsparse.backends.cpu.launch import block_layout, kernel_for
from rowsparse.backends.cpu.memory import address
from rowsparse.backends.cpu.records import Loop, places
from rowsparse.backends.cpu.render import HEADER
from rowsparse.program.program import Program

WIDEST = 1 << 12  # A callable program sums rows on the stack, so theirs may be no longer.

step_kernels = Kernels("step_kernels")


class CallableProgram:
    """A row program for one width with its operands, in the form that `records.Loop` describes.

    Args:
        program: What to run.
        width: The length of a row, from 1 to `WIDEST`.
        operands: As for `BoundProgram`. The arrays among them must be contiguous, and be kept alive
            by the caller.
        ragged: Whether the program reduces groups that are given by their starts.

    Attributes:
        address: Where the record is, for as long as this object lives.
    """

    def __init__(
        self, program: Program, width: int, operands: Sequence[BoundOperand], ragged: bool = False
    ):
        layout, loop = block_layout(program), places(Loop)
        rows, groups, starts = (Placeholder(k - len(loop)) for k in loop)
        header: dict[str, Any] = {
            **{"function": kernel_for(program, width, ragged).address, "size": layout.size},
            **{"tasks": 1, "rows": rows, "width": width},
            **({"groups": groups, "starts": starts} if ragged else {"groups": 1}),
            "group_size": rows,
        }
        words = [*(header.get(name, 0) for name in HEADER), *flattened(operands)]
        words += program.runtime_constants
        picks = [x.position + len(loop) if type(x) is Placeholder else -1 for x in words]
        fixed = [0 if type(x) is Placeholder else x for x in words]
        block = layout.pack(*[address(x) if type(x) is np.ndarray else x for x in fixed])
        self._record = np.concatenate([[len(words)], np.frombuffer(block, np.int64), picks])
        self.address = address(self._record)
