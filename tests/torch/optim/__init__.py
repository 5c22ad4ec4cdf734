"""Tests of `rowsparse.torch.optim`."""
