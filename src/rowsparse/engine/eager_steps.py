"""Finds the operator calls that a public function makes for all arguments of the same types.

The function is run once on tracers, which have types and no values. If that succeeds, its checks
and choices depend on the types alone, and later calls can go straight to the operators' plans.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rowsparse.arrays.base import Operand, Result
from rowsparse.arrays.types import ArrayType
from rowsparse.engine.dispatch import operand, plan_for, type_of
from rowsparse.engine.operator import Operator
from rowsparse.engine.tracing import Trace, Tracer


class _Register(Tracer):
    """A tracer that stands for the value at one position in the list of a call's values."""

    __slots__ = ("position",)

    def __init__(self, trace: Trace, type: ArrayType, position: int):
        self._trace, self._type, self.position = trace, type, position

    def _concrete(self, purpose: str) -> Operand:
        raise TypeError(f"cannot {purpose} {self!r}")

    def _unsupported(self, name: str) -> TypeError:
        return TypeError(name)


class _Step(NamedTuple):
    """One operator's plan, with the positions of its arguments among the values."""

    run: Callable[..., Result]
    arguments: tuple[int, ...]
    position: int  # of its result


class _Recorder(Trace):
    """A trace that numbers the inputs, constants and results of operators as it meets them."""

    has_constants = True

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Operand | None] = []  # None for those that each call supplies or computes
        self.steps: list[_Step] = []
        self.copies = False  # whether any step is more than a view

    def register(self, type: ArrayType, constant: Operand | None = None) -> _Register:
        """Return a tracer for the next position in the list of values."""
        self.values.append(constant)
        return _Register(self, type, len(self.values) - 1)

    def process(self, op: Operator, args: Sequence[Operand]) -> _Register:
        plan = plan_for(op, *map(type_of, args))
        if plan.warning:
            raise TypeError("a call that warns has to do so every time")
        inputs = [x if isinstance(x, _Register) else self.register(type_of(x), x) for x in args]
        result = self.register(plan.type)
        self.steps.append(_Step(plan.run, tuple(x.position for x in inputs), result.position))
        self.copies |= op.passes > 0
        return result


class Steps(NamedTuple):
    """What a public function does with arguments of one signature."""

    run: Callable[..., Result]  # takes the inputs, in the order of the arguments
    copies: bool  # whether the result has memory of its own


def steps_of(
    function: Callable[..., Result],
    args: Sequence[Any],
    options: Mapping[str, Any],
    is_input: Callable[[Any], bool],
) -> Steps | None:
    """Return the steps of a call, or None if they depend on the values of its inputs.

    The inputs are those arguments, and items of lists among them, for which `is_input` is true.
    The other arguments become constants of the steps.
    """
    trace = _Recorder()

    def traced(x: Any) -> Any:
        if type(x) is list or type(x) is tuple:
            return type(x)(map(traced, x))
        if not is_input(x):
            return x
        if operand(x, "x") is not x:
            raise TypeError("an input has to be converted")
        return trace.register(type_of(x))

    try:
        traced_args, traced_options = traced(args), {k: traced(x) for k, x in options.items()}
        count = len(trace.values)
        result = function(*traced_args, **traced_options)
    except Exception:  # The ordinary route reports it, if the arguments themselves are at fault.
        return None
    finally:
        trace.open = False
    steps, rest = trace.steps, trace.values[count:]
    if not isinstance(result, _Register):
        return None
    last = result.position
    if [(x.arguments, x.position) for x in steps] == [(tuple(range(count)), last)]:
        return Steps(steps[0].run, trace.copies)
    # Each value is dropped after its last use, so that the peak of memory is an ordinary call's.
    last_use = {k: step.position for step in steps for k in step.arguments if k != last}
    program = [(*x, {k for k in x.arguments if last_use.get(k) == x.position}) for x in steps]

    def run(*inputs: Operand) -> Result:
        values = [*inputs, *rest]
        get = values.__getitem__
        for step, arguments, position, dead in program:
            values[position] = step(*map(get, arguments))
            for k in dead:
                values[k] = None
        return values[last]

    return Steps(run, trace.copies)
