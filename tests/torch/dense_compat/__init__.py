"""Tests of `rowsparse.torch.dense_compat`."""
