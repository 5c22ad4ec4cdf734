"""Makes many calls of one row program in one launch, which reads their arguments from memory."""

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial, reduce
from operator import or_

import numpy as np
import torch

from rowsparse.backends.dense import patched_copies
from rowsparse.backends.gpu import host, tiling
from rowsparse.backends.gpu.kernel import Kernel
from rowsparse.backends.gpu.launch import kernel_for
from rowsparse.backends.gpu.render import CALL_HEADER, operand_words
from rowsparse.backends.interrupts import Launch, in_turn, once
from rowsparse.program.program import Program

_FORMATS = {"f": "d", "i": "q", "u": "Q"}


class CompiledProgram:
    """A row program's two batched kernels, of which one needs aligned arrays and has wider loads.

    Both are compiled and loaded here, so that neither can fail after another kernel has taken its
    part of a step.
    """

    def __init__(self, device: torch.device, program: Program, width: int):
        self._device, self._width, self._constants = device, width, program.runtime_constants
        words = [(name, program.buffers[slot]) for name, slot in operand_words(program.buffers)]
        formats = [_FORMATS[x.dtype.kind] if name == "number" else "q" for name, x in words]
        self._pack = struct.Struct("q" * len(CALL_HEADER) + "".join(formats)).pack
        self._integers = struct.Struct("q" * (len(CALL_HEADER) + len(words)))
        self._wide_arrays = [
            k for k, (name, x) in enumerate(words, len(CALL_HEADER)) if name == "array" and x.wide
        ]
        fits = width == 1 or width % tiling.VECTOR == 0
        self._variants = [
            kernel_for(program, tiling.ROWS, width, True, aligned and fits, aligned, False, True)
            for aligned in (False, True)
        ]
        if device.index is not None:  # The interpreter compiles nothing.
            for kernel, *_ in self._variants:
                kernel.load(device.index)

    def prepare(self, rows: int, words: Sequence[float], memory: object) -> "PreparedCalls":
        return PreparedCalls(self, self._pack(0, rows, *words, *self._constants), memory)

    def repeated(
        self,
        rows: int,
        words: Sequence[float],
        places: list[int],
        changes: np.ndarray,
        memory: object,
    ) -> "PreparedCalls":
        block = self.prepare(rows, words, None).block
        return PreparedCalls(self, patched_copies(block, len(CALL_HEADER), places, changes), memory)

    def launches(self, blocks: list[bytes]) -> Iterator[Launch]:
        """Yield at most two launches for some calls. The arguments of several are uploaded now."""
        host.refuse_capture(self._device)
        device, width, joined = self._device, self._width, b"".join(blocks)
        row_multiple = tiling.VECTOR if width == 1 else 1  # Wide loads then run across the rows.
        if len(joined) == self._integers.size:
            _, rows, *words = call = self._integers.unpack(joined)
            address_bits = reduce(or_, map(call.__getitem__, self._wide_arrays), 0)
            aligned = not (address_bits % tiling.ALIGNMENT or rows % row_multiple)
            kernel, height, across = self._variants[aligned]
            tasks = -(-rows // height) * across
            yield partial(kernel.launch, device, tasks, rows, 0, rows, width, 0, *words)
            return
        calls = np.frombuffer(joined, np.int64).reshape(-1, self._integers.size // 8)
        unaligned = (calls[:, self._wide_arrays] % tiling.ALIGNMENT).any(1)
        unaligned |= calls[:, 1] % row_multiple != 0
        for variant, is_chosen in zip(self._variants, (unaligned, ~unaligned), strict=True):
            if len(chosen := calls[is_chosen]):
                yield self._from_table(*variant, chosen)

    def _from_table(self, kernel: Kernel, height: int, across: int, calls: np.ndarray) -> Launch:
        """Number the thread blocks of some calls, upload those, and return their launch."""
        ends = (-(-calls[:, 1] // height) * across).cumsum()
        calls[1:, 0] = ends[:-1]
        table, unused = host.from_host(calls, self._device), [0] * (calls.shape[1] - 2)
        header = 0, len(calls), 0, self._width
        return lambda: kernel.launch(
            self._device, ends.item(-1), *header, table.data_ptr(), *unused
        )


_programs: dict[Hashable, CompiledProgram] = {}


def compiled(device: torch.device, program: Program, width: int) -> CompiledProgram:
    """Return one object for all equal programs, so that their calls can share a launch."""
    key = device, program.key, program.runtime_constants, width
    if key not in _programs:
        _programs[key] = CompiledProgram(device, program, width)
    return _programs[key]


class PreparedCalls:
    """A `Launch` of one or more calls of a program, which keeps `memory` alive."""

    __slots__ = ("_alone", "block", "memory", "program")

    def __init__(self, program: CompiledProgram, block: bytes, memory: object):
        self.program, self.block, self.memory = program, block, memory
        self._alone: Launch | None = None

    def __call__(self) -> None:
        self._alone = self._alone or _queueing({self.program: [self.block]}, None)
        self._alone()


def together(launches: Sequence[Launch]) -> Launch:
    """Join the calls of each program into at most two launches."""
    blocks, others = defaultdict(list), []
    for launch in launches:
        if type(launch) is PreparedCalls:
            blocks[launch.program].append(launch.block)
        else:
            others.append(launch)
    return in_turn([_queueing(blocks, launches), *others])


def _queueing(blocks: dict[CompiledProgram, list[bytes]], memory: object) -> Launch:
    host.fetch_waiting()
    launches = [x for program, calls in blocks.items() for x in program.launches(calls)]

    def queue(_memory: object) -> None:
        for launch in launches:
            launch()

    return once(partial(queue, memory))
