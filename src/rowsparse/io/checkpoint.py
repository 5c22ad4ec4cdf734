"""Dicts of arrays as safetensors files. docs/checkpoints.md gives the format."""

import json
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from rowsparse.arrays.base import Array
from rowsparse.arrays.construction import CLASSES, map_parts
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE
from rowsparse.arrays.validation import as_dense
from rowsparse.backends import CPU
from rowsparse.dtypes import bfloat16
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.tracing import concrete
from rowsparse.io import params
from rowsparse.io.atomic import replacing

_VERSION = "1"
_PARTS = {ROW_SPARSE: ("data", "indices"), CSR: ("data", "indices", "indptr")}


def _only_numbers(x: Any) -> bool:
    """Whether `x` is a Python number, or nested lists of them that stand for one array."""
    if isinstance(x, list | tuple):
        return bool(x) and all(map(_only_numbers, x))
    return isinstance(x, int | float)


@public
def _on_host(x: Any, name: str) -> Any:
    """Each array may be on a device of its own. It is wrapped to come back as it is."""
    return SimpleNamespace(array=map_parts(concrete(array_operand(x, name), "save"), np.asarray))


def save(path: str | os.PathLike[str], arrays: dict[str, Any]) -> None:
    """Write a dict of arrays of any storage, which may hold further dicts and lists.

    If the save fails or is killed, an earlier file at `path` stays whole.
    """
    if not isinstance(arrays, dict):
        raise TypeError(f"arrays must be a dict, not {type(arrays).__name__}")
    tensors: dict[str, Array] = {}

    def keep(name: str, x: Array) -> str:
        while name in tensors or name == "__metadata__":
            name += "'"
        tensors[name] = np.asarray(x, order="C")
        return name

    def describe(x: Any, keys: tuple[Any, ...]) -> dict[str, Any]:
        label = "arrays" + "".join(f"[{key!r}]" for key in keys)
        if isinstance(x, dict):
            if wrong := [key for key in x if not isinstance(key, str)]:
                raise TypeError(f"the keys of {label} must be strings, not {wrong[0]!r}")
            return {"dict": {key: describe(item, (*keys, key)) for key, item in x.items()}}
        if isinstance(x, list | tuple) and not _only_numbers(x):
            return {"list": [describe(item, (*keys, k)) for k, item in enumerate(x)]}
        x, name = _on_host(x, label).array, "/".join(map(str, keys))
        stype = type_of(x).stype
        if stype == DENSE:
            return {"stype": stype, "data": keep(name, x)}
        parts = {part: keep(f"{name}/{part}", getattr(x, part)) for part in _PARTS[stype]}
        return {"stype": stype, "shape": x.shape, **parts}

    metadata = {"rowsparse.version": _VERSION, "rowsparse.layout": json.dumps(describe(arrays, ()))}
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `save` wrote, as NumPy and rowsparse arrays. A damaged file raises `ValueError`.

    It also opens MXNet's files. If their arrays have no names, the keys are "0", "1" and so on.
    """
    with open(path, "rb") as start:
        if start.read(len(params.MAGIC)) == params.MAGIC:
            arrays = params.read(path)
            return arrays if isinstance(arrays, dict) else {str(k): x for k, x in enumerate(arrays)}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _read(file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} cannot be loaded: its layout lacks {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None


def _read(file: Any) -> dict[str, Any]:
    metadata = file.metadata() or {}
    version = metadata.get("rowsparse.version")
    if version is None:
        raise ValueError("it has no rowsparse format version, so rs.save did not write it")
    if version != _VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {_VERSION}")
    unread = set(file.keys())

    def tensor(name: str) -> Array:
        if name not in unread:
            raise ValueError(f"the tensor {name!r} is missing")
        unread.remove(name)
        if file.get_slice(name).get_dtype() == "BF16":
            bfloat16()  # which makes the type known to NumPy
        stored = as_dense(file.get_tensor(name), repr(name), masks=True)
        aligned = CPU.empty(stored.shape, stored.dtype)
        aligned[...] = stored
        return aligned

    def build(entry: dict[str, Any]) -> Any:
        if "dict" in entry:
            return {key: build(item) for key, item in entry["dict"].items()}
        if "list" in entry:
            return [build(item) for item in entry["list"]]
        if entry["stype"] == DENSE:
            return tensor(entry["data"])
        parts = [tensor(entry[part]) for part in _PARTS[entry["stype"]]]
        kind: Any = CLASSES[entry["stype"]]
        try:
            x = kind(*parts, entry["shape"])
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"{entry['data']!r} is inconsistent: {error}") from None
        if not np.array_equal(x.indices, parts[1]):
            raise ValueError(f"{entry['indices']!r} is not sorted and distinct")
        return x

    arrays = build({"dict": json.loads(metadata["rowsparse.layout"])["dict"]})
    if unread:
        raise ValueError(f"its layout does not mention the tensor {min(unread)!r}")
    return arrays
