"""Tests of `rowsparse.torch`."""
