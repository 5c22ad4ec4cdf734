"""Tests of `rowsparse.torch.distributed`."""
