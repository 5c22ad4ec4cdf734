"""The operators on PyTorch's tensors: no copies, and a place in its autograd."""
