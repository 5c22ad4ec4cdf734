"""Turns the values that a checkpoint holds beside its tables into JSON, and back.

Loading runs no code from a checkpoint. So whatever JSON and tensors cannot hold goes through
`torch.load(weights_only=True)`, which builds only PyTorch's types and those that the user allows.
"""

import io
import math
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rowsparse.torch import internals

_SEQUENCES = {x.__name__: x for x in (list, tuple, set, frozenset)}
_DICTS = {x.__name__: x for x in (dict, OrderedDict)}
_FACTORIES = {x.__name__: x for x in (bool, int, float, str, list, set, dict)}  # of a defaultdict
_ALLOW = "torch.serialization.add_safe_globals"


def encoded(x: Any, title: str, add: Callable[[torch.Tensor], str]) -> Any:
    """Return JSON for `x`. `add` stores a tensor, and returns its name.

    Raises:
        TypeError: If some part of `x` could not be loaded again. The message calls `x` `title`.
    """
    kind = type(x)
    if x is None or kind in (bool, int, str) or (kind is float and math.isfinite(x)):
        return x
    if kind is float:
        return {"float": str(x)}
    if isinstance(x, Path):
        return {"path": str(x)}
    if kind is range:
        return {"range": [x.start, x.stop, x.step]}
    if kind in _SEQUENCES.values() or kind is deque:
        items = [encoded(y, f"{title}[{k}]", add) for k, y in enumerate(x)]
        return {kind.__name__: items} | ({"maxlen": x.maxlen} if kind is deque else {})
    if kind in _DICTS.values() or (
        kind is defaultdict and x.default_factory in _FACTORIES.values()
    ):
        pairs = [[encoded(z, f"{title}[{k!r}]", add) for z in (k, y)] for k, y in x.items()]
        factory = {"factory": x.default_factory.__name__} if kind is defaultdict else {}
        return {kind.__name__: pairs} | factory
    if (kind is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind in "biufcSUmM":
        data = add(_as_tensor(x.tobytes()))
        return {
            "numpy": data,
            "dtype": x.dtype.str,
            "shape": x.shape if kind is np.ndarray else None,
        }
    if isinstance(x, torch.Tensor) and is_plain(x) and not x.is_meta:
        return {"tensor": add(x)}
    try:
        torch.save(x, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    except Exception:
        raise TypeError(
            f"{title} must be made of plain values and tensors, but is a {kind.__name__}; save its "
            f"state_dict or its fields instead, or allow its class with {_ALLOW}"
        ) from None
    return {"torch": add(_as_tensor(file.getvalue()))}


def is_plain(x: torch.Tensor) -> bool:
    """Return whether a tensor is dense, and is of no class with kernels of its own."""
    is_special = internals.has_own_dispatch(x) or x.is_quantized or x.is_nested
    return x.layout is torch.strided and not is_special


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def decoded(x: Any, read: Callable[[str], torch.Tensor]) -> Any:
    """Return the value for a result of `encoded`. `read` returns a stored tensor by its name.

    Raises:
        ValueError: If the value has a class that the user has not allowed.
    """
    if not isinstance(x, dict):
        return x
    (kind, content), *_ = x.items()
    if kind in _SEQUENCES or kind == "deque":
        items = (decoded(y, read) for y in content)
        return deque(items, x["maxlen"]) if kind == "deque" else _SEQUENCES[kind](items)
    if kind in _DICTS or kind == "defaultdict":
        pairs = ((decoded(k, read), decoded(y, read)) for k, y in content)
        return (
            _DICTS[kind](pairs) if kind in _DICTS else defaultdict(_FACTORIES[x["factory"]], pairs)
        )
    if kind == "numpy":
        return _array(read(content).numpy().tobytes(), x["dtype"], x["shape"])
    if kind == "torch":
        return _unpickled(read(content).numpy().tobytes())
    makers: dict[str, Any] = {
        "float": float,
        "path": Path,
        "range": lambda y: range(*y),
        "tensor": read,
    }
    return makers[kind](content)


def _array(data: bytes, dtype: str, shape: Any, order: Any = "C") -> Any:
    """Return a NumPy array, or a scalar if `shape` is None. NumPy refuses objects in a buffer."""
    is_empty_text = not np.dtype(dtype).itemsize
    flat = np.zeros(1, dtype) if is_empty_text else np.frombuffer(data, dtype).copy()
    return flat[0] if shape is None else flat.reshape(shape, order=order)


def _unpickled(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:
        names = []
        if isinstance(error, pickle.UnpicklingError):
            with suppress(Exception):
                names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        cause = f"it names {sorted(names)}; if you trust those, allow them with {_ALLOW}"
        raise ValueError(
            f"the checkpoint has a value that cannot be loaded safely: {cause if names else error}"
        ) from None


# Format 1 pickled its whole header. These stand in for NumPy's parts of a pickle, whose own
# `__setstate__` could be made to take bytes for pointers.


class _PickledType:
    def __init__(self, code: str, *flags: object):
        self.code = code

    def __setstate__(self, state: Any) -> None:
        self.code = state[1] + self.code  # the byte order


class _PickledArray:
    def __init__(self, *blank: object):
        pass

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _array(data, dtype.code, shape, "CF"[is_fortran])


_STAND_INS: list[Any] = [
    (_PickledType, "numpy.dtype"),
    (_PickledArray, "numpy.ndarray"),
    (_PickledArray, "numpy._core.multiarray._reconstruct"),
    (lambda dtype, data: _array(data, dtype.code, None), "numpy._core.multiarray.scalar"),
    *((Path, f"pathlib{x}.{y}Path") for x in ("", "._local") for y in ("Posix", "Windows")),
]


def first_header(data: bytes) -> Any:
    """Return the header of a checkpoint of format 1, or raise `ValueError`."""
    with suppress(ValueError):
        return _unpickled(data)
    with torch.serialization.safe_globals(_STAND_INS):
        return _with_arrays(_unpickled(data))


def _with_arrays(x: Any) -> Any:
    if type(x) in _DICTS.values():
        return type(x)((k, _with_arrays(y)) for k, y in x.items())
    if type(x) in (list, tuple):
        return type(x)(map(_with_arrays, x))
    return x.array if type(x) is _PickledArray else x
