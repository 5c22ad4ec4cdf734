"""Reads the header of a checkpoint of format 1, a result of `torch.save`, and runs no code from it.

`torch.load(weights_only=True)` would refuse NumPy's values and several of Python's containers, even
if the user allowed them.
"""

import io
import math
import pathlib
import pickle
import re
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rowsparse.torch.persistence.values import ALLOW, array_from

# These only build values. Protocol 2 has Python 2's names for the built-in types.
_HARMLESS = re.compile(
    r"__builtin__\.(bool|long|int|float|complex|unicode|bytes|bytearray|list|tuple|dict|set"
    r"|frozenset|xrange|slice)|collections\.(OrderedDict|Counter|defaultdict|deque)|_codecs\.encode"
    r"|torch\.(Size|device|storage\.UntypedStorage|serialization\._get_layout)"
    r"|torch\._utils\._rebuild_(tensor_v[23]|parameter|sparse_tensor|qtensor)"
)


class _PickledType:
    """Stands in for a dtype, whose own `__setstate__` could be made to take bytes for pointers."""

    def __init__(self, code: str, *flags: object):
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        _, order, subarray, names, fields, size = state[:6]
        if subarray:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif names is not None:
            formats, offsets = [fields[x][0].dtype for x in names], [fields[x][1] for x in names]
            layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
            self.dtype = np.dtype(layout)  # type: ignore[call-overload]
        elif self.dtype.kind in "mM":
            unit, count = state[8][1][:2]
            self.dtype = np.dtype(f"{order}{self.dtype.kind}8[{count}{unit.decode()}]")
        else:
            self.dtype = self.dtype.newbyteorder(order)


class _PickledArray(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, kind, is_fortran, data = state
        if kind.dtype.hasobject and (type(data) is not list or len(data) != math.prod(shape)):
            raise ValueError("an array of objects is inconsistent")
        super().__setstate__((version, shape, kind.dtype, is_fortran, data))


_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _PickledType,
    "numpy.ndarray": None,
    "numpy._core.multiarray._reconstruct": lambda *_: _PickledArray((0,), np.int8),
    "numpy._core.multiarray.scalar": lambda kind, data: array_from(data, kind.dtype, None),
    **{
        f"pathlib{part}.{name}": getattr(pathlib, name) if "Pure" in name else pathlib.Path
        for part in ("", "._local")
        for name in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (path := f"{module}.{name}") in _STAND_INS:
            return _STAND_INS[path]
        is_constant = module == "torch" and type(vars(torch).get(name)) in (
            torch.dtype,
            torch.qscheme,
        )
        if is_constant or _HARMLESS.fullmatch(path):
            return super().find_class(module, name)
        for entry in torch.serialization.get_safe_globals():
            x, own = entry if isinstance(entry, tuple) else (entry, None)
            if path == (f"{x.__module__}.{x.__qualname__}" if own is None else own):
                return x
        raise ValueError(f"it names {path}; if you trust that, allow it with {ALLOW}")


def first_header(archive: bytes) -> Any:
    """Return what the archive holds, or raise `ValueError`."""
    module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
    try:
        header = torch.load(io.BytesIO(archive), "cpu", module, weights_only=False)
        return _with_plain_arrays(header)
    except Exception as error:  # A pickle can fail in many ways.
        raise ValueError(f"the checkpoint has a value that cannot be loaded: {error}") from None


def _with_plain_arrays(x: Any) -> Any:
    """Replace the stand-ins in nested containers, in place where those can be changed."""
    if isinstance(x, dict | list | deque):
        for k, y in list(x.items() if isinstance(x, dict) else enumerate(x)):
            if (plain := _with_plain_arrays(y)) is not y:
                x[k] = plain
    elif type(x) is tuple:
        return tuple(map(_with_plain_arrays, x))
    elif type(x) is _PickledType:
        return x.dtype
    return x.view(np.ndarray) if type(x) is _PickledArray else x
