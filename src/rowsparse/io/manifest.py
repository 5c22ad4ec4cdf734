"""The file that says what the newest version in a published folder is made of.

docs/serving.md describes the format.
"""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

FORMAT, NAME = 1, "manifest.json"


class DamageError(ValueError):
    """The error for a published folder whose newest version is missing or damaged.

    The next version that is published there must hold every row, and not only the changes.
    """


class TableShape(NamedTuple):
    """The names and size of one table, which must be the same in a model and in its folder."""

    names: tuple[str, ...]  # the name of every module that shares the table
    width: int
    height: int | None  # which is None for a dynamic table

    def __str__(self) -> str:
        size = "dynamic" if self.height is None else f"{self.height} rows"
        return f"{size} of width {self.width}" + f", named {self.names}" * (len(self.names) > 1)


class File(NamedTuple):
    """The name, size and checksum of the file that one rank wrote for one version."""

    name: str
    size: int
    crc32: str


class Manifest(NamedTuple):
    """The description of a version, whose files are a full snapshot and every change since."""

    number: int
    dtype: str
    tables: tuple[TableShape, ...]
    files: tuple[File, ...]  # the oldest first
    other_tensors: str  # the name of the file with the model's tensors that are not tables

    def text(self) -> str:
        """Return the manifest as JSON, with its format number and a checksum."""
        fields = {
            "format": FORMAT,
            **self._asdict(),
            **{name: [x._asdict() for x in getattr(self, name)] for name in ("tables", "files")},
        }
        return json.dumps({**fields, "crc32": _checksum(fields)})


def _checksum(fields: object) -> str:
    return f"{zlib.crc32(json.dumps(fields).encode()):08x}"


def read_manifest(folder: Path) -> Manifest:
    """Return a folder's manifest, or raise `ValueError`."""
    try:
        fields = json.loads((folder / NAME).read_bytes())
        if fields.pop("crc32") != _checksum(fields):
            raise ValueError("its checksum is wrong")
        if fields.pop("format") == FORMAT:
            tables = (TableShape(**{**x, "names": tuple(x["names"])}) for x in fields.pop("tables"))
            files = (File(**x) for x in fields.pop("files"))
            return Manifest(**fields, tables=tuple(tables), files=tuple(files))
    except FileNotFoundError:
        raise DamageError(f"nothing has been published in {folder}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(f"{folder / NAME} is damaged: {error}") from None
    raise ValueError(f"{folder} was published by a later release of rowsparse")


def check_tables(ours: tuple[TableShape, ...], manifest: Manifest, folder: Path) -> None:
    """Raise `ValueError` unless a model's tables are those of a folder."""
    in_model, in_folder = (
        {n: x for x in side for n in x.names} for side in (ours, manifest.tables)
    )
    for name in in_model | in_folder:
        title = f"table {name!r}" if name else "the table"
        if name not in in_folder:
            raise ValueError(f"the model has {title}, but {folder} has only {list(in_folder)}")
        if name not in in_model:
            raise ValueError(f"{folder} has {title}, which the model lacks or has not converted")
        if (a := in_model[name])[1:] != (b := in_folder[name])[1:] or {*a.names} != {*b.names}:
            raise ValueError(f"{title} is {a} in the model, but {b} in {folder}")
