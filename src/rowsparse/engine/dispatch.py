"""Converts what users pass into operands, and dispatches every call of an operator."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowsparse.arrays.base import ArrayLike, BaseArray, Operand, Result
from rowsparse.arrays.construction import on_current_backend
from rowsparse.arrays.csr import CSRArray, TransposedCSR
from rowsparse.arrays.from_scipy import from_scipy
from rowsparse.arrays.hooks import OVERLOADS
from rowsparse.arrays.reads import arrays_read, note_reads
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.sparse import SparseArray
from rowsparse.arrays.types import (
    CSR,
    DENSE,
    MAX_SIZE,
    NUMBER,
    TRANSPOSE_OF,
    TRANSPOSES,
    ArrayType,
    Shape,
    array_type,
)
from rowsparse.arrays.validation import as_dense
from rowsparse.backends import CPU, backend, running_on
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOAT64, INT64, NUMBERS, DType
from rowsparse.engine import fallback, tree
from rowsparse.engine.calls import materialize, tensor_arguments
from rowsparse.engine.eager_kernel import eager_kernel
from rowsparse.engine.memory_order import following_memory_order
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import OVERWRITTEN, Tracer, innermost, used_too_late

_new_tuple = tuple.__new__
_NUMBER_TYPES = {float: array_type((), FLOAT64, NUMBER), int: array_type((), INT64, NUMBER)}

# An `ArrayType`, or a plain tuple of its fields, which is equal to it and quicker to make.
_TypeFields: TypeAlias = tuple[Shape, DType, str]


def operand(x: Any, name: str) -> Result:
    """Convert the argument `name` to a dense, sparse or traced array, or to a Python number.

    `x` is whatever a user passed, and is refused if it is not an array of a supported type. A lazy
    transpose stays lazy.
    """
    kind = type(x)
    plain = (
        kind is RowSparseArray or kind is CSRArray or (kind is np.ndarray and x.dtype in NUMBERS)
    )
    if kind is float or (plain and backend() is CPU):
        return x
    if issubclass(kind, Tracer):
        if x._trace is OVERWRITTEN:
            raise used_too_late(x)
        return x
    if holds_tensors(x):
        x = tensor_arguments().as_operand(x, name)
    elif is_scipy(x):
        x = converted_from_scipy(x)
    if isinstance(x, BaseArray):
        if isinstance(x, SparseArray) and backend() is not CPU:
            x = on_current_backend(x, name)
        return x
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


def is_transpose(x: Operand) -> bool:
    """Return whether `x` is the lazy transpose of a sparse matrix, or a tracer of one."""
    return isinstance(x, BaseArray) and x._type.stype in TRANSPOSES


def written_out(x: Operand) -> Result:
    """Return a lazy transpose as an ordinary CSR matrix, and any other operand as it is."""
    return OVERLOADS["asarray"](x, CSR) if is_transpose(x) else x


def array_operand(x: ArrayLike, name: str, transposed: bool = False) -> Result:
    """Convert an argument as `operand` does, but make a number an array of no dimensions.

    By default a lazy transpose is written out, for callers that look at the storage type.
    """
    value = operand(x, name) if transposed else written_out(operand(x, name))
    if isinstance(value, Tracer) and value._type.stype == NUMBER:
        return value.astype(value.dtype)
    return np.asarray(value) if type(value) in _NUMBER_TYPES else value


def operand_list(
    arrays: Iterable[ArrayLike] | Mapping[str, ArrayLike], name: str, transposed: bool = False
) -> list[Result]:
    """Convert the items of an iterable, or the values of a dict, with `array_operand`."""
    if hasattr(arrays, "shape") or not hasattr(arrays, "__iter__"):
        raise TypeError(f"{name} must be a list of arrays, not {type(arrays).__name__}")
    arrays = materialize(arrays) if isinstance(arrays, Iterator) else arrays
    items = arrays.items() if isinstance(arrays, dict) else enumerate(arrays)
    return [array_operand(x, f"{name}[{key!r}]", transposed) for key, x in items]


def is_scipy(x: ArrayLike) -> bool:
    """Return whether `x` is one of SciPy's sparse arrays or matrices."""
    scipy = sys.modules.get("scipy.sparse")  # if it is not imported, x is not one of its arrays
    return scipy is not None and scipy.issparse(x)


def converted_from_scipy(x: Any, stype: str | None = None) -> SparseArray:
    """Return a SciPy sparse array as ours, which shares its values if it can."""
    if (read := arrays_read.get()) is not None:
        read.append(x)
    try:
        arrays_read.set(None)  # The matrix is watched as a whole, and not by its parts.
        with running_on(CPU):
            return from_scipy(x, stype)
    finally:
        arrays_read.set(read)


def type_of(x: Operand) -> ArrayType:
    """Return the shape, element type and storage type of an operand."""
    if isinstance(x, DENSE_ARRAYS):  # as `array_type` does, with one call less
        return _new_tuple(ArrayType, (x.shape, x.dtype, DENSE))
    return x._type if isinstance(x, BaseArray) else _NUMBER_TYPES[type(x)]


class Plan(NamedTuple):
    """What an operator does with arguments of known types."""

    type: ArrayType  # the result's
    run: Callable[..., Result]
    warning: str | None  # the text of the `StorageFallbackWarning`, if the call deserves one


@lru_cache(maxsize=4096)
def plan_for(op: Operator, *fields: _TypeFields) -> Plan:
    """Return the plan for calling `op` on arguments of the given types."""
    types = [array_type(*f) for f in fields]
    result = op.infer(*types)
    run = op.bound(*types) if op.runs_alone(*types) else eager_kernel(op, types)
    run = following_memory_order(run, op, types, apply)
    return Plan(result, run, fallback.describe(op, types, result))


def plan(op: Operator, args: Sequence[Operand]) -> Plan | None:
    """Return the plan for calling `op` on `args`, or None if the call cannot run as it is.

    That is so if a trace has to handle it, or if `op` does not take a lazy transpose among `args`.
    """
    fields: list[_TypeFields] = []
    for x in args:
        if isinstance(x, DENSE_ARRAYS):
            fields.append((x.shape, x.dtype, DENSE))
        elif isinstance(x, Tracer) or (type(x) is TransposedCSR and not op.takes_transposes):
            return None
        else:
            fields.append(x._type if isinstance(x, BaseArray) else _NUMBER_TYPES[type(x)])
    return plan_for(op, *fields)


def apply(op: Operator, *args: Operand) -> Result:
    """Call `op` on operands. If any is a tracer, the innermost trace handles the call."""
    known = plan(op, args)
    if known is None:
        for x in () if op.takes_transposes else args:
            if isinstance(x, BaseArray) and x._type.stype in TRANSPOSES:
                return _apply_to_transposes(op, args)
        trace = innermost(args)
        assert trace
        result = trace.process(op, args)
        if not op.passes and isinstance(args[0], Tracer) and isinstance(result, Tracer):
            args[0]._add_view(result)
        return result
    if known.warning:
        fallback.warn(known.warning)
    result = known.run(*args)
    note_reads(args, (result,))
    return result


def _apply_to_transposes(op: Operator, args: Sequence[Operand]) -> Result:
    """Call `op` on the sources of lazy transposes if it can be, or else on CSR copies of them.

    The other arguments must be cheap to transpose too: numbers, rows and columns. A whole dense
    matrix would be read against its order, which costs more than sorting the stored entries.
    """
    types = [type_of(x) for x in args]
    kinds = {TRANSPOSE_OF[t.stype] for t in types if t.stype in TRANSPOSE_OF}
    dense = [t.shape for t in types if t.stype == DENSE and t.ndim > 1]
    flipped = op.on_sources()
    if flipped is None or len(kinds) > 1 or any(len(s) > 2 or 1 not in s for s in dense):
        return apply(op, *map(written_out, args))
    transpose, reshape = OVERLOADS["transpose"], OVERLOADS["reshape"]
    sources = [
        transpose(x) if t.ndim == 2 else reshape(x, (*t.shape, 1)) if t.ndim else x
        for x, t in zip(args, types, strict=True)
    ]
    result = apply(flipped, *sources)
    if result.ndim != 2:
        return result
    return OVERLOADS["transpose_temporary"](result) if op.passes else transpose(result)
