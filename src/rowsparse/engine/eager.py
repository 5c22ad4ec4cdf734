"""Makes an operator's function public, with a cache in front of it for calls on small arrays.

On small arrays, checking and converting the arguments takes longer than the kernel. So each
function remembers the *signatures* of its calls, in which arrays and floats count by type and
anything else by value. A signature that keeps coming gets a shortcut to the operators' plans.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from rowsparse.arrays.base import Result
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.reads import arrays_read
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends import CPU, backend, requested_backend
from rowsparse.engine import tensor_support
from rowsparse.engine.calls import current_call, public
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.eager_steps import steps_of

P = ParamSpec("P")
T = TypeVar("T")

# Finding a shortcut costs about as much as this many calls save.
CALLS_BEFORE_SHORTCUT = 8
_MOST_SIGNATURES = 512  # for each function
_MOST_ITEMS = 16  # in a list among the arguments
_MOST_BYTES = 1 << 23  # in a result on which a shortcut is tried out

_SPARSE = frozenset({RowSparseArray, CSRArray, TransposedCSR})
_BY_VALUE = frozenset(
    {int, bool, str, type, type(None), *(type(np.dtype(code)) for code in np.typecodes["All"])}
)
_BOUNDS = frozenset({int, type(None)})  # of a slice
_TENSOR = object()  # precedes the signature of a tensor's view


def _describe(arguments: Iterable[Any], key: list[Any], inputs: list[Any]) -> bool:
    """Add the arguments' signature to `key`, and their arrays and floats to `inputs`.

    The result is False if an argument needs the ordinary route.
    """
    for x in arguments:
        kind = type(x)
        if kind is np.ndarray:
            key.append(x.shape)
            key.append(x.dtype)
            inputs.append(x)
        elif kind in _SPARSE:
            key.append(x._type)
            inputs.append(x)
        elif kind in _BY_VALUE:
            key.append(kind)
            key.append(x)
        elif kind is float:
            key.append(kind)
            inputs.append(x)
        elif kind is tuple or kind is list:
            key += kind, len(x)
            if len(x) > _MOST_ITEMS or not _describe(x, key, inputs):
                return False
        elif kind is slice:
            bounds = x.start, x.stop, x.step
            if not _BOUNDS.issuperset(map(type, bounds)):
                return False
            key += kind, bounds
        elif current_call() is None and (view := tensor_support.plain_view(x)) is not None:
            key += _TENSOR, (view.shape, view.dtype) if type(view) is np.ndarray else view._type
            inputs.append(view)
        else:
            return False
    return True


def _is_noting_reads() -> bool:
    return arrays_read.get() is not None


def _is_array(x: Any) -> bool:
    return type(x) is np.ndarray or type(x) in _SPARSE


def _with_views(x: Any) -> Any:
    """Return an argument with views in place of its tensors."""
    if type(x) is list or type(x) is tuple:
        return type(x)(map(_with_views, x))
    return x if (view := tensor_support.plain_view(x)) is None else view


def _shortcut(
    function: Callable[..., Result],
    args: tuple[Any, ...],
    options: dict[str, Any],
    inputs: list[Any],
    result: Result,
) -> Callable[..., Result] | None:
    """Return a function of the `inputs` that gives a call's `result`, or None if there is none."""
    options = {name: _with_views(x) for name, x in options.items()}
    args, viewed = _with_views(args), _with_views(result)
    if not _is_array(viewed):
        return None
    steps = steps_of(function, args, options, lambda x: _is_array(x) or type(x) is float)
    if steps:
        run = steps.run
    elif steps := steps_of(function, args, options, _is_array):
        run = _for_these_floats(steps.run, inputs)
    else:
        return None
    if steps.copies and viewed.nbytes > _MOST_BYTES:
        return None
    again = run(*inputs)
    # A function may treat tracers differently, so its steps have to prove themselves.
    if steps.copies:
        is_alike = _contents(again) == _contents(viewed)
    else:
        # A tensor that comes back as it is would become another, so it takes the ordinary route.
        is_alike = type_of(again) == type_of(viewed) and all(
            (again is x) == (result is x) for x in inputs
        )
    if not is_alike:
        return None
    if viewed is result:
        return run
    as_tensors = tensor_support.loaded().plain_result
    return lambda *inputs: as_tensors(run(*inputs))


def _for_these_floats(run: Callable[..., Result], given: list[Any]) -> Callable[..., Result]:
    """Wrap steps that have the floats among `given` as constants, to give None for others."""
    floats = [(k, x.hex()) for k, x in enumerate(given) if type(x) is float]
    arrays = [k for k, x in enumerate(given) if type(x) is not float]

    def checked(*inputs: Any) -> Result:
        for k, value in floats:
            if inputs[k].hex() != value:
                return None
        return run(*map(inputs.__getitem__, arrays))

    return checked


def _contents(x: Any) -> object:
    """Return a value that is equal for two results only if they are the same to the bit."""
    if isinstance(x, TransposedCSR):
        return [_contents(x.source)]
    if isinstance(x, SparseArray):
        return x._type, *map(_contents, (x._data, x._pattern.indices, x._pattern.indptr))
    return (x.shape, x.dtype, x.tobytes()) if type(x) is np.ndarray else id(x)


def _with_shortcuts(function: Callable[P, T]) -> Callable[P, T]:
    """Return `public(function)`, behind a cache of shortcuts."""
    ordinary = public(function)
    shortcuts: dict[tuple[Any, ...], Callable[..., Result]] = {}
    calls: dict[tuple[Any, ...], int] = {}  # how often each signature has come without a shortcut

    def missed(key: tuple[Any, ...], inputs: list[Any], args: Any, options: Any) -> T:
        """Take the ordinary route, and at the right call keep a shortcut that agrees with it."""
        result = ordinary(*args, **options)
        if len(calls) >= _MOST_SIGNATURES:
            calls.clear()
            shortcuts.clear()
        count = calls[key] = calls.get(key, 0) + 1
        if count == CALLS_BEFORE_SHORTCUT and (
            run := _shortcut(function, args, options, inputs, result)
        ):
            shortcuts[key] = run
        return result

    @functools.wraps(function, updated=())
    def entry(*args: P.args, **options: P.kwargs) -> T:
        if (
            ("torch._dynamo" in sys.modules and tensor_support.compiler_may_be_on())
            or backend() is not CPU
            or requested_backend() == "triton"
            or ((outer := current_call()) and (outer.runs_user_function or _is_noting_reads()))
            or "out" in options
        ):
            return ordinary(*args, **options)
        parts: list[Any] = [*options]
        inputs: list[Any] = []
        if not _describe([*args, *options.values()] if options else args, parts, inputs):
            return ordinary(*args, **options)
        run = shortcuts.get(key := tuple(parts))
        if run and (result := run(*inputs)) is not None:
            return result
        return missed(key, inputs, args, options)

    return entry


def implements(*names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that makes an operator's function `public`, and gives it shortcuts.

    The function must have no effect but its result, apart from writing to `out`. The arrays'
    methods and operator overloads, and NumPy's functions of the given `names`, then call it.
    """

    def register(function: Callable[P, T]) -> Callable[P, T]:
        function = _with_shortcuts(function)
        OVERLOADS.update(dict.fromkeys(names, function))
        return function

    return register
