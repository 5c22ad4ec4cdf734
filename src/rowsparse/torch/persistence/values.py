"""Turns the values that a checkpoint holds beside its tables into JSON, and back.

Loading runs no code from a checkpoint. So whatever JSON and tensors cannot hold goes through
`torch.load(weights_only=True)`, which builds only PyTorch's types and those that the user allows.
"""

import copy
import io
import math
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rowsparse.torch import internals
from rowsparse.torch.ranks.dtensors import is_dtensor

_SEQUENCES = {x.__name__: x for x in (list, tuple, set, frozenset)}
_DICTS = {x.__name__: x for x in (dict, OrderedDict, Counter)}
_FACTORIES = {x.__name__: x for x in (bool, int, float, str, list, set, dict)}  # of a defaultdict
ALLOW = "torch.serialization.add_safe_globals"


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
    if kind is bytes:
        return {"bytes": x.hex()}
    if (kind is list and _are_json(x)) or (kind is dict and _is_flat(x)):
        return {"json": x}  # A vocabulary would otherwise take a call for each word.
    if kind in _SEQUENCES.values() or kind is deque:
        items = [encoded(y, f"{title}[{k}]", add) for k, y in enumerate(x)]
        return {kind.__name__: items} | ({"maxlen": x.maxlen} if kind is deque else {})
    if kind in _DICTS.values() or (
        kind is defaultdict and x.default_factory in _FACTORIES.values()
    ):
        pairs = [[encoded(z, f"{title}[{k!r}]", add) for z in (k, y)] for k, y in x.items()]
        factory = {"factory": x.default_factory.__name__} if kind is defaultdict else {}
        return {kind.__name__: pairs} | factory
    if kind is np.ndarray and x.dtype == object:
        return {"objects": encoded(x.ravel().tolist(), title, add), "shape": x.shape}
    if (kind is np.ndarray or isinstance(x, np.generic)) and not x.dtype.hasobject:
        dtype = encoded(np.lib.format.dtype_to_descr(x.dtype), title, add)
        if kind is np.ndarray:
            return {"array": add(_as_tensor(x.tobytes())), "dtype": dtype, "shape": x.shape}
        return {"scalar": x.tobytes().hex(), "dtype": dtype}
    if is_dtensor(x):
        raise TypeError(f"{title} is a DTensor, of which only one rank's part would be saved")
    is_tensor = isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter)
    if is_tensor and is_plain(x) and not x.is_meta:
        return {"tensor": add(x)}
    try:
        torch.save(x, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    except Exception:
        raise TypeError(
            f"{title} must be made of plain values and tensors, but is a {kind.__name__}; save its "
            f"state_dict or its fields instead, or allow its class with {ALLOW}"
        ) from None
    return {"torch": add(_as_tensor(file.getvalue()))}


def _are_json(items: Collection[Any]) -> bool:
    """Return whether JSON keeps each of these as it is, and none is a container."""
    kinds = set(map(type, items))
    return all(map(math.isfinite, items)) if kinds == {float} else kinds <= {bool, int, str}


def _is_flat(x: dict[Any, Any]) -> bool:
    return set(map(type, x)) <= {str} and _are_json(x.values())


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
        pairs = {decoded(k, read): decoded(y, read) for k, y in content}
        if kind in _DICTS:
            return _DICTS[kind](pairs)
        return defaultdict(_FACTORIES[x["factory"]], pairs)
    if kind == "objects":
        return np.fromiter(decoded(content, read), object).reshape(x["shape"])
    if kind in ("array", "scalar"):
        data = read(content).numpy().tobytes() if kind == "array" else bytes.fromhex(content)
        dtype = np.lib.format.descr_to_dtype(decoded(x["dtype"], read))
        return array_from(data, dtype, x.get("shape"))
    if kind == "torch":
        return _unpickled(read(content).numpy().tobytes())
    makers: dict[str, Any] = {
        "json": copy.copy,
        "bytes": bytes.fromhex,
        "float": float,
        "path": Path,
        "range": lambda y: range(*y),
        "tensor": read,
    }
    return makers[kind](content)


def array_from(data: bytes, dtype: np.dtype, shape: Any) -> Any:
    """Return a NumPy array, or a scalar if `shape` is None. NumPy refuses objects in a buffer."""
    is_empty_text = not dtype.itemsize
    flat = np.zeros(1, dtype) if is_empty_text else np.frombuffer(data, dtype).copy()
    return flat[0] if shape is None else flat.reshape(shape)


def _unpickled(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:
        names = []
        if isinstance(error, pickle.UnpicklingError):
            with suppress(Exception):
                names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        cause = f"it names {sorted(names)}; if you trust those, allow them with {ALLOW}"
        raise ValueError(
            f"the checkpoint has a value that cannot be loaded safely: {cause if names else error}"
        ) from None
