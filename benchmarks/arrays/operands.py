"""The operands that the cases name, in each layout and in each library's own types."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

import rowsparse as rs


@dataclass(frozen=True)
class Layout:
    """CSR operands are `m` x `n`, row-sparse ones `h` x `w`, and products have `k` columns."""

    m: int
    n: int
    per_row: int
    h: int
    w: int
    stored: int
    k: int
    dtype: str = "float32"
    order: str = "C"
    skewed: bool = False
    tensors: bool = False


_SMALL = Layout(100, 80, 5, 1000, 16, 50, 8)
_LARGE = Layout(100_000, 100_000, 10, 200_000, 64, 16_000, 16)
LAYOUTS = {
    "small": _SMALL,
    "medium": Layout(2000, 1000, 15, 20_000, 32, 1000, 128),
    "large": _LARGE,
    "narrow": Layout(150_000, 50, 3, 1_000_000, 2, 200_000, 2),
    "odd": Layout(20_011, 7001, 13, 50_021, 37, 9973, 37, "float64"),
    "wide": Layout(500, 1_000_000, 800, 1000, 4096, 128, 4),
    "skewed": replace(_LARGE, per_row=6, skewed=True),
    "Fortran": replace(_LARGE, m=50_000, n=12_500, order="F"),
    "small tensors": replace(_SMALL, tensors=True),
    "large tensors": replace(_LARGE, m=50_000, n=50_000, tensors=True),
}


class Rows(NamedTuple):
    """A row-sparse array as it is kept by hand."""

    data: Any
    indices: Any


class Operands:
    """One layout's operands. Each is drawn when it is first used, from a seed of its own."""

    def __init__(self, layout: Layout):
        self.layout, self._made = layout, {}

    def __getattr__(self, name: str) -> Any:
        return self.get(name, "NumPy")

    def get(self, name: str, library: str) -> Any:
        """Return an operand as a user of `library` holds it."""
        if name not in RECIPES:
            return getattr(self.layout, name)
        if (name, library) not in self._made:
            if library == "NumPy":
                made = RECIPES[name](self, np.random.default_rng(zlib.crc32(name.encode())))
            elif library == "SciPy" or name == "S":
                made = self.get(name, "NumPy")
            else:
                made = self._converted(self.get(name, "NumPy"), library)
            self._made[name, library] = made
        return self._made[name, library]

    def _converted(self, x: Any, library: str) -> Any:
        theirs = library == "PyTorch"
        dense = torch.from_numpy if theirs or self.tensors else np.asarray
        if isinstance(x, list):
            return [self._converted(part, library) for part in x]
        if isinstance(x, np.ndarray):
            return dense(x)
        if isinstance(x, Rows):
            data, ids, shape = dense(x.data), dense(x.indices), (self.h, self.w)
            if theirs:
                return torch.sparse_coo_tensor(ids[None], data, shape, is_coalesced=True)
            return rs.RowSparseArray(data, ids, shape)
        data, indices, indptr = dense(x.data), dense(x.indices), dense(x.indptr)
        if theirs:
            return torch.sparse_csr_tensor(indptr, indices, data, x.shape)
        return rs.CSRArray(data, indices, indptr, x.shape)

    def values(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return np.asarray(rng.random(shape, self.dtype) + 0.5, order=self.order)

    def draw(self, rng: np.random.Generator, count: int, bound: int) -> np.ndarray:
        """Draw ids with repeats. Skewed ones have log-uniform ranks."""
        if self.skewed:
            return (bound ** rng.random(count)).astype(np.int64) * 2654435761 % bound
        return rng.integers(bound, size=count)

    def csr(self, rng: np.random.Generator, height: int, width: int, count: int) -> Any:
        places = tuple(self.draw(rng, count, size).astype(np.int32) for size in (height, width))
        matrix = scipy.sparse.csr_array((np.ones(count, self.dtype), places), (height, width))
        matrix.data[:] = self.values(rng, matrix.nnz)
        return matrix

    def row_sparse(self, rng: np.random.Generator, count: int) -> Rows:
        ids = np.sort(rng.choice(self.h, count, replace=False))
        return Rows(self.values(rng, count, self.w), ids)


Recipe = Callable[[Operands, np.random.Generator], Any]


def _dense(*axes: str | int) -> Recipe:
    return lambda o, rng: o.values(rng, *(getattr(o, a) if a != 1 else 1 for a in axes))


def _mostly_zero(o: Operands, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(o.Y * (rng.random((o.stored, 1)) < 0.1), order=o.order)


RECIPES: dict[str, Recipe] = {
    # CSR matrices and their parts. `S` is `A`, but is SciPy's on every side.
    "A": lambda o, rng: o.csr(rng, o.m, o.n, o.m * o.per_row),
    "B": lambda o, rng: o.csr(rng, o.m, o.n, o.m * o.per_row),
    "C": lambda o, rng: o.csr(rng, o.n, o.n, o.n),
    "S": lambda o, rng: o.A,
    "Ad": lambda o, rng: o.A.data,
    "Ai": lambda o, rng: o.A.indices,
    "Ap": lambda o, rng: o.A.indptr,
    "Ar": lambda o, rng: np.repeat(np.arange(o.m), np.diff(o.A.indptr)),  # each entry's row
    "unsorted": lambda o, rng: o.draw(rng, o.A.nnz, o.n).astype(np.int32),
    # What they meet.
    "D": _dense("m", "n"),
    "W": _dense("n", "k"),
    "U": _dense("m", "k"),
    "L": _dense("k", "m"),
    "coef": _dense("k", "n"),
    "v": _dense("n"),
    "u": _dense("m"),
    "column": _dense("m", 1),
    "rows": lambda o, rng: o.draw(rng, min(o.m // 4, 1000), o.m),
    "columns": lambda o, rng: rng.integers(o.n, size=len(o.rows)),
    "permutation": lambda o, rng: rng.permutation(o.m),
    "mask": lambda o, rng: rng.random(o.m) < 0.3,
    # Row-sparse arrays and their parts. `F` is CSR, with a column for each of their rows.
    "R": lambda o, rng: o.row_sparse(rng, o.stored),
    "Q": lambda o, rng: o.row_sparse(rng, o.stored),
    "Rd": lambda o, rng: o.R.data,
    "Ri": lambda o, rng: o.R.indices,
    "Qd": lambda o, rng: o.Q.data,
    "parts": lambda o, rng: [o.row_sparse(rng, o.stored // 4) for _ in range(8)],
    "pieces": lambda o, rng: [o.row_sparse(rng, max(o.stored // 500, 1)) for _ in range(1000)],
    "F": lambda o, rng: o.csr(rng, o.stored // 4, o.h, o.stored),
    # What they meet.
    "T": _dense("h", "w"),
    "M": _dense("w", "k"),
    "H": _dense("h", "k"),
    "x": _dense("w"),
    "t": _dense("h"),
    "scales": _dense("h", 1),
    "ids": lambda o, rng: o.draw(rng, o.stored, o.h),
    "offsets": lambda o, rng: np.sort(np.r_[0, o.draw(rng, o.stored // 8, o.stored)]),
    "weights": _dense("stored"),
    # Dense matrices. Only `X` has negative values, and most rows of `Z` are zero.
    "X": lambda o, rng: 4 * (o.values(rng, o.stored, o.w) - 1),
    "Y": _dense("stored", "w"),
    "Z": _mostly_zero,
    "labels": lambda o, rng: rng.integers(o.w, size=o.stored),
}
NAMES = {*RECIPES, "m", "n", "h", "w", "k", "stored", "dtype"}
CLASSES = {**dict.fromkeys("ABCF", "CSRArray"), **dict.fromkeys("RQ", "RowSparseArray")}
ORDERED = {"D", "W", "U", "L", "coef", "R", "Rd", "T", "M", "H", "X", "Y", "Z"}  # by `order`
SKEWED = {"A", "S", "Ai", "F", "ids"}
