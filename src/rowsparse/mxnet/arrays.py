"""`NDArray`, and calling an operator on it."""

from contextvars import ContextVar
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, Shape
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.fallback import no_fallback_warnings
from rowsparse.mxnet import updates
from rowsparse.mxnet.graph import Call, check_request, evaluate, run, write
from rowsparse.mxnet.operators import OPERATORS, OperatorSpec, split, storage
from rowsparse.mxnet.overloads import OperatorOverloads
from rowsparse.program.expr import in_order

recording = ContextVar("recording", default=False)


@dataclass(frozen=True)
class Context:
    device_id: int = 0
    device_type = "cpu"

    def __repr__(self) -> str:
        return f"cpu({self.device_id})"

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *error: object) -> None:
        """There is only one device to return to."""


def check_context(ctx: Any) -> None:
    if ctx is not None and not isinstance(ctx, Context):
        raise TypeError(f"ctx must be mx.cpu(), not {ctx!r}")


def _in_place(sign: str) -> Any:
    return lambda self, other: getattr(self, sign)(other, out=self)


class NDArray(OperatorOverloads):
    """One of our arrays, which keeps its storage type and is changed in place."""

    __slots__ = ("_origin", "_request", "_value", "_writes", "grad")
    stype = "default"
    context = ctx = Context()

    def __init__(self, value: Array):
        self._value = value
        self._origin: Call | None = None  # what autograd has recorded
        self._request, self._writes = "null", 0
        self.grad: NDArray | None = None

    @staticmethod
    def _call(name: str, /, *args: Any, **options: Any) -> "NDArray":
        return invoke(OPERATORS[name], *args, **options)

    def _family(self, other: "NDArray") -> str:
        return "elemwise" if self.shape == other.shape else "broadcast"

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def dtype(self) -> Any:
        return self._value.dtype.type

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        values = f"{self._value}\n" if self.stype == "default" else ""
        return f"\n{values}<{type(self).__name__} {'x'.join(map(str, self.shape))} @cpu(0)>"

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._value.copy(),)

    def asnumpy(self) -> Any:
        """A dense copy."""
        return self._value.copy() if self.stype == "default" else self._value.todense()

    def asscalar(self) -> Any:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a scalar")
        return self.asnumpy().flat[0]

    def __bool__(self) -> bool:
        return bool(self.asscalar())

    def __eq__(self, other: object) -> bool:
        raise TypeError("rowsparse.mxnet has no comparisons; compare the results of asnumpy()")

    __hash__ = object.__hash__

    def wait_to_read(self) -> None:
        """Every call has finished by the time that it returns."""

    def tostype(self, stype: str) -> "NDArray":
        return self._call("cast_storage", self, stype)

    def astype(self, dtype: Any, copy: bool = True) -> "NDArray":
        return self if not copy and self._value.dtype == dtype else self._call("cast", self, dtype)

    def copy(self) -> "NDArray":
        return self._call("_copy", self)

    def copyto(self, other: Any) -> "NDArray":
        return self._call("_copy", self, out=None if isinstance(other, Context) else other)

    def as_in_context(self, context: Context) -> "NDArray":
        check_context(context)
        return self

    def __getitem__(self, key: Any) -> "NDArray":
        """A view of a contiguous part of a dense array; otherwise a copy."""
        if isinstance(key, slice) and key == slice(None):
            return self
        if self.stype == "default":
            return invoke(_SLICE, self, _key(key))
        if self.stype == "row_sparse" or not isinstance(key, int | slice) or self._followed():
            raise ValueError(f"a {self.stype} array cannot be indexed by {key!r} here; see retain")
        rows = np.atleast_1d(np.arange(len(self))[key])
        return wrap(rs.asarray(self._value.to_scipy()[rows]).astype(self.dtype))

    def __setitem__(self, key: Any, value: Any) -> None:
        whole = isinstance(key, slice) and key == slice(None)
        if isinstance(value, NDArray) and whole and value.shape == self.shape:
            value.copyto(self)
            return
        if isinstance(value, NDArray) and value._followed():
            raise RuntimeError("autograd cannot record an assignment to part of an array")
        self._will_change()
        value = value._value if isinstance(value, NDArray) else rs.asarray(value)
        if whole and value.shape == self.shape:
            write(self._value, value)
        elif self.stype == "default":
            self._value[_key(key)] = rs.asarray(value, DENSE)
        elif not whole:
            raise ValueError(f"a {self.stype} array takes only [:] =, not the index {key!r}")
        elif not value.shape and not value:
            write(self._value, rs.zeros(self.shape, self.dtype, self.stype))
        else:
            write(self._value, np.broadcast_to(rs.asarray(value, DENSE), self.shape))

    __iadd__, __isub__, __imul__, __itruediv__ = (
        _in_place(f"__{name}__") for name in ("add", "sub", "mul", "truediv")
    )

    def _recorded(self) -> Call | None:
        """The call that made this array, unless a backward pass has spent it."""
        return self._origin if self._origin and self._origin.op else None

    def _followed(self) -> bool:
        return recording.get() and (self._recorded() is not None or self.grad is not None)

    def _will_change(self) -> None:
        if self._followed():
            raise RuntimeError("an array that autograd is recording cannot be changed in place")
        self._writes += 1

    def _as_input(self) -> Call:
        return self._recorded() or Call(self, options=self._writes)

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Give the array a `.grad`, which by default has its storage type."""
        zeros = rs.zeros(self.shape, self.dtype, storage(stype or self.stype))
        self._request, self.grad, self._origin = check_request(grad_req), wrap(zeros), None

    def detach(self) -> "NDArray":
        return wrap(self._value)

    def backward(
        self, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        backward([self], [out_grad], retain_graph)


class BaseSparseNDArray(NDArray):
    """Its parts are copies, as in MXNet."""

    __slots__ = ()

    @property
    def data(self) -> NDArray:
        return NDArray(self._value.data.copy())

    @property
    def indices(self) -> NDArray:
        return NDArray(self._value.indices.copy())

    def check_format(self, full_check: bool = True) -> None:
        """Every array is checked when it is made."""


class RowSparseNDArray(BaseSparseNDArray):
    __slots__ = ()
    stype = "row_sparse"


class CSRNDArray(BaseSparseNDArray):
    __slots__ = ()
    stype = "csr"

    @property
    def indptr(self) -> NDArray:
        return NDArray(self._value.indptr.copy())

    def asscipy(self) -> Any:
        return self._value.to_scipy()


_CLASSES = {DENSE: NDArray, ROW_SPARSE: RowSparseNDArray, CSR: CSRNDArray}


def wrap(value: Array) -> NDArray:
    return _CLASSES[type_of(value).stype](value)


def unwrap(x: Any, name: str) -> Array:
    if x is None:
        raise TypeError(f"{name} is missing")
    if not isinstance(x, NDArray):
        raise TypeError(f"{name} must be an NDArray, not {type(x).__name__}")
    return x._value


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    return key.asnumpy().astype(int) if isinstance(key, NDArray) else key


def _slice(data: Array, key: Any) -> Array:
    if isinstance(key, list | np.ndarray):
        ids = np.asarray(key)
        return rs.embedding(data, np.where(ids < 0, ids + len(data), ids))
    part = data[key]
    part = part if part.shape else data[(*(key if isinstance(key, tuple) else (key,)), None)]
    return part.copy() if isinstance(part, np.ndarray) and not part.flags.c_contiguous else part


_SLICE = OperatorSpec("slice", _slice, ("data",), ("key",))


def invoke(
    op: OperatorSpec, /, *args: Any, out: Any = None, name: Any = None, **options: Any
) -> NDArray:
    inputs = split(op, args, options)
    values = [
        unwrap(x, role) for role, x in zip(op.inputs or repeat("an input"), inputs, strict=False)
    ]
    origin = None
    if out is not None:
        (out,) = out if isinstance(out, list | tuple) else (out,)
        target = unwrap(out, "out")
        out._will_change()
        if op.name in updates.TABLE and out is inputs[0]:
            op.function(*values, **options)
            return out
        if op.name in updates.TABLE and out.shape != values[0].shape:
            raise ValueError(f"out must have the shape {values[0].shape}, not {out.shape}")
    if recording.get():
        sources = [(x.copy() if x is out else x)._as_input() for x in inputs]
        origin = Call(None, op, sources, options) if any(x._followed() for x in inputs) else None
    result = run(op, values, options)
    if out is None:
        out = wrap(result)
    else:
        write(target, result)
    out._origin = origin
    return out


def backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Runs the recorded calls again, under `vjp`."""
    heads = [heads] if isinstance(heads, NDArray) else list(heads)
    given = [head_grads] if isinstance(head_grads, NDArray) else head_grads or [None] * len(heads)
    roots = [y._as_input() for y in heads]
    calls = in_order(roots)
    if any(y._recorded() is None and y.grad is None for y in heads) or any(
        not call.op and call.source is None for call in calls
    ):
        raise RuntimeError(
            "the array was not computed inside autograd.record() from one with attach_grad(), or "
            "backward has run without retain_graph=True"
        )
    if any(call.source._writes != call.options for call in calls if not call.op):
        raise RuntimeError("an input of the recorded calls was changed in place before backward")
    sources = {id(call.source): call.source for call in calls if not call.op}
    wanted = {key: x._value for key, x in sources.items() if x._request != "null"}

    def replay(variables: dict[int, Array]) -> list[Array]:
        return evaluate(roots, lambda call: variables.get(id(call.source), call.source._value))

    with no_fallback_warnings():
        pullback = rs.vjp(replay, wanted)[1]
    (gradients,) = pullback([1.0 if g is None else unwrap(g, "a head gradient") for g in given])
    for key, g in gradients.items():
        write(sources[key].grad._value, g, sources[key]._request == "add")
    for call in () if retain_graph else calls:
        call.op, call.args = None, ()
