"""The boundary of a public call, where PyTorch's tensors come in and go out.

Inside the library, every array is a backend's own. Each call of a public function has a
`CallContext`. Operands that turn out to be tensors are unwrapped as they are met, and if there was
one, the results are wrapped on the way out. An `ArgumentConverter` does both, and its code is
loaded when the first tensor is met (see `tensor_support`).
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.reads import arrays_read, note_reads
from rowsparse.backends import (
    CPU,
    CurrentBackend,
    backend,
    make_current,
    requested_backend,
    running_on,
    triton_on,
)
from rowsparse.engine import tree
from rowsparse.engine.tensor_support import ArgumentConverter, holds_tensors, loaded, uncompiled
from rowsparse.engine.tracing import Tracer

P = ParamSpec("P")
T = TypeVar("T")


class CallContext:
    """The state of one running call of a public function."""

    __slots__ = ("materialized", "outer", "runs_user_function", "tensor_arguments")

    def __init__(self, outer: "CallContext | None"):
        self.outer = outer  # the context of the public call that made this one
        self.tensor_arguments: ArgumentConverter | None = None
        # An iterator among the arguments that has been consumed, and its items.
        self.materialized: tuple[Iterator[ArrayLike], list[ArrayLike]] | None = None
        # Whether the call is running a user's function, which expects its own kind of array.
        self.runs_user_function = False


class Redispatch(BaseException):
    """A request to restart the current public call on the backend that a tensor needs.

    It is raised before the call has written to any array.
    """

    def __init__(self, needed: CurrentBackend):
        self.needed = needed


_current_call: ContextVar[CallContext | None] = ContextVar("current_call", default=None)
current_call = _current_call.get


def tensor_arguments(context: CallContext | None = None) -> ArgumentConverter:
    """Return the converter of a call's tensors, made on first use. The default is this call."""
    context = context or current_call() or CallContext(None)
    if context.tensor_arguments is None:
        context.tensor_arguments = loaded().converter()
    return context.tensor_arguments


def materialize(iterator: Iterator[ArrayLike]) -> list[ArrayLike]:
    """Return the items of an iterator argument, and keep them in case the call is redispatched."""
    items = list(iterator)
    if context := current_call():
        context.materialized = iterator, items
    return items


def writable(x: ArrayLike, name: str) -> Result:
    """Return the current backend's view of an array that is to be changed in place."""
    needs_view = backend() is not CPU and isinstance(getattr(x, "_data", x), np.ndarray)
    return tensor_arguments().as_output(x, name) if needs_view or holds_tensors(x) else x


def _note_untraced_call(arguments: object, result: object) -> None:
    """Record the arrays that a call has read, unless it is part of the trace."""
    results = tree.flatten(result)[0]
    if not any(isinstance(x, Tracer) for x in results):
        note_reads(tree.flatten(arguments)[0], results)


def _call_in_context(
    f: Callable[..., T], args: tuple[Any, ...], options: dict[str, Any], redispatched: bool = False
) -> T:
    """Call `f` in a new context, and again on another backend if it asks for one.

    If `redispatched` is set, the caller is on another backend than `f`. The result is then always
    converted, since no array of this backend may reach the caller.
    """
    if requested_backend() == "triton" and backend() is CPU:
        needed = triton_on("cpu")
    else:
        context = CallContext(current_call())
        try:
            _current_call.set(context)  # inside the block, since Ctrl-C may come as it returns
            if (
                context.outer
                and context.outer.runs_user_function
                and (context.outer.tensor_arguments or backend() is not CPU)
            ):
                tensor_arguments(context).kind = tensor_arguments(context.outer).kind
            result = f(*args, **options)
            if context.outer and arrays_read.get() is not None:
                _note_untraced_call((args, options, context.materialized), result)
            if not redispatched:
                converter = context.tensor_arguments
                return converter.wrap_result(result) if converter else result
            converter = tensor_arguments(context)
            result = converter.wrap_result(result)
        except Redispatch as request:
            needed = request.needed
            if context.materialized:
                iterator, items = context.materialized
                args = tuple(items if x is iterator else x for x in args)
                options = {k: items if x is iterator else x for k, x in options.items()}
        else:
            # A tracer cannot be converted, so its transformation has to change backends too.
            if converter.returned_tracer:
                raise Redispatch(backend())
            return result
        finally:
            _current_call.set(context.outer)
    before = backend()
    try:
        with running_on(needed):
            return _call_in_context(f, args, options, redispatched=True)
    except KeyboardInterrupt:
        make_current(before)
        raise


def public(f: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function, so that it takes tensors and runs on their device's backend."""

    @functools.wraps(f, updated=())
    def entry(*args: P.args, **options: P.kwargs) -> T:
        return _call_in_context(f, args, options)

    return uncompiled(entry)


def bind_to_current_call(f: Callable[P, T]) -> Callable[P, T]:
    """Wrap `f`, which runs later, to use the current call's backend and its kind of result."""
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
