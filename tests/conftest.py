import numpy as np
import pytest

import rowsparse as rs


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_threads():
    count = rs.get_num_threads()
    yield
    rs.set_num_threads(count)
