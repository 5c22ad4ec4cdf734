"""Remembers the operator calls of a backward pass, which a loop repeats.

Gradient rules depend only on types. So tapes with the same operators, types and wiring make the
same calls, and running those straight from their plans gives the same bits in a part of the time.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice

from rowsparse.arrays.base import Array, Operand, Result
from rowsparse.arrays.types import ArrayType
from rowsparse.backends import CPU, backend
from rowsparse.engine import eager
from rowsparse.engine.dispatch import apply
from rowsparse.engine.eager_steps import steps_of
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.engine.tracing import Tracer
from rowsparse.transforms.tape import OperatorCall, Tape

# Takes a tape and its results' head gradients, and returns a gradient or None for each input.
PullBack = Callable[[Tape, Sequence[Array]], list[Array | None]]
_Shortcut = Callable[..., list[Array | None]]

_MOST_TAPES = 256
_MOST_CALLS = 256  # on one tape

# For each signature of a tape: its shortcut, or how often it has come without one.
_known: dict[Hashable, _Shortcut | int] = {}


@dataclass(frozen=True)
class _Together(Operator):
    """Returns all its arguments, so that a list of gradients is the result of one last step."""

    name = "gradients"
    takes_transposes = True

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]

    def run(self, *gradients: Array) -> Result:
        return gradients


def repeated(
    pull_back: PullBack, ends: Hashable, tape: Tape, heads: Sequence[Array]
) -> list[Array | None]:
    """Return `pull_back(tape, heads)`, by a shortcut if such a tape has come often.

    `ends` must tell apart whatever `pull_back` depends on besides the tape's calls.
    """
    is_nested = tape.is_nested or any(isinstance(g, Tracer) for g in heads)
    if is_nested or backend() is not CPU or len(tape.entries) > _MOST_CALLS:
        return pull_back(tape, heads)
    signature: list[Hashable] = [ends]
    operands: list[Operand] = [*heads]
    for entry in tape.entries:
        if type(entry) is not OperatorCall:
            return pull_back(tape, heads)
        signature += entry.op, entry.types, entry.inputs, *entry.call.local.items()
        operands += *entry.call.args, entry.call.out
    known = _known.get(key := tuple(signature), 0)
    if not isinstance(known, int):
        return known(*operands)
    if len(_known) >= _MOST_TAPES:
        _known.clear()
    _known[key] = known + 1
    if known + 1 == eager.CALLS_BEFORE_SHORTCUT:
        _known[key] = _shortcut(pull_back, tape, len(heads), operands) or known + 1
    return pull_back(tape, heads)


def _shortcut(
    pull_back: PullBack, tape: Tape, count: int, operands: Sequence[Operand]
) -> _Shortcut | None:
    """Trace `pull_back` on a copy of the tape, and return it as a function of the `operands`.

    The first `count` of them are the head gradients.
    """
    exists: list[bool] = []

    def traced(*values: Result) -> Result:
        copy, rest = Tape(), iter(values[count:])
        for entry in tape.entries:
            assert isinstance(entry, OperatorCall)
            args = list(islice(rest, len(entry.types)))
            copy.entries.append(
                entry._replace(call=ForwardCall(args, next(rest), entry.call.local))
            )
        gradients = pull_back(copy, values[:count])
        exists.extend(g is not None for g in gradients)
        if not all(g is None or isinstance(g, Tracer) for g in gradients):
            raise TypeError("a constant would be handed out again at every call")
        return apply(_Together(), *(g for g in gradients if g is not None))

    steps = steps_of(traced, tuple(operands), {}, lambda x: True)
    if steps is None:
        return None

    def run(*values: Operand) -> list[Array | None]:
        gradients = iter(steps.run(*values))
        return [next(gradients) if there else None for there in exists]

    return run
