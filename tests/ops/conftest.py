"""Fixtures for the tests of the operators."""

import pytest

from tests.support.arrays import rows


@pytest.fixture
def x():
    return rows({0: [1, 2], 2: [3, 4]}, (3, 2))
