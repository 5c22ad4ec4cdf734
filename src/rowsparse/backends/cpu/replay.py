"""Replays a recording in one native call, for any sizes that meet its assumptions.

All its words lie in a *frame*, which one call at a time borrows. Each array lies in a *slot* of
memory, which arrays share if they are not needed at the same time. A result has its own, which is
new at every call. The native call returns to Python in between only if a slot is large or has the
wrong size, and to ask about threads if a launch is large enough for them.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np

from rowsparse.backends.cpu import batch, builtin, records, threads
from rowsparse.backends.cpu.index import kernel_address
from rowsparse.backends.cpu.memory import ALIGNED_FROM, address, empty
from rowsparse.backends.cpu.recorded_array import RecordedArray
from rowsparse.backends.cpu.recorder import Instruction, Recorder
from rowsparse.backends.cpu.records import NEEDS_COUNTS, NEEDS_MEMORY, REFUSED, places
from rowsparse.backends.cpu.sharing import Timing, sharing
from rowsparse.sizes import Assumptions, Quotient, Size, Terms, Variable, terms_of, variables_in

_FRAME = places(records.Frame)
_STATUS, _POSITION, _SHAREABLE = _FRAME.status, _FRAME.position, _FRAME.shareable
_BYTE = np.dtype(np.uint8)
_LARGE = 1 << 21  # bytes from which a slot is allocated when it is needed, and is not kept
_WORDS_AT_ONCE = builtin.MOST_WORDS - len(records.Entry._fields)


@cache
def _enter() -> Callable[..., int]:
    """Return the native call, which takes the words of an `Entry`."""
    return builtin.wrap(kernel_address("replay", "replay_kernels"), takes_block=True)


def _slots(instructions: Sequence[Instruction], results: Sequence[Variable]) -> dict[Variable, int]:
    """Return the slot of each allocation. The first slots are those of the `results`."""
    last_use: dict[Variable, int] = {}
    launch = 0
    for k, (kind, _, args) in reversed(list(enumerate(instructions))):
        launch = k if kind == records.LAUNCH else launch
        for variable in (x for arg in args for x in variables_in(terms_of(arg))):
            use = launch if kind == records.QUEUE else k
            last_use[variable] = max(use, last_use.get(variable, 0))
    slots = {x: k for k, x in enumerate(results)}
    free_after = [len(instructions)] * len(results)
    for k, (kind, variable, _) in enumerate(instructions):
        if kind == records.ALLOCATE and variable not in slots:
            slot = next((s for s, last in enumerate(free_after) if last < k), len(free_after))
            slots[variable], free_after[slot : slot + 1] = slot, [last_use.get(variable, k)]
    return slots


class _Assembly:
    """The code of a replay and the first contents of its frame, while they are being written."""

    def __init__(self, given: Sequence[Variable]):
        self.code: list[int] = []
        self.words = [0] * len(_FRAME)
        self.places: dict[Any, int] = {x: self.new_word() for x in given}

    def new_word(self, value: int = 0) -> int:
        """Add a word to the frame, and return its place."""
        self.words.append(value)
        return len(self.words) - 1

    def add(self, kind: int, *places: int) -> int:
        """Add an instruction on the words at `places`, and return the place of its result."""
        padded = [*places, 0, 0][: max(len(places), 2)]  # Two words are always read.
        self.code += kind, 3 + len(padded), self.new_word(), *padded
        return len(self.words) - 1

    def place(self, n: Size | int) -> int:
        """Return where a size is, after adding the instructions that compute it."""
        return self._polynomial(terms_of(n))

    def _polynomial(self, terms: Terms) -> int:
        if terms not in self.places:
            products = [self._product(*term) for term in terms] or [self.new_word()]
            self.places[terms] = reduce(lambda a, b: self.add(records.ADD, a, b), products)
        return self.places[terms]

    def _product(self, factors: Sequence[Variable | Quotient], coefficient: int) -> int:
        for x in factors:
            if isinstance(x, Quotient) and x not in self.places:
                self.places[x] = self.add(records.DIVIDE, *map(self._polynomial, x))
        found = [self.places[x] for x in factors]
        found += [self.new_word(coefficient)] if coefficient != 1 or not found else []
        return reduce(lambda a, b: self.add(records.MULTIPLY, a, b), found)


class Frame:
    """The memory of one replay at a time.

    Attributes:
        words: Its words, as integers. `floats` has the same ones as floats.
        results: The memory of the results of the present call.
        capacities: The bytes to allocate for each result before a call.
        held: The memory of the other slots.
    """

    __slots__ = ("array", "capacities", "floats", "has_large", "held", "results", "words")

    def __init__(self, words: np.ndarray, results: int):
        self.array = words
        self.words = words.data
        self.floats: Any = words.view(np.float64).data
        self.capacities, self.has_large = [0] * results, False
        self.results: list[np.ndarray] = []
        self.held: dict[int, np.ndarray] = {}


class Replay:
    """A recording in the form that the native call runs.

    Args:
        recorder: What has been recorded.
        assumptions: Those that were made meanwhile. They are tested before anything else is done.
        given: The variables for the integers and arrays that each call is given.
        floats: Those for the floats that it is given.
        results: The arrays that will be read after a call, which must have been allocated by it.
        shapes: The shapes that will be read after a call.

    Attributes:
        shapes: For each of `shapes`, a function that returns it, given a finished frame's words.
    """

    def __init__(
        self,
        recorder: Recorder,
        assumptions: Assumptions,
        given: Sequence[Variable],
        floats: Sequence[Variable],
        results: Sequence[RecordedArray],
        shapes: Sequence[Sequence[int]],
    ):
        owners = list(dict.fromkeys(x.memory for x in results))
        slots = _slots(recorder.instructions, owners)
        count = max(slots.values(), default=-1) + 1
        asm, self._results = _Assembly(given), len(owners)
        # A call's words end the `Frame`, and go on with `given` and the memory for its results.
        self._addresses = [asm.new_word() for _ in range(count)]
        self._capacities = [asm.new_word() for _ in range(count)]
        self._floats = [asm.places.setdefault(x, asm.new_word()) for x in floats]
        self._constants = recorder.constants
        asm.places.update({x: asm.new_word(address(y)) for x, y in self._constants.items()})
        for terms, fact in assumptions.facts:
            tested = asm.place(Size(terms))
            asm.add(records.EXPECT, tested, asm.place(fact), asm.place(records.OTHER_SIZES))
        queued = most_queued = 0
        for kind, variable, args in recorder.instructions:
            found = [*map(asm.place, args)]
            if kind == records.ALLOCATE:
                slot = slots[variable]
                memory = self._addresses[slot], self._capacities[slot], asm.place(slot)
                found = [*memory, *found, asm.place(slot < self._results)]
            queued = 0 if kind == records.LAUNCH else queued + len(args) * (kind == records.QUEUE)
            most_queued = max(most_queued, queued)
            asm.places[variable] = asm.add(kind, *found)
        self._arrays = [
            (
                _reader(asm, x.shape),
                x.dtype,
                slots[x.memory],
                asm.place(x.offset * x.dtype.itemsize),
            )
            for x in results
        ]
        self.shapes = [_reader(asm, shape) for shape in shapes]
        asm.add(records.END)
        self._code, self._size = np.array(asm.code, np.int64), len(asm.words)
        self._words = np.array([*asm.words, *[0] * (most_queued + len(batch.END))], np.int64)
        self._idle: list[Frame] = []
        self._enter, self._timing, self._last_work = _enter(), Timing(), 0

    def arrays(self, frame: Frame) -> list[np.ndarray]:
        """Return the results of a finished call."""
        words, blocks = frame.words, frame.results
        return [
            np.ndarray(shape(words), dtype, blocks[slot], words[start])
            for shape, dtype, slot, start in self._arrays
        ]

    def borrow(self) -> Frame:
        """Return a frame that no other call is using, which is ready to start."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self._words.copy(), self._results)
            words = frame.words
            words[_FRAME.code] = address(self._code)
            words[_FRAME.blocks] = address(frame.array[self._size :])
            words[_FRAME.block_loop] = batch.block_loop().address
            words[_FRAME.caller], words[_FRAME.start_team] = batch.caller().address, threads.start()
        frame.words[_POSITION] = 0
        for n in frame.capacities:
            frame.results.append(np.empty(n, _BYTE) if n < ALIGNED_FROM else empty((n,), _BYTE))
        return frame

    def give_back(self, frame: Frame) -> None:
        """Keep a frame for a later call, without its results and its large slots."""
        frame.results = []
        if frame.has_large:
            for slot, place in enumerate(self._capacities):
                if frame.words[place] >= _LARGE:
                    frame.words[place] = 0
                    frame.held.pop(slot, None)
            frame.has_large = False
        self._idle.append(frame)

    def run(self, frame: Frame, given: Sequence[Any], floats: Sequence[float] = ()) -> int:
        """Run what is left to do, and return `DONE`, `OTHER_SIZES` or `REFUSED`.

        `given` has integers and NumPy's own arrays. One that is not contiguous is refused.
        """
        enter, array = self._enter, frame.array
        if floats:
            for place, x in zip(self._floats, floats):  # noqa: B905
                frame.floats[place] = x
        first, rest = _SHAREABLE, (0, 0, *given, *frame.results)
        while len(rest) > _WORDS_AT_ONCE:
            if not enter(array, first, _WORDS_AT_ONCE, 0, *rest[:_WORDS_AT_ONCE]):
                return REFUSED
            first, rest = first + _WORDS_AT_ONCE, rest[_WORDS_AT_ONCE:]
        if not enter(array, first, len(rest), 1, *rest):
            return REFUSED
        status = frame.words[_STATUS]
        return status if status <= REFUSED else self._go_on(frame)

    def _go_on(self, frame: Frame) -> int:
        """Give the native call what it needs until it has ended, and return its status."""
        words, began = frame.words, 0.0
        while (status := words[_STATUS]) > REFUSED:
            if status == NEEDS_COUNTS:
                count, words[_FRAME.team] = threads.counts()
                words[_FRAME.threads] = 1 if sharing.runs_alone(self._last_work) else count
                words[_FRAME.fewest_shared], began = batch.fewest_shared(), perf_counter()
            elif status == NEEDS_MEMORY:
                self._allocate(frame)
            else:
                _launch_in_pool(frame)
            self._enter(frame.array, 0, 0, 1)
        if began and status == records.DONE:
            self._last_work = words[_SHAREABLE]
            sharing.note(self._timing, self._last_work, perf_counter() - began)
        return status

    def _allocate(self, frame: Frame) -> None:
        """Give a slot the memory that it needs. A small one gets more, as its size may vary."""
        words = frame.words
        slot, size = words[_FRAME.slot], words[_FRAME.size]
        size += size // 8 if size < _LARGE else 0
        words[self._capacities[slot]] = 0
        frame.held.pop(slot, None)
        block = empty((size,), _BYTE)
        if slot < self._results:
            frame.results[slot], frame.capacities[slot] = block, size if size < _LARGE else 0
        else:
            frame.held[slot] = block
        frame.has_large |= size >= _LARGE
        words[self._addresses[slot]] = address(block)
        words[self._capacities[slot]] = size


def _reader(asm: _Assembly, shape: Sequence[int]) -> Callable[[Any], tuple[int, ...]]:
    """Return a function that takes a shape from the words of a frame."""
    found = [*map(asm.place, shape)]
    if len(found) == 1:
        return lambda words: (words[found[0]],)
    return itemgetter(*found) if found else lambda words: ()


def _launch_in_pool(frame: Frame) -> None:
    """Run the queued blocks where they lie, so that doing it again would repeat no task."""
    words = frame.words
    blocks: Any = ctypes.c_char_p(words[_FRAME.blocks])
    batch.KernelLaunch(batch.block_loop(), blocks, words[_FRAME.work], words[_FRAME.tasks], None)()
    words[_SHAREABLE] += words[_FRAME.work]
    words[_FRAME.tasks] = words[_FRAME.work] = words[_FRAME.queued] = 0
