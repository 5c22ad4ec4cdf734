"""Saves and loads dicts of arrays as safetensors files. docs/checkpoints.md gives the format."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import safetensors

from rowsparse.arrays.base import ArrayLike, Result
from rowsparse.arrays.construction import CLASSES, map_parts
from rowsparse.arrays.sparse import ConcreteArray, SparseArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE
from rowsparse.backends.cpu.mapping import map_file
from rowsparse.backends.dense import DenseArray
from rowsparse.engine.calls import public
from rowsparse.engine.dispatch import array_operand, type_of
from rowsparse.engine.tracing import concrete
from rowsparse.io import checksums, params
from rowsparse.io.atomic import replacing
from rowsparse.io.formats import refuse_other_formats
from rowsparse.io.paths import local_path
from rowsparse.io.tensors import TensorFile

_VERSION = "1"
_PARTS = {DENSE: ("data",), ROW_SPARSE: ("data", "indices"), CSR: ("data", "indices", "indptr")}

_Saved: TypeAlias = ArrayLike | Sequence["_Saved"] | Mapping[str, "_Saved"]
_LayoutEntry: TypeAlias = dict[str, Any]  # a JSON object that describes an array, a list or a dict


def _only_numbers(x: _Saved) -> bool:
    """Return whether `x` is a Python number, or nested lists of them that stand for one array."""
    if isinstance(x, list | tuple):
        return bool(x) and all(map(_only_numbers, x))
    return isinstance(x, int | float)


@public
def _on_host(x: ArrayLike, name: str) -> SimpleNamespace:
    """Return a namespace whose `array` is `x` in host memory.

    Each array gets a public call of its own, because each may be on another device. The namespace
    keeps that call from converting its result back to a tensor.
    """
    return SimpleNamespace(array=map_parts(concrete(array_operand(x, name), "save"), np.asarray))


def save(path: str | os.PathLike[str], arrays: dict[str, Any]) -> None:
    """Write a dict of arrays to a safetensors file, with checksums.

    If the save fails or is killed, an earlier file at `path` stays whole.

    Args:
        path: The file to write, in a folder that exists. A leading `~` is the home folder.
        arrays: Arrays or tensors of any storage and type, under string keys. It may hold further
            dicts, lists and tuples. A number, or a list of only numbers, is saved as one array.

    Raises:
        TypeError: If `arrays` is not a dict, a key is not a string, or a value is not an array.
        ValueError: If `path` is a URL, or the keys do not fit in a safetensors header.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile, numpy as np, rowsparse as rs
        >>> arrays = {"bias": np.zeros(2), "grad": rs.RowSparseArray([4.0], [1], 3)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rs.save(f"{folder}/run.safetensors", arrays)
        ...     rs.load(f"{folder}/run.safetensors")["grad"]
        RowSparseArray(shape=(3,), dtype=float64, stored=1)
    """
    path = local_path(path, "path")
    if not isinstance(arrays, dict):
        raise TypeError(f"arrays must be a dict, not {type(arrays).__name__}")
    tensors: dict[str, np.ndarray] = {}

    def add_tensor(name: str, x: DenseArray) -> str:
        """Add `x` to the file's tensors, and return the unique name that it got."""
        while name in tensors or name == "__metadata__":
            name += "'"
        tensors[name] = np.asarray(x)
        return name

    def describe(x: Any, keys: tuple[str | int, ...]) -> _LayoutEntry:
        """Add the arrays in `x`, which `keys` lead to, and return its entry in the layout."""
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
            return {"stype": stype, "data": add_tensor(name, x)}
        parts = {part: add_tensor(f"{name}/{part}", getattr(x, part)) for part in _PARTS[stype]}
        return {"stype": stype, "shape": x.shape, **parts}

    metadata = {"rowsparse.version": _VERSION, "rowsparse.layout": json.dumps(describe(arrays, ()))}
    with replacing(path) as draft:
        checksums.write(draft, tensors, metadata)


def load(path: str | os.PathLike[str], mmap: bool = False) -> dict[str, Result]:
    """Read a file that `save` wrote, any other safetensors file, or one of MXNet's `.params`.

    Args:
        path: The file to read. Its format is recognized by its content.
        mmap: Whether values stay on disk until they are read. Writing to them then leaves the file
            alone. The file must not be changed in place meanwhile. `save` can replace it,
            except on Windows, where that raises `PermissionError` while any of its arrays is alive.
            Values that stay on disk are not compared with the file's checksums.

    Returns:
        The saved dict, with NumPy arrays for dense arrays and tensors, rowsparse arrays for sparse
        ones, and lists for tuples. If the arrays in an MXNet file have no names, the keys are "0",
        "1" and so on. Another program's safetensors file gives its tensors by name.

    Raises:
        ValueError: If the file is truncated, inconsistent or does not match its checksums, if it
            has another format or version, or if `path` is a URL.
        OSError: If the file cannot be opened.
        MemoryError: If the arrays do not fit in memory.

    Example:
        >>> import tempfile, numpy as np, rowsparse as rs
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rs.save(f"{folder}/run.safetensors", {"layers": [np.ones(2)], "epoch": 3})
        ...     rs.load(f"{folder}/run.safetensors")
        {'layers': [array([1., 1.])], 'epoch': array(3)}
    """
    if params.is_params(path := local_path(path, "path")):
        return params.by_name(params.read(path, mmap))
    with opened(path, mmap) as file:
        layout, reader = layout_of(file), checksums.CheckedFile(file)

        def build(entry: _LayoutEntry, names: list[str]) -> ConcreteArray:
            parts = [reader.read(name, is_used_at_once=k > 0) for k, name in enumerate(names)]
            return parts[0] if entry["stype"] == DENSE else _sparse(entry, parts)

        return map_layout(layout, file, build)


@contextmanager
def opened(path: Path, mmap: bool = False) -> Iterator[TensorFile]:
    """Open a safetensors file. What a damaged one raises in the block becomes `ValueError`."""
    try:
        with path.open("rb") as file:
            refuse_other_formats(file)
            yield TensorFile(file, path, map_file(file) if mmap else None)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} cannot be loaded: its layout lacks {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None


def layout_of(file: TensorFile) -> dict[str, _LayoutEntry]:
    """Return the entries of a file's dict. Another program's file has one for each tensor."""
    version = file.metadata.get("rowsparse.version")
    if version is None:
        if "rowsparse.layout" in file.metadata:
            raise ValueError("it has a layout, but no format version")
        return {name: {"stype": DENSE, "data": name} for name in file.entries}
    if version != _VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {_VERSION}")
    return json.loads(file.metadata["rowsparse.layout"])["dict"]


def map_layout(
    layout: dict[str, _LayoutEntry],
    file: TensorFile,
    build: Callable[[_LayoutEntry, list[str]], object],
) -> dict[str, Any]:
    """Rebuild the saved dict, and check that its layout names each tensor of the file once.

    `build` gets each array's entry and the names of its tensors, with that of the values first.
    """
    unread = set(file.entries)

    def visit(entry: _LayoutEntry) -> object:
        if "dict" in entry:
            return {key: visit(item) for key, item in entry["dict"].items()}
        if "list" in entry:
            return [visit(item) for item in entry["list"]]
        names = [entry[part] for part in _PARTS[entry["stype"]]]
        for name in names:
            if name not in unread:
                raise ValueError(f"the tensor {name!r} is missing")
            unread.remove(name)
        return build(entry, names)

    arrays = {key: visit(entry) for key, entry in layout.items()}
    if unread:
        raise ValueError(f"its layout does not mention the tensor {min(unread)!r}")
    return arrays


def _sparse(entry: _LayoutEntry, parts: list[np.ndarray]) -> SparseArray:
    kind: Callable[..., SparseArray] = CLASSES[entry["stype"]]
    try:
        x = kind(*parts, entry["shape"])
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(f"{entry['data']!r} is inconsistent: {error}") from None
    if not np.array_equal(x.indices, parts[1]):
        raise ValueError(f"{entry['indices']!r} is not sorted and distinct")
    return x
