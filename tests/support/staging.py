"""Everything here runs on Triton: on CUDA if there is a GPU, and in the interpreter otherwise."""

import numpy as np
import pytest
import torch

import rowsparse as rs
from rowsparse.arrays import boundary
from rowsparse.arrays.convert import adopted
from rowsparse.backends.gpu.backend import Gpu
from rowsparse.tensors.guests import Guests
from rowsparse.tensors.sparse import values_of


@pytest.fixture(autouse=True)
def device():
    with rs.use_backend("triton"):
        yield torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Staged(Gpu):
    def adopt(self, x, name):
        return self.upload(x.copy("K")) if isinstance(x, np.ndarray) else super().adopt(x, name)


@pytest.fixture
def staged(device, monkeypatch):
    """Lets tests that are written for NumPy run on the device, by copying there and back."""
    backend, give = Staged(device), Guests.give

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
