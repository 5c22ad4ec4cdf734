"""The Triton backend, on tensors. Importing it imports PyTorch and Triton."""
