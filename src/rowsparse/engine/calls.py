"""Where PyTorch's tensors come in and go out.

Inside, every array is a backend's own. A public function is a *visit*: operands that turn out to
be tensors are unwrapped as they are met, and if any was, its results are wrapped on the way out.
`rowsparse.tensors` does both, and is imported when the first tensor is met.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.backends import CPU, asked_for, backend, running_on, triton_on
from rowsparse.engine.tensor_support import ArgumentConverter, holds_tensors, loaded, uncompiled

P = ParamSpec("P")
T = TypeVar("T")


class CallContext:
    __slots__ = ("materialized", "outer", "runs_user_function", "tensor_arguments")

    def __init__(self, outer: "CallContext | None"):
        self.outer = outer
        self.tensor_arguments: ArgumentConverter | None = None
        self.materialized: tuple[Any, list[Any]] | None = None  # an iterator and its items
        self.runs_user_function = (
            False  # whether it runs a user's function, which expects its own kind of array
        )


class Redispatch(BaseException):
    """Restarts a visit on the backend that a tensor needs. Nothing has been written by then."""

    def __init__(self, needed: Any):
        self.needed = needed


_current_call: ContextVar[CallContext | None] = ContextVar("current_call", default=None)
current_call = _current_call.get


def tensor_arguments(context: CallContext | None = None) -> ArgumentConverter:
    """The tensors of a visit, by default the current one."""
    context = context or current_call() or CallContext(None)
    if context.tensor_arguments is None:
        context.tensor_arguments = loaded().converter()
    return context.tensor_arguments


def materialize(iterator: Any) -> list[Any]:
    """Its items, which are kept in case the visit has to start again."""
    items = list(iterator)
    if context := current_call():
        context.materialized = iterator, items
    return items


def writable(x: Any, name: str) -> Any:
    """The backend's view of an array that is to be changed in place."""
    stranger = backend() is not CPU and isinstance(getattr(x, "_data", x), np.ndarray)
    return tensor_arguments().as_output(x, name) if stranger or holds_tensors(x) else x


def _call_in_context(
    f: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], moved: bool = False
) -> Any:
    """With `moved`, the caller is on another backend, so no array of this one may reach it."""
    if asked_for() == "triton" and backend() is CPU:
        needed = triton_on("cpu")
    else:
        context = CallContext(current_call())
        token = _current_call.set(context)
        try:
            if (
                context.outer
                and context.outer.runs_user_function
                and (context.outer.tensor_arguments or backend() is not CPU)
            ):
                tensor_arguments(context).kind = tensor_arguments(context.outer).kind
            result = f(*args, **options)
            if not moved:
                return (
                    context.tensor_arguments.wrap_result(result)
                    if context.tensor_arguments
                    else result
                )
            given = tensor_arguments(context).wrap_result(result)
        except Redispatch as move:
            needed = move.needed
            if context.materialized:
                iterator, items = context.materialized
                args = tuple(items if x is iterator else x for x in args)
                options = {k: items if x is iterator else x for k, x in options.items()}
        else:
            if (
                context.tensor_arguments.returned_tracer
            ):  # so the transformation around this call has to move too
                raise Redispatch(backend())
            return given
        finally:
            _current_call.reset(token)
    with running_on(needed):
        return _call_in_context(f, args, options, moved=True)


def public(f: Callable[P, T]) -> Callable[P, T]:
    """Let `f` take tensors."""

    @functools.wraps(f, updated=())
    def entry(*args: P.args, **options: P.kwargs) -> T:
        return _call_in_context(f, args, options)

    return uncompiled(entry)


def implements(*names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function the one that methods, signs and NumPy's functions of these names call.

    That makes it `public` too.
    """

    def register(function: Callable[P, T]) -> Callable[P, T]:
        function = public(function)
        OVERLOADS.update(dict.fromkeys(names, function))
        return function

    return register


def bind_to_current_call(f: Callable[P, T]) -> Callable[P, T]:
    """Let `f`, which is called later, return what the current visit would."""
    device, context = backend(), current_call()
    kind = context and context.tensor_arguments and context.tensor_arguments.kind

    @functools.wraps(f)
    @public
    def later(*args: P.args, **options: P.kwargs) -> T:
        if backend() is not device and device is not CPU:
            raise Redispatch(device)
        if kind:
            tensor_arguments().kind = kind
        return f(*args, **options)

    return later
