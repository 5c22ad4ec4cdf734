"""Moves tensors into and out of a checkpoint's files, piece by piece and on all ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from rowsparse.dtypes import as_dtype
from rowsparse.io import checkpoint_folder
from rowsparse.io.atomic import LOCK
from rowsparse.io.checkpoint_folder import DataFile, StoredCheckpoint
from rowsparse.io.paths import new_token, not_shared
from rowsparse.io.stored_tensors import Chunk, StoredTensor
from rowsparse.io.tensors import TYPE_CODES, Draft, Streamed
from rowsparse.torch.ranks import dtensors
from rowsparse.torch.ranks.collectives import from_every_rank, on_every_rank, rank_and_size
from rowsparse.torch.table.pieces import RowNumbers, pieces_of, rows_at, span_within, take_share

_MOST_OPENINGS = 20  # Ranks open a folder again if a saver came between them.


def _bytes_of(x: torch.Tensor) -> np.ndarray:
    """View a contiguous tensor on the CPU as bytes.

    `numpy()` would leave its storage impossible to resize, and through DLPack an older NumPy gives
    a view that cannot be written.
    """
    flat = x.as_strided((x.numel(),), (1,)).view(torch.uint8)
    if not len(flat):
        return np.zeros(0, np.uint8)
    interface = {"shape": (len(flat),), "typestr": "|u1", "data": (flat.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=flat))


class Written(NamedTuple):
    """This rank's part of a saved tensor, which is `values[rows]`, or all of it."""

    values: torch.Tensor
    rows: RowNumbers | None = None

    @property
    def type_name(self) -> str:
        """The name of the tensor's type."""
        return str(self.values.dtype).removeprefix("torch.")

    def streamed(self) -> Streamed:
        """Return the part for a file. A type that safetensors lacks gets a last axis of bytes."""
        x = torch.atleast_1d(self.values.detach())  # type: ignore[no-untyped-call]
        rows = range(len(x)) if self.rows is None else self.rows
        shape = len(rows), *x.shape[1:]
        pieces = (
            _bytes_of(rows_at(x, rows[span]).resolve_conj().resolve_neg().contiguous().cpu())
            for span in pieces_of(shape, x.itemsize)
        )
        if self.type_name in TYPE_CODES:
            return Streamed(as_dtype(self.type_name), shape[: self.values.ndim], pieces)
        return Streamed(np.dtype(np.uint8), (*shape[: self.values.ndim], x.itemsize), pieces)


def write(folder: Path, own: Mapping[str, Written], header: Mapping[str, Any]) -> None:
    """Replace the checkpoint in `folder` by every rank's parts of tensors, and rank 0's header."""
    rank, token = rank_and_size()[0], from_every_rank(new_token())[0]
    draft = on_every_rank(lambda: Draft({name: x.streamed() for name, x in own.items()}, {}))
    types = {name: x.type_name for name, x in own.items() if x.type_name not in TYPE_CODES}

    def on_rank_0(work: Callable[[], object]) -> None:
        on_every_rank(lambda: None if rank else work())

    def begin() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / LOCK))
        checkpoint_folder.remove_unused(folder)
        stack.callback(clean_up)

    def clean_up() -> None:
        with suppress(OSError, ValueError):  # The next save tries again.
            checkpoint_folder.remove_unused(folder)

    def write_own_file() -> DataFile:
        if not (folder / LOCK).exists():
            raise not_shared(folder)
        name = checkpoint_folder.file_name(token, rank)
        return DataFile(name, draft.size, draft.write(folder / name))

    with ExitStack() as stack:
        on_rank_0(begin)
        files = from_every_rank(on_every_rank(write_own_file))
        on_rank_0(partial(checkpoint_folder.commit, folder, token, files, types, header))


def open_on_every_rank(folder: Path, stack: ExitStack) -> StoredCheckpoint:
    """Open one and the same checkpoint on all ranks, until `stack` is closed."""
    for _ in range(_MOST_OPENINGS):
        stored = on_every_rank(lambda: stack.enter_context(StoredCheckpoint(folder)))
        if len(set(from_every_rank(stored.identity))) == 1:
            return stored
        stored.close()
    raise ValueError(f"all ranks must load one checkpoint, but others have another than {folder}")


def type_of(stored: StoredTensor) -> torch.dtype:
    """Return the type of a stored tensor."""
    if not isinstance(dtype := vars(torch).get(stored.dtype), torch.dtype):
        raise ValueError(f"the checkpoint has the type {stored.dtype}, which this PyTorch lacks")
    return dtype


def _runs(stored: StoredTensor, rows: RowNumbers) -> Iterator[tuple[Chunk, int, int]]:
    """Yield short runs that cover `rows`: a chunk, and where in it each starts and stops."""
    if len(rows) and rows[-1] >= stored.rows:
        raise ValueError("the checkpoint is inconsistent: one of its tensors lacks rows")
    for chunk in stored.chunks if stored.row_bytes else ():
        for piece in pieces_of((chunk.rows,), stored.row_bytes):
            wanted = rows[span_within(rows, chunk.first + piece.start, chunk.first + piece.stop)]
            if len(wanted):
                yield chunk, int(wanted[0]) - chunk.first, int(wanted[-1]) + 1 - chunk.first


def check(stored: StoredTensor, rows: RowNumbers) -> None:
    """Raise `ValueError` if `fill` would, so that it cannot fail halfway."""
    type_of(stored)
    for chunk, start, stop in _runs(stored, rows):
        chunk.check(start * stored.row_bytes, stop * stored.row_bytes)


def fill(out: torch.Tensor, stored: StoredTensor, rows: RowNumbers) -> None:
    """Copy some rows of a stored tensor into the first rows of `out`."""
    if dtensors.is_dtensor(out):
        return _fill_part(out, stored, len(rows))
    dtype, out = type_of(stored), torch.atleast_1d(out)  # type: ignore[no-untyped-call]
    is_plain = out.is_cpu and out.is_contiguous() and not (out.is_conj() or out.is_neg())
    for chunk, start, stop in _runs(stored, rows):
        place = out[span_within(rows, chunk.first + start, chunk.first + stop)]
        shape = stop - start, *stored.shape[1:]
        is_direct = is_plain and (place.shape, place.dtype) == (shape, dtype)
        piece = place if is_direct else torch.empty(shape, dtype=dtype, device="cpu")
        chunk.read(start * stored.row_bytes, _bytes_of(piece).data)
        if not is_direct:
            take_share(out, rows, piece, chunk.first + start)
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)


def rows_read(out: Any, rows: RowNumbers) -> RowNumbers:
    """Return those of `rows` that `fill` reads for `out`. A `DTensor` takes only first rows."""
    block = dtensors.own_block(out) if dtensors.is_dtensor(out) else None
    return rows if block is None else rows[block.start : block.stop]


def _fill_part(out: Any, stored: StoredTensor, count: int) -> None:
    """Copy the first `count` rows of a stored tensor into a `DTensor`, with no collective."""
    part = dtensors.local(out)
    if dtensors.own_block(out) is not None:
        fill(part, stored, rows_read(out, range(count)))
        return
    fill(values := torch.zeros(out.shape, dtype=out.dtype, device="cpu"), stored, range(count))
    is_filled = torch.arange(len(out), device="cpu") < count
    mask = is_filled.view(-1, *[1] * (out.ndim - 1)).expand(out.shape)
    new, mask = (dtensors.part_like(x, out).to(part.device) for x in (values, mask))
    part.copy_(new.where(mask, part))


def read(stored: StoredTensor) -> torch.Tensor:
    """Return all of a stored tensor, on the CPU."""
    out = torch.empty(stored.shape, dtype=type_of(stored), device="cpu")
    fill(out, stored, range(stored.rows))
    return out


def pieces(stored: StoredTensor) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a stored array in at least one piece, each with the number of its first row."""
    for span in pieces_of((stored.rows,), stored.row_bytes) or [slice(0, 0)]:
        shape = span.stop - span.start, *stored.shape[1:]
        out = torch.empty(shape, dtype=type_of(stored), device="cpu")
        fill(out, stored, range(span.start, span.stop))
        yield span.start, out.numpy()
