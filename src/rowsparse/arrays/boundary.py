"""Where PyTorch's tensors come in and go out.

Inside, every array is a backend's own. A public function is a *visit*: operands that turn out to
be tensors are unwrapped as they are met, and if any was, its results are wrapped on the way out.
`rowsparse.tensors` does both, and is imported when the first tensor is met.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np

from rowsparse.backends import asked_for, backend, cpu, running_on, triton_on

F = TypeVar("F", bound=Callable[..., Any])


class Visit:
    __slots__ = ("drained", "guests", "hosts", "outer")

    def __init__(self, outer: "Visit | None"):
        self.outer = outer
        self.guests: Any = None
        self.drained: tuple[Any, list[Any]] | None = None  # an iterator and its items
        self.hosts = False  # whether it runs a user's function, which expects its own kind of array


class Elsewhere(BaseException):
    """Restarts a visit on the backend that a tensor needs. Nothing has been written by then."""

    def __init__(self, needed: Any):
        self.needed = needed


class HoldsTensors:
    """Marks a sparse array whose values are a tensor."""

    __slots__ = ()


_visit: ContextVar[Visit | None] = ContextVar("visit", default=None)
current_visit = _visit.get


def is_foreign(x: Any) -> bool:
    torch = sys.modules.get("torch")  # if it is not imported, x is not one of its tensors
    return torch is not None and isinstance(x, (torch.Tensor, HoldsTensors))


def guests(visit: Visit | None = None) -> Any:
    """The tensors of a visit, by default the current one."""
    visit = visit or current_visit() or Visit(None)
    if visit.guests is None:
        from rowsparse.tensors.guests import Guests

        visit.guests = Guests()
    return visit.guests


def drain(iterator: Any) -> list[Any]:
    """Its items, which are kept in case the visit has to start again."""
    items = list(iterator)
    if visit := current_visit():
        visit.drained = iterator, items
    return items


def writable(x: Any, name: str) -> Any:
    """The backend's view of an array that is to be changed in place."""
    stranger = backend() is not cpu and isinstance(getattr(x, "_data", x), np.ndarray)
    return guests().target(x, name) if stranger or is_foreign(x) else x


def _cross(
    f: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], moved: bool = False
) -> Any:
    """With `moved`, the caller is on another backend, so no array of this one may reach it."""
    if asked_for() == "triton" and backend() is cpu:
        needed = triton_on("cpu")
    else:
        visit = Visit(current_visit())
        token = _visit.set(visit)
        try:
            if visit.outer and visit.outer.hosts and (visit.outer.guests or backend() is not cpu):
                guests(visit).kind = guests(visit.outer).kind
            result = f(*args, **options)
            if not moved:
                return visit.guests.give(result) if visit.guests else result
            given = guests(visit).give(result)
        except Elsewhere as move:
            needed = move.needed
            if visit.drained:
                iterator, items = visit.drained
                args = tuple(items if x is iterator else x for x in args)
                options = {k: items if x is iterator else x for k, x in options.items()}
        else:
            if visit.guests.gave_traced:  # so the transformation around this call has to move too
                raise Elsewhere(backend())
            return given
        finally:
            _visit.reset(token)
    with running_on(needed):
        return _cross(f, args, options, moved=True)


def uncompiled(f: F) -> F:
    """Keep `torch.compile` from tracing `f`, without importing it for those who do not use it."""
    shielded: list[Callable[..., Any]] = []

    @functools.wraps(f, updated=())
    def entry(*args: Any, **options: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return f(*args, **options)
        if not shielded:
            shielded.append(sys.modules["torch"].compiler.disable(f))
        return shielded[0](*args, **options)

    return cast(F, entry)


def public(f: F) -> F:
    """Let `f` take tensors."""

    @functools.wraps(f, updated=())
    def visit(*args: Any, **options: Any) -> Any:
        return _cross(f, args, options)

    return cast(F, uncompiled(visit))


def continued(f: F) -> F:
    """Let `f`, which is called later, return what the current visit would."""
    device, visit = backend(), current_visit()
    kind = visit and visit.guests and visit.guests.kind

    @functools.wraps(f)
    @public
    def later(*args: Any) -> Any:
        if backend() is not device and device is not cpu:
            raise Elsewhere(device)
        if kind:
            guests().kind = kind
        return f(*args)

    return cast(F, later)
