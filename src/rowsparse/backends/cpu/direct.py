"""Launches of row programs that are too small for a second thread, with no Python in them."""

import struct
from collections.abc import Callable
from functools import partial

from rowsparse.backends.cpu import builtin
from rowsparse.backends.cpu.batch import PER_THREAD
from rowsparse.backends.cpu.launch import _compiled_width, block_layout, kernel_for
from rowsparse.backends.cpu.render import LANES
from rowsparse.program.program import INDEXED, Program


class DirectLaunch:
    """A row program's kernel for one width, as a built-in function.

    Attributes:
        call: Takes the number of rows, the width, the rows in a group, the number of groups, two
            zeros, an operand for each buffer, and then `constants`. A scalar operand is a Python
            float or int, as its buffer's type is. If an array is not contiguous, it runs nothing
            and returns 0. The kernel is compiled by the first call.
        constants: The bits of the program's runtime constants.
        most_rows: The number of rows beyond which an ordinary launch is needed. It is 0 for a
            kernel that needs scratch memory, or has too many arguments.
    """

    __slots__ = ("call", "constants", "most_rows")
    call: Callable[..., int]

    def __init__(self, program: Program, width: int):
        own_width, layout = _compiled_width(width), block_layout(program)

        def first_call(*words: object) -> int:
            address = kernel_for(program, own_width, False).address
            self.call = partial(builtin.wrap(address, takes_block=True), 0, address, layout.size, 1)
            return self.call(*words)

        self.call = first_call
        count = len(program.runtime_constants)
        codes = layout.format[len(layout.format) - count :]
        self.constants = struct.unpack(f"{count}q", struct.pack(codes, *program.runtime_constants))
        scattered = any(buffer.rows == INDEXED for buffer in program.buffers)
        needs_scratch = not own_width and any(step.op == "column" for step in program.code)
        if needs_scratch or not width or layout.size > 8 * builtin.MOST_WORDS:
            self.most_rows = 0
        else:
            self.most_rows = 2 * PER_THREAD // (max(width, LANES // 2) if scattered else width)
