"""Tests of `rowsparse.torch.modules`."""
