"""Tests of `rowsparse.optim`."""
