"""Tests of `rowsparse.mxnet`."""
