"""Lets code that was written for dense tensors run on a table and its sparse gradient.

`hook.py` sees every PyTorch function on a weight, and applies pending steps first. `aliases.py`
finds the readers that would get around it. `gradient.py` and `mirror.py` make a sparse gradient
accept the functions of a dense one, and `sparse_kernels.py` adds what PyTorch's clipping needs.
"""
