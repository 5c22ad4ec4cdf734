"""A small model whose values are all one number, so that a mix of versions shows."""

import os
import signal
import traceback

import torch
from torch import nn

import rowsparse.torch as rst
from rowsparse.io.published import list_versions


class _Model(nn.ModuleDict):
    def forward(self, ids):
        return torch.cat([self["keyed"](ids), self["fixed"](ids), self["top"].weight])


def build():
    top = nn.Linear(2, 1, bias=False)
    model = _Model({"keyed": rst.DynamicEmbedding(2), "fixed": rst.Embedding(3, 2), "top": top})
    model(torch.arange(3))
    return model


def fill(model, value):
    for p in model.parameters():
        p.data[: len(p)] = value  # which names the present rows of a dynamic table
    return model


def value_of(model):
    (value,) = set(model(torch.arange(3)).ravel().tolist())
    return value


def numbers_in(folder):
    return [x.number for x in list_versions(folder)]


def in_child(work):
    """Fork a process that calls `work`, and that exits with 1 if that raises."""
    if process := os.fork():
        return process
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(120)  # in case it hangs
        torch.set_num_threads(1)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
