"""Fixtures for the tests of `rowsparse.mxnet`."""

import pytest

from tests.support.ndarrays import DENSE, nd


@pytest.fixture
def x():
    return nd.array(DENSE).tostype("row_sparse")
