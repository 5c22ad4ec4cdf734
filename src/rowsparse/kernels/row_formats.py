"""Rounds rows to the types in which they are published, and reads and pools them as float32."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from rowsparse.backends import CPU, backend
from rowsparse.backends.dense import DenseArray
from rowsparse.backends.protocol import KernelOperand
from rowsparse.dtypes import FLOAT32, FLOAT64, UINT32, UINT64
from rowsparse.kernels.pooling import pooled
from rowsparse.program.expr import call, load, minimum, reduce, where
from rowsparse.program.program import ADDRESS, Buffer, Program, build

FORMATS = ("float32", "float16", "int8")

_CODE, _HIGHEST_CODE = np.dtype(np.uint8), 255


class RowFormat:
    """How rows of one width are stored. `name` is one of `FORMATS`.

    An "int8" row has an unsigned byte for each value, zeros up to a multiple of eight bytes, and
    then a float32 scale and offset. A value is `byte * scale + offset`. Those lie beside the bytes
    so that a lookup misses the cache only once.

    Attributes:
        dtype: The element type of the stored matrix.
        columns: Its width.
        row_bytes: The size of a stored row.
        scale_at: The number of bytes before a row's scale, or None if it has none.
    """

    def __init__(self, name: str, width: int):
        self.name, self.width = name, width
        self.scale_at = -(-width // 8) * 8 if name == "int8" else None
        self.dtype = np.dtype(name) if self.scale_at is None else _CODE
        self.columns = width if self.scale_at is None else self.scale_at + 8
        self.row_bytes = self.columns * self.dtype.itemsize

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Return float32 or float64 rows as a stored matrix, or raise `OverflowError`."""
        with np.errstate(over="ignore"):
            out = np.ascontiguousarray(rows, FLOAT32 if self.dtype == _CODE else self.dtype)
        if self.dtype != _CODE:
            if out.dtype != rows.dtype and (np.isinf(out) != np.isinf(rows)).any():
                raise OverflowError(f"it has values that are too large for {self.name}")
            return out
        stored = np.zeros((len(rows), self.columns), _CODE)
        if out.size:
            codes, limits = np.empty(out.shape, _CODE), np.empty((3, len(rows)), FLOAT32)
            CPU.run(_quantizing(), [out, codes, *limits], len(rows), self.width)
            if not np.isfinite(limits).all():
                raise OverflowError("it has NaN, infinite or huge values, which int8 cannot hold")
            stored[:, : self.width], stored.view(FLOAT32)[:, -2:] = codes, limits[:2].T
        return stored

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Return the float32 rows of a result of `encode`. The backend must be the CPU."""
        if self.dtype == FLOAT32:
            return stored
        addresses = CPU.address(stored) + self.row_bytes * np.arange(len(stored))
        return np.asarray(self.read(addresses, [stored]))

    def program(self, mode: str | None, is_weighted: bool = False) -> Program:
        """Return the program that pools bags of rows, or with None reads single ones.

        Its operands are the result, the rows' addresses, those of their scales if any, and the
        float64 weights of a weighted sum.
        """
        return _reading(self.dtype, mode, is_weighted)

    def read(
        self,
        addresses: np.ndarray,
        memory: Sequence[DenseArray],
        mode: str | None = None,
        starts: np.ndarray | None = None,
    ) -> DenseArray:
        """Return the rows at these addresses, or pool the bags that have `starts`.

        `memory` is not read. It holds the arrays that the rows lie in, to keep them alive.
        """
        device, count = backend(), len(addresses)
        out = device.empty((count if starts is None else len(starts) - 1, self.width), FLOAT32)
        operands: list[KernelOperand] = [out, ([], index := device.from_host(addresses))]
        if self.scale_at is not None:
            operands.append(([], index + self.scale_at))
        groups = None if starts is None else device.from_host(starts)
        device.run(self.program(mode), operands, count, self.width, groups)
        return out


@cache
def _quantizing() -> Program:
    """Build the program that gives a row's bytes, scale and offset, and its range."""
    x = load(0, FLOAT32)
    offset = -reduce("row", -x, "max").cast(FLOAT32)
    span = reduce("row", x, "max").cast(FLOAT32) - offset
    scale = span / _HIGHEST_CODE
    code = minimum(call("floor", (x - offset) / scale + 0.5), _HIGHEST_CODE)
    buffers = [Buffer(FLOAT32), Buffer(_CODE), *[Buffer(FLOAT32, wide=False)] * 3]
    return build(buffers, {1: where(code > 0, code, 0), 2: scale, 3: offset, 4: span})


@cache
def _reading(dtype: np.dtype, mode: str | None, is_weighted: bool) -> Program:
    buffers, x = [Buffer(FLOAT32), Buffer(dtype, ADDRESS)], load(1, dtype).cast(FLOAT32)
    total = None
    if dtype == _CODE:
        buffers.append(Buffer(UINT64, ADDRESS, wide=False))
        both = load(2, UINT64)
        scale, offset = (y.cast(UINT32).view(FLOAT32) for y in (both, both >> 32))
        products = load(1, dtype).cast(FLOAT64) * scale.cast(FLOAT64)
        x, total = x * scale + offset, reduce("column", products) + reduce("down", offset)
    if is_weighted:
        total = reduce("column", x.cast(FLOAT64) * load(len(buffers), FLOAT64))
        buffers.append(Buffer(FLOAT64, wide=False))
    return build(buffers, {0: x if mode is None else pooled(x, mode, total)})
