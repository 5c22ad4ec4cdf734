"""Kernel calls that are ready to be made, and the native loop that makes many of them in one.

Every block of arguments starts with `BLOCK_HEADER`: the counter from which threads claim tasks,
the address of the kernel, and the block's size in bytes. So blocks can be joined end to end.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from rowsparse.backends.cpu import blas, native, threads
from rowsparse.backends.cpu.assembler import Assembler
from rowsparse.backends.interrupts import Launch, in_turn

BLOCK_HEADER = ("next", "function", "size")
PER_THREAD = 1 << 16  # elements below which waking another thread does not pay
# That threshold for Python's thread pool, which is used without OpenMP. Waking one of its threads
# takes 45 us or more, which is the time that the cheapest kernels take for 2**18 elements.
PER_POOL_THREAD = 1 << 20

TASKS_PER_THREAD = 4  # evens out threads, yet keeps them from faulting in the same huge page
END = bytes(8 * len(BLOCK_HEADER))
MOST_ARGUMENTS = 12  # of a function that `single_task` calls
_SINGLE_TASK = struct.Struct(f"{len(BLOCK_HEADER) + 1 + MOST_ARGUMENTS}q")


class NativeKernel(NamedTuple):
    """The machine code of a function `void kernel(int64 *block)`."""

    address: int
    call: Callable[[bytes], None]

    @classmethod
    def compile(cls, text: str) -> "NativeKernel":
        """Compile LLVM IR whose function is called `kernel`."""
        return cls.at(native.function_address(text, lambda: (text, "kernel")))

    @classmethod
    def at(cls, address: int) -> "NativeKernel":
        """Return the kernel whose code is at that address."""
        return cls(address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address))


def tasks_for(work: int) -> int:
    """Return the number of tasks into which to divide work on about that many elements."""
    workers = min(threads.get_num_threads(), work // PER_THREAD) if work >= 2 * PER_THREAD else 1
    return workers * TASKS_PER_THREAD if workers > 1 else 1


def fewest_shared() -> int:
    """Return the least work that threads share. It is more while those of BLAS hold the cores."""
    return blas.WORTH_A_WAIT if blas.is_spinning() else 2 * PER_THREAD


class KernelLaunch:
    """A `Launch` of one kernel. A second call finds that all its tasks have been claimed.

    Attributes:
        work: About how many elements the kernel goes through.
        tasks: The number of threads that it can keep busy.
        memory: Whatever has to stay alive until the call, since the block holds only addresses.
    """

    __slots__ = ("block", "kernel", "memory", "tasks", "work")

    def __init__(self, kernel: NativeKernel, block: bytes, work: int, tasks: int, memory: object):
        self.kernel, self.block, self.memory = kernel, block, memory
        self.work, self.tasks = work, tasks

    def __call__(self) -> None:
        if self.tasks == 1 or self.work < fewest_shared():
            return self.kernel.call(self.block)
        count, team = threads.counts()
        busy = self.work // (PER_THREAD if team else PER_POOL_THREAD) or 1
        workers = min(count, busy, self.tasks)
        if workers == 1 or workers >= team:
            return threads.in_parallel(self.kernel.call, self.block, workers)
        start = ctypes.cast(self.block, ctypes.c_void_p).value  # type: ignore[arg-type]
        block = _call_block(self.kernel.address, [start or 0], workers)
        return threads.in_parallel(caller().call, block, team)


def together(launches: Sequence[Launch]) -> Launch:
    """Join independent launches into one, so that threads are woken only once for all of them.

    The blocks of arguments are put end to end. Each thread goes through every block, and runs the
    tasks that no other has claimed. Launches that are not native kernels run afterwards, in order.
    """
    if len(launches) == 1:
        return launches[0]
    blocks, work, tasks, others, loop = [], 0, 0, [], block_loop()
    for launch in launches:
        if type(launch) is KernelLaunch:
            blocks.append(launch.block[: -len(END)] if launch.kernel is loop else launch.block)
            work, tasks = work + launch.work, tasks + launch.tasks
        else:
            others.append(launch)
    joined = in_one_loop(blocks, work, tasks, launches)
    return in_turn([joined, *others]) if others else joined


def in_one_loop(blocks: list[bytes], work: int, tasks: int, memory: object) -> KernelLaunch:
    """Return a launch that calls the kernel of each block."""
    return KernelLaunch(block_loop(), b"".join([*blocks, END]), work, tasks, memory)


def single_task(function: int, arguments: Sequence[int], work: int) -> KernelLaunch:
    """Return a launch that calls the native function at that address once, with int64 arguments."""
    return KernelLaunch(caller(), _call_block(function, arguments), work, 1, None)


def _call_block(function: int, arguments: Sequence[int], callers: int = 1) -> bytes:
    """Return the block for `caller`, by which at most `callers` threads call `function`."""
    words = function, *arguments, *[0] * (MOST_ARGUMENTS - len(arguments))
    return _SINGLE_TASK.pack(1 - callers, caller().address, _SINGLE_TASK.size, *words)


@cache
def block_loop() -> NativeKernel:
    """Return the kernel that calls the kernel of each block, up to the block `END`."""
    asm = Assembler()
    cursor = asm.variable("ptr")
    asm.do(f"store ptr %block, ptr {cursor}")
    with asm.forever() as label:
        block = asm.let(f"load ptr, ptr {cursor}")
        function = asm.let(f"load ptr, ptr {asm.offset(block, BLOCK_HEADER.index('function'), 8)}")
        asm.leave_unless(label, asm.let(f"icmp ne ptr {function}, null"))
        asm.do(f"call void {function}(ptr {block})")
        size = asm.let(f"load i64, ptr {asm.offset(block, BLOCK_HEADER.index('size'), 8)}")
        asm.do(f"store ptr {asm.offset(block, size, 1)}, ptr {cursor}")
    return NativeKernel.compile(asm.finish())


@cache
def caller() -> NativeKernel:
    """Return a kernel that calls the function in a block from `_call_block`, with its arguments.

    It always passes `MOST_ARGUMENTS` words. C's calling convention lets a function ignore the
    surplus.
    """
    asm = Assembler()
    task = asm.let("atomicrmw add ptr %block, i64 1 monotonic")
    with asm.when(asm.let(f"icmp sle i64 {task}, 0")):
        first, *rest = (
            asm.offset("%block", len(BLOCK_HEADER) + k, 8) for k in range(1 + MOST_ARGUMENTS)
        )
        arguments = ", ".join("i64 " + asm.let(f"load i64, ptr {place}") for place in rest)
        asm.let(f"call i64 {asm.let(f'load ptr, ptr {first}')}({arguments})")
    return NativeKernel.compile(asm.finish())
