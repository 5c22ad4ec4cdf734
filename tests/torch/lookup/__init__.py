"""Tests of `rowsparse.torch.lookup`."""
