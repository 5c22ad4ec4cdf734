"""The `out=` and `accumulate=` arguments."""

from typing import Any

import numpy as np

from rowsparse.arrays.base import Array
from rowsparse.arrays.sparse import SparseArray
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

ADD = Elementwise("add", lambda x, y: x + y, additive=True, keeps_zeros=True)


def target(out: Any) -> Array:
    """`out` as an operand to write to."""
    if isinstance(out, np.ndarray):
        if type(out) is not np.ndarray:
            raise TypeError(f"out must be a plain array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError("out is read-only")
    view = writable(out, "out")
    return tensor_arguments().as_operand(out, "out") if holds_tensors(out) else view


def call(op: Operator, *args: Array, out: Any = None, accumulate: bool = False) -> Array:
    """`apply`, with the result written or added to `out` if that is given."""
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs an array to add to, but out is None")
        return apply(op, *args)
    out = target(out)
    known = plan(op, args)
    if known is None or isinstance(out, Tracer):
        raise TypeError(
            f"{op.name} cannot write to out inside grad, vjp or fuse, or where autograd is "
            "recording; use its result"
        )
    check_out(out, known.type)
    if known.warning:
        fallback.warn(known.warning)
    if accumulate or op.runs_alone(*map(type_of, args)):
        result = known.run(*args)
    else:
        result = known.run(*args, into=out)
    return deliver(array_operand(result, "the result"), out, accumulate)


def check_out(out: Any, result: ArrayType) -> None:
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


def deliver(result: Array, out: Array, accumulate: bool) -> Array:
    """Write or add a new `result` to an `out` that `check_out` has passed."""
    if isinstance(result, SparseArray) and not isinstance(out, SparseArray):
        if not accumulate:
            out[...] = 0
        write_stored(result, out, accumulate)
    elif accumulate:
        known = plan(ADD, (out, result))
        assert known
        deliver(known.run(out, result, into=out), out, False)
    elif not isinstance(out, SparseArray):
        if result is not out:
            out[...] = with_type(result, out.dtype)
    elif result._data is not out._data:
        data = with_type(result, out.dtype)._data
        if out._data.flags.writeable and out._pattern.equals(result._pattern):
            out._data[...] = data
        else:
            out._data, out._pattern = data, result._pattern
    return out
