"""Tests of `rowsparse.torch.autograd`."""
