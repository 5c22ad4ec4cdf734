"""Implements the `out=` and `accumulate=` arguments of the operators."""

from typing import TypeAlias

import numpy as np

from rowsparse.arrays.base import Array, ForeignArray, Operand, Result
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import DENSE, TRANSPOSED, ArrayType
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOATS, is_number
from rowsparse.engine import fallback
from rowsparse.engine.calls import tensor_arguments, writable
from rowsparse.engine.dispatch import apply, array_operand, plan, type_of
from rowsparse.engine.elementwise import Elementwise
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.storage import write_stored
from rowsparse.ops.storage import with_type

Output: TypeAlias = Array | ForeignArray  # what a user may pass as `out`

ADD = Elementwise("add", lambda x, y: x + y, additive=True, keeps_zeros=True)


def output_operand(out: Output | None) -> Result:
    """Return `out` as an operand to write to, refusing read-only and subclassed NumPy arrays."""
    if out is None:
        return None
    if isinstance(out, np.ndarray):
        if type(out) is not np.ndarray:
            raise TypeError(f"out must be a plain array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError("out is read-only")
    view = writable(out, "out")
    return tensor_arguments().as_operand(out, "out") if holds_tensors(out) else view


def apply_with_out(
    op: Operator, *args: Operand, out: Output | None = None, accumulate: bool = False
) -> Result:
    """Apply `op` to operands, and write or add the result to `out` if that is given."""
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs an array to add to, but out is None")
        return apply(op, *args)
    target = output_operand(out)
    known = plan(op, args)
    if known is None or isinstance(target, Tracer):
        raise TypeError(
            f"{op.name} cannot write to out inside grad, vjp or fuse, or where autograd is "
            "recording; use its result"
        )
    _check_out(target, known.type)
    if known.warning:
        fallback.warn(known.warning)
    if accumulate or op.runs_alone(*map(type_of, args)):
        result = known.run(*args)
    else:
        result = known.run(*args, into=target)
    return _store(array_operand(result, "the result"), target, accumulate)


def _check_out(out: Output, result: ArrayType) -> None:
    """Raise unless `out` is an array that can take a result of the type `result`."""
    if not isinstance(out, (DENSE_ARRAYS, SparseArray)):
        raise TypeError(f"out must be a dense or a rowsparse array, not {type(out).__name__}")
    shape, dtype, stype = type_of(out)
    if shape != result.shape:
        raise ValueError(f"out must have the result's shape {result.shape}, but has {shape}")
    if stype == TRANSPOSED:
        raise ValueError("out is the transpose of a csr array, which is read-only")
    if stype not in (DENSE, result.stype):
        raise ValueError(
            f"out must be dense or have the result's storage, {result.stype}, not {stype}"
        )
    if not is_number(dtype) or (
        dtype not in FLOATS and not np.can_cast(result.dtype, dtype, "same_kind")
    ):
        raise TypeError(f"out has type {dtype}, which cannot hold a result of type {result.dtype}")


def _store(result: ConcreteArray, out: ConcreteArray, accumulate: bool) -> ConcreteArray:
    """Write or add a new `result` to an `out` that `_check_out` has passed, and return `out`.

    A sparse `out` is written in place if it has the result's pattern, and gets new parts otherwise.
    """
    if isinstance(result, SparseArray) and not isinstance(out, SparseArray):
        if not accumulate:
            out[...] = 0
        write_stored(result, out, accumulate)
    elif accumulate:
        known = plan(ADD, (out, result))
        assert known
        _store(known.run(out, result, into=out), out, False)
    elif not isinstance(out, SparseArray):
        if result is not out:
            assert not isinstance(result, SparseArray)
            out[...] = with_type(result, out.dtype)
    else:
        assert isinstance(result, SparseArray)
        if result._data is out._data:
            return out
        data = with_type(result, out.dtype)._data
        if out._data.flags.writeable and out._pattern.equals(result._pattern):
            out._data[...] = data
        else:
            out._data, out._pattern = data, result._pattern
    return out
