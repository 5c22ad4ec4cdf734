"""The public gradient transformations: `vjp`, `grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rowsparse.arrays.base import Array, ArrayLike, Operand, Result
from rowsparse.arrays.construction import zeros_of
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, TRANSPOSES, ArrayType, as_integers
from rowsparse.backends import backend
from rowsparse.dtypes import FLOAT64, FLOATS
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
from rowsparse.transforms.repeated_backward import repeated
from rowsparse.transforms.symbolic import Argument
from rowsparse.transforms.tape import Tape, TapeTracer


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
    tape = CopyingTape()
    inputs, structure = _variables(tape, args)
    result = _call_traced(tape, f, tree.unflatten(structure, inputs), {})
    outputs, out_structure = tree.flatten(result)
    outputs = [operand(y, "the result of f") for y in outputs]
    values, _, _ = tape.split(outputs)

    def pullback(head: ArrayTree) -> tuple[Result, ...]:
        given = tree.leaves_like(out_structure, head, "head")
        heads = [_checked_head(g, type_of(y)) for g, y in zip(given, values, strict=True)]
        return tree.unflatten(structure, _gradients(tape, outputs, heads, inputs))

    return tree.unflatten(out_structure, values), bind_to_current_call(pullback)


_names_of_leaves = functools.lru_cache(maxsize=256)(tree.names)


def _variables(tape: Tape, args: tuple[ArrayTree, ...]) -> tuple[list[TapeTracer], tree.Structure]:
    """Return a variable of `tape` for each leaf of the arguments, and their structure."""
    leaves, structure = tree.flatten(args)
    named = zip(leaves, _names_of_leaves(structure, "args"), strict=True)
    tape.argument_count = len(leaves)
    return [TapeTracer(tape, operand(x, name), False) for x, name in named], structure


def _call_traced(
    tape: Tape, f: Callable[..., Result], args: Sequence[Any], options: Mapping[str, Any]
) -> Result:
    """Call a user's function on variables of `tape`, which records nothing afterwards."""
    context = current_call()
    assert context
    context.runs_user_function = True
    try:
        return f(*args, **options)
    finally:
        tape.open = context.runs_user_function = False


def _gradients(
    tape: Tape, outputs: Sequence[Operand], heads: Sequence[Array], inputs: Sequence[TapeTracer]
) -> list[Array]:
    """Return each input's gradient in its shape and type, and in memory of its own."""

    def pull_back(tape: Tape, heads: Sequence[Array]) -> list[Array | None]:
        found = zip(tape.pull_back_to(numbers, heads, inputs), inputs, strict=True)
        with no_fallback_warnings():
            return [g if g is None else _like_argument(g, x._type) for g, x in found]

    numbers = tuple([y.number if tape.owns(y) else None for y in outputs])
    ends = numbers, *[x._type for x in inputs], *map(type_of, heads)
    found = zip(repeated(pull_back, ends, tape, heads), inputs, strict=True)
    return copy_if_aliased([_no_gradient(x._type) if g is None else g for g, x in found], heads)


def _checked_head(head: ArrayLike, out: ArrayType) -> Array:
    """Check and convert a user's head gradient for a result of type `out`."""
    is_number = isinstance(head, int | float)
    g: Array = array_operand(head, "head", transposed=out.stype in TRANSPOSES)
    if g.shape != out.shape and not is_number:
        raise ValueError(f"head must have the result's shape {out.shape}, but has {g.shape}")
    if out.dtype in FLOATS and (is_number or g.dtype not in FLOATS):
        g = with_type(g, out.dtype)
    return reshape(g, (1,) * out.ndim) if is_number else g


def _no_gradient(x: ArrayType) -> Array:
    """Return the gradient of an argument that the result does not depend on. It stores nothing."""
    stype = CSR if x.stype == CSR else ROW_SPARSE
    return zeros_of(x._replace(stype=stype if x.shape else DENSE))


def _like_argument(g: Array, x: ArrayType) -> Array:
    """Return `g` in the shape and type of its argument `x`."""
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

    is_single = not np.ndim(argnums)

    @public
    def run(args: tuple[Any, ...], options: dict[str, Any], aux: list[Any]) -> Result:
        """Return the value, the gradients, and the values of the tracers it leaves in `aux`."""
        chosen, tape, traced = _positions(numbers, len(args)), Tape(), list(args)
        inputs, structure = _variables(tape, tuple([args[k] for k in chosen]))
        for x in inputs:
            if x.dtype not in FLOATS:
                raise TypeError(f"grad needs floating-point arguments, but got {x.dtype}")
        for k, variable in zip(chosen, tree.unflatten(structure, inputs), strict=True):
            traced[k] = variable
        out, others = _call_traced(tape, f, traced, options), []
        if has_aux:
            if not (isinstance(out, list | tuple) and len(out) == 2):
                raise TypeError(f"with has_aux, f must return a pair, not {out!r}")
            out, (leaves, aux_structure) = out[0], tree.flatten(out[1])
            aux[:] = *leaves, aux_structure
            others = [operand(x, "aux") for x in leaves if isinstance(x, Tracer)]
        out = _scalar_result(out)
        dtype = type_of(out).dtype
        head = backend().from_host(np.array(1, dtype if dtype in FLOATS else FLOAT64))
        gradients = tree.unflatten(structure, _gradients(tape, [out], [head], inputs))
        value, *values = tape.split([out, *others])[0]
        return value, gradients[0] if is_single else gradients, values

    @functools.wraps(f, updated=())
    def differentiated(*args: ArrayTree, **options: Argument) -> tuple[ArrayLike, ArrayTree]:
        aux: list[Any] = []  # the leaves of the auxiliary result, and then its structure
        value, gradient, others = run(args, options, aux)
        if has_aux:
            values = iter(others)
            leaves = [next(values) if isinstance(x, Tracer) else x for x in aux[:-1]]
            value = value, tree.unflatten(aux[-1], leaves)
        return value, gradient

    return differentiated


def _scalar_result(out: Any) -> Operand:
    """Return the result of a function to differentiate as an operand, unless it is no scalar."""
    if out is None or isinstance(out, list | tuple | dict):
        raise TypeError(f"f must return a scalar, not {type(out).__name__}")
    value = operand(out, "the result of f")
    if shape := type_of(value).shape:
        raise ValueError(f"f must return a scalar, but its result has shape {shape}")
    return value


@functools.lru_cache(maxsize=256)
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
