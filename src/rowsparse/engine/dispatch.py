"""The one point that every operator call goes through."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rowsparse.arrays.base import Array, BaseArray
from rowsparse.arrays.construction import from_scipy, on_current_backend
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import CSR, DENSE, MAX_SIZE, NUMBER, TRANSPOSED, ArrayType, array_type
from rowsparse.arrays.validation import as_dense
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOAT64, INT64, NUMBERS
from rowsparse.engine import fallback, tree
from rowsparse.engine.calls import materialize, tensor_arguments
from rowsparse.engine.fused_kernel import eager_kernel
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer, innermost

_NUMBER_TYPES = {float: array_type((), FLOAT64, NUMBER), int: array_type((), INT64, NUMBER)}


def operand(x: Any, name: str, transposed: bool = False) -> Array:
    """What a user passed as `name`, as one of our arrays, a NumPy array or a Python number.

    The transpose of a CSR matrix is written out, unless `transposed` says that it is welcome.
    """
    kind = type(x)
    plain = kind is RowSparseArray or (kind is np.ndarray and x.dtype in NUMBERS)
    if kind is float or (plain and backend() is CPU):
        return x
    if holds_tensors(x):
        x = tensor_arguments().as_operand(x, name)
    elif is_scipy(x):
        with running_on(CPU):
            x = (
                TransposedCSR(from_scipy(x.T))
                if transposed and x.format == "csc"
                else from_scipy(x)
            )
    if isinstance(x, BaseArray):
        x = x if isinstance(x, Tracer) or backend() is CPU else on_current_backend(x, name)
        return OVERLOADS["asarray"](x, CSR) if x._type.stype == TRANSPOSED and not transposed else x
    if kind is int or kind is bool:
        return int(x) if -MAX_SIZE - 1 <= x <= MAX_SIZE else float(x)
    try:
        return as_dense(x, name, masks=True)
    except TypeError:  # inside `fuse`, a list of numbers arrives as a list of traced ones
        leaves, structure = tree.flatten(x)
        traced = [leaf for leaf in leaves if isinstance(leaf, Tracer)]
        if traced and structure != tree.LEAF:
            traced[0]._constant(f"an item of {name}", *traced[1:])
        raise


def array_operand(x: Any, name: str, transposed: bool = False) -> Array:
    """`operand`, for operators to which a Python number is an array of no dimensions."""
    x = operand(x, name, transposed)
    if isinstance(x, Tracer) and x._type.stype == NUMBER:
        return x.astype(x.dtype)
    return np.asarray(x) if type(x) in _NUMBER_TYPES else x


def operand_list(arrays: Any, name: str) -> list[Array]:
    """The items of a list, tuple or other iterable, or a dict's values, as operands."""
    if hasattr(arrays, "shape") or not hasattr(arrays, "__iter__"):
        raise TypeError(f"{name} must be a list of arrays, not {type(arrays).__name__}")
    arrays = materialize(arrays) if isinstance(arrays, Iterator) else arrays
    items = arrays.items() if isinstance(arrays, dict) else enumerate(arrays)
    return [array_operand(x, f"{name}[{key!r}]") for key, x in items]


def is_scipy(x: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")  # if it is not imported, x is not one of its arrays
    return scipy is not None and scipy.issparse(x)


def type_of(x: Array) -> ArrayType:
    if isinstance(x, DENSE_ARRAYS):
        return array_type(x.shape, x.dtype)
    return _NUMBER_TYPES.get(type(x)) or x._type


class Plan(NamedTuple):
    """What a call with arguments of known types does."""

    type: ArrayType
    run: Callable[..., Array]
    warning: str | None


@lru_cache(maxsize=4096)
def plan_for(op: Operator, *fields: tuple[Any, ...]) -> Plan:
    types = [array_type(*f) for f in fields]
    result = op.infer(*types)
    run = op.run if op.runs_alone(*types) else eager_kernel(op, types)
    return Plan(result, run, fallback.describe(op, types, result))


def plan(op: Operator, args: Sequence[Array]) -> Plan | None:
    """The plan for a call, or None if a trace has to handle it."""
    fields: list[tuple[Any, ...]] = []
    for x in args:
        if isinstance(x, DENSE_ARRAYS):
            fields.append((x.shape, x.dtype, DENSE))
        elif isinstance(x, Tracer):
            return None
        else:
            fields.append(_NUMBER_TYPES.get(type(x)) or x._type)
    return plan_for(op, *fields)


def apply(op: Operator, *args: Array) -> Array:
    """Call `op` on operands."""
    known = plan(op, args)
    if known is None:
        trace = innermost(args)
        assert trace
        return trace.process(op, args)
    if known.warning:
        fallback.warn(known.warning)
    return known.run(*args)
