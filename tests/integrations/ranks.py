"""Runs a function on two gloo ranks that refuse sparse tensors, as NCCL does.

Each rank is `python -m tests.integrations.ranks FOLDER MODULE FUNCTION`.
"""

import datetime
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import rowsparse.torch as rst
from tests.support.paths import ROOT

REFUSAL = "this backend does not take sparse tensors"


def recipe(marker, page="recipes.md", **names):
    """Return the one block of a page that has `marker`, and the names that it runs with."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())
    (code,) = (block for block in blocks if marker in block)
    return code, {"torch": torch, "rst": rst, **names}


class Tables(torch.nn.Module):
    """A fixed table of odd height that two modules share, a dynamic one, and a dense layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fixed, self.tied = rst.Embedding(9, 2), rst.Embedding(9, 2)
        self.tied.weight = self.fixed.weight
        self.dynamic = rst.DynamicEmbedding(2, min_count=2, seed=1)
        self.head = torch.nn.Linear(2, 1)

    def forward(self, ids):
        rows = self.fixed(ids % 9) * self.tied(ids % 4) + self.dynamic(ids * 2**50)
        return (self.head(rows) - 1).square().mean()


def by_key(state, prefix=""):
    """Return a `state_dict` of `Tables` in a form that does not depend on the keys' rows."""
    (model := Tables()).load_state_dict({k.removeprefix(prefix): x for k, x in state.items()})
    keys = model.dynamic.keys().sort().values
    return [keys, model.eval().dynamic(keys), model.fixed.weight, *model.head.parameters()]


def on_two_ranks(function, folder):
    """Return what `function(folder)` gives on each rank."""
    command = [sys.executable, "-m", __name__, folder, function.__module__, function.__name__]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # These are what a launcher sets. The ranks meet through a file, so nothing uses the port.
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=env | {"RANK": k, "LOCAL_RANK": k}) for k in "01"
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"result-{k}") for k in range(2)]


def refuse_sparse_tensors():
    """Replace the collectives' sparse kernels in the dispatcher, which calls from C++ pass too."""

    def refuse(*args, **options):
        raise RuntimeError(REFUSAL)

    library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            library.impl(name, refuse, "SparseCPU")
    return library


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(0, 120), 2, rank)
    kernels = refuse_sparse_tensors()  # which last as long as this name
    result = getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(folder)
    torch.save(result, folder / f"result-{rank}")
    os._exit(0)  # A wrapper that was refused has reductions under way, which nothing will finish.
