"""Implements the `out=` and `accumulate=` arguments of the operators."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rowsparse.arrays.base import Array, ForeignArray, Operand, Result
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import DENSE, TRANSPOSES, ArrayType
from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.dtypes import FLOATS, is_number
from rowsparse.engine import fallback
from rowsparse.engine.calls import tensor_arguments, writable
from rowsparse.engine.dispatch import (
    Plan,
    apply,
    array_operand,
    plan,
    plan_for,
    type_of,
    written_out,
)
from rowsparse.engine.elementwise import Elementwise
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import holds_tensors
from rowsparse.engine.tracing import Tracer
from rowsparse.kernels.rows import scatter
from rowsparse.kernels.storage import write_stored
from rowsparse.ops.running_sum import RunningSum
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
        if backend() is CPU:
            return out
    elif isinstance(out, TransposedCSR):
        out.settle()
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
    if accumulate and isinstance(out, SparseArray) and backend() is CPU:
        return _accumulate(op, args, out)
    target = output_operand(out)
    result = _result_for(target, op, args, not accumulate)
    return target if result is target else _store(result, target, accumulate)


def _result_for(out: Any, op: Operator, args: Sequence[Operand], overwrites: bool) -> Result:
    """Check the operand `out`, and run `op`. If it `overwrites`, the result may be `out` itself."""
    for x in (out, *args):
        if isinstance(x, Tracer):
            raise TypeError(
                f"{op.name} cannot write to out inside grad, vjp or fuse, or where autograd is "
                "recording; use its result"
            )
    if not isinstance(out, (DENSE_ARRAYS, SparseArray)):
        raise TypeError(f"out must be a dense or a rowsparse array, not {type(out).__name__}")
    if TransposedCSR in map(type, args):
        args = list(map(written_out, args))
    known, takes_into = _plan_with_out(op, type_of(out), *map(type_of, args))
    if known.warning:
        fallback.warn(known.warning)
    result = known.run(*args, into=out) if overwrites and takes_into else known.run(*args)
    return result if result is out else array_operand(result, "the result")


@lru_cache(maxsize=4096)
def _plan_with_out(op: Operator, out: ArrayType, *types: ArrayType) -> tuple[Plan, bool]:
    """Return a call's plan and whether that takes `into`. Raise if `out` cannot hold its result."""
    known = plan_for(op, *types)
    (shape, dtype, stype), result = out, known.type
    if shape != result.shape:
        raise ValueError(f"out must have the result's shape {result.shape}, but has {shape}")
    if stype in TRANSPOSES:
        raise ValueError("out is the transpose of a sparse array, which is read-only")
    if stype not in (DENSE, result.stype):
        raise ValueError(
            f"out must be dense or have the result's storage, {result.stype}, not {stype}"
        )
    if not is_number(dtype) or (
        dtype not in FLOATS and not np.can_cast(result.dtype, dtype, "same_kind")
    ):
        raise TypeError(f"out has type {dtype}, which cannot hold a result of type {result.dtype}")
    return known, not op.runs_alone(*types)


def _accumulate(op: Operator, args: Sequence[Operand], out: SparseArray) -> Result:
    """Add the result of `op` to a sparse `out` on the CPU, in place if `out` has room for it."""
    if isinstance(out, TransposedCSR):
        out.settle()
    running = getattr(out, "_pending", None)
    view = out if running else array_operand(out, "out", transposed=True)
    result = _result_for(view, op, args, False)
    if running is None or out._pending is None:  # It has been read if it is among `args`.
        view = array_operand(out, "out") if running else view
        places = result._pattern.places_in(view._pattern)
        if (places is None or not (places < 0).any()) and view._data.flags.writeable:
            target = output_operand(out)
            if places is None:
                return _store(result, target, True)
            scatter(result._data, target._data, places, add=True)
            return target
        running = RunningSum(out, view)
    running.add(result)
    return out


def _store(result: ConcreteArray, out: ConcreteArray, accumulate: bool) -> ConcreteArray:
    """Write or add a new `result` to an `out` that can hold it, and return `out`.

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
