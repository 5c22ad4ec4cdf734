"""The operator and optimizer workloads, beside what an expert would write in NumPy or PyTorch."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from harness import Sides, Workloads
from inputs import HEIGHT, STORED, WIDTH, bert_shapes, skewed_ids, uniform_rows, values

import rowsparse as rs


def tensor(x: np.ndarray) -> torch.Tensor:
    """A copy, in memory from PyTorch's own allocator."""
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name)).clone()


def coo(
    data: np.ndarray, ids: np.ndarray, shape: tuple[int, ...], sort: bool = True
) -> torch.Tensor:
    parts = torch.tensor(ids)[None], tensor(data), shape
    return torch.sparse_coo_tensor(*parts, is_coalesced=sort, check_invariants=False)


class Inputs:
    """Arrays of one width and type."""

    def __init__(self, width: int = WIDTH, dtype: Any = "float32"):
        self.shape, self.dtype = (HEIGHT, width), np.dtype(dtype)

    def sparse(self, ids: np.ndarray) -> tuple[rs.RowSparseArray, torch.Tensor]:
        data = values(len(ids), self.shape[1]).astype(self.dtype)
        return rs.RowSparseArray(data, ids, self.shape), coo(data, ids, self.shape)

    def stream(self) -> tuple[rs.RowSparseArray, torch.Tensor, np.ndarray, torch.Tensor]:
        """Our array and PyTorch's, and the values of each."""
        x, sparse = self.sparse(uniform_rows(STORED))
        return x, sparse, x.data, sparse.values()

    def table(self) -> np.ndarray:
        table = rs.zeros(self.shape, self.dtype, "dense")
        table[...] = 1.5
        return table

    def with_numpy(self, peers: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
        """NumPy has no fast arithmetic in half types."""
        return {k: f for k, f in peers.items() if self.dtype.itemsize > 2 or "NumPy" not in k}


def row_squares(inputs: Inputs) -> Sides:
    x, sparse, v, t = inputs.stream()
    return (
        lambda: rs.square_sum(x, 1, keepdims=True),
        inputs.with_numpy(
            {
                "torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 1),
                "torch `vector_norm`": lambda: torch.linalg.vector_norm(t, dim=1, keepdim=True),
                "NumPy `vecdot`": lambda: np.vecdot(v, v),
            }
        ),
        v.nbytes,
    )


def column_squares(inputs: Inputs) -> Sides:
    x, sparse, v, t = inputs.stream()
    return (
        lambda: rs.square_sum(x, 0),
        inputs.with_numpy(
            {
                "torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 0),
                "torch values": lambda: (t * t).sum(0),
                "NumPy `einsum`": lambda: np.einsum("ij,ij->j", v, v),
            }
        ),
        v.nbytes,
    )


def squares_gradient(inputs: Inputs) -> Sides:
    x, _, v, t = inputs.stream()
    head, pullback = rs.vjp(lambda x: rs.square_sum(x, 1, keepdims=True), x)
    h, th = head.data, tensor(head.data)
    return (
        lambda: pullback(head),
        inputs.with_numpy(
            {"torch values": lambda: t * (2 * th), "NumPy values": lambda: v * (2 * h)}
        ),
        2 * v.nbytes,
    )


def plus_scalar(inputs: Inputs) -> Sides:
    x, _, v, t = inputs.stream()
    return (
        lambda: rs.scatter_plus_scalar(x, 1.5),
        inputs.with_numpy({"torch values": lambda: t + 1.5, "NumPy values": lambda: v + 1.5}),
        2 * v.nbytes,
    )


def divide(inputs: Inputs) -> Sides:
    x, _, v, t = inputs.stream()
    table, ids = inputs.table(), x.indices
    torch_table, torch_ids = tensor(table), torch.tensor(ids)
    return (
        lambda: rs.scatter_elemwise_div(x, table),
        inputs.with_numpy(
            {
                "torch values": lambda: t / torch_table.index_select(0, torch_ids),
                "NumPy `take`": lambda: v / table.take(ids, 0),
            }
        ),
        3 * v.nbytes,
    )


def add_n(inputs: Inputs) -> Sides:
    ours, theirs = zip(
        *(inputs.sparse(np.unique(skewed_ids(100_000))) for _ in range(8)), strict=True
    )

    def concatenated() -> torch.Tensor:
        parts = torch.cat([x.indices() for x in theirs], 1), torch.cat([x.values() for x in theirs])
        return torch.sparse_coo_tensor(*parts, inputs.shape, check_invariants=False).coalesce()

    peers = {"torch add": lambda: reduce(torch.add, theirs), "torch cat and coalesce": concatenated}
    return (
        lambda: rs.add_n(ours),
        peers if inputs.dtype != "float16" else {"torch cat and coalesce": concatenated},
        sum(x.nbytes for x in (*ours, rs.add_n(ours))),
    )


def repeats(inputs: Inputs) -> Sides:
    ids, data = skewed_ids(100_000), values(100_000, inputs.shape[1]).astype(inputs.dtype)
    repeated = coo(data, ids, inputs.shape, sort=False)
    return (
        lambda: rs.RowSparseArray(data, ids, inputs.shape),
        {"torch `coalesce`": repeated.coalesce},
        data.nbytes + rs.RowSparseArray(data, ids, inputs.shape).nbytes,
    )


def update(name: str, peer: str, tables: int, inputs: Inputs) -> Sides:
    g, sparse = inputs.sparse(np.unique(skewed_ids(100_000)))
    table = inputs.table()
    weight = tensor(table)
    weight.grad = sparse
    ours, theirs = getattr(rs.optim, name)([table]), getattr(torch.optim, peer)([weight])
    traffic = 3 * g.data.nbytes + 8 * g.data.size * (tables - 1)
    return lambda: ours.step([g]), {f"torch `{peer}`": theirs.step}, traffic


def small(inputs: Inputs) -> Sides:
    x, sparse = inputs.sparse(uniform_rows(200))
    return (
        lambda: rs.square_sum(x, 1, keepdims=True),
        {"torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 1)},
    )


def norms(shapes: list[tuple[int, ...]], inputs: Inputs) -> Sides:
    arrays = [values(*shape).astype(inputs.dtype) for shape in shapes]
    flat, tensors = [a.ravel() for a in arrays], list(map(tensor, arrays))
    peers = {
        "torch `_foreach_norm`": lambda: torch._foreach_norm(tensors),
        "NumPy `a @ a`": lambda: [a @ a for a in flat],
    }
    return lambda: rs.multi_sum_sq(arrays), inputs.with_numpy(peers), sum(a.nbytes for a in arrays)


def fusion(inputs: Inputs) -> Sides:
    ids = uniform_rows(STORED)
    (x, a), (y, b) = inputs.sparse(ids), inputs.sparse(ids)
    a, b = a.values().clone(), b.values().clone()
    fused = rs.fuse(lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0))
    compiled = torch.compile(lambda x, y: ((x - 0.5 * y).square() + x.abs()).sum(0))
    return (
        lambda: fused(x, y),
        {"`torch.compile` on values": lambda: compiled(a, b)},
        2 * x.data.nbytes,
    )


def fused_squares(inputs: Inputs) -> Sides:
    x, _ = inputs.sparse(uniform_rows(STORED))
    plain = rs.fuse(lambda x: rs.sum(x * x, axis=1, keepdims=True))
    return (
        lambda: plain(x),
        {"our `square_sum`, dense result too": lambda: rs.square_sum(x, 1)},
        x.data.nbytes,
    )


ANY_WIDTH = {
    "`square_sum`, axis 1": row_squares,
    "`square_sum`, axis 0": column_squares,
    "`square_sum`, axis-1 gradient": squares_gradient,
    "`scatter_plus_scalar`": plus_scalar,
    "`scatter_elemwise_div` by a table": divide,
    "`add_n`, 8 x 42,000 rows": add_n,
    "sum repeats of 100,000 ids": repeats,
    "Adam update, 42,000 rows": partial(update, "Adam", "SparseAdam", 3),
    "Adagrad update, 42,000 rows": partial(update, "Adagrad", "Adagrad", 2),
}
ALL = ANY_WIDTH | {
    "`square_sum`, axis 1, 200 rows": small,
    "`multi_sum_sq`, BERT-base": partial(norms, bert_shapes()),
    "`multi_sum_sq`, 1,000 x 256": partial(norms, [(256,)] * 1000),
    "`fuse` of `sum(square(x - 0.5*y) + abs(x), 0)`": fusion,
    "`fuse` of `sum(x * x, 1)`": fused_squares,
}


def workloads(builders: dict[str, Callable[[Inputs], Sides]], **changes: Any) -> Workloads:
    return {name: partial(build, Inputs(**changes)) for name, build in builders.items()}
