"""Trains a model in forked processes that import rowsparse without one of PyTorch's private names.

PyTorch itself needs the name, so it is put back after the import.
"""

import copy
import json
import multiprocessing
import pkgutil
import re
import traceback
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.paths import ROOT

_SOURCE = (ROOT / "src/rowsparse/torch/internals.py").read_text("utf-8")
_LOOKED_UP = re.findall(r'"(torch[\w.]*:[\w.]+?)(?:(?<=_engine)\.\w+)?"', _SOURCE)

# The run below must give the right result without any of these, and must not be refused.
DISPENSABLE = [
    "torch:Tensor._is_view",
    "torch:_assert_async",
    "torch:_foreach_mul_",
    "torch:_foreach_norm",
    "torch._C:_autograd._profiler_enabled",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
    "torch._C:_dynamo.guards.TensorGuards",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_storage_Use_Count",
    "torch._C:_will_engine_execute_node",
    "torch.autograd.graph:_engine_run_backward",
    "torch.compiler:_is_exporting_flag",
    "torch.nn.parallel:DistributedDataParallel._active_ddp_module",
    "torch.optim.optimizer:_foreach_supported_types",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
]
MISSING = sorted(
    {
        *(path for path in _LOOKED_UP if path not in DISPENSABLE),
        *(f"torch:Tensor.{x}" for x in ("_base", "_version", "_backward_hooks")),
        *(f"torch.nn:Module.{x}" for x in ("_apply", "_save_to_state_dict", "_call_impl")),
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch.nn:Module._load_from_state_dict",
        "torch._C:_get_dispatch_mode",
        "torch.autograd.forward_ad:_current_level",
    }
)
CHANGED = {
    "changed torch._C:_storage_Use_Count": lambda address: 2,
    "changed torch._C:_dynamo.guards.TensorGuards": mock.Mock(),  # which takes all for alike
    "changed torch:Tensor._version": 0,
    "changed torch:Tensor._backward_hooks": None,
    "changed torch.nn:Module.state_dict": lambda *a, **k: {},  # which calls nothing back
}


class Absent:
    """Hides an attribute that a class has from a base class in C."""

    def __get__(self, *_):
        raise AttributeError


def take_away(case, patch):
    module, _, path = case.removeprefix("changed ").partition(":")
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}" if owner else module)
    if name == "_dispatch_has_kernel_for_dispatch_key":  # which PyTorch calls during our import
        find = pkgutil.resolve_name
        patch.setattr(pkgutil, "resolve_name", lambda x: find(x + "_gone" * (x == case)))
    elif case in CHANGED or (isinstance(owner, type) and name not in vars(owner)):
        patch.setattr(owner, name, CHANGED.get(case, Absent()))
    else:
        patch.delattr(owner, name, raising=case not in DISPENSABLE)  # which some releases lack


def import_without(case):
    with pytest.MonkeyPatch.context() as patch:
        for each in DISPENSABLE if case == "dispensable" else [case]:
            take_away(each, patch)
        import rowsparse.torch as rst

        for public in rst.__all__:
            getattr(rst, public)
    return rst


def train_beside_the_twin(rst):
    torch.manual_seed(0)
    theirs = nn.ModuleList([nn.EmbeddingBag(70_000, 2), nn.Linear(2, 2)])
    ours = rst.convert(copy.deepcopy(theirs))
    for model, library, clip in ((ours, rst.optim, rst), (theirs, torch.optim, nn.utils)):
        (table, layer), optimizer = model, library.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(5):
            ids = torch.tensor([[step, 7], [7, 9 + step]])
            ids = ids.T if step == 4 else ids
            rows = table(ids) + table(ids + 1) + table.weight[ids[0]]
            optimizer.zero_grad()
            (
                layer(rows).sin().sum() + (table.weight.square().mean() if step == 2 else 0)
            ).backward()
            (nn.utils if step % 2 else clip).clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    (table := rst.DynamicEmbedding(2))(ids).sum().backward()
    (new := rst.DynamicEmbedding(2, seed=1)).load_state_dict(table.state_dict())
    assert torch.equal(new(ids), table(ids))


def outcome(case):
    warnings.simplefilter("ignore")
    try:
        rst = import_without(case)
    except Exception:
        return traceback.format_exc()
    try:
        train_beside_the_twin(rst)
    except Exception as error:
        return "refused" if "upgrade rowsparse" in str(error) else traceback.format_exc()
    return "right"


def main():
    """Print the outcome of each case. All that the cases share is imported before the forks."""
    import torch._dynamo
    import torch.distributed.checkpoint

    import rowsparse  # noqa: F401

    torch.set_num_threads(1)
    cases = ["dispensable", *MISSING, *CHANGED]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(cases, pool.map(outcome, cases, 1), strict=True))))
