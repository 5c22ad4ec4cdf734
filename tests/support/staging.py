"""Runs tests that are written for NumPy on Triton, by copying their arrays there and back."""

import gc

import numpy as np
import torch
import triton

from rowsparse.arrays.construction import on_current_backend
from rowsparse.backends.gpu.backend import Gpu
from rowsparse.engine import calls
from rowsparse.torch.autograd.arguments import TensorArguments
from rowsparse.torch.autograd.sparse_arrays import values_of

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Staged(Gpu):
    """This backend also takes NumPy arrays, which it copies to its device."""

    def as_native(self, x, name):
        return (
            self.from_host(x.copy("K")) if isinstance(x, np.ndarray) else super().as_native(x, name)
        )


def free_interpreter_views():
    """Free the views that later Triton interpreters leave in cycles, or no step is deferred."""
    if DEVICE.type == "cpu" and not triton.__version__.startswith(("3.6", "3.7")):
        gc.collect()


def stage_numpy_arrays(monkeypatch):
    """Make the Triton backend upload NumPy arguments, and copy back those that a call writes."""
    backend, give = Staged(DEVICE), TensorArguments.wrap_result

    def target(self, x, name):
        view = on_current_backend(x, name)
        self._written[id(view)] = x, view, values_of(view)
        return view

    def copy_back_and_give(self, result):
        for x, _, values in self._written.values():
            values_of(x)[...] = np.asarray(values)
        return give(self, result)

    monkeypatch.setattr(calls, "triton_on", lambda _: backend)
    monkeypatch.setattr(TensorArguments, "as_output", target)
    monkeypatch.setattr(TensorArguments, "wrap_result", copy_back_and_give)
