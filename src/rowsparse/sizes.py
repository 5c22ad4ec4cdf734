"""Sizes that vary from call to call, so that what is worked out once holds for many shapes.

A `Size` takes the place of an integer in a shape, and arithmetic on it gives another. A comparison
is answered for the sizes at hand, and the `Assumptions` in force note the answer. Any use that
needs a true integer notes that the size has exactly that value. So whatever was derived from sizes
is right for all values that meet the assumptions, even if the code knew nothing of this module.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

IS_ZERO, IS_NOT_ZERO, IS_NOT_NEGATIVE = range(3)  # what can be assumed about a size
_TESTS = (operator.not_, operator.truth, lambda n: n >= 0)


class Variable:
    """An integer of at least `least`, which was `example` at first, or None if it is unknown."""

    __slots__ = ("example", "least")

    def __init__(self, example: int | None = None, least: int = 0):
        self.example, self.least = example, least


class Quotient(NamedTuple):
    """One polynomial divided by another, and rounded down."""

    numerator: Terms
    denominator: Terms


Factors: TypeAlias = tuple[Variable | Quotient, ...]
Terms: TypeAlias = frozenset[tuple[Factors, int]]  # a polynomial: products, each with a coefficient
Values: TypeAlias = Mapping[Variable, int]


class UnknownSizeError(Exception):
    """The value of a size was needed, but only the data will tell it."""


def terms_of(n: Size | int) -> Terms:
    """Return the polynomial of a size or an integer."""
    return n.terms if isinstance(n, Size) else frozenset([((), operator.index(n))] if n else ())


def value_of(terms: Terms, values: Values) -> int:
    """Evaluate a polynomial. A variable that `values` lacks has the value of its example."""
    total = 0
    for factors, product in terms:
        for x in factors:
            if isinstance(x, Quotient):
                product *= value_of(x.numerator, values) // (value_of(x.denominator, values) or 1)
            elif (n := values.get(x, x.example)) is None:
                raise UnknownSizeError
            else:
                product *= n
        total += product
    return total


def variables_in(terms: Terms) -> set[Variable]:
    """Return the variables on which a polynomial depends."""
    found: set[Variable] = set()
    for x in (x for factors, _ in terms for x in factors):
        found.update(variables_in(x[0] | x[1]) if isinstance(x, Quotient) else [x])
    return found


class Assumptions:
    """The values of some variables, and all that has been found out about them in a `with` block.

    Args:
        values: The present value of each variable.
        user_is_running: Says whether the user's own code is running, and not the library's.
        as_number: Turns a size into a traced Python float, if a function is being traced.
        as_traced: Turns a constant operand into a traced one, likewise.

    Attributes:
        facts: Each polynomial with what it must be, such as `IS_ZERO`.
    """

    def __init__(
        self,
        values: Values,
        user_is_running: Callable[[], bool] = bool,
        as_number: Callable[[Size], Any] = float,
        as_traced: Callable[[Any], Any] = lambda x: x,
    ):
        self.values, self.user_is_running = values, user_is_running
        self.as_number, self.as_traced = as_number, as_traced
        self.facts: dict[tuple[Terms, int], None] = {}

    def __enter__(self) -> Assumptions:
        self._token = _in_force.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _in_force.reset(self._token)
        self.user_is_running = bool  # which lets go of the call's arguments

    def note(self, terms: Terms, kind: int) -> None:
        """Add a fact, unless it is only about the variables of some earlier work."""
        if not variables_in(terms).isdisjoint(self.values):
            self.facts[terms, kind] = None

    def hold_for(self, values: Values) -> bool:
        """Return whether all the facts are true of these values too."""
        return all(_TESTS[kind](value_of(terms, values)) for terms, kind in self.facts)

    def fixed(self) -> dict[Variable, int]:
        """Return the variables that the facts allow only one value."""
        equations = (t for t, kind in self.facts if kind == IS_ZERO)
        linear = (t for t in equations if all(type(x) is Variable for f, _ in t for x in f))
        alone = (found for t in linear if len(found := variables_in(t)) == 1)
        return {x: self.values[x] for (x,) in alone}


_in_force: ContextVar[Assumptions] = ContextVar("assumptions", default=Assumptions({}))  # noqa: B039


def _polynomial(parts: Iterator[tuple[Factors, int]]) -> Size | int:
    """Return the sum of some products, as an integer if no variable is left in it."""
    sums: dict[Factors, int] = {}
    for factors, coefficient in parts:
        key = tuple(sorted(factors, key=hash))
        sums[key] = sums.get(key, 0) + coefficient
    terms = frozenset(item for item in sums.items() if item[1])
    return Size(terms) if any(factors for factors, _ in terms) else sums.get((), 0)


def _sum(a: Size | int, b: Size | int) -> Size | int:
    return _polynomial(term for n in (a, b) for term in terms_of(n))


def _product(a: Size | int, b: Size | int) -> Size | int:
    return _polynomial((f + g, c * d) for f, c in terms_of(a) for g, d in terms_of(b))


def _quotient(a: Size | int, b: Size | int) -> Size | int:
    if not b:
        raise ZeroDivisionError("integer division by zero")
    above, ((divisors, d), *others) = terms_of(a), terms_of(b)
    if not others and all(c % d == 0 and Counter(divisors) <= Counter(f) for f, c in above):
        return _polynomial(
            ((*(Counter(f) - Counter(divisors)).elements(),), c // d) for f, c in above
        )
    return Size(frozenset([((Quotient(above, terms_of(b)),), 1)]))


def _least(n: Size | int) -> float:
    """Return a number that `n` is never below, whatever its variables are."""
    total = 0
    for factors, coefficient in terms_of(n):
        lows = [x.least for x in factors if isinstance(x, Variable)]
        if factors and (coefficient < 0 or len(lows) < len(factors) or min(lows) < 0):
            return -math.inf
        total += coefficient * math.prod(lows)
    return total


def _is_zero(n: Size | int) -> bool:
    if not isinstance(n, Size) or _least(n) > 0 or _least(-n) > 0:
        return n == 0 if isinstance(n, int) else False
    answer = not value_of(n.terms, (assumptions := _in_force.get()).values)
    assumptions.note(n.terms, IS_ZERO if answer else IS_NOT_ZERO)
    return answer


def _is_not_negative(n: Size | int) -> bool:
    if not isinstance(n, Size) or _least(n) >= 0 or _least(-n) > 0:
        return _least(n) >= 0
    answer = value_of(n.terms, (assumptions := _in_force.get()).values) >= 0
    assumptions.note(terms_of(n if answer else -1 - n), IS_NOT_NEGATIVE)
    return answer


def _method(symbolic: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any]) -> Any:
    """Return an operator's method and its reflection. With other kinds of number, it is `plain`."""

    def apply(a: Any, b: Any) -> Any:
        if symbolic and isinstance(a, Size | int) and isinstance(b, Size | int):
            return symbolic(a, b)
        if not (hasattr(a, "__float__") and hasattr(b, "__float__")):
            return NotImplemented
        return plain(*(int(x) if isinstance(x, Size) else x for x in (a, b)))

    return apply, lambda b, a: apply(a, b)


class Size:
    """An integer that is a polynomial of variables. Equal polynomials have equal hashes."""

    __slots__ = ("terms",)
    ndim = 0  # so that `np.ndim` needs no value

    def __init__(self, terms: Terms):
        self.terms = terms

    @classmethod
    def of(cls, variable: Variable) -> Size:
        """Return the size that is this variable."""
        return cls(frozenset([((variable,), 1)]))

    __add__, __radd__ = _method(_sum, operator.add)
    __sub__, __rsub__ = _method(lambda a, b: _sum(a, -b), operator.sub)
    __mul__, __rmul__ = _method(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _method(_quotient, operator.floordiv)
    __mod__, __rmod__ = _method(lambda a, b: a - a // b * b, operator.mod)
    __truediv__, __rtruediv__ = _method(None, operator.truediv)
    __ge__, __le__ = _method(lambda a, b: _is_not_negative(a - b), operator.ge)
    __gt__, __lt__ = _method(lambda a, b: _is_not_negative(a - b - 1), operator.gt)
    __eq__ = _method(lambda a, b: _is_zero(a - b), operator.eq)[0]

    def __hash__(self) -> int:
        return hash(self.terms)

    def __neg__(self) -> Size:
        return Size(frozenset((factors, -c) for factors, c in self.terms))

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __index__(self) -> int:
        n = value_of(self.terms, (assumptions := _in_force.get()).values)
        assumptions.note(terms_of(self - n), IS_ZERO)
        return n

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return repr(int(self))

    def __float__(self) -> float:
        return float(int(self))

    # Without these two, NumPy would make an array of objects, which a kernel would misread.
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        plain = (int(x) if isinstance(x, Size) else x for x in args)
        return getattr(ufunc, method)(*plain, **options)


class _WatchedShape(tuple[int, ...]):
    """A shape that hands out true integers, so that only the sizes that are read become fixed."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return _WatchedShape(found) if isinstance(key, slice) else int(found)

    def __iter__(self) -> Iterator[int]:
        return map(int, super().__iter__())

    def __hash__(self) -> int:
        return hash((*self,))

    def __add__(self, other: Any) -> Any:
        return (*self,).__add__((*other,) if isinstance(other, tuple) else other)

    def __radd__(self, other: Any) -> Any:
        return other + (*self,)  # noqa: RUF005

    def __mul__(self, count: Any) -> Any:
        return (*self,) * count

    __rmul__ = __mul__

    def __reduce__(self) -> Any:
        return tuple, ([*self],)


def are_ones(shape: tuple[int, ...]) -> bool:
    """Return whether every size is 1. A set of the sizes could not tell, as it compares hashes."""
    return shape.count(1) == len(shape)


def length_of_slice(n: int, key: slice) -> int:
    """Return `len(range(n)[key])`, without fixing the value of a size `n`."""
    if not isinstance(n, Size) or key.step == 0:
        return len(range(n)[key])
    step = key.step or 1
    low, high = (0, n) if step > 0 else (-1, n - 1)
    start, stop = (key.start, key.stop) if step > 0 else (key.stop, key.start)
    first, last = (
        default if k is None else max(k + n, low) if k < 0 else min(k, high)
        for k, default in ((start, low), (stop, high))
    )
    length = max((last - first + abs(step) - 1) // abs(step), 0)
    return length if length > 1 else int(length)


def is_known(n: Size | int) -> bool:
    """Return whether the present value of a size can be told without looking at any data."""
    values = _in_force.get().values
    return not isinstance(n, Size) or all(
        values.get(x, x.example) is not None for x in variables_in(n.terms)
    )


def as_seen(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a traced value's shape, in a form that hides each `Size` if the user's code asks."""
    is_hidden = Size in map(type, shape) and _in_force.get().user_is_running()
    return _WatchedShape(shape) if is_hidden else shape


def as_number(n: int) -> Any:
    """Return a size as a Python float for an operator to take, which is traced if it may vary."""
    return _in_force.get().as_number(n) if isinstance(n, Size) else float(n)


def traced_for(x: Any, shape: tuple[int, ...]) -> Any:
    """Return the operand of a result of `shape`, as a traced value if that shape may vary."""
    return _in_force.get().as_traced(x) if Size in map(type, shape) else x


def substituted(x: Any, replace: Callable[[Size], Any]) -> Any:
    """Return `x` with `replace` applied to each `Size` in it, or itself if nothing changes.

    It looks into tuples and dataclasses. A size that a function or another object holds cannot be
    replaced, so its value becomes fixed.
    """
    if isinstance(x, Size):
        return replace(x)
    if isinstance(x, tuple):
        items = [substituted(item, replace) for item in x]
        return x if all(map(operator.is_, items, x)) else tuple.__new__(type(x), items)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        old = {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if field.init}
        new = {name: substituted(value, replace) for name, value in old.items()}
        return x if all(new[name] is old[name] for name in old) else type(x)(**new)
    held = [cell.cell_contents for cell in getattr(x, "__closure__", None) or ()]
    held += getattr(x, "__dict__", {}).values()
    if isinstance(x, functools.partial):
        held = [*x.args, *x.keywords.values()]
    for item in held:
        substituted(item if isinstance(item, Size | tuple) else None, int)
    return x


def variables_within(x: Any) -> set[Variable]:
    """Return the variables of each `Size` that `substituted` finds in `x`."""
    found: set[Variable] = set()
    substituted(x, lambda n: found.update(variables_in(n.terms)) or n)  # type: ignore[func-returns-value]
    return found


def at_values(x: Any, values: Values) -> Any:
    """Return `x` with `values`, which may be sizes too, in place of those variables."""
    return substituted(x, lambda n: _with_values(n.terms, values))


def _with_values(terms: Terms, values: Values) -> Size | int:
    total: Size | int = 0
    for factors, coefficient in terms:
        product: Size | int = coefficient
        for x in factors:
            if isinstance(x, Quotient):
                product *= _with_values(x[0], values) // _with_values(x[1], values)
            else:
                product *= values[x] if x in values else Size.of(x)
        total += product
    return total
