"""The file that says what the versions in a published folder are made of.

docs/serving.md describes the format.
"""

import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from rowsparse.arrays.keys import checked_integer
from rowsparse.kernels.row_formats import FORMATS

FORMAT, NAME = 2, "manifest.json"
MOST_COLUMNS = 1 << 28  # No file bounds the width of a table that has no rows yet.
# A version's number, a rank, and random digits.
FILE_NAME = re.compile(r"(\d{8,})-\d+-([0-9a-f]+)\.safetensors")


class DamageError(ValueError):
    """The error for a published folder whose manifest or version is missing or damaged.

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
    dtypes: tuple[str, ...]  # one for each table
    tables: tuple[TableShape, ...]
    files: tuple[File, ...]  # the oldest first
    other_tensors: str  # the name of the file with the model's tensors that are not tables

    def continues(self, other: "Manifest") -> bool:
        """Return whether this version is `other` with further files of changes."""
        count = len(other.files)
        return (
            count < len(self.files)
            and other.files == self.files[:count]
            and (other.dtypes, other.tables) == (self.dtypes, self.tables)
        )


class Listing(NamedTuple):
    """All that a folder's manifest file says."""

    versions: tuple[Manifest, ...] = ()  # those that can be served, the oldest first
    retired: tuple[str, ...] = ()  # files that no version needs, and that may still be there

    def text(self) -> str:
        """Return the listing as JSON, with its format number and a checksum."""
        later = (*self.versions[1:], None)
        *earlier, newest = map(_fields_of, self.versions, later)
        text = json.dumps({"format": FORMAT, **newest, "earlier": earlier, "retired": self.retired})
        return f'{text[:-1]}, "crc32": "{_checksum(text)}"}}'

    def files_in_use(self) -> set[str]:
        """Return the names of all versions' files."""
        return {x.name for version in self.versions for x in version.files}


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _fields_of(version: Manifest, later: Manifest | None) -> dict[str, object]:
    """Return a version's JSON, without what the next one repeats."""
    number, dtypes, tables, files, other_tensors = version
    if later and later.continues(version):
        return {"number": number, "files": len(files), "other_tensors": other_tensors}
    return {
        "number": number,
        "dtype": dtypes[0] if len(set(dtypes)) == 1 else dtypes,
        "tables": [x._asdict() for x in tables],
        "files": [{"name": name, "size": size, "crc32": crc32} for name, size, crc32 in files],
        "other_tensors": other_tensors,
    }


def _version_from(fields: dict[str, Any], later: Manifest | None) -> Manifest:
    """Undo `_fields_of`, and raise for any value that a publisher would not have written."""
    if later and isinstance(fields["files"], int):
        dtypes, tables, files = later.dtypes, later.tables, later.files[: fields["files"]]
    else:
        tables, dtype = tuple(_table_from(**x) for x in fields["tables"]), fields["dtype"]
        dtypes = (dtype,) * len(tables) if isinstance(dtype, str) else tuple(dtype)
        files = tuple([File(_file_name(x["name"]), x["size"], x["crc32"]) for x in fields["files"]])
    if len(dtypes) != len(tables) or not set(dtypes) <= set(FORMATS):
        raise ValueError(f"each table must have one dtype of {FORMATS}")
    if not all(type(x.size) is int for x in files):
        raise ValueError("a file's size is not an integer")
    if not any(x.name == fields["other_tensors"] for x in reversed(files)):
        raise ValueError("other_tensors is not one of the files")
    number = checked_integer(fields["number"], "number", 1, later.number - 1 if later else 2**63)
    return Manifest(number, dtypes, tables, files, fields["other_tensors"])


def _table_from(names: list[str], width: int, height: int | None) -> TableShape:
    if not names or not all(isinstance(x, str) for x in names):
        raise ValueError(f"a table has the names {names}")
    if height is not None:
        checked_integer(height, "a table's height", 0, 2**63 - 1)
    checked_integer(width, "a table's width", 0, MOST_COLUMNS)
    return TableShape(tuple(names), width, height)


def _file_name(name: str) -> str:
    if not FILE_NAME.fullmatch(name):
        raise ValueError(f"publish names no file {name!r}")
    return name


def read_listing(folder: Path) -> Listing:
    """Return what a folder's manifest file says, which is at least one version.

    Raises:
        DamageError: If the file is missing or damaged.
        ValueError: If it has a later format.
    """
    try:
        fields = json.loads((folder / NAME).read_bytes())
        if fields.pop("crc32") != _checksum(json.dumps(fields)):
            raise ValueError("its checksum is wrong")
        if fields["format"] in (1, FORMAT):
            versions = [_version_from(fields, None)]
            for x in reversed(fields.get("earlier", ())):
                versions.append(_version_from(x, versions[-1]))
            return Listing(tuple(versions[::-1]), tuple(map(_file_name, fields.get("retired", ()))))
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(f"nothing has been published in {folder}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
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
