"""Makes many calls of one row program in one launch, which reads their arguments from memory."""

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from rowsparse.backends.dense import patched_copies
from rowsparse.backends.gpu import host, tiling
from rowsparse.backends.gpu.launch import kernel_for
from rowsparse.backends.gpu.render import CALL_HEADER, operand_words
from rowsparse.backends.interrupts import Launch, in_turn, once
from rowsparse.program.program import Program

_FORMATS = {"f": "d", "i": "q", "u": "Q"}


class CompiledProgram:
    """A row program's two batched kernels, of which one needs aligned arrays and has wider loads.

    Both are compiled and loaded here, by a launch with no rows, so that neither can fail after
    another kernel has taken its part of a step.
    """

    def __init__(self, device: torch.device, program: Program, width: int):
        self._device, self._width, self._constants = device, width, program.runtime_constants
        words, self._variants = list(operand_words(program.buffers)), []
        self._size = len(CALL_HEADER) + len(words)
        self._arrays = [k for k, x in enumerate(words, len(CALL_HEADER)) if x[0] == "array"]
        formats = (
            _FORMATS[program.buffers[slot].dtype.kind] if name == "number" else "q"
            for name, slot in words
        )
        self._pack = struct.Struct("q" * len(CALL_HEADER) + "".join(formats)).pack
        for aligned in (False, True):
            fits = aligned and (width == 1 or width % tiling.VECTOR == 0)
            tile = tiling.choose_tiling(program, tiling.ROWS, width, True, fits, False)
            tile = tile._replace(batched=True, aligned_arrays=aligned)
            self._variants.append(kernel_for(program, tile, width))
        if device.index is not None:  # The interpreter compiles nothing.
            # Every word is the address of zeros, in case the program loads a single value.
            zeros = torch.zeros(width + 1, dtype=torch.int64, device=device)
            call = np.array([0] * len(CALL_HEADER) + [zeros.data_ptr()] * len(words))
            for kernel, *_ in self._variants:
                kernel.launch(device, 1, 1, width, host.from_host(call, device))

    def prepare(self, rows: int, words: Sequence[float], memory: object) -> "Call":
        return Call(self, self._pack(0, rows, *words, *self._constants), memory)

    def repeated(
        self,
        rows: int,
        words: Sequence[float],
        places: list[int],
        changes: np.ndarray,
        memory: object,
    ) -> "Call":
        block = self.prepare(rows, words, None).block
        return Call(self, patched_copies(block, len(CALL_HEADER), places, changes), memory)

    def launches(self, blocks: list[bytes]) -> Iterator[Launch]:
        """Upload the arguments of some calls, and yield one launch for each kernel that has any."""
        calls = np.frombuffer(b"".join(blocks), np.int64).reshape(-1, self._size)
        is_aligned = ~(calls[:, self._arrays] % tiling.ALIGNMENT).any(1)
        if self._width == 1:  # Wide loads then run across the rows.
            is_aligned &= calls[:, 1] % tiling.VECTOR == 0
        for aligned, (kernel, height, across) in enumerate(self._variants):
            if len(chosen := calls[(is_aligned == aligned) & (calls[:, 1] > 0)]):
                ends = (-(-chosen[:, 1] // height) * across).cumsum()
                chosen[1:, 0] = ends[:-1]
                arguments = len(chosen), self._width, host.from_host(chosen, self._device)
                yield partial(kernel.launch, self._device, ends.item(-1), *arguments)


_programs: dict[Hashable, CompiledProgram] = {}


def compiled(device: torch.device, program: Program, width: int) -> CompiledProgram:
    """Return one object for all equal programs, so that their calls can share a launch."""
    key = device, program.key, program.runtime_constants, width
    if key not in _programs:
        _programs[key] = CompiledProgram(device, program, width)
    return _programs[key]


class Call:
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
        if type(launch) is Call:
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
