"""Writes a new version of a model into a folder. docs/serving.md describes the format."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from filelock import FileLock
from torch import nn

from rowsparse.arrays.keys import checked_integer
from rowsparse.backends.gpu.conversions import to_numpy
from rowsparse.dtypes import as_dtype
from rowsparse.exports import exported_from
from rowsparse.io import published_folder
from rowsparse.io.atomic import LOCK
from rowsparse.io.manifest import MOST_COLUMNS, DamageError, File, Listing, Manifest, check_tables
from rowsparse.io.paths import local_path, not_shared
from rowsparse.io.published import Version
from rowsparse.io.published_folder import listing_to_continue, remove_unused_files
from rowsparse.io.tensors import MOST_HEADER_BYTES, TYPE_CODES, Draft, Streamed
from rowsparse.kernels.row_formats import FORMATS
from rowsparse.torch.modules.inventory import (
    NamedTable,
    plain_name,
    stacked_weight_names,
    tables_of,
)
from rowsparse.torch.persistence.changed_rows import PublishedPart, shape_of
from rowsparse.torch.persistence.contents import contents_of
from rowsparse.torch.ranks import dtensors, fsdp
from rowsparse.torch.ranks.collectives import (
    device_of,
    from_every_rank,
    on_every_rank,
    rank_and_size,
)
from rowsparse.torch.ranks.dtensors import has_any, is_dtensor, local
from rowsparse.torch.table.forks import no_fork
from rowsparse.torch.table.store import flush, stores_of, with_locks

T = TypeVar("T")

_MOST_WHOLES = 3  # A version's files may grow to this many times the size of a whole one.
_MOST_FILES = 4096  # of one version; a server maps each, and a process can have only so many maps
_FEWEST_REMEMBERED = 8  # files of a version; fewer are quickly opened again

# The version that each model was last compared with, so that its files need not be parsed again.
_remembered: WeakKeyDictionary[nn.Module, Version] = WeakKeyDictionary()


@exported_from("rowsparse.torch")
def publish(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: str | Mapping[str, str] = "float32",
    tolerance: float = 0.0,
    keep: int = 2,
) -> int:
    """Write a new version of a model's weights, for `serve` and `rowsparse.load_tables`.

    The first version is whole. Later ones have all other tensors, and only those rows of the tables
    that are new, removed or changed. If `dtype` changes, or a version's files would pass three
    times the size of a whole one, the new one is whole. A reader sees a whole version or the one
    before, even if this is killed. Other files in the folder are left alone.

    If the model has sharded tables, this is a collective of their ranks, which share the folder.
    With `DTensor` parameters, it is one of all ranks, and rank 0 gathers those.

    Args:
        model: The model, whose tables have been converted. It may be wrapped or compiled.
        folder: The folder, which is made if need be.
        dtype: The type of the tables' rows: "float32", "float16", or "int8" with a scale and an
            offset for each row. In a dict of those by table name, the tables that are left out are
            float32.
        tolerance: A row is written again if, rounded to `dtype`, some value of it differs by more
            than this from what was last published for it.
        keep: How many versions stay servable, this one included. Files that none needs are removed.

    Returns:
        The version's number. A folder's first version is number 1.

    Raises:
        TypeError: If an argument has the wrong type, or the model has state that is neither a
            plain tensor nor JSON.
        ValueError: If an option is out of its range, the folder has other tables than the model,
            a row or a parameter has a NaN, `dtype` cannot hold a table's values, or the extra state
            has over 100 MB of JSON. Nothing has been published then.
        OSError: If the files cannot be written.

    Example:
        >>> import tempfile, torch, rowsparse.torch as rst
        >>> table, keys = rst.DynamicEmbedding(4), torch.tensor([-7, 2**62])
        >>> rows = table(keys)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     number = rst.publish(table, folder, dtype="int8")
        ...     served = rst.serve(rst.DynamicEmbedding(4), folder)
        >>> torch.allclose(served(keys), rows, atol=0.01)
        True
    """
    publication = _Publication(tables_of(model), fsdp.is_in(model) or has_any(model.parameters()))
    with device_of(model):
        stores = stores_of(model.parameters())
        return with_locks(stores, publication.run, model, folder, dtype, tolerance, keep)


class _Publication:
    """One call of `publish`. Each rank writes its shards, and rank 0 also everything else."""

    def __init__(self, tables: list[NamedTable], has_dtensors: bool):
        self._tables = tables
        placements = [x.directory().placement for x in tables]
        self._groups = list({g for x in placements for g in x.groups})
        if len(self._groups) > 1:
            raise ValueError("to be published, all sharded tables must be in one process group")
        if has_dtensors and any(rank_and_size(x) != rank_and_size() for x in self._groups):
            raise ValueError(
                "to be published beside DTensors, tables must be sharded over all ranks"
            )
        self._groups = self._groups or [None] * has_dtensors
        self._rank, self._size = rank_and_size(*self._groups) if self._groups else (0, 1)

    def _everywhere(self, work: Callable[[], T]) -> T:
        return on_every_rank(work, *self._groups) if self._groups else work()

    def _on_rank_0(self, work: Callable[[], object]) -> None:
        self._everywhere(lambda: None if self._rank else work())

    def _gathered(self, value: T) -> list[T]:
        return from_every_rank(value, *self._groups) if self._groups else [value]

    def run(self, model: nn.Module, folder: Any, dtype: Any, tolerance: Any, keep: Any) -> int:
        """Check the arguments, publish, and return the version's number."""
        self._everywhere(lambda: self._prepare(model, folder, dtype, tolerance, keep))
        divided = {name: tuple(x.shape) for name, x in self._dense.items() if is_dtensor(x)}
        subjects = self._gathered((self._dtypes, tolerance, self._keep, self._shapes, divided))
        if any(x != subjects[0] for x in subjects):
            raise ValueError(f"the ranks differ in dtype, tolerance, keep or tables: {subjects}")
        self._others: dict[str, Streamed] = {}
        for name, x in self._dense.items():
            values = dtensors.whole(x).cpu() if name in divided else x
            if not self._rank:
                self._others[name] = _streamed(values)
        with ExitStack() as stack:
            self._on_rank_0(lambda: stack.enter_context(self._lock()))
            old, number = found = self._everywhere(self._listing)
            if any(x != found for x in self._gathered(found)):
                raise not_shared(self._folder)
            self._on_rank_0(lambda: remove_unused_files(self._folder, old))
            try:
                self._write(old, *self._plan(model, old, number, tolerance))
            except BaseException:
                if not self._rank:
                    with suppress(OSError, ValueError):  # The manifest may be the new one by now.
                        remove_unused_files(self._folder, listing_to_continue(self._folder)[0])
                raise
        return number

    def _prepare(
        self, model: nn.Module, folder: Any, dtype: Any, tolerance: Any, keep: Any
    ) -> None:
        self._dtypes = _dtypes_of(self._tables, dtype)
        self._keep = checked_integer(keep, "keep", 1, sys.maxsize)
        if not isinstance(tolerance, Real):
            raise TypeError(f"tolerance must be a number, not {tolerance!r}")
        if not float(tolerance) >= 0:
            raise ValueError(f"tolerance must not be negative or NaN, but is {tolerance}")
        self._folder, self._shapes = local_path(folder), tuple(map(shape_of, self._tables))
        for table in self._tables:
            if fsdp.has_taken(table.weight):
                raise ValueError(f"{table.title} is a DTensor; to publish it, {fsdp.TWO_STEPS}")
            if table.shape[1] > MOST_COLUMNS:
                raise ValueError(f"{table.title} is wider than {MOST_COLUMNS:,}")
        with no_fork:
            for p in model.parameters():
                flush(p)
        self._dense, self._objects = _other_state(model, stacked_weight_names(self._tables))
        self._shares = [
            PublishedPart(x, own_dtype)
            for x, own_dtype in zip(self._tables, self._dtypes, strict=True)
            if self._rank in x.directory().placement.writers(self._size)
        ]

    def _lock(self) -> Any:
        if not (self._folder / LOCK).exists():
            listing_to_continue(self._folder)  # Another program's folder gets not even a lock.
            self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder / LOCK)

    def _listing(self) -> tuple[Listing, int]:
        listing, number = listing_to_continue(self._folder)
        if listing.versions:
            check_tables(self._shapes, listing.versions[-1], self._folder)
        elif not (self._folder / LOCK).exists():  # Rank 0 made it in its folder.
            raise not_shared(self._folder)
        return listing, number

    def _opened(self, manifest: Manifest, earlier: Version | None = None) -> Version | None:
        """Return a version on every rank, or None on every rank if it is damaged."""

        def open_it() -> Version | None:
            share = self._rank, self._size
            known = earlier if earlier and earlier.is_intact(self._folder, share) else None
            with suppress(DamageError):
                return Version(self._folder, manifest, known, share)
            return None

        version = self._everywhere(open_it)
        return version if all(self._gathered(bool(version))) else None

    def _plan(
        self, model: nn.Module, old: Listing, number: int, tolerance: float
    ) -> tuple[list[Manifest], Draft]:
        """Return the versions to keep, the new one without its checksums, and this rank's file."""
        kept, earlier = [*old.versions[::-1][: self._keep - 1][::-1]], _remembered.pop(model, None)
        whole, whole_draft = self._draft(number, (), [x.whole() for x in self._shares])
        last = old.versions[-1] if old.versions else None
        if not last or (last.dtypes, last.tables) != (self._dtypes, self._shapes):
            return [*kept, whole], whole_draft
        if not (version := self._opened(last, earlier)):
            return [*filter(self._opened, kept[:-1]), whole], whole_draft
        del earlier  # and with it its index
        tensors = self._everywhere(lambda: [x.changes(version, tolerance) for x in self._shares])
        changes, draft = self._draft(number, last.files, tensors)
        if _size_of(changes) > _MOST_WHOLES * _size_of(whole) or len(changes.files) > _MOST_FILES:
            return [*kept, whole], whole_draft
        # Windows would not let the user remove files that stay mapped.
        if len(last.files) >= _FEWEST_REMEMBERED and sys.platform != "win32":
            version.release_pages()
            _remembered[model] = version
        return [*kept, changes], draft

    def _draft(
        self, number: int, kept: tuple[File, ...], tables: list[dict[str, Streamed]]
    ) -> tuple[Manifest, Draft]:
        tensors = self._others | {k: x for some in tables for k, x in some.items()}
        notes = {"objects": self._objects}
        if padding := _padding_of(self._tables):
            notes["padding"] = json.dumps(padding)
        draft = self._everywhere(lambda: Draft(tensors, notes))
        file = File(published_folder.new_file_name(number, self._rank), draft.size, "0" * 8)
        files = self._gathered(file)
        return Manifest(number, self._dtypes, self._shapes, (*kept, *files), files[0].name), draft

    def _write(self, old: Listing, versions: list[Manifest], draft: Draft) -> None:
        *earlier, manifest = versions
        kept, new = manifest.files[: -self._size], manifest.files[-self._size :]
        checksum = self._everywhere(lambda: draft.write(self._folder / new[self._rank].name)[-1])
        checksums = self._gathered(f"{checksum:08x}")
        files = [x._replace(crc32=y) for x, y in zip(new, checksums, strict=True)]

        def commit() -> None:
            if not all((self._folder / x.name).exists() for x in new):
                raise not_shared(self._folder)
            final = [*earlier, manifest._replace(files=(*kept, *files))]
            remove_unused_files(self._folder, published_folder.commit(self._folder, old, final))

        self._on_rank_0(commit)


def _size_of(version: Manifest) -> int:
    """Return the bytes of a version's files, and roughly those of their lines in the manifest."""
    return sum(x.size for x in version.files) + 100 * len(version.files)


def _padding_of(tables: list[NamedTable]) -> dict[str, int]:
    """Return the id or key that `top_k` leaves out of each table that has one, by all its names."""
    found: dict[str, int] = {}
    for table in tables:
        if (padding := table.module.padding_idx) is not None:
            height = table.directory().height or 0
            found |= dict.fromkeys(table.names, int(padding + height * (padding < 0)))
    return found


def _dtypes_of(tables: list[NamedTable], dtype: Any) -> tuple[str, ...]:
    """Return the type of each table's rows, given the argument `dtype`."""
    for x in dtype.values() if isinstance(dtype, Mapping) else [dtype]:
        if x not in FORMATS:
            raise ValueError(f"dtype must be one of {FORMATS}, or a dict of those, not {x!r}")
    if not isinstance(dtype, Mapping):
        return (str(dtype),) * len(tables)
    names = dict.fromkeys(name for x in tables for name in x.names)
    if unknown := [x for x in dtype if x not in names]:
        raise ValueError(f"dtype names {unknown}, but the model's tables are {list(names)}")
    found = []
    for table in tables:
        if len(given := {str(dtype[x]) for x in table.names if x in dtype} or {"float32"}) > 1:
            raise ValueError(f"{table.names} are one table, but dtype gives it {sorted(given)}")
        found.append(given.pop())
    return tuple(found)


def _other_state(model: nn.Module, stacked: set[str]) -> tuple[dict[str, torch.Tensor], str]:
    """Return a model's tensors that are not tables, and the rest of its state as JSON."""
    tensors, objects = {}, {}
    for entry in contents_of(model):
        if getattr(entry.value, "is_meta", False):
            raise ValueError(f"{entry.title} is on the meta device, and so has no values")
        if not isinstance(entry.value, torch.Tensor):
            objects[entry.name] = _checked_json(entry.value, entry.title)
        elif entry.table or entry.name in stacked:
            continue
        elif not _can_be_stored(entry.value):
            raise TypeError(
                f"{entry.title} has the type {entry.value.dtype}, which is not supported"
            )
        elif _is_parameter_with_nan(entry.value):
            raise ValueError(f"{entry.title} cannot be published: it has a NaN")
        else:
            tensors[f"tensors/{entry.name}"] = entry.value
    # A server that is built on the meta device also needs the buffers that no `state_dict` has.
    for name, x in model.named_buffers():
        if f"tensors/{plain_name(model, name)}" not in tensors and _can_be_stored(x):
            tensors[f"tensors/buffer/{plain_name(model, name)}"] = x
    if len(text := json.dumps(objects)) > MOST_HEADER_BYTES:
        raise ValueError(
            f"the model's extra state takes {len(text):,} bytes as JSON, but a file has room for "
            f"{MOST_HEADER_BYTES:,}; keep large state in a tensor"
        )
    return tensors, text


def _is_parameter_with_nan(x: torch.Tensor) -> bool:
    has_floats = isinstance(x, nn.Parameter) and x.is_floating_point() and local(x).numel() > 0
    return has_floats and bool(local(x).detach().amax().isnan())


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
