"""Writes and reads the files of `torch.distributed.checkpoint`, one piece of a tensor at a time."""

import io
import os
import pickle
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.state_dict_saver import save

from rowsparse.io.atomic import sync_folder
from rowsparse.torch.ranks.collectives import from_every_rank, on_every_rank, rank_and_size
from rowsparse.torch.table.pieces import RowNumbers, pieces_of, rows_at, span_within, take_share

VERSION, _HEADER, _METADATA = 1, "rowsparse", ".metadata"
_FILE_BYTES = 1 << 22  # Files are kept small, since PyTorch holds all of a file's tensors at once.


class Written(NamedTuple):
    """This rank's part of a saved tensor of `height` rows: `values[rows]`, from row `first` on.

    A tensor of no dimensions counts as a single row.
    """

    values: torch.Tensor
    rows: RowNumbers
    first: int = 0
    height: int = 0

    def items(self, name: str) -> Iterator[WriteItem]:
        """Yield a `WriteItem` for each piece of this rank's part."""
        x, rest = self.values, self.values.shape[1:]
        spans = pieces_of((len(self.rows), *rest), x.itemsize)
        for span in spans or [slice(0, 0)] * (self.height == rank_and_size()[0] == 0):
            start, shape, size = (
                torch.Size((first, *others)[: x.ndim])
                for first, others in (
                    (self.first + span.start, [0] * len(rest)),
                    (span.stop - span.start, rest),
                    (self.height, rest),
                )
            )
            data = TensorWriteData(
                ChunkStorageMetadata(start, shape), TensorProperties(x.dtype), size
            )
            yield WriteItem(MetadataIndex(name, start), WriteItemType.SHARD, tensor_data=data)

    def piece(self, start: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
        """Return the values of one piece."""
        if not shape:
            return self.values
        first = start[0] - self.first
        return rows_at(self.values, self.rows[first : first + shape[0]]).contiguous()


class _Planner(DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, Written]):
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._tensors = tensors

    def create_local_plan(self) -> SavePlan:
        items = [item for name, x in self._tensors.items() for item in x.items(name)]
        return SavePlan([*super().create_local_plan().items, *items])

    def resolve_data(self, write_item: WriteItem) -> Any:
        if (data := write_item.tensor_data) is None:
            return super().resolve_data(write_item)
        return self._tensors[write_item.index.fqn].piece(data.chunk.offsets, data.chunk.sizes)


class _Writer(FileSystemWriter):
    """Writes into a new subfolder, and in the end replaces the metadata in one step."""

    may_be_current = False  # whether the folder's metadata may refer to the new files

    def __init__(self, folder: Path, parts: str):
        super().__init__(folder)
        self._folder, self._parts = folder, folder / parts

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Any:
        results, done = [], torch.futures.Future[Any]()
        for k, items in enumerate(_by_file(plan.items)):
            prefix = f"{self._parts.name}/{plan.storage_data.prefix}{k}_"
            one = replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))
            try:
                results += super().write_data(one, planner).wait()
            except RuntimeError as error:  # with which `torch.save` hides a failed write
                raise (
                    error.__context__ if isinstance(error.__context__, OSError) else error
                ) from None
        sync_folder(self._parts)
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: Any) -> None:
        FileSystemWriter(self._parts).finish(metadata, results)
        with (self._parts / _METADATA).open("rb+") as file:
            file.write(_checksum(file.read()))  # PyTorch ignores what follows the pickle.
            file.flush()
            os.fsync(file.fileno())
        self.may_be_current = True
        (self._parts / _METADATA).replace(self._folder / _METADATA)
        sync_folder(self._folder)
        for old in self._folder.iterdir():
            if old != self._parts and re.fullmatch("parts-[0-9a-f]{16}", old.name):
                shutil.rmtree(old, ignore_errors=True)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _by_file(items: Iterable[WriteItem]) -> Iterator[list[WriteItem]]:
    file, size = [], 0
    for item in items:
        file.append(item)
        if data := item.tensor_data:
            size += data.chunk.sizes.numel() * data.properties.dtype.itemsize
        if size >= _FILE_BYTES:
            yield file
            file, size = [], 0
    if file:
        yield file


def _joined(own: Mapping[str, Written]) -> dict[str, Written]:
    """Place this rank's part of each tensor after those of the lower ranks."""
    everyone, placed = from_every_rank({name: len(x.rows) for name, x in own.items()}), {}
    for name, x in own.items():
        counts = [theirs.get(name, 0) for theirs in everyone]
        placed[name] = x._replace(first=sum(counts[: rank_and_size()[0]]), height=sum(counts))
    return placed


def write(folder: Path, own: Mapping[str, Written], header: Mapping[str, Any]) -> None:
    """Replace the checkpoint in `folder` by every rank's parts of tensors, and rank 0's header."""
    tensors = _joined(own)
    (rank, size), parts = rank_and_size(), from_every_rank(f"parts-{os.urandom(8).hex()}")[0]

    def check_shared() -> None:
        if not (folder / parts).is_dir():
            raise ValueError(f"all ranks must name one folder that they share, and {folder} is not")

    had_checksums, writer = torch.serialization.get_crc32_options(), _Writer(folder, parts)
    state = {} if rank else {_HEADER: {**header, "version": VERSION}}
    try:
        on_every_rank(lambda: None if rank else (folder / parts).mkdir(parents=True))
        on_every_rank(check_shared)
        torch.serialization.set_crc32_options(True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # ... not initialized
            save(state, storage_writer=writer, planner=_Planner(tensors), no_dist=size == 1)
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    finally:
        torch.serialization.set_crc32_options(had_checksums)
        if not (rank or writer.may_be_current):
            shutil.rmtree(folder / parts, ignore_errors=True)


class CheckpointReader:
    """An opened checkpoint.

    Attributes:
        header: What was saved beside the tensors.
        identity: The checksum of the metadata, which tells the checkpoint from others.
        tensors: The description of each tensor, by its name.

    Raises:
        ValueError: If the folder holds no checkpoint of ours that this release can read.
    """

    def __init__(self, folder: Path):
        self._folder = folder
        if not (folder / _METADATA).is_file():
            raise ValueError(f"there is no checkpoint in {folder}")
        data = (folder / _METADATA).read_bytes()
        if _checksum(data[:-4]) != data[-4:]:
            raise ValueError(
                f"the checkpoint in {folder} has a damaged {_METADATA}, or is not from "
                "save_checkpoint; load one of torch.distributed.checkpoint with that"
            )
        metadata, self.identity = pickle.loads(data), data[-4:]
        self.tensors: dict[str, Any] = dict(metadata.state_dict_metadata)
        self._places = metadata.storage_data
        del self.tensors[_HEADER]
        self.header = torch.load(self._checked(MetadataIndex(_HEADER)), "cpu", weights_only=False)
        if self.header["version"] > VERSION:
            raise ValueError(f"the checkpoint in {folder} is from a later release of rowsparse")

    def _bytes(self, index: MetadataIndex) -> io.BytesIO:
        place = self._places[index]
        with (self._folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return io.BytesIO(file.read(place.length))

    def _checked(self, index: MetadataIndex) -> io.BytesIO:
        try:
            if zipfile.ZipFile(data := self._bytes(index)).testzip():
                raise zipfile.BadZipFile("its checksum is wrong")
        except Exception as error:
            path = self._folder / self._places[index].relative_path
            raise ValueError(f"{index.fqn!r} is missing or damaged in {path}: {error}") from None
        data.seek(0)
        return data

    def verify(self, names: Iterable[str]) -> None:
        """Raise `ValueError` if some tensors are damaged. Each rank checks a part of them."""
        (rank, size), wanted = rank_and_size(), set(names)
        for index in [x for x in self._places if x.fqn in wanted][rank::size]:
            self._checked(index)

    def fill(self, out: torch.Tensor, name: str, rows: RowNumbers | None = None) -> torch.Tensor:
        """Fill `out` with all of a tensor or with some of its rows, and return it."""
        for chunk in self.tensors[name].chunks:
            index = MetadataIndex(name, chunk.offsets)
            if not out.ndim:
                return out.copy_(self._piece(index))
            first, wanted = chunk.offsets[0], range(len(out)) if rows is None else rows
            if (span := span_within(wanted, first, first + chunk.sizes[0])).stop > span.start:
                take_share(out, wanted, self._piece(index), first)
        return out

    def pieces(self, name: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the pieces of a tensor in order, each with the number of its first row."""
        for chunk in sorted(self.tensors[name].chunks, key=lambda x: x.offsets[0]):
            yield chunk.offsets[0], self._piece(MetadataIndex(name, chunk.offsets)).numpy()

    def _piece(self, index: MetadataIndex) -> torch.Tensor:
        piece: torch.Tensor = torch.load(self._bytes(index), "cpu", weights_only=True)
        return piece

    def read(self, name: str) -> torch.Tensor:
        """Return all of a tensor, on the CPU."""
        saved = self.tensors[name]
        return self.fill(torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu"), name)
