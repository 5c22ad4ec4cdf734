"""Lists and verifies the arrays of any file that `rs.load` reads, in little memory."""

import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from rowsparse.arrays.types import Shape
from rowsparse.io import checkpoint, checksums, params
from rowsparse.io.paths import local_path
from rowsparse.io.tensors import TYPE_NAMES


class StoredArray(NamedTuple):
    """An array in a file.

    Attributes:
        name: The keys that lead to it, joined by "/".
        stype: Its storage type.
        shape: Its shape, which for a sparse array includes what is not stored.
        dtype: The name that NumPy or ml_dtypes has for its element type.
        nbytes: The size of its values and indices in the file.
    """

    name: str
    stype: str
    shape: Shape
    dtype: str
    nbytes: int


class Listing(NamedTuple):
    """What a file holds. The format "safetensors" stands for another program's file."""

    format: Literal["rowsparse", "safetensors", "mxnet"]
    has_checksums: bool
    arrays: list[StoredArray]


def list_arrays(path: str | os.PathLike[str]) -> Listing:
    """Describe the arrays of a file without reading their values.

    MXNet's placeholders for no array are left out.

    Raises:
        ValueError: If the file is truncated, has a damaged header, or has another format.
        OSError: If the file cannot be read.
    """
    return _inspect(path, None)


def verify_arrays(path: str | os.PathLike[str], progress: Callable[[int], object] = int) -> Listing:
    """Compare all of a file with its checksums, piece by piece, and return its listing.

    Of a file without checksums, only the headers and the length can be checked. `progress` is
    called with the size of each tensor that has passed.

    Raises:
        ValueError: If the file is truncated or damaged, or has another format.
        OSError: If the file cannot be read.
    """
    return _inspect(path, progress)


def _inspect(path: str | os.PathLike[str], progress: Callable[[int], object] | None) -> Listing:
    """List a file, and with `progress` also verify it."""
    if params.is_params(path := local_path(path, "path")):
        arrays = [
            StoredArray(name, x.stype, x.shape, x.parts[0][0].name, x.nbytes)
            for name, x in params.by_name(params.read_headers(path)).items()
            if x is not None
        ]
        return Listing("mxnet", False, arrays)
    with checkpoint.opened(path) as file:
        layout, reader = checkpoint.layout_of(file), checksums.CheckedFile(file)
        has_checksums = checksums.KEY in file.metadata

        def describe(entry: dict[str, Any], names: list[str]) -> StoredArray:
            if progress and has_checksums:
                for name in names:
                    reader.check(name)
                    progress(file.nbytes(name))
            values, nbytes = file.entries[names[0]], sum(map(file.nbytes, names))
            shape, code = tuple(entry.get("shape", values["shape"])), values["dtype"]
            return StoredArray("", entry["stype"], shape, TYPE_NAMES.get(code, code), nbytes)

        arrays = _named(checkpoint.map_layout(layout, file, describe), ())
        is_ours = "rowsparse.version" in file.metadata
        return Listing("rowsparse" if is_ours else "safetensors", has_checksums, arrays)


def _named(tree: Any, keys: tuple[str, ...]) -> list[StoredArray]:
    """Return the arrays in nested dicts and lists, each named by the keys that lead to it."""
    if isinstance(tree, StoredArray):
        return [tree._replace(name="/".join(keys))]
    return [x for key, item in params.by_name(tree).items() for x in _named(item, (*keys, key))]
