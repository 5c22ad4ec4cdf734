"""Writes a new version of a model into a folder. docs/serving.md describes the format."""

import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock
from torch import nn

from rowsparse.backends.gpu.conversions import to_numpy
from rowsparse.dtypes import as_dtype
from rowsparse.exports import exported_from
from rowsparse.io.atomic import replacing, sync_folder
from rowsparse.io.manifest import NAME, DamageError, File, Manifest, check_tables, read_manifest
from rowsparse.io.published import Version
from rowsparse.io.tensors import TYPE_CODES, Draft, Streamed
from rowsparse.kernels.row_formats import FORMATS
from rowsparse.torch.modules.inventory import NamedTable, plain_name, tables_of
from rowsparse.torch.persistence.changed_rows import PublishedPart, shape_of
from rowsparse.torch.persistence.contents import contents_of
from rowsparse.torch.ranks.collectives import from_every_rank, rank_and_size
from rowsparse.torch.ranks.placement import UNSHARDED
from rowsparse.torch.table.store import stores_of, with_locks

T = TypeVar("T")

_MOST_WHOLES = 3  # The folder may grow to this many times the size of a whole version.
_MOST_FILES = 4096  # of one version; a server maps each, and a process can have only so many maps
_OUR_FILES = re.compile(r"\d{8,}-\d+-[0-9a-f]{8}\.safetensors|\.[0-9a-f]{16}\.draft")


@exported_from("rowsparse.torch")
def publish(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    tolerance: float = 0.0,
) -> None:
    """Write a new version of a model's weights, for `serve` and `rowsparse.load_tables`.

    The first version is whole. Later ones have all other tensors, and only those rows of the tables
    that are new, removed or changed. If `dtype` changes, or the folder would pass three times the
    size of a whole version, the new one is whole and the older ones are removed. A reader sees a
    whole version or the one before, even if this is killed.

    If the model has sharded tables, this is a collective of their ranks, which share the folder.

    Args:
        model: The model, whose tables have been converted. It may be wrapped or compiled.
        folder: The folder, which is made if need be.
        dtype: The type of the tables' rows: "float32", "float16", or "int8" with a scale and an
            offset for each row.
        tolerance: A row is written again if, rounded to `dtype`, some value of it differs by more
            than this from what was last published for it.

    Raises:
        TypeError: If an argument has the wrong type, or the model has state that is neither a
            plain tensor nor JSON.
        ValueError: If an option is out of its range, the folder has other tables than the model,
            or `dtype` cannot hold a table's values. Nothing has been published then.
        OSError: If the files cannot be written.

    Example:
        >>> import tempfile, torch, rowsparse.torch as rst
        >>> table, keys = rst.DynamicEmbedding(4), torch.tensor([-7, 2**62])
        >>> rows = table(keys)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rst.publish(table, folder, dtype="int8")
        ...     served = rst.serve(rst.DynamicEmbedding(4), folder)
        >>> torch.allclose(served(keys), rows, atol=0.01)
        True
    """
    publication = _Publication(tables_of(model))
    with_locks(stores_of(model.parameters()), publication.run, model, folder, dtype, tolerance)


class _Publication:
    """One call of `publish`. Each rank writes its shards, and rank 0 also everything else."""

    def __init__(self, tables: list[NamedTable]):
        self._tables = tables
        placements = [x.directory().placement for x in tables]
        self._groups = list({g for x in placements for g in x.groups})
        if len(self._groups) > 1:
            raise ValueError("to be published, all sharded tables must be in one process group")
        self._rank, self._size = rank_and_size(*self._groups) if self._groups else (0, 1)
        self._everywhere = next((x for x in placements if x.groups), UNSHARDED).on_every_rank

    def _on_rank_0(self, work: Callable[[], object]) -> None:
        self._everywhere(lambda: None if self._rank else work())

    def _gathered(self, value: T) -> list[T]:
        return from_every_rank(value, *self._groups) if self._groups else [value]

    def run(self, model: nn.Module, folder: Any, dtype: Any, tolerance: Any) -> None:
        """Check the arguments, and publish."""
        self._everywhere(lambda: self._prepare(model, folder, dtype, tolerance))
        subjects = self._gathered((dtype, tolerance, self._shapes))
        if any(x != subjects[0] for x in subjects):
            raise ValueError(f"the ranks differ in dtype, tolerance or tables: {subjects}")
        self._on_rank_0(lambda: self._folder.mkdir(parents=True, exist_ok=True))
        with ExitStack() as stack:
            self._on_rank_0(lambda: stack.enter_context(FileLock(self._folder / ".lock")))
            last = self._everywhere(self._last_manifest)
            if len(set(self._gathered(last))) > 1:
                raise self._not_shared()
            try:
                self._write(*self._plan(last, tolerance))
            finally:
                if not self._rank:
                    self._remove_unused_files()

    def _prepare(self, model: nn.Module, folder: Any, dtype: Any, tolerance: Any) -> None:
        if dtype not in FORMATS:
            raise ValueError(f"dtype must be one of {FORMATS}, not {dtype!r}")
        if not isinstance(tolerance, Real):
            raise TypeError(f"tolerance must be a number, not {tolerance!r}")
        if not float(tolerance) >= 0:
            raise ValueError(f"tolerance must not be negative or NaN, but is {tolerance}")
        self._folder, self._dtype = Path(folder), dtype
        self._shapes = tuple(map(shape_of, self._tables))
        self._others, self._objects = _other_state(model)
        if self._rank:
            self._others = {}
        own = [x for x in self._tables if self._rank in x.directory().placement.writers(self._size)]
        self._shares = [PublishedPart(x, dtype) for x in own]

    def _not_shared(self) -> ValueError:
        return ValueError(
            f"all ranks must name one folder that they share, and {self._folder} is not"
        )

    def _last_manifest(self) -> Manifest | None:
        with suppress(DamageError):
            check_tables(self._shapes, last := read_manifest(self._folder), self._folder)
            return last
        names = [x.name for x in self._folder.iterdir()] if self._folder.is_dir() else []
        if ".lock" not in names:  # Rank 0 made it in its folder.
            raise self._not_shared()
        if NAME in names and not any(map(_OUR_FILES.fullmatch, names)):
            raise ValueError(f"{self._folder / NAME} is not from publish; choose another folder")
        return None

    def _last_version(self, last: Manifest) -> Version | None:
        with suppress(DamageError):
            return Version(self._folder, last, None, (self._rank, self._size))
        return None

    def _plan(self, last: Manifest | None, tolerance: float) -> tuple[Manifest, Draft]:
        """Return the next manifest, without the new checksums, and this rank's file."""
        number = last.number + 1 if last else 1
        whole = self._draft(number, (), [x.whole() for x in self._shares])
        if not last or (last.dtype, last.tables) != (self._dtype, self._shapes):
            return whole
        version = self._everywhere(lambda: self._last_version(last))
        if not all(self._gathered(bool(version))) or not version:
            return whole
        tensors = self._everywhere(lambda: [x.changes(version, tolerance) for x in self._shares])
        changes = self._draft(number, last.files, tensors)
        total, base = (len(x.text()) + sum(y.size for y in x.files) for x, _ in (changes, whole))
        is_too_large = total > _MOST_WHOLES * base or len(changes[0].files) > _MOST_FILES
        return whole if is_too_large else changes

    def _draft(
        self, number: int, kept: tuple[File, ...], tables: list[dict[str, Streamed]]
    ) -> tuple[Manifest, Draft]:
        tensors = self._others | {k: x for some in tables for k, x in some.items()}
        draft = Draft(tensors, {"objects": self._objects})
        name = f"{number:08}-{self._rank}-{os.urandom(4).hex()}.safetensors"
        files = self._gathered(File(name, draft.size, "0" * 8))
        return Manifest(number, self._dtype, self._shapes, (*kept, *files), files[0].name), draft

    def _write(self, manifest: Manifest, draft: Draft) -> None:
        kept, new = manifest.files[: -self._size], manifest.files[-self._size :]
        checksum = self._everywhere(lambda: draft.write(self._folder / new[self._rank].name)[-1])
        checksums = self._gathered(f"{checksum:08x}")
        files = [x._replace(crc32=y) for x, y in zip(new, checksums, strict=True)]

        def commit() -> None:
            if not all((self._folder / x.name).exists() for x in new):
                raise self._not_shared()
            sync_folder(self._folder)
            with replacing(self._folder / NAME) as path:
                path.write_text(manifest._replace(files=(*kept, *files)).text(), "ascii")
            sync_folder(self._folder)

        self._on_rank_0(commit)

    def _remove_unused_files(self) -> None:
        """Remove older versions, and what failed or killed calls have left."""
        used: set[str] = set()
        with suppress(DamageError):
            used = {x.name for x in read_manifest(self._folder).files}
        for path in self._folder.iterdir():
            if path.name not in used and _OUR_FILES.fullmatch(path.name):
                with suppress(OSError):  # Windows keeps a file while a server maps it.
                    path.unlink()


def _other_state(model: nn.Module) -> tuple[dict[str, Streamed], str]:
    """Return a model's tensors that are not tables, and the rest of its state as JSON."""
    tensors, objects = {}, {}
    for entry in contents_of(model):
        if getattr(entry.value, "is_meta", False):
            raise ValueError(f"{entry.title} is on the meta device, and so has no values")
        if not isinstance(entry.value, torch.Tensor):
            objects[entry.name] = _checked_json(entry.value, entry.title)
        elif entry.table is None and not _can_be_stored(entry.value):
            raise TypeError(
                f"{entry.title} has the type {entry.value.dtype}, which is not supported"
            )
        elif entry.table is None:
            tensors[f"tensors/{entry.name}"] = entry.value
    # A server that is built on the meta device also needs the buffers that no `state_dict` has.
    for name, x in model.named_buffers():
        if f"tensors/{plain_name(model, name)}" not in tensors and _can_be_stored(x):
            tensors[f"tensors/buffer/{plain_name(model, name)}"] = x
    return {name: _streamed(x) for name, x in tensors.items()}, json.dumps(objects)


def _can_be_stored(x: torch.Tensor) -> bool:
    is_dense = x.layout is torch.strided and not x.is_meta
    return is_dense and str(x.dtype).removeprefix("torch.") in TYPE_CODES


def _streamed(x: torch.Tensor) -> Streamed:
    return Streamed(as_dtype(x.dtype), tuple(x.shape), (to_numpy(y.detach().cpu()) for y in [x]))


def _checked_json(value: Any, title: str) -> Any:
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(value)) == value:
            return value
    raise TypeError(f"{title} must be a tensor, or a value that JSON keeps as it is, not {value!r}")
