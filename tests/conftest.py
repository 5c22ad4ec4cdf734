"""Provides the fixtures that all tests share, and implements the `both_backends` mark."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

import rowsparse as rs
from rowsparse import backends

pytest.register_assert_rewrite("tests.support")

HAS_TORCH, HAS_TRITON = (find_spec(name) is not None for name in ("torch", "triton"))

if HAS_TORCH:
    import torch

    from rowsparse.torch.diagnosis import causes
    from rowsparse.torch.optim import update

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not torch.cuda.is_available():  # before Triton is imported
        os.environ["TRITON_INTERPRET"] = "1"
    collect_ignore_glob = [] if HAS_TRITON else ["backends/gpu"]
else:  # The NumPy side is then tested alone, as by `make test-arm`.
    collect_ignore_glob = [
        *("backends/gpu", "integrations", "releases", "support", "torch", "test_doc*.py"),
        *(
            "optim/test_algorithm.py",
            "transforms/test_random_formulas.py",
            "transforms/test_fused_lookups.py",
        ),
    ]


def pytest_generate_tests(metafunc):
    """Give each test that is marked `both_backends` a Numba run and a Triton run."""
    if HAS_TORCH and metafunc.definition.get_closest_marker("both_backends"):
        backends = ["numba", pytest.param("triton", marks=pytest.mark.triton)]
        metafunc.parametrize("_backend", backends, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("needs Triton, which is only for Linux")


@pytest.fixture(autouse=True)
def _backend(request):
    """Run the test on Triton if this fixture is parametrized with "triton"."""
    if getattr(request, "param", "numba") == "numba":
        yield
        return
    from tests.support.staging import stage_numpy_arrays  # imports Triton

    stage_numpy_arrays(request.getfixturevalue("monkeypatch"))
    with rs.use_backend("triton"):
        yield


@pytest.fixture(autouse=True)
def _defer_on_small_tables(request, monkeypatch):
    """Let the tests' tiny tables have pending steps, unless a test is marked `usual_sizes`."""
    if HAS_TORCH and not request.node.get_closest_marker("usual_sizes"):
        monkeypatch.setattr(update, "SMALL_FOR_CLOSED_FORM", 0)
        monkeypatch.setattr(update, "SMALL_FOR_REPLAY", 0)
        monkeypatch.setattr(causes, "SMALL", 0)


@pytest.fixture(autouse=True)
def _seed_pytorch():
    """Give a test the same random tensors, whichever tests its process has run before."""
    if HAS_TORCH:
        torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_settings():
    count = rs.get_num_threads()
    yield
    if (left := backends.backend()) is not backends.CPU:
        backends.make_current(backends.CPU)  # so that only this test fails
        pytest.fail(f"the test has left {left} as the current backend")
    rs.set_num_threads(count)
    if HAS_TORCH:
        torch.autograd.set_detect_anomaly(False)  # which importing RecBole turns on


@pytest.fixture
def one_rank():
    """Run the test in a process group of this process alone."""
    dist = torch.distributed
    backend = "cpu:gloo,cuda:nccl" if torch.get_default_device().type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
