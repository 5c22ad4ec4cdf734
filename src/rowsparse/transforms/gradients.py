"""The public gradient transformations: `vjp`, `grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.construction import zeros_of
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, TRANSPOSES, ArrayType, as_integers
from rowsparse.dtypes import FLOATS
from rowsparse.engine import tree
from rowsparse.engine.calls import bind_to_current_call, current_call, public
from rowsparse.engine.dispatch import array_operand, operand, type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.engine.tracing import Tracer
from rowsparse.engine.tree import ArrayTree
from rowsparse.ops import parts  # noqa: F401  # It registers the constructors of traced arrays.
from rowsparse.ops.shape import expand, reshape
from rowsparse.ops.storage import with_type
from rowsparse.transforms.aliasing import copy_if_aliased
from rowsparse.transforms.copying_tape import CopyingTape
from rowsparse.transforms.symbolic import Argument
from rowsparse.transforms.tape import Tape, TapeTracer

_NO_HEAD: Any = object()  # stands for the zero head gradient of an auxiliary result


@public
def vjp(
    f: Callable[..., Result], *args: ArrayTree
) -> tuple[Result, Callable[[ArrayTree], tuple[Result, ...]]]:
    """Call `f`, and return its result with a function that computes vector-Jacobian products.

    The arguments, the result and the head gradient may be lists, tuples or dicts of arrays, in any
    storage. The arrays that the pullback needs are copied, so all may be changed before it is
    called. `grad` and `value_and_grad` copy only constants of up to 64 KiB.

    Args:
        f: A function written with rowsparse's operators.
        *args: The arguments to call it with, all of which are differentiated.

    Returns:
        The pair `(f(*args), pullback)`. `pullback(head)` takes the gradient of the result, in which
        a Python number may stand for a constant array, and returns a tuple with each argument's
        gradient. It raises a `ValueError` if `head` lacks the result's structure or shapes.

    Raises:
        TypeError: If an argument or the result holds something other than arrays and numbers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> y, pullback = rs.vjp(lambda x: x * x, np.array([1.0, 2.0]))
        >>> pullback(np.array([1.0, 10.0]))
        (array([ 2., 40.]),)
    """
    return _vjp_on(CopyingTape(), f, *args)


def _vjp_on(
    tape: Tape, f: Callable[..., Result], *args: ArrayTree
) -> tuple[Result, Callable[[ArrayTree], tuple[Result, ...]]]:
    leaves, structure = tree.flatten(args)
    names = tree.names(structure, "args")
    inputs = [TapeTracer(tape, operand(x, n), False) for x, n in zip(leaves, names, strict=True)]
    context = current_call()
    assert context
    context.runs_user_function = True
    try:
        outputs, out_structure = tree.flatten(f(*tree.unflatten(structure, inputs)))
    finally:
        tape.open = context.runs_user_function = False
    outputs = [operand(y, "the result of f") for y in outputs]
    values, _, _ = tape.split(outputs)

    def pullback(head: ArrayTree) -> tuple[Result, ...]:
        given = tree.leaves_like(out_structure, head, "head")
        heads = [
            None if g is _NO_HEAD else _checked_head(g, type_of(y))
            for g, y in zip(given, values, strict=True)
        ]
        found = tape.pull_back(outputs, heads, inputs)
        with no_fallback_warnings():
            gradients = [_like_argument(g, x._type) for g, x in zip(found, inputs, strict=True)]
        return tree.unflatten(structure, copy_if_aliased(gradients, heads))

    return tree.unflatten(out_structure, values), bind_to_current_call(pullback)


@public
def _vjp_without_copies(
    f: Callable[..., Result], *args: ArrayTree
) -> tuple[Result, Callable[[ArrayTree], tuple[Result, ...]]]:
    """Do what `vjp` does on a plain tape, for a pullback that is called before any change."""
    return _vjp_on(Tape(), f, *args)


def _checked_head(head: ArrayLike, out: ArrayType) -> Array:
    """Check and convert a user's head gradient for a result of type `out`."""
    is_number = isinstance(head, int | float)
    g: Array = array_operand(head, "head", transposed=out.stype in TRANSPOSES)
    if g.shape != out.shape and not is_number:
        raise ValueError(f"head must have the result's shape {out.shape}, but has {g.shape}")
    if out.dtype in FLOATS and (is_number or g.dtype not in FLOATS):
        g = with_type(g, out.dtype)
    return reshape(g, (1,) * out.ndim) if is_number else g


def _like_argument(g: Array | None, x: ArrayType) -> Array:
    """Return `g` in the shape and type of its argument `x`. For None, it stores no rows."""
    if g is None:
        stype = CSR if x.stype == CSR else ROW_SPARSE
        return zeros_of(x._replace(stype=stype if x.shape else DENSE))
    array = array_operand(g, "g", transposed=x.stype in TRANSPOSES)
    return expand(with_type(array, x.dtype) if x.dtype in FLOATS else array, x.shape)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Result, Result]]:
    """Return a function that computes both the value and the gradient of the scalar function `f`.

    Args:
        f: A function that is written with rowsparse's operators and returns a scalar.
        argnums: The position of the argument to differentiate by, or a tuple of positions. Such an
            argument is a floating-point array, or a list, tuple or dict of them.
        has_aux: Whether `f` returns a pair of the scalar and anything else, which is passed on. The
            value is then that pair. Traced arrays in it must be held by lists, tuples or dicts.

    Returns:
        A function that takes the arguments of `f` and returns `(value, gradient)`. The gradient has
        its argument's structure, and is a tuple of gradients if `argnums` is a tuple. The function
        raises a `TypeError` or `ValueError` if the arguments or the result are not as described.

    Raises:
        TypeError: If `f` is not callable, or `argnums` is not made of integers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> rs.value_and_grad(lambda x: rs.sum(x * x))(np.array([1.0, 2.0]))
        (array(5.), array([2., 4.]))
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {f!r}")
    numbers = as_integers(argnums, "argnums")

    @functools.wraps(f, updated=())
    def differentiated(*args: ArrayTree, **options: Argument) -> tuple[ArrayLike, ArrayTree]:
        chosen = _positions(numbers, len(args))

        aux: list[Any] = []  # the leaves of the auxiliary result, and then its structure

        def of_chosen(*variables: ArrayTree) -> tuple[ArrayLike, list[Tracer]]:
            for x in tree.flatten(variables)[0]:
                if x.dtype not in FLOATS:
                    raise TypeError(f"grad needs floating-point arguments, but got {x.dtype}")
            replaced = dict(zip(chosen, variables, strict=True))
            out: Result = f(*(replaced.get(k, x) for k, x in enumerate(args)), **options)
            if has_aux and not (isinstance(out, list | tuple) and len(out) == 2):
                raise TypeError(f"with has_aux, f must return a pair, not {out!r}")
            out, others = out if has_aux else (out, None)
            leaves, structure = tree.flatten(others)
            aux[:] = *leaves, structure
            if out is None or isinstance(out, list | tuple | dict):
                raise TypeError(f"f must return a scalar, not {type(out).__name__}")
            if shape := tuple(np.shape(out)):
                raise ValueError(f"f must return a scalar, but its result has shape {shape}")
            return out, [x for x in leaves if isinstance(x, Tracer)]

        (value, traced), pullback = _vjp_without_copies(of_chosen, *(args[k] for k in chosen))
        gradients, values = pullback((1.0, [_NO_HEAD] * len(traced))), iter(traced)
        if has_aux:
            leaves = [next(values) if isinstance(x, Tracer) else x for x in aux[:-1]]
            value = value, tree.unflatten(aux[-1], leaves)
        return value, gradients if np.ndim(argnums) else gradients[0]

    return differentiated


def _positions(argnums: tuple[int, ...], count: int) -> list[int]:
    """Check `argnums` against `count` positional arguments, and resolve the negative ones."""
    if not all(-count <= k < count for k in argnums):
        raise ValueError(f"argnums is {argnums}, but there are {count} positional arguments")
    chosen = [k % count for k in argnums]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"argnums names an argument twice: {argnums}")
    return chosen


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Result]:
    """Return a function that computes the gradient of the scalar function `f`.

    Args:
        f: A function that is written with rowsparse's operators and returns a scalar.
        argnums: The position of the argument to differentiate by, or a tuple of positions.
        has_aux: Whether `f` returns a pair of the scalar and anything else. The function then
            returns a pair of the gradient and that other result.

    Returns:
        A function that takes the arguments of `f` and returns the gradient, as described for
        `value_and_grad`.

    Raises:
        TypeError: If `f` is not callable, or `argnums` is not made of integers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> g = rs.grad(lambda table: rs.sum(rs.embedding(table, [3, 3, 7])))(np.ones((10, 1)))
        >>> g.indices, g.data.ravel()
        (array([3, 7]), array([2., 1.]))
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Argument, **options: Argument) -> ArrayTree:
        value, found = both(*args, **options)
        return (found, value[1]) if has_aux else found

    return gradient
