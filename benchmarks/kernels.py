"""The operator and optimizer workloads, beside what an expert would write in NumPy or PyTorch."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
from harness import Workload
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

    def table(self) -> np.ndarray:
        table = rs.zeros(self.shape, self.dtype, "dense")
        table[...] = 1.5
        return table

    def with_numpy(self, peers: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
        """NumPy has no fast arithmetic in half types."""
        return {k: f for k, f in peers.items() if self.dtype.itemsize > 2 or "NumPy" not in k}


def streams(inputs: Inputs) -> Iterator[Workload]:
    x, sparse = inputs.sparse(uniform_rows(STORED))
    v, t, ids, size = x.data, sparse.values(), x.indices, x.data.nbytes
    yield Workload(
        "`square_sum`, axis 1",
        lambda: rs.square_sum(x, 1, keepdims=True),
        inputs.with_numpy(
            {
                "torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 1),
                "torch `vector_norm`": lambda: torch.linalg.vector_norm(t, dim=1, keepdim=True),
                "NumPy `vecdot`": lambda: np.vecdot(v, v),
            }
        ),
        size,
    )
    yield Workload(
        "`square_sum`, axis 0",
        lambda: rs.square_sum(x, 0),
        inputs.with_numpy(
            {
                "torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 0),
                "torch values": lambda: (t * t).sum(0),
                "NumPy `einsum`": lambda: np.einsum("ij,ij->j", v, v),
            }
        ),
        size,
    )
    head, pullback = rs.vjp(lambda x: rs.square_sum(x, 1, keepdims=True), x)
    h, th = head.data, tensor(head.data)
    yield Workload(
        "`square_sum`, axis-1 gradient",
        lambda: pullback(head),
        inputs.with_numpy(
            {"torch values": lambda: t * (2 * th), "NumPy values": lambda: v * (2 * h)}
        ),
        2 * size,
    )
    yield Workload(
        "`scatter_plus_scalar`",
        lambda: rs.scatter_plus_scalar(x, 1.5),
        inputs.with_numpy({"torch values": lambda: t + 1.5, "NumPy values": lambda: v + 1.5}),
        2 * size,
    )
    table = inputs.table()
    torch_table, torch_ids = tensor(table), torch.tensor(ids)
    yield Workload(
        "`scatter_elemwise_div` by a table",
        lambda: rs.scatter_elemwise_div(x, table),
        inputs.with_numpy(
            {
                "torch values": lambda: t / torch_table.index_select(0, torch_ids),
                "NumPy `take`": lambda: v / table.take(ids, 0),
            }
        ),
        3 * size,
    )


def merges(inputs: Inputs) -> Iterator[Workload]:
    ours, theirs = zip(
        *(inputs.sparse(np.unique(skewed_ids(100_000))) for _ in range(8)), strict=True
    )

    def concatenated() -> torch.Tensor:
        parts = torch.cat([x.indices() for x in theirs], 1), torch.cat([x.values() for x in theirs])
        return torch.sparse_coo_tensor(*parts, inputs.shape, check_invariants=False).coalesce()

    peers = {"torch add": lambda: reduce(torch.add, theirs), "torch cat and coalesce": concatenated}
    yield Workload(
        "`add_n`, 8 x 42,000 rows",
        lambda: rs.add_n(ours),
        peers if inputs.dtype != "float16" else {"torch cat and coalesce": concatenated},
        sum(x.nbytes for x in (*ours, rs.add_n(ours))),
    )
    ids, data = skewed_ids(100_000), values(100_000, inputs.shape[1]).astype(inputs.dtype)
    repeated = coo(data, ids, inputs.shape, sort=False)
    yield Workload(
        "sum repeats of 100,000 ids",
        lambda: rs.RowSparseArray(data, ids, inputs.shape),
        {"torch `coalesce`": repeated.coalesce},
        data.nbytes + rs.RowSparseArray(data, ids, inputs.shape).nbytes,
    )


def updates(inputs: Inputs) -> Iterator[Workload]:
    g, sparse = inputs.sparse(np.unique(skewed_ids(100_000)))
    table = inputs.table()
    weight = tensor(table)
    weight.grad = sparse
    for name, peer, tables in [("Adam", "SparseAdam", 3), ("Adagrad", "Adagrad", 2)]:
        ours, theirs = getattr(rs.optim, name)([table]), getattr(torch.optim, peer)([weight])
        yield Workload(
            f"{name} update, 42,000 rows",
            lambda ours=ours: ours.step([g]),
            {f"torch `{peer}`": theirs.step},
            3 * g.data.nbytes + 8 * g.data.size * (tables - 1),
        )


def small(inputs: Inputs) -> Iterator[Workload]:
    x, sparse = inputs.sparse(uniform_rows(200))
    yield Workload(
        "`square_sum`, axis 1, 200 rows",
        lambda: rs.square_sum(x, 1, keepdims=True),
        {"torch sparse": lambda: torch.sparse.sum(sparse.pow(2), 1)},
    )


def norms(inputs: Inputs) -> Iterator[Workload]:
    for name, shapes in [
        ("BERT-base", bert_shapes()),
        ("1,000 x 256", [(256,)] * 1000),
    ]:
        arrays = [values(*shape).astype(inputs.dtype) for shape in shapes]
        flat, tensors = [a.ravel() for a in arrays], list(map(tensor, arrays))
        peers = {
            "torch `_foreach_norm`": lambda tensors=tensors: torch._foreach_norm(tensors),
            "NumPy `a @ a`": lambda flat=flat: [a @ a for a in flat],
        }
        yield Workload(
            f"`multi_sum_sq`, {name}",
            lambda arrays=arrays: rs.multi_sum_sq(arrays),
            inputs.with_numpy(peers),
            sum(a.nbytes for a in arrays),
        )


def fusion(inputs: Inputs) -> Iterator[Workload]:
    ids = uniform_rows(STORED)
    (x, a), (y, b) = inputs.sparse(ids), inputs.sparse(ids)
    a, b = a.values().clone(), b.values().clone()
    fused = rs.fuse(lambda x, y: rs.sum(rs.square(x - 0.5 * y) + rs.abs(x), axis=0))
    compiled = torch.compile(lambda x, y: ((x - 0.5 * y).square() + x.abs()).sum(0))
    yield Workload(
        "`fuse` of `sum(square(x - 0.5*y) + abs(x), 0)`",
        lambda: fused(x, y),
        {"`torch.compile` on values": lambda: compiled(a, b)},
        2 * x.data.nbytes,
    )
    plain = rs.fuse(lambda x: rs.sum(x * x, axis=1, keepdims=True))
    yield Workload(
        "`fuse` of `sum(x * x, 1)`",
        lambda: plain(x),
        {"our `square_sum`, dense result too": lambda: rs.square_sum(x, 1)},
        x.data.nbytes,
    )


ANY_WIDTH = [streams, merges, updates]
ALL = [*ANY_WIDTH, small, norms, fusion]
