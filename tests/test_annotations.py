"""Tests that the annotations of the public functions can be evaluated at run time."""

import typing

import pytest

import rowsparse as rs

FUNCTIONS = [name for name in rs.__all__ if callable(getattr(rs, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_annotations_resolve(name):
    typing.get_type_hints(getattr(rs, name))
