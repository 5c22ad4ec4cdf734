"""Publishing and serving: the sizes of versions, the time to take one up, and lookups."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from dynamic import random_keys
from harness import Sides, Workloads, environment, ms, wanted
from torch import nn
from training import batches

import rowsparse as rs
import rowsparse.torch as rst

_KEYS, _WIDTH = 1_000_000, 64
_FLOAT32_BYTES = 4 * _KEYS * _WIDTH


def served(build: Callable[[], nn.Module], model: nn.Module) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        rst.publish(model, folder, dtype="int8")
        return rst.serve(build(), folder)


def collection(tables: int, height: int, width: int, batch: int, length: int) -> Sides:
    """Ours, and PyTorch's int8 bag operator on one stack, whose side adds the tables' starts."""

    def build() -> nn.Module:
        bags = [nn.EmbeddingBag(height, width, mode="sum") for _ in range(tables)]
        return rst.EmbeddingCollection(bags, stack=True)

    ours, ids = served(build, model := build()), batches((batch, tables * length), height, "cpu")
    stack = torch.ops.quantized.embedding_bag_byte_prepack(next(model.parameters()).detach())
    starts, offsets = torch.arange(tables)[:, None] * height, torch.arange(batch * tables) * length
    pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default

    def theirs(x: torch.Tensor) -> torch.Tensor:
        return pool(stack, (x + starts).view(-1), offsets).view(batch, -1)

    given = itertools.cycle([x.view(batch, tables, length) for x in itertools.islice(ids, 16)])
    torch.testing.assert_close(ours(x := next(given)), theirs(x), rtol=0, atol=0.05 * length)
    return lambda: ours(next(given)), {"PyTorch's int8 operator": lambda: theirs(next(given))}


LOOKUPS: Workloads = {
    **{
        f"26 int8 tables of 100,000 x {width}, batch {batch:,}": partial(
            collection, 26, 100_000, width, batch, 1
        )
        for width, batch in [(16, 1), (16, 128), (16, 2048), (20, 128)]
    },
    "One int8 table of 1,000,000 x 64, 4,096 bags of 20": partial(
        collection, 1, 1_000_000, 64, 4096, 20
    ),
}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def size_of(folder: Path) -> int:
    return sum(x.stat().st_size for x in folder.iterdir())


def private_bytes(folder: str) -> int:
    """Return what serving a table, and reading all of it, adds to a new process. It needs Linux."""

    def anonymous() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    small, keys = rst.DynamicEmbedding(_WIDTH), torch.from_numpy(rs.load_tables(folder)[""].keys())
    small(keys[:9])
    served(lambda: rst.DynamicEmbedding(_WIDTH), small)(keys[:1000])  # which loads the code
    before, table = anonymous(), rst.serve(rst.DynamicEmbedding(_WIDTH), folder)
    for part in keys.split(1000):
        table(part)
    return anonymous() - before


def versions(dtype: str, folder: Path) -> list[str]:
    table, keys = rst.DynamicEmbedding(_WIDTH), random_keys(_KEYS)
    optimizer = rst.optim.Adagrad(table.parameters(), lr=0.1)
    with torch.no_grad():
        table(keys)
    rst.publish(table, folder, dtype=dtype)
    whole, server, other = size_of(folder), *(rst.DynamicEmbedding(_WIDTH) for _ in range(2))
    rst.serve(server, folder)
    times = []
    for _ in range(7):
        optimizer.zero_grad()
        table(keys[torch.randperm(_KEYS)[: _KEYS // 50]]).sin().sum().backward()
        optimizer.step()
        before, state = size_of(folder), table.state_dict()
        works = (
            partial(rst.publish, table, folder, dtype=dtype),
            partial(rst.serve, server, folder),
            partial(other.load_state_dict, state),
        )
        times.append([*map(timed, works)])
    publishing, serving, loading = map(statistics.median, zip(*times, strict=True))
    private = int(
        subprocess.check_output([sys.executable, __file__, folder], env=environment(tuned=False))
    )
    return [
        f"`{dtype}`",
        f"{whole / _FLOAT32_BYTES:.2f}",
        f"{(size_of(folder) - before) / whole:.1%}",
        ms(publishing),
        f"{ms(serving)}; {ms(loading)}: **{loading / serving:.0f}**",
        f"{private / _FLOAT32_BYTES:.3f}",
    ]


VERSIONS_HEADER = (
    *("Type", "A whole version", "The next, of the whole", "`publish`, ms"),
    *("`serve`; `load_state_dict`, ms", "A server's private memory"),
)


def version_rows() -> Iterator[list[str]]:
    for dtype in ("float32", "int8"):
        if wanted(f"Versions in {dtype}"):
            with tempfile.TemporaryDirectory() as folder:
                yield versions(dtype, Path(folder))


if __name__ == "__main__":
    print(private_bytes(sys.argv[1]))
