"""Runs this folder on Triton: on CUDA if there is a GPU, and in the interpreter otherwise."""

from contextlib import nullcontext

import pytest

import rowsparse as rs
from rowsparse.backends.gpu.kernel import Kernel
from tests.support.gpu_compilation import describe
from tests.support.staging import DEVICE


@pytest.fixture(autouse=True)
def device():
    """Return the device. On CUDA no backend is forced, since the tensors choose it."""
    with nullcontext() if DEVICE.type == "cuda" else rs.use_backend("triton"):
        yield DEVICE


@pytest.fixture
def launches(monkeypatch):
    """Return a list that collects a description of every launch, which holds no tensor."""
    seen, launch = [], Kernel.launch

    def record(kernel, device, blocks, *args):
        if blocks:
            seen.append(describe(kernel))
        launch(kernel, device, blocks, *args)

    monkeypatch.setattr(Kernel, "launch", record)
    return seen
