"""Tests of `rowsparse.torch.persistence`."""
