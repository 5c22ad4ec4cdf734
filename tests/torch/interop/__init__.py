"""Tests of the operators on PyTorch's tensors."""
