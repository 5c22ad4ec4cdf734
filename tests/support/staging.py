"""Runs tests that are written for NumPy on Triton, by copying their arrays there and back."""

import numpy as np
import torch

from rowsparse.arrays import boundary
from rowsparse.arrays.convert import adopted
from rowsparse.backends.gpu.backend import Gpu
from rowsparse.tensors.guests import Guests
from rowsparse.tensors.sparse import values_of

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Staged(Gpu):
    """This backend also takes NumPy arrays, which it copies to its device."""

    def adopt(self, x, name):
        return self.upload(x.copy("K")) if isinstance(x, np.ndarray) else super().adopt(x, name)


def stage_numpy_arrays(monkeypatch):
    """Make the Triton backend upload NumPy arguments, and copy back those that a call writes."""
    backend, give = Staged(DEVICE), Guests.give

    def target(self, x, name):
        view = adopted(x, name)
        self._written[id(view)] = x, view, values_of(view)
        return view

    def copy_back_and_give(self, result):
        for x, _, values in self._written.values():
            values_of(x)[...] = np.asarray(values)
        return give(self, result)

    monkeypatch.setattr(boundary, "triton_on", lambda _: backend)
    monkeypatch.setattr(Guests, "target", target)
    monkeypatch.setattr(Guests, "give", copy_back_and_give)
