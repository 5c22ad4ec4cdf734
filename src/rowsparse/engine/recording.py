"""Records launches on stand-ins for their operands, and replays them on other operands."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np

from rowsparse.arrays.base import Operand
from rowsparse.arrays.construction import CLASSES
from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, SPARSE, ArrayType, Shape
from rowsparse.backends import CurrentBackend, make_current
from rowsparse.backends.cpu.recorded_array import NotRecordableError, RecordedArray, RecordedFloat
from rowsparse.backends.cpu.recorder import Recorder
from rowsparse.backends.cpu.records import DONE, OTHER_SIZES, REFUSED
from rowsparse.backends.cpu.replay import Frame, Replay
from rowsparse.dtypes import FLOATS, INT64, DType
from rowsparse.sizes import Assumptions, Size, Values, Variable

T = TypeVar("T")

_PLAIN = frozenset([np.ndarray, int])  # what a native call may be given


class Recording:
    """Work in the course of being recorded, on operands that are at given places of a list.

    `sizes` has the present value of each variable in their types.
    """

    def __init__(self, sizes: Values):
        self.recorder, self._values = Recorder(), dict(sizes)
        self.assumptions, self.sizes = Assumptions(self._values), list(sizes)
        # For each word that a replay is given: the place of its operand, and how to get it there.
        self.words: dict[Variable, tuple[int, Callable[[Any], Any] | None]] = {}
        self.floats: dict[Variable, int] = {}
        # The same for what each stand-in stands for, by its id.
        self.sources: dict[int, tuple[int, Callable[[Any], Any] | None]] = {}
        self._patterns: dict[Pattern, tuple[Pattern, int]] = {}  # each with its stand-in and place
        self.same_patterns: list[tuple[int, int]] = []  # places that must share their pattern
        self._stand_ins: dict[int, Any] = {}

    def stand_in(self, place: int, x: Any, type: ArrayType) -> Any:
        """Return what stands for `x`, which is the present operand at `place`."""
        if place not in self._stand_ins:
            self._stand_ins[place] = made = self._new_stand_in(place, x, type)
            self.sources[id(made)] = place, None
        return self._stand_ins[place]

    def _new_stand_in(self, place: int, x: Any, type: ArrayType) -> Any:
        def word(path: str = "", least: int = 0) -> Variable:
            variable = Variable(None, least)
            self.words[variable] = place, attrgetter(path) if path else None
            return variable

        def array(path: str, shape: Sequence[Any], dtype: DType) -> RecordedArray:
            return RecordedArray(self.recorder, word(path), shape, dtype)

        shape, dtype, stype = type
        if stype == NUMBER and dtype in FLOATS:
            self.floats[variable := Variable()] = place
            return RecordedFloat(Size.of(variable))
        if stype in (NUMBER, DENSE):
            return array("", shape, dtype) if stype == DENSE else Size.of(word(least=-1 << 63))
        if stype not in SPARSE:
            raise NotRecordableError
        if x._pattern in self._patterns:
            pattern, first = self._patterns[x._pattern]
            self.same_patterns.append((first, place))
        else:
            self._values[count := word("_pattern.count")] = x._pattern.count
            indptr = array("_pattern.indptr", [shape[0] + 1], INT64) if stype == CSR else None
            pattern = Pattern(array("_pattern.indices", [Size.of(count)], INT64), indptr)
            self._patterns[x._pattern] = pattern, place
            self.sources[id(pattern)] = place, attrgetter("_pattern")
        data = array("_data", [pattern.count, *(() if stype == CSR else shape[1:])], dtype)
        return CLASSES[stype]._of(data, pattern, type)

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Return `work()`, run on the recorder. If it cannot be, undo it and return None."""

        def on_recorder() -> T:
            make_current(cast(CurrentBackend, self.recorder))
            with self.assumptions:
                return work()

        count, facts = len(self.recorder.instructions), dict(self.assumptions.facts)
        try:
            return copy_context().run(on_recorder)
        except Exception:  # Whatever it is, the caller now runs that work on true arrays.
            del self.recorder.instructions[count:]
            self.assumptions.facts = facts
            return None


def check_recorded(x: Any) -> None:
    """Raise unless `x` is a result that a replay can make."""
    parts = [x]
    if isinstance(x, SparseArray) and x._type.stype in SPARSE:
        parts = [x._data, x._pattern.indices, x._pattern.indptr][: 2 + (x._type.stype == CSR)]
    if not all(isinstance(part, RecordedArray) for part in parts):
        raise NotRecordableError


class Recorded:
    """Finished work, which can be replayed to put `results` at their places among the operands.

    A replay makes a list of *parts*: first the arrays that the native call has allocated, and then
    the patterns, sparse arrays and views, each of which is built from operands and earlier parts.

    Attributes:
        replay: The native call.
    """

    def __init__(self, recording: Recording, results: dict[int, Any]):
        words = sorted(recording.words.items(), key=lambda item: item[1][1] is not None)
        self._whole = [place for _, (place, get) in words if not get]
        self._parts = [(place, get) for _, (place, get) in words if get]
        self._floats, self._same_patterns = list(recording.floats.values()), recording.same_patterns
        parts: dict[int, Any] = {}
        for x in results.values():
            _add_parts(x, recording, parts)
        new = [x for x in parts.values() if _is_new(x, recording)]
        others = [x for x in parts.values() if not _is_new(x, recording)]
        numbers = {id(x): k for k, x in enumerate([*new, *others])}
        shapes: list[Sequence[int]] = []
        self._builders = [_builder(x, recording, numbers, shapes) for x in others]
        self._results = [(place, numbers[id(x)]) for place, x in results.items()]
        given = [*recording.sizes, *(variable for variable, _ in words)]
        recorded = recording.recorder, recording.assumptions
        self.replay = Replay(*recorded, given, list(recording.floats), new, shapes)

    def run(self, frame: Frame, known: Sequence[Any], sizes: Values) -> int:
        """Do what is left of a replay in a borrowed frame, and return the native call's status."""
        for a, b in self._same_patterns:
            if known[a]._pattern is not known[b]._pattern:
                return OTHER_SIZES
        given = [*sizes.values(), *map(known.__getitem__, self._whole)]
        for place, get in self._parts:
            given.append(get(known[place]))
        if not _PLAIN.issuperset(map(type, given)):
            return REFUSED
        return self.replay.run(frame, given, self._floats and [known[k] for k in self._floats])

    def __call__(self, known: list[Operand], sizes: Values) -> int:
        """Replay the work, and return the status. `known` changes only if that is `DONE`."""
        frame = (replay := self.replay).borrow()
        if (status := self.run(frame, known, sizes)) == DONE:
            parts: list[Any] = replay.arrays(frame)
            shapes = [read(frame.words) for read in replay.shapes]
            for build in self._builders:
                parts.append(build(known, parts, shapes))
            for place, k in self._results:
                known[place] = parts[k]
        replay.give_back(frame)
        return status


def _is_new(x: Any, recording: Recording) -> bool:
    """Return whether `x` is an array in memory that the native call allocates."""
    return isinstance(x, RecordedArray) and x.memory not in recording.words


def _add_parts(x: Any, recording: Recording, parts: dict[int, Any]) -> None:
    """Add `x` to `parts` under its id, after all that it is built from."""
    if id(x) not in recording.sources and not isinstance(x, RecordedArray):
        inner = (x.indices, x.indptr) if isinstance(x, Pattern) else (x._data, x._pattern)
        for part in inner:
            if part is not None:
                _add_parts(part, recording, parts)
    parts[id(x)] = x


def _builder(
    x: Any, recording: Recording, numbers: dict[int, int], shapes: list[Sequence[int]]
) -> Callable[[list[Any], list[Any], list[Shape]], Any]:
    """Return a function that makes the true `x` from the operands, earlier parts and `shapes`."""
    if id(x) in recording.sources:
        place, get = recording.sources[id(x)]
        return lambda known, _, __: get(known[place]) if get else known[place]
    if isinstance(x, Pattern):
        indices, indptr = numbers[id(x.indices)], numbers.get(id(x.indptr))
        return lambda _, parts, __: Pattern(
            parts[indices], None if indptr is None else parts[indptr]
        )
    k = len(shapes)
    shapes.append(x.shape)
    if isinstance(x, SparseArray):
        data, pattern = numbers[id(x._data)], numbers[id(x._pattern)]
        make, (_, dtype, stype) = CLASSES[x._type.stype]._of, x._type
        return lambda _, parts, found: make(
            parts[data], parts[pattern], tuple.__new__(ArrayType, (found[k], dtype, stype))
        )
    shapes.append([x.offset, x.offset + x.size])
    place, get = recording.words[x.memory]

    def view(known: list[Any], _: object, found: list[Shape]) -> Any:
        whole = get(known[place]) if get else known[place]
        return whole.reshape(-1)[slice(*found[k + 1])].reshape(found[k])

    return view
