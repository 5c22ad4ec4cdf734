"""Tests of `rowsparse.torch.serving`."""
