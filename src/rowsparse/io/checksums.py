"""Writes and reads safetensors files that have checksums in their metadata.

docs/checkpoints.md gives the format. Each piece of a tensor has a checksum of its own, so that
threads can share the work, and a reader can check some tensors and not others.
"""

import json
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures.thread import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np

from rowsparse.backends.cpu.threads import get_num_threads
from rowsparse.io.disks import can_rewrite, start_syncing
from rowsparse.io.tensors import TYPE_CODES, Draft, Streamed, TensorFile, bytes_of

KEY = "rowsparse.crc32"
PIECE = 1 << 21  # bytes. This is part of the format.
_DIGITS = 8  # in one checksum
_MOST_THREADS = 8  # More would only wait for memory or the disk.
_SYNC_EVERY = 1 << 23  # bytes

_T = TypeVar("_T")


def _checksum(data: np.ndarray | bytes) -> str:
    return f"{zlib.crc32(memoryview(data)):08x}"  # type: ignore[arg-type]


def _checksum_of_header(layout: str, tensors: Iterable[tuple[str, str, Sequence[int]]]) -> str:
    """Return the checksum of a layout, and of each tensor's name, type code and shape."""
    return _checksum(json.dumps([layout, sorted(tensors)], separators=(",", ":")).encode())


def _in_threads(work: Callable[[int], _T], size: int) -> Generator[_T, None, None]:
    """Yield `work(first)` for the start of each piece of `size` bytes. Few results wait at once."""
    firsts = deque(range(0, size, PIECE))
    if len(firsts) >= 4 and (threads := min(get_num_threads(), _MOST_THREADS)) > 1:
        waiting: deque[Future[_T]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            while firsts:
                try:
                    waiting.append(pool.submit(work, firsts[0]))
                except RuntimeError:  # No thread can start, as in an `atexit` handler.
                    break
                firsts.popleft()
                if len(waiting) > 2 * threads:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    yield from map(work, firsts)


def _elements(x: np.ndarray, first: int, stop: int) -> np.ndarray:
    """Return `x.ravel()[first:stop]`, without a copy of the other elements."""
    if x.flags.c_contiguous or x.ndim == 1:
        return x.reshape(-1)[first:stop]
    width = x.size // len(x)
    (top, first), (bottom, last) = divmod(first, width), divmod(min(stop, x.size) - 1, width)
    if top == bottom:
        return _elements(x[top], first, last + 1)
    head, tail = _elements(x[top], first, width), _elements(x[bottom], 0, last + 1)
    return np.concatenate([head, x[top + 1 : bottom].ravel(), tail])


def _pieces(x: np.ndarray, copy: bool | None) -> Generator[tuple[np.ndarray, str], None, None]:
    """Yield the bytes of each piece of `x`, and their checksum."""
    dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder()

    def piece_at(first: int) -> tuple[np.ndarray, str]:
        elements = _elements(x, first // x.itemsize, (first + PIECE) // x.itemsize)
        data = np.array(elements, dtype, copy=copy, order="C").view(np.uint8)
        return data, _checksum(data)

    return _in_threads(piece_at, x.nbytes)


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Create a file of tensors with checksums. `metadata` must have their layout.

    Another thread or process may change an array meanwhile, and the file must still load. So each
    piece is copied, summed and written, and the header gets its checksums last. A mounted bucket
    takes a file only from start to end. There a first pass computes the checksums, and the header
    needs no correction unless an array changes.
    """
    codes = {dtype: TYPE_CODES[dtype.name] for dtype in {x.dtype for x in tensors.values()}}
    described = ((name, codes[x.dtype], x.shape) for name, x in tensors.items())
    of_header = _checksum_of_header(metadata["rowsparse.layout"], described)
    forms = {name: Streamed(x.dtype, x.shape, ()) for name, x in tensors.items()}
    written: dict[str, list[str]] = {name: [] for name in sorted(tensors)}
    with path.open("xb") as file:
        if can_rewrite(file):
            expected = "0" * _DIGITS * sum(-(-x.nbytes // PIECE) for x in tensors.values())
        else:
            expected = "".join(y for name in written for _, y in _pieces(tensors[name], None))
        draft, unsynced = Draft(forms, {KEY: of_header + expected, **metadata}), 0
        file.write(draft.header)
        for name in draft.names:
            with closing(_pieces(tensors[name], copy=True)) as pieces:
                for data, checksum in pieces:
                    written[name].append(checksum)
                    if (unsynced := unsynced + file.write(data.data)) >= _SYNC_EVERY:
                        start_syncing(file)
                        unsynced = 0
        if (found := "".join(map("".join, written.values()))) != expected:
            file.seek(draft.header.index(f'"{of_header}'.encode()) + 1 + _DIGITS)
            file.write(found.encode())


class CheckedFile:
    """Reads the tensors of a file, and compares them with its checksums if it has any.

    Raises:
        ValueError: If the header does not match its checksum.
    """

    def __init__(self, file: TensorFile):
        self._file = file
        self._sums: dict[str, str] = {}
        if (text := file.metadata.get(KEY)) is None:
            return
        end = _DIGITS
        for name in sorted(file.entries):
            self._sums[name] = text[end : (end := end + _DIGITS * -(-file.nbytes(name) // PIECE))]
        described = ((name, x["dtype"], x["shape"]) for name, x in file.entries.items())
        of_header = _checksum_of_header(file.metadata["rowsparse.layout"], described)
        if end != len(text) or text[:_DIGITS] != of_header:
            raise ValueError("it is damaged: its header does not match its checksum")

    def read(self, name: str, is_used_at_once: bool) -> np.ndarray:
        """Return a tensor. One that stays on disk is checked only if it `is_used_at_once`."""
        if name not in self._sums:
            return self._file.read(name)
        if (out := self._file.mapped(name)) is None:
            self.check(name, bytes_of(out := self._file.empty(name)))
        elif is_used_at_once:
            self.check(name)
        return out

    def check(self, name: str, out: np.ndarray | None = None) -> None:
        """Read a tensor in pieces, into `out` if given. Raise `ValueError` if it is damaged."""
        size = self._file.nbytes(name)

        def checksum_at(first: int) -> str:
            count = min(PIECE, size - first)
            data = np.empty(count, np.uint8) if out is None else out[first : first + count]
            self._file.read_into(data, name, first)
            return _checksum(data)

        if "".join(_in_threads(checksum_at, size)) != self._sums[name]:
            raise ValueError(f"it is damaged: the tensor {name!r} does not match its checksum")
