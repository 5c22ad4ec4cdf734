"""MXNet's operators that rearrange or select elements, and its layers, with its storage types."""

import builtins
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, DENSE, ArrayType, Shape, as_integers
from rowsparse.dtypes import FLOATS, INT64
from rowsparse.engine.dispatch import apply, type_of
from rowsparse.engine.elementwise import Elementwise
from rowsparse.engine.operator import Operator
from rowsparse.mxnet.functions import ACTIVATIONS, BINARY
from rowsparse.ops.constants import as_axes
from rowsparse.ops.indexing import getitem
from rowsparse.ops.shape import expand
from rowsparse.ops.storage import dense_fallback


def dense(x: Array) -> Any:
    """Return `x` as a dense array, with the fallback's warning if it is sparse."""
    return dense_fallback(x, "the operator")


def as_flag(value: object, name: str) -> bool:
    """Return the option `name` as a bool, or raise `TypeError` unless it is true, false, 0 or 1."""
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _is_csr(x: Array) -> bool:
    return type_of(x).stype == CSR


def _owned(x: Array) -> Array:
    """Return a copy of a view, with at least one dimension."""
    return rs.identity(x if x.shape else x.reshape((1,)))


def _new_shape(old: Shape, codes: Sequence[int]) -> list[int]:
    """Apply MXNet's codes: 0 keeps an axis, -2 the rest, -3 joins two and -4 splits one."""
    sizes, left, new = list(old), list(codes), []
    while left:
        code = left.pop(0)
        if (
            code < -4
            or len(sizes) < {0: 1, -3: 2, -4: 1}.get(code, 0)
            or (code == -4 and len(left) < 2)
        ):
            raise ValueError(f"the shape {tuple(codes)} does not fit an array of shape {old}")
        if code == -4:
            parts, left = left[:2], left[2:]
            new += [sizes[0] // -math.prod(parts) if n == -1 else n for n in parts]
        else:
            new += {0: sizes[:1], -2: sizes, -3: [math.prod(sizes[:2])]}.get(code, [code])
        sizes = sizes[{-2: len(sizes), -3: 2}.get(code, 1) :]
    return new


def reshaped_view(data: Array, shape: Sequence[int], reverse: bool = False) -> Array:
    """Return `data` in a shape that may hold MXNet's codes, read from the right if `reverse`."""
    step = -1 if reverse else 1
    sizes = _new_shape(data.shape[::step], as_integers(shape, "shape")[::step])
    return rs.reshape(dense(data), sizes[::step])


def reshape(data: Array, shape: Sequence[int], reverse: bool = False) -> Array:
    """Return a reshaped copy, as `mx.nd.reshape` does. The method `x.reshape` gives a view."""
    return _owned(reshaped_view(data, shape, reverse))


def flatten(data: Array) -> Array:
    """Return a dense copy of `data` as a matrix, with all axes but the first joined."""
    return _owned(rs.reshape(dense(data), (data.shape[0], math.prod(data.shape[1:]))))


def split(
    data: Array, num_outputs: int, axis: int = 1, squeeze_axis: bool = False, *, part: int = 0
) -> Array:
    """Return a copy of the one numbered `part`, of `num_outputs` equal parts along `axis`."""
    (axis,) = as_axes(axis, data.ndim)
    width, left_over = divmod(data.shape[axis], num_outputs)
    squeezes = as_flag(squeeze_axis, "squeeze_axis")
    if left_over or (squeezes and width != 1):
        parts = "parts of size 1, as squeeze_axis needs" if squeezes else "equal parts"
        raise ValueError(f"axis {axis} of shape {data.shape} does not have {num_outputs} {parts}")
    key = part if squeezes else builtins.slice(part * width, (part + 1) * width)
    return _owned(getitem(dense(data), (*[builtins.slice(None)] * axis, key)))


def transpose(data: Array, axes: Sequence[int] | None = None) -> Array:
    """Return a dense copy of `data` with its axes in another order."""
    return _owned(rs.transpose(dense(data), axes or None))


def broadcast_to(data: Array, shape: Sequence[int]) -> Array:
    """Return `data` repeated to `shape`, in which 0 keeps an axis as it is."""
    old = (1,) * (len(shape) - data.ndim) + data.shape
    new = tuple(n or size for n, size in zip(shape, old, strict=False))
    if len(new) != len(old) or any(a not in (1, b) for a, b in zip(old, new, strict=True)):
        raise ValueError(f"an array of shape {data.shape} cannot be broadcast to {tuple(shape)}")
    return _owned(expand(dense(data), new))


def slice(data: Array, begin: Any, end: Any, step: Any = ()) -> Array:
    """Return a copy of a range along each of the first axes. CSR stays so if there is no step."""
    begin, end, step = ([n] if np.isscalar(n) else list(n or ()) for n in (begin, end, step))
    if len(begin) != len(end) or len(step) not in (0, len(begin)):
        raise ValueError(f"begin, end and step differ in length: {begin}, {end}, {step}")
    key = tuple(map(builtins.slice, begin, end, step or [None] * len(begin)))
    stays_csr = _is_csr(data) and set(step) <= {None, 1}
    return _owned(getitem(data if stays_csr else dense(data), key))


def concat(*data: Array, num_args: int | None = None, dim: int = 1) -> Array:
    """Join the arrays along `dim`. Only CSR matrices along axis 0 stay sparse."""
    stays_csr = all(map(_is_csr, data)) and dim in (0, -2)
    if len({x.dtype for x in data}) > 1:
        raise TypeError(f"the arrays differ in type: {[str(x.dtype) for x in data]}")
    return rs.concatenate(data if stays_csr else [dense(x) for x in data], dim)


def take(a: Array, indices: Array, axis: int = 0, mode: str = "clip") -> Array:
    """Return the parts of `a` at `indices`, which by default are clipped to their range."""
    if mode not in ("clip", "wrap", "raise"):
        raise ValueError(f"mode must be 'clip', 'wrap' or 'raise', not {mode!r}")
    (axis,), ids = as_axes(axis, a.ndim), rs.stop_gradient(dense(indices)).astype(INT64)
    if mode != "raise":
        ids = (
            rs.clip(ids, 0, a.shape[axis] - 1)
            if mode == "clip"
            else BINARY["mod"](ids, a.shape[axis])
        )
    source = a if _is_csr(a) and not axis else dense(a)
    return _owned(getitem(source, (*[builtins.slice(None)] * axis, ids)))


def where(condition: Array, x: Array, y: Array) -> Array:
    """Choose between `x` and `y` by a condition for each element, or for each row."""
    if x.shape != y.shape or condition.shape not in (x.shape, x.shape[:1]):
        raise ValueError(f"where cannot take the shapes {condition.shape}, {x.shape} and {y.shape}")
    shape = condition.shape + (1,) * (x.ndim - condition.ndim)
    return rs.where(rs.reshape(rs.asarray(condition, DENSE), shape), dense(x), dense(y))


@dataclass(frozen=True)
class _FilledLike(Operator):
    """The operator of `zeros_like`, which keeps the storage, and `ones_like`, which is dense."""

    value: int
    name = "full_like"
    differentiable = False

    def infer(self, *types: ArrayType) -> ArrayType:
        return types[0]._replace(stype=DENSE) if self.value else types[0]

    def run(self, x: Array) -> Array:
        return np.ones(x.shape, x.dtype) if self.value else rs.zeros(*type_of(x))


def zeros_like(data: Array) -> Array:
    """Return zeros in the shape, type and storage of `data`."""
    return apply(_FilledLike(0), data)


def ones_like(data: Array) -> Array:
    """Return dense ones in the shape and type of `data`."""
    return apply(_FilledLike(1), data)


_ONE_IF_STORED = Elementwise(
    "getnnz", lambda x: x.equals(x).cast(x.dtype) * 0 + 1, lambda _: INT64, pattern_of=0
)


def getnnz(data: Array, axis: int | None = None) -> Array:
    """Count the values that a CSR matrix stores, in all or along `axis`."""
    if not _is_csr(data):
        raise TypeError("getnnz takes a csr array")
    return _owned(rs.sum(apply(_ONE_IF_STORED, rs.stop_gradient(data)), axis))


def softmax(
    data: Array, axis: int = -1, temperature: float | None = None, dtype: Any = None
) -> Array:
    """Return the softmax of `data / temperature` along `axis`."""
    x = data if dtype is None else data.astype(dtype)
    return rs.softmax(x if temperature is None else rs.divide(x, temperature), axis)


def activation(data: Array, act_type: str) -> Array:
    """Return the dense result of the activation function that `act_type` names."""
    if act_type not in ACTIVATIONS:
        raise ValueError(f"act_type must be one of {list(ACTIVATIONS)}, not {act_type!r}")
    if data.dtype not in FLOATS:
        raise TypeError(f"Activation takes floating-point data, not {data.dtype}")
    return ACTIVATIONS[act_type](dense(data))


def fully_connected(
    data: Array,
    weight: Array,
    bias: Array | None = None,
    num_hidden: int | None = None,
    no_bias: bool = False,
    flatten: bool = True,
) -> Array:
    """Return `data @ weight.T + bias`. With `flatten`, all axes of `data` but the first are one."""
    x = rs.reshape(data, (data.shape[0], math.prod(data.shape[1:]))) if flatten else data
    if weight.shape != (num_hidden, x.shape[-1]):
        raise ValueError(f"weight has shape {weight.shape}, not {(num_hidden, x.shape[-1])}")
    out = rs.matmul(x if _is_csr(x) else dense(x), rs.transpose(rs.asarray(weight, DENSE)))
    if no_bias:
        return out
    if bias is None or bias.shape not in ((num_hidden,), (num_hidden, 1)):
        raise ValueError(f"bias must have shape {(num_hidden,)}, unless no_bias is set")
    return out + rs.reshape(rs.asarray(bias, DENSE), -1)


def arange(
    start: float = 0,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool | None = None,
    ctx: object = None,
    dtype: Any = None,
) -> Array:
    """Return evenly spaced values, each of them `repeat` times."""
    first, last = (0, start) if stop is None else (start, stop)
    return np.arange(first, last, step).repeat(repeat).astype(dtype or "float32")
