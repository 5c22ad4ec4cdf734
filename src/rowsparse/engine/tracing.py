"""Stand-ins for arrays inside `grad` and `fuse`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from rowsparse.arrays.base import Array, BaseArray
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.types import ArrayType
from rowsparse.engine.operator import Operator

_levels = itertools.count()


class Trace:
    """One running transformation. The one that started last handles an operator first."""

    has_constants = False  # whether `Traced._constant` can fix the value of a Python number

    def __init__(self) -> None:
        self.level = next(_levels)
        self.open = True

    def owns(self, x: Any) -> bool:
        return isinstance(x, Tracer) and x._trace is self

    def process(self, op: Operator, args: Sequence[Array]) -> Array:
        raise NotImplementedError

    def process_graph(self, graph: Any, args: Sequence[Array]) -> list[Array]:
        """Handle a call of a fused function. By default its steps are handled one by one."""
        return graph.replay(args)


def _comparison(name: str) -> Callable[..., Any]:
    return lambda self, other: getattr(self._concrete("compare"), name)(concrete(other, "compare"))


class Tracer(BaseArray):
    """A value that a trace follows."""

    __slots__ = ("_trace", "_type")
    _trace: Trace
    _type: ArrayType

    def _concrete(self, purpose: str) -> Array:
        """The value behind this one, if it is known."""
        raise NotImplementedError

    def _untraced(self) -> Array:
        """The value behind this one, if a write in place may ignore the trace."""
        return self

    def _constant(self, name: str, *others: "Tracer") -> Any:
        """The value behind this one, for the argument `name`, which cannot be traced.

        The values of `others` will be asked for next.
        """
        raise TypeError(f"{name} must be a constant, not {self!r}")

    @property
    def T(self) -> Array:
        return OVERLOADS["transpose"](self)

    def _no_parts(self) -> NoReturn:
        raise AttributeError(f"the stored parts of {self!r} are hidden; pass them in on their own")

    data = indices = indptr = property(_no_parts)

    def __getitem__(self, key: Any) -> Array:
        return OVERLOADS["getitem"](self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._concrete("branch on"))

    __lt__, __le__ = _comparison("__lt__"), _comparison("__le__")
    __gt__, __ge__ = _comparison("__gt__"), _comparison("__ge__")
    __eq__, __ne__ = _comparison("__eq__"), _comparison("__ne__")
    __hash__ = object.__hash__

    def __float__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot become a Python number, which the trace could not follow; "
            "use rowsparse's operators on it"
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot become a NumPy array, which the trace could not follow; "
            "use rowsparse's operators on it"
        )

    def _unsupported(self, name: str) -> TypeError:
        return TypeError(f"np.{name} cannot be traced; use rowsparse's operators on {self!r}")

    def __repr__(self) -> str:
        return f"<traced {self.stype} {self.dtype}{list(self.shape)}>"


def concrete(x: Any, purpose: str) -> Any:
    """The value behind `x`. If it is not known yet, the error says what it was wanted for."""
    while isinstance(x, Tracer):
        x = x._concrete(purpose)
    return x


def innermost(args: Sequence[Array]) -> Trace | None:
    """The trace that handles a call with these arguments."""
    traces = [x._trace for x in args if isinstance(x, Tracer)]
    if not all(trace.open for trace in traces):
        raise ValueError("a traced value was used after its grad, vjp or fuse call had ended")
    return max(traces, key=lambda trace: trace.level, default=None)


def untraced(x: Array) -> Array:
    return x._untraced() if isinstance(x, Tracer) else x
