"""The Triton backend, which works on tensors. Its modules import PyTorch and Triton."""
