"""The file that says what the newest version in a published folder is made of.

docs/serving.md describes the format.
"""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

FORMAT, NAME = 1, "manifest.json"


class DamageError(ValueError):
    """The newest version of a folder cannot be read, and only a whole one can follow it."""


class TableShape(NamedTuple):
    """What a model has to agree on with the folder, for one table."""

    names: tuple[str, ...]  # of all the modules that look its rows up
    width: int
    height: int | None  # which is None for a dynamic table

    def __str__(self) -> str:
        size = "dynamic" if self.height is None else f"{self.height} rows"
        return f"{size} of width {self.width}" + f", named {self.names}" * (len(self.names) > 1)


class File(NamedTuple):
    """One rank's part of one version."""

    name: str
    size: int
    crc32: str


class Manifest(NamedTuple):
    """A version, which consists of a whole one and all the changes since."""

    number: int
    dtype: str
    tables: tuple[TableShape, ...]
    files: tuple[File, ...]  # the oldest first
    other_tensors: str  # the name of the file that has them

    def text(self) -> str:
        """Return the content of the file."""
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
