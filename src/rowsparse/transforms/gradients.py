"""`vjp`, `grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.construction import zeros_of
from rowsparse.arrays.types import DENSE, NUMBER, ROW_SPARSE, TRANSPOSED, ArrayType, as_integers
from rowsparse.dtypes import FLOATS
from rowsparse.engine import tree
from rowsparse.engine.calls import bind_to_current_call, current_call, public
from rowsparse.engine.dispatch import array_operand, operand, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.ops.shape import expand, reshape
from rowsparse.ops.storage import with_type
from rowsparse.transforms.aliasing import copy_if_aliased
from rowsparse.transforms.tape import Tape, TapeTracer


@public
def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`(f(*args), pullback)`, where `pullback(head)` gives a tuple with each argument's gradient.

    Arguments, the result and the head may be lists, tuples or dicts of arrays, in any storage.
    The pullback reads the arguments again, so call it before changing them.
    """
    leaves, structure = tree.flatten(args)
    tape = Tape()
    names = tree.names(structure, "args")
    inputs = [TapeTracer(tape, operand(x, n), False) for x, n in zip(leaves, names, strict=True)]
    context = current_call()
    assert context
    context.runs_user_function = True
    try:
        outputs, out_structure = tree.flatten(f(*tree.unflatten(structure, inputs)))
    finally:
        tape.open = context.runs_user_function = False
    outputs = [operand(y, "the result of f", transposed=True) for y in outputs]
    values, _ = tape.split(outputs)

    def pullback(head: Any) -> tuple[Any, ...]:
        given = tree.leaves_like(out_structure, head, "head")
        heads = [_head(g, type_of(y)) for g, y in zip(given, values, strict=True)]
        found = tape.pull_back(outputs, heads, inputs)
        with no_fallback_warnings():
            gradients = [_gradient(g, x._type) for g, x in zip(found, inputs, strict=True)]
        return tree.unflatten(structure, copy_if_aliased(gradients, heads))

    return tree.unflatten(out_structure, values), bind_to_current_call(pullback)


def _head(g: Any, out: ArrayType) -> Array:
    is_number = isinstance(g, int | float)
    g = array_operand(g, "head")
    if g.shape != out.shape and not is_number:
        raise ValueError(f"head must have the result's shape {out.shape}, but has {g.shape}")
    if out.dtype in FLOATS and (is_number or g.dtype not in FLOATS):
        g = with_type(g, out.dtype)
    return reshape(g, (1,) * out.ndim) if is_number else g


def _gradient(g: Array, x: ArrayType) -> Array:
    """The gradient in its argument's shape and type. One that is zero stores nothing."""
    if g is None:
        stype = x.stype if x.stype not in (DENSE, NUMBER, TRANSPOSED) else ROW_SPARSE
        return zeros_of(x._replace(stype=stype if x.shape else DENSE))
    g = array_operand(g, "g")
    return expand(with_type(g, x.dtype) if x.dtype in FLOATS else g, x.shape)


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that returns `(value, gradient)` of the scalar function `f`.

    The gradient is by argument `argnums`, or a tuple of them if that is a tuple. An argument may
    be a list, tuple or dict of floating-point arrays.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {f!r}")
    numbers = as_integers(argnums, "argnums")

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **options: Any) -> tuple[Array, Any]:
        chosen = _positions(numbers, len(args))

        def of_chosen(*variables: Any) -> Array:
            for x in tree.flatten(variables)[0]:
                if x.dtype not in FLOATS:
                    raise TypeError(f"grad needs floating-point arguments, but got {x.dtype}")
            replaced = dict(zip(chosen, variables, strict=True))
            out = f(*(replaced.get(k, x) for k, x in enumerate(args)), **options)
            if out is None or isinstance(out, list | tuple | dict):
                raise TypeError(f"f must return a scalar, not {type(out).__name__}")
            if shape := tuple(np.shape(out)):
                raise ValueError(f"f must return a scalar, but its result has shape {shape}")
            return out

        value, pullback = vjp(of_chosen, *(args[k] for k in chosen))
        gradients = pullback(1.0)
        return value, gradients if np.ndim(argnums) else gradients[0]

    return differentiated


def _positions(argnums: tuple[int, ...], count: int) -> list[int]:
    if not all(-count <= k < count for k in argnums):
        raise ValueError(f"argnums is {argnums}, but there are {count} positional arguments")
    chosen = [k % count for k in argnums]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"argnums names an argument twice: {argnums}")
    return chosen


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that returns the gradient of the scalar function `f`; see `value_and_grad`."""
    both = value_and_grad(f, argnums)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **options: Any) -> Any:
        return both(*args, **options)[1]

    return gradient
