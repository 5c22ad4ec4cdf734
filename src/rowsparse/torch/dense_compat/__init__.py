"""Lets code that was written for dense tensors run on a table and its sparse gradient.

`hook.py` sees every PyTorch function on a weight, and applies pending steps first. `aliases.py`
finds the readers that would get around it. `gradient.py` and `mirror.py` make a sparse gradient
take what a dense one would, and `sparse_kernels.py` adds what PyTorch's own clipping needs.
"""
