"""Tests for `rowsparse.kernels`."""
