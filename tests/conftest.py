import os

import numpy as np
import pytest
import torch

import rowsparse as rs

if not torch.cuda.is_available():  # before Triton is imported
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_threads():
    count = rs.get_num_threads()
    yield
    rs.set_num_threads(count)
