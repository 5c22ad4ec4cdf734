"""Traces, which intercept operator calls, and the tracers that stand for arrays inside them."""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from rowsparse.arrays.base import BaseArray, Operand, Result
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.types import ArrayType, Shape
from rowsparse.backends.dense import Index
from rowsparse.engine.operator import Operator
from rowsparse.sizes import as_seen

_levels = itertools.count()


class Trace:
    """One running transformation, such as `grad` or `fuse`.

    If a call has tracers of several traces, the trace that started last handles it first.
    """

    has_constants = False  # whether `Tracer._constant` can fix the value of a Python number

    def __init__(self) -> None:
        self.level = next(_levels)
        self.open = True  # False once the traced function has returned

    def process(self, op: Operator, args: Sequence[Operand]) -> Operand:
        """Handle a call of `op` that has a tracer of this trace among its arguments."""
        raise NotImplementedError

    def process_graph(self, graph: Any, args: Sequence[Operand]) -> Sequence[Operand]:
        """Handle a call of a fused function. By default its steps are handled one by one.

        `graph` is a `transforms.compiled_graph.CompiledGraph`, which this layer cannot import.
        """
        return graph.replay(args)


# The trace of a tracer whose values `x += y` or the like has replaced. It refuses every use.
OVERWRITTEN = Trace()
OVERWRITTEN.open = False


def used_too_late(x: "Tracer") -> ValueError:
    """Return the error for a tracer whose trace is not open."""
    if x._trace is OVERWRITTEN:
        return ValueError(
            "a traced value was changed in place through another name or a view, which grad, vjp "
            "and fuse cannot follow; write `x = x + y` for `x += y`"
        )
    return ValueError("a traced value was used after its grad, vjp or fuse call had ended")


def _stored_part(name: str) -> Any:
    """Return the property that reads the part `name` of a traced sparse array."""
    return property(lambda x: OVERLOADS["stored_part"](x, name))


class Tracer(BaseArray):
    """A stand-in for an array or a number, whose operator calls go to its trace."""

    __slots__ = ("__weakref__", "_base", "_trace", "_type", "_views")
    _trace: Trace
    _type: ArrayType
    _base: "Tracer"  # set on a view: the tracer whose memory it would share if it were not traced
    _views: list[weakref.ref[Any]]  # set on such a base
    _why_no_numpy_array = (
        "cannot become a NumPy array, which the trace could not follow; "
        "use rowsparse's operators on it"
    )

    @property
    def shape(self) -> Shape:
        """The size of each axis. The trace holds only for those sizes that a user has read."""
        return as_seen(self._type.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self.shape)

    def _concrete(self, purpose: str) -> Operand:
        """Return the value behind this tracer.

        If it is not known, raise a `TypeError` that names `purpose`, a verb such as "compare".
        """
        raise NotImplementedError

    def _is_from_lookup(self, swapped: bool) -> bool:
        """Return whether this value is computed from looked-up rows, which `fuse` need not store.

        With `swapped`, return whether it is such a value with its last two axes swapped.
        """
        return False

    def _is_argument(self) -> bool:
        """Return whether this stands for an array that the caller of the traced function holds."""
        return False

    def _add_view(self, view: Any) -> None:
        """Record that `view` would share this value's memory if they were not traced."""
        if not view.ndim:
            return  # An element is a copy.
        base = getattr(self, "_base", self)
        if isinstance(view, Tracer):
            view._base = base
        if not hasattr(base, "_views"):
            base._views = []
        base._views.append(weakref.ref(view))

    def _assigned(self, result: Result) -> Result:
        """Return `result`, and refuse later uses of what a write in place would have changed."""
        base = getattr(self, "_base", self)
        if not self._type.shape:
            return result  # Python's and NumPy's scalars are never changed in place.
        if base._is_argument():
            raise TypeError(
                "grad, vjp and fuse cannot change an argument in place; write `x = x + y` for "
                "`x += y`, and return the result, or use row_update"
            )
        sharing = [base, *(x for view in getattr(base, "_views", ()) if (x := view()) is not None)]
        if not all(isinstance(x, Tracer) for x in sharing):
            raise ValueError(
                "a traced value cannot be changed in place while its stop_gradient is kept; write "
                "`x = x + y` for `x += y`"
            )
        for x in sharing:
            if x is not result:
                x._trace = OVERWRITTEN
        return result

    def _untraced(self) -> Operand:
        """Return the value behind this tracer if a write in place may ignore it, or else itself."""
        return self

    def _constant(self, name: str, *others: "Tracer") -> NoReturn:
        """Signal that this tracer was passed for the argument `name`, which must be a constant.

        If the trace `has_constants` and the tracer depends only on Python numbers, the function is
        traced again with those numbers as constants. The same is done at once for `others`, which
        saves a trace for each. Otherwise this raises a `TypeError`.
        """
        raise TypeError(f"{name} must be a constant, not {self!r}")

    data, indices, indptr, nnz = map(_stored_part, ("data", "indices", "indptr", "nnz"))

    def __getitem__(self, key: "Index | Tracer") -> "Tracer":
        return OVERLOADS["getitem"](self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._concrete("branch on"))

    def __float__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot become a Python number, which the trace could not follow; "
            "use rowsparse's operators on it"
        )

    def _unsupported(self, name: str) -> TypeError:
        return TypeError(f"np.{name} cannot be traced; use rowsparse's operators on {self!r}")

    def __repr__(self) -> str:
        return f"<traced {self.stype} {self.dtype}{list(self.shape)}>"


def concrete(x: Operand, purpose: str) -> Result:
    """Return the value behind all the tracers of `x`, or raise an error that names `purpose`."""
    while isinstance(x, Tracer):
        x = x._concrete(purpose)
    return x


def innermost(args: Sequence[Operand]) -> Trace | None:
    """Return the trace that handles a call with these arguments, or None if none is traced."""
    found = None
    for x in args:
        if isinstance(x, Tracer):
            if not x._trace.open:
                raise used_too_late(x)
            if found is None or x._trace.level > found.level:
                found = x._trace
    return found


def untraced(x: Operand) -> Result:
    """Return `x` without its tracer, if a write in place may ignore that tracer's trace."""
    return x._untraced() if isinstance(x, Tracer) else x
