"""Helps to write and launch a kernel that is no row program, straight in LLVM IR."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rowsparse.backends.cpu import builtin
from rowsparse.backends.cpu.assembler import Assembler, Word
from rowsparse.backends.cpu.batch import BLOCK_HEADER, PER_THREAD, KernelLaunch, NativeKernel
from rowsparse.backends.cpu.memory import address


class Writer(Assembler):
    """An assembler for a kernel whose block holds its number of tasks, and the words `names`."""

    def __init__(self, *names: str):
        super().__init__()
        places = enumerate(("tasks", *names), len(BLOCK_HEADER))
        self.words = {name: self.word("%block", k) for k, name in places}

    def word(self, pointer: str, k: Word) -> str:
        """Load word `k` of the int64 array at `pointer`."""
        return self.let(f"load i64, ptr {self.offset(pointer, k, 8)}")

    def pointer(self, name: str) -> str:
        """Return the word `name` as a pointer."""
        return self.let(f"inttoptr i64 {self.words[name]} to ptr")

    @contextmanager
    def tasks(self) -> Iterator[str]:
        """Repeat the `with` block for the tasks that this thread claims, and yield each."""
        with self.forever() as label:
            task = self.let("atomicrmw add ptr %block, i64 1 monotonic")
            self.leave_unless(label, self.let(f"icmp slt i64 {task}, {self.words['tasks']}"))
            yield task

    def share(self, total: str, k: str, shares: str) -> list[str]:
        """Return the start and the stop of the `k`th of some equal shares of `total` items."""
        ends = [self.let(f"mul i64 {total}, {end}") for end in (k, self.let(f"add i64 {k}, 1"))]
        return [self.let(f"udiv i64 {end}, {shares}") for end in ends]

    def rows_of(self, indptr: str, height: str, first: str, stop: str) -> list[str]:
        """Return the start and the stop of the CSR rows that begin in a range of entries."""
        return [self.lower_bound(height, lambda r: self.word(indptr, r), k) for k in (first, stop)]


class WrittenKernel:
    """The compiled kernel of a `Writer`."""

    def __init__(self, writer: Writer):
        self._kernel = NativeKernel.compile(writer.finish())
        self._layout = struct.Struct(f"{len(BLOCK_HEADER) + len(writer.words)}q")
        self._directly = builtin.wrap(self._kernel.address, takes_block=True)

    def launch(self, work: int, tasks: int, *arguments: np.ndarray | int) -> None:
        """Run tasks that go through about `work` elements in all. Arrays must be contiguous."""
        if tasks == 1 or work < 2 * PER_THREAD:
            has_run = self._directly(0, 0, 0, tasks, *arguments)
            assert has_run, "an array is not contiguous"
            return
        words = (address(x) if isinstance(x, np.ndarray) else x for x in arguments)
        block = self._layout.pack(0, self._kernel.address, self._layout.size, tasks, *words)
        KernelLaunch(self._kernel, block, work, tasks, None)()
